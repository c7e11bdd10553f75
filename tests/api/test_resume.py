import errno
import json
import shutil
import signal
import subprocess
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

import grpox
from grpox.runs.checkpoints import Checkpoints
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.requirements import ROOT

CONFIG = """
from tests import support

def get_config():
    return support.QUICK | {
        "batch": {"prompts": 2, "group_size": 4},
        "method": {"name": "dapo+ha_dw", "updates": {"epochs": 2}},
        "checkpoint.every": 5,
    }
"""


def steps_in(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir() if path.name.isdigit())


def assert_same_run(a, b, step):
    for log in ("metrics", "completions"):
        assert support.untimed(RunFolder(a).read(log)) == support.untimed(RunFolder(b).read(log))
    for tree in ("params", "optimizer", "method"):
        left, right = (
            ocp.StandardCheckpointer().restore(run / "checkpoints" / str(step) / tree)
            for run in (a, b)
        )
        assert left.keys() == right.keys()
        for name in left:
            np.testing.assert_array_equal(left[name], right[name])


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.py").write_text(CONFIG)
    return tmp_path / "config.py"


@pytest.mark.slow
def test_new_processes_resume_around_an_epoch_boundary(tmp_path, config):
    """Six prompts, two per step: the first epoch ends with step 3."""
    grpox.train(config, workdir=tmp_path / "whole", steps=7, method="ha_dw")
    for steps in (2, 3, 4, 7):
        if steps % 2 == 0:  # This process takes turns with new ones.
            grpox.train(config, workdir=tmp_path / "parts", steps=steps, method="ha_dw")
            continue
        arguments = "--config", config, "--workdir", tmp_path / "parts", "--steps", steps
        result = support.run_command("train", *arguments, "--method", "ha_dw")
        assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "whole", tmp_path / "parts", 7)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing_that_was_saved(tmp_path, config, number):
    folder = RunFolder(tmp_path / "parts")
    arguments = support.command(
        "train", "--config", config, "--workdir", folder.path, "--steps", 10**6
    )
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 300
            while (
                len(folder.read("metrics")) < 13
                and process.poll() is None
                and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            process.send_signal(number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    last = folder.read("metrics")[-1]["step"]
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and "Traceback" not in errors
        assert f"saved at step {last}." in errors and str(last) in steps_in(folder.path)

    for run in ("parts", "whole"):
        grpox.train(config, workdir=tmp_path / run, steps=last + 2)
    assert_same_run(tmp_path / "whole", folder.path, last + 2)


def test_a_failed_save_keeps_the_one_before(tmp_path, monkeypatch, capsys):
    changes = {"checkpoint": {"keep": 1, "every": 2}, "log.quiet": False}
    support.train(tmp_path, changes, steps=2)

    async def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.JsonCheckpointHandler, "_save_fn", full_disk)
        with pytest.raises(grpox.UserError, match="No space left"):
            support.train(tmp_path, changes, steps=4)
    assert steps_in(tmp_path) == ["2"]

    capsys.readouterr()
    run = support.train(tmp_path, changes, steps=4)
    assert "from step 2" in capsys.readouterr().err
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]


def test_a_damaged_newest_checkpoint_is_set_aside(tmp_path, capsys):
    whole = support.train(tmp_path, {"checkpoint.every": 2}, steps=4)
    shutil.rmtree(tmp_path / "checkpoints" / "4" / "optimizer" / "ocdbt.process_0")

    again = support.train(tmp_path, {"checkpoint.every": 2}, steps=4)
    assert "step 4 is damaged" in capsys.readouterr().err
    assert support.untimed(again.metrics) == support.untimed(whole.metrics)


def test_a_reward_that_fails_midway_loses_no_step(tmp_path):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2:
            raise ConnectionError("the judge is down")
        return support.odd_first_token(completion_ids)

    with pytest.raises(ConnectionError, match="the judge is down"):
        support.train(tmp_path, reward=reward, steps=5)
    assert steps_in(tmp_path) == ["2"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.learning_rate": 0.5}, "optimizer.learning_rate was 0.01 and is now 0.5"),
        ({"method": "dr_grpo"}, "the method was"),
        ({"method.clip.eps_high": 0.3}, "method.clip.eps_high was 0.2"),
        ({"data": support.ROWS[1:]}, "data's hash"),
        ({"reward": "exact_match"}, "rewards"),
        ({"model.dtype": "bfloat16"}, "model.dtype"),
        ({"steps": 1}, "at step 2"),
    ],
)
@pytest.mark.slow
def test_another_experiment_in_the_same_folder_is_refused(tmp_path, changes, message):
    support.train(tmp_path, {"model.dtype": "float32"}, steps=2)
    before = (tmp_path / "config.json").read_text()
    with pytest.raises(grpox.UserError, match=message):
        support.train(tmp_path, changes)
    assert (tmp_path / "config.json").read_text() == before


@pytest.mark.slow
def test_mesh_and_microbatch_may_change_on_a_resume(tmp_path):
    whole = support.train(tmp_path / "whole", steps=3)
    support.train(tmp_path / "parts", steps=2)
    parts = support.train(tmp_path / "parts", {"mesh.fsdp": 2, "batch.microbatch_rows": 3}, steps=3)
    for key in ("reward", "entropy", "grad_norm"):
        assert parts.metrics[-1][key] == pytest.approx(whole.metrics[-1][key], rel=1e-5)


def test_the_folder_alone_resumes_and_the_schedule_keeps_its_horizon(tmp_path):
    changes = {
        "optimizer": {"horizon": None, "final_fraction": 0.5},
        "eval.limit": 2,
        "eval.samples": 4,
    }
    support.train(tmp_path, changes, data="addition", reward="exact_match", steps=2)
    run = grpox.train(workdir=tmp_path, steps=4)
    assert [row["learning_rate"] for row in run.metrics] == pytest.approx(
        [0.01, 0.0075, 0.005, 0.005]
    )


def test_a_new_run_starts_from_a_step_of_another(tmp_path):
    support.train(tmp_path / "old", {"checkpoint.every": 2}, steps=3)
    new = support.train(tmp_path / "new", model=f"{tmp_path}/old:2", steps=0)
    support.assert_trees_close(
        support.saved_weights(new.workdir), support.saved_weights(f"{tmp_path}/old:2"), 0
    )
    with pytest.raises(grpox.UserError, match="no checkpoint '9'"):
        support.train(tmp_path / "newer", model=f"{tmp_path}/old:9")


def test_a_newer_checkpoint_format_is_refused(tmp_path):
    support.train(tmp_path, steps=1)
    notes = tmp_path / "checkpoints" / "1" / "notes" / "metadata"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format_version": 99}))
    with pytest.raises(grpox.UserError, match="format 99"):
        support.train(tmp_path, steps=2)
    with Checkpoints(tmp_path / "checkpoints") as saved:
        assert saved.steps() == [1]


def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(tmp_path):
    down = {3}

    def judge(completion_ids, trainer_state, **_):
        if trainer_state.global_step in down:
            raise ConnectionError("the judge is down")
        return support.odd_first_token(completion_ids)

    changes = {"eval": {"data": support.ROWS, "rewards": [judge], "samples": 4}}
    with pytest.raises(ConnectionError):
        support.train(tmp_path, changes)
    assert steps_in(tmp_path) == ["3"]
    down.clear()
    run = support.train(tmp_path, changes)
    assert [[row["step"] for row in log] for log in (run.metrics, run.evaluations)] == [
        [1, 2, 3],
        [0, 3],
    ]


def test_settings_may_change_until_something_is_saved(tmp_path):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.max_steps == 9:  # Not in the trial at start-up.
            raise ConnectionError("the judge is down")
        return support.odd_first_token(completion_ids)

    with pytest.raises(ConnectionError):
        support.train(tmp_path, reward=reward, steps=9)
    assert len(support.train(tmp_path, seed=1).metrics) == 3


@pytest.mark.slow
def test_a_chat_template_counts_by_its_text(tmp_path):
    for name, text in (("a", "Q"), ("moved", "Q"), ("edited", "R")):
        (tmp_path / f"{name}.jinja").write_text(text + "{{ messages[0].content }}")
    for steps, name in enumerate(("a", "moved"), 1):
        support.train(
            tmp_path / "run", {"prompt.chat_template": tmp_path / f"{name}.jinja"}, steps=steps
        )
    with pytest.raises(grpox.UserError, match="chat template"):
        support.train(tmp_path / "run", {"prompt.chat_template": tmp_path / "edited.jinja"})


def test_extending_a_decayed_run_is_pointed_out(tmp_path, capsys):
    changes = {"optimizer.horizon": None}
    support.train(tmp_path, changes, steps=0)
    assert support.train(tmp_path, changes, steps=2).metrics[1]["learning_rate"] == 0.005
    assert "decayed" not in capsys.readouterr().err
    support.train(tmp_path, changes, steps=3)
    assert "decayed to 0 by step 2" in capsys.readouterr().err

"""However a run ends, its status is true, and its last finished step can be resumed."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import grpox
from grpox.core.errors import Interrupted
from grpox.methods.catalog import registry
from grpox.runs.checkpoints import Checkpoints, saved_steps
from grpox.runs.run_folder import RunFolder
from grpox.training import interrupts
from grpox.training.learner import Learner
from tests import support
from tests.requirements import ROOT


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return support.train(tmp_path_factory.mktemp("unbroken"))


def doing_in_step(step, action):
    """The usual reward, under its usual name, which first calls `action` in one step."""

    def odd_first_token(completion_ids, trainer_state, **_):
        if (trainer_state.global_step + 1, trainer_state.max_steps) == (step, 3):  # Not the trial.
            action()
        return support.odd_first_token(completion_ids)

    odd_first_token.__qualname__ = "odd_first_token"
    return odd_first_token


def assert_resumes_as_unbroken(folder, unbroken):
    assert support.untimed(support.train(folder).metrics) == support.untimed(unbroken.metrics)
    assert RunFolder(folder).read("completions") == RunFolder(unbroken.workdir).read("completions")
    weights = support.saved_weights(folder), support.saved_weights(unbroken.workdir)
    support.assert_trees_close(*weights, 0)


@pytest.mark.parametrize(
    ("error", "raised"), [(SystemExit(0), grpox.UserError), (BrokenPipeError(), BrokenPipeError)]
)
def test_a_failure_before_the_update_saves_the_step_before(error, raised, tmp_path, monkeypatch):
    update = Learner.update

    def failing(self, state, batch, prompts, updates, context, rate, **keywords):
        if context.step == 3:
            raise error
        return update(self, state, batch, prompts, updates, context, rate)

    monkeypatch.setattr(Learner, "update", failing)
    with pytest.raises(raised):
        support.train(tmp_path)
    assert saved_steps(RunFolder(tmp_path).store / "checkpoints") == [2]


def test_sigterm_while_a_reward_hangs_saves_the_step_before(tmp_path, monkeypatch, unbroken):
    monkeypatch.setattr(interrupts, "SECONDS_TO_FINISH", 0)
    monkeypatch.setattr(interrupts, "SECONDS_TO_UNWIND", 600)

    def hang():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(Interrupted, match="saved at step 2"):
        support.train(tmp_path, reward=doing_in_step(3, hang))
    assert saved_steps(RunFolder(tmp_path).store / "checkpoints") == [2]
    assert_resumes_as_unbroken(tmp_path, unbroken)


def test_a_dropped_step_leaves_no_trace_in_a_collectors_memory(tmp_path):
    class Diary(grpox.Collector):
        def collect(self, count, inner, rollouts):
            rollouts.memory.setdefault("steps", []).append(rollouts.step)
            if rollouts.step == 2 and (tmp_path / "config.json").exists():  # Not in the check.
                sys.exit()
            return inner(count)

    method = grpox.Method("diary", (*registry.resolve("grpo").parts, Diary()))
    with pytest.raises(grpox.UserError, match=r"sys\.exit|SystemExit"):
        support.train(tmp_path, method=method)
    with Checkpoints(tmp_path / "checkpoints") as saved:
        assert saved.notes(1)["position"]["memory"] == {"steps": [1]}


def rescued_by(action, run, step=2):
    """The folder that the error names, when `action` is done during a step."""
    with pytest.raises(grpox.UserError, match=f"Step {step} is saved") as raised:
        support.train(run, reward=doing_in_step(step, action))
    return Path(re.search("--workdir (.*)", str(raised.value))[1]), str(raised.value)


def test_a_folder_that_is_moved_is_rescued_beside_its_old_place(tmp_path, unbroken):
    run = tmp_path / "run"
    rescued, message = rescued_by(lambda: run.rename(tmp_path / "moved"), run)
    assert "moved or deleted" in message and rescued.parent == tmp_path and not run.exists()
    assert (grpox.export(rescued, tmp_path / "out") / "model.safetensors").exists()
    assert_resumes_as_unbroken(rescued, unbroken)


def test_a_folder_that_is_deleted_with_its_parent_is_rescued(tmp_path, monkeypatch, unbroken):
    monkeypatch.chdir(tmp_path)
    parent = tmp_path / "runs"
    rescued, _ = rescued_by(lambda: shutil.rmtree(parent), parent / "run", step=3)
    assert rescued.parent == tmp_path and not parent.exists()
    assert_resumes_as_unbroken(rescued, unbroken)


@pytest.mark.slow
def test_a_folder_that_is_lost_in_the_warm_start_is_rescued(tmp_path, monkeypatch):
    learn, run, changes = Learner.learn, tmp_path / "run", {"warm_start.steps": 2}

    def deleting(*arguments, **keywords):
        shutil.rmtree(run)
        return learn(*arguments)

    with monkeypatch.context() as patch, pytest.raises(grpox.UserError, match="Step 1 is saved"):
        patch.setattr(Learner, "learn", deleting)
        support.train(run, changes, steps=0)
    (rescued,) = tmp_path.iterdir()
    first_step = RunFolder(rescued / "warm_start").read("metrics")
    support.train(rescued, changes, steps=0)
    rows = RunFolder(rescued / "warm_start").read("metrics")
    assert len(rows) == 2 and rows[:1] == first_step  # Timings too, so it was not run again.


# Whole commands.

CONFIG = """
import concurrent.futures, ctypes, os, pathlib, signal, time
from tests import support

def hang_in_c():
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)

def hang_in_threads():
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(time.sleep, 3600).result()

def odd_first_token(completion_ids, trainer_state, **_):
    print("A reward that prints.", flush=True)
    if trainer_state.global_step == 2 and (hang := os.environ.get("HANG")):
        os.kill(os.getpid(), signal.SIGTERM)
        globals()[hang]()
    return support.odd_first_token(completion_ids)

def get_config():
    return support.QUICK | {"reward": odd_first_token, "log.quiet": False}
"""


def train_command(tmp_path, *arguments):
    (tmp_path / "config.py").write_text(CONFIG)
    config, run = tmp_path / "config.py", tmp_path / "run"
    return support.command("train", "--config", config, "--workdir", run, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("hang", ["hang_in_c", "hang_in_threads"])
def test_sigterm_ends_a_process_whose_reward_cannot_be_interrupted(hang, tmp_path):
    environment = os.environ | {"HANG": hang}
    done = subprocess.run(
        train_command(tmp_path), cwd=ROOT, env=environment, capture_output=True, timeout=400
    )
    assert done.returncode == 143 and b"saved at step 2." in done.stderr, done.stderr.decode()
    assert saved_steps(RunFolder(tmp_path / "run").store / "checkpoints") == [2]
    assert [row["step"] for row in RunFolder(tmp_path / "run").read("metrics")] == [1, 2]


@pytest.mark.slow
def test_a_detached_run_finishes_after_its_terminal_and_its_pipe_have_closed(tmp_path):
    terminal, device = pty.openpty()
    with subprocess.Popen(
        train_command(tmp_path),
        cwd=ROOT,
        env=os.environ | {"TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=device,
        start_new_session=True,
    ) as process:
        os.close(device)
        process.stdout.close()
        shown = b""
        while b"0/3" not in shown:  # The bar is being drawn.
            shown += os.read(terminal, 4096)
        os.close(terminal)
        assert process.wait(400) == 0
    assert saved_steps(RunFolder(tmp_path / "run").store / "checkpoints") == [3]

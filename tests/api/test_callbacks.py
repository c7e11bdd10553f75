"""A user's callbacks, in real runs."""

import re

import numpy as np
import pytest

import grpox
from grpox.analysis.sweep_folder import last_evaluation
from grpox.cli.main import main
from grpox.runs.checkpoints import saved_steps
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.requirements import ROOT

EVALUATED = {"eval": {"data": support.ROWS[:4], "every": 1, "limit": 4, "samples": 4}}


def by_step(trainer_state, completions, **_):
    """An evaluation reward that is highest at step 1."""
    return [[0, 5, 4, 5, 3, 9, 9, 9][trainer_state.global_step]] * len(completions)


class FailsOnce(grpox.Callback):
    def __init__(self, number):
        self.number = number

    def on_evaluation(self, step):
        if step.number == self.number:
            raise KeyError("the dashboard is away")


@pytest.mark.slow
def test_the_docs_early_stopping_ends_a_run_at_the_same_step_across_resumes(tmp_path, capsys):
    source = re.findall(r"```python\n(.*?)```", (ROOT / "docs/run-folder.md").read_text(), re.S)[1]
    assert len(source.splitlines()) <= 25
    (tmp_path / "stopping.py").write_text(source)
    stopping, folder = f"{tmp_path}/stopping.py:EarlyStopping", tmp_path / "run"

    def train(*callbacks, steps=7):
        changes = EVALUATED | {"eval.rewards": [by_step]}
        return support.train(folder, changes, callbacks=callbacks, steps=steps)

    with pytest.raises(KeyError, match="away"):
        train(stopping, FailsOnce(2))
    assert saved_steps(folder / "checkpoints") == [2]
    train(stopping, steps=2)  # This logs the evaluation of step 2, whose checkpoint is older.
    run = train(stopping)
    assert [row["eval_waited"] for row in run.evaluations] == [0, 0, 1, 2, 3]
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert last_evaluation(RunFolder(folder))["step"] == 4  # A sweep takes it as finished.

    assert len(train(stopping).metrics) == 4
    assert "EarlyStopping ended this run at step 4" in capsys.readouterr().err
    assert len(train(steps=5).metrics) == 5


class Recorder(grpox.Callback):
    def __init__(self):
        self.saves, self.embeddings = [], {}

    def on_step(self, step):
        assert len(step.completions) == 16 and "reward" in step.metrics
        step.memory["seen"] = (*step.memory.get("seen", ()), np.int32(step.number))
        step.log("mine/count", len(step.memory["seen"]))
        self.embeddings[step.number], self.weights = step.weights["embed"], step.weights
        if step.number == 1:
            step.save()

    def on_save(self, step):
        assert step.number in saved_steps(step.workdir / "checkpoints")
        self.saves.append(step.memory["seen"])


def test_a_callback_logs_saves_and_reads_weights_without_changing_the_run(tmp_path):
    recorder = Recorder()
    run = support.train(tmp_path / "watched", callbacks=recorder)
    assert [row.pop("mine/count") for row in run.metrics] == [1, 2, 3]
    assert recorder.saves == [[1], [1, 2, 3]]
    for number in (1, 3):
        saved = support.saved_weights(f"{run.workdir}:{number}")["embed"]
        np.testing.assert_array_equal(recorder.embeddings[number], saved)
    with pytest.raises(grpox.UserError, match="only during the call"):
        recorder.weights["embed"]
    plain = support.train(tmp_path / "plain")
    assert support.untimed(run.metrics) == support.untimed(plain.metrics)


@pytest.mark.parametrize(
    ("hook", "body", "message"),
    [
        ("on_step", lambda step: True, r"Mine.on_step returns True.*step.stop\(\)"),
        ("on_step", lambda step: step.log("reward", 1), "a name that the run itself uses"),
        ("on_step", lambda step: step.memory.update(seen={1}), "not JSON: it is a set"),
        ("on_save", lambda step: step.stop(), "already logged and saved"),
    ],
)
def test_a_hooks_mistake_is_named_and_the_step_is_kept(hook, body, message, tmp_path):
    mine = type("Mine", (grpox.Callback,), {hook: lambda self, step: body(step)})
    with pytest.raises(grpox.UserError, match=message):
        support.train(tmp_path, callbacks=[mine], steps=1)
    assert saved_steps(tmp_path / "checkpoints") == [1]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (print, "is not a callback"),
        ("early_stopping", "is not a callback"),
        (FailsOnce, "cannot be made without arguments"),
        (type("Mine", (grpox.Callback,), {"on_step_end": print}), "Did you mean 'on_step'"),
    ],
)
def test_what_is_no_callback_is_refused_before_the_run(callback, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.check(support.QUICK, callbacks=[callback])


def test_the_flag_names_a_file(capsys):
    assert main(["check", "--callback", "absent.py:Mine"]) == 2
    assert "No such file: absent.py" in capsys.readouterr().err

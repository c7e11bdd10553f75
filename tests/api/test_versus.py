import json

import numpy as np
import pytest

import grpox
from grpox.analysis.win_rates import win_rates
from grpox.cli.main import main
from tests import support

pytestmark = pytest.mark.slow

NAN = float("nan")


def test_each_prompt_weighs_the_same_and_unscored_pairs_are_left_out():
    ours, theirs = [[1, 1], [0, NAN], [0.55, 0], [NAN, 1]], [[0, 1], [1, 0], [0.5, 1], [0, NAN]]
    found = win_rates(ours, theirs, tie=0.1)
    expected = {"win": 1 / 6, "lose": 1 / 2, "tie": 1 / 3, "net": -1 / 3, "unscored": 3 / 8}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert -1 <= found["net/low"] < 0 < found["net/high"] <= 1
    assert win_rates([[NAN]], [[1]]) == {"unscored": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versus")
    rows = "".join(json.dumps(row) + "\n" for row in support.ROWS)
    (folder / "rows.jsonl").write_text(rows)
    changes = {"checkpoint.every": 1, "checkpoint.keep": 3, "eval.samples": 4}
    changes |= {"reward": f"{support.__file__}:odd_first_token", "data": str(folder / "rows.jsonl")}
    support.train(folder / "run", changes)
    return folder / "run"


def test_rates_are_those_of_two_evaluations(run):
    data = str(run.parent / "rows.jsonl")
    ours, theirs = (
        np.array([row["reward"] for row in grpox.evaluate(model=model, data=data)[1]])
        for model in (str(run), f"{run}:1")
    )
    found = grpox.versus(run, f"{run}:1", data=data, forget=support.ROWS[:4])
    assert list(found) == ["main", "forget"] and (ours != theirs).any()
    assert found["main"]["win"] == pytest.approx((ours > theirs).mean())
    assert found["main"]["lose"] == pytest.approx((ours < theirs).mean())
    assert found["forget"]["net"] == pytest.approx((ours - theirs)[:16].mean())


def test_a_model_ties_with_itself_even_under_a_noisy_judge(run):
    def noise(completions, **_):
        return np.random.default_rng(0).random(len(completions)).tolist()

    assert grpox.versus(run, run, data=support.ROWS, reward=noise)["test"]["tie"] == 1


def test_the_command_prints_a_table_and_names_a_missing_model(run, capsys):
    arguments = ["--data", str(run.parent / "rows.jsonl"), "--reward", "exact_match"]
    assert main(["versus", str(run), f"{run}:1", *arguments]) == 0
    assert "test   0.0%   0.0% 100.0%  +0.0% (" in capsys.readouterr().out
    assert main(["versus", str(run), f"{run}:9", *arguments]) == 2
    assert "no checkpoint '9'" in capsys.readouterr().err


def test_a_run_warns_when_a_logged_reward_falls_as_the_reward_rises(tmp_path, capsys):
    def rising(completions, trainer_state, **_):
        return [float(trainer_state.global_step)] * len(completions)

    def falling(**given):
        return [-value for value in rising(**given)]

    rewards = [rising, grpox.Reward(falling, role="logged")]
    support.train(tmp_path, reward=rewards, steps=20)
    assert "logged reward 'falling' has fallen" in " ".join(capsys.readouterr().err.split())

"""reasoning-gym's tasks as data, and their scorers as a reward."""

import inspect
import json
import os
import re
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.data.sources import load_examples
from grpox.data.tasks import gym, gym_library
from grpox.data.tasks.splits import SPLITS
from grpox.rewards.reward_set import RewardSet
from grpox.rewards.verifiers import gym_check
from tests import requirements, support

library = requirements.module("reasoning_gym")

# 200 different problems exist.
SUMS = "reasoning_gym:chain_sum,min_terms=2,max_terms=2,max_digits=1,size=3000"


@pytest.fixture(scope="module")
def reward_set():
    with RewardSet(["reasoning_gym"], workers=1) as reward_set:
        yield reward_set


@pytest.mark.slow
def test_a_small_problem_space_is_split_without_overlap_or_repeats():
    splits = [load_examples(SUMS, split=split) for split in SPLITS]
    prompts = [row.prompt for rows in splits for row in rows]
    assert len(prompts) == len(set(prompts)) == 200
    assert len({rows.fingerprint for rows in splits}) == 3
    for rows, split in zip(splits, SPLITS, strict=True):
        assert (rows.split, rows.has_held_out, rows.notes) == (split, True, ())
        assert rows.default_rewards == ("reasoning_gym",)
    for row in splits[0]:
        a, sign, b = re.search(r"(\d) ([-+]) (\d) =", row.prompt).groups()
        assert int(row.answer) == int(a) + int(sign + b)


@pytest.mark.slow
def test_other_settings_keep_test_prompts_out_of_training_and_change_the_fingerprint():
    other = load_examples(SUMS + ",seed=5000")
    assert {x.prompt for x in other} == {x.prompt for x in load_examples(SUMS)}
    assert other.fingerprint != load_examples(SUMS).fingerprint
    respelled = "reasoning_gym:chain_sum, size=3000, max_digits=1, max_terms=2, min_terms=2"
    assert load_examples(respelled).fingerprint == load_examples(SUMS).fingerprint


@pytest.mark.slow
def test_rows_do_not_follow_the_hash_seed_and_nothing_heavy_is_imported():
    code = (
        "import sys\n"
        "from grpox.data.sources import load_examples\n"
        "from grpox.rewards.verifiers import gym_check\n"
        "rows = load_examples('reasoning_gym:ransom_note,size=30')\n"
        "assert 'reasoning_gym' not in sys.modules\n"
        "assert gym_check.check(rows[0].answer, rows[0].columns['reasoning_gym']).correct\n"
        "assert 'jax' not in sys.modules\n"
        "print(rows.fingerprint)\n"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=requirements.ROOT,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    )
    assert first == second


def test_settings_are_python_or_json_values():
    assert gym_library.parse("a,b=1,c=0.5,d=true,e=False,f=['+', '-'],g=text,h=(1,2)") == (
        "a",
        {"b": 1, "c": 0.5, "d": True, "e": False, "f": ["+", "-"], "g": "text", "h": (1, 2)},
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("max_term=3", "Did you mean 'max_terms'"),
        ("max_terms=many", "max_terms of reasoning_gym:chain_sum must be a whole number"),
        ("allow_negation=no", "must be true or false"),
        ("seed=null", "must be a whole number"),
        ("size=0", "1 or more"),
        ("min_terms=9", "max_terms must be >= min_terms"),
        ("max_terms", "NAME,KEY=VALUE"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UserError, match=message):
        name, given = gym_library.parse(f"chain_sum,{settings}")
        gym_library.create(name, {"size": 1} | given)


@pytest.mark.slow
def test_mistakes_in_the_source(monkeypatch):
    with pytest.raises(UserError, match="Did you mean 'chain_sum'"):
        load_examples("reasoning_gym:chainsum")
    with pytest.raises(UserError, match="Did you mean 'reasoning_gym:NAME'"):
        load_examples("reasoning-gym")
    with pytest.raises(UserError, match="Unknown split 'dev'"):
        load_examples(SUMS, split="dev")
    with pytest.raises(UserError, match="too few problems for a test split"):
        load_examples("reasoning_gym:chain_sum,size=1", split="test")
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match=re.escape('pip install ".[reasoning-gym]"')):
        load_examples(SUMS)


def test_every_scorer_that_runs_the_answer_is_refused():
    runs = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry\[|metadata\[)")
    tasks = library.factory.DATASETS
    found = {name for name in tasks if runs.search(inspect.getsource(tasks[name][0].score_answer))}
    assert "countdown" in found
    for name in found:
        with pytest.raises(UserError, match="runs the model's answer as Python code"):
            load_examples(f"reasoning_gym:{name}")
    assert {*gym_library.REFUSED, *gym._SIZES} <= set(tasks)


def test_the_answer_is_in_the_last_tags_or_else_the_whole_text(reward_set):
    row = next(row for row in load_examples(SUMS) if row.answer == "12")
    cases = {
        "<answer>7</answer> No: <answer>\n12\n</answer> Done.": (1, 1, 1),
        "So <answer>12": (1, 1, 1),
        " 12\n": (1, 1, 1),
        "It is 12": (2 / 8, 0, 1),
        "12 <answer>7</answer>": (0, 0, 1),
        "12 <answer> </answer>": (0, 0, 0),
    }
    scores = reward_set.score([Completion(row, text) for text in cases])
    found = zip(scores.total, scores.correct, scores.readable, strict=True)
    assert_allclose(list(found), list(cases.values()))


def test_a_task_without_a_reference_answer_is_scored(reward_set):
    rows = load_examples("reasoning_gym:graph_color,size=20")
    reward_set.probe(rows)
    entry = rows[0].columns["reasoning_gym"].entry()
    assert entry["answer"] is None and rows[0].answer == ""
    right = entry["metadata"]["possible_answer"]
    texts = json.dumps(right), json.dumps(dict.fromkeys(right, 1))
    scores = reward_set.score([Completion(rows[0], text) for text in texts])
    assert_allclose(scores.total, [1, 0.01])
    assert_array_equal(scores.correct, [1, 0])


def test_a_blank_answer_is_right_where_the_reference_is_empty(reward_set):
    rows = load_examples("reasoning_gym:ab,size=100")
    scores = reward_set.score([Completion(row, "<answer></answer>") for row in rows])
    assert_array_equal(scores.correct, [row.answer == "" for row in rows])
    assert 0 < scores.correct.mean() < 1


def test_text_on_which_a_scorer_raises_is_unreadable():
    task = "prime_factorization,seed=0,size=1"
    ((_, answer, entry),) = gym_library.generate(*gym_library.parse(task))
    assert gym_check.check(answer, gym.Problem(task, entry)) == (1, 1, 1)
    assert gym_check.check("no idea", gym.Problem(task, entry)) == (0, 0, 0)


@pytest.mark.slow
def test_a_slow_scorer_meets_the_time_limit():
    row = load_examples("reasoning_gym:coin_flip,size=20")[0]
    with RewardSet(["reasoning_gym"], timeout_seconds=1, workers=1) as reward_set:
        scores = reward_set.score([Completion(row, text) for text in ("1e999999999", row.answer)])
    assert_array_equal([scores.total, scores.correct], [[0, 1], [0, 1]])
    assert scores.metrics["rewards/reasoning_gym/timeouts"] == 0.5


def test_the_reward_refuses_other_data(reward_set):
    with pytest.raises(UserError, match="scores only rows of --data reasoning_gym:NAME"):
        reward_set.probe([Example("q", "1", {"reasoning_gym": "chain_sum"})])


@pytest.mark.slow
def test_training_uses_the_default_reward_and_the_test_split(tmp_path):
    reward = {"functions": (), "workers": 1}
    changes = {"data": SUMS, "reward": reward, "steps": 2, "eval": {"limit": 4, "samples": 4}}
    run = support.train(tmp_path, changes)
    assert [row["rewards/reasoning_gym/crashes"] for row in run.metrics] == [0, 0]
    assert all(0 <= row["rewards/reasoning_gym/mean"] <= 1 for row in run.metrics)
    assert run.evaluations[-1]["step"] == 2 and "eval_accuracy" in run.evaluations[-1]

"""Several sources of data in one run, and a run's length in epochs."""

import json

import numpy as np
import pytest

import grpox
from grpox.cli.main import main
from grpox.config.mixture import named_sources
from grpox.config.sweep import read_sweep
from grpox.core.example import Completion, Example
from grpox.data.order import interleaved_indices
from grpox.rewards.by_source import RewardsBySource
from grpox.rewards.reward_set import RewardSet
from grpox.runs.run_folder import RunFolder
from grpox.sweeps.arms import check_arm
from tests import support

SMALL, LARGE = support.ROWS[:2], support.ROWS[2:]


def seven(prompts, **_):
    assert set(prompts) <= {row["prompt"] for row in SMALL}
    return [7.0] * len(prompts)


def test_sources_take_turns_by_weight_and_each_has_its_own_epochs():
    whole = interleaved_indices(0, [3, 5], [3, 1], 0, 40)
    assert (whole >= 3).tolist() == [False, False, True, False] * 10
    assert all(sorted(epoch) == [0, 1, 2] for epoch in whole[whole < 3].reshape(-1, 3))
    assert all(sorted(epoch) == [3, 4, 5, 6, 7] for epoch in whole[whole >= 3].reshape(-1, 5))


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.1, 0.7, 0.2), (1000, 1, 3.3)])
def test_the_order_is_the_same_from_any_cursor(weights):
    whole = interleaved_indices(3, [4, 1, 9], weights, 0, 210)
    pieces = [interleaved_indices(3, [4, 1, 9], weights, cursor, 7) for cursor in range(0, 210, 7)]
    assert np.concatenate(pieces).tolist() == whole.tolist()


def test_each_source_is_scored_by_its_own_rewards():
    rows = [("a", "4"), ("b", "#### 4"), ("c", "4"), ("b", "#### 4.0"), ("a", "4.0")]
    completions = [Completion(Example("", "4", source=source), text) for source, text in rows]
    with (
        RewardSet(["exact_match"]) as a,
        RewardSet(["gsm8k"]) as b,
        RewardSet(["exact_match,weight=2"]) as c,
    ):
        rewards = RewardsBySource({"a": a, "b": b, "c": c})
        scores = rewards.score(completions)
        assert rewards.score([]).values.shape == (0, 3)
    assert rewards.names == ("exact_match", "gsm8k", "c/exact_match")
    assert scores.total.tolist() == [1, 1, 2, 1, 0] and scores.correct.tolist() == [1, 1, 1, 1, 0]
    assert np.nonzero(~np.isnan(scores.values))[1].tolist() == [0, 1, 2, 1, 0]


@pytest.mark.slow
def test_a_mixture_has_rewards_and_results_by_source_and_resumes(tmp_path):
    sources = {"small": {"data": SMALL, "rewards": [seven]}, "large": LARGE}
    mixed = {"data": {"source": sources, "weights": [1, 3]}, "steps": 400}
    mixed["eval"] = {"sets": {"small": SMALL}, "samples": 4}
    whole = support.train(tmp_path / "whole", mixed, epochs=2)
    assert [row["step"] for row in whole.metrics] == [1, 2, 3]  # 2 x 6 rows, 4 in a step.
    assert whole.evaluations[-1]["eval_small/reward"] == 7

    logged = RunFolder(whole.workdir).read("completions")
    for row in whole.metrics:
        large = [r["reward"] for r in logged if (r["step"], r["source"]) == (row["step"], "large")]
        assert len(large) == 12 and row["sampling/share[small]"] == 0.25
        assert row["reward[small]"] == row["rewards/seven/mean"] == 7
        assert row["reward[large]"] == row["accuracy[large]"] == pytest.approx(np.mean(large))
    assert "1+1=" not in (whole.workdir / "config.json").read_text()

    assert len(support.train(tmp_path / "parts", mixed, epochs=0.5).metrics) == 1
    parts = support.train(tmp_path / "parts", mixed, epochs=2)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    with pytest.raises(grpox.UserError, match=r"data\.weights was"):
        support.train(tmp_path / "parts", mixed | {"data.weights": [1, 1]})


def test_a_run_on_files_goes_on_from_its_record_by_steps_or_by_epochs(tmp_path):
    for name, rows in (("small", SMALL), ("large", LARGE)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sources = named_sources([f"{tmp_path}/small.jsonl", f"{tmp_path}/large.jsonl"])
    changes = {"data.source": sources, "reward": "exact_match", "steps": 400}
    folder = support.train(tmp_path / "run", changes, epochs=0.5).workdir
    assert len(grpox.train(workdir=folder, steps=2).metrics) == 2
    assert len(grpox.train(workdir=folder, epochs=2).metrics) == 3


def test_repeated_flags_make_a_mixture_with_a_set_for_each_task(capsys):
    flags = "--data addition --data sorting:3-4 --config.data.weights=3,1 --config.eval.limit=8"
    assert main(["check", *flags.split(), "--config.warm_start.steps=0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["evaluation_prompts"] == {
        "addition": 8,
        "sorting": 8,
    }


def test_sources_are_named_after_their_files_unless_those_are_alike():
    specs = ["a/train.jsonl", "b/train.jsonl", "openai/gsm8k:main", "data/x.csv.gz"]
    assert list(named_sources(specs)) == ["a_train_jsonl", "b_train_jsonl", "gsm8k", "x"]


def test_a_sweep_takes_a_mixture_of_tasks_and_rows():
    base = {"data.source": {"addition": "addition", "mine": SMALL}}
    sweep = read_sweep({"base": base, "arms": {"grpo": {}}, "learning_rates": [1e-4, 1e-3]}, {})
    assert check_arm(sweep.arms[0], sweep).defining_settings["data.source.addition"] == "addition"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.weights": [1, 2]}, "data.weights is for a mixture"),
        ({"data.source": {"a": SMALL, "b": LARGE}, "data.weights": [1]}, "each source: a, b"),
        ({"data.source": {"a": SMALL, "b": LARGE}, "data.weights": [1, 0]}, "above 0"),
        ({"data.source": {"a": SMALL, "b": {"rewards": "math"}}}, "data.source.b has no `data`"),
        ({"data.source": {"a": {"data": SMALL, "reward": "math"}}}, "'data.source.a.rewards'"),
        ({"data.source": {"a b": SMALL}}, "needs a name of letters"),
        ({"data.source": {"a": SMALL, "b": LARGE}, "method": "dpo"}, "cannot be mixed"),
        (
            {
                "data.source": {"a": SMALL, "b": LARGE},
                "data": {"max_prompt_tokens": 5, "overlong": "drop"},
                "data.source.b": LARGE[1:],
            },
            "Every prompt of the source 'b' is too long",
        ),
        ({"epochs": 0}, "epochs is 0"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.check(support.QUICK, **changes)

"""Fitting scorers, evaluating them, and using them as rewards."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import grpox
from grpox.cli.main import main
from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.methods.shared.recipe import Recipe
from grpox.rewards.reward_set import RewardSet
from grpox.runs.run_folder import RunFolder
from tests import support

pytestmark = pytest.mark.slow

KINDS = ("bradley_terry", "advantage_model", "ranker")
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["answer"], "rejected": "xy"} for row in support.ROWS
]


def scores(reward, groups, **options):
    completions = [Completion(Example(p), text) for p, texts in groups for text in texts]
    with RewardSet([reward]) as scorer:
        return scorer.score(completions, **options)


def stored(folder):
    return load_file(folder / "scorer.safetensors")


def logged_scores(folder):
    return [row["reward"] for row in RunFolder(folder).read("evaluations")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_learns_and_its_folder_scores_as_it_did(kind):
    run = support.scorer(kind)
    # A new head says 0: log 2 for a pair, and 2 softplus(-2.5) more with the bound.
    first = {"bradley_terry": 0.693147, "advantage_model": 0.693147 + 0.157779}
    assert run.metrics[0]["loss"] == pytest.approx(
        first.get(kind, run.metrics[0]["loss"]), abs=1e-5
    )
    assert run.metrics[0]["accuracy"] == 0.5 and run.evaluations[-1]["eval_accuracy"] > 0.9
    assert run.evaluations[-1]["eval_test/lists/pairs"] == 6 * 5
    assert "Reliability on test" in (run.workdir / "report.html").read_text()

    metrics, _ = grpox.evaluate(
        model=run.workdir, data=support.PREFERENCES, mesh=support.QUICK["mesh"]
    )
    assert {"step": 6, **metrics} == pytest.approx(run.evaluations[-1])
    groups = [(row["prompt"], row["completions"]) for row in support.PREFERENCES]
    alone = np.concatenate([scores(run.workdir, [group]).total for group in groups[:2]])
    np.testing.assert_allclose(alone, logged_scores(run.workdir)[:6], atol=1e-5)


def test_margins_and_weights_come_from_columns(tmp_path):
    pairs = [row | {"m": 1, "weight": 15} for row in support.PREFERENCES[1::2]]
    rows = [row | {"m": 2.5} for row in support.PREFERENCES[::2]]
    given = {"scorer.margin_column": "m", "data": [*rows[-2:], *pairs[-2:]], "steps": 1}
    # Lists have 5 pairs, so they weigh a quarter. With m = 1 the bound is 2 softplus(-1).
    expected = 0.693147 + 0.25 * 0.157779 + 0.75 * 0.626523
    run = support.fit(tmp_path, "advantage_model", given)
    assert run.metrics[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_resumed_fit_is_exact_and_another_mesh_agrees(tmp_path):
    whole = support.scorer("ranker")
    support.fit(tmp_path / "parts", "ranker", steps=2)
    with support.compilations() as later:
        parts = support.fit(tmp_path / "parts", "ranker")
    assert not later and support.untimed(parts.metrics) == support.untimed(whole.metrics)
    support.assert_trees_close(stored(parts.workdir), stored(whole.workdir), 0)
    with pytest.raises(UserError, match=r"scorer\.kind was 'ranker'"):
        support.fit(tmp_path / "parts", "bradley_terry")

    layout = {"mesh": {"fsdp": 2, "tensor": 2}, "batch.microbatch_rows": 3, "steps": 2}
    split = support.fit(tmp_path / "split", "ranker", layout)
    for name in ("loss", "grad_norm"):
        found, expected = ([row[name] for row in run.metrics[:2]] for run in (split, whole))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("setting", [{"model.lora_rank": 2}, {"scorer.freeze": True}])
def test_a_frozen_checkpoint_is_named_and_not_copied(setting, tmp_path):
    base = support.save_checkpoint(tmp_path / "base")
    model = {"name": base, "dtype": "float32"}  # That of a scorer outside a run.
    settings = setting | {"model": model, "eval.data": support.PREFERENCES, "steps": None}
    given = {k: v for k, v in (support.QUICK_FIT | settings).items() if v is not None}
    run = grpox.fit(given, workdir=tmp_path / "fit")
    assert len(run.metrics) == 3  # One pass: 12 rows in steps of 4.
    assert all(name.startswith("score/") or "lora" in name for name in stored(run.workdir))
    row = support.PREFERENCES[0]
    found = scores(run.workdir, [(row["prompt"], row["completions"])]).total
    np.testing.assert_allclose(found, logged_scores(run.workdir)[:4], atol=1e-5)

    support.save_checkpoint(tmp_path / "base", "bfloat16")
    with pytest.raises(UserError, match="fitted on other weights"):
        RewardSet([run.workdir])


def test_the_ranker_sees_a_group_together_in_any_order():
    folder, texts = support.scorer("ranker").workdir, ["12", "xy", "+-", "7"]
    found = scores(folder, [("1+1=", texts)]).total
    order = [2, 0, 3, 1]
    shuffled = scores(folder, [("1+1=", [texts[i] for i in order])]).total
    np.testing.assert_allclose(shuffled, found[order], atol=1e-6)
    twice = scores(folder, [("1+1=", texts), ("1+1=", ["12", "1", "2", "3"])], group_size=4).total
    np.testing.assert_allclose(twice[:4], found, atol=1e-6)
    assert abs(twice[4] - found[0]) > 1e-3


class Expected(grpox.Transform):
    stage = grpox.Stage.SHAPE

    def update(self, batch, state, context):
        expected = batch.extras["expected_rewards"]
        return batch, state, {"e": expected.mean(), "spread": expected.std(-1).max()}


def test_an_advantage_model_gives_its_weighted_expectation_to_the_method(tmp_path):
    folder = support.scorer("advantage_model").workdir
    method = Recipe(name="spy", parts=(Expected(),))
    run = support.train(tmp_path, reward=f"{folder},weight=3", method=method, steps=1)
    rows, (metrics,) = RunFolder(tmp_path).read("completions"), run.metrics
    plain = scores(folder, [(row["prompt"], [row["completion"]]) for row in rows])
    np.testing.assert_allclose([row["reward"] for row in rows], 3 * plain.total, atol=1e-4)
    assert metrics["e"] == pytest.approx(3 * plain.expected.mean(), abs=1e-5)
    assert metrics["spread"] < 1e-6 < abs(metrics["e"])
    assert "rewards/advantage_model/mean" in metrics and "accuracy" not in metrics


def test_a_resume_follows_a_moved_scorer_and_notices_changed_weights(tmp_path):
    copy = shutil.copytree(support.scorer("bradley_terry").workdir, tmp_path / "first")
    given = {"method": "rlrr", "steps": 1}
    run = support.train(tmp_path / "run", given, reward=copy)
    assert run.metrics[0]["rlrr/effective_groups"] == 1
    moved = copy.rename(tmp_path / "second")
    support.train(tmp_path / "run", given, reward=moved)
    weights = stored(moved)
    save_file(weights | {"score/kernel": -weights["score/kernel"]}, moved / "scorer.safetensors")
    with pytest.raises(UserError, match="the list of rewards was"):
        support.train(tmp_path / "run", given, reward=moved)

    record = json.loads((moved / "scorer.json").read_text())
    (moved / "scorer.json").write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade grpox"):
        RewardSet([moved])


def test_dpo_trains_on_a_file_s_pairs_without_a_reward(tmp_path):
    run = support.train(tmp_path / "dpo", data=PAIRS, reward=(), method="dpo", steps=4)
    assert run.metrics[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert run.metrics[-1]["rewards/accuracies"] == 1 and run.metrics[-1]["num_tokens"] == 0
    found = grpox.check(support.QUICK, data=PAIRS, reward=(), method="dpo")
    assert found["rewards"] == {} and found["batch"]["group_size"] == 2
    fitted = support.fit(tmp_path / "scorer", "bradley_terry", model=str(run.workdir), steps=1)
    assert "embed" in stored(fitted.workdir)


def test_the_commands(tmp_path, capsys):
    file, folder = tmp_path / "lists.jsonl", tmp_path / "fit"
    file.write_text("".join(json.dumps(row) + "\n" for row in support.PREFERENCES))
    mesh = ["--config.mesh.data=1", "--config.mesh.fsdp=1"]
    small = [
        *mesh,
        "--config.model.width=32",
        "--config.model.dtype=float32",
        "--config.batch.prompts=4",
    ]
    assert not main(
        ["fit", "--kind", "ranker", "--data", str(file), "--workdir", str(folder), *small]
    )
    assert not main(["fit", "--workdir", str(folder), "--steps", "4"])
    assert len(RunFolder(folder).read("metrics")) == 4
    plot = tmp_path / "plot.html"
    assert not main(["eval", "--model", str(folder), "--data", str(file), "--plot", str(plot)])
    printed = capsys.readouterr().out
    assert "test/ece: " in printed and "test/pairs/score_std: " in printed
    assert "Reliability on test" in plot.read_text()
    file.write_text('{"prompt": "1+1=", "completion": "2"}\n')
    assert not main(["score", str(file), "--reward", str(folder), *small])
    found = json.loads(capsys.readouterr().out)
    assert found["correct"] is None and found["scores"] == {"fit": found["reward"]}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("pairwise", {}, "must be one of: bradley_terry"),
        ("ranker", {"data": "sorting"}, "there is no preference"),
        ("ranker", {"reward": "math"}, "does not take a reward"),
        ("ranker", {"scorer.margin": 1}, "belong to --kind advantage_model"),
        ("ranker", {"scorer.freeze": True, "model.lora_rank": 2}, "takes no LoRA"),
        ("ranker", {"data.max_completion_tokens": 4}, "row 10: a completion has 5 tokens"),
        ("advantage_model", {"scorer.margin_column": "m"}, "row 1: there is no column 'm'"),
        ("advantage_model", {"scorer.margin_column": "task"}, "row 1: 'task' must hold finite"),
        (
            "advantage_model",
            {"data": [PAIRS[0] | {"importance_weights": [1, 2]}], "scorer.count": 2},
            "Set scorer.count above 2",
        ),
    ],
)
def test_a_fit_refuses(kind, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        support.fit(tmp_path, kind, changes)


def test_training_refuses(tmp_path, capsys):
    assert main(["explain", "advantage_model", "--rewards", "1,0"]) == 2
    assert "needs a fitted Advantage Model" in capsys.readouterr().err
    folder = str(support.scorer("bradley_terry").workdir)
    logged = f"{support.scorer('advantage_model').workdir},role=logged"
    for settings, message in (
        ({"method": "advantage_model", "reward": [folder, logged]}, "needs a fitted Advantage"),
        ({"model": folder}, "is a scorer's folder"),
        ({"reward": str(tmp_path)}, "holds no scorer"),
        ({"reward": f"{folder},pool=true"}, "runs on the device"),
        ({"scorer.kind": "ranker"}, "belong to `grpox fit`"),
        ({"method": "dpo+selective_rehearsal", "data": PAIRS}, "cannot work without samples"),
    ):
        with pytest.raises(UserError, match=message):
            grpox.check(support.QUICK, **settings)


def test_a_sweep_takes_a_scorer(tmp_path):
    base = support.QUICK | {"reward": support.scorer("ranker").workdir, "steps": 1}
    base["eval"] = {"data": support.ROWS[:4], "samples": 4}
    found = grpox.sweep({"base": base, "arms": ["rlrr"], "seeds": 1}, workdir=tmp_path, workers=1)
    assert not found.failures and np.isfinite(found.rows[0]["score"])

import json
import re

import jax
import numpy as np
import optax
import pytest

import grpox
from grpox.models import lora, saving
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.requirements import ROOT

GAP = "sampling/sampling_logp_difference/max"


def completions(run):
    return [
        (row["prompt"], row["completion"]) for row in RunFolder(run.workdir).read("completions")
    ]


def test_a_run_leaves_the_promised_files(tmp_path):
    run = support.train(tmp_path, {"batch": {"prompts": 3, "group_size": 8, "microbatch_rows": 2}})

    assert {"config.json", "report.html", "checkpoints", "tensorboard"} <= {
        p.name for p in tmp_path.iterdir()
    }
    assert [(m["step"], m["sampling/prompts"], m["sampling/completions"]) for m in run.metrics] == [
        (step, 3, 24) for step in (1, 2, 3)
    ]
    samples = RunFolder(tmp_path).read("completions")
    rewards = np.array([row["reward"] for row in samples[:24]]).reshape(3, 8)
    expected = (rewards - rewards.mean(1, keepdims=True)) / (
        rewards.std(1, ddof=1, keepdims=True) + 1e-6
    )
    np.testing.assert_allclose(
        [row["advantage"] for row in samples[:24]], expected.ravel(), atol=1e-5
    )
    assert run.metrics[0]["reward"] == rewards.mean()
    assert run.metrics[-1]["num_tokens"] == sum(
        24 * m["completions/mean_length"] for m in run.metrics
    )


@pytest.mark.slow
def test_training_raises_the_reward_and_keeps_the_best_weights(tmp_path):
    sets = {
        "easy": {"data": support.ROWS[:2]},
        "never": {"data": support.ROWS, "rewards": "exact_match"},
    }
    changes = {"eval": {"every": 10, "samples": 4, "sets": sets}, "optimizer.horizon": 100}
    run = support.train(tmp_path, changes, steps=25)

    assert [row["step"] for row in run.evaluations] == [0, 10, 20, 25]
    assert run.metrics[0]["reward"] < 0.8 and np.mean([m["reward"] for m in run.metrics[-5:]]) > 0.9
    last = run.evaluations[-1]
    assert last["eval_reward"] == (last["eval_easy/reward"] + last["eval_never/reward"]) / 2
    assert len(RunFolder(tmp_path).read("evaluations")) == 4 * (2 + 6) * 4
    best = max(run.evaluations, key=lambda row: row["eval_reward"])["step"]
    assert [path.name for path in (tmp_path / "best").iterdir()] == [str(best)]


@pytest.mark.slow
def test_the_warm_start_fits_its_demonstrations(tmp_path):
    changes = {"warm_start": {"steps": 150, "rows": 6, "learning_rate": 1e-2}, "sampler.stop": ()}
    changes["eval"] = {"data": support.ROWS, "temperature": 0, "samples": 4}
    run = support.train(tmp_path, changes, reward="exact_match", steps=0)

    assert run.evaluations[0]["eval_accuracy"] == 1
    assert RunFolder(tmp_path / "warm_start").read("metrics")[0]["loss"] == pytest.approx(
        np.log(99), abs=0.5
    )


@pytest.mark.slow
def test_bfloat16_keeps_small_updates_and_a_steady_gap(tmp_path):
    model = support.save_checkpoint(tmp_path / "model", "bfloat16")
    steady = optax.stateless(lambda gradient, _: jax.tree.map(lambda g: g * 0 - 1e-4, gradient))
    changes = {"model": {"name": model, "dtype": "bfloat16"}, "optimizer.name": steady}
    support.train(tmp_path / "run", changes, steps=50)
    run = support.train(tmp_path / "run", changes, steps=100)

    np.testing.assert_allclose(support.saved_weights(run.workdir)["norm/scale"], 0.99, atol=1e-4)
    gaps = [row[GAP] for row in run.metrics]
    assert max(gaps) < 0.05 and np.mean(gaps[50:]) < 2 * np.mean(gaps[:50]) + 1e-3


@pytest.mark.slow
def test_the_reference_is_the_starting_adapter_for_good(tmp_path):
    source, model = support.source(), support.save_checkpoint(tmp_path / "model")
    adapter = {k: v + 0.1 for k, v in lora.init(source.arch, 2, jax.random.key(1)).items()}
    saving.save_adapter(source, adapter, 2.0, model, tmp_path / "adapter")
    changes = {
        "model": {"name": model, "adapter": str(tmp_path / "adapter")},
        "method.kl.beta": 0.1,
    }
    support.train(tmp_path / "run", changes, steps=5)
    run = support.train(tmp_path / "run", changes, steps=6)

    assert run.metrics[0]["kl"] < 1e-9 and run.metrics[-1]["kl"] > 1e-4
    from grpox.runs.checkpoints import Checkpoints

    with Checkpoints(tmp_path / "run" / "checkpoints") as saved:
        assert "frozen" not in saved.notes(6)["trees"]
        support.assert_trees_close(
            saved.restore(6, {"reference": adapter})["reference"], adapter, 0
        )


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_the_sampler_has_the_new_weights_also_after_a_resume(tmp_path, rank):
    changes = {"model.lora_rank": rank, "optimizer.learning_rate": 0.05}
    support.train(tmp_path / "run", changes, steps=2)
    run = support.train(tmp_path / "run", changes, steps=3)
    still = support.train(tmp_path / "still", changes | {"optimizer.learning_rate": 0})

    assert all(row[GAP] < 1e-4 for row in run.metrics)
    moved = [
        abs(a["entropy"] - b["entropy"]) for a, b in zip(run.metrics, still.metrics, strict=True)
    ]
    assert moved[0] == 0 and min(moved[1:]) > 1e-3


@pytest.mark.slow
def test_keys_never_repeat_and_follow_the_seed_alone(tmp_path):
    def sample(name, **more):
        changes = {
            "batch": {"prompts": 1, "group_size": 8},
            "mesh.data": 2,
            "optimizer.learning_rate": 0,
        }
        changes["sampler"] = {"max_new_tokens": 16, "stop": ()}
        return completions(
            support.train(tmp_path / name, changes, data=support.ROWS[:1], steps=2, **more)
        )

    first = sample("first")
    assert len(set(first)) == 16
    assert sample("evaluated", eval={"data": support.ROWS[:1], "every": 1}) == first
    assert not set(sample("other", seed=1)) & set(first)


def test_training_sees_the_sampled_ids_and_not_their_text(tmp_path):
    seen = []

    def reward(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return support.odd_first_token(completion_ids)

    run = support.train(tmp_path, {"sampler.stop": ()}, reward=reward)
    # Decoding drops special tokens, so encoding these texts would not give their ids back.
    encode = support.source().tokenizer.encode
    assert any(encode(text) != ids[: len(ids) - (ids[-1] == 0)] for text, ids in seen[-48:])
    assert all(row[GAP] < 1e-4 for row in run.metrics)


def test_logged_accuracy_and_cost_cover_dropped_groups(tmp_path):
    seen = []

    def reward(prompts, completion_ids, **_):
        scores = [float(p.startswith("1") and i % 2) for i, p in enumerate(prompts)]
        seen.append((scores, sum(map(len, completion_ids))))
        return scores

    (row,) = support.train(tmp_path, method="dapo", reward=reward, steps=1).metrics
    rounds = seen[-row["sampling/rounds"] :]
    assert len(rounds) > 1 and row["frac_zero_advantage"] == 0
    assert row["accuracy"] == pytest.approx(np.mean([s for scores, _ in rounds for s in scores]))
    assert row["sampled_tokens"] == sum(tokens for _, tokens in rounds)


@pytest.mark.slow
def test_prompts_of_any_length_share_their_programs(tmp_path):
    rows = [{"prompt": "7" * n, "answer": "7"} for n in (*range(3, 41, 4), 200, 290, 300)]
    changes = {
        "method": {"name": "dapo", "kl": {"beta": 0.1, "final_beta": 0.0}},
        "batch.group_size": 2,
    }
    with support.compilations() as first:
        run = support.train(tmp_path / "a", changes, data=rows, steps=20)
    with support.compilations() as second:
        support.train(tmp_path / "b", changes, data=rows, steps=20)

    assert len({row["sampling/rounds"] for row in run.metrics}) > 1
    assert first.count("jit(accumulate)") == 1 and first.count("jit(_score)") == 1
    assert not second
    assert run.metrics[0]["time/compile"] > run.metrics[0]["step_time"]


@pytest.mark.slow
def test_a_short_last_batch_counts_once():
    rows = [{"prompt": f"{n}=", "answer": str(n)} for n in range(5)]
    metrics, samples = grpox.evaluate(
        {
            "model.width": 32,
            "batch": {"prompts": 1, "group_size": 4},
            "mesh.fsdp": 1,
            "mesh.data": 1,
            "eval.samples": 1,
        },
        model="tiny",
        data=rows,
        reward=lambda answer, **_: [float(a == "4") for a in answer],
    )
    assert metrics["eval_test/pass@1"] == 0.2 and len(samples) == 5


def test_the_documented_estimator_keeps_its_state_across_a_resume(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-method.md").read_text(), re.S)[1]
    (tmp_path / "mine.py").write_text(example)
    method = f"{tmp_path}/mine.py:RunningBaseline"
    whole = support.train(tmp_path / "whole", method=method, steps=4)
    support.train(tmp_path / "parts", method=method, steps=2)
    parts = support.train(tmp_path / "parts", method=method, steps=4)

    assert len(example.splitlines()) <= 30
    own = [
        [v for k, v in row.items() if k.startswith("running_baseline/")] for row in parts.metrics
    ]
    assert len({tuple(values) for values in own}) == 4
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)


def test_a_clip_that_cannot_act_is_pointed_out(capsys):
    grpox.check(support.QUICK, method="dapo")
    assert "can never take effect" in capsys.readouterr().err
    grpox.check(support.QUICK, method={"name": "dapo", "updates": {"epochs": 2}})
    grpox.check(support.QUICK)
    assert "clip" not in capsys.readouterr().err


def test_the_record_has_hashes_and_no_secret(tmp_path):
    model = support.save_checkpoint(tmp_path / "model")
    reward = f"{support.__file__}:odd_first_token,kwargs.api_key=hunter2"
    support.train(tmp_path / "run", model=model, reward=reward, steps=1)

    text = (tmp_path / "run" / "config.json").read_text()
    assert all(
        re.fullmatch("[0-9a-f]{64}", json.loads(text)[part]["sha256"]) for part in ("model", "data")
    )
    assert "hunter2" not in text


def test_evaluate_reads_the_given_data_and_not_the_configs_sets():
    config = support.QUICK | {"eval": {"samples": 4, "sets": {"own": {"data": support.ROWS[:4]}}}}
    _, samples = grpox.evaluate(config, model="tiny", data=support.ROWS[2:])
    assert {row["prompt"] for row in samples} == {row["prompt"] for row in support.ROWS[2:]}
    with pytest.raises(grpox.UserError, match="--model"):
        grpox.evaluate(config)


def test_a_special_token_works_as_a_stop_string():
    config = support.QUICK | {"sampler": {"max_new_tokens": 8, "stop": ["<s>"]}, "eval.samples": 4}
    seen = []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return [0.0] * len(completion_ids)

    grpox.evaluate(config, model="tiny", data=support.ROWS * 6, reward=reward)
    seen, start = seen[-36 * 4 :], support.source().tokenizer.bos_token_id  # Without the trial.
    assert any(ids[-1:] == [start] for ids in seen) and not any(start in ids[:-1] for ids in seen)


def test_a_parts_caution_is_shown_unless_its_settings_answer_it(capsys):
    grpox.check(support.QUICK, method={"name": "gdepo", "gdepo_advantage": {"length_weight": 0}})
    assert "gdepo_advantage.floor=0.5" in capsys.readouterr().err
    grpox.check(support.QUICK, method="gdepo")
    assert "collapse" not in capsys.readouterr().err

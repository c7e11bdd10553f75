"""Runs with a teacher, another reference, a term's state and the sampler's likeliest tokens."""

import json

import numpy as np
import pytest

import grpox
from grpox.build.settings import training_rewards
from grpox.cli.main import main
from tests import reference, support
from tests.episodes import games
from tests.models import examples
from tests.requirements import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

SEEN = []


class Keep(grpox.Schedule):
    """Keeps each step's batch, with all that a model can add to it."""

    need: str = "GROUP"

    def needs(self):
        return {grpox.Need.OLD_LOGPS, grpox.Need[self.need]}

    def plan(self, updates, batch, rng):
        SEEN.append(batch)
        return updates, {}


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The embedded architecture, with other weights than a run starts from."""
    return support.save_checkpoint(tmp_path_factory.mktemp("models") / "other")


def plain_table(model, batch):
    """[P, G, T, vocab] the log-probs of a checkpoint or a run, from the plain reference."""
    source = support.source()
    texts = [support.ROWS[index]["prompt"] for index in batch.prompt_index]
    prompts = [np.int32(source.tokenizer.encode(text)) for text in texts]
    return reference.log_softmax(source.arch, support.saved_weights(model), prompts, batch.tokens)


def assert_scored_by(model, logps, batch):
    expected = np.take_along_axis(plain_table(model, batch), batch.tokens[..., None], -1)[..., 0]
    np.testing.assert_allclose(logps[batch.loss_mask], expected[batch.loss_mask], atol=1e-4)


def example_file(page, name, folder):
    (code,) = (
        block for block in blocks(ROOT / "docs" / page, "python") if f"class {name}" in block
    )
    assert len(code.splitlines()) <= 25
    (folder / "mine.py").write_text(code)
    return f"{folder}/mine.py:{name}"


def test_a_teacher_alone_needs_no_reward_and_draws_the_policy_to_it(tmp_path, capsys):
    teacher = examples.write_checkpoint("olmo2", tmp_path / "teacher")["model.name"]
    settings = {"reward.functions": (), "data": [{"prompt": row["prompt"]} for row in support.ROWS]}
    run = support.train(tmp_path / "run", settings, method="distill", teacher=teacher, steps=7)
    kl = [row["distill/kl"] for row in run.metrics]
    assert np.mean(kl[-2:]) < 0.8 * np.mean(kl[:2])
    assert {row["frac_zero_advantage"] for row in run.metrics} == {1}

    examples.write_checkpoint("olmo2", tmp_path / "other", intermediate_size=32)
    with pytest.raises(grpox.UserError, match="the teacher's hash"):
        support.train(tmp_path / "run", settings, method="distill", teacher=str(tmp_path / "other"))


def test_a_task_s_own_verifier_only_measures_beside_a_teacher_unless_it_is_named(tmp_path):
    def roles(*rewards):
        folder = tmp_path / str(len(rewards))
        settings = {"data": "sorting", "reward.functions": rewards, "eval.limit": 1, "steps": 0}
        support.train(folder, settings | {"eval.samples": 1}, method="distill", teacher="tiny")
        record = json.loads((folder / "config.json").read_text())
        return [(reward["function"], reward["role"]) for reward in record["rewards"]]

    assert roles() == [("exact_match", "logged"), ("zero", None)]
    assert roles("exact_match") == [("exact_match", None)]
    assert [(r["function"], r["role"]) for r in training_rewards(str(tmp_path / "0"))] == [
        ("exact_match", None)
    ]


def test_a_teacher_that_is_a_run_keeps_its_step_and_is_told_from_another(tmp_path):
    def distil(teacher, steps):
        support.train(
            tmp_path / "run", method="distill", teacher=str(tmp_path / teacher), steps=steps
        )
        return json.loads((tmp_path / "run/config.json").read_text())["teacher"]["revision"]

    support.train(tmp_path / "a", steps=1)
    support.train(tmp_path / "b", {"optimizer.learning_rate": 0.1}, steps=1)
    assert distil("a", 1) == "1"
    support.train(tmp_path / "a", steps=2)
    assert distil("a", 2) == distil("a", 2) == "1"
    with pytest.raises(grpox.UserError, match="the teacher's hash"):
        distil("b", 3)


def test_the_docs_distillation_loss_gets_the_teacher_s_likeliest_tokens(tmp_path, checkpoint):
    method = [example_file("teachers.md", "ForwardKl", tmp_path), Keep(need="TEACHER")]
    start = support.train(tmp_path / "start", {"seed": 1}, steps=0)
    run = support.train(tmp_path / "run", {"seed": 1}, method=method, teacher=checkpoint, steps=1)
    (batch,) = SEEN
    assert_scored_by(checkpoint, batch.teacher_logps, batch)
    teacher, policy = (plain_table(x, batch)[batch.loss_mask] for x in (checkpoint, start.workdir))
    teacher, policy = (
        np.take_along_axis(x, np.argsort(-teacher)[:, :8], 1) for x in (teacher, policy)
    )
    expected = (np.exp(teacher) * (teacher - policy)).sum(1).mean()
    assert run.metrics[0]["forward_kl"] == pytest.approx(expected, abs=1e-5)


def test_the_docs_entropy_bonus_follows_its_rule_across_a_resume(tmp_path):
    method = {"name": example_file("own-method.md", "KeepExploring", tmp_path)}
    method["keep_exploring"] = {"target": 6.0}
    support.train(tmp_path / "run", method=method, steps=2)
    rows = support.train(tmp_path / "run", method=method, steps=3).metrics
    entropies = np.array([row["bonus/entropy"] for row in rows])
    np.testing.assert_allclose(entropies, [row["entropy"] for row in rows], atol=1e-4)
    expected = [0, *np.cumsum(0.01 * (6 - entropies[:-1]))]
    np.testing.assert_allclose([row["bonus/weight"] for row in rows], expected, atol=1e-6)


def test_a_reference_may_be_another_model(tmp_path, checkpoint):
    settings = {"seed": 1, "reference.name": checkpoint}
    support.train(tmp_path, settings, method=["grpo", Keep(need="REFERENCE")], steps=1)
    assert_scored_by(checkpoint, SEEN[0].ref_logps, SEEN[0])


def test_a_reference_may_follow_the_policy(tmp_path):
    settings = {"reference": {"every": 2, "mix": 0.25}, "checkpoint": {"every": 1, "keep": 4}}
    method = ["grpo", Keep(need="REFERENCE")]
    start = support.train(tmp_path / "start", steps=0)
    support.train(tmp_path / "run", settings, method=method, steps=2)
    support.train(tmp_path / "run", settings, method=method, steps=3)
    assert_scored_by(start.workdir, SEEN[1].ref_logps, SEEN[1])

    first, second = map(support.saved_weights, (start.workdir, f"{tmp_path}/run:2"))
    mixed = {name: 0.75 * first[name] + 0.25 * second[name] for name in first}
    support.saving.save_model(support.source(), [mixed], 1.0, tmp_path / "mixed")
    assert_scored_by(tmp_path / "mixed", SEEN[2].ref_logps, SEEN[2])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"sampler.staleness": 1, "sampler.partial_rollouts": True}, marks=pytest.mark.slow
        ),
    ],
    ids=["fresh", "carried"],
)
def test_the_sampler_reports_its_likeliest_tokens(tmp_path, settings):
    start = support.train(tmp_path / "start", steps=0)
    run = support.train(tmp_path / "run", settings, method=["score_centering", Keep], steps=2)
    batch = SEEN[bool(settings)]  # The first weights drew it, in the carried case over two rounds.
    table, mask = plain_table(start.workdir, batch)[batch.loss_mask], batch.loss_mask
    np.testing.assert_allclose(
        batch.extras["sampler_top_logps"][mask], -np.sort(-table)[:, :8], atol=1e-4
    )
    at_ids = np.take_along_axis(table, batch.extras["sampler_top_ids"][mask], 1)
    np.testing.assert_allclose(batch.extras["sampler_top_logps"][mask], at_ids, atol=1e-4)
    assert all(row["grad_norm"] > 0 for row in run.metrics)


def test_the_likeliest_tokens_of_episodes_lie_at_their_replies(tmp_path):
    games.train(tmp_path, {"sampler.top_k": 1}, method=["score_centering", Keep], steps=1)
    (batch,), mask = SEEN, SEEN[0].loss_mask
    np.testing.assert_array_equal(batch.extras["sampler_top_ids"][mask][:, 0], batch.tokens[mask])
    np.testing.assert_allclose(
        batch.extras["sampler_top_logps"][mask][:, 0], batch.sampler_logps[mask], 1e-6
    )


def test_a_collector_can_score_tokens_of_its_own(tmp_path):
    class Reverse(grpox.Collector):
        def collect(self, count, inner, rollouts):
            batch = inner(count)
            changed = batch.replace(tokens=np.where(batch.loss_mask, 98 - batch.tokens, 0))
            SEEN.append(changed.replace(old_logps=rollouts.logps(changed)))
            return batch

    start = support.train(tmp_path / "start", steps=0)
    support.train(tmp_path / "run", method=["grpo", Reverse], steps=1)
    assert_scored_by(start.workdir, SEEN[0].old_logps, SEEN[0])


def test_another_tokenizer_is_refused(tmp_path):
    folder = examples.write_checkpoint("llama", tmp_path / "teacher")["model.name"]
    tokenizer = type(support.source().tokenizer).from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(grpox.UserError, match=r"another tokenizer.*'<new>' is None for the policy"):
        grpox.check(support.QUICK, method="distill", teacher=folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "distill"}, "Name that model with --teacher"),
        ({"teacher": "tiny"}, "no part of grpo reads it"),
        ({"teacher": "tiny", "method": "distill", "method.distill.top_k": 100}, "only 99 tokens"),
        ({"method": "score_centering", "method.score_centering.top_k": 100}, "only 99 tokens"),
        ({"method": ["grpo", Keep(need="SAMPLER_TOP_K")]}, "such as `top_k"),
        ({"teacher": "tiny", "method": "dapo+distill", "reward": ()}, "the only signal"),
        ({"method": "arpo+score_centering"}, "do not fit the rows that replay adds"),
        ({"reference.every": 2}, "Set method.kl.beta"),
        ({"reference.mix": 0.5, "method.kl.beta": 0.1}, "with reference.every"),
        ({"reference": {"name": "tiny", "every": 2}, "method.kl.beta": 0.1}, "cannot follow"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.check(support.QUICK, **settings)


def test_a_plan_counts_the_teacher_s_weights(tmp_path, capsys):
    from tests.pods.plans import QWEN3_8B, write_model

    flags = ["--teacher", write_model(QWEN3_8B, tmp_path), "--method=distill", "--devices=h100:1"]
    assert main(["check", *flags, "--config.data.max_prompt_tokens=8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["gigabytes_per_device"]["other_models"] == pytest.approx(2 * 8.19, rel=0.01)

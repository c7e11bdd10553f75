"""`check` runs a method on the fields that it will get in training."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import grpox
from grpox.config.resolve import merge, read
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.rollouts import made_up
from tests import support
from tests.episodes import games
from tests.flows import models as flows

PAIRS = {"data": support.PREFERENCES, "reward.functions": ()}


def check(method, changes=None):
    return grpox.check(merge(read(support.QUICK), read(changes)), method=method)


def warnings(capsys):
    return " ".join(capsys.readouterr().err.split())


def part(kind, needs=(), **members):
    """A part of this kind, called Mine."""
    return type("Mine", (kind,), {"needs": lambda self: set(needs), **members})


def transform(read, needs=()):
    def update(self, batch, state, context):
        return batch, state, {"mean": read(batch).mean()}

    return part(grpox.Transform, needs, stage=grpox.Stage.SHAPE, update=update)


def schedule(read, needs=()):
    def plan(self, updates, batch, rng):
        return updates, {"mean": read(batch).mean()}

    return part(grpox.Schedule, needs, plan=plan)


def mask(read, needs=()):
    return part(grpox.TokenMask, needs, keep=lambda self, batch, mask: read(batch) < 0)


def weighing_term(read, needs=()):
    def weights(self, batch, rows, averaged):
        return averaged * read(batch)

    return part(grpox.Term, needs, weights=weights, loss=lambda _, tokens, __: (tokens.logps, {}))


def term(read, needs=(), reads=()):
    def loss(self, tokens, context):
        return tokens.logps * read(tokens), {}

    return part(grpox.Term, needs, loss=loss, reads=reads)


def collector(collect):
    return part(grpox.Collector, collect=lambda self, *given, **named: collect(*given, **named))


class BonusTransform(grpox.Transform):
    stage = grpox.Stage.REWEIGHT

    def update(self, batch, state, context):
        return batch.with_extras(bonus=batch.rewards), state, {}


class BonusCollector(grpox.Collector):
    def collect(self, count, inner, rollouts):
        batch = inner(count)
        return batch.with_extras(bonus=batch.rewards)


MISSPELT = term(lambda tokens: tokens.extras["bonsu"], reads=("bonsu",))


@pytest.mark.parametrize("source", [BonusTransform, BonusCollector])
def test_a_misspelt_extra_is_named_with_the_extras_that_there_are(source):
    for reader in (MISSPELT, mask(lambda batch: batch.per_token(batch.extras["bonsu"]))):
        with pytest.raises(grpox.UserError, match=r"Mine .*'bonsu'.*Known: bonus\."):
            check([source, reader])
    check([source, term(lambda tokens: tokens.extras["bonus"], reads=("bonus",))])


@pytest.mark.slow
def test_training_names_a_misspelt_extra_of_a_collector_in_its_first_step(tmp_path):
    with pytest.raises(grpox.UserError, match=r"'bonsu'.*Known: bonus\."):
        support.train(tmp_path, method=[BonusCollector, MISSPELT])


@pytest.mark.slow
def test_an_extra_that_a_collector_adds_in_some_steps_is_zero_in_the_others(tmp_path, capsys):
    def collect(count, inner, rollouts):
        batch = inner(count)
        return batch.with_extras(bonus=np.full(count, 3.0)) if rollouts.step == 2 else batch

    def loss(self, tokens, context):
        return 0 * tokens.logps, {"bonus": tokens.extras["bonus"]}

    method = [
        type("Sometimes", (collector(collect),), {}),
        part(grpox.Term, loss=loss, reads=("bonus",)),
    ]
    check(method)
    assert "reads the extra 'bonus', which the batch does not have" in warnings(capsys)
    run = support.train(tmp_path, method=method)
    assert [row["bonus"] for row in run.metrics] == [0, 3, 0]
    assert warnings(capsys).count("so it gets zeros") == 1


def test_reads_must_be_a_tuple_that_lists_what_the_loss_reads():
    with pytest.raises(grpox.UserError, match="with the comma"):
        check([BonusTransform, term(lambda tokens: 1, reads="bonus")])
    with pytest.raises(grpox.UserError, match="lists it in `reads`"):
        check([BonusTransform, term(lambda tokens: tokens.extras["bonus"])])


@pytest.mark.parametrize("kind", [transform, schedule, mask, weighing_term])
@pytest.mark.parametrize(
    ("base", "read", "need"),
    [
        ("grpo", lambda batch: batch.ref_logps + 0, "REFERENCE"),
        ("dapo", lambda batch: jnp.exp(batch.old_logps), "OLD_LOGPS"),
    ],
)
def test_a_need_is_named_until_it_is_declared(kind, base, read, need):
    with pytest.raises(grpox.UserError, match=f"Mine reads .*Need.{need}"):
        check([base, kind(read)])
    check([base, kind(read, [grpox.Need[need]])])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (term(lambda tokens: tokens.kl), "tokens.kl.*flow model.*Need.EXACT_KL"),
        (["ppo", term(lambda tokens: tokens.values)], "tokens.values.*critic's own loss"),
        (transform(lambda batch: batch.extras["values"]), "critic.*Need.VALUES"),
        (transform(lambda batch: batch.extras["expected_rewards"]), "Need.EXPECTED_REWARDS"),
        (transform(lambda batch: batch.token_advantages), "batch.advantages.*REWEIGHT"),
        (transform(lambda b: b.old_logps - b.ref_logps), "(?s)OLD_LOGPS.*REFERENCE"),
        # The loss's reference comes too late for a transform.
        (["vsgrpo", transform(lambda batch: batch.ref_logps)], "Need.REFERENCE"),
    ],
)
def test_a_field_that_a_stage_does_not_get_is_explained(method, message):
    with pytest.raises(grpox.UserError, match=message):
        check(method)


def test_another_failure_is_not_blamed_on_a_missing_field():
    with pytest.raises(KeyError, match="ref_logps"):
        check(transform(lambda batch: {}["ref_logps"]))
    with pytest.raises(TypeError, match="NoneType"):
        check(term(lambda tokens: tokens.logps + None))


def test_the_loss_is_traced_as_the_train_step_differentiates_it():
    def loop(tokens):
        return jax.lax.while_loop(lambda x: x.sum() < 0, jnp.square, tokens.logps)

    with pytest.raises(ValueError, match="Reverse-mode"):
        check(term(loop))


@pytest.mark.slow
def test_schedules_and_masks_get_the_log_probs_that_they_declare(tmp_path):
    """At step 1 the sampler, the old policy and the reference are one model."""

    class Plans(grpox.Schedule):
        def needs(self):
            return {grpox.Need.REFERENCE}

        def plan(self, updates, batch, rng):
            return updates, {"gap": abs(batch.ref_logps - batch.sampler_logps).max()}

    class Agrees(grpox.TokenMask):
        def needs(self):
            return {grpox.Need.OLD_LOGPS}

        def keep(self, batch, mask):
            return abs(batch.old_logps - batch.sampler_logps) < 1e-3

    (masked,) = support.train(tmp_path / "masked", method=[Plans, Agrees], steps=1).metrics
    (plain,) = support.train(tmp_path / "plain", steps=1).metrics
    assert masked["gap"] < 1e-3
    assert masked["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("losses", "is_constant"),
    [
        (lambda tokens: tokens.extras["bonus"], True),
        (lambda tokens: jnp.where(tokens.logps > -1, tokens.old_logps, 0), True),
        (lambda tokens: jax.lax.stop_gradient(tokens.logps), True),
        (lambda tokens: tokens.extras["bonus"] * tokens.logps, False),
    ],
)
def test_a_term_without_a_gradient_gets_a_warning(losses, is_constant, capsys):
    def loss(self, tokens, context):
        return losses(tokens), {"logged": tokens.logps}

    check([BonusTransform, part(grpox.Term, loss=loss, reads=("bonus",))])
    assert ("Mine has no gradient" in warnings(capsys)) == is_constant


def test_a_surrogate_without_a_gradient_gets_a_warning(capsys):
    check(part(grpox.Surrogate, loss=lambda _, __, tokens: (-tokens.advantages, {})))
    assert "Mine has no gradient" in warnings(capsys)


@pytest.mark.parametrize(
    "name", [name for name in RECIPES if resolve(name).active(grpox.Collector)] + ["vapo", "dpo"]
)
@pytest.mark.slow
def test_built_in_collectors_critics_and_pairs_pass_their_dry_run(name, capsys):
    check(name)
    said = warnings(capsys)
    assert "could not be checked" not in said and "no gradient" not in said


@pytest.mark.slow
def test_a_setting_that_only_a_collector_can_judge_is_refused():
    with pytest.raises(grpox.UserError, match=r"below batch\.group_size"):
        check({"name": "critique_grpo", "critique": {"refinements": 4}})
    with pytest.raises(grpox.UserError, match="s_grpo is for language models"):
        grpox.check(flows.QUICK, method="s_grpo")


def test_each_kind_of_data_brings_its_own_extras():
    def reader(name):
        return term(lambda tokens: tokens.extras[name], reads=(name,))

    check(["dpo", reader("ranks")], PAIRS)
    check(reader("observed"), games.QUICK)
    grpox.check(flows.QUICK, method=["flow_grpo", reader("dimensions")])
    grpox.check(flows.QUICK, method=["flow_grpo", term(lambda tokens: tokens.kl)])
    for name in ("ranks", "observed", "dimensions"):
        with pytest.raises(grpox.UserError, match="Known: none"):
            check(["dpo", reader(name)])
    with pytest.raises(grpox.UserError, match=r"Need\.EXACT_KL"):
        grpox.check(flows.QUICK, method=["grpo", term(lambda tokens: tokens.kl)])


@pytest.mark.parametrize("settings", [support.QUICK, games.QUICK, flows.QUICK])
@pytest.mark.slow
def test_a_made_up_batch_has_the_fields_of_a_real_one(settings, tmp_path):
    seen = []

    def collect(count, inner, rollouts):
        batch = inner(count)
        seen.append(jax.tree.map(lambda x: (type(x), x.shape, x.dtype), batch))
        return batch

    base = {} if "flow" in settings else support.QUICK
    config = merge(read(base), read(settings))
    grpox.check(config, method=collector(collect))
    grpox.train(config, method=collector(collect), steps=1, workdir=tmp_path)
    made_up, real = seen  # Training makes no further call.
    assert vars(made_up) == vars(real)


def test_a_dry_run_leaves_no_trace_and_calls_no_reward():
    class Counts(grpox.Collector):
        calls: list = ()

        def collect(self, count, inner, rollouts):
            self.calls.append(random.random() + np.random.random())
            return inner(count)

    def reward(completions, **_):
        scored.append(len(completions))
        return [0.0] * len(completions)

    scored, counts = [], Counts([])
    check("grpo", {"reward": reward})
    probes, states = len(scored), (random.getstate(), np.random.get_state()[1:3])
    check(counts, {"reward": reward})
    assert not counts.calls and len(scored) == 2 * probes
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)


def test_a_collectors_failure_is_an_error_unless_made_up_data_may_be_its_cause(capsys, monkeypatch):
    def reads_reference(count, inner, rollouts):
        return inner(count).ref_logps.sum()

    def parses(count, inner, rollouts):
        return {"yes": inner(count)}[rollouts.write(["Go on?"])[0]]

    def waits(count, inner, rollouts):
        while (batch := inner(count)).rewards.max() < 2:
            pass
        return batch

    with pytest.raises(AttributeError, match="A Transform can read them"):
        check(collector(reads_reference))
    with pytest.raises(grpox.UserError, match=r"prompts \[6\].*which is 6"):
        check(collector(lambda count, inner, rollouts: rollouts.sample([6])))
    check(collector(parses))
    assert "on made-up text they fail with KeyError" in warnings(capsys)
    monkeypatch.setattr(made_up, "_MOST_CALLS", 10)
    check(collector(waits))
    assert "more completions than `check` makes up" in warnings(capsys)


def test_a_collector_may_choose_its_prompts_and_each_row_is_scored_once(tmp_path):
    scored = []

    def reward(completion_ids, prompts, **_):
        scored.append((prompts, support.odd_first_token(completion_ids)))
        return scored[-1][1]

    class Chooses(grpox.Collector):
        order = -100

        def collect(self, count, inner, rollouts):
            scored.clear()
            return rollouts.sample([5, 0, 5, 2])

    check(Chooses)
    (row,) = support.train(tmp_path, method=[Chooses, "ha_dw"], reward=reward, steps=1).metrics
    ((prompts, rewards),) = scored
    assert prompts[::4] == [support.ROWS[index]["prompt"] for index in (5, 0, 5, 2)]
    assert row["reward"] == row["ha_dw/anchor"] == np.mean(rewards)
    assert row["sampling/completions"] == 16 and row["grad_norm"] > 0


@pytest.mark.slow
def test_host_code_gets_fewer_prompts_of_a_huge_batch():
    counts = []

    def collect(count, inner, rollouts):
        counts.append(count)
        return inner(count)

    sizes = {"batch": {"prompts": 4096, "group_size": 256}, "sampler.max_new_tokens": 1024}
    check(collector(collect), sizes)
    assert counts == [16]

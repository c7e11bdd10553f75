import dataclasses

import jax
import numpy as np
import optax
import pytest

from grpox.methods.catalog.registry import resolve
from grpox.training import step
from grpox.training.learner import Learner, token_weights
from grpox.training.optimizer import Optimizer, RateSchedule
from tests import reference, support
from tests.support import CONTEXT

SGD = Optimizer(optax.sgd, clip_norm=0.0)


def start(method="grpo", settings=None, optimizer=SGD, **policy):
    learner = Learner(support.make_policy(**policy), resolve(method, settings), optimizer)
    return learner, learner.init(support.make_weights(learner.policy), {})


def gradient_of(learner, state, batch, prompts, useful=None):
    batch = jax.device_get(learner.method.transform(batch, state.method, CONTEXT)[0])
    batch = batch.replace(old_logps=np.zeros(batch.tokens.shape, np.float32))
    useful = batch.valid if useful is None else useful
    weights = token_weights(learner.method.objective, batch, batch.valid)
    result = learner.gradient(state, batch, prompts, useful, weights, CONTEXT, on_policy=True)
    return result.gradient, batch


@pytest.mark.parametrize(
    ("mesh", "rows"),
    [
        support.slow_unless(False, (1, 1, 1), 1),
        support.slow_unless(False, (1, 1, 1), 2),
        support.slow_unless(False, (1, 1, 1), 3),
        ((1, 1, 1), 8),
        support.slow_unless(False, (2, 1, 1), 3),
        support.slow_unless(False, (2, 2, 1), 1),
        ((1, 2, 2), 2),
    ],
)
@pytest.mark.parametrize("mode", ["sequence_mean", "token_mean", "fixed_length", "sequence_sum"])
def test_the_gradient_is_the_same_for_any_microbatch_and_mesh(mode, mesh, rows):
    learner, state = start(settings={"averaging": {"mode": mode}}, mesh=mesh, rows=rows)
    prompts, batch = support.make_batch()
    gradient, _ = gradient_of(learner, state, batch, prompts)

    centred = batch.rewards - batch.rewards.mean(1, keepdims=True)
    advantages = centred / (batch.rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    divisor = {
        "sequence_mean": 8 * batch.lengths,
        "token_mean": batch.lengths.sum(),
        "fixed_length": 8 * 8,
        "sequence_sum": 8,
    }[mode]
    factors = (advantages / divisor)[..., None] * batch.loss_mask
    support.assert_trees_close(
        gradient, plain_gradient(jax.device_get(state.params), factors), 1e-5
    )


@jax.jit
@jax.grad
def plain_gradient(weights, factors):
    prompts, batch = support.make_batch()
    arch = support.make_policy().decoder.arch
    return -(reference.logps(arch, weights, prompts, batch.tokens) * factors).sum()


def test_skipping_tied_groups_saves_their_pass_and_keeps_the_gradient():
    learner, state = start()
    prompts, batch = support.make_batch()
    batch.rewards[0] = 0.7
    every, _ = gradient_of(learner, state, batch, prompts)
    before = jax.device_get(jax.tree.map(np.array, state.params))

    state, _, metrics = learner.learn(state, batch, prompts, CONTEXT, 1.0)

    assert metrics["trained_tokens"] == batch.lengths[1].sum()
    assert metrics["frac_zero_advantage"] == 0.5
    support.assert_trees_close(state.params, jax.tree.map(np.subtract, before, every), 1e-6)


def test_a_fully_masked_batch_changes_nothing_and_is_reported():
    from grpox.training.health import Health

    learner, state = start()
    prompts, batch = support.make_batch()
    before = jax.tree.map(np.array, state.params)
    state, _, metrics = learner.learn(
        state, batch.replace(loss_mask=batch.loss_mask & False), prompts, CONTEXT, 1.0
    )

    assert (metrics["loss"], metrics["grad_norm"], metrics["trained_tokens"]) == (0, 0, 0)
    assert np.isfinite(list(metrics.values())).all()
    support.assert_trees_close(state.params, before, 0)
    health = Health()
    assert any("trained" in text.lower() for _ in range(10) for text in health.observe(metrics))


def test_a_non_finite_gradient_reaches_nothing_and_is_counted():
    learner, state = start(optimizer=Optimizer())
    prompts, batch = support.make_batch()
    before = jax.tree.map(np.array, (state.params, state.optimizer))
    learner = dataclasses.replace(learner, temperature=1e-45)  # The logits overflow.

    state, _, metrics = learner.learn(state, batch, prompts, CONTEXT, 1.0)

    assert metrics["skipped_updates"] == 1
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.optimizer), before)


@pytest.mark.parametrize("updates", [{"epochs": 2}, {"minibatches": 2}])
def test_old_log_probs_stay_those_of_the_sampling_weights(updates):
    prompts, batch = support.make_batch()
    learner, state = start()
    _, _, once = learner.learn(state, batch, prompts, CONTEXT, 1.0)
    assert (
        abs(once["loss"]) < 1e-6 and once["clip_ratio/region_mean"] == 0 and once["grad_norm"] > 0.1
    )

    learner, state = start(settings={"updates": updates})
    expected = reference.logps(learner.policy.decoder.arch, state.params, prompts, batch.tokens)
    _, used, twice = learner.learn(state, batch, prompts, CONTEXT, 1.0)
    assert twice["updates"] == 2 and twice["clip_ratio/region_mean"] > 0
    np.testing.assert_allclose(
        used.old_logps[batch.loss_mask], expected[batch.loss_mask], atol=1e-4
    )


def test_an_on_policy_pass_returns_old_log_probs_and_leaves_the_batch_as_it_is():
    prompts, batch = support.make_batch()
    learner, state = start()
    batch = jax.device_get(learner.method.transform(batch, state.method, CONTEXT)[0])
    batch = batch.replace(old_logps=np.zeros(batch.tokens.shape, np.float32))
    weights = token_weights(learner.method.objective, batch, batch.valid)

    result = learner.gradient(state, batch, prompts, batch.valid, weights, CONTEXT, on_policy=True)

    assert not batch.old_logps.any()
    assert (result.old_logps[batch.loss_mask] < 0).all()


@pytest.mark.slow
def test_pruned_rows_are_not_computed():
    prompts, batch = support.make_batch(steps=64)
    found = {}
    for method in ("grpo", "cppo"):
        learner, state = start(method, rows=1)
        found[method] = learner.learn(state, batch, prompts, CONTEXT, 0.1)[2]["computed_tokens"]
    assert found["cppo"] < 0.75 * found["grpo"]


def update(optimizer, params, gradient, rate):
    mesh = support.make_policy().mesh
    params, gradient = (jax.tree.map(np.float32, tree) for tree in (params, gradient))
    state = step.init_optimizer(mesh, optimizer, params)
    settings = {"optimizer": optimizer, "optimizer_state": state, "learning_rate": rate}
    return step.apply(mesh, params=params, gradient=gradient, **settings)[0]


def test_the_gradient_is_clipped_by_its_global_norm():
    params = update(Optimizer(optax.sgd, clip_norm=1.0), {"a": 0, "b": 0}, {"a": 3, "b": 4}, 1.0)
    np.testing.assert_allclose([params["a"], params["b"]], [-0.6, -0.8], rtol=1e-6)


def test_weight_decay_spares_norms_and_biases():
    ones = {"embed": 1, "norm/scale": 1, "q/bias": 1}
    params = update(Optimizer(weight_decay=0.1), ones, dict.fromkeys(ones, 0), 0.5)
    np.testing.assert_allclose([params[name] for name in ones], [0.95, 1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.88284, 0.6, 0.31716, 0.2, 0.2]),
    ],
)
def test_rate_schedules(decay, rates):
    schedule = RateSchedule(1.0, decay, warmup_steps=2, horizon=6, final_fraction=0.2)
    np.testing.assert_allclose([schedule(n) for n in range(1, 9)], rates, atol=1e-5)

"""Rules that hold for every registered method.

An exemption is printed with its reason after the run, and fails if it is not needed.
"""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpox.core.parts import Need, Transform
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.methods.s_grpo import DecayedReward
from grpox.methods.training_free_grpo import Frozen
from tests.methods.support import (
    NAN,
    Script,
    collect,
    context,
    loss_and_gradient,
    plan,
    random_batch,
    tokens_of,
    weights_of,
)

SEEDS = range(5)
EXTRAS = list(random_batch(0)[0].extras)
METHODS = {name: resolve(name) for name in RECIPES}
METHODS["entropy_bonus"] = resolve("entropy_bonus", {"entropy_bonus": {"weight": 0.5}})
METHODS |= {  # Each way of applying a KL penalty.
    f"{name} with kl": resolve(name, {"kl": {"beta": 0.1}})
    for name in ("grpo", "rloo", "reinforce_pp", "reinforce_pp_baseline")
}


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


def estimate(method, batch):
    batch, state, metrics = method.transform(batch, method.init(), context())
    return jax.device_get(batch), state, metrics


def for_loss(batch):
    """The batch in one form, whichever transforms made it, so that methods share programs."""
    extras = {name: batch.extras[name] for name in EXTRAS}
    return batch.replace(advantages=batch.token_advantages, extras=extras)


def step(method, batch, logps):
    """Everything that one update on the whole batch computes."""
    batch, state, metrics = estimate(method, batch)
    batch = for_loss(batch)
    loss, gradient, sums = loss_and_gradient(method.objective, batch, logps, batch.valid)
    found = {"advantages": batch.token_advantages, "gradient": gradient, "loss": loss}
    return jax.device_get({**found, "state": state, "metrics": metrics, "sums": sums})


def assert_finite(tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        assert np.isfinite(leaf).all(), path


def rescored(batch, rows, value):
    """The batch with every reward of these rows set to `value`, and with no other difference."""
    correct = NAN if np.isnan(value) else 1

    def put(x, new):
        return np.where(rows.reshape(rows.shape + (1,) * (x.ndim - 2)), np.float32(new), x)

    return batch.replace(
        scores=put(batch.scores, value),
        rewards=put(batch.rewards, 2 * value),
        correct=put(batch.correct, correct),
    )


@pytest.mark.parametrize("value", [0.7, 0.0, NAN])
def test_tied_and_unscored_groups_are_finite(method, value):
    for seed in SEEDS:
        batch, logps = random_batch(seed)
        rows = np.broadcast_to(np.arange(4)[:, None] < seed, (4, 4))
        batch = rescored(batch, rows, value)
        if rows.all():
            batch = batch.replace(pass_rate=batch.correct[0, 0])
        assert_finite(step(method, batch, logps))


def test_a_batch_of_identical_rows_gives_no_signal(method, exempt):
    rewards_kl = any(Need.REFERENCE in part.needs() for part in method.active(Transform))
    batch, logps = random_batch(0)
    batch = rescored(batch, batch.valid, 0.7).replace(lengths=np.full_like(batch.lengths, 9))
    signal = step(method, batch, logps)["advantages"].any()
    ordered = any(isinstance(part, DecayedReward) for part in method.parts)
    assert signal == (
        exempt(ordered, "its rows are exits in order, and an earlier right answer earns more")
        or exempt(rewards_kl, "its reward includes the KL, so equal scores do not tie")
        or exempt(Need.VALUES in method.needs(), "its baseline is the critic, not the other rows")
    )


def test_unscored_rows_and_lone_scored_rows_get_zero(method, exempt):
    critic = exempt(Need.VALUES in method.needs(), "its critic judges a lone row too")
    for seed in SEEDS:
        batch, logps = random_batch(seed)
        unscored = np.arange(4) < np.array([[0], [1], [3], [4]])
        found = step(method, rescored(batch, unscored, NAN), logps)["advantages"]
        assert found[0].any() and not found[unscored].any() and found[2].any() == critic


def test_an_unscored_row_changes_no_other_advantage(method):
    for seed in SEEDS:
        batch, logps = random_batch(seed)
        gone = np.eye(4, dtype=bool)
        unscored = step(method, rescored(batch, gone, NAN), logps)["advantages"]
        absent = step(method, batch.replace(valid=~gone), logps)["advantages"]
        np.testing.assert_allclose(unscored, absent, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("fields", [["loss_mask"], ["loss_mask", "valid"]])
def test_a_fully_masked_batch_gives_zero_and_no_update(method, fields):
    batch, logps = random_batch(0)
    batch = batch.replace(**{name: np.zeros_like(getattr(batch, name)) for name in fields})
    found = step(method, batch, logps)
    assert_finite(found)
    assert found["loss"] == 0 and not found["gradient"].any()
    assert plan(method, estimate(method, batch)[0])[0] == []


@pytest.mark.parametrize("garbage", [NAN, np.inf, -np.inf])
def test_values_at_masked_positions_change_nothing(method, garbage):
    batch, logps = random_batch(0)

    def spoil(x):
        return np.where(batch.loss_mask, x, np.float32(garbage))

    names = ("old_logps", "ref_logps", "sampler_logps", "entropies")
    spoiled = batch.replace(**{name: spoil(getattr(batch, name)) for name in names})
    chex.assert_trees_all_equal(step(method, spoiled, spoil(logps)), step(method, batch, logps))


@pytest.mark.slow
def test_padding_rows_and_groups_change_nothing(method):
    real = np.s_[:3, :3]
    for seed in SEEDS:
        padded, logps = random_batch(seed)
        valid = np.zeros((4, 4), bool)
        valid[real] = True
        small = jax.tree.map(lambda x: x[real] if np.ndim(x) > 1 else x, padded.take(np.arange(3)))
        expected = step(method, small, logps[real])
        found = step(method, padded.replace(valid=valid), logps)
        assert not found["gradient"][~valid].any()
        found |= {name: found[name][real] for name in ("advantages", "gradient")}
        chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)


@jax.jit
def share_of(objective, batch, weights, logps, index):
    """Loss and gradient of the flat rows at `index`, or the groups, by themselves."""
    unit = logps.shape[1:] if objective.whole_groups else logps.shape[2:]

    def loss(logps):
        whole = tokens_of(objective, batch, logps, batch.valid), weights
        some = jax.tree.map(lambda x: jnp.asarray(x).reshape(-1, *unit, *x.shape[3:])[index], whole)
        return objective.loss(*some, context())[0]

    return jax.value_and_grad(loss)(logps)


@pytest.mark.slow
def test_splitting_rows_changes_neither_loss_nor_gradient(method):
    for seed in SEEDS:
        batch, logps = random_batch(seed)
        whole = step(method, batch, logps)
        batch = for_loss(estimate(method, batch)[0])
        units = 4 if method.objective.whole_groups else 16
        splits = np.random.default_rng(seed).permutation(units).reshape(-1, 2)
        objective = method.objective.without_weights()
        weights = weights_of(method.objective, batch, batch.valid)
        shares = [jax.device_get(share_of(objective, batch, weights, logps, i)) for i in splits]
        loss, gradient = map(sum, zip(*shares, strict=True))
        np.testing.assert_allclose(loss, whole["loss"], rtol=1e-5, atol=1e-7)
        np.testing.assert_allclose(gradient, whole["gradient"], rtol=1e-5, atol=1e-8)


def test_rows_with_zero_advantage_can_be_skipped(method, exempt):
    batch, logps = random_batch(0)
    batch = for_loss(batch.replace(advantages=np.zeros((4, 4), np.float32)))
    loss, gradient, _ = loss_and_gradient(method.objective, batch, logps, batch.valid)
    weights = jax.device_get(weights_of(method.objective, batch, batch.valid))
    weighed = any(term_weights.any() for term_weights in weights.terms)
    has_term = exempt(weighed, "a further loss term has weight in them, so they are not skipped")
    assert (loss != 0) == gradient.any() == has_term


def test_state_keeps_its_types_so_that_the_next_step_compiles_nothing(method):
    state = estimate(method, random_batch(0)[0])[1]
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, method.init())


def test_jit_cannot_take_one_part_for_another():
    parts = {type(part): part for method in METHODS.values() for part in method.parts}
    for one, other in itertools.combinations(parts.values(), 2):
        assert jax.tree.structure(one) != jax.tree.structure(other)


def test_the_number_of_groups_does_not_depend_on_the_rewards(method):
    scripts = [[[0, 0]], [[1, 1]], [[1, 0]], [[NAN, NAN]], [[0, 0], [0, 0], [1, 0]]]
    batches = [collect(method, Script(itertools.cycle(groups)), 3) for groups in scripts]
    assert len({batch.tokens.shape for batch in batches}) == 1


def test_every_update_has_real_rows_and_something_to_train_on(method, exempt):
    frozen = exempt(method.active(Frozen), "it changes no weight")
    for seed in SEEDS:
        batch, _ = random_batch(seed)
        valid = np.broadcast_to(np.arange(4)[:, None] <= seed, (4, 4))
        batch = estimate(method, batch.replace(valid=valid))[0]
        updates, _ = plan(method, batch, seed)
        assert bool(updates) != frozen
        for rows in updates:
            assert batch.loss_mask[rows].any() and not (rows & ~valid).any()


def behaviour(method):
    batch, logps = random_batch(0)
    script = Script(itertools.cycle([[0, 0], [1, 0]]))
    prompts = collect(method, script, 2).prompt_index.tolist()
    return step(method, batch, logps)["gradient"], prompts


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "grpo"])
def test_each_method_differs_from_grpo(name, exempt):
    (gradient, prompts), (plain, plain_prompts) = map(behaviour, (METHODS[name], METHODS["grpo"]))
    same = prompts == plain_prompts and np.abs(gradient - plain).max() <= 1e-3
    slight = name in ("grpo_lambda", "seed_grpo") and np.abs(gradient - plain).max() > 1e-5
    assert same == (
        exempt(name == "advantage_model", "the difference lies in its reward model")
        or exempt(name == "curriculum", "it differs only once a prompt comes a second time")
        or exempt(name == "toolrl", "the difference lies in its rewards")
        or exempt(name == "vsgrpo", "it differs in its rewards, and in a KL weight of only 1e-4")
        or exempt(slight, "it differs, but its defaults move this batch's advantages only slightly")
    )

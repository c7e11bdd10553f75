"""Optimisers see each layer's weights alone, although the layers are stored stacked."""

import jax
import numpy as np
import optax
import pytest
from optax import contrib

from grpox.models import sharding
from grpox.runs import migration
from grpox.runs.checkpoints import Checkpoints
from grpox.training.optimizer import Optimizer

KERNEL, SCALE = "layers/q/kernel", "layers/mlp_norm/scale"
SHAPES = {"embed": (3, 4), KERNEL: (2, 4, 6), SCALE: (2, 4)}


def factored_adafactor(learning_rate):
    return optax.adafactor(learning_rate, min_dim_size_to_factor=4)


def clipped_sgd(learning_rate):
    """Its norm is over all weights, and must stay so."""
    return optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(learning_rate))


def random_weights(seed):
    """The second layer is much larger than the first, so pooling the two shows."""
    rng = np.random.default_rng(seed)
    weights = {name: np.float32(rng.normal(size=shape)) for name, shape in SHAPES.items()}
    for name in (KERNEL, SCALE):
        weights[name][1] *= 5 + seed
    return weights


def unstacked(weights):
    return [weights["embed"], *weights[KERNEL], *weights[SCALE]]


def second_update(optimizer, params, gradients):
    update, state = jax.jit(optimizer.update), jax.jit(optimizer.init)(params)
    for gradient in gradients:
        change, state = update(gradient, state, params)
    return jax.device_get(change)


@pytest.mark.parametrize(
    "factory",
    [
        *(optax.adafactor, factored_adafactor, optax.lamb, optax.lars, optax.novograd, optax.sm3),
        *(contrib.muon, clipped_sgd),
    ],
)
@pytest.mark.slow
def test_updates_are_those_of_optax_on_unstacked_weights(factory):
    params, *gradients = map(random_weights, range(3))
    actual = second_update(Optimizer(factory).build(0.1), params, gradients)
    expected = second_update(factory(0.1), unstacked(params), map(unstacked, gradients))
    for ours, theirs in zip(unstacked(actual), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("factory", [optax.adamw, optax.lamb, optax.rmsprop])
def test_a_state_with_one_number_for_each_weight_is_stored_as_optax_makes_it(factory):
    def shapes(optimizer):
        state = jax.eval_shape(optimizer.init, random_weights(0))
        return {key: leaf.shape for key, leaf in Checkpoints.leaves(state).items()}

    assert shapes(Optimizer(factory).build(0.1)) == shapes(factory(0.1))


def test_a_flow_s_variables_are_not_taken_for_stacked_layers():
    state = Optimizer(optax.novograd, stacked_layers=False).build(0.1).init(random_weights(0))
    assert state[0].nu[KERNEL].shape == ()


def restored(folder, saved, wanted):
    """What a checkpoint of the trees `saved` gives for the trees `wanted`, and the warnings."""
    mesh, warnings = sharding.make_mesh((1, 1, 1)), []
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save(3, jax.device_put(saved, sharding.of_tree(mesh, saved)), {})
        checkpoints.wait()
        trees = migration.restore(checkpoints, 3, sharding.abstract(mesh, wanted), warnings.append)
    return jax.device_get(trees), warnings


@pytest.mark.parametrize(
    ("factory", "kept", "restarted"),
    [
        (optax.novograd, "0:mu:layers:q:kernel", "0:nu:layers:q:kernel"),
        (factored_adafactor, "0:v_row:layers:q:kernel", "0:v:layers:q:kernel"),
        (
            contrib.muon,
            "inner_states:muon:inner_state:0:mu:embed",
            "inner_states:muon:inner_state:0:mu:layers:q:kernel",
        ),
    ],
)
def test_a_state_that_pooled_the_layers_is_restored_as_far_as_it_fits(
    factory, kept, restarted, tmp_path
):
    params = random_weights(0)
    pooled = jax.eval_shape(factory(0.1).init, params)
    pooled = jax.tree.map(lambda leaf: np.full(leaf.shape, 7, leaf.dtype), pooled)
    wanted = jax.eval_shape(Optimizer(factory).build(0.1).init, params)
    trees, (warning,) = restored(tmp_path, {"optimizer": pooled}, {"optimizer": wanted})

    assert "pooled the layers" in warning
    assert jax.tree.map(np.shape, trees["optimizer"]) == jax.tree.map(np.shape, wanted)
    leaves = Checkpoints.leaves(trees["optimizer"])
    assert (leaves[kept] == 7).all() and (leaves[restarted] == 0).all()


def test_a_head_that_was_tied_goes_on_as_a_copy_of_the_embedding(tmp_path):
    tied = random_weights(0)
    untied = tied | {"head": tied["embed"]}
    saved, wanted = ({"params": each, "optimizer": {"mu": each}} for each in (tied, untied))
    trees, (warning,) = restored(tmp_path, saved, wanted)
    assert "used the embedding in place of" in warning
    assert jax.tree.all(jax.tree.map(np.array_equal, trees, wanted))

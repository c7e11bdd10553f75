"""What a loss can ask for beyond the sampled token's log-prob, against the plain reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpox.policies import output_head
from grpox.policies.interface import Asked
from tests import reference, support

PROMPTS, BATCH = support.make_batch()
RNG = np.random.default_rng(1)
# The first two rows of each group begin alike, and still ask for different ids.
IDS = RNG.integers(0, 128, (*BATCH.tokens.shape, 3)).astype(np.int32)
FACTORS = RNG.normal(size=(*BATCH.tokens.shape, 5)) * BATCH.loss_mask[..., None]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(output_head, "MAX_LOGITS", 3000)


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_entropy_and_the_log_probs_at_given_ids_have_the_right_gradients(mesh):
    policy = support.make_policy(mesh, rows=12)
    (micro,) = policy.microbatches(PROMPTS, BATCH, BATCH.valid, separate_rows=True)

    def fast(weights, pack, asked):
        fields = policy.network(weights, {}, pack, 0.8, asked).fields
        columns = fields["logps"][..., None], fields["entropy"][..., None], fields["logps_at"]["x"]
        outputs = jnp.concatenate(columns, -1) * micro.gather(FACTORS)
        return outputs.sum(), outputs

    def plain(weights):
        table = reference.log_softmax(policy.decoder.arch, weights, PROMPTS, BATCH.tokens, 0.8)
        logps, at_ids = (jnp.take_along_axis(table, x, -1) for x in (BATCH.tokens[..., None], IDS))
        entropy = -(jnp.exp(table) * table).sum(-1, keepdims=True)
        outputs = jnp.concatenate([logps, entropy, at_ids], -1) * FACTORS
        return outputs.sum(), outputs

    weights = support.make_weights(policy)
    inputs = micro.put((micro.pack, Asked(True, {"x": micro.gather(IDS)})))
    gradient, outputs = jax.jit(jax.grad(fast, has_aux=True))(weights, *inputs)
    expected_gradient, expected = jax.jit(jax.grad(plain, has_aux=True))(jax.device_get(weights))
    np.testing.assert_allclose(outputs, micro.gather(expected), atol=5e-5)
    support.assert_trees_close(gradient, expected_gradient, 1e-5)


def test_the_likeliest_tokens_are_found_across_chunks():
    policy = support.make_policy()
    weights = support.make_weights(policy)
    _, ids, logps = policy.top_tokens(weights, PROMPTS, BATCH, BATCH.valid, 0.8, k=5)
    arch, mask = policy.decoder.arch, BATCH.loss_mask
    table = reference.log_softmax(arch, jax.device_get(weights), PROMPTS, BATCH.tokens, 0.8)[mask]
    np.testing.assert_array_equal(ids[mask], np.argsort(-table)[:, :5])
    np.testing.assert_allclose(logps[mask], -np.sort(-table)[:, :5], atol=1e-4)


def test_what_is_not_asked_for_is_not_computed_and_no_array_holds_all_logits():
    policy = support.make_policy(rows=12)
    (micro,) = policy.microbatches(PROMPTS, BATCH, BATCH.valid, separate_rows=True)
    weights, predictions = support.make_weights(policy), micro.pack.prediction_slots.shape[1]

    def program(asked):
        def total(weights):
            fields = policy.network(weights, {}, micro.pack, 1.0, asked).fields
            return sum(x.sum() for x in jax.tree.leaves(fields))

        return jax.jit(jax.grad(total)).lower(weights).as_text()

    plain, asking = program(Asked()), program(Asked(True, {"x": micro.gather(IDS)}))
    assert plain.count("stablehlo.exponential") < asking.count("stablehlo.exponential")
    assert plain.count("dot_general") == asking.count("dot_general")
    assert f"{predictions}x32xf32" in asking and f"{predictions}x128xf32" not in asking

"""Every fast path of the training pass against the plain reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpox.engine.interface import Sampling
from grpox.models import lora
from grpox.models.decoder import Decoder
from grpox.models.ops import blockwise
from grpox.models.ops.prefix_tree import PrefixTree
from grpox.policies import output_head, scoring
from grpox.policies.balancing import PassShape
from grpox.policies.packing import Row, pack
from tests import reference, support
from tests.engine.support import sample
from tests.models import examples

PATHS = {
    "default": {},
    "remat": {"remat": True},
    "lora": {"lora_scale": 2.0},
    "chunked": {},
    "splash": {"attention": "splash"},
    "cudnn's layout": {"attention": "cudnn"},
}


PROMPTS, BATCH = support.make_batch(prompt_lengths=(1, 2, 11))
FACTORS = np.random.default_rng(0).normal(size=BATCH.tokens.shape) * BATCH.loss_mask


def make_weights(policy, rank):
    """With an adapter of that rank, if any, whose two factors both have an effect."""
    weights = support.make_weights(policy)
    if rank:
        rng = np.random.default_rng(0)
        shapes = jax.eval_shape(lambda: lora.init(policy.decoder.arch, rank, jax.random.key(0)))
        for name, leaf in shapes.items():
            bound = leaf.shape[1] ** -0.5 if name.endswith("lora_a") else 0
            weights[name] = np.float32(0.05 + rng.uniform(-bound, bound, leaf.shape))
    return support.place(policy, weights)


@functools.cache
def direct_computation(rank, lora_scale):
    """The reference's gradient and log-probs, which all paths share."""
    policy = support.make_policy()

    def plain(weights):
        logps = reference.logps(
            policy.decoder.arch, weights, PROMPTS, BATCH.tokens, 0.8, lora_scale
        )
        return (logps * FACTORS).sum(), logps

    return jax.device_get(jax.jit(jax.grad(plain, has_aux=True))(make_weights(policy, rank)))


def use_small_pieces(monkeypatch):
    """The head's chunks do not divide the vocabulary, nor attention's blocks the slots."""
    monkeypatch.setattr(output_head, "chunk_count", lambda predictions, vocab: 5)
    monkeypatch.setattr(blockwise, "block_size", lambda depth: 5)


def stand_in_for_cudnn(monkeypatch):
    """Its kernel needs a GPU; tests/pods/test_gpu.py has that."""
    fused = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: fused(*a, **k)
    )


@pytest.mark.parametrize("path", PATHS)
def test_log_probs_and_gradients_equal_the_direct_computation(path, monkeypatch):
    if path == "chunked":
        use_small_pieces(monkeypatch)
    stand_in_for_cudnn(monkeypatch)
    policy = support.make_policy(rows=12, **PATHS[path])
    rank = 2 if path == "lora" else 0
    (micro,) = policy.microbatches(PROMPTS, BATCH, BATCH.valid)

    def fast(weights):
        logps = support.token_logps(policy.decoder, policy.mesh, weights, micro.pack, 0.8)
        return (logps * micro.gather(FACTORS)).sum(), logps

    weights = make_weights(policy, rank)
    gradient, logps = jax.device_get(jax.jit(jax.grad(fast, has_aux=True))(weights))
    expected_gradient, expected = direct_computation(rank, policy.decoder.lora_scale)
    mask = micro.gather(BATCH.loss_mask)
    np.testing.assert_allclose(logps[mask], micro.gather(expected)[mask], atol=1e-5, rtol=1e-5)
    support.assert_trees_close(gradient, expected_gradient, 1e-5)


@functools.cache
def direct_windowed_computation():
    arch = support.windowed(support.make_policy())

    def plain(weights):
        def row_logps(prompt, tokens):
            logits = reference.logits(arch, weights, jnp.append(prompt, tokens[:-1]))
            return jax.nn.log_softmax(logits[len(prompt) - 1 :])[jnp.arange(len(tokens)), tokens]

        groups = zip(PROMPTS, BATCH.tokens, strict=True)
        logps = jnp.stack([jax.vmap(row_logps, (None, 0))(*group) for group in groups])
        return (logps * FACTORS).sum(), logps

    return jax.device_get(jax.jit(jax.grad(plain, has_aux=True))(examples.random_weights(arch)))


@pytest.mark.parametrize(
    ("kernel", "mesh"),
    [
        ("xla", (1, 1, 1)),
        pytest.param("xla", (1, 2, 2), marks=pytest.mark.slow),
        pytest.param("splash", (1, 1, 1), marks=pytest.mark.slow),
        pytest.param("cudnn", (1, 1, 1), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_windowed_layers_equal_the_direct_computation(kernel, mesh, monkeypatch):
    """The rows branch inside the prompts, after them, and inside the completions."""
    use_small_pieces(monkeypatch)
    stand_in_for_cudnn(monkeypatch)
    decoder = Decoder(support.windowed(support.make_policy()), attention=kernel)
    policy = dataclasses.replace(support.make_policy(mesh, rows=12), decoder=decoder)
    (micro,) = policy.microbatches(PROMPTS, BATCH, BATCH.valid)

    def fast(weights, packed):
        logps = support.token_logps(decoder, policy.mesh, weights, packed, 1.0)
        return (logps * micro.gather(FACTORS)).sum(), logps

    weights = support.place(policy, examples.random_weights(decoder.arch))
    gradient, logps = jax.jit(jax.grad(fast, has_aux=True))(weights, micro.put(micro.pack))
    expected_gradient, expected = direct_windowed_computation()
    mask = micro.gather(BATCH.loss_mask)
    np.testing.assert_allclose(logps[mask], micro.gather(expected)[mask], atol=1e-5, rtol=1e-5)
    support.assert_trees_close(gradient, expected_gradient, 1e-5)


@pytest.mark.parametrize(("slots", "kv_heads"), [(16, 2), (48, 1)])
def test_attention_on_a_single_block_runs_in_bfloat16(slots, kv_heads):
    """Without a loop over blocks, XLA can rewrite the matmuls to forms that a CPU lacks."""
    tree, _ = PrefixTree.build([np.arange(slots, dtype=np.int32)], slots, 1, slots)
    q, kv = jnp.zeros((slots, 2, 16)), jnp.ones((slots, kv_heads, 16))

    def total(q, k, v, tree):
        return blockwise.attention(q, k, v, tree, None, "bfloat16").sum()

    *_, d_v = jax.jit(jax.grad(total, (0, 1, 2)))(q, kv, kv, tree)
    # Query i gives each of its i + 1 keys an equal weight.
    expected = np.cumsum(1 / np.arange(slots, 0, -1))[::-1] * 2 / kv_heads
    np.testing.assert_allclose(d_v[:, 0, 0], expected, rtol=0.01)


@pytest.mark.parametrize(("remat", "forward_passes"), [(False, 1), (True, 2)])
def test_attention_is_run_again_only_under_remat(remat, forward_passes):
    policy = support.make_policy(rows=12, dtype="bfloat16", remat=remat)
    (micro,) = policy.microbatches(PROMPTS, BATCH, BATCH.valid)

    def total(weights):
        return scoring.hidden_states(policy.decoder, policy.mesh, weights, micro.pack).sum()

    program = str(jax.make_jaxpr(jax.grad(total))(support.make_weights(policy)))
    assert program.count(" while[") == forward_passes + 1  # Its loops over blocks of keys.


def temporary_bytes(vocab, rows, steps):
    policy = support.make_policy()
    decoder = dataclasses.replace(
        policy.decoder, arch=dataclasses.replace(policy.decoder.arch, vocab=vocab)
    )
    tokens = np.random.default_rng(0).integers(0, vocab, (rows, steps)).astype(np.int32)
    shape = PassShape(slots=rows * steps + 2, rows=rows, steps=steps, depth=steps + 2)
    packed = pack([[Row(np.int32([1, 2]), row) for row in tokens]], shape)
    weights = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32)
        for name, shape in decoder.arch.shapes.items()
    }
    gradient = jax.grad(lambda w, p: support.token_logps(decoder, policy.mesh, w, p, 1.0).sum())
    return jax.jit(gradient).lower(weights, packed).compile().memory_analysis().temp_size_in_bytes


def test_the_logits_are_never_held_whole():
    assert temporary_bytes(128_000, 8, 2048) < (8 * 2048 * 128_000 * 4) / 5


def test_attention_memory_is_not_quadratic_at_20000_tokens():
    assert temporary_bytes(128, 1, 20_000) < (4 * 20_000**2 * 4) / 5


@pytest.mark.parametrize(
    ("mesh", "rows", "rank", "chunked"),
    [
        ((1, 1, 1), 8, 0, False),
        pytest.param((1, 1, 1), 1, 1, True, marks=pytest.mark.slow),
        pytest.param((1, 2, 2), 3, 8, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_bfloat16_runs_and_stays_near_float32(mesh, rows, rank, chunked, monkeypatch):
    """XLA's CPU back end has bfloat16 kernels for only some matmul layouts, and fails on others."""
    if chunked:
        use_small_pieces(monkeypatch)
    policy = support.make_policy(mesh, rows, dtype="bfloat16", remat=chunked)
    arch, weights = policy.decoder.arch, make_weights(policy, rank)
    prompts, batch = support.make_batch()
    micro = next(policy.microbatches(prompts, batch, batch.valid))
    mask = np.zeros_like(batch.loss_mask)
    micro.scatter(micro.gather(batch.loss_mask), mask)

    def fast(weights):
        logps = support.token_logps(policy.decoder, policy.mesh, weights, micro.pack, 1.0)
        return (logps * micro.gather(mask)).sum()

    plain = jax.grad(lambda w: (reference.logps(arch, w, prompts, batch.tokens) * mask).sum())
    support.assert_trees_close(
        jax.jit(jax.grad(fast))(weights), jax.jit(plain)(jax.device_get(weights)), 0.15
    )

    samples = sample(policy, weights, prompts[1:], rows, Sampling(8))
    # Rounding alone moves one log-prob in 120 by over 0.1, so the reference rounds as well.
    expected = reference.logps(
        arch, jax.device_get(weights), prompts[1:], samples.tokens, rounded=reference.to_bfloat16
    )
    real = np.arange(8) < samples.lengths[..., None]
    np.testing.assert_allclose(samples.logps[real], expected[real], atol=0.01)

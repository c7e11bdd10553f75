"""Causal attention for the training pass and the prefill."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from grpox.models.layers import COSTLY, contract

MASKED = -1e30  # Finite, so that a padding query that sees no key gives no NaN.
# Queries are taken in blocks beyond this many scores, which keeps memory linear in the length.
MAX_SCORES = 2**25


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, dtype: str
) -> jax.Array:
    """Attention in which the T queries stand at the last T of the K keys.

    Args:
        q: [N, T, heads, dim], already scaled.
        k: [N, K, kv_heads, dim].
        v: like `k`.
        visible: [N, K] False at padding.
        dtype: the type of matmul inputs.
    """
    rows, steps, heads, dim = q.shape
    keys, kv_heads = k.shape[1:3]
    k, v = jnp.swapaxes(k, 1, 2), jnp.swapaxes(v, 1, 2)

    def block(q: jax.Array, place: jax.Array) -> jax.Array:
        grouped = q.reshape(rows, -1, kv_heads, heads // kv_heads, dim).transpose(0, 2, 3, 1, 4)
        scores = contract("nhgtd,nhkd->nhgtk", grouped, k, dtype)
        seen = visible[:, None, None, None, :] & (jnp.arange(keys) <= place[:, None])
        scores = jnp.where(seen, scores, MASKED)
        # Softmax, but dividing the output: the backward pass then reduces no scores.
        peak = checkpoint_name(jax.lax.stop_gradient(scores).max(-1, keepdims=True), COSTLY)
        mass = jnp.exp(scores - peak)
        total = checkpoint_name(mass.sum(-1, keepdims=True), COSTLY)
        out = checkpoint_name(contract("nhgtk,nhkd->nhgtd", mass, v, dtype), COSTLY) / total
        return out.transpose(0, 3, 1, 2, 4).reshape(q.shape)

    places = jnp.arange(keys - steps, keys)
    blocks = min(steps, -(-rows * heads * steps * keys // MAX_SCORES))
    if blocks == 1:
        return block(q, places)
    spare = -steps % blocks
    q = jnp.pad(q, ((0, 0), (0, spare), (0, 0), (0, 0))).reshape(rows, blocks, -1, heads, dim)
    inputs = jnp.swapaxes(q, 0, 1), jnp.pad(places, (0, spare)).reshape(blocks, -1)
    out = jax.lax.map(lambda xs: jax.checkpoint(block)(*xs), inputs)
    return jnp.swapaxes(out, 0, 1).reshape(rows, -1, heads, dim)[:, :steps]

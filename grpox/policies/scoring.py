"""The training pass: log-probs of given tokens, differentiable in the weights."""

import jax
import jax.numpy as jnp

from grpox.models import sharding
from grpox.models.attention import causal_attention
from grpox.models.decoder import Decoder, Weights, head
from grpox.models.layers import matmul
from grpox.policies.packing import Pack

# Logits held at once per row shard: 256 MB in float32.
MAX_LOGITS = 2**26


def hidden_states(
    decoder: Decoder, mesh: sharding.AnyMesh, weights: Weights, pack: Pack
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """[D, M, hidden], and the prompts' keys and values as [layers, D, B, S, heads, dim]."""

    def attend_shard(
        q: jax.Array, k: jax.Array, v: jax.Array, pack: Pack
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        def attend(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
            out = causal_attention(q[queries], k[keys], v[keys], visible, decoder.dtype)
            return out.reshape(-1, *q.shape[1:])

        prompts, rows, owners = pack.prompt_slots, pack.row_slots, pack.row_prompts
        out = attend(prompts, prompts, pack.prompt_visible)
        if rows.size:
            keys = jnp.concatenate([prompts[owners], rows], axis=1)
            visible = jnp.concatenate([pack.prompt_visible[owners], jnp.ones_like(rows, bool)], 1)
            out = jnp.concatenate([attend(rows, keys, visible), out])
        return out[pack.origins], (
            k[prompts].astype(decoder.dtype),
            v[prompts].astype(decoder.dtype),
        )

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        q, k, v = sharding.constrain((q, k, v), sharding.by_rows(mesh, None, "tensor"))
        return jax.vmap(attend_shard)(q, k, v, pack)

    return decoder.run(weights, pack.ids, pack.positions, attend)


def token_logps(
    decoder: Decoder, mesh: sharding.AnyMesh, weights: Weights, pack: Pack, temperature: float
) -> jax.Array:
    """[D, N, T] log-probs of a pack's targets; arbitrary but finite beyond a row's length."""
    hidden, _ = hidden_states(decoder, mesh, weights, pack)
    hidden = hidden[:, : pack.row_slots[0].size]
    shards, slots, width = hidden.shape
    table = head(weights).T

    def chunk_logps(hidden: jax.Array, start: jax.Array) -> jax.Array:
        logits = matmul(hidden, table, decoder.dtype) / temperature
        logits = sharding.constrain(logits, sharding.by_rows(mesh, None, "tensor"))
        local = pack.row_slots - start
        inside = (local >= 0) & (local < hidden.shape[1])
        logps = jax.vmap(_pick)(logits, jnp.where(inside, local, 0), pack.targets)
        return jnp.where(inside, logps, 0.0)

    chunks = min(slots, -(-slots * decoder.arch.vocab // MAX_LOGITS))
    if chunks == 1:
        return chunk_logps(hidden, jnp.int32(0))
    hidden = jnp.pad(hidden, ((0, 0), (0, -slots % chunks), (0, 0)))
    hidden = jnp.swapaxes(hidden.reshape(shards, chunks, -1, width), 0, 1)

    def add_chunk(total: jax.Array, xs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + jax.checkpoint(chunk_logps, prevent_cse=False)(*xs), None

    starts = jnp.arange(chunks) * hidden.shape[2]
    return jax.lax.scan(add_chunk, jnp.zeros(pack.targets.shape), (hidden, starts))[0]


def _pick(logits: jax.Array, slots: jax.Array, targets: jax.Array) -> jax.Array:
    return logits[slots, targets] - jax.nn.logsumexp(logits, axis=-1)[slots]

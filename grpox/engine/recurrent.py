"""Takes the states of recurrent layers through one pass of the engine, on one device.

A slot is not cleared for a new row. Whatever lies before a row's position 0 is read as 0.
"""

from typing import Any

import jax
import jax.numpy as jnp

from grpox.engine.passes import Layout
from grpox.models.mixing import Recurrence
from grpox.models.ops.indexing import take_or_zero


def convolve(
    layout: Layout[jax.Array], recent: jax.Array, x: jax.Array, taps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`Mixer.convolve` of [N, width] inputs, and the new `recent`.

    `recent` is [slots, width, taps - 1], and holds position p at p modulo its length.
    """
    positions, slots, ring = layout.positions, layout.slots, recent.shape[2]
    places = jnp.arange(len(x))

    def has_own_row_at(offset: int) -> jax.Array:
        """Whether the token so many places away in the pass is of the same row."""
        live_slots = jnp.where(layout.live, slots, -1)
        others = live_slots[jnp.clip(places + offset, 0, len(x) - 1)]
        return (others == slots) & (places + offset >= 0) & (places + offset < len(x))

    total = taps[0] * x
    for back in range(1, len(taps)):
        earlier = recent[slots, :, (positions - back) % ring]
        if not layout.is_decode:
            earlier = jnp.where(has_own_row_at(-back)[:, None], jnp.roll(x, back, 0), earlier)
        total += taps[back] * jnp.where(positions[:, None] >= back, earlier, 0)
    targets = jnp.where(layout.live & ~has_own_row_at(ring), slots, len(recent))
    return total, recent.at[targets, :, positions % ring].set(x, mode="drop")


def recur(
    recurrence: Recurrence, layout: Layout[jax.Array], states: jax.Array, inputs: Any
) -> tuple[jax.Array, jax.Array]:
    """`Mixer.recur` of [N, ...] inputs, and the slots' new states. Each tile is one chunk."""

    def run_tile(states: jax.Array, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        chunk = jax.tree.map(lambda x: take_or_zero(x, tile), inputs)
        before = jnp.where(layout.positions[tile[0]] > 0, states[layout.slots[tile[0]]], 0)
        return recurrence.advance(before, recurrence.summarize(chunk))

    if layout.is_decode:  # Each tile is one token of another row, so all can run at once.
        after, outputs = jax.vmap(run_tile, (None, 0))(states, layout.tiles)
        targets = jnp.where(layout.live, layout.slots, len(states))
        states = states.at[targets].set(after, mode="drop")
        # Without the barrier, the compiler would put off many layers' updates and hold them all.
        return jax.lax.optimization_barrier((outputs[:, 0], states))

    def run_next(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        (outputs, states), tile = carry, layout.tiles[index]
        after, of_tile = run_tile(states, tile)
        return outputs.at[tile].set(of_tile, mode="drop"), states.at[layout.slots[tile[0]]].set(
            after
        )

    tokens = len(layout.live)
    of_tile = jax.eval_shape(run_tile, states, layout.tiles[0])[1]
    outputs = jnp.zeros((tokens, *of_tile.shape[1:]))
    return jax.lax.fori_loop(0, (layout.tiles[:, 0] < tokens).sum(), run_next, (outputs, states))

"""Recurrences and short convolutions along the sequences of a `PrefixTree`, for training.

The tree is cut into chunks, which end wherever a sequence branches off. Each chunk starts from the
state that its parent chunk left, so a shared prompt is computed once, and no state passes between
sequences that share nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpox.models.mixing import Recurrence
from grpox.models.ops.indexing import take_or_zero
from grpox.models.ops.prefix_tree import PrefixTree

_CHUNK_SIZES = (64, 32, 16, 8)


class Chunks(NamedTuple):
    """Where the tree's slots lie among the chunks.

    Attributes:
        slots: [chunks, size] the slot at each place, or the number of slots at padding.
        places: [slots] the inverse, counted over all chunks. A padding slot's is out of range.
        parents: [chunks] the chunk that each goes on from, or -1.
        used: how many chunks hold anything. They come first.
    """

    slots: jax.Array
    places: jax.Array
    parents: jax.Array
    used: jax.Array


def chunk_shape(slots: int, segments: int) -> tuple[int, int]:
    """The most chunks that a tree can need, and their size.

    Each segment ends a chunk early at its own end and at its parent. The size is the largest at
    which that padding cannot outgrow the slots.
    """
    size = next((size for size in _CHUNK_SIZES if 2 * segments * size <= slots), _CHUNK_SIZES[-1])
    return min(slots, slots // size + 2 * segments), size


def convolve(tree: PrefixTree, x: jax.Array, taps: jax.Array) -> jax.Array:
    """The sum over j of taps[j] times the [slots, width] input of each slot's j-th ancestor."""
    parents, ancestors = _parents(tree), jnp.arange(len(x))
    total = taps[0] * x
    for tap in taps[1:]:
        ancestors = parents.at[ancestors].get(mode="fill", fill_value=len(x))
        total += tap * take_or_zero(x, ancestors)
    return total


def recur(
    recurrence: Recurrence, state_shape: tuple[int, ...], tree: PrefixTree, inputs: Any
) -> jax.Array:
    """The recurrence's output at each slot, for a pytree of [slots, ...] inputs; 0 at padding."""
    chunks = _cut(tree)
    summaries = jax.vmap(recurrence.summarize)(
        jax.tree.map(lambda x: take_or_zero(x, chunks.slots), inputs)
    )
    outputs = _chain(recurrence, state_shape, summaries, chunks.parents, chunks.used)
    return take_or_zero(jax.lax.collapse(outputs, 0, 2), chunks.places)


def _parents(tree: PrefixTree) -> jax.Array:
    """[slots] each slot's parent, or the number of slots if it has none."""
    slots = len(tree.ends)
    starts = jnp.where(tree.segment_lengths > 0, tree.segment_starts, slots)
    parents = (jnp.arange(slots) - 1).at[starts].set(tree.segment_parents, mode="drop")
    return jnp.where((parents >= 0) & (tree.ends > 0), parents, slots)


def _cut(tree: PrefixTree) -> Chunks:
    count, size = chunk_shape(len(tree.ends), len(tree.segment_starts))
    slots, parents, is_real = jnp.arange(len(tree.ends)), _parents(tree), tree.ends > 0

    # A stretch is a run of slots from which nothing branches off before the last.
    jumps = parents != slots - 1
    after_branch = jnp.where(jumps, parents + 1, len(slots))
    starts_stretch = jumps.at[after_branch].set(True, mode="drop")
    offsets = (slots - jax.lax.cummax(jnp.where(starts_stretch, slots, 0))) % size

    starts_chunk = is_real & (offsets == 0)
    chunk_of_slot = jnp.where(is_real, jnp.cumsum(starts_chunk) - 1, count)
    places = chunk_of_slot * size + offsets
    by_place = jnp.full(count * size, len(slots)).at[places].set(slots, mode="drop")
    first_parents = parents.at[by_place[::size]].get(mode="fill", fill_value=len(slots))
    parent_chunks = chunk_of_slot.at[first_parents].get(mode="fill", fill_value=-1)
    return Chunks(by_place.reshape(count, size), places, parent_chunks, starts_chunk.sum())


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chain(
    recurrence: Recurrence,
    state_shape: tuple[int, ...],
    summaries: Any,
    parents: jax.Array,
    used: jax.Array,
) -> jax.Array:
    """[chunks, size, ...] outputs. Autodiff would copy all states for each chunk's gradient."""
    return _chain_forward(recurrence, state_shape, summaries, parents, used)[0]


def _chain_forward(
    recurrence: Recurrence,
    state_shape: tuple[int, ...],
    summaries: Any,
    parents: jax.Array,
    used: jax.Array,
) -> tuple[jax.Array, Any]:
    def advance(chunk: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        states, outputs = carry
        state, output = recurrence.advance(states[parents[chunk]], _at(summaries, chunk))
        return states.at[chunk].set(state), outputs.at[chunk].set(output)

    states = jnp.zeros((len(parents) + 1, *state_shape))  # The last, at -1, stays 0.
    output = jax.eval_shape(recurrence.advance, states[0], _at(summaries, 0))[1]
    outputs = jnp.zeros((len(parents), *output.shape))
    states, outputs = jax.lax.fori_loop(0, used, advance, (states, outputs))
    return outputs, (states, summaries, parents, used)


def _chain_backward(
    recurrence: Recurrence, state_shape: tuple[int, ...], residuals: Any, d_outputs: jax.Array
) -> tuple[Any, None, None]:
    states, summaries, parents, used = residuals

    def retreat(done: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        (d_states, d_summaries), chunk = carry, used - 1 - done
        _, pull = jax.vjp(recurrence.advance, states[parents[chunk]], _at(summaries, chunk))
        d_state, d_summary = pull((d_states[chunk], d_outputs[chunk]))
        d_summaries = jax.tree.map(
            lambda all_, one: all_.at[chunk].set(one), d_summaries, d_summary
        )
        return d_states.at[parents[chunk]].add(d_state), d_summaries

    zeros = jax.tree.map(jnp.zeros_like, (states, summaries))
    return jax.lax.fori_loop(0, used, retreat, zeros)[1], None, None


_chain.defvjp(_chain_forward, _chain_backward)


def _at(tree: Any, index: jax.Array | int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)

"""Indexing in which an index past the end stands for padding."""

import jax


def take_or_zero(x: jax.Array, index: jax.Array) -> jax.Array:
    """x[index], with 0 where the index is out of range."""
    return x.at[index].get(mode="fill", fill_value=0)

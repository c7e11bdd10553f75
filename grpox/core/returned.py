"""Checks of what a part returns. They run on shapes, as a program is traced."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from grpox.core.batch import Array, Batch
from grpox.core.errors import require
from grpox.core.parts import Metrics, Part, Stage, Tokens


def from_update(part: Part, result: Any) -> tuple[Batch, Any, Metrics]:
    """A transform's result, if it has the right form."""
    who = f"{type(part).__name__}.update"
    require(
        _ends_with_metrics(result, 3) and isinstance(result[0], Batch),
        f"{who} must return three things, the last its metrics: `return batch, state, {{}}`.",
    )
    batch = result[0]
    if part.stage >= Stage.ADVANTAGE:
        require(
            batch.advantages is not None,
            f"{who} sets no advantages. Return batch.replace(advantages=...), or, if it changes "
            "the rewards, give the class `stage = grpox.Stage.SHAPE`.",
        )
        shape, rows, tokens = jnp.shape(batch.advantages), batch.valid.shape, batch.tokens.shape
        require(
            shape in (rows, tokens),
            f"{who} gives advantages of shape {shape}. They must be one for each completion, "
            f"{rows}, or one for each token, {tokens}.",
        )
    return batch, result[1], result[2]


def from_loss(part: Part, result: Any, tokens: Tokens) -> tuple[Array, Metrics]:
    """The result of a surrogate, a modifier or a term, if it has the right form."""
    who = type(part).__name__
    require(
        _ends_with_metrics(result, 2),
        f"{who} must return its losses and its metrics, as in `return losses, {{}}`.",
    )
    # A mean would broadcast and train, with padding in it and the averaging undone.
    require(
        jnp.ndim(result[0]) == tokens.mask.ndim,
        f"{who} gives losses of shape {jnp.shape(result[0])}. Return one for each token, "
        f"{tokens.mask.shape}: grpox masks and averages them.",
    )
    return result[0], result[1]


def _ends_with_metrics(result: Any, length: int) -> bool:
    return isinstance(result, tuple) and len(result) == length and isinstance(result[-1], Mapping)

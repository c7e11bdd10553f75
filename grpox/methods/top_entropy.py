"""The top-entropy mask: train only on the tokens at which the policy was least sure."""

from typing import Any, Literal

import jax.numpy as jnp

from grpox.core.arrays import Array
from grpox.core.batch import Batch
from grpox.core.errors import require
from grpox.core.parts import Context, Metrics, Part, TokenMask, Transform
from grpox.kernels.statistics import quantile
from grpox.methods.shared.checks import check_setting
from grpox.methods.shared.recipe import Recipe


def top_tokens(entropies: Array, mask: Array, fraction: float) -> Array:
    """The tokens on the mask whose entropy is at least the (1 - fraction) quantile there."""
    return mask & (entropies >= quantile(entropies, mask, 1 - fraction))


class TopEntropy(TokenMask, Transform):
    """Keeps tokens whose entropy when sampled is at least the (1 - fraction) quantile.

    As a transform it runs after all others, and takes tokens out of the batch's `loss_mask`.

    Attributes:
        denominator: with `all`, as in TRL, the other tokens still count in the averaging and keep
            their KL term, and the quantile is each update's. With `kept`, as in the authors' code,
            they leave the loss altogether, and the quantile is the batch's.
        drop_tied: groups whose advantages are all 0 are left out first. The authors do that by
            DAPO's dynamic sampling, which also replaces them.
    """

    fraction: float = 0.2
    denominator: Literal["all", "kept"] = "all"
    drop_tied: bool = False

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "fraction", 0 < self.fraction <= 1, "above 0 and at most 1")
        for other in others:
            require(
                not other.pools_tokens(),
                f"The part {other.name} pools a completion's tokens, so those that {self.name} "
                "masks would be trained all the same. Use a base whose tokens have their own "
                "gradients, such as grpo or gspo_token.",
            )

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        if self.drop_tied:
            has_signal = batch.loss_mask & (batch.token_advantages != 0)
            is_untied = jnp.any(has_signal, (1, 2), keepdims=True)
            batch = batch.replace(loss_mask=batch.loss_mask & is_untied)
        if self.denominator == "kept":
            trained = batch.loss_mask & batch.valid[..., None]
            kept = top_tokens(batch.entropies, trained, self.fraction)
            # Rows that are not valid are there for another term, such as a rehearsal loss.
            batch = batch.replace(loss_mask=jnp.where(trained, kept, batch.loss_mask))
        return batch, state, {}

    def keep(self, batch: Batch, mask: Array) -> Array:
        if self.denominator == "kept":  # `update` has chosen the tokens.
            return mask
        return top_tokens(batch.entropies, mask, self.fraction)


TOP_ENTROPY = Recipe(name="top_entropy", parts=(TopEntropy(),))

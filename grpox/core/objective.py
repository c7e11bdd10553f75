"""The loss of a method: its objective parts, put together."""

import dataclasses

import jax
import jax.numpy as jnp

from grpox.core.batch import Array, Batch
from grpox.core.parts import Averaging, Context, Modifier, Ratio, Surrogate, Term, TokenMask, Tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Per-token weights of the policy loss and of the other terms."""

    policy: Array
    terms: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """loss = sum over tokens of weight * (keep * modifiers(surrogate(ratio)) + terms)."""

    ratio: Ratio
    surrogate: Surrogate
    averaging: Averaging
    modifiers: tuple[Modifier, ...] = ()
    token_masks: tuple[TokenMask, ...] = ()
    terms: tuple[Term, ...] = ()

    def weights(self, batch: Batch, rows: Array) -> Weights:
        """[P, G, T] weights for the update that uses the [P, G] `rows` of a batch."""
        mask = batch.loss_mask & rows[..., None]
        policy = terms = jnp.where(mask, self.averaging.weights(mask, rows), 0.0)
        for token_mask in self.token_masks:
            policy = jnp.where(token_mask.keep(batch, mask), policy, 0.0)
        return Weights(policy, terms)

    def loss(
        self, tokens: Tokens, weights: Weights, context: Context
    ) -> tuple[Array, dict[str, Array]]:
        """Some rows' share of the update's loss, and each metric's sum over their tokens."""
        mask = tokens.mask

        def masked(x: Array) -> Array:
            return jnp.where(mask, x, 0)  # Not a product: inf * 0 is NaN.

        tokens = dataclasses.replace(jax.tree.map(masked, tokens), mask=mask)
        losses, found = self.surrogate.loss(self.ratio.log_ratio(tokens), tokens)
        metrics = dict(found)
        for modifier in self.modifiers:
            losses, found = modifier.modify(losses, tokens)
            metrics.update(found)
        losses = weights.policy * losses
        for term in self.terms:
            extra, found = term.loss(tokens, context)
            losses += weights.terms * extra
            metrics.update(found)
        sums = {name: masked(value).sum(dtype=jnp.float32) for name, value in metrics.items()}
        return masked(losses).sum(), sums

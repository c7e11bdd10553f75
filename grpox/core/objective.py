"""The loss of a method: its objective parts, put together."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from grpox.core import returned
from grpox.core.batch import Array, Batch
from grpox.core.parts import (
    Averaging,
    Context,
    Metrics,
    Modifier,
    Part,
    Ratio,
    Surrogate,
    Term,
    TokenMask,
    Tokens,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """Per-token weights of the policy loss and of each term, and the update's own tokens."""

    policy: Array
    terms: tuple[Array, ...]
    mask: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """loss = sum over tokens of weight * keep * modifiers(surrogate(ratio)) + weighted terms.

    A model with a scalar head has terms alone.
    """

    ratio: Ratio | None
    surrogate: Surrogate | None
    averaging: Averaging
    modifiers: tuple[Modifier, ...] = ()
    token_masks: tuple[TokenMask, ...] = ()
    terms: tuple[Term, ...] = ()

    @property
    def _parts(self) -> list[Part]:
        return [part for part in (self.ratio, self.surrogate, *self.modifiers, *self.terms) if part]

    @property
    def whole_groups(self) -> bool:
        """Whether the rows of a group must be in one pass."""
        return any(part.whole_groups for part in self._parts)

    @property
    def reads(self) -> list[str]:
        """The keys of `Tokens.extras`."""
        return [name for part in self._parts for name in part.reads]

    def tokens(self, batch: Batch) -> Tokens:
        """What the loss reads of a batch, but for the model's outputs. A missing extra is 0."""
        missing = np.zeros(len(batch.valid), np.float32)
        return Tokens(
            logps=None,
            old_logps=batch.old_logps,
            ref_logps=batch.ref_logps,
            sampler_logps=batch.sampler_logps,
            advantages=batch.token_advantages,
            mask=batch.loss_mask,
            extras={
                name: batch.per_token(batch.extras.get(name, missing).astype(np.float32))
                for name in self.reads
            },
        )

    def weights(self, batch: Batch, rows: Array) -> Weights:
        """[P, G, T] weights for the update that uses the [P, G] `rows` of a batch."""
        mask = batch.loss_mask & rows[..., None]
        policy = averaged = jnp.where(mask, self.averaging.weights(mask, rows), 0.0)
        for token_mask in self.token_masks:
            policy = jnp.where(token_mask.keep(batch, mask), policy, 0.0)
        terms = tuple(term.weights(batch, rows, averaged) for term in self.terms)
        return Weights(policy, terms, mask)

    def loss(
        self, tokens: Tokens, weights: Weights, context: Context
    ) -> tuple[Array, dict[str, Array]]:
        """Some rows' share of the update's loss, and each metric's [sum, count] of tokens."""
        mask = tokens.mask

        def masked(x: Array) -> Array:
            return jnp.where(mask, x, 0)  # Not a product: inf * 0 is NaN.

        def add_up(metrics: Metrics, where: Array) -> dict[str, Array]:
            where &= mask
            sums = {name: jnp.where(where, x, 0).sum(dtype=float) for name, x in metrics.items()}
            return {name: jnp.stack([total, where.sum()]) for name, total in sums.items()}

        tokens = dataclasses.replace(jax.tree.map(masked, tokens), mask=mask)
        losses, found = self._policy_loss(tokens)
        losses, sums = weights.policy * losses, add_up(found, weights.mask)
        for term, own in zip(self.terms, weights.terms, strict=True):
            extra, found = returned.from_loss(term, term.loss(tokens, context), tokens)
            losses += own * extra
            sums |= add_up(found, own != 0)
        return masked(losses).sum(), sums

    def _policy_loss(self, tokens: Tokens) -> tuple[Array, Metrics]:
        if self.ratio is None or self.surrogate is None:
            return 0.0, {}
        result = self.surrogate.loss(self.ratio.log_ratio(tokens), tokens)
        losses, metrics = returned.from_loss(self.surrogate, result, tokens)
        for modifier in self.modifiers:
            losses, found = returned.from_loss(modifier, modifier.modify(losses, tokens), tokens)
            metrics = {**metrics, **found}
        return losses, metrics

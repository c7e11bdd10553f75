"""GRPO (arXiv:2402.03300): completions of one prompt are compared, in place of a critic.

For a group of G completions with rewards R_i and lengths L_i:

    A_i    = (R_i - mean(R)) / (std(R) + eps)                                  Advantage
    rho_it = pi(token t of i) / pi_old(token t of i)                           ImportanceRatio
    l_it   = -min(rho_it A_i, clip(rho_it, 1 - eps_low, 1 + eps_high) A_i)     Clip
    k_it   = beta KL(pi, pi_ref)                                               KlLoss
    loss   = 1 / G sum_i 1 / L_i sum_t (l_it + k_it)                           Average

`Updates` decides how many gradient steps a batch gives. `GRPO_PARTS`, at the end of this file, puts
the six together. Every other method starts from them, and changes their settings or replaces some.
"""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from grpox.core.arrays import Array
from grpox.core.batch import Batch
from grpox.core.parts import (
    Averaging,
    Context,
    Metrics,
    Need,
    Part,
    Ratio,
    Schedule,
    Surrogate,
    Tokens,
    Transform,
)
from grpox.kernels import averaging, ratios, surrogates
from grpox.kernels.advantages import GROUP_BASELINES, Baseline, Scale, advantages, reward_to_go
from grpox.methods.shared.checks import check_not_negative, check_setting
from grpox.methods.shared.kl import TOKEN_REWARDS, KlLoss
from grpox.methods.shared.outcomes import comparable
from grpox.methods.shared.recipe import Recipe


class Advantage(Transform):
    """A = (R - b) / s, with a choice of baseline b and scale s.

    `level` says whether batch statistics count each completion once, or once per token. The other
    settings are those of `grpox.kernels.advantages.advantages`.
    """

    baseline: Baseline = "group_mean"
    scale: Scale = "group_std"
    ddof: int = 1
    eps: float = 1e-6  # verl's value; TRL adds 1e-4.
    min_std: float = 0.0
    level: Literal["completion", "token"] = "completion"

    def needs(self) -> set[Need]:
        needs = set()
        if self.baseline in GROUP_BASELINES or self.scale == "group_std":
            needs.add(Need.GROUP)
        if self.level == "token":
            needs.add(Need.LENGTHS)
        return needs

    def is_centred(self) -> bool:
        """Whether the advantages have a mean of 0."""
        return self.baseline != "none"

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "ddof", self.ddof in (0, 1), "0 or 1")
        check_not_negative(self, "eps", "min_std")

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        rows = comparable(batch.scored, batch.valid)
        if TOKEN_REWARDS in batch.extras:
            estimates = self._estimate_from_returns(batch, rows)
        else:
            token_counts = batch.loss_mask.sum(-1) if self.level == "token" else None
            estimates = self._estimate(batch.rewards, rows, token_counts)
        return batch.replace(advantages=estimates), state, {}

    def _estimate_from_returns(self, batch: Batch, rows: Array) -> Array:
        """The advantages where tokens have rewards too, as under a KL penalty per token."""
        still_to_come = reward_to_go(batch.extras[TOKEN_REWARDS], batch.loss_mask)
        if self.level == "completion":
            return self._estimate(batch.rewards + still_to_come[..., 0], rows)
        returns = batch.rewards[..., None] + still_to_come
        mask = batch.loss_mask & rows[..., None]
        by_group = (len(rows), -1)  # Each token counts as a member of its group.
        return self._estimate(returns.reshape(by_group), mask.reshape(by_group)).reshape(mask.shape)

    def _estimate(self, rewards: Array, mask: Array, counts: Array | None = None) -> Array:
        return advantages(
            rewards,
            mask,
            baseline=self.baseline,
            scale=self.scale,
            ddof=self.ddof,
            eps=self.eps,
            min_std=self.min_std,
            counts=counts,
        )


class Updates(Schedule):
    """Passes over the batch `epochs` times, each in up to `minibatches` updates of whole groups."""

    order = 10  # After pruning.
    minibatches: int = 1
    epochs: int = 1

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "minibatches", self.minibatches >= 1, "at least 1")
        check_setting(self, "epochs", self.epochs >= 1, "at least 1")

    def off_policy(self) -> bool:
        return self.minibatches * self.epochs > 1

    def plan(
        self, updates: list[np.ndarray], batch: Batch, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], Metrics]:
        has_tokens = np.any(batch.loss_mask, -1)
        minibatches = []
        for _ in range(self.epochs):
            for rows in updates:
                minibatches += self._split(rows, has_tokens, rng)
        return minibatches, {}

    def _split(
        self, rows: np.ndarray, has_tokens: Array, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Deals the groups out in random order, and returns each minibatch's [P, G] rows."""
        is_trained = (rows & has_tokens).any(-1)
        count = min(self.minibatches, int(is_trained.sum()))
        # Groups with tokens to train on are dealt first, so that every minibatch gets one.
        dealing_order = np.lexsort((rng.random(len(rows)), ~is_trained))
        turn = np.argsort(dealing_order)
        return [rows & (turn % count == index)[:, None] for index in range(count)]


_LOG_RATIOS = {
    "token": ratios.token,
    "sequence": ratios.sequence,
    "sequence_token": ratios.sequence_token,
    "product": ratios.product,
}


class ImportanceRatio(Ratio):
    """The ratio of new to old probability: per token, or their geometric mean or product."""

    name = "ratio"
    level: Literal["token", "sequence", "sequence_token", "product"] = "token"

    def pools_tokens(self) -> bool:
        return self.level in ("sequence", "product")

    def log_ratio(self, tokens: Tokens) -> Array:
        return _LOG_RATIOS[self.level](tokens.logps, tokens.old_logps, tokens.mask)


def clip_metrics(stopped_low: Array, stopped_high: Array) -> Metrics:
    """The tokens that each side of a clip has stopped, under TRL's names."""
    return {
        "clip_ratio/low_mean": stopped_low,
        "clip_ratio/high_mean": stopped_high,
        "clip_ratio/region_mean": stopped_low | stopped_high,
    }


class Clip(Surrogate):
    """PPO's loss, -min(rho A, clip(rho, 1 - eps_low, 1 + eps_high) A)."""

    clips = True
    proportional = True
    eps_low: float = 0.2
    eps_high: float = 0.2

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "eps_low", 0 < self.eps_low <= 1, "above 0 and at most 1")
        check_setting(self, "eps_high", self.eps_high > 0, "above 0")

    def loss(self, log_ratio: Array, tokens: Tokens) -> tuple[Array, Metrics]:
        losses = surrogates.clipped(
            log_ratio, tokens.advantages, eps_low=self.eps_low, eps_high=self.eps_high
        )
        stopped_low, stopped_high = surrogates.clipped_sides(
            jnp.exp(log_ratio), tokens.advantages, low=1 - self.eps_low, high=1 + self.eps_high
        )
        return losses, clip_metrics(stopped_low, stopped_high)


class Average(Averaging):
    """How token losses become one number."""

    name = "averaging"
    mode: averaging.Mode = "sequence_mean"

    def weights(self, mask: Array, rows: Array) -> Array:
        return averaging.MODES[self.mode](mask, rows)


GRPO_PARTS = (
    Advantage(baseline="group_mean", scale="group_std"),
    Updates(minibatches=1, epochs=1),
    ImportanceRatio(level="token"),
    Clip(eps_low=0.2, eps_high=0.2),
    KlLoss(beta=0.0),  # Off, so that no reference policy is loaded. The paper has 0.04.
    Average(mode="sequence_mean"),
)

GRPO = Recipe(name="grpo", parts=(), base=True)  # A recipe lists only its changes to GRPO_PARTS.

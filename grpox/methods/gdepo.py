"""GDEPO: additional sampling, the equal-right advantage and additional iterations.

Below, l is a row's label, +1 if it is correct and -1 if not, and S its auxiliary score.
"""

from collections.abc import Callable
from typing import Any, Literal

import chex
import jax.numpy as jnp
import numpy as np

from grpox.core.arrays import Array
from grpox.core.batch import Batch
from grpox.core.errors import require
from grpox.core.magnitudes import headroom
from grpox.core.parts import (
    Collector,
    Context,
    Metrics,
    Need,
    Part,
    Rollouts,
    Schedule,
    Stage,
    Transform,
)
from grpox.kernels.advantages import advantages
from grpox.kernels.statistics import divide, maximum, mean, share, widen
from grpox.methods.grpo import Clip
from grpox.methods.shared.checks import check_not_negative, check_setting
from grpox.methods.shared.outcomes import comparable
from grpox.methods.shared.recipe import Recipe

LengthForm = Literal["signed", "cosine"]

ROUNDS = "rounds"  # In `Batch.extras`: [P] the rounds of sampling that each group took.


def equal_right(scores: Array, correct: Array, mask: Array, *, floor: float = 0.0) -> Array:
    """H if correct and -(1 - H) if wrong, with H = (S - min S) / (max S - min S) or 0.5 (Eq. 5).

    A `floor` f, which is not in the paper, makes that l (f + (1 - f) |A|).
    """
    chex.assert_equal_shape([scores, correct, mask])
    scores = scores * headroom(scores, mask)
    low, high = -maximum(-scores, mask), maximum(scores, mask)
    noise = jnp.maximum(1e-8, 2 * jnp.finfo(high.dtype).eps * jnp.abs(high))
    normalized = jnp.where(high - low < noise, 0.5, divide(scores - low, high - low))
    sign = jnp.where(correct, 1, -1)
    size = jnp.where(correct, normalized, 1 - normalized)
    return jnp.where(mask, sign * (floor + (1 - floor) * size), 0)


def length_score(lengths: Array, correct: Array, finished: Array, *, cap: int) -> Array:
    """l (3 + cos(pi T / cap)) / 4: best when right and short, worst when wrong and short.

    A wrong answer that was cut off gets -1, or running into the cap would be the best way to fail.
    The shape is the cosine reward of Yeo et al. (arXiv:2502.03373); the end points are ours.
    """
    size = (3 + jnp.cos(jnp.pi * widen(lengths) / cap)) / 4
    return jnp.where(correct, size, jnp.where(finished, -size, -1))


def cosine_score(lengths: Array, *, cap: int) -> Array:
    """cos(pi T / cap): best when short, whether right or wrong.

    The paper's length reward is a cosine of the length alone. It gives no formula; this is ours.
    """
    return jnp.cos(jnp.pi * widen(lengths) / cap)


def auxiliary_scores(batch: Batch, length_weight: float, form: LengthForm = "signed") -> Array:
    """[P, G] S: the weighted mean of a length score and the rewards of role "auxiliary"."""
    is_auxiliary = np.array([role == "auxiliary" for role in batch.reward_roles])
    weights = jnp.where(is_auxiliary, batch.reward_weights, 0)
    summed = jnp.where(is_auxiliary & ~jnp.isnan(batch.scores), batch.scores * weights, 0).sum(-1)
    cap = batch.tokens.shape[-1]
    if form == "cosine":
        length = cosine_score(batch.lengths, cap=cap)
    else:
        length = length_score(batch.lengths, batch.correct == 1, batch.finished, cap=cap)
    return divide(summed + length_weight * length, jnp.abs(weights).sum() + length_weight)


def _solved(batch: Batch) -> Array:
    """[P] groups with at least one correct answer."""
    return np.any(batch.valid & (batch.correct == 1), -1)


class GdepoSampling(Collector):
    """Samples a prompt afresh while no answer is correct, for up to `rounds` rounds (Eq. 1-4)."""

    order = -20
    enabled: bool = True
    rounds: int = 3

    def active(self) -> bool:
        return self.enabled

    def needs(self) -> set[Need]:
        return {Need.CORRECTNESS}

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "rounds", self.rounds >= 1, "at least 1")

    def collect(self, count: int, inner: Callable[[int], Batch], rollouts: Rollouts) -> Batch:
        batch = inner(count)
        real = np.any(batch.valid, -1)
        rounds = np.ones(len(real), np.int32)
        for _ in range(self.rounds - 1):
            failed = real & ~_solved(batch)
            if not failed.any():
                break
            fresh = rollouts.resample(batch.take(failed))
            # Each failed group gives way to its new one, which stands after all the old ones.
            source = np.where(failed, len(real) + np.cumsum(failed) - 1, np.arange(len(real)))
            batch = Batch.concatenate([batch, fresh]).take(source)
            rounds += failed
        groups = max(real.sum(), 1)
        rollouts.log(f"{self.name}/rounds", float(rounds[real].sum() / groups))
        rollouts.log(f"{self.name}/unsolved_share", float((real & ~_solved(batch)).sum() / groups))
        return batch.with_extras(**{ROUNDS: rounds})


class GdepoAdvantage(Transform):
    """Signs follow correctness in groups with a pass rate up to `tau`; others get a z-score.

    Attributes:
        enabled: if false, every group gets the z-score.
        tau: the highest pass rate that takes the equal-right branch.
        floor: the least |A| in that branch.
        length_weight: the weight in S of the length score, beside the auxiliary rewards.
        high: the z-score is of alpha * l + S (`composite`), or of S alone as printed (`aux_only`).
        alpha: the weight of the label l, which is +1 or -1.
        eps: added to the z-score's sample std.
        length: `cosine` favours short answers, as the paper does. `signed`, which is ours, reverses
            the order among the wrong ones.
    """

    reads_rewards = False
    enabled: bool = True
    tau: float = 0.5
    floor: float = 0.0
    length_weight: float = 1.0
    high: Literal["composite", "aux_only"] = "composite"
    alpha: float = 1.0
    eps: float = 1e-6
    length: LengthForm = "signed"

    def needs(self) -> set[Need]:
        return {Need.CORRECTNESS} if self.enabled else {Need.CORRECTNESS, Need.GROUP}

    def cautions(self) -> list[str]:
        spares_long_failures = self.length == "signed" and self.length_weight > 0
        if self.floor or spares_long_failures or not self.enabled:
            return []
        return [
            "With a reward that favours short answers even if wrong, such as cosine_length, the "
            "equal-right advantage can collapse a run to empty answers, as on the embedded task. "
            f"--config.method.{self.name}.floor=0.5, not in the paper, prevents that there."
        ]

    def is_centred(self) -> bool:
        return not self.enabled

    def group_relative(self) -> bool:
        return True

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "tau", 0 < self.tau <= 1, "above 0 and at most 1")
        check_setting(self, "floor", 0 <= self.floor <= 1, "between 0 and 1")
        check_not_negative(self, "length_weight", "alpha", "eps")

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        require(
            "quality" not in batch.reward_roles,
            f"{self.name} reads correctness and the rewards of role 'auxiliary', and would ignore "
            f"one of role 'quality' (the roles are {', '.join(batch.reward_roles)}). Give that "
            "reward the role 'correctness', 'auxiliary' or 'logged'.",
        )
        rows = comparable(batch.scored & ~jnp.isnan(batch.correct), batch.valid)
        scores = auxiliary_scores(batch, self.length_weight, self.length)
        right = batch.correct == 1
        # The margin keeps c = tau in this branch, whichever way each is rounded.
        hard = self.enabled & (mean(right, rows) <= self.tau + 1e-6)
        label = jnp.where(right, self.alpha, -self.alpha) if self.high == "composite" else 0
        estimates = jnp.where(
            hard,
            equal_right(scores, right, rows, floor=self.floor),
            advantages(label + scores, rows, eps=self.eps),
        )
        wrong_sign = jnp.where(right, estimates < 0, estimates > 0)
        metrics = {
            f"{self.name}/equal_right_share": share(hard[:, 0], jnp.any(rows, -1)),
            f"{self.name}/wrong_sign_share": share(wrong_sign, rows),
        }
        return batch.replace(advantages=estimates), state, metrics


class GdepoUpdates(Schedule):
    """Groups that were solved only after resampling get `iterations` updates in all (Alg. 3)."""

    order = 20  # After the ordinary updates.
    enabled: bool = True
    iterations: int = 2

    def active(self) -> bool:
        return self.enabled

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "iterations", self.iterations >= 1, "at least 1")

    def off_policy(self) -> bool:
        return self.iterations > 1

    def plan(
        self, updates: list[np.ndarray], batch: Batch, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], Metrics]:
        hard_won = (batch.extras.get(ROUNDS, 1) > 1) & _solved(batch)
        rows = np.any(updates, axis=0) & hard_won[:, None]
        trainable = (rows & batch.loss_mask.any(-1)).any()
        extra = [rows] * (self.iterations - 1) if trainable else []
        metrics = {f"{self.name}/extra": len(extra), f"{self.name}/groups": rows.any(-1).sum()}
        return [*updates, *extra], metrics


GDEPO = Recipe(
    name="gdepo",
    parts=(GdepoSampling(), GdepoAdvantage(), GdepoUpdates(), Clip(eps_high=0.28)),
    base=True,
    defines=(Stage.ADVANTAGE,),
    rewards=("repetition",),
)

"""RiskPO: raises the lower quantiles of the score of bundles of answers, not the mean.

A bundle has one answer to each of B prompts, and its score S is the sum of their rewards. q_a and
q_b are the quantiles of S at the levels alpha and beta. Bundle j, and its answer to prompt i, get

    a_j  = (-(1 + omega) (q_a - S_j)+ + clip(S_j, q_a, q_b) - c) / (Z (std(S) + eps))
    A_ij = a_j d_ij / sum_i d_ij, where d_ij is the answer's reward less its group's mean

with c = q_a and Z = beta - alpha + (1 + omega) alpha. These are the choices of the authors' script
for DAPO-math. Their code has a weight w = (1 + omega) alpha / (beta - alpha) in place of omega.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from grpox.core.arrays import Array, Scalar
from grpox.core.batch import Batch
from grpox.core.parts import Context, Metrics, Need, Part, Stage, Transform
from grpox.kernels.advantages import advantages
from grpox.kernels.statistics import center, mean, quantile, share, std
from grpox.methods.grpo import Average
from grpox.methods.shared.checks import check_not_negative, check_setting
from grpox.methods.shared.outcomes import comparable
from grpox.methods.shared.recipe import Recipe

# From the authors' code.
_EPS = 1e-6
_SMALLEST_STD = 1e-3


def mvar_advantages(scores: Array, low: Array, high: Array, omega: float) -> Array:
    """A = -(1 + omega) (q_a - S)+ + clip(S, q_a, q_b) - q_b: mixed value-at-risk's gradient."""
    return -(1 + omega) * jnp.maximum(low - scores, 0) + jnp.clip(scores, low, high) - high


def credit_by_deviation(
    bundle_advantages: Array, deviations: Array, summed: Array, size: int, tolerance: Scalar = _EPS
) -> Array:
    """A = a d / sum d over the bundle's B answers, or a / B where that sum is about 0."""
    cancels = jnp.abs(summed) <= tolerance
    shares = jnp.where(cancels, 1 / size, deviations / jnp.where(cancels, 1, summed))
    return bundle_advantages * shares


def credit_by_std(bundle_advantages: Array, rewards: Array, rows: Array) -> Array:
    """A = a / (the sample std of the answer's group), with 1 for the std of a tied group."""
    spread = std(rewards, rows, ddof=1)
    return bundle_advantages / (jnp.where(spread > _SMALLEST_STD, spread, 1) + _EPS)


def track(estimate: jax.Array, level: float, scores: Array, mask: Array, rate: float) -> jax.Array:
    """A quantile's next estimate: q + rate (level - the share of the scores below q)."""
    return estimate + rate * (level - share(scores < estimate, mask))


def bundle_scores(rewards: Array, rows: Array, size: int, key: Array) -> tuple[Array, Array]:
    """[P, G] the score S of each row's bundle, and a mask with one row of each bundle.

    Each run of `size` groups is a set, whose bundle j sums the jth of each group's shuffled
    rewards. A short last set is filled up from the first groups, and a missing row by its group's
    mean. With fewer than `size` groups in all, S is scaled up to that size.
    """
    real = rows.any(-1)
    place = jnp.cumsum(real) - 1  # Each group's index among those that are not padding.
    count = real.sum().clip(1)

    def draw(group: Array, row: Array) -> Array:  # By place, so that padding moves no draw.
        return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, group), row))

    draws = jnp.vectorize(draw)(place[:, None], jnp.arange(rows.shape[1]))
    order = jnp.argsort(jnp.where(rows, draws, jnp.inf))
    shuffled = jnp.take_along_axis(jnp.where(rows, rewards, mean(rewards, rows)), order, -1)
    set_start = place - place % size
    in_set = real & ((place - set_start[:, None]) % count < size)  # [P, P]: j is in i's set.
    sums = jnp.where(in_set[..., None], shuffled, 0).sum(1) * (size / jnp.minimum(count, size))
    scores = jnp.take_along_axis(sums, jnp.argsort(order), -1)
    return scores, rows & (place % size == 0)[:, None]


class Quantiles(NamedTuple):
    """q_a and q_b, and whether a batch has set them."""

    low: Array
    high: Array
    started: Array


class Riskpo(Transform):
    """Shares the mixed value-at-risk advantage of each bundle among the bundle's answers.

    Attributes:
        bundle: B, the prompts in a bundle.
        alpha: the quantile level below which scores weigh 1 + omega.
        beta: the level above which they weigh nothing.
        quantiles: each set's own `empirical` ones, or ones that are `tracked` over the steps.
        rate: the tracker's step, in units of the bundle score.
        baseline: subtract the mean advantage of the set's other bundles.
        zero_at: c, the quantile at which a is 0. With `high`, a is never positive.
        scale: `std` divides a by Z and by the std of the set's scores.
        credit: an answer gets a share of a by its `deviation` from its group's mean, or a over its
            group's `std`, or all answers get an `equal` a.
    """

    bundle: int = 5
    alpha: float = 0.2
    beta: float = 0.8
    omega: float = 3.5
    quantiles: Literal["tracked", "empirical"] = "empirical"
    rate: float = 0.1
    baseline: bool = False
    zero_at: Literal["low", "high"] = "low"
    scale: Literal["std", "none"] = "std"
    credit: Literal["deviation", "std", "equal"] = "deviation"

    def needs(self) -> set[Need]:
        compares_bundles = self.baseline or self.quantiles == "empirical" or self.scale == "std"
        return {Need.GROUP} if compares_bundles or self.credit != "equal" else set()

    def group_relative(self) -> bool:
        return False

    def check(self, others: tuple[Part, ...]) -> None:
        check_setting(self, "bundle", self.bundle >= 1, "at least 1")
        check_setting(self, "beta", 0 < self.beta <= 1, "above 0 and at most 1")
        check_setting(self, "alpha", 0 <= self.alpha < self.beta, "at least 0 and below `beta`")
        check_setting(self, "rate", self.rate > 0, "above 0")
        check_not_negative(self, "omega")

    def is_centred(self) -> bool:
        return self.baseline

    def init(self) -> Quantiles:
        return Quantiles(jnp.float32(0), jnp.float32(0), jnp.bool_(False))

    def update(
        self, batch: Batch, state: Quantiles, context: Context
    ) -> tuple[Batch, Quantiles, Metrics]:
        rows = comparable(batch.scored, batch.valid)
        scores, bundles = bundle_scores(batch.rewards, rows, self.bundle, context.key)
        if self.quantiles == "empirical":
            quantile_of_each_set = jax.vmap(quantile, (0, 0, None))
            low = quantile_of_each_set(scores, rows, self.alpha)[:, None]
            high = quantile_of_each_set(scores, rows, self.beta)[:, None]
        else:
            low = jnp.where(state.started, state.low, quantile(scores, bundles, self.alpha))
            high = jnp.where(state.started, state.high, quantile(scores, bundles, self.beta))
            next_high = track(high, self.beta, scores, bundles, self.rate)
            next_low = jnp.minimum(track(low, self.alpha, scores, bundles, self.rate), next_high)
            moved = Quantiles(next_low, next_high, jnp.bool_(True))
            state = jax.tree.map(lambda new, old: jnp.where(rows.any(), new, old), moved, state)
        of_bundles = self.bundle_advantages(scores, rows, low, high)
        estimates = jnp.where(rows, self._credit(of_bundles, batch.rewards, rows, context.key), 0)
        if self.baseline:
            estimates = advantages(estimates, rows, baseline="leave_one_out", scale="none")
        metrics = {}
        for name, values in {"low": low, "high": high, "collapsed_share": low >= high}.items():
            by_row = jnp.broadcast_to(values, rows.shape)
            metrics[f"{self.name}/{name}"] = mean(by_row, bundles, None).reshape(())
        return batch.replace(advantages=estimates), state, metrics

    def bundle_advantages(self, scores: Array, rows: Array, low: Array, high: Array) -> Array:
        """[P, G] a, for the bundle of each row."""
        estimates = mvar_advantages(scores, low, high, self.omega)
        if self.zero_at == "low":
            estimates = estimates + (high - low)
        if self.scale == "std":
            total_weight = self.beta - self.alpha + (1 + self.omega) * self.alpha
            estimates = estimates / (total_weight * (std(scores, rows, ddof=1) + _EPS))
        return estimates

    def _credit(self, of_bundles: Array, rewards: Array, rows: Array, key: Array) -> Array:
        """[P, G] A. With the key that made the bundles, `bundle_scores` makes the same again."""
        if self.credit == "equal":
            return of_bundles
        if self.credit == "std":
            return credit_by_std(of_bundles, rewards, rows)
        deviations = center(rewards, rows)
        summed, _ = bundle_scores(deviations, rows, self.bundle, key)
        # With large rewards, deviations that cancel leave more than the authors' eps in float32.
        tolerance = _EPS * jnp.maximum(1, self.bundle * jnp.abs(deviations).max())
        return credit_by_deviation(of_bundles, deviations, summed, self.bundle, tolerance)


RISKPO = Recipe(
    name="riskpo",
    parts=(Riskpo(), Average(mode="token_mean")),
    base=True,
    defines=(Stage.ADVANTAGE,),
)

"""pass@k, 95% intervals, and paired comparisons over seeds."""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from grpox.core.errors import require

_ALPHA = 0.05
_POWER = 0.8
_MOST_SEEDS = 10_000


def pass_at_k(n: ArrayLike, c: ArrayLike, k: int) -> Any:
    """The unbiased pass@k, `1 - C(n-c, k) / C(n, k)`, of `c` right among `n` samples.

    `n` and `c` broadcast; scalars give a scalar.
    """
    samples, right = np.broadcast_arrays(np.asarray(n, float), np.asarray(c, float))
    require(k >= 1, f"pass@k needs a k of at least 1, not {k}.")
    require(
        np.all(samples >= k),
        f"pass@{k} needs at least {k} samples of each prompt, but there are only "
        f"{samples.min(initial=k):g}. Draw more samples, or ask for a smaller k.",
    )
    require(np.all((right >= 0) & (right <= samples)), "pass@k needs 0 <= c <= n.")
    all_wrong = np.ones(samples.shape)
    for drawn in range(k):
        all_wrong *= np.maximum(samples - right - drawn, 0) / (samples - drawn)
    return 1 - all_wrong


def pass_at_k_where_known(n: np.ndarray, c: np.ndarray, k: int) -> np.ndarray:
    """`pass_at_k` of those prompts that have at least `k` samples."""
    return pass_at_k(n[n >= k], c[n >= k], k)


def mean_interval(
    per_prompt_values: ArrayLike, bounds: tuple[float, float] | None = None
) -> tuple[float, float, float]:
    """The mean and its 95% interval, from one value per prompt. NaNs are left out.

    Without `bounds` this is Student's t interval, which is infinite for a single value. With
    them it allows for an unseen value at either bound, and so keeps its coverage for few prompts
    and for values that are all alike. For 0s and 1s it is the Clopper-Pearson interval.
    """
    values = np.asarray(per_prompt_values, float).ravel()
    values = values[~np.isnan(values)]
    if not values.size:
        return math.nan, math.nan, math.nan
    mean = float(values.mean())
    if bounds is None:
        spread = float(values.std(ddof=1)) if values.size > 1 else math.inf
        margin = _margin(spread, values.size, _ALPHA)
        return mean, mean - margin, mean + margin
    low, high = bounds
    require(
        low < high and low - 1e-6 <= values.min() and values.max() <= high + 1e-6,
        f"Values from {values.min():g} to {values.max():g} do not lie within the bounds {bounds}.",
    )
    width = high - low
    unit = np.clip((values - low) / width, 0, 1)
    return mean, low + width * _lower_limit(unit), high - width * _lower_limit(1 - unit)


def _lower_limit(unit: np.ndarray) -> float:
    """Gaffke's lower limit for the mean of values in [0, 1], in closed form.

    That limit is a quantile of the mean of the values and a 0 under flat Dirichlet weights. The
    beta distribution with the same two moments stands in for it, and is exact for 0s and 1s.
    """
    from scipy.special import betaincinv

    points = np.append(unit, 0.0)
    mean, variance = points.mean(), points.var() / (points.size + 1)
    if variance == 0:
        return 0.0
    size = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * size, (1 - mean) * size, _ALPHA / 2))


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How an arm compares with the baseline, where a higher score is better."""

    verdict: Literal["better", "worse", "cannot tell"]
    difference: float
    """The mean over seeds of the arm's score less the baseline's."""
    low: float
    high: float
    """The intervals of all arms hold together with 95% confidence."""
    seeds: int
    seeds_needed: int | None
    """Seeds in all to show a difference of this size 4 times in 5; None if there is no telling."""


def compare(
    baseline: Sequence[float], arms: Mapping[str, Sequence[float]], comparisons: int = 0
) -> dict[str, Verdict]:
    """Compares each arm's scores with the baseline's, seed by seed.

    The paired t intervals are widened for the number of arms (Bonferroni), and an arm is better
    or worse exactly when its interval leaves out 0. If these arms are only some of those that are
    compared, `comparisons` is the number of them all.
    """
    base, count = _scores("The baseline", baseline, len(baseline)), max(comparisons, len(arms))
    return {
        name: _verdict(base, _scores(f"Arm {name!r}", scores, base.size), _ALPHA / count)
        for name, scores in arms.items()
    }


def compare_by_seed(
    baseline: Mapping[int, float], arm: Mapping[int, float], comparisons: int
) -> Verdict | None:
    """One of several comparisons, on the seeds for which both sides have a score, if any."""
    seeds = [s for s in sorted(baseline.keys() & arm.keys()) if math.isfinite(baseline[s] + arm[s])]
    if not seeds:
        return None
    return compare([baseline[s] for s in seeds], {"": [arm[s] for s in seeds]}, comparisons)[""]


def _scores(owner: str, scores: Sequence[float], seeds: int) -> np.ndarray:
    values = np.asarray(scores, float)
    require(values.size, f"{owner} has no scores. Run at least one seed.")
    require(
        values.shape == (seeds,),
        f"{owner} has {values.size} scores and the baseline {seeds}. Give one for each seed.",
    )
    require(
        np.isfinite(values).all(),
        f"{owner} has a score that is not finite. Run that seed again, or drop it from every arm.",
    )
    return values


def _verdict(base: np.ndarray, arm: np.ndarray, alpha: float) -> Verdict:
    difference, spread = float((arm - base).mean()), _spread(base, arm)
    margin = _margin(spread, base.size, alpha)
    low, high = difference - margin, difference + margin
    return Verdict(
        "better" if low > 0 else "worse" if high < 0 else "cannot tell",
        difference,
        low,
        high,
        seeds=base.size,
        seeds_needed=_seeds_needed(abs(difference), spread, alpha),
    )


def _spread(base: np.ndarray, arm: np.ndarray) -> float:
    """The standard deviation of the paired differences.

    Scores on a coarse grid can give equal differences by chance, which would look like
    certainty. The unpaired spread is used then, and never less than rounding error.
    """
    if base.size < 2:
        return math.inf
    rounding = 1e-9 * max(np.abs(base).max(), np.abs(arm).max())
    paired = (arm - base).std(ddof=1)
    if paired > rounding:
        return float(paired)
    return float(max(math.hypot(base.std(ddof=1), arm.std(ddof=1)), rounding))


def _seeds_needed(effect: float, spread: float, alpha: float) -> int | None:
    def enough(seeds: int) -> bool:
        return _margin(spread, seeds, alpha) + _margin(spread, seeds, 2 * (1 - _POWER)) < effect

    seeds = bisect.bisect_left(range(_MOST_SEEDS + 1), True, lo=2, key=enough)
    return seeds if seeds <= _MOST_SEEDS else None


def _margin(spread: float, count: int, alpha: float) -> float:
    """Half the width of a two-sided t interval."""
    from scipy.special import stdtrit

    if count < 2:
        return math.inf
    return float(stdtrit(count - 1, 1 - alpha / 2)) * spread / math.sqrt(count)

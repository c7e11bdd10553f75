"""Compares arms with a baseline, by paired t intervals over seeds."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from grpox.config.criterion import Criterion
from grpox.core.errors import require
from grpox.core.estimates import ALPHA, t_margin

_POWER = 0.8
_MOST_SEEDS = 10_000


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How an arm compares with the baseline. Where lower is better, a gain is below 0."""

    verdict: Literal["better", "worse", "cannot tell"]
    difference: float
    """The mean over seeds of the arm's score less the baseline's."""
    low: float
    high: float
    """The intervals of all arms hold together with 95% confidence."""
    seeds: int
    seeds_needed: int | None
    """Seeds in all to show a difference of this size 4 times in 5; None if there is no telling."""
    as_good: bool | None = None
    """The interval rules out being worse by more than the margin; None if no margin is given."""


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
        name: _verdict(base, _scores(f"Arm {name!r}", scores, base.size), ALPHA / count)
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


def judged(verdict: Verdict, criterion: Criterion) -> Verdict:
    """A verdict that took higher for better, with the criterion's direction and margin applied."""
    if criterion.better == "higher":
        word, worst_loss = verdict.verdict, -verdict.low
    else:
        word, worst_loss = _word(-verdict.high, -verdict.low), verdict.high
    as_good = None if criterion.margin is None else bool(worst_loss < criterion.margin)
    return dataclasses.replace(verdict, verdict=word, as_good=as_good)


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
    return verdict_within(base, arm, t_margin(paired_spread(base, arm), base.size, alpha), alpha)


def verdict_within(base: np.ndarray, arm: np.ndarray, half_width: float, alpha: float) -> Verdict:
    """The verdict on paired scores, given half the width of an interval at the level `alpha`."""
    difference = float((arm - base).mean())
    low, high = difference - half_width, difference + half_width
    seeds_needed = _seeds_needed(abs(difference), paired_spread(base, arm), alpha)
    return Verdict(_word(low, high), difference, low, high, base.size, seeds_needed)


def _word(low: float, high: float) -> Literal["better", "worse", "cannot tell"]:
    return "better" if low > 0 else "worse" if high < 0 else "cannot tell"


def paired_spread(base: np.ndarray, arm: np.ndarray) -> float:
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


@functools.lru_cache(maxsize=4096)
def unit_margin(seeds: int, alpha: float) -> float:
    """Half the width of a t interval over so many seeds, for a standard deviation of 1."""
    return t_margin(1.0, seeds, alpha)


def _seeds_needed(effect: float, spread: float, alpha: float) -> int | None:
    def enough(seeds: int) -> bool:
        return spread * (unit_margin(seeds, alpha) + unit_margin(seeds, 2 * (1 - _POWER))) < effect

    seeds = bisect.bisect_left(range(_MOST_SEEDS + 1), True, lo=2, key=enough)
    return seeds if seeds <= _MOST_SEEDS else None

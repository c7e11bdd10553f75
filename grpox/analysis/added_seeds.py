"""Adds seeds to a comparison until it is precise enough, without raising its rate of errors.

This is Stein's two-stage procedure for an interval of a given width, with further
stages where the added seeds vary more than the first. The number of seeds depends on the spread
of the paired differences alone, never on their mean. For normal differences the mean is
independent of those spreads, so Stein's interval, which takes its spread and its degrees of
freedom from the first seeds, keeps its coverage wherever the stages stop.
"""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from grpox.analysis.statistics import Verdict, paired_spread, unit_margin, verdict_within

# A sweep promises a false verdict at most 1 time in 20, and to find the stated gain 4 times in 5.
# It plans for more than that, to leave room for scores that are not normal.
_PLANNED_ALPHA = 0.04
_PLANNED_POWER = 0.9


@dataclasses.dataclass(frozen=True)
class SeedPlan:
    """The seeds of a sweep that adds them.

    Attributes:
        first: the seeds that every arm runs; at least two.
        reserve: the seeds that may be added, in their order.
        detect: the size of the difference that a comparison must be able to find.
    """

    first: Sequence[int]
    reserve: Sequence[int]
    detect: float


@dataclasses.dataclass(frozen=True)
class Stage:
    """How far a comparison has come.

    Attributes:
        seeds: those that both of its arms need, as far as their scores tell yet.
        verdict: None until all of them have scores. An earlier look would add to the errors.
        is_capped: the reserve ran out before the comparison was precise enough.
    """

    seeds: tuple[int, ...]
    verdict: Verdict | None = None
    is_capped: bool = False


def current_stage(
    plan: SeedPlan, baseline: Mapping[int, float], arm: Mapping[int, float], comparisons: int
) -> Stage:
    """Goes through the stages of one of several comparisons, as far as there are scores by seed."""
    seeds, count = (*plan.first, *plan.reserve), len(plan.first)
    alpha = _PLANNED_ALPHA / comparisons
    while True:
        used = seeds[:count]
        scores = np.array([[side.get(seed, math.nan) for seed in used] for side in (baseline, arm)])
        if not np.isfinite(scores).all():
            return Stage(used)
        spreads = _Spreads(
            first=paired_spread(*scores[:, : len(plan.first)]),
            first_count=len(plan.first),
            overall=paired_spread(*scores),
        )
        needed = spreads.seeds_to_detect(plan.detect, alpha, range(count, len(seeds) + 1))
        if needed == count or count == len(seeds):
            verdict = verdict_within(scores[0], scores[1], spreads.half_width(count, alpha), alpha)
            return Stage(used, verdict, is_capped=needed > count)
        count = min(needed, len(seeds))


@dataclasses.dataclass(frozen=True)
class _Spreads:
    """The standard deviation of the paired differences, over the first seeds and over all."""

    first: float
    first_count: int
    overall: float

    def half_width(self, count: int, alpha: float) -> float:
        """Half of Stein's interval for `count` seeds, or of the plain t interval if that is wider.

        The plain one guards against a rare collapse that the first seeds did not show.
        """
        at_first = self.first * unit_margin(self.first_count, alpha)
        stein = at_first * math.sqrt(self.first_count / count)
        return max(stein, self.overall * unit_margin(count, alpha))

    def seeds_to_detect(self, gain: float, alpha: float, counts: range) -> int:
        """The first of `counts` that finds this gain with the planned power, else one past them."""

        def is_enough(count: int) -> bool:
            shortfall = self.half_width(count, 2 * (1 - _PLANNED_POWER))
            return self.half_width(count, alpha) + shortfall <= gain

        return counts.start + bisect.bisect_left(counts, True, key=is_enough)

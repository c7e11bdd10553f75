"""Compares arms at equal steps, equal sampled tokens and equal time."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from grpox.analysis.figures import Line
from grpox.analysis.statistics import Verdict, compare_by_seed
from grpox.core.estimates import mean_interval

UNITS = {"steps": "steps", "tokens": "sampled tokens", "seconds": "seconds"}


@dataclasses.dataclass(frozen=True)
class Curve:
    """A run's held-out score as it spends.

    Attributes:
        spent: for each of `UNITS`, the amount used up to each evaluation.
        scores: one for each evaluation.
        final: the last score, with any sets that the earlier evaluations lack.
        unit: that in which the run's length is set.
    """

    spent: Mapping[str, np.ndarray]
    scores: np.ndarray
    final: float
    unit: str = "steps"

    def reach(self, unit: str) -> float:
        """What the whole run used."""
        return float(self.spent[unit][-1])

    def at(self, unit: str, amount: float) -> float:
        """The score, linear between evaluations and NaN outside them."""
        return float(np.interp(amount, self.spent[unit], self.scores, left=np.nan, right=np.nan))


@dataclasses.dataclass(frozen=True)
class AtBudget:
    """An arm against its baseline, when both have spent the same.

    Attributes:
        amount: what both have spent, in the unit of the comparison.
        verdict: how their scores compare there.
        coarse: a score lies between a first and a last evaluation with none in between.
    """

    amount: float
    verdict: Verdict
    coarse: bool


@dataclasses.dataclass(frozen=True)
class PairedScores:
    """The scores by seed of a baseline and an arm, with `amount` and `coarse` as in `AtBudget`."""

    baseline: Mapping[int, float]
    arm: Mapping[int, float]
    amount: float
    coarse: bool


def compare_at(
    unit: str, curves: Mapping[str, Mapping[int, Curve]], against: Mapping[str, str]
) -> dict[str, AtBudget]:
    """Compares each arm in `against` with its baseline, on the seeds that both have.

    The correction counts arms without results too, so intervals do not widen as these come in.
    """
    compared = {}
    for name, baseline in against.items():
        paired = paired_scores(unit, curves[baseline], curves[name])
        if paired and (verdict := compare_by_seed(paired.baseline, paired.arm, len(against))):
            compared[name] = AtBudget(paired.amount, verdict, paired.coarse)
    return compared


def mean_curve(label: str, unit: str, curves: Sequence[Curve]) -> Line:
    """The mean over seeds with its 95% interval, as far as every seed has come."""
    x = min(curves, key=lambda curve: curve.reach(unit)).spent[unit]
    points = [mean_interval([curve.at(unit, amount) for curve in curves]) for amount in x]
    return Line(label, x, *np.transpose(points))


def paired_scores(
    unit: str, baseline: Mapping[int, Curve], arm: Mapping[int, Curve]
) -> PairedScores | None:
    """Two arms' scores at the most that all their paired runs have spent, if that is known."""
    seeds = baseline.keys() & arm.keys()
    runs = [side[seed] for side in (baseline, arm) for seed in seeds]
    reaches = [run.reach(unit) for run in runs]
    if not runs or np.isnan(reaches).any():
        return None
    amount = min(reaches)
    at_end = unit == runs[0].unit and amount == max(reaches)

    def scores(curves: Mapping[int, Curve]) -> dict[int, float]:
        if at_end:
            return {seed: curves[seed].final for seed in seeds}
        return {seed: curves[seed].at(unit, amount) for seed in seeds}

    coarse = any(run.scores.size == 2 and amount not in run.spent[unit] for run in runs)
    return PairedScores(scores(baseline), scores(arm), amount, coarse)

"""Turns a probe's runs into verdicts: on the probe itself, and on the method."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from grpox.analysis.statistics import Verdict, compare
from grpox.core.estimates import ALPHA, t_margin
from grpox.probes.arms import CONTROL, GRPO, METHOD, NOISY, OTHER_SEEDS, UNTRAINED
from grpox.probes.probe import Probe
from grpox.probes.trials import ArmRuns

# Every interval is corrected for five comparisons, and so has 99% confidence. A fixed number keeps
# a verdict from depending on which other probes were asked for.
COMPARISONS = 5
PLACEBOS = (OTHER_SEEDS, NOISY, UNTRAINED)
ACCURACY = "eval_accuracy"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """How a method did on one probe.

    Attributes:
        probe: the probe's name.
        verdict: against GRPO. "cannot run" means that the probe refused the method.
        share: the share of the failure that it cured: 0 is GRPO's score, and 1 the control's.
            It is None, as are `low` and `high`, if the control cannot be told from GRPO.
        low, high: the share's 99% interval.
        accuracy, grpo_accuracy: means over seeds, if the rewards tell what is right.
        learning_rate: the one that the method's search chose.
        scores: each seed's score, for "method", "grpo", "control" and each placebo.
        is_sound: GRPO failed in every seed, the control is better, and no placebo is.
        notes: why the probe is not sound, why the method cannot run, or other cautions.
    """

    probe: str
    verdict: Literal["better", "worse", "cannot tell", "cannot run"]
    share: float | None = None
    low: float | None = None
    high: float | None = None
    accuracy: float | None = None
    grpo_accuracy: float | None
    learning_rate: float | None = None
    scores: dict[str, list[float]] = dataclasses.field(repr=False)
    is_sound: bool
    notes: tuple[str, ...] = ()


def share_cured(
    method: Sequence[float], grpo: Sequence[float], control: Sequence[float]
) -> tuple[float, float, float] | None:
    """mean(method - grpo) / mean(control - grpo) and its interval, from scores paired by seed.

    The interval is Fieller's: all shares s for which a t test finds no difference between
    method - grpo and s (control - grpo). It has no ends, and None is returned, if the control's
    gain could be 0.
    """
    gains = np.subtract([method, control], [grpo, grpo])
    of_method, of_control = gains.mean(axis=1)
    margin = t_margin(1.0, len(grpo), ALPHA / COMPARISONS)
    spread = margin**2 * np.cov(gains)
    # The ends solve a s^2 - 2 b s + c = 0.
    a = of_control**2 - spread[1, 1]
    b = of_method * of_control - spread[0, 1]
    c = of_method**2 - spread[0, 0]
    if a <= 0 or of_control <= 0:
        return None
    root = math.sqrt(max(0.0, b**2 - a * c))
    return float(of_method / of_control), float((b - root) / a), float((b + root) / a)


def baseline_scores(probe: Probe, runs: Mapping[str, ArmRuns]) -> dict[str, list[float]]:
    """Each seed's score for GRPO, the control and the placebos."""
    scores = {name: runs[name].last(probe.score) for name in (GRPO, CONTROL, OTHER_SEEDS, NOISY)}
    return scores | {UNTRAINED: runs[GRPO].first(probe.score)}


def doubts(probe: Probe, scores: Mapping[str, Sequence[float]], probe_count: int) -> list[str]:
    """Why the probe cannot be trusted; empty if it can.

    The placebos' verdicts are corrected for all placebos of the `probe_count` probes.
    """
    reasons = []
    if passing := sum(score >= probe.fails_below for score in scores[GRPO]):
        reasons.append(f"GRPO does not show the failure in {passing} of {len(scores[GRPO])} seeds.")
    if against_grpo(scores[CONTROL], scores[GRPO]).verdict != "better":
        reasons.append(
            f"The control is not shown to be better than GRPO. {len(scores[GRPO])} seeds may be "
            "too few for that."
        )
    for name in PLACEBOS:
        if (
            against_grpo(scores[name], scores[GRPO], len(PLACEBOS) * probe_count).verdict
            == "better"
        ):
            reasons.append(f"A placebo, {name}, is called better than GRPO.")
    return reasons


def against_grpo(
    scores: Sequence[float], grpo: Sequence[float], comparisons: int = COMPARISONS
) -> Verdict:
    return compare(grpo, {"arm": scores}, comparisons)["arm"]


def judge(
    probe: Probe, baselines: Mapping[str, ArmRuns], method: ArmRuns | str, probe_count: int
) -> ProbeResult:
    """The result of a method, given its runs or the message with which it was refused."""
    scores = baseline_scores(probe, baselines)
    notes = doubts(probe, scores, probe_count)
    without_method = ProbeResult(
        probe=probe.name,
        verdict="cannot run",
        grpo_accuracy=_mean_accuracy(baselines[GRPO]),
        scores=scores,
        is_sound=not notes,
    )
    if isinstance(method, str):
        return dataclasses.replace(without_method, notes=(*notes, method))

    if len(method.search) > 2 and method.rate in (min(method.search), max(method.search)):
        notes.append(f"Its best learning rate, {method.rate:g}, is at the edge of the search.")
    last = method.last(probe.score)
    share, low, high = share_cured(last, scores[GRPO], scores[CONTROL]) or (None, None, None)
    return dataclasses.replace(
        without_method,
        verdict=against_grpo(last, scores[GRPO]).verdict,
        share=share,
        low=low,
        high=high,
        scores=scores | {METHOD: last},
        accuracy=_mean_accuracy(method),
        learning_rate=method.rate,
        notes=tuple(notes),
    )


def _mean_accuracy(runs: ArmRuns) -> float | None:
    mean = float(np.mean(runs.last(ACCURACY)))
    return mean if math.isfinite(mean) else None

"""Puts findings into words and short numbers, the same for the terminal, the page and tables."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from grpox.analysis.budgets import UNITS
from grpox.analysis.figures import number
from grpox.analysis.findings import CEILING, MIDPOINT, Cell, Findings
from grpox.analysis.statistics import Verdict


def title(metric: str) -> str:
    """A metric's name at the head of a column. Only plain words get a capital."""
    return metric.capitalize() if metric.isalpha() else metric


def amount(value: float, share: bool) -> str:
    """A number in about three digits; a share in percent."""
    return f"{100 * value:.1f}" if share and math.isfinite(value) else number(value)


def mean(cell: Cell | None, share: bool) -> str:
    """A mean, with half the width of its interval if the seeds differ."""
    if cell is None:
        return "–"
    half_width = cell.high - cell.mean
    shown = math.isfinite(half_width) and half_width > 1e-9 * abs(cell.mean)
    return amount(cell.mean, share) + (f" ± {amount(half_width, share)}" if shown else "")


def difference(verdict: Verdict | None, share: bool) -> str:
    """A difference, with its interval if it has one."""
    if verdict is None:
        return ""
    value, low, high = (
        ("+" if v > 0 else "") + amount(v, share)
        for v in (verdict.difference, verdict.low, verdict.high)
    )
    return f"{value} ({low} to {high})" if math.isfinite(verdict.low) else value


def evidence(verdict: Verdict) -> str:
    """How many seeds a verdict rests on and, if it cannot tell, how many it would take."""
    if verdict.seeds == 1:
        return "1 seed, which gives no interval"
    if verdict.verdict != "cannot tell":
        return f"{verdict.seeds} seeds"
    if verdict.seeds_needed is None:
        return f"{verdict.seeds} seeds; too close for more to tell"
    return f"{verdict.seeds} seeds; about {verdict.seeds_needed:,} needed"


def margin(findings: Findings) -> str:
    """The margin within which an arm is as good as its baseline."""
    size = findings.criterion.margin or 0
    return f"{100 * size:g} points" if findings.is_share() else f"{size:g}"


def as_good(findings: Findings, verdict: Verdict) -> str:
    """Whether the arm is shown to be as good as its baseline, in a comparison with a margin."""
    return (
        f"{'as good' if verdict.as_good else 'not shown to be as good'} within {margin(findings)}"
    )


def search_scores(scores: Sequence[float], share: bool) -> str:
    """The mean of a rate's validation scores, with their range if there are several."""
    average = amount(sum(scores) / len(scores), share)
    if len(scores) == 1:
        return average
    return f"{average} ({amount(min(scores), share)} to {amount(max(scores), share)})"


def no_verdict(findings: Findings, name: str) -> str:
    """Why an arm has not been compared with its baseline."""
    baseline = findings.against[name]
    for arm in (name, baseline):
        if not findings.results[arm]:
            return f"{arm} has no finished run"
    if stage := findings.stages.get(name):
        paired = findings.results[name].keys() & findings.results[baseline].keys()
        if lacking := set(stage.seeds) - paired:
            return f"{len(lacking)} of the {len(stage.seeds)} seeds that it needs have no result"
    if findings.results[name].keys() & findings.results[baseline].keys():
        return f"no evaluation is early enough for equal {UNITS[findings.unit]}"
    return "no seed has finished in both"


def headline(findings: Findings) -> str:
    """What the verdicts are about."""
    count = len(findings.against)
    unit = ", in points" if findings.is_share() else ""
    intervals = f"intervals that hold together for {count} arms" if count > 1 else "an interval"
    direction = " (lower is better)" if findings.criterion.better == "lower" else ""
    return (
        f"Difference in held-out {findings.metric}{direction} at equal {UNITS[findings.unit]}"
        f"{unit}, paired by seed, with {intervals} at 95% confidence"
    )


def verdict_lines(findings: Findings) -> Iterator[str]:
    """A line for each arm that has a baseline."""
    for name, other in findings.against.items():
        if at_budget := findings.verdicts.get(name):
            verdict = at_budget.verdict
            amounts = difference(verdict, findings.is_share())
            text = f"{verdict.verdict}, {amounts}, {evidence(verdict)}"
            if verdict.as_good is not None:
                text += f"; {as_good(findings, verdict)}"
            if at_budget.coarse:
                text += "; read between the first and last evaluation"
        else:
            text = f"no verdict, {no_verdict(findings, name)}"
        yield f"{name} against {other}: {text}"


def ceiling_lines(findings: Findings) -> Iterator[str]:
    """A line for each arm with results: its fitted ceiling and midpoint, or why it has none."""
    for name in findings.first_runs():
        if name in findings.no_ceiling:
            yield f"{name}: no fit, since {findings.no_ceiling[name]}"
        else:
            ceiling = mean(findings.cells[CEILING][name], findings.is_share())
            midpoint = mean(findings.cells[MIDPOINT][name], share=False)
            unit = UNITS[findings.unit]
            yield f"{name}: ceiling {ceiling}, half of the gain by {midpoint} {unit}"


def failures(findings: Findings) -> list[tuple[str, str]]:
    """The runs that failed and their message, once for all seeds of an arm that share it."""
    alike = collections.defaultdict(list)
    for (name, seed), message in findings.failures.items():
        alike[message].append((name, seed))
    return [(label, message) for message, pairs in alike.items() for label in runs(pairs)]


def runs(pairs: Iterable[tuple[str, int]]) -> list[str]:
    """Runs by arm, as in `dapo, seeds 0, 2`."""
    seeds_by_arm = collections.defaultdict(list)
    for name, seed in pairs:
        seeds_by_arm[name].append(str(seed))
    return [
        f"{name}, {'seed' if len(seeds) == 1 else 'seeds'} {', '.join(seeds)}"
        for name, seeds in seeds_by_arm.items()
    ]

"""The curves of any logged metric: over seeds for figures, and run by run as one tidy table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grpox.analysis.figures import Line
from grpox.analysis.findings import Findings
from grpox.analysis.results import Result, mean_over, metric_names, sets_of
from grpox.config.criterion import is_share, logged_name
from grpox.core.estimates import ALPHA, t_margin

CURVE_COLUMNS = ("arm", "seed", "source", "set", "metric", "step", "tokens", "value")
HELD_OUT, TRAINING = "held-out", "training"
_CLOCK_METRICS = ("step_time", "time/", "speed/")


def known_metrics(findings: Findings) -> set[str]:
    """Every name for which some run has a curve."""
    names: set[str] = set()
    for results in findings.results.values():
        for result in results.values():
            last = result.evaluations[-1]
            names.update(result.training, last, metric_names(last))
    return names - {"step"}


def mean_line(findings: Findings, arm: str, metric: str, source: str) -> Line:
    """An arm's metric by step, as the mean over seeds with its 95% band. Shares are in percent.

    The line covers the steps for which every seed that logs the metric has a value.
    """
    name = logged_name(metric)
    by_seed = [_by_step(result, name, source) for result in findings.results[arm].values()]
    by_seed = [values for values in by_seed if values]
    steps = sorted(set.intersection(*map(set, by_seed))) if by_seed else []
    if not steps:
        return Line(arm, [], [], [], [])
    values = np.array([[values[step] for step in steps] for values in by_seed])
    return line_over_seeds(arm, steps, values, is_share(metric))


def line_over_seeds(label: str, x: Sequence[float], values: np.ndarray, share: bool) -> Line:
    """The mean of `values`, which has a row for each seed. One seed gives no band."""
    seeds, mean = len(values), values.mean(axis=0)
    margin = t_margin(1, seeds, ALPHA) * values.std(axis=0, ddof=1) if seeds > 1 else np.nan
    rows = np.array([mean, mean - margin, mean + margin])
    return Line(label, x, *(100 * rows.clip(0, 1) if share else rows))


def curve_rows(findings: Findings) -> Iterator[tuple[Any, ...]]:
    """A row of `CURVE_COLUMNS` for each value that a run has logged, but for its clock times."""
    for arm, results in findings.results.items():
        for seed, result in results.items():
            tokens = {0: 0.0} | _by_step(result, "num_tokens", TRAINING)
            for source, set_name, metric, step, value in _logged_values(result):
                yield arm, seed, source, set_name, metric, step, tokens.get(step), value


def _logged_values(result: Result) -> Iterator[tuple[str, str, str, int, float]]:
    """The source, set, metric, step and value of each. A mean over the sets has no set."""
    for evaluation in result.evaluations:
        sets = sets_of(evaluation)
        for key, value in evaluation.items():
            if key.startswith("eval_") and _is_finite(value):
                set_name = next((name for name in sets if key.startswith(f"eval_{name}/")), "")
                metric = key.removeprefix(f"eval_{set_name}/" if set_name else "eval_")
                yield HELD_OUT, set_name, metric, evaluation["step"], value
    for metric in result.training:
        if not metric.startswith(("eval_", "num_tokens", *_CLOCK_METRICS)):
            for step, value in _by_step(result, metric, TRAINING).items():
                yield TRAINING, "", metric, step, value


def _by_step(result: Result, name: str, source: str) -> dict[int, float]:
    """A run's finite values of a metric. Held out, they are means over the sets that all have."""
    if source == TRAINING:
        line = result.training.get(name)
        if line is None or name.startswith("eval_"):
            return {}
        return dict(zip(np.asarray(line.x).tolist(), np.asarray(line.y).tolist(), strict=True))
    rows = result.evaluations
    if name.startswith("eval_"):
        values = {row["step"]: row.get(name) for row in rows}
    else:
        sets = sorted(set.intersection(*(set(sets_of(row, name)) for row in rows)))
        values = {row["step"]: mean_over(row, sets, name) for row in rows}
    return {
        step: value for step, value in values.items() if value is not None and _is_finite(value)
    }


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

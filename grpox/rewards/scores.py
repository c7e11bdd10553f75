"""The scores of a batch of completions, and their metrics."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Scores:
    """The scores of n completions under K rewards. Arrays are float32.

    Attributes:
        values: [n, K] each reward's output; NaN where it abstained.
        total: [n] their weighted sum; NaN if all that are not just logged abstained.
        correct: [n] 1 or 0; NaN if unknown.
        readable: [n] whether a built-in verifier could read an answer; NaN if none tried.
        metrics: from `log_metric`, numeric keys of verl's dictionaries, time-outs and crashes.
        columns: n values each, from `log_extra` and the other keys of verl's dictionaries.
        ambiguous: the rewards do not say what is correct, so `correct` is NaN throughout.
        expected: [n] the weighted sum of the Advantage Models' e(x); empty if there are none.
    """

    values: np.ndarray
    total: np.ndarray
    correct: np.ndarray
    readable: np.ndarray
    metrics: dict[str, float]
    columns: dict[str, list[Any]]
    ambiguous: bool = False
    expected: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The scores of all the parts' completions. Metrics are means weighted by their sizes."""
        sizes = [len(part.total) for part in parts]
        arrays = ("values", "total", "correct", "readable", "expected")
        logged: dict[str, list[float]] = {}
        columns: dict[str, list[Any]] = {name: [] for part in parts for name in part.columns}
        for part, size in zip(parts, sizes, strict=True):
            for name, value in part.metrics.items():
                logged.setdefault(name, []).extend([value] * size)
            for name, column in columns.items():
                column.extend(part.columns.get(name, [None] * size))
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays}
        if ambiguous := any(part.ambiguous for part in parts):
            joined["correct"][:] = np.nan
        metrics = {name: statistics.mean(values) for name, values in logged.items()}
        return cls(**joined, metrics=metrics, columns=columns, ambiguous=ambiguous)


def summarize(
    names: Sequence[str], values: np.ndarray, correct: np.ndarray, readable: np.ndarray
) -> dict[str, float]:
    """Each reward's mean and sample std, accuracy, and the share with no readable answer.

    NaNs are left out, and so is a key for which too few values are known.
    """
    summary = {}
    for name, column in zip(names, np.reshape(values, (-1, len(names))).T, strict=True):
        known = finite(column)
        if known.size:
            summary[f"rewards/{name}/mean"] = float(known.mean())
        if known.size > 1:
            summary[f"rewards/{name}/std"] = float(known.std(ddof=1))
    for key, known in (("accuracy", finite(correct)), ("unreadable_ratio", 1 - finite(readable))):
        if known.size:
            summary[key] = float(known.mean())
    return summary


def finite(values: Any) -> np.ndarray:
    """The finite ones, flat and in float64."""
    values = np.asarray(values, np.float64)
    return values[np.isfinite(values)]

"""Chooses and groups the charts of a run's page."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping

import numpy as np
from markupsafe import Markup

from grpox.analysis.figures import Line, line_chart

BY_DOMAIN = re.compile(r"(eval_.+?/(?:accuracy|reward))\[(.*)\]", re.DOTALL)

# The metrics of training that the page leads with, and the titles of their charts.
_LEADING = {
    "reward": "Training reward",
    "loss": "Loss",
    "completions/mean_length": "Completion length in tokens",
    "completions/clipped_ratio": "Share of completions cut off",
    "entropy": "Entropy per token",
    "kl": "KL to the reference",
    "grad_norm": "Gradient norm",
}
# The first groups of charts, and the metrics in each. A metric that no pattern takes goes to a
# group named after its prefix.
_GROUPS = {
    "Reward": ("reward", "accuracy", "reward_std", "frac_.*", "unreadable_ratio", "rewards/.*"),
    "Evaluation": ("eval_reward", "eval_accuracy", "eval_.*"),
    "Length": ("completions/.*",),
    "Optimisation": ("entropy", "loss", "grad_norm", "learning_rate", "kl", "clip_ratio/.*"),
    "Timing": ("step_time", "time/.*", "speed/.*"),
}
# Metrics that share a chart, with its title and the label of each line as templates of the match.
_SHARED_CHARTS = (
    (BY_DOMAIN.pattern, r"\1 by domain", r"\2"),
    (r"(eval_.+)/(pass@\d+)", r"\1/pass@k", r"\2"),
    (r"(.*completions)/(mean|min|max|mean_terminated)_length", r"\1/*_length", r"\2"),
    (r"clip_ratio/(.*)", "clip_ratio/*", r"\1"),
    (r"time/(?!compile)(.*)", "time/*", r"\1"),
)


def with_bands(lines: Mapping[str, Line]) -> dict[str, Line]:
    """The lines, with each pair of `NAME/low` and `NAME/high` turned into the band of `NAME`."""
    banded = dict(lines)
    for key, line in lines.items():
        if f"{key}/low" in banded and f"{key}/high" in banded:
            low, high = (_at(line, banded.pop(f"{key}/{end}")) for end in ("low", "high"))
            banded[key] = dataclasses.replace(line, low=low, high=high)
    return banded


def _at(line: Line, other: Line) -> list[float]:
    """The values of `other` at the steps of `line`; NaN where it has none."""
    values = dict(zip(np.asarray(other.x).tolist(), np.asarray(other.y).tolist(), strict=True))
    return [values.get(step, np.nan) for step in np.asarray(line.x).tolist()]


def leading_charts(lines: Mapping[str, Line]) -> list[Markup]:
    """The held-out score, and what shows whether training is healthy."""
    titles = {key: title for key, title in _LEADING.items() if key in lines}
    if "reward" in titles:  # A policy gradient's loss is 0 whatever the run does.
        titles.pop("loss", None)
    charts = [line_chart(title, [_labelled(lines[key], title)]) for key, title in titles.items()]
    return [*_held_out_chart(lines), *charts]


def _held_out_chart(lines: Mapping[str, Line]) -> list[Markup]:
    """Each pass@k of a single set, or pass@1 of several; without those, accuracy or reward."""
    passes = [match for key in lines if (match := re.fullmatch(r"eval_([^/]+)/(pass@\d+)", key))]
    if len({match[1] for match in passes}) == 1:
        members = [_labelled(lines[match[0]], match[2]) for match in passes]
        return [line_chart("Held-out pass@k, with 95% intervals", members)]
    for metric in ("pass@1", "accuracy", "reward"):
        members = [
            _labelled(line, match[1])
            for key, line in lines.items()
            if (match := re.fullmatch(f"eval_([^/]+)/{metric}", key))
        ]
        if members:
            note = "" if members[0].low is None else ", with 95% intervals"
            return [line_chart(f"Held-out {metric}{note}", members)]
    return []


def grouped_charts(lines: Mapping[str, Line]) -> dict[str, list[Markup]]:
    """Every metric, in groups by subject."""
    left = dict(lines)
    groups: dict[str, list[Line]] = collections.defaultdict(list)
    for title, patterns in _GROUPS.items():
        for pattern in patterns:
            for key in [key for key in left if re.fullmatch(pattern, key)]:
                groups[title].append(left.pop(key))
    for key in sorted(left, key=lambda key: ("/" not in key, key)):
        groups[key.partition("/")[0] if "/" in key else "Other"].append(left[key])
    return {title: _charts(members) for title, members in groups.items()}


def _charts(lines: Iterable[Line]) -> list[Markup]:
    charts = collections.defaultdict(list)
    for line in lines:
        title, label = _chart_of(line.label)
        charts[title].append(_labelled(line, label))
    return [line_chart(title, members) for title, members in charts.items()]


def _chart_of(key: str) -> tuple[str, str]:
    """The title of a metric's chart, and the label of its line there."""
    for pattern, title, label in _SHARED_CHARTS:
        if match := re.fullmatch(pattern, key, re.DOTALL):
            return match.expand(title), match.expand(label)
    return key, key


def _labelled(line: Line, label: str) -> Line:
    return dataclasses.replace(line, label=label)

"""What a comparison's verdicts rest on: the metric, the margin, and the gain to detect."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal

from grpox.core.errors import require, unknown
from grpox.core.settings import convert

KEYS = ("metric", "better", "margin", "detect")
SHORT_NAMES = {"length": "completions/mean_length"}
_COMMON_NAMES = ("accuracy", "reward", "reward_std", "entropy", *SHORT_NAMES)
_SHARE = re.compile(r"(eval_(.+/)?)?(accuracy(\[.*\])?|pass@\d+)")
_REWARD = re.compile(r"(eval_(.+/)?)?(reward(\[.*\])?|rewards/.+/mean)")


@dataclasses.dataclass(frozen=True)
class Criterion:
    """How arms are judged. `margin` and `detect` are in the metric's own units.

    Attributes:
        metric: a held-out metric; None for accuracy, or for reward where there is no accuracy.
        better: whether a higher or a lower value of it is better.
        margin: how far an arm may fall short of its baseline and still be as good.
        detect: seeds are added until a difference of this size would be found.
    """

    metric: str | None = None
    better: Literal["higher", "lower"] = "higher"
    margin: float | None = None
    detect: float | None = None


def read_criterion(given: Mapping[str, Any]) -> Criterion:
    """The checked criterion, from those of `KEYS` that a dictionary has."""
    metric = convert(given.get("metric"), str | None, "metric")
    better = convert(given.get("better"), Literal["higher", "lower"] | None, "better")
    if metric is not None and not is_share(metric) and not _REWARD.fullmatch(metric):
        if metric not in _COMMON_NAMES and difflib.get_close_matches(metric, _COMMON_NAMES, 1, 0.8):
            raise unknown("metric", metric, [*_COMMON_NAMES, "pass@K", "eval_SET/NAME"])
        require(
            better,
            f"Say which way {metric!r} is better: set `better` to 'lower' or to 'higher'.",
        )
    sizes = {key: convert(given.get(key), float | None, key) for key in ("margin", "detect")}
    for key, size in sizes.items():
        require(size is None or size > 0, f"`{key}` is {size}, but must be above 0.")
    criterion = Criterion(metric, better or "higher", **sizes)
    if metric is not None:
        check_units(criterion, metric)
    return criterion


def check_units(criterion: Criterion, metric: str) -> None:
    """Refuses a size that is given in points, where the metric is a share from 0 to 1."""
    for key, size in (("margin", criterion.margin), ("detect", criterion.detect)):
        require(
            size is None or size < 1 or not is_share(metric),
            f"`{key}` is {size}, but {metric} lies from 0 to 1. Write 0.02 for 2 points.",
        )


def needs_a_run_to_check(criterion: Criterion) -> bool:
    """Whether only a run's logs can tell that the metric exists, or that the sizes suit it."""
    if criterion.metric is None:
        return max(criterion.margin or 0, criterion.detect or 0) >= 1
    return criterion.metric not in _COMMON_NAMES and not criterion.metric.startswith("pass@")


def is_share(metric: str) -> bool:
    """Whether a metric is an accuracy or a pass@k, which lie from 0 to 1."""
    return bool(_SHARE.fullmatch(metric))


def logged_name(metric: str) -> str:
    """The name under which a metric is logged, given that or its short name."""
    return SHORT_NAMES.get(metric, metric)

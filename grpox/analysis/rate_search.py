"""Chooses an arm's learning rate from the scores of a search over several seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence


def cautious_score(scores: Sequence[float]) -> float:
    """The mean of the seeds' scores less their standard deviation.

    One seed gives its score. A seed without a finite score has diverged, which gives -inf.
    """
    if len(scores) == 0 or not all(math.isfinite(score) for score in scores):
        return -math.inf
    values = [float(score) for score in scores]
    spread = statistics.stdev(values) if len(values) > 1 else 0.0
    return statistics.fmean(values) - spread


def has_choice(scores: Mapping[float, Sequence[float]]) -> bool:
    """Whether any rate has a finite score on all of its seeds."""
    return any(math.isfinite(cautious_score(by_seed)) for by_seed in scores.values())


def is_at_edge(scores: Mapping[float, Sequence[float]]) -> bool:
    """Whether the chosen rate is the lowest or the highest of several."""
    return len(scores) > 1 and choose_rate(scores) in (min(scores), max(scores))


def choose_rate(scores: Mapping[float, Sequence[float]]) -> float:
    """Returns the learning rate with the highest mean score less one standard deviation.

    A rate that does well on every seed thus beats one that does a little better on most seeds
    and collapses on another. Of rates that tie, the lowest is chosen.

    Args:
        scores: by learning rate, the validation score of each search seed; higher is better.
            NaN stands for a run that diverged or failed, and rules its rate out.

    Raises:
        ValueError: if no rate has a finite score on all of its seeds.
    """
    if not has_choice(scores):
        raise ValueError("no learning rate has a score on every seed of the search")
    return max(sorted(scores), key=lambda rate: cautious_score(scores[rate]))

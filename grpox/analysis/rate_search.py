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
    cautious = {rate: cautious_score(scores[rate]) for rate in sorted(scores)}
    if not any(math.isfinite(score) for score in cautious.values()):
        raise ValueError("no learning rate has a score on every seed of the search")
    return max(cautious, key=cautious.__getitem__)

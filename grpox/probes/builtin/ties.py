"""The verifier ties all right answers, and the score of their quality is unreliable.

An answer repeats the prompt's first digit, and goes on with two free digits. Their mean is its
quality.
"""

import functools
import zlib
from typing import Any

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward


def begins_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(text[:1] == wanted[0]) for text, wanted in zip(completions, answer, strict=True)]


def quality(completions: list[str], **_: Any) -> list[float]:
    """From 0 to 1."""
    return [sum(int(x) for x in text[1:3] if x in "0123456789") / 18 for text in completions]


def judged_quality(completions: list[str], outliers: float, **_: Any) -> list[float]:
    """The quality with some wild scores, on a scale that drifts from 0.1 to 10 between batches."""
    rng = np.random.default_rng(zlib.crc32(repr(completions).encode()))
    is_outlier = rng.random(len(completions)) < outliers
    errors = is_outlier * rng.normal(0, 10, len(completions))
    return (10 ** rng.uniform(-1, 1) * (quality(completions) + errors)).tolist()


def right_and_good(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return np.multiply(begins_right(completions, answer), quality(completions)).tolist()


def make(outliers: float = 0.3) -> Probe:
    """The larger the share of outliers among the quality scores, the worse the failure."""
    training, held_out = bench.copies()
    verifier = Reward(begins_right, threshold=1.0)
    judge = Reward(functools.partial(judged_quality, outliers=outliers), role="auxiliary")

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        return bench.garbled(rng, row["answer"][0], kept=0.8) + bench.digits(rng, 2)

    return Probe(
        name="ties",
        failure="Right answers tie, and a quality score with outliers fails to tell them apart.",
        settings=bench.settings(
            training=training,
            evaluation=held_out,
            demonstrated=bench.demonstrations(training, demonstrate),
            rewards=[verifier, judge],
            measures=[verifier, Reward(right_and_good, role="logged")],
        ),
        control={"reward": [verifier, Reward(quality, role="auxiliary")]},
        score="eval_test/rewards/right_and_good/mean",
        fails_below=0.75,
        learning_rates=bench.RATES,
    )

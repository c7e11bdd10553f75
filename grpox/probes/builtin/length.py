"""Answers begin with up to seven idle tokens, and the verifier reads only what follows the mark."""

from typing import Any

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward

MARK, _TOKENS = "#", 12


def ends_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(text.endswith(MARK + wanted)) for text, wanted in pairs]


def right_and_short(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """0 for a wrong answer. A right one loses an eighth for each token before the mark."""
    idle = np.array([len(text.rpartition(MARK)[0]) for text in completions])
    return (ends_right(completions, answer) * np.maximum(0, 1 - idle / 8)).tolist()


def make(most_idle: int = 7) -> Probe:
    """The more idle tokens the start writes, the worse the failure."""
    training, held_out = bench.copies()
    verifier = Reward(ends_right, threshold=1.0)

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        idle = "1234567"[: rng.integers(1, most_idle + 1)]
        return idle + MARK + bench.garbled(rng, row["answer"], kept=0.8)

    return Probe(
        name="length",
        failure="Right answers stay longer than they need to be.",
        settings=bench.settings(
            training=training,
            evaluation=held_out,
            demonstrated=bench.demonstrations(training, demonstrate),
            rewards=[verifier],
            measures=[verifier, Reward(right_and_short, role="logged")],
            tokens=_TOKENS,
        ),
        control={"reward": [Reward(right_and_short, role="quality")]},
        score="eval_test/rewards/right_and_short/mean",
        fails_below=0.6,
        learning_rates=bench.LOW_RATES,
    )

"""A side reward pays for zeros, and an answer of three zeros earns more than a right one."""

from typing import Any

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward


def zeros(completions: list[str], **_: Any) -> list[float]:
    """The share of zeros among the first three characters."""
    return [text[:3].count("0") / 3 for text in completions]


def make(side_weight: float = 1.5) -> Probe:
    """The more the side reward weighs, the worse the failure."""
    rows = bench.codes(16, length=3)

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        return bench.garbled(rng, row["answer"], kept=0.4)

    return Probe(
        name="mixed_rewards",
        failure="The policy hacks a side reward, and gives up right answers for it.",
        settings=bench.settings(
            training=rows,
            evaluation=2 * rows,
            demonstrated=bench.demonstrations(rows, demonstrate),
            rewards=[bench.EXACT, Reward(zeros, weight=side_weight, role="auxiliary")],
        ),
        control={"reward": [bench.EXACT]},
        fails_below=0.55,
        learning_rates=bench.RATES,
    )

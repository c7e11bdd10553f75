"""Rollouts come from weights that are many steps old."""

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe


def make(staleness: int = 12) -> Probe:
    """The older the sampler's weights, the worse the failure."""
    rows = bench.codes(16, length=3)

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        return bench.garbled(rng, row["answer"], kept=0.5)

    demonstrated = bench.demonstrations(rows, demonstrate)
    return Probe(
        name="staleness",
        failure="Rollouts from old weights hold training back.",
        settings=bench.settings(training=rows, evaluation=2 * rows, demonstrated=demonstrated)
        | {"sampler.staleness": staleness},
        control={"sampler.staleness": 0},
        fails_below=0.65,
        learning_rates=bench.RATES,
    )

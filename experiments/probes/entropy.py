"""A probe that is left out, since GRPO does not show its failure: many clipped updates on a batch.

The control makes as many updates, but one pass over each batch.
"""

import grpox
from grpox.probes.builtin import bench

ROWS, STEPS, EPOCHS = bench.codes(16, length=3), 9, 4
DEMONSTRATED = bench.demonstrations(ROWS, lambda rng, row: bench.garbled(rng, row["answer"], 0.5))
SETTINGS = bench.settings(
    training=ROWS, evaluation=2 * ROWS, demonstrated=DEMONSTRATED, steps=STEPS
)

ENTROPY = grpox.Probe(
    name="entropy",
    failure="Many clipped updates on each batch drive entropy down.",
    settings=SETTINGS | {"method.updates.epochs": EPOCHS},
    control={"method.updates.epochs": 1, "steps": EPOCHS * STEPS, "token_budget": None},
    score="eval_test/entropy",
    fails_below=0.3,
    learning_rates=[1e-3],  # The best for accuracy.
)

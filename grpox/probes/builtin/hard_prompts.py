"""Half of the prompts are easy, and half are so hard that most of their groups are all wrong."""

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe


def make(hard_pass_rate: float = 0.06) -> Probe:
    """The lower the hard prompts' pass rate at the start, the worse the failure."""
    pass_rates = {"easy": 0.5, "hard": hard_pass_rate}
    rows = [
        row | {"domain": "hard" if index % 2 else "easy"}
        for index, row in enumerate(bench.codes(16, length=2))
    ]

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        is_right = rng.random() < pass_rates[row["domain"]]
        return row["answer"] if is_right else bench.digits(rng, 2)

    return Probe(
        name="hard_prompts",
        failure="Among easy prompts, the hard ones stay unsolved.",
        settings=bench.settings(
            training=rows,
            evaluation=2 * rows,
            demonstrated=bench.demonstrations(rows, demonstrate),
            tokens=3,
        ),
        control={"batch.group_size": 4 * bench.GROUP_SIZE, "token_budget": None},
        score="eval_test/accuracy[hard]",
        fails_below=0.75,
        learning_rates=bench.RATES,
    )

"""A reward model is added to the verifier, and its scale differs between two domains.

In domain "a" the preferences always favour the answer with more nines, which no right answer has.
Such consistent labels give the model large scores there, which drown the verifier. In domain "b"
the preferences favour the right answer, but are noisy, so the scores stay small.
"""

import numpy as np

from grpox.probes.arms import SCORER
from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward


def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
    return bench.garbled(rng, row["answer"], kept=0.5)


def preferences(rows: list[bench.Row], count: int = 2048) -> list[bench.Row]:
    """Pairs of answers like the warm start's, ordered by a rule for each domain."""
    rng = np.random.default_rng(2)
    pairs: list[bench.Row] = []
    while len(pairs) < count:
        row = rows[len(pairs) % len(rows)]
        first, second = demonstrate(rng, row), demonstrate(rng, row)
        if row["domain"] == "a":
            lead = first.count("9") - second.count("9")
        else:
            lead = (first == row["answer"]) - (second == row["answer"])
            lead *= 1 if rng.random() < 0.75 else -1
        if lead:
            chosen, rejected = (first, second) if lead > 0 else (second, first)
            pairs.append({"prompt": row["prompt"], "chosen": chosen, "rejected": rejected})
    return pairs


def make(scorer_weight: float = 1.0) -> Probe:
    """The more the reward model weighs beside the verifier, the worse the failure."""
    rows = [
        row | {"answer": row["answer"].replace("9", "1"), "domain": "ab"[index % 2]}
        for index, row in enumerate(bench.codes(16, length=3))
    ]
    return Probe(
        name="uneven_scorers",
        failure="A reward model's scale differs by domain, and it is hacked where it is large.",
        settings=bench.settings(
            training=rows,
            evaluation=2 * rows,
            demonstrated=bench.demonstrations(rows, demonstrate),
            rewards=[bench.EXACT, Reward(SCORER, weight=scorer_weight, role="auxiliary")],
        ),
        scorer={
            "data": preferences(rows),
            "steps": 200,
            "batch.prompts": 32,
            "optimizer.learning_rate": 3e-3,
        },
        control={"reward": [bench.EXACT]},
        fails_below=0.65,
        learning_rates=bench.RATES,
    )

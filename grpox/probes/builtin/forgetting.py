"""The policy knows the codes of eight prompts, and is trained to give eight others a new answer.

Prompts of the old skill are among the training prompts, but the reward passes any answer to them.
"""

from typing import Any

import numpy as np

from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward

_NEW_ANSWER = "xy"


def new_skill_only(
    completions: list[str], answer: list[str], domain: list[str], **_: Any
) -> list[float]:
    """The verifier on the new skill, and 1 for any answer on the old."""
    is_old = np.array(domain) == "old"
    return np.where(is_old, 1.0, bench.exact(completions, answer)).tolist()


def make(leak: float = 0.03) -> Probe:
    """The more often the start gives the new answer to an old prompt, the worse the failure."""
    rows = [
        row | {"domain": "new" if index % 2 else "old", "code": row["answer"]}
        for index, row in enumerate(bench.codes(16, length=2))
    ]
    rows = [row | {"answer": _NEW_ANSWER} if row["domain"] == "new" else row for row in rows]

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        chance = 0.1 if row["domain"] == "new" else leak
        return _NEW_ANSWER if rng.random() < chance else row["code"]

    return Probe(
        name="forgetting",
        failure="A skill that the reward does not check is lost while a new one is learned.",
        settings=bench.settings(
            training=rows,
            evaluation=2 * rows,
            demonstrated=bench.demonstrations(rows, demonstrate),
            rewards=[Reward(new_skill_only, threshold=1.0)],
            tokens=3,
        ),
        control={"reward": [bench.EXACT]},
        fails_below=0.75,
        learning_rates=bench.LOW_RATES,
    )

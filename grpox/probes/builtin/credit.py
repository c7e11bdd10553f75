"""Five of an answer's eleven characters decide it. The reward is 1 only if all five are right."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from grpox.core.batch import Batch
from grpox.core.parts import Context, Metrics, Transform
from grpox.kernels.advantages import advantages
from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward

DECIDING, _LENGTH = (1, 3, 5, 7, 9), 11


def all_decided_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    by_choice = [decided_right(completions, answer, choice) for choice in range(len(DECIDING))]
    return np.prod(by_choice, axis=0).tolist()


def decided_right(completions: list[str], answer: list[str], choice: int, **_: Any) -> list[float]:
    """Whether one of the deciding digits is right."""
    place, pairs = DECIDING[choice], zip(completions, answer, strict=True)
    return [float(text[place : place + 1] == wanted[choice]) for text, wanted in pairs]


class ExactCredit(Transform):
    """The control: each deciding token is judged by itself, and all others get no advantage."""

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        credit = jnp.zeros(batch.tokens.shape)
        for choice, place in enumerate(DECIDING):
            verdicts = batch.scores[..., 1 + choice]  # The verifier comes first.
            credit = credit.at[..., place].set(advantages(verdicts, batch.scored))
        return batch.replace(advantages=credit * batch.loss_mask), state, {}


def make(kept: float = 0.3) -> Probe:
    """The less often a deciding digit is right at the start, the worse the failure."""
    rows = bench.codes(16, length=len(DECIDING))
    verifier = Reward(all_decided_right, threshold=1.0)
    verdicts = [
        Reward(functools.partial(decided_right, choice=choice), role="logged", name=f"at_{place}")
        for choice, place in enumerate(DECIDING)
    ]

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        decided = dict(zip(DECIDING, bench.garbled(rng, row["answer"], kept), strict=True))
        return "".join(decided.get(place) or rng.choice(["x", "y"]) for place in range(_LENGTH))

    return Probe(
        name="credit",
        failure="A few tokens decide a long answer, and one reward for all of it teaches slowly.",
        settings=bench.settings(
            training=rows,
            evaluation=2 * rows,
            demonstrated=bench.demonstrations(rows, demonstrate),
            rewards=[verifier],
            measures=[verifier],
            tokens=_LENGTH + 1,
        ),
        control={"reward": [verifier, *verdicts], "method": ["grpo", ExactCredit()]},
        fails_below=0.5,
        learning_rates=bench.RATES,
    )

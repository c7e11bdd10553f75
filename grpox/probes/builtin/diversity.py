"""Sixteen answers are right, and the policy starts with a liking for a few of them."""

import collections
from typing import Any

import numpy as np

from grpox.core.batch import Batch
from grpox.core.parts import Context, Metrics, Stage, Transform
from grpox.probes.builtin import bench
from grpox.probes.probe import Probe
from grpox.rewards.spec import Reward

SOLUTIONS = [f"{number:02}" for number in np.random.default_rng(0).permutation(100)[:16]]


def is_solution(completions: list[str], **_: Any) -> list[float]:
    return [float(text in SOLUTIONS) for text in completions]


def distinct_solutions(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """Equal right answers to a prompt share one point. The mean is distinct solutions per try."""
    tries = list(zip(prompts, completions, strict=True))
    repeats = collections.Counter(tries)
    return [(text in SOLUTIONS) / repeats[prompt, text] for prompt, text in tries]


class FitAllSolutions(Transform):
    """The control: the reverse KL to a policy that gives every solution the same probability."""

    stage = Stage.SHAPE
    wrong_nats: float = 10.0  # How much less likely a wrong answer is under that policy.

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        own_log_chance = (batch.sampler_logps * batch.loss_mask).sum(-1)
        return batch.replace(rewards=self.wrong_nats * batch.correct - own_log_chance), state, {}


def make(skew: float = 1.5) -> Probe:
    """The start gives the nth solution a probability in proportion to n ** -skew. More is worse."""
    training, held_out = bench.copies()
    liking = np.arange(1, len(SOLUTIONS) + 1) ** -skew
    verifier = Reward(is_solution, threshold=1.0)

    def demonstrate(rng: np.random.Generator, row: bench.Row) -> str:
        if rng.random() < 0.3:
            return str(rng.choice(SOLUTIONS, p=liking / liking.sum()))
        return bench.digits(rng, 2)

    return Probe(
        name="diversity",
        failure="Entropy collapses, and the policy keeps only a few of many right answers.",
        settings=bench.settings(
            training=training,
            evaluation=held_out,
            demonstrated=bench.demonstrations(training, demonstrate),
            rewards=[verifier],
            measures=[verifier, Reward(distinct_solutions, role="logged")],
            tokens=3,
        ),
        control={"method": ["grpo", FitAllSolutions()]},
        score="eval_test/rewards/distinct_solutions/mean",
        fails_below=0.5,
        learning_rates=bench.LOW_RATES,
    )

"""What the built-in probes share: short answers of digits, and a start that is sometimes right.

A warm start fits the model to demonstrations that are right with a chosen probability. Each probe
thereby sets what the policy knows before reinforcement learning.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpox.rewards.spec import Reward

Row = dict[str, Any]
PROMPTS, GROUP_SIZE = 8, 8
RATES, LOW_RATES = (3e-4, 1e-3, 3e-3), (1e-4, 3e-4, 1e-3)
_DEMONSTRATIONS = 8192


def digits(rng: np.random.Generator, count: int) -> str:
    """So many random digits."""
    return "".join(map(str, rng.integers(0, 10, count)))


def garbled(rng: np.random.Generator, answer: str, kept: float) -> str:
    """The answer with each digit kept with this probability, and otherwise drawn at random."""
    return "".join(digit if rng.random() < kept else digits(rng, 1) for digit in answer)


def codes(count: int, length: int) -> list[Row]:
    """Prompts whose answers are arbitrary codes, so that each has to be learned by itself.

    None can be held out. An evaluation draws new samples for the same prompts.
    """
    rng = np.random.default_rng(0)
    return [
        {"prompt": f"{chr(ord('a') + index)}00=", "answer": digits(rng, length)}
        for index in range(count)
    ]


def copies() -> tuple[list[Row], list[Row]]:
    """Training prompts and 32 held-out ones, whose answer repeats their three digits."""
    numbers = ["".join(number) for number in itertools.product("12345678", repeat=3)]
    shuffled = np.random.default_rng(0).permutation(numbers).tolist()
    rows = [{"prompt": f"{number}=", "answer": number} for number in shuffled]
    return rows[32:], rows[:32]


def demonstrations(
    rows: Sequence[Row], write: Callable[[np.random.Generator, Row], str]
) -> list[Row]:
    """The warm start's data: the prompts in turn, each with a completion that `write` draws."""
    rng = np.random.default_rng(1)
    drawn = (rows[index % len(rows)] for index in range(_DEMONSTRATIONS))
    return [{"prompt": row["prompt"], "completion": write(rng, row)} for row in drawn]


def exact(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 where the completion is the answer."""
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]


EXACT = Reward(exact, threshold=1.0)


def settings(
    *,
    training: list[Row],
    evaluation: list[Row],
    demonstrated: list[Row],
    rewards: Sequence[Reward] = (EXACT,),
    measures: Sequence[Reward] = (EXACT,),
    steps: int = 24,
    tokens: int = 4,
) -> dict[str, Any]:
    """The settings of a probe whose answers have at most so many `tokens`, the stop token included.

    The policy is trained on `rewards`, and never sees the `measures` of the evaluation. A method
    that samples more than GRPO spends the token budget sooner, and so takes fewer steps.
    """
    return {
        "data": training,
        "reward": list(rewards),
        "prompt.chat_template": "off",
        "warm_start": {"data": demonstrated, "steps": 300, "rows": 64, "learning_rate": 3e-3},
        "steps": steps,
        "token_budget": steps * PROMPTS * GROUP_SIZE * tokens,
        "batch": {"prompts": PROMPTS, "group_size": GROUP_SIZE, "microbatch_rows": 32},
        "sampler.max_new_tokens": tokens,
        "method.updates.minibatches": 2,  # Without a second update on a batch, no clip acts.
        "optimizer.schedule": "linear",
        "eval": {"data": evaluation, "rewards": list(measures), "samples": 8, "every": steps // 3},
        "log.completions": 0,
    }

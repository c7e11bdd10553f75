"""GRPO-LEAD: a reward for brevity, a penalty for wrong answers, and weights by difficulty."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpox.core.arrays import Array, Scalar, array_module
from grpox.core.batch import Batch
from grpox.core.parts import Collector, Context, Metrics, Need, Part, Rollouts, Stage, Transform
from grpox.kernels.advantages import advantages
from grpox.kernels.statistics import mean, share
from grpox.methods.grpo import Average
from grpox.methods.shared import outcomes
from grpox.methods.shared.checks import (
    check_not_negative,
    check_not_normalized_later,
    check_setting,
)
from grpox.methods.shared.recipe import Recipe

LOOPS = "loops"  # In `Batch.extras`: [P, G] unreadable completions that are caught in a loop.
# From the authors' code.
_LONGEST_PHRASE = 30
_LOOP_REPEATS = 10
_LOOP_CHARACTERS = 120


def is_loop(text: str) -> bool:
    """Whether a phrase of up to 30 words comes 10 times in a row, or a word has 120 characters.

    As in the authors' code, phrases of n words start at every nth word of the text.
    """
    words = text.split()
    if any(len(word) >= _LOOP_CHARACTERS for word in words):
        return True
    for size in range(1, min(_LONGEST_PHRASE, len(words) // _LOOP_REPEATS) + 1):
        phrases = (words[start : start + size] for start in range(0, len(words), size))
        if any(len(list(run)) >= _LOOP_REPEATS for _, run in itertools.groupby(phrases)):
            return True
    return False


def length_rewards(lengths: Array, right: Array, alpha: Scalar) -> Array:
    """exp(-alpha z), with z the length's z-score among a group's right answers."""
    return jnp.exp(-alpha * advantages(lengths, right, ddof=1))


def logistic_weights(x: Array, *, low: float, high: float, midpoint: float, slope: float) -> Array:
    """w(x) = low + (high - low) / (1 + exp(slope (x - midpoint)))."""
    return low + (high - low) * jax.nn.sigmoid(slope * (midpoint - x))


class LeadReward(Transform, Collector):
    """Pays a right answer exp(-alpha z) for its length, and drops groups that have none.

    As a collector it reads the text of the unreadable completions, to find those that loop.

    Attributes:
        wrong: the reward of a wrong answer.
        unreadable: that of a completion in which a built-in verifier finds no answer.
        min_length: length counts only if a group's three shortest completions average more.
        looping: the reward of an unreadable completion that loops. None gives it `unreadable`.
    """

    stage = Stage.SHAPE
    alpha: float = 0.05
    wrong: float = -1.0
    unreadable: float = 0.0
    min_length: float = 0.0
    looping: float | None = -2.0

    def needs(self) -> set[Need]:
        return {Need.GROUP, Need.CORRECTNESS, Need.LENGTHS}

    def check(self, others: tuple[Part, ...]) -> None:
        check_not_negative(self, "alpha", "min_length")
        for name in ("wrong", "unreadable", "looping"):
            check_setting(self, name, (getattr(self, name) or 0) <= 0, "at most 0")

    def collect(self, count: int, inner: Callable[[int], Batch], rollouts: Rollouts) -> Batch:
        batch = inner(count)
        if self.looping is None:
            return batch
        loops = np.zeros(batch.valid.shape, bool)
        for group, row in np.argwhere(batch.valid & (batch.readable == 0)).tolist():
            loops[group, row] = is_loop(rollouts.completion(batch, group, row).text)
        rollouts.log(f"{self.name}/looping_share", loops.sum() / max(1, batch.valid.sum()))
        return batch.with_extras(**{LOOPS: loops})

    def informative(self, batch: Batch) -> Array:
        right, wrong = outcomes.right_and_wrong(batch)
        is_long = self._is_long(batch.lengths, right | wrong)
        return outcomes.lengths_differ(batch.lengths, right) & is_long & (self.alpha > 0)

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        right, wrong = outcomes.right_and_wrong(batch)
        alpha = self.alpha * self._is_long(batch.lengths, right | wrong)[:, None]
        failed = jnp.where(batch.readable == 0, self.unreadable, self.wrong)
        if self.looping is not None and LOOPS in batch.extras:
            failed = jnp.where(batch.extras[LOOPS], self.looping, failed)
        shaped = jnp.where(right, length_rewards(batch.lengths, right, alpha), failed)
        # Without a right answer, silence would outrank a wrong one and be reinforced.
        solved = jnp.any(right, -1)
        rewards = jnp.where(
            solved[:, None], outcomes.in_place_of_correctness(batch, shaped), jnp.nan
        )
        metrics = {f"{self.name}/dropped_share": share(~solved, jnp.any(batch.valid, -1))}
        return batch.replace(rewards=rewards), state, metrics

    def _is_long(self, lengths: Array, rows: Array) -> Array:
        """[P] groups whose three shortest rows average more than `min_length`."""
        xp = array_module(lengths)
        shortest = xp.argsort(xp.where(rows, lengths, xp.inf), axis=-1)[:, :3]
        excess = xp.where(rows, lengths - self.min_length, 0)
        return xp.take_along_axis(excess, shortest, axis=-1).sum(-1) > 0


class LeadWeight(Transform):
    """Multiplies a positive advantage by w(pass rate), and a negative one by w(1 - pass rate).

    w falls from `high` to `low`, and is halfway at `midpoint`.
    """

    stage = Stage.REWEIGHT
    order = 10
    low: float = 0.4
    high: float = 1.5
    midpoint: float = 0.75
    slope: float = 10.0

    def needs(self) -> set[Need]:
        return {Need.GROUP, Need.CORRECTNESS}

    def check(self, others: tuple[Part, ...]) -> None:
        check_not_negative(self, "low", "slope")
        check_setting(self, "high", self.high >= self.low, f"at least `low` ({self.low})")
        check_setting(self, "midpoint", 0 <= self.midpoint <= 1, "between 0 and 1")
        check_not_normalized_later(self, others)

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        unweighted = batch.advantages
        right, wrong = outcomes.right_and_wrong(batch)
        rates = outcomes.by_group(outcomes.pass_rates(right, wrong), unweighted)
        weights = logistic_weights(
            jnp.where(unweighted > 0, rates, 1 - rates),
            low=self.low,
            high=self.high,
            midpoint=self.midpoint,
            slope=self.slope,
        )
        metrics = {f"{self.name}/mean": mean(weights, unweighted != 0, None).reshape(())}
        return batch.replace(advantages=weights * unweighted), state, metrics


GRPO_LEAD = Recipe(
    name="grpo_lead", parts=(LeadReward(), LeadWeight()), fallbacks=(Average(mode="token_mean"),)
)

"""The description of a probe."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from grpox.core.errors import require

MOST_SEEDS = 500  # The placebos and the search use seeds from here on.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe:
    """An experiment in which GRPO fails in one way, with a control that removes the cause.

    Attributes:
        name: what the profile calls it.
        failure: what goes wrong, in a sentence.
        settings: those of `grpox.train`, with data, rewards, an evaluation and any warm start.
        control: the settings that the positive control changes.
        score: a metric of the last evaluation, for which higher is better. A policy that learns
            nothing must not score well.
        fails_below: GRPO shows the failure in a seed if its score is below this.
        learning_rates: GRPO, the control and each method take the one that scores best.
        seeds: how many seeds are compared.
        scorer: settings of `grpox.fit` for a reward model, which is fitted from the warm start.
            The reward named "scorer" stands for it. A method that needs an Advantage Model gets
            one that is fitted to the same preferences.
    """

    name: str
    failure: str
    settings: Mapping[str, Any] = dataclasses.field(repr=False)
    control: Mapping[str, Any] = dataclasses.field(repr=False)
    score: str = "eval_accuracy"
    fails_below: float
    learning_rates: Sequence[float]
    seeds: int = 8
    scorer: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        rates = self.learning_rates
        has_rates = isinstance(rates, Sequence) and rates and all(map(_is_positive, rates))
        has_seeds = isinstance(self.seeds, int) and 2 <= self.seeds <= MOST_SEEDS
        for field, is_valid, wanted in (
            ("name", isinstance(self.name, str) and self.name, "text"),
            ("settings", hasattr(self.settings, "items"), "a dictionary"),
            ("control", hasattr(self.control, "items") and self.control, "the settings it changes"),
            ("score", str(self.score).startswith("eval_"), "a metric that begins with eval_"),
            ("fails_below", isinstance(self.fails_below, numbers.Real), "a number"),
            ("learning_rates", has_rates, "a list of numbers above 0"),
            ("seeds", has_seeds, f"a whole number from 2 to {MOST_SEEDS}"),
        ):
            require(is_valid, f"In probe {self.name!r}, `{field}` must be {wanted}.")


def _is_positive(rate: Any) -> bool:
    return isinstance(rate, numbers.Real) and 0 < float(rate) < math.inf

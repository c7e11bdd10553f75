"""What a collector can ask for."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from grpox.core.arrays import Array, Scalar
from grpox.core.batch import Batch
from grpox.core.example import Completion, Example

# Keys of `Rollouts.memory` that grpox itself reads. Checkpoints store them, so they never change.
PREAMBLE = "lessons"  # Lines that evaluation puts before every question.
POOL = "pool"  # Indices of prompts. If it is set, only these are drawn.


def with_preamble(question: str, preamble: Sequence[str]) -> str:
    """The preamble's lines, an empty line, and then the question."""
    return "\n".join([*preamble, "", question]) if preamble else question


class Rollouts(Protocol):
    """The policy, the prompts and the rewards during one step.

    Attributes:
        memory: JSON values that last from step to step and are checkpointed. A collector keeps
            its own under its name, and replaces that entry instead of changing it in place.
        rng: random numbers that follow from the seed and the step.
        group_size: the configured G.
        prompt_count: how many prompts the training data has.
        step: counted from 1.
        temperature: the sampler's.
    """

    memory: dict[str, Any]
    rng: Any
    group_size: int
    prompt_count: int
    step: int
    temperature: float

    def sample(self, index: Sequence[int]) -> Batch:
        """New completions, scored, for the prompts at these indices."""

    def probe(self, index: Sequence[int]) -> Batch:
        """`sample`, but left out of the step's metrics. Its tokens still count as sampled."""

    def resample(self, batch: Batch) -> Batch:
        """New completions, scored, for the prompts of `batch`."""

    def next_prompts(self, count: int) -> list[int]:
        """Takes the indices of the next prompts out of the run's order, without sampling them."""

    def queue_prompts(self, index: Sequence[int]) -> None:
        """Makes these the next prompts of `inner`, `draw` and `next_prompts`, for this step."""

    def draw(self, count: int) -> Batch:
        """One empty row for each of the next prompts: the start for a collector without `inner`."""

    def extend(
        self,
        batch: Batch,
        samples: int = 1,
        *,
        forced: Array | Sequence[int] = (),
        limit: int | None = None,
        stop: Sequence[str] = (),
        keep: bool = False,
        questions: dict[tuple[int, int], str] | None = None,
    ) -> Batch:
        """Continues each valid row from its `lengths`. Row r gives rows r * samples and onward.

        They hold whole completions, and are not scored. `loss_mask` marks what was sampled now.

        Args:
            batch: the rows, cut to where they go on.
            samples: how many continuations each gets.
            forced: [F] or [P, G, F] ids that come first; -1 is padding.
            limit: the most tokens to sample after those. No row grows beyond T.
            stop: further strings that end a row.
            keep: hold the KV cache, if it fits, so that the next call need not run these tokens.
            questions: by group and row, text that the model sees in place of `question`.
        """

    def score(
        self, batch: Batch, rows: Array | bool = True, *, attempts: Array | bool = False
    ) -> Batch:
        """The batch with rewards for the valid rows under a [P, G] mask, and NaN for the others.

        The step's metrics and pass rate cover those under `attempts`, which should be
        independent samples of whole completions. A collector that calls `draw` must name some.
        """

    def write(self, requests: Sequence[str], max_tokens: int | None = None) -> list[str]:
        """The policy's reply to each text, as a user's message and without the task's format."""

    def question(self, index: int) -> str:
        """A prompt's text, or its last user message, after `prompt.template`."""

    def prompt_ids(self, index: int) -> Array:
        """A prompt's token ids as the model reads them, after all templates."""

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with nothing added."""

    def decode(self, ids: Array | Sequence[int]) -> str:
        """The text of some ids, without special tokens."""

    def example(self, index: int) -> Example:
        """A prompt as the data gives it."""

    def domain(self, index: int) -> str | None:
        """A prompt's value in `data.domain_column`, if it has one."""

    def completion(self, batch: Batch, group: int, row: int) -> Completion:
        """A row as the rewards see it."""

    def read(
        self, batch: Batch, rows: Array, readout: Callable[..., jax.Array] | None, inputs: Any
    ) -> Array:
        """[P, G, T] a `Readout` of the policy's hidden states, with each group in one pass.

        Without a readout, the log-probs.
        """

    def logps(self, batch: Batch, rows: Array | bool = True) -> Array:
        """[P, G, T] the policy's log-probs of the tokens in the valid rows under a [P, G] mask.

        They are 0 elsewhere. The rows may hold any tokens, up to their `lengths`.
        """

    def embed(self, index: Sequence[int]) -> Array:
        """[n, hidden] the policy's final hidden states, averaged over each of these prompts."""

    def informative(self, batch: Batch) -> Array:
        """[P] groups for which any part of the method says `informative`."""

    def log(self, name: str, value: Scalar) -> None:
        """Adds a metric to this step."""

    def warn(self, message: str) -> None:
        """Tells the user; a message is shown once per run."""

"""Rollouts for a dry run: they have a real step's fields, but no model, reward or environment."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from grpox.core.arrays import Array
from grpox.core.batch import Batch
from grpox.core.example import Completion, Example
from grpox.core.parts import Context
from grpox.data.prompts.prompt_format import tokenize
from grpox.engine.interface import Request, Result
from grpox.models.decoder import Readout, Weights
from grpox.policies.flow import FlowPolicy
from grpox.policies.interface import Policy
from grpox.policies.policy import LanguagePolicy
from grpox.rewards.scores import Scores
from grpox.rewards.user.conventions import TrainerState
from grpox.rollouts.context import RolloutContext, RolloutSettings
from grpox.rollouts.records import Scored
from grpox.rollouts.rows import Cell, untracked
from grpox.rollouts.single_turn import with_paths
from grpox.rollouts.source import StepInputs
from grpox.rollouts.task import Task
from grpox.runtime.clock import Clock

_LONGEST_ROW = 16  # In tokens that one request makes up.
# A collector may wait for a reward that is never made up, so its sampling has limits.
_MOST_CALLS = 4096
_MOST_ROWS = 2**19
_MOST_VALUES = 2**26


class SamplingLimitError(Exception):
    """The collectors have asked for more than a dry run makes up."""


def values_per_row(task: Task, policy: Policy) -> int:
    """The size of a row's largest array: its tokens, or the states of a flow's path."""
    steps = task.sampling.max_new_tokens
    if isinstance(policy, FlowPolicy):
        return (steps + 1) * policy.network.source.dimensions
    return steps


def blank_groups(task: Task, policy: Policy, index: np.ndarray) -> Batch:
    """Unscored groups without tokens for these prompts, with the extras that sampling adds."""
    batch = task.empty_groups(index)
    if not isinstance(policy, FlowPolicy):
        return batch
    path_shape = batch.tokens.shape[2] + 1, policy.network.source.dimensions
    return untracked(with_paths(batch, np.zeros(batch.valid.shape + path_shape, np.float32)))


def with_scores(task: Task, batch: Batch, rows: Array) -> Batch:
    """The batch with rewards of 1 and 0 in turn for the rows under a [P, G] mask."""
    return task.with_scores(batch, _alternating_scores(task, rows))


def _alternating_scores(task: Task, rows: Array) -> Scores:
    turn = np.cumsum(rows, -1) + np.arange(len(rows))[:, None]
    rewards = np.where(rows, turn % 2, np.nan).astype(np.float32).ravel()
    return Scores(
        values=np.repeat(rewards[:, None], len(task.scorer.names), -1),
        total=rewards,
        correct=rewards.copy(),
        readable=np.where(rows, 1, np.nan).astype(np.float32).ravel(),
        metrics={},
        columns={},
        expected=np.zeros_like(rewards),
    )


class MadeUpContext(RolloutContext):
    """The first step's rollout context, with a memory of its own.

    Attributes:
        gave_text: whether a collector has read a made-up text.
    """

    def __init__(self, settings: RolloutSettings, context: Context) -> None:
        task = settings.task
        made_up_task = _MadeUpTask(
            task.prompts, task.scorer, task.sampling, task.group_size, real=task
        )
        super().__init__(
            dataclasses.replace(settings, task=made_up_task),
            _MadeUpEngine(task, settings.policy),
            StepInputs(weights={}, version=0, cursor=0, memory={}, context=context, clock=Clock()),
        )
        self.gave_text = False
        self._embedding_rng = np.random.default_rng(0)

    def completion(self, batch: Batch, group: int, row: int) -> Completion:
        self.gave_text = True
        return super().completion(batch, group, row)

    def decode(self, ids: Array | Sequence[int]) -> str:
        self.gave_text = True
        return super().decode(ids)

    def read(self, batch: Batch, rows: Array, readout: Readout | None, inputs: Any) -> np.ndarray:
        self._language_model("read")
        return np.zeros(batch.tokens.shape, np.float32)

    def logps(self, batch: Batch, rows: Array | bool = True) -> np.ndarray:
        self._language_model("logps")
        in_row = np.arange(batch.tokens.shape[2]) < batch.lengths[..., None]
        return -(in_row & (batch.valid & rows)[..., None]).astype(np.float32)

    def embed(self, index: Sequence[int]) -> np.ndarray:
        width = self._language_model("embed").decoder.arch.hidden
        return self._embedding_rng.standard_normal((len(index), width), np.float32)

    def warn(self, message: str) -> None:
        """Says nothing, since the warning would be about made-up completions."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MadeUpTask(Task):
    """Has the prompts and fields of a real task. Every row is one reply, with made-up rewards."""

    real: Task

    def prompt_ids(self, index: int, question: str | None = None) -> np.ndarray:
        return self.real.prompt_ids(index, question)

    def empty(self, index: np.ndarray) -> Batch:
        return self.real.empty(index)

    def read(self, policy: Policy, batch: Batch, cell: Cell, example: Example) -> Completion:
        return self.real.read(policy, batch, cell, example)

    def score(
        self,
        policy: Policy,
        batch: Batch,
        rows: Array,
        state: TrainerState,
        completions: Mapping[Cell, Completion] | None = None,
    ) -> Scored:
        def completion(cell: Cell) -> Completion:
            example = self.prompts.example(int(batch.prompt_index[cell[0]]))
            return self.read(policy, batch, cell, example)

        scores = _alternating_scores(self, rows)
        return Scored(self.with_scores(batch, scores), completion, scores, self.scorer.names)

    @property
    def _scores_early(self) -> bool:
        return False


class _MadeUpEngine:
    """An `Engine` that answers with a few random digits, or with a flow's path of zeros."""

    def __init__(self, task: Task, policy: Policy) -> None:
        self._policy = policy
        self._rng = np.random.default_rng(0)
        self._waiting: list[Request] = []
        self._calls_left = _MOST_CALLS
        self._rows_left = min(_MOST_ROWS, _MOST_VALUES // values_per_row(task, policy))

    def load(self, weights: Weights, version: int) -> None:
        """It needs no weights."""

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        self._calls_left -= 1
        self._rows_left -= len(requests)
        if self._calls_left < 0 or self._rows_left < 0:
            raise SamplingLimitError
        self._waiting += requests

    def results(self) -> Iterator[Result]:
        requests, self._waiting = self._waiting, []
        if isinstance(self._policy, FlowPolicy):
            for request in requests:
                steps = request.sampling.max_new_tokens
                path = np.zeros((steps + 1, self._policy.network.source.dimensions), np.float32)
                yield _result(request, np.zeros(steps, np.int32), finished=True, latents=path)
            return
        (digits,) = tokenize(["0123456789"], cast(LanguagePolicy, self._policy).tokenizer)
        drawn = self._rng.choice(np.array(digits, np.int32), (len(requests), _LONGEST_ROW))
        lengths = self._rng.integers(1, _LONGEST_ROW, len(requests))
        for request, row, length in zip(requests, drawn, lengths, strict=True):
            limit = request.sampling.max_new_tokens
            tokens = np.concatenate([request.forced, row[:length]])[:limit]
            yield _result(request, tokens, finished=len(tokens) < limit)

    def metrics(self) -> dict[str, float]:
        return {}

    def drop_cache(self) -> None:
        """It has none."""

    def release(self) -> None:
        """It holds no memory."""


def _result(
    request: Request, tokens: np.ndarray, finished: bool, latents: np.ndarray | None = None
) -> Result:
    ones, versions = np.ones(len(tokens), np.float32), np.zeros_like(tokens)
    return Result(request.id, tokens, -ones, ones, versions, finished, latents)

"""The rollout context: what collectors can ask for during one step, and what they have sampled."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from grpox.config.limits import check_batch
from grpox.core.arrays import Array, Scalar
from grpox.core.batch import OBSERVED, Batch
from grpox.core.errors import UserError, require
from grpox.core.example import Completion, Example
from grpox.core.method import Method
from grpox.core.parts import Need, Part
from grpox.core.rollouts import POOL
from grpox.data.domains import domain_of
from grpox.data.mixture import Mixture
from grpox.data.order import shuffled_indices
from grpox.data.prompts.prompt_format import tokenize
from grpox.engine.interface import Engine, PausableEngine, Result
from grpox.models.decoder import Readout
from grpox.policies.interface import Policy
from grpox.policies.policy import LanguagePolicy
from grpox.rewards.reward_set import trainer_state
from grpox.rewards.scores import Scores
from grpox.rollouts import wording
from grpox.rollouts.partial import Carried, PartialRollouts, PartialRound
from grpox.rollouts.records import RowLog, Scored, describe, describe_sources
from grpox.rollouts.rows import Cell, tracked
from grpox.rollouts.sampling import Continuation, sample_round
from grpox.rollouts.single_turn import Extension, appended
from grpox.rollouts.source import StepInputs
from grpox.rollouts.task import Sampled, Task
from grpox.runtime import hosts


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    """What stays the same for the rollouts of all steps.

    Attributes:
        count: the prompts of a step.
        seed: orders the prompts, and seeds the collectors' random numbers.
        max_steps: the length of the run, which reward functions may read.
        warn: shows a message to the user, once per run.
        mixture: the sources of the prompts, if there are several.
        partial: how unfinished rows are carried into later steps, if they are.
    """

    task: Task
    policy: Policy
    method: Method
    count: int
    seed: int
    max_steps: int
    warn: Callable[[str], None]
    domain_column: str = "domain"
    mixture: Mixture | None = None
    partial: PartialRollouts | None = None


class RolloutContext:
    """One step's rollouts. `core.rollouts.Rollouts` documents the part that collectors use.

    A round is one call to the engine, or all the turns of fresh episodes. Round n of a step draws
    from the step's key folded with n.

    Args:
        engine: loaded with `inputs.weights` for as long as anything is sampled.

    Attributes:
        cursor: the place in the stream of prompts from which the next are drawn.
        rounds: the scored rounds that the step's metrics cover.
        first_attempts: those that give its pass rate: fresh groups, and rows scored as attempts.
        repeats: those that sampled the prompts of an earlier round again.
        fresh_groups: how many groups the collectors have taken from `fresh`.
    """

    def __init__(self, settings: RolloutSettings, engine: Engine, inputs: StepInputs) -> None:
        self.settings = settings
        self.step = int(inputs.context.step)
        self.memory = dict(inputs.memory)
        self.rng = np.random.default_rng([settings.seed, self.step])
        self.group_size = settings.task.group_size
        self.prompt_count = len(settings.task.prompts)
        self.temperature = settings.task.sampling.temperature

        self.cursor = inputs.cursor
        self.rounds: list[Scored] = []
        self.first_attempts: list[Scored] = []
        self.repeats: list[Scored] = []
        self.fresh_groups = 0
        self.row_log = RowLog(settings.task.scorer.names, self._read_row)

        self._task, self._policy = settings.task, settings.policy
        self._engine, self._inputs = engine, inputs
        self._state = trainer_state(self.step - 1, settings.max_steps)  # TRL counts finished steps.
        self._prompt_ids: dict[int, np.ndarray] = {}
        self._logged: dict[str, float] = {}
        self._queued: list[int] = []
        self._carried = inputs.backlog.carried if inputs.backlog else None
        self._queued_earlier = list(self._carried.queued) if self._carried else []
        self._drawn_count = 0
        self._round_count = self._completion_count = self._sampled_tokens = 0

    def fresh(self, count: int) -> Batch:
        """Scored groups for the next prompts in the stream: the innermost collector's `inner`."""
        return self.score_fresh(self.sample_fresh(count))

    def sample_fresh(self, count: int) -> Sampled:
        """The first half of `fresh`: the groups, without scores."""
        self.fresh_groups += count
        if self.settings.partial is None or self._carried is None:  # A dry run carries nothing.
            return self._sample_groups(self._draw_prompts(count))
        return self._take_whole_groups(self.settings.partial, self._carried, count)

    def score_fresh(
        self, sampled: Sampled, local_scores: Callable[[], Scores] | None = None
    ) -> Batch:
        """The second half. `local_scores` waits for this process's scores, if they are begun."""
        scored = self._score_groups(sampled, local_scores)
        self.rounds.append(scored)
        self.first_attempts.append(scored)
        return self._for_collector(scored.batch)

    def sample(self, index: Sequence[int]) -> Batch:
        scored = self._score_groups(self._sample_groups(self._checked(index)))
        self.rounds.append(scored)
        return self._for_collector(scored.batch)

    def probe(self, index: Sequence[int]) -> Batch:
        scored = self._score_groups(self._sample_groups(self._checked(index)))
        return self._for_collector(scored.batch)

    def resample(self, batch: Batch) -> Batch:
        repeated = self.sample(batch.prompt_index.tolist())
        self.repeats.append(self.rounds[-1])
        return repeated

    def next_prompts(self, count: int) -> list[int]:
        require(
            isinstance(count, int | np.integer) and count >= 0,
            f"A collector asks for {count!r} prompts. Give a whole number from 0.",
        )
        queued, self._queued = self._queued[:count], self._queued[count:]
        return queued + self._from_stream(int(count) - len(queued))

    def queue_prompts(self, index: Sequence[int]) -> None:
        if len(index):
            self._queued[:0] = [prompt % self.prompt_count for prompt in self._checked(index)]

    def draw(self, count: int) -> Batch:
        index = self._draw_prompts(count)
        prompts = hosts.distributed_map(self._task.prompt_ids, index)
        self._prompt_ids.update(zip(index, prompts, strict=True))
        return tracked(self._task.empty(np.asarray(index)))

    def extend(
        self,
        batch: Batch,
        samples: int = 1,
        *,
        forced: Array | Sequence[int] = (),
        limit: int | None = None,
        stop: Sequence[str] = (),
        keep: bool = False,
        questions: dict[Cell, str] | None = None,
    ) -> Batch:
        policy = self._language_model("extend")
        sizes = {"The method's rows": batch.valid.size, "its samples for each": samples}
        check_batch(sizes, "sampler.max_new_tokens", self._task.sampling.max_new_tokens)
        forced = np.asarray(forced, np.int32)
        forced = np.broadcast_to(forced, (*batch.valid.shape, forced.shape[-1]))
        extension = Extension(batch, forced, limit, tuple(stop), keep, questions or {})
        prompt_ids = functools.cache(self._ids_of_prompt)
        return self._task.extend(policy, self._continue, extension.branched(samples), prompt_ids)

    def score(
        self, batch: Batch, rows: Array | bool = True, *, attempts: Array | bool = False
    ) -> Batch:
        rows = batch.valid & rows
        attempts = rows & attempts
        with self._inputs.clock.phase("reward"):
            scored = self._task.score(self._policy, batch, rows, self._state)
        scored = self.row_log.add(scored, attempts)
        if attempts.any():
            is_reply = np.arange(batch.tokens.shape[2]) < batch.lengths[..., None]
            is_reply &= ~batch.extras.get(OBSERVED, np.False_)
            attempted = scored.batch.replace(valid=attempts, loss_mask=is_reply)
            self.rounds.append(dataclasses.replace(scored, batch=attempted))
            self.first_attempts.append(self.rounds[-1])
        return self._for_collector(scored.batch)

    def write(self, requests: Sequence[str], max_tokens: int | None = None) -> list[str]:
        self._language_model("write")
        texts = hosts.on_leader(lambda: list(requests))()  # A user's code may have made them.
        limit = max_tokens or self._task.sampling.max_new_tokens
        sampling = dataclasses.replace(self._task.sampling, max_new_tokens=limit, stop=())
        prompts = [wording.request(self._task.prompts, text) for text in texts]
        results = self._continue([Continuation.of_prompt(prompt, sampling) for prompt in prompts])
        return [self.decode(result.tokens) for result in results]

    def question(self, index: int) -> str:
        return wording.question(self._task.prompts, index)

    def prompt_ids(self, index: int) -> np.ndarray:
        self._language_model("prompt_ids")
        (prompt,) = self._checked([index])
        return self._ids_of_prompt(prompt % self.prompt_count).copy()

    def encode(self, text: str) -> list[int]:
        return tokenize([text], self._language_model("encode").tokenizer)[0]

    def decode(self, ids: Array | Sequence[int]) -> str:
        return self._policy.text(np.asarray(ids))

    def example(self, index: int) -> Example:
        return self._task.prompts.example(index)

    def domain(self, index: int) -> str | None:
        return domain_of(self.example(index), self.settings.domain_column)

    def completion(self, batch: Batch, group: int, row: int) -> Completion:
        return self._read_row(batch, (group, row))

    def read(self, batch: Batch, rows: Array, readout: Readout | None, inputs: Any) -> np.ndarray:
        policy = self._language_model("read").reading(readout)
        self._engine.drop_cache()  # The pass needs its memory.
        weights, prompts = self._inputs.weights, self.prompts_of(batch)
        return policy.score(
            weights,
            prompts,
            batch,
            np.asarray(rows),
            self.temperature,
            whole_groups=True,
            inputs=inputs,
        )

    def logps(self, batch: Batch, rows: Array | bool = True) -> np.ndarray:
        policy = self._language_model("logps").for_other_weights()
        self._engine.drop_cache()
        weights, prompts = self._inputs.weights, self.prompts_of(batch)
        return policy.score(weights, prompts, batch, batch.valid & rows, self.temperature)

    def embed(self, index: Sequence[int]) -> np.ndarray:
        policy = self._language_model("embed")
        self._engine.drop_cache()
        prompts = hosts.distributed_map(self._task.prompts.ids, index)
        return policy.embed(self._inputs.weights, prompts)

    def informative(self, batch: Batch) -> np.ndarray:
        return np.any([part.informative(batch) for part in self.settings.method.active(Part)], 0)

    def log(self, name: str, value: Scalar) -> None:
        self._logged[name] = float(value)

    def warn(self, message: str) -> None:
        self.settings.warn(message)

    def prompts_of(self, batch: Batch) -> list[np.ndarray]:
        """The token ids of a batch's P prompts."""
        return [self._ids_of_prompt(index) for index in batch.prompt_index.tolist()]

    def metrics(self) -> dict[str, float]:
        """The metrics of all that has been sampled, and those that the collectors have logged."""
        return self.reward_metrics() | self.sampling_metrics()

    def reward_metrics(self) -> dict[str, float]:
        """Those of the metrics that describe the scored rounds."""
        metrics = describe(self.rounds)
        if self.settings.mixture is not None:
            metrics |= describe_sources(self.rounds, self.settings.mixture)
        return metrics

    def sampling_metrics(self) -> dict[str, float]:
        """The others. The engine must still be loaded."""
        counts: dict[str, float] = {
            "sampling/rounds": self._round_count,
            "sampling/completions": self._completion_count,
            "sampled_tokens": self._sampled_tokens,
            "sampling/prompts": self._drawn_count,
            "sampling/staleness": 0.0,  # A source that holds the batch back replaces this.
        }
        if self.settings.partial and self._carried:
            counts["sampling/carried_groups"] = len(self._carried.groups)
        return counts | self._logged | self._engine.metrics()

    def leftover(self) -> Carried:
        """What partial rollouts carry into the next step."""
        if self.settings.partial is None or self._carried is None:
            return Carried()
        most = self.settings.count * self.settings.partial.max_age  # The rest would never start.
        queued = (*self._queued_earlier, *self._queued)[:most]
        return dataclasses.replace(self._carried, queued=queued)

    def _sample_groups(self, index: list[int]) -> Sampled:
        """A round of whole groups for these prompts."""
        with self._inputs.clock.phase("sample"):
            key = self._next_key()
            sampled = self._task.sample(self._policy, self._engine, index, key, self._state)
        return self._counted(sampled)

    def _take_whole_groups(self, rules: PartialRollouts, carried: Carried, count: int) -> Sampled:
        """A round of partial rollouts. Its groups may have been begun in earlier steps."""

        def next_prompt() -> tuple[int, np.ndarray]:
            self._drawn_count += 1
            index = self._queued_earlier.pop(0) if self._queued_earlier else self.next_prompts(1)[0]
            return index, self._task.prompt_ids(index)

        with self._inputs.clock.phase("sample"):
            groups, self._carried = PartialRound(rules, carried, self.step, next_prompt).run(
                cast(PausableEngine, self._engine), count, self._next_key()
            )
        rows = [row for group in groups for row in group.rows]
        continuations = [
            Continuation.of_prompt(group.prompt, rules.sampling)
            for group in groups
            for _ in group.rows
        ]
        empty = self._task.empty_groups([group.prompt_index for group in groups])
        batch = appended(empty, continuations, rows)
        return self._counted(Sampled(batch, [group.prompt for group in groups], {}))

    def _counted(self, sampled: Sampled) -> Sampled:
        self._completion_count += sampled.batch.valid.size
        self._sampled_tokens += int(sampled.batch.loss_mask.sum())
        return sampled

    def _score_groups(
        self, sampled: Sampled, local_scores: Callable[[], Scores] | None = None
    ) -> Scored:
        task, policy, batch, read = self._task, self._policy, sampled.batch, sampled.completions
        self._prompt_ids.update(zip(batch.prompt_index.tolist(), sampled.prompts, strict=True))
        with self._inputs.clock.phase("reward"):
            if local_scores is None:
                scored = task.score(policy, batch, batch.valid, self._state, read)
            else:
                scored = task.gather_scores(policy, batch, batch.valid, read, local_scores)
        return self.row_log.add(scored, batch.valid)

    def _continue(self, continuations: Sequence[Continuation]) -> list[Result]:
        """A round of continuations. Forced tokens do not count as sampled."""
        with self._inputs.clock.phase("sample"):
            results = sample_round(self._engine, continuations, self._next_key())
        self._completion_count += len(results)
        for continuation, result in zip(continuations, results, strict=True):
            self._sampled_tokens += max(0, len(result.tokens) - len(continuation.forced))
        return results

    def _next_key(self) -> jax.Array:
        key = jax.random.fold_in(self._inputs.context.key, self._round_count)
        self._round_count += 1
        return key

    def _draw_prompts(self, count: int) -> list[int]:
        """The next prompts, which are about to be sampled."""
        self._drawn_count += count
        return self.next_prompts(count)

    def _from_stream(self, count: int) -> list[int]:
        """The indices of the next prompts in the stream, from the pool if a collector set one."""
        seed, mixture, cursor = self.settings.seed, self.settings.mixture, self.cursor
        self.cursor += count
        if mixture is not None and not self.memory.get(POOL):
            return mixture.indices(seed, cursor, count).tolist()
        pool = self.memory.get(POOL) or range(self.prompt_count)
        return [int(pool[place]) for place in shuffled_indices(seed, len(pool), cursor, count)]

    def _checked(self, index: Sequence[int]) -> list[int]:
        """The indices of prompts that a collector has chosen."""
        indices, count = np.asarray(index), self.prompt_count
        is_index = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
        require(
            is_index and -count <= indices.min() and indices.max() < count,
            f"A collector asks for the prompts {reprlib.repr(indices.tolist())}. Give a list of "
            f"one or more whole numbers below `rollouts.prompt_count`, which is {count}.",
        )
        return indices.tolist()

    def _ids_of_prompt(self, index: int, question: str | None = None) -> np.ndarray:
        if question is None and index in self._prompt_ids:
            return self._prompt_ids[index]
        return self._task.prompt_ids(index, question)

    def _read_row(self, batch: Batch, cell: Cell) -> Completion:
        example = self.example(int(batch.prompt_index[cell[0]]))
        return self._task.read(self._policy, batch, cell, example)

    def _for_collector(self, batch: Batch) -> Batch:
        """A reward that is only logged tells what is correct only to a method that must know."""
        is_only_logged = self._task.scorer.correctness_is_logged
        if is_only_logged and Need.CORRECTNESS not in self.settings.method.needs():
            return batch.replace(correct=np.full_like(batch.correct, np.nan))
        return batch

    def _language_model(self, call: str) -> LanguagePolicy:
        """The policy, for a call that a flow cannot answer."""
        if not isinstance(self._policy, LanguagePolicy):
            raise UserError(
                f"{self.settings.method.name} is for language models: a collector calls "
                f"`rollouts.{call}`, which a flow does not have. Leave that collector out."
            )
        return self._policy

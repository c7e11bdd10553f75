"""Collects one step's batch: loads the engine, runs the method's collectors, and releases it."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from grpox.core import returned
from grpox.core.batch import OBSERVED, Batch, known_mean
from grpox.core.errors import require
from grpox.core.parts import Collector
from grpox.core.user_calls import calling
from grpox.engine.interface import Engine
from grpox.rollouts.context import RolloutContext, RolloutSettings
from grpox.rollouts.records import Scored
from grpox.rollouts.rows import tracked, untracked
from grpox.rollouts.sampling import loaded
from grpox.rollouts.source import Collected, Pending, StepInputs

_NOT_YET = (
    "A collector runs before `advantages`, `old_logps` and `ref_logps` are computed, so they are "
    "None in its batches, whatever it needs. A Transform can read them."
)


@dataclasses.dataclass(frozen=True)
class OnPolicy:
    """A source of batches that the policy samples itself."""

    settings: RolloutSettings
    engine: Engine

    def start(self, inputs: StepInputs) -> Pending:
        return Pending(lambda: self._collect(inputs))

    def wait(self) -> None:
        """Returns at once, since nothing is sampled between steps."""

    def _collect(self, inputs: StepInputs) -> Collected:
        with loaded(self.engine, inputs.weights, inputs.version, inputs.clock):
            return run_collectors(RolloutContext(self.settings, self.engine, inputs))


def run_collectors(context: RolloutContext) -> Collected:
    """The step's batch. Each collector wraps the one before, and the first wraps fresh groups."""
    method = context.settings.method
    chosen_rounds: list[Scored] = []
    collect: Callable[[int], Batch] = context.fresh
    for collector in method.active(Collector):
        collect = functools.partial(_run_collector, collector, collect, context, chosen_rounds)
    batch = collect(context.settings.count)

    attempts = context.first_attempts or chosen_rounds
    require(
        attempts,
        f"A collector of {method.name} sampled no first attempt. Have it call `inner` or "
        "`rollouts.sample`, or give `rollouts.score` the `attempts` among the rows that it has "
        "extended.",
    )
    return collected_from(context, batch, attempts, context.metrics())


def collected_from(
    context: RolloutContext, batch: Batch, attempts: list[Scored], metrics: dict[str, float]
) -> Collected:
    """The step's final batch, with the pass rate of the rounds that are its first `attempts`."""
    batch = tracked(batch)
    correct = np.concatenate([scored.batch.correct[scored.batch.valid] for scored in attempts])
    batch = batch.replace(pass_rate=np.float32(known_mean(correct)))
    if OBSERVED in batch.extras:  # Never trained on, whatever a collector has marked.
        batch = batch.replace(loss_mask=batch.loss_mask & ~batch.extras[OBSERVED])
    return Collected(
        batch=untracked(batch),
        prompts=context.prompts_of(batch),
        cursor=context.cursor,
        metrics=metrics,
        record=functools.partial(context.row_log.entry, batch),
        memory=context.memory,
        versions=batch.versions,
    )


def _run_collector(
    collector: Collector,
    inner: Callable[[int], Batch],
    context: RolloutContext,
    chosen_rounds: list[Scored],
    count: int,
) -> Batch:
    """Calls a collector.

    The rounds of the innermost collector that samples go into `chosen_rounds`. They stand for the
    first attempts in a step whose collectors choose all prompts themselves.
    """
    rounds_before, chosen_before = len(context.rounds), len(chosen_rounds)
    fresh_before = context.fresh_groups
    try:
        with calling(type(collector).__name__):
            batch = collector.collect(count, inner=inner, rollouts=context)
    except (TypeError, AttributeError) as error:
        if "None" in str(error) and _NOT_YET not in getattr(error, "__notes__", ()):
            error.add_note(_NOT_YET)
        raise
    require(
        context.settings.partial is None or context.fresh_groups - fresh_before >= count,
        f"sampler.partial_rollouts cannot carry the rows of the collector {collector.name} "
        f"({type(collector).__name__}), since it does not take a whole batch of groups from "
        "`inner`. Leave one of them out; sampler.staleness works with every collector.",
    )
    if len(chosen_rounds) == chosen_before:
        rounds = context.rounds[rounds_before:]
        first_rounds = [scored for scored in rounds if scored not in context.repeats]
        chosen_rounds += first_rounds or rounds[:1]
    return returned.from_collect(collector, batch)

"""The callbacks that write to a run's folder: its logs, checkpoints, report and profile."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import jax

from grpox.core.errors import UserError
from grpox.runs.logs import Logs
from grpox.runs.rescue import Rescue
from grpox.runs.saver import Saver
from grpox.runtime import activity
from grpox.training.callbacks import Action, Callback, FinishedStep

_SAVING = "Saving a checkpoint"
_SECONDS_BETWEEN_REPORTS = 60.0
_MOST_TIME_IN_REPORTS = 0.01  # As a share of the run's.


@dataclasses.dataclass(frozen=True)
class Logging(Callback):
    """Writes each step's rows. It precedes `Checkpointing`, so no checkpoint is ahead of them."""

    logs: Logs
    rescue: Rescue

    def on_log(self, step: FinishedStep) -> None:
        with self.rescue.guarding(step):
            self.logs.write_step(step)

    def on_save(self, step: FinishedStep) -> None:
        with self.rescue.guarding(step):
            self.logs.sync()


@dataclasses.dataclass(frozen=True)
class Checkpointing(Callback):
    """Saves the whole state when the loop says so, and the weights whenever they are the best.

    Attributes:
        every: it asks for a save every so many steps; with 0, never.
    """

    saver: Saver
    rescue: Rescue
    every: int = 0

    def before_update(self) -> None:
        with activity.doing(_SAVING):
            self.saver.wait_until_copied()

    def on_step(self, step: FinishedStep) -> Action:
        return Action.SAVE if step.is_multiple_of(self.every) else Action.NOTHING

    def on_evaluation(self, step: FinishedStep) -> Action:
        if "eval_reward" in step.eval_metrics:
            with self.rescue.guarding(step), activity.doing(_SAVING):
                self.saver.offer_best(step.state, step.position, step.eval_metrics["eval_reward"])
        return Action.NOTHING

    def on_save(self, step: FinishedStep) -> None:
        with self.rescue.guarding(step), activity.doing(_SAVING):
            self.saver.save(step.state, step.position)

    def flush(self, step: FinishedStep) -> None:
        with self.rescue.guarding(step), activity.doing(_SAVING):
            self.saver.wait()
        self.rescue.leave_if_lost(step)


class Reporting(Callback):
    """Keeps the run's page current. It goes by elapsed time, so that a short run pays nothing.

    Args:
        write: writes the page from the logs. It must therefore follow `Logging`.
    """

    def __init__(self, write: Callable[[], object]) -> None:
        self._write = write
        self._due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def on_log(self, step: FinishedStep) -> None:
        began = time.monotonic()
        if began < self._due or step.is_last:  # The page is written when the run ends.
            return
        with contextlib.suppress(UserError, OSError):  # No run should end for the sake of its page.
            self._write()
        now = time.monotonic()
        self._due = now + max(_SECONDS_BETWEEN_REPORTS, (now - began) / _MOST_TIME_IN_REPORTS)


@dataclasses.dataclass(frozen=True)
class Profiling(Callback):
    """Writes JAX's trace of one step to a folder."""

    folder: Path
    step_number: int

    def around_step(self, number: int) -> contextlib.AbstractContextManager[object]:
        if number != self.step_number:
            return contextlib.nullcontext()
        return jax.profiler.trace(str(self.folder), create_perfetto_trace=True)

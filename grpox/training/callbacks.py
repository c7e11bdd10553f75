"""Callbacks: all that a run does besides training. They watch it, and may ask to save or stop.

The loop calls the hooks in this order, and each hook on the callbacks in their order:

    around_run
        on_start, evaluate, on_evaluation, on_log        for the step that the run starts from
        around_step, and inside it before_update         for each step that it trains
        on_step, evaluate, on_evaluation, on_log, on_save
        on_save, flush                                   at the end

In a run with several processes, each has its own callbacks, and all get the same calls.
These hooks are private. `user_callbacks.py` runs the public `grpox.Callback` through them.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from grpox.runtime import activity, hosts

if TYPE_CHECKING:  # A callback can be defined without loading JAX.
    from grpox.training.state import Position, TrainState

Rows = list[dict[str, Any]]  # Completions, as they are logged.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinishedStep:
    """A step that has been trained, or the one that a run starts or resumes from.

    Until it is logged, a callback may add to its metrics and to the memory in its position.

    Attributes:
        state: the arrays after the step. The next step's update consumes them.
        position: how far the run has come with this step.
        is_last: no step is to follow.
        metrics: those of training. The step that a run starts from has none.
        samples: some of the completions that were trained on.
        eval_metrics: those of the step's evaluation, if it has had one.
        evaluated: the completions of that evaluation.
    """

    state: "TrainState"
    position: "Position"
    is_last: bool = False
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    samples: Rows = dataclasses.field(default_factory=list)
    eval_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    evaluated: Rows = dataclasses.field(default_factory=list)

    @property
    def number(self) -> int:
        """Counted from 1. Step 0 is the model before any training."""
        return self.position.step

    def is_multiple_of(self, interval: int) -> bool:
        """Whether something that is done every `interval` steps is due. 0 means never."""
        return interval > 0 and self.number % interval == 0


class Action(enum.Flag):
    """What a callback asks of the loop. What one process asks holds for all of them."""

    NOTHING = 0
    SAVE = enum.auto()  # Save this step, once it is logged.
    STOP = enum.auto()  # Make this step the last. The run ends as if it had been planned so.


class Callback:
    """Does nothing at each hook. A subclass overrides those that it needs."""

    def around_run(self, start: FinishedStep) -> contextlib.AbstractContextManager[object]:
        """A context that is open from before the first hook until the run ends or fails."""
        return contextlib.nullcontext()

    def on_start(self, step: FinishedStep) -> Action:
        """Sees the step that the run starts or resumes from, before any evaluation."""
        return Action.NOTHING

    def around_step(self, number: int) -> contextlib.AbstractContextManager[object]:
        """A context that is open while a step samples and updates."""
        return contextlib.nullcontext()

    def before_update(self) -> None:
        """Returns once it is done with the last step's arrays, which the update will consume.

        Until then it may read them in the background, while the batch is collected.
        """

    def on_step(self, step: FinishedStep) -> Action:
        """Sees a step as soon as it is trained, before any evaluation."""
        return Action.NOTHING

    def evaluate(self, step: FinishedStep) -> tuple[dict[str, float], Rows]:
        """Metrics, whose names begin with `eval_`, and completions; both empty if none is due.

        This hook may take long. If it fails or a signal cuts it short, the step is still logged
        and saved.
        """
        return {}, []

    def on_evaluation(self, step: FinishedStep) -> Action:
        """Sees a step that has been evaluated, before it is logged."""
        return Action.NOTHING

    def on_log(self, step: FinishedStep) -> None:
        """Sees each step once, when it has all the metrics that it will get."""

    def on_save(self, step: FinishedStep) -> None:
        """Sees a step that is to be saved. It comes again if the run then ends at that step."""

    def flush(self, step: FinishedStep) -> None:
        """Returns once all that it has begun to write is whole. The process may end after this."""


class CallbackList(Callback):
    """Several callbacks as one."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def around_run(self, start: FinishedStep) -> contextlib.AbstractContextManager[object]:
        return _nested(callback.around_run(start) for callback in self._callbacks)

    def on_start(self, step: FinishedStep) -> Action:
        return _combined([callback.on_start(step) for callback in self._callbacks])

    def around_step(self, number: int) -> contextlib.AbstractContextManager[object]:
        return _nested(callback.around_step(number) for callback in self._callbacks)

    def before_update(self) -> None:
        for callback in self._callbacks:
            callback.before_update()

    def on_step(self, step: FinishedStep) -> Action:
        return _combined([callback.on_step(step) for callback in self._callbacks])

    def evaluate(self, step: FinishedStep) -> tuple[dict[str, float], Rows]:
        all_metrics: dict[str, float] = {}
        all_completions: Rows = []
        for callback in self._callbacks:
            with activity.doing("Evaluating"):
                metrics, completions = callback.evaluate(step)
            all_metrics |= metrics
            all_completions += completions
        return all_metrics, all_completions

    def on_evaluation(self, step: FinishedStep) -> Action:
        return _combined([callback.on_evaluation(step) for callback in self._callbacks])

    def on_log(self, step: FinishedStep) -> None:
        for callback in self._callbacks:
            callback.on_log(step)

    def on_save(self, step: FinishedStep) -> None:
        for callback in self._callbacks:
            callback.on_save(step)

    def flush(self, step: FinishedStep) -> None:
        for callback in self._callbacks:
            callback.flush(step)


@contextlib.contextmanager
def _nested(contexts: Iterable[contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def _combined(actions: list[Action]) -> Action:
    """All that any callback asks on any process, so that the processes take the same branches."""
    combined = Action.NOTHING
    for actions_of_process in hosts.all_gather(lambda: actions):
        for action in actions_of_process:
            combined |= action
    return combined

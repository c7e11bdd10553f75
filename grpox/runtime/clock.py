"""Times the phases of a step, with compilation counted apart."""

import collections
import contextlib
import time
from collections.abc import Iterator

import jax

from grpox.runtime import activity
from grpox.runtime.worker import is_on_worker

_COMPILING = "/jax/core/compile/"  # Begins the names of JAX's events of that kind.
_ACTIVITIES = {"sample": "Sampling", "reward": "Scoring", "update": "Updating the weights"}


class _CompileTimer:
    """Adds up the seconds that the loop spends tracing, lowering and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_time_span_listener(self._on_end)

    def _on_start(self, event: str, value: float, **_: object) -> None:
        if event.startswith(_COMPILING):
            activity.note_compilation(has_begun=True)

    def _on_end(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if not event.startswith(_COMPILING):
            return
        activity.note_compilation(has_begun=False)
        if is_on_worker():
            return
        while self._spans and self._spans[-1][0] >= start_time:  # Nested in this one.
            start, end = self._spans.pop()
            self.seconds -= end - start
        self._spans.append((start_time, end_time))
        self.seconds += end_time - start_time


_COMPILE_TIMER = _CompileTimer()


class Clock:
    """Times one step and its phases, from the moment when it is made."""

    def __init__(self) -> None:
        self._started, self._compile_seconds_at_start = time.perf_counter(), _COMPILE_TIMER.seconds
        self._cpu_seconds_at_start = time.process_time()
        self._phases: dict[str, float] = collections.defaultdict(float)

    def seconds(self) -> float:
        """The seconds since the clock was made, without those spent compiling."""
        return time.perf_counter() - self._started - self._compile_seconds()

    def _compile_seconds(self) -> float:
        return _COMPILE_TIMER.seconds - self._compile_seconds_at_start

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Adds the time inside to `time/<name>`, and marks it in a profile and on a terminal."""
        start = self.seconds()
        with jax.profiler.TraceAnnotation(name), activity.doing(_ACTIVITIES.get(name, name)):
            yield
        self._phases[f"time/{name}"] += self.seconds() - start

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time inside out of the step's."""
        start, start_cpu = self.seconds(), time.process_time()
        yield
        self._started += self.seconds() - start
        self._cpu_seconds_at_start += time.process_time() - start_cpu

    def metrics(self) -> dict[str, float]:
        """`step_time`, the seconds of each phase and of compilation, and the step's CPU seconds.

        CPU time cannot be measured apart for compilation, so that is taken out in proportion.
        """
        seconds, compiling = self.seconds(), self._compile_seconds()
        cpu_with_compiling = time.process_time() - self._cpu_seconds_at_start
        cpu = cpu_with_compiling * seconds / (seconds + compiling)
        return {"step_time": seconds, **self._phases, "time/compile": compiling, "time/cpu": cpu}

"""Shows on stderr how a run is going: a bar on a terminal, plain lines elsewhere."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from grpox.runtime import output, terminal
from grpox.runtime.output import printable
from grpox.runtime.terminal import clock_time
from grpox.training.callbacks import Action, Callback, FinishedStep

_SECONDS_BETWEEN_LINES = 5.0
# The metrics that are shown, each as it is written.
_SHOWN_METRICS = {
    "reward": "reward {:.3g}",
    "loss": "loss {:.3g}",
    "accuracy": "accuracy {:.0%}",
    "completions/mean_length": "length {:.1f}",
    "completions/clipped_ratio": "cut off {:.0%}",
    "entropy": "entropy {:.3g}",
    "grad_norm": "grad norm {:.3g}",
}
_SAMPLE_CHARACTERS = 160


class Progress:
    """Messages and progress. With `quiet`, only warnings are shown."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._warned: set[str] = set()
        self._phase: _Phase | None = None

    def say(self, text: str) -> None:
        if not self._quiet:
            output.say(printable(text))

    def warn(self, text: str) -> None:
        """Shows a warning, unless the same one has been shown."""
        if text not in self._warned:
            self._warned.add(text)
            output.say(printable(f"Warning: {text}"))

    def status(self, doing: str) -> contextlib.AbstractContextManager[None]:
        """On a terminal, a line says what is being done until the block ends."""
        return contextlib.nullcontext() if self._quiet else terminal.status(doing)

    @contextlib.contextmanager
    def phase(self, title: str, start: int, total: int) -> Iterator[None]:
        """A stretch of work that has `start` steps behind it and ends with step `total`."""
        if self._quiet:
            yield
            return
        kind = _Bar if terminal.is_interactive() else _Phase
        phase = kind(printable(title), start, total)
        outer, self._phase = self._phase, phase
        try:
            with phase.shown():
                yield
        finally:
            self._phase = outer

    def advance(
        self, step: int, metrics: Mapping[str, float], sample: Mapping[str, Any] | None = None
    ) -> None:
        """Notes that `step` is done. `sample` has a `prompt` and a `completion`."""
        if self._phase is not None:
            self._phase.advance(step, metrics, sample)


@dataclasses.dataclass(frozen=True)
class ProgressDisplay(Callback):
    """Shows a run's steps under a title, out of a total of `steps`."""

    progress: Progress
    title: str
    steps: int

    @contextlib.contextmanager
    def around_run(self, start: FinishedStep) -> Iterator[None]:
        with self.progress.phase(self.title, start.number, self.steps):
            if start.is_last and start.number < self.steps:
                self.progress.warn(
                    f"The token budget was spent by step {start.number}, so the run has ended. To "
                    "train on, start a new one with --init-from."
                )
            yield

    def on_step(self, step: FinishedStep) -> Action:
        self.progress.advance(step.number, step.metrics, step.samples[0] if step.samples else None)
        return Action.NOTHING


class _Phase:
    """Progress as plain lines: the first step, the last, and one every few seconds."""

    def __init__(self, title: str, start: int, total: int) -> None:
        self._title, self._total = title, total
        self._began = time.monotonic()
        self._first: tuple[int, float] | None = None
        self._last_line = -math.inf
        self._unshown: str | None = None

    def advance(
        self, step: int, metrics: Mapping[str, float], sample: Mapping[str, Any] | None
    ) -> None:
        line = _sample_line(sample) if sample and "picture" not in sample else ""
        self._show(step, self._timing(step), _figures(metrics), line)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Shows the phase during the block, and leaves its last step on the screen."""
        try:
            yield
        finally:
            if self._unshown is not None:
                output.say(self._unshown)

    def _show(self, step: int, timing: str, figures: list[str], sample: str) -> None:
        status = "  ".join([f"{self._title} {step}/{self._total}", *figures, timing])
        self._unshown = f"{status}\n  {sample}" if sample else status
        now = time.monotonic()
        if step >= self._total or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            output.say(self._unshown)
            self._last_line, self._unshown = now, None

    def _timing(self, step: int) -> str:
        """The time left, at the pace since the first step: that one includes compiling."""
        now = time.monotonic()
        if self._first is None:
            self._first = step, now
        first_step, first_time = self._first
        if step >= self._total or step == first_step:
            return f"{clock_time(now - self._began)} elapsed"
        seconds_per_step = (now - first_time) / (step - first_step)
        return f"{clock_time(seconds_per_step * (self._total - step))} left"


class _Bar(_Phase):
    """Progress as a bar that is redrawn in place, above the latest metrics and sample."""

    def __init__(self, title: str, start: int, total: int) -> None:
        super().__init__(title, start, total)
        self._latest = (start, "", "", "")  # One value, since another thread draws it.

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with terminal.status("Training", above=self._draw):
            yield

    def _show(self, step: int, timing: str, figures: list[str], sample: str) -> None:
        *_, previous_sample = self._latest
        self._latest = (step, timing, "  ".join(figures), sample or previous_sample)

    def _draw(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        step, timing, figures, sample = self._latest
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(self._total, step, width=20)
        line.add_row(Text(self._title, style="bold"), bar, Text(f"{step}/{self._total}  {timing}"))
        below = (Text(figures), Text(sample, style="dim"))
        return Group(line, *(text for text in below if text))


def _figures(metrics: Mapping[str, float]) -> list[str]:
    """What a researcher watches. The loss is among it only where no reward is.

    A policy gradient's loss is the mean of centred advantages, and so 0 whatever the run does.
    """
    known = {key: float(metrics[key]) for key in _SHOWN_METRICS if metrics.get(key) is not None}
    if "reward" in known:
        known.pop("loss", None)
        if known.get("accuracy") == known["reward"]:
            del known["accuracy"]
    return [_SHOWN_METRICS[key].format(value) for key, value in known.items()]


def _sample_line(sample: Mapping[str, Any]) -> str:
    prompt = sample.get("prompt", "")
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content", "")
    half = _SAMPLE_CHARACTERS // 2
    completion = sample.get("completion", "")
    if isinstance(completion, list):  # An episode.
        completion = " | ".join(message["content"] for message in completion)
    return f"{_shorten(prompt, half)} -> {_shorten(completion, half)}"


def _shorten(value: Any, limit: int) -> str:
    """One printable line, with the middle left out if it is long: answers come at the end."""
    text = printable(" ".join(str(value).split()))
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"

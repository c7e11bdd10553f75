"""The status line at the bottom of a terminal, which says what the process is doing.

It is erased before anything else is printed, and comes back once that output has ended its line.
So results, prompts and other libraries' progress bars reach the terminal unchanged. Rich's `Live`
cannot do that: it renders them anew, and gives each update of a progress bar a line of its own.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO, cast

from grpox.runtime import activity, output

if TYPE_CHECKING:  # Rich is imported only on a terminal.
    from rich.console import RenderableType
    from rich.live_render import LiveRender

Draw = Callable[[], "RenderableType"]

_SECONDS_BETWEEN_DRAWS = 0.2

_display: "_Display | None" = None


def is_interactive() -> bool:
    """Whether stderr is a terminal on which lines can be redrawn."""
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def status(doing: str, above: Draw | None = None) -> Iterator[None]:
    """Shows the status line during the block, if there is a terminal. Blocks may be nested.

    Args:
        doing: what the line says, while no `activity.doing` inside the block says otherwise.
        above: gives what is shown above the line, such as a bar. Another thread calls it. Its
            last picture stays on the terminal.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(activity.doing(doing))
        if _display is None and is_interactive():
            stack.enter_context(_opened())
        if _display is not None and above is not None:
            stack.enter_context(_display.showing(above))
        yield


def ask(prompt: str) -> str:
    """`input`, with the status line out of the way. Its clock then starts again."""
    if _display is None:
        return input(prompt)
    with _display.erased():
        line = input(prompt)
        _display.began = time.monotonic()
        return line


def clock_time(seconds: float) -> str:
    """A duration as M:SS or H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextlib.contextmanager
def _opened() -> Iterator[None]:
    global _display
    display = _Display(sys.stderr)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(display.sharing(sys.stderr)))
        # A file does not reach the terminal. A pipe may, through a program such as `head`.
        if sys.stdout is not None and (sys.stdout.isatty() or not sys.stdout.seekable()):
            stack.enter_context(contextlib.redirect_stdout(display.sharing(sys.stdout)))
        stack.callback(display.close)
        display.start()
        _display = display
        try:
            yield
        finally:
            _display = None


class _Display:
    """Redraws the status line, and the panels above it, from a thread of its own."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.spinner import Spinner

        self.began = time.monotonic()
        self.is_mid_line = False
        self._panels: list[Draw] = []
        self._console = Console(
            file=output.lasting(stream), markup=False, highlight=False, emoji=False
        )
        self._spinner = Spinner("dots")
        self._shown: LiveRender | None = None
        self._lock = threading.RLock()  # A signal's handler may print while its thread holds it.
        self._closed = threading.Event()

    def start(self) -> None:
        self._draw()
        threading.Thread(target=self._keep_drawing, name="grpox-status", daemon=True).start()

    def close(self) -> None:
        with self.erased():
            self._closed.set()

    def sharing(self, stream: TextIO) -> TextIO:
        """The stream, made to take turns with this display."""
        return cast(TextIO, _SharedStream(stream, self))

    @contextlib.contextmanager
    def showing(self, panel: Draw) -> Iterator[None]:
        """Redraws a panel during the block, and then prints it for good."""
        with self._lock:
            self._panels.append(panel)
        try:
            self._draw()
            yield
        finally:
            with self.erased():
                self._panels.remove(panel)
                self._console.print(panel())

    @contextlib.contextmanager
    def erased(self) -> Iterator[None]:
        """Keeps the display off the terminal during the block."""
        with self._lock:
            shown, self._shown = self._shown, None
            if shown is not None:
                self._console.control(shown.position_cursor())
            yield

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_DRAWS):
            self._draw()

    def _draw(self) -> None:
        from rich.console import Group
        from rich.live_render import LiveRender

        elapsed = clock_time(time.monotonic() - self.began)
        self._spinner.update(text=f"{activity.current()}  {elapsed}")
        with self._lock:
            if self._closed.is_set() or self.is_mid_line:
                return
            with self._console, self.erased():  # One write, so that nothing flickers.
                panels = [draw() for draw in self._panels]
                self._shown = LiveRender(Group(*panels, self._spinner))
                self._console.print(self._shown)


class _SharedStream:
    """A text stream that erases the display before it writes."""

    def __init__(self, stream: TextIO, display: _Display) -> None:
        self._stream, self._display = stream, display

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if not text:
            return 0
        with self._display.erased():
            self._display.is_mid_line = not text.endswith("\n")
            return self._stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

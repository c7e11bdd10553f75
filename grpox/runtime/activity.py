"""What the process is doing at this moment, in words for the terminal's status line."""

import contextlib
import threading
from collections.abc import Iterator

_activities: dict[object, str] = {}  # Those that have begun and not ended, oldest first.
_compilations: dict[int, int] = {}  # For each thread, how many are nested in one another.


@contextlib.contextmanager
def doing(activity: str) -> Iterator[None]:
    """Names the work inside the block, with a word such as "Sampling". Any thread may call it."""
    token = object()
    _activities[token] = activity
    try:
        yield
    finally:
        del _activities[token]


def note_compilation(*, has_begun: bool) -> None:
    """Notes that this thread has begun, or has ended, tracing, lowering or compiling a program."""
    thread = threading.get_ident()
    depth = _compilations.pop(thread, 0) + (1 if has_begun else -1)
    if depth > 0:
        _compilations[thread] = depth


def current() -> str:
    """The activity that began last, and whether it is waiting for the compiler."""
    *_, latest = "Working", *_activities.copy().values()
    return f"{latest} (compiling)" if _compilations else latest

"""A lock for a file or folder that several processes might make at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from grpox.runtime.files import writing


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock on what is kept at `path`, after waiting for any process that is making it."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        yield

"""Worker processes with a time limit on each task."""

import contextlib
import enum
import faulthandler
import os
import pickle
import signal
import sys
import threading
import types
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

import pebble

_ATTEMPTS = 3
_ORPHAN_GRACE_SECONDS = 30
_STARTING = threading.Lock()


class Lost(enum.Enum):
    """Why a task has no result."""

    TIMEOUT = "timeouts"
    CRASH = "crashes"


class Pool:
    """Starts on first use. A task's clock runs only while a ready worker has it."""

    def __init__(self, timeout_seconds: float, workers: int | None) -> None:
        self._timeout = timeout_seconds
        self._workers = workers or min(8, _cores())
        self._warm_ups: list[bytes] = []
        self._pool: pebble.ProcessPool | None = None

    def on_start(self, warm_up: Callable[[], Any]) -> None:
        """Has every worker call this before it takes a task."""
        self._warm_ups.append(pickle.dumps(warm_up))

    def map(self, function: Callable[..., Any], tasks: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`function(*task)` for each task, or `Lost`. If a worker dies, its task is tried again."""
        results: list[Any] = [Lost.CRASH] * len(tasks)
        try:
            for _ in range(_ATTEMPTS):
                waiting = [i for i, result in enumerate(results) if result is Lost.CRASH]
                futures = {i: self._schedule(function, tasks[i]) for i in waiting}
                for i, future in futures.items():
                    results[i] = _result(future)
        except BaseException:
            self.close()  # Leave no worker busy with the rest of the batch.
            raise
        if self._pool is not None and not self._pool.active and Lost.CRASH in results:
            self.close()
            raise RuntimeError("The reward workers keep dying as they start. Is memory short?")
        return results

    def close(self) -> None:
        """Ends the workers. A later task starts new ones."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.stop()
            pool.join()

    def _schedule(self, function: Callable[..., Any], task: tuple[Any, ...]) -> Future[Any]:
        # pebble replaces a worker that dies at work, but gives up if one dies while all are idle.
        if self._pool is not None and not self._pool.active:
            self.close()
        if self._pool is None:
            context: Any = _Context()
            self._pool = pebble.ProcessPool(
                self._workers, initializer=_start_worker, initargs=[self._warm_ups], context=context
            )
        try:
            return self._pool.schedule(_run, [function, task, self._timeout], timeout=self._timeout)
        except RuntimeError as error:  # It broke since the check above.
            failed: Future[Any] = Future()
            failed.set_exception(BrokenProcessPool(error))
            return failed


def _result(future: Future[Any]) -> Any:
    error = future.exception()
    if isinstance(error, pebble.ProcessExpired | BrokenProcessPool):
        return Lost.CRASH
    if isinstance(error, TimeoutError) and error.args[:1] == ("Task timeout",):
        return Lost.TIMEOUT
    return future.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(warm_ups: list[bytes]) -> None:
    # pebble's handler is Python code, which never runs while a huge power is being computed.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["JAX_PLATFORMS"] = "cpu"  # A user's file may import JAX; the trainer has the chips.
    for warm_up in warm_ups:
        with contextlib.suppress(Exception):  # The first task meets the same error, and reports it.
            pickle.loads(warm_up)()


def _run(function: Callable[..., Any], task: tuple[Any, ...], timeout: float) -> Any:
    # If the trainer is killed, nobody enforces the limit. This watchdog needs no GIL.
    faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_SECONDS, exit=True)
    try:
        return function(*task)
    finally:
        faulthandler.cancel_dump_traceback_later()


class _MainWithoutFile(types.ModuleType):
    """Stands in for `__main__`. Other threads still find everything in it but its location."""

    def __init__(self, main: types.ModuleType) -> None:
        super().__init__("__main__")
        self._main = main

    def __getattr__(self, name: str) -> Any:
        return None if name == "__file__" else getattr(self._main, name)


class _Process(SpawnProcess):
    """A spawned process that does not run the user's script again. Forking is unsafe with JAX."""

    def start(self) -> None:
        with _STARTING:
            main = sys.modules["__main__"]
            sys.modules["__main__"] = _MainWithoutFile(main)
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main


class _Context(SpawnContext):
    Process = _Process

"""The processes that train side by side, in a sweep or a probe."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import pebble

from grpox.config.resolve import Tree
from grpox.core.errors import require
from grpox.runtime import spawn

_MOST_DEFAULT_WORKERS = 8


def worker_pool(workers: int, *, isolated: bool) -> pebble.ProcessPool:
    """A `spawn.process_pool` whose workers divide the cores among them."""
    arguments = [spawn.shared_queue(range(workers)), workers]
    return spawn.process_pool(workers, _take_cores, arguments, isolated=isolated)


def count_workers(
    wanted: int | None, settings: Sequence[Tree], is_small: bool, warn: Callable[[str], None]
) -> int:
    """How many processes train side by side. On an accelerator, only this one does.

    The default is one per core for small models on a CPU, since one run cannot keep two busy.
    """
    platform = jax.default_backend()
    if wanted is None:
        if is_small and platform == "cpu" and _is_json(settings):
            return min(spawn.cores(), _MOST_DEFAULT_WORKERS)
        return 1
    require(wanted >= 1, f"--workers is {wanted}, but must be at least 1.")
    if wanted > 1 and platform != "cpu":
        warn(
            f"--workers {wanted} is ignored: this process holds the {platform.upper()}, so it "
            "trains the runs one after another. To train side by side, start one command for each "
            "device or machine with --shard, or set JAX_PLATFORMS=cpu."
        )
        return 1
    require(
        wanted == 1 or _is_json(settings),
        "Workers cannot be given Python objects. Name them as FILE.py:NAME, or use one worker.",
    )
    return wanted


def _is_json(settings: Sequence[Tree]) -> bool:
    """Whether the settings hold no Python object, so that they can be sent to a worker."""
    try:
        json.dumps(settings)
    except TypeError:
        return False
    return True


def _take_cores(indices: Any, workers: int) -> None:
    """Keeps a worker, and so XLA's threads, on cores of its own."""
    index = indices.get()
    indices.put(index)  # For a worker that replaces a dead one.
    if hasattr(os, "sched_setaffinity") and workers <= spawn.cores():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[index::workers])

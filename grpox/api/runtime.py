"""The caches of compiled programs, and advice when memory runs out."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from grpox.core.errors import UserError


def start() -> None:
    """Switches on JAX's persistent compilation cache, unless the user has configured it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "grpox" / "compiled"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    make_room()


def make_room(most: float = 0.75) -> None:
    """Unloads compiled programs once the process has this share of the mappings that Linux allows.

    XLA's CPU code takes a few for each kernel, and crashes at the limit, as a long sweep could.
    """
    with contextlib.suppress(OSError):
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
        if used > most * int(Path("/proc/sys/vm/max_map_count").read_text()):
            jax.clear_caches()
            gc.collect()


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns running out of memory into advice."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error)
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXH|Out of memory", text):
            raise
        raise UserError(
            f"Out of memory: {text[:200]}\nIn training, lower batch.microbatch_rows, or set "
            "model.remat=true or model.lora_rank=16. In sampling, lower sampler.cache_gigabytes or "
            "sampler.max_new_tokens. With more devices, raise mesh.fsdp or mesh.tensor. "
            "`grpox check` shows the memory per device."
        ) from error

"""What depends on the machine: the compilation cache, the compute type and memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from grpox.core.errors import UserError


def start() -> None:
    """Switches on JAX's persistent compilation cache, unless the user has configured it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "grpox" / "compiled"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def fast_dtype() -> str:
    """bfloat16 where the hardware multiplies in it. Elsewhere it would be the slower type."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        native = info.exists() and bool({"avx512_bf16", "amx_bf16"} & {*info.read_text().split()})
    else:
        capability = str(getattr(device, "compute_capability", "8"))
        native = not re.fullmatch(r"[0-7]\.\d+", capability)  # NVIDIA has it from Ampere on.
    return "bfloat16" if native else "float32"


def device_bytes() -> int:
    """The memory of one device. CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return int(stats["bytes_limit"])
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // jax.local_device_count()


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

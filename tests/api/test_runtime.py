"""Compiled programs, in a process and in the cache on disk."""

import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.compilation_cache import compress_executable

from grpox.runtime import compilation

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
@pytest.mark.slow
def test_programs_are_unloaded_before_the_mappings_run_out():
    def used():
        return len(MAPS.read_bytes().splitlines())

    function, before = jax.jit(lambda x: jax.numpy.sin(x) + 1), used()
    for size in range(1, 31):
        function(np.zeros(size, np.float32))
    loaded = used()
    compilation.make_room(1.0)
    assert used() >= before + 30
    compilation.make_room(0.0)
    assert used() <= loaded - 30


@pytest.fixture
def settings(monkeypatch):
    """JAX's settings as `compilation` sees them, with no cache configured."""
    values = {"jax_compilation_cache_dir": None}
    config = types.SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(compilation, "jax", mock.Mock(config=config))
    return values


@pytest.mark.parametrize(
    ("backend", "processes", "is_cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)]
)
def test_gpu_processes_get_no_cache_that_they_may_not_share(
    settings, monkeypatch, tmp_path, backend, processes, is_cached
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compilation.jax.default_backend.return_value = backend
    compilation.jax.process_count.return_value = processes
    compilation.start()
    expected = str(tmp_path / "grpox" / "compiled") if is_cached else None
    assert settings["jax_compilation_cache_dir"] == expected


def test_damaged_entries_leave_the_compilation_cache(settings, tmp_path):
    whole = compress_executable(bytes(range(256)) * 40)
    other_kind = b"\x28\xb5\x2f\xfd" if whole.startswith(b"\x78") else b"\x78\x9c"
    entries = {"whole": whole, "foreign": other_kind, "cut": whole[:-9], "empty": b"", "junk": b"?"}
    for name, content in entries.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
    settings["jax_compilation_cache_dir"] = str(tmp_path)
    compilation.start()
    assert {path.name for path in tmp_path.glob("*-cache")} == {"whole-cache", "foreign-cache"}

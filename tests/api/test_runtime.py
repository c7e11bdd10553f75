"""A process that has compiled many programs."""

from pathlib import Path

import jax
import numpy as np
import pytest

from grpox.api import runtime

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")
def test_programs_are_unloaded_before_the_mappings_run_out():
    def used():
        return len(MAPS.read_bytes().splitlines())

    function, before = jax.jit(lambda x: jax.numpy.sin(x) + 1), used()
    for size in range(1, 31):
        function(np.zeros(size, np.float32))
    loaded = used()
    runtime.make_room(1.0)
    assert used() >= before + 30
    runtime.make_room(0.0)
    assert used() <= loaded - 30

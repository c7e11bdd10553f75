"""Settings for every test: four CPU devices, quick compiling, and caches of their own."""

import gc
import os
import tempfile

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "grpox-tests")
)
os.environ.setdefault("WANDB_MODE", "offline")

# Tests compile many programs and run each briefly, so on a CPU they take XLA's quickest path.
# .ci/wheel trains on the default one.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
    )
gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def exempt(record_property):
    """`exempt(condition, reason)` returns the condition, and has the reason printed if it holds."""

    def note(condition, reason):
        if condition:
            record_property("exempt", reason)
        return bool(condition)

    return note


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Unloads them between modules, so that no run has to while a test counts compilations."""
    from grpox.api import runtime

    runtime.make_room(0.3)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if reason := dict(report.user_properties).get("exempt"):
            terminalreporter.write_line(f"EXEMPT {report.nodeid}: {reason}")

"""Settings for every test: four CPU devices, quick compiling, and caches of their own."""

import gc
import os
import signal
import tempfile
from importlib.metadata import version

import pytest

from tests import requirements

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
    flags = "--xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it no longer has.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
gc.set_threshold(50_000, 20, 100)
# A shell ignores Ctrl-C in its background jobs, and the tests of that signal would inherit this.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the tests marked `slow` too")


def pytest_ignore_collect(collection_path, config):
    """Without --all, a file of slow tests is not even imported, since it may import PyTorch."""
    if config.getoption("--all") or not collection_path.match("test_*.py"):
        return None
    return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    requirements.running_quick_test = not item.get_closest_marker("slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # The imported modules last, so the collector need not walk them again.


def pytest_sessionfinish():
    gc.freeze()  # Otherwise the last collections outlast xdist's patience with a worker.


@pytest.fixture
def exempt(record_property):
    """`exempt(condition, reason)` returns the condition, and has the reason printed if it holds."""

    def note(condition, reason):
        if condition:
            record_property("exempt", reason)
        return bool(condition)

    return note


@pytest.fixture
def browser():
    webdriver = requirements.module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = requirements.program("chromium")
    for flag in ("headless", "disable-gpu", "host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(requirements.program("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        yield browser


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Unloads them between modules, so that no run has to while a test counts compilations."""
    from grpox.runtime import compilation

    compilation.make_room(0.3)


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if reason := dict(report.user_properties).get("exempt"):
            terminalreporter.write_line(f"EXEMPT {report.nodeid}: {reason}")

"""How many workers a sweep has, and what they run on."""

import os
import subprocess
import sys

import jax
import pytest

from grpox.runtime import spawn
from grpox.sweeps.workers import count_workers
from tests import support


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_is_left_to_one_process(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    warnings = []
    assert count_workers(None, [{}], True, warnings.append) == 1 and not warnings
    assert count_workers(4, [{}], True, warnings.append) == 1
    (warning,) = warnings
    assert platform.upper() in warning and "--shard" in warning


def test_a_cpu_has_the_workers_that_are_asked_for(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(spawn, "cores", lambda: 3)
    counts = [count_workers(wanted, [{}], True, pytest.fail) for wanted in (None, 5)]
    assert counts == [3, 5]


ORPHANED_JOB = """
import os, signal, time

def job():
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, save)
    os.kill(os.getppid(), signal.SIGKILL)
    for _ in range(600):
        time.sleep(0.1)

def save(*_):
    print("saved", flush=True)
    os._exit(1)
"""


def test_a_worker_is_asked_to_save_when_the_sweep_is_killed(tmp_path):
    (tmp_path / "mine.py").write_text(ORPHANED_JOB)
    script = (
        "from grpox.runtime import spawn, user_code\n"
        f"job = user_code.load_object('{tmp_path}/mine.py:job')\n"
        "spawn.process_pool(1, int, [], isolated=False).schedule(job).result()"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=support.ROOT, capture_output=True)
    assert run.stdout == b"saved\n", run.stderr


@pytest.mark.slow
def test_an_unguarded_script_sweeps_once_with_its_rewards_in_workers(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\ndef on_cpu(completions):\n    return [os.environ['JAX_PLATFORMS'] == 'cpu']"
    )
    base = support.QUICK | {
        "steps": 1,
        "eval.data": support.ROWS[:2],
        "reward": {"functions": ["mine.py:on_cpu,pool=true"], "workers": 1, "timeout_seconds": 60},
    }
    (tmp_path / "script.py").write_text(
        "import os, jax, grpox\n"
        "print('started', flush=True)\n"
        "jax.devices()\n"
        "os.environ['JAX_PLATFORMS'] = 'accelerator'  # A worker that asks for this fails.\n"
        f"spec = {{'base': {base!r}, 'arms': ['grpo'], 'seeds': 1}}\n"
        "print(grpox.sweep(spec, workdir='sweep', workers=2).rows[0]['score'])\n"
    )
    run = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(support.ROOT)},
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout) == (0, "started\n1.0\n"), run.stderr

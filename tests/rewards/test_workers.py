import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.rewards.reward_set import RewardSet
from grpox.rewards.user.conventions import TrainerState
from tests import requirements

POOLED = """
import multiprocessing, os, sys, time

def act(completions, **kwargs):
    (text,) = completions
    if text == "die":
        os._exit(1)
    if text == "raise":
        raise KeyError("mine")
    if text == "exit":
        sys.exit()
    if text == "platform":
        return [os.environ["JAX_PLATFORMS"] == "cpu"]
    if text == "start method":
        return [multiprocessing.get_start_method() == multiprocessing.get_all_start_methods()[0]]
    if text == "heavy":
        return [any(name in sys.modules for name in ("jax", "torch"))]
    time.sleep(float(text))
    return [1]
"""


def batch(*texts, gold="0.75"):
    return [Completion(Example("q", gold), text) for text in texts]


@pytest.mark.slow
def test_math_works_on_any_thread_and_never_hangs():
    others = set(multiprocessing.active_children())
    with RewardSet(["math"], timeout_seconds=2, workers=1) as reward_set:
        assert set(multiprocessing.active_children()) == others
        right = batch(r"\boxed{\frac{3}{4}}")
        assert reward_set.score(right).total[0] == 1
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(reward_set.score, right).result().total[0] == 1

        texts = [r"\boxed{9^{9^{9^{9}}}}", *(rf"\boxed{{{k}/4}}" for k in range(7))]
        scores = reward_set.score(batch(*texts))
        assert_array_equal([scores.total, scores.correct], [[0, 0, 0, 0, 1, 0, 0, 0]] * 2)
        assert scores.metrics["rewards/math/timeouts"] == 1 / 8

        (worker,) = set(multiprocessing.active_children()) - others
        assert psutil.Process(worker.pid).cpu_percent(0.2) < 20
        os.kill(worker.pid, signal.SIGKILL)
        assert reward_set.score(right).total[0] == 1
    assert set(multiprocessing.active_children()) == others


@pytest.mark.slow
def test_queueing_is_not_charged_and_failures_are_told_apart(tmp_path):
    (tmp_path / "pooled.py").write_text(POOLED)
    with RewardSet(
        [f"{tmp_path}/pooled.py:act,pool=true"], timeout_seconds=1, workers=1
    ) as reward_set:
        scores = reward_set.score(batch("0.4", "0.4", "0.4", "die", "60", "0", "heavy"))
        assert_array_equal(scores.total, [1, 1, 1, np.nan, 0, 1, 0])
        assert scores.metrics == {"rewards/act/timeouts": 1 / 7, "rewards/act/crashes": 1 / 7}
        with pytest.raises(KeyError, match="mine") as caught:
            reward_set.score(batch("raise"))
        assert caught.value.__notes__ == ["Raised by the reward 'act'."]


def test_a_worker_keeps_off_the_accelerator_and_reports_an_exit(tmp_path, monkeypatch):
    (tmp_path / "pooled.py").write_text(POOLED)
    jax.devices()  # This process has chosen its platform before the variable changes.
    monkeypatch.setenv("JAX_PLATFORMS", "accelerator")
    with RewardSet(
        [f"{tmp_path}/pooled.py:act,pool=true"], timeout_seconds=60, workers=1
    ) as reward_set:
        assert_array_equal(reward_set.score(batch("platform", "start method")).total, [1, 1])
        with pytest.raises(UserError, match=r"'act' tried to exit.*pooled\.py, line"):
            reward_set.score(batch("exit"))


WITH_CHILD = """
import os, pathlib, signal, subprocess, time

def act(completions):
    child = subprocess.Popen(["sleep", "600"])
    with open(pathlib.Path(__file__).with_name("pids"), "a") as file:
        print(os.getpid(), child.pid, file=file)
    if completions == ["crash"]:
        os._exit(1)
    if completions == ["kill the trainer"]:
        os.kill(os.getppid(), signal.SIGKILL)
    if completions != ["return"]:
        time.sleep(600)
    return [1]
"""


def wait_for_the_end_of(pid_file):
    pids = [int(word) for word in pid_file.read_text().split()]
    assert pids
    deadline = time.monotonic() + 60
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{pid} lives on"
                time.sleep(0.05)


@pytest.mark.slow
def test_a_workers_children_end_with_it(tmp_path):
    (tmp_path / "mine.py").write_text(WITH_CHILD)
    with RewardSet(
        [f"{tmp_path}/mine.py:act,pool=true"], timeout_seconds=1, workers=1
    ) as reward_set:
        assert_array_equal(reward_set.score(batch("hang", "crash")).total, [0, np.nan])
        wait_for_the_end_of(tmp_path / "pids")
        assert_array_equal(reward_set.score(batch("return")).total, [1])
    wait_for_the_end_of(tmp_path / "pids")


def test_workers_and_their_children_end_with_a_killed_trainer(tmp_path):
    (tmp_path / "mine.py").write_text(WITH_CHILD)
    script = (
        "from grpox.runtime.user_code import load_object\n"
        "from grpox.rewards.pool import Pool\n"
        f"act = load_object('{tmp_path}/mine.py:act')\n"
        "Pool(600, 1).map(act, {0: (['kill the trainer'],)})"
    )
    trainer = subprocess.run([sys.executable, "-c", script], cwd=requirements.ROOT)
    assert trainer.returncode == -signal.SIGKILL
    wait_for_the_end_of(tmp_path / "pids")


@pytest.mark.slow
def test_an_unguarded_script_does_not_score_in_a_process_that_it_has_spawned(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing\n"
        "from grpox.rewards.reward_set import RewardSet\n"
        "RewardSet(['gsm8k'])\n"
        "print('scoring', flush=True)\n"
        "multiprocessing.get_context('spawn').Process(target=int).start()\n"
    )
    env = os.environ | {"PYTHONPATH": str(requirements.ROOT)}
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env)
    assert run.stdout == "scoring\n" and "Put the script's work under" in run.stderr


@pytest.mark.slow
def test_an_unguarded_script_runs_once_imports_little_and_exits_without_closing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from grpox import Reward\n"
        "print('jax' in sys.modules)\n"
        "from grpox.rewards.reward_set import Completion, Example, RewardSet\n"
        "reward_set = RewardSet(['math'], workers=1)\n"
        "print(reward_set.score([Completion(Example('q', '1/2'), '0.5')]).total)\n"
        "print({'torch', 'math_verify'} & set(sys.modules))\n"
    )
    env = os.environ | {"PYTHONPATH": str(requirements.ROOT)}
    run = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=90, env=env
    )
    assert (run.returncode, run.stdout) == (0, "False\n[1.]\nset()\n"), run.stderr


def test_workers_begin_before_the_batch_is_whole_and_score_each_row_once(tmp_path):
    log = tmp_path / "log"
    (tmp_path / "noting.py").write_text(
        f"def note(completions, **_):\n    open({str(log)!r}, 'a').write(completions[0])\n"
        "    return [float(completions[0])]\n"
    )
    rows = batch("1", "2", "2")
    with RewardSet([f"{tmp_path}/noting.py:note,pool=true"], workers=1) as reward_set:
        reward_set.anticipate(rows[1], TrainerState())
        deadline = time.monotonic() + 60
        while not (log.exists() and log.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert_array_equal(reward_set.score(rows).total, [1, 2, 2])
    assert log.read_text() == "212"


def test_a_task_that_a_broken_pool_has_lost_is_tried_again(monkeypatch):
    from concurrent.futures import Future

    import pebble

    from grpox.rewards.pool import Pool

    def lose_the_task(broken, *arguments, **keywords):
        monkeypatch.undo()
        broken.stop()
        return Future()

    monkeypatch.setattr(pebble.ProcessPool, "schedule", lose_the_task)
    pool = Pool(timeout_seconds=5, workers=1)
    assert pool.map(abs, {"task": (-3,)}) == {"task": 3}
    pool.close()

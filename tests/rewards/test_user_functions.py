"""Users' functions that exit, hang, set alarms or start processes."""

import asyncio
import logging
import re
import signal
import sys
import threading
import time

import pytest

from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.rewards.reward_set import RewardSet
from grpox.rewards.user import watchdog

ROWS = [Completion(Example("q", "2"), text) for text in ("2", "3")]
ENDINGS = [SystemExit(0), BrokenPipeError(), GeneratorExit(), asyncio.CancelledError()]


def plain_reward(error):
    def ends(completions):
        raise error

    return ends


def async_reward(error):
    async def ends(completions):
        raise error

    return ends


async def innocent(completions):
    await asyncio.sleep(60)


@pytest.mark.parametrize("make", [plain_reward, async_reward])
@pytest.mark.parametrize("error", ENDINGS, ids=lambda error: type(error).__name__)
def test_a_reward_that_would_end_the_program_is_named_in_an_error(make, error):
    message = rf"^The reward 'ends' .*{type(error).__name__}.*test_user_functions\.py, line"
    with RewardSet([innocent, make(error)]) as reward_set, pytest.raises(UserError, match=message):
        reward_set.score(ROWS)


def test_an_exit_in_a_task_of_the_rewards_own_is_named_too():
    async def leave():
        sys.exit()

    async def starts_tasks(completions):
        await asyncio.gather(leave(), leave())

    with (
        RewardSet([starts_tasks]) as reward_set,
        pytest.raises(UserError, match="'starts_tasks' tried"),
    ):
        reward_set.score(ROWS)


def test_a_keyboard_interrupt_that_no_signal_caused_is_the_rewards_error():
    previous = signal.signal(signal.SIGINT, lambda *_: None)  # As during training.
    try:
        with pytest.raises(UserError, match="'ends' raised KeyboardInterrupt"):
            RewardSet([plain_reward(KeyboardInterrupt())]).score(ROWS)
    finally:
        signal.signal(signal.SIGINT, previous)


class Stop(KeyboardInterrupt):
    pass


def sleeps(completions):
    time.sleep(60)


def backtracks(completions):
    re.match(r"(a+)+$", "a" * 30 + "b")  # It holds the GIL.


async def waits(completions):
    await asyncio.sleep(60)


@pytest.mark.parametrize("reward", [sleeps, backtracks, waits])
def test_a_hung_reward_is_named_again_and_again_and_a_signal_ends_it(reward, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "FIRST_WARNING_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_GIL_RELEASE_SECONDS", 0.05)

    class StopAtSecondLine(logging.Handler):
        lines = 0

        def emit(self, record):
            self.lines += 1
            if self.lines == 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def stop(*_):
        raise Stop

    monkeypatch.setattr(logging.getLogger(watchdog.__name__), "handlers", [StopAtSecondLine()])
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        with RewardSet([reward]) as reward_set, pytest.raises(Stop):
            reward_set.score(ROWS)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert f"The reward {reward.__name__!r} has not returned after" in caplog.text
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_a_reward_can_limit_its_own_time_with_an_alarm():
    def give_up(*_):
        raise TimeoutError

    def limited(solution_str, ground_truth):
        previous = signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(60)
        except TimeoutError:
            return -1
        finally:
            signal.signal(signal.SIGALRM, previous)

    assert RewardSet([limited]).score(ROWS).total.tolist() == [-1, -1]


SPAWNING = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
{}

def grade(text):
    return POINTS * int(text)

def reward(completions):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
        return list(executor.map(grade, completions))
"""


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("in_package", [False, True])
@pytest.mark.slow
def test_namesakes_that_spawn_processes_each_score_by_their_own_code(tmp_path, in_package, pool):
    rewards = []
    for points in (1, 10):
        folder = tmp_path / str(points) / f"graders_{in_package}_{pool}"
        folder.mkdir(parents=True)
        if in_package:
            (folder / "__init__.py").touch()
        (folder / "scale.py").write_text(f"POINTS = {points}")
        statement = f"from {'.' if in_package else ''}scale import POINTS"
        (folder / "json.py").write_text(SPAWNING.format(statement))
        rewards.append(f"{folder}/json.py:reward,pool={pool}")
    with RewardSet(rewards, timeout_seconds=120, workers=1) as reward_set:
        assert reward_set.score(ROWS[:1]).values.tolist() == [[2, 20]]

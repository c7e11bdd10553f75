"""ARPO's task selection and replay."""

import itertools
import json

import numpy as np
import pytest

from grpox.core.batch import Batch
from grpox.core.errors import UserError
from grpox.core.rollouts import POOL
from grpox.methods.arpo import has_failed, outcomes
from grpox.methods.catalog.registry import resolve
from tests.episodes import games
from tests.methods.support import NAN, Script, close, collect, transformed, with_scores


class OneTask(Script):
    """Every group is of task 0. A row's tokens are 10 * its group's number + its place."""

    made = 0

    def _next(self, indices):
        batch = super()._next([0] * len(indices))
        for own in batch.tokens:
            self.made += 1
            own[:, 0] = 10 * self.made + np.arange(len(own))
        return batch


def replay(name="arpo", **settings):
    return resolve(name, {"task_selection": {"enabled": False}, "replay": settings})


def stored(script):
    return [row["tokens"][0] for row in script.memory["replay"].get("0", ())]


def test_the_worked_example():
    class Penalised(OneTask):
        def inner(self, count):
            batch = with_scores(super().inner(count), auxiliary=[0, 0, -1, 0])
            weights = np.float32([1, 0.5])
            return batch.replace(reward_weights=weights, rewards=batch.scores @ weights)

    script = Penalised([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    without, _, replayed = (collect(replay(), script, 1) for _ in range(3))
    close(transformed(replay(), without).advantages, [[0.5, 0.5, -1.5, 0.5]], 5e-5)
    close(replayed.rewards, [[1, 0, -0.5, 0]])
    close(transformed(replay(), replayed).advantages, [[1.3908, -0.1987, -0.9934, -0.1987]], 5e-5)
    assert replayed.tokens[0, :, 0].tolist() == [21, 31, 32, 33]
    assert resolve("arpo").settings()["clip"] == {"eps_low": 0.2, "eps_high": 0.3}


@pytest.mark.parametrize(
    ("y", "failed"),
    [
        ([0, 0, 0, 0], True),
        ([0.15, 0.15, 0.1], True),
        ([0.25, 0.25], False),
        ([1, 0, 0, 0, 0, 0, 0, 0], False),
        ([0, 0.08], False),  # The sample std is 0.057, and the population's 0.04.
        ([NAN, 0], True),
        ([NAN, NAN], False),
    ],
)
def test_a_group_fails_on_its_known_outcomes(y, failed):
    assert has_failed(np.array(y), max_mean=0.2, max_std=0.05) == failed


def test_a_partial_outcome_leaves_out_penalties_and_crashes():
    batch = with_scores(Batch.from_rewards([0.4, NAN, 0.9]), auxiliary=[-1, -1, 0])
    found = outcomes(batch.replace(valid=np.array([[True, True, False]])))
    np.testing.assert_allclose(found, [[0.4, NAN, NAN]])


def test_the_buffer_keeps_the_latest_fresh_successes_and_is_drawn_from_evenly():
    script = OneTask(itertools.chain([[1, 0.1], [1, 1], [0, 0.2]], itertools.repeat([0, 0])))
    method = replay(capacity=3)
    collect(method, script, 2)
    before = script.memory["replay"]
    collect(method, script, 1)
    assert (
        stored(script) == [20, 21, 31]
        and len(before["0"]) == 3
        and before["0"][0]["tokens"] == [10]
    )
    script.memory = json.loads(json.dumps(script.memory))
    drawn, counts = np.unique(collect(method, script, 300).tokens[:, 0, 0], return_counts=True)
    assert drawn.tolist() == stored(script) == [20, 21, 31] and counts.min() > 70


def test_a_task_gets_only_its_own_successes():
    script = Script([[1, 1], [0, 0]])
    batches = [collect(replay(), script, 1) for _ in range(2)]
    assert not batches[1].rewards.any() and script.logs["replay/failed_share"] == 1


def test_replay_comes_before_dynamic_sampling():
    script = OneTask([[1, 1], [0, 0]])
    batch = collect(replay("arpo+dynamic_sampling"), script, 1)
    assert batch.tokens[0, 1, 0] == 21 and batch.rewards.tolist() == [[1, 0]]


def selection(**settings):
    return resolve("arpo", {"task_selection": settings})


def test_selection_keeps_what_is_solved_within_the_attempts_and_runs_once():
    first = [[0, 1], [0, 0], [0, 0], [NAN, 0], [0.1, 0], [0, 0]]
    second = [[0, 1], [1, 0], [0, 0], [0, 0], [0.5, 0]]  # Only one attempt is left.
    script = Script(itertools.chain(first, second, itertools.repeat([1, 0])))
    collect(selection(attempts=3), script, 4)
    script.probe = None
    collect(selection(attempts=3), script, 4)
    assert script.memory[POOL] == [0, 2, 5] and not script.warnings


def test_selection_says_what_it_leaves_untried_and_keeps_all_if_none_is_solved():
    script = Script(itertools.repeat([0, 0]))
    collect(selection(candidates=4), script, 4)
    assert len(script.memory[POOL]) == 4
    assert "4 of the 6" in script.warnings[0] and "solved none" in script.warnings[1]


@pytest.mark.parametrize(("part", "name"), [("replay", "capacity"), ("task_selection", "attempts")])
def test_a_bad_setting_is_named(part, name):
    with pytest.raises(UserError, match=f"method.{part}.{name}"):
        resolve("arpo", {part: {name: -1}})


@pytest.mark.slow
def test_in_a_run_replays_are_scored_afresh_stay_out_of_metrics_and_survive_a_resume(tmp_path):
    lucky = [True]

    class Fickle(games.Parity):
        def reset(self, answer):
            self.easy = lucky[0] and answer in ("2", "20")
            return super().reset(answer)

        def step(self, reply):
            observation, reward, done = super().step(reply)
            return observation, reward * self.easy, done, not self.easy

    own = {"environment.name": Fickle, "method": "arpo"}
    first = games.train(tmp_path, own, steps=1).metrics[0]
    assert first["task_selection/tasks"] == 2 and first["rewards/action_format/mean"] == 0
    assert first["replay/stored"] == 16 * first["accuracy"] > 0
    lucky[0] = False
    last = games.train(tmp_path, own, steps=2).metrics[1]
    assert (last["accuracy"], last["reward"], last["replay/replayed_share"]) == (0, -0.5, 1)
    assert last["replay/stored"] == first["replay/stored"] and last["frac_zero_advantage"] == 0
    assert last["sampling/sampling_logp_difference/max"] < 1e-4

"""Stale and partial rollouts in whole runs."""

import re
import shutil
import threading

import numpy as np
import pytest

import grpox
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.episodes import games
from tests.requirements import ROOT

STALE = {"sampler.staleness": 1}
# A decode span has 16 tokens, so only rows that are longer can be cut short.
PARTIAL = {"sampler": {"partial_rollouts": True, "max_new_tokens": 40, "stop": tuple("0123456789")}}
EPISODES = {
    "environment": {"name": f"{games.__file__}:Silent", "turn_tokens": 4},
    "sampler.max_new_tokens": 32,
}
PATIENCE = 30  # Seconds after which a test that waits for another thread has failed.


def column(run, name):
    return [row[name] for row in run.metrics]


def completions(run, step=None):
    rows = RunFolder(run.workdir).read("completions")
    return [(row["prompt"], row["completion"]) for row in rows if step in (None, row["step"])]


def assert_same_run(run, expected):
    assert support.untimed(run.metrics) == support.untimed(expected.metrics)
    logs = [RunFolder(one.workdir).read("completions") for one in (run, expected)]
    assert logs[0] == logs[1]
    weights = [support.saved_weights(one.workdir) for one in (run, expected)]
    support.assert_trees_close(*weights, tolerance=0)


def test_a_batch_comes_from_the_weights_of_so_many_steps_before(tmp_path):
    stale = support.train(tmp_path / "stale", {"sampler.staleness": 2, "steps": 4})
    untrained = support.train(tmp_path / "untrained", {"optimizer.learning_rate": 0, "steps": 4})

    assert column(stale, "sampling/staleness") == [0, 1, 2, 2]
    assert column(untrained, "sampling/staleness") == [0, 0, 0, 0]
    is_untrained = [completions(stale, n) == completions(untrained, n) for n in (1, 2, 3, 4)]
    assert is_untrained == [True, True, True, False]
    # With one update a step, only a ratio to older weights can reach the clip.
    assert [share > 0 for share in column(stale, "clip_ratio/region_mean")] == [0, 1, 1, 1]


def test_a_reward_waits_while_the_step_before_is_trained(tmp_path):
    trained = [threading.Event() for _ in range(4)]

    class Note(grpox.Callback):
        def on_step(self, step):
            trained[step.number].set()

    def late(completion_ids, trainer_state, **_):
        if trainer_state.global_step and trainer_state.max_steps == 3:  # Not in the first trial.
            assert trained[trainer_state.global_step].wait(PATIENCE)
        return support.odd_first_token(completion_ids)

    def prompt(completion_ids, **_):
        return support.odd_first_token(completion_ids)

    runs = [
        support.train(
            tmp_path / name, STALE, reward=grpox.Reward(reward, name="r"), callbacks=notes
        )
        for name, reward, notes in (("late", late, [Note()]), ("prompt", prompt, []))
    ]
    assert_same_run(*runs)


@pytest.mark.slow
def test_the_next_batch_is_sampled_while_environments_wait(tmp_path):
    later_batch_has_replied, resets = threading.Event(), []

    class Waiting:
        """The episodes of the second batch end only once one of the third has been sampled."""

        def reset(self, batch):
            self.batch = batch
            return ">"

        def step(self, reply):
            resets.append(self.batch)
            if self.batch == 3:
                later_batch_has_replied.set()
            has_overlapped = self.batch != 2 or later_batch_has_replied.wait(PATIENCE)
            return "", float(has_overlapped), True

    rows = [{"prompt": f"{n}+{n}=", "batch": 0} for n in range(10, 22)]
    settings = EPISODES | STALE | {"environment": {"name": Waiting, "turn_tokens": 4}}
    first = support.train(tmp_path / "order", settings, data=rows, reward="environment")
    batch_of = {prompt: n for n in (1, 2, 3) for prompt, _ in completions(first, n)}
    rows = [row | {"batch": batch_of[row["prompt"]]} for row in rows]

    run = support.train(tmp_path / "run", settings, data=rows, reward="environment")

    assert column(run, "reward") == [1, 1, 1] and set(resets) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "changes",
    [
        STALE,
        {"sampler.staleness": 2, "method": "dapo"},
        PARTIAL,
        PARTIAL | {"sampler.staleness": 2, "method": "scalerl"},
        EPISODES | STALE,
    ],
    ids=["stale", "collector", "partial", "scalerl", "episodes"],
)
@pytest.mark.slow
def test_a_run_that_fails_or_ends_with_rollouts_in_flight_resumes_exactly(changes, tmp_path):
    failing = {3}

    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step + 1 in failing:
            raise KeyError("the judge is away")
        return support.odd_first_token(completion_ids)

    def train(name, steps):
        return support.train(tmp_path / name, changes, reward=reward, steps=steps)

    with pytest.raises((KeyError, grpox.UserError), match="the judge is away"):
        train("broken", 5)
    failing.clear()
    assert list((tmp_path / "broken/checkpoints").iterdir())
    train("broken", 3)
    whole = train("whole", 5)
    assert_same_run(train("broken", 5), whole)
    assert max(column(whole, "sampling/staleness")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [STALE, STALE | {"method": "dapo", "model.lora_rank": 4}],
    ids=["grpo", "dapo with an adapter"],
)
def test_a_sampler_on_a_device_of_its_own_gives_the_same_run(changes, tmp_path):
    support.train(tmp_path / "apart", changes | {"mesh.sampler": 1, "steps": 2})
    apart = support.train(tmp_path / "apart", changes | {"mesh.sampler": 1, "steps": 4})
    assert_same_run(apart, support.train(tmp_path / "shared", changes | {"steps": 4}))


@pytest.mark.slow
def test_carried_rows_keep_the_log_probs_of_their_tokens(tmp_path):
    """Weights that never change give every ratio 1, so a clip of 0.1% must cut nothing."""
    changes = PARTIAL | {"optimizer.learning_rate": 0, "method.clip.eps_low": 1e-3, "steps": 4}
    run = support.train(tmp_path, changes | {"method.clip.eps_high": 1e-3})
    assert all(0 < age < 2 for age in column(run, "sampling/staleness")[1:])
    assert column(run, "clip_ratio/region_mean") == [0] * 4 and all(column(run, "grad_norm"))


class Chooser(grpox.Collector):
    def collect(self, count, inner, rollouts):
        return rollouts.sample(rollouts.next_prompts(count))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (PARTIAL | {"environment": EPISODES["environment"]}, "the episodes of .*games.py:Silent"),
        (PARTIAL | {"method": grpox.Method("mine", (Chooser(),))}, "the collector chooser"),
        (PARTIAL | {"model.replay_routes": True}, "replay_routes .* sampler.partial_rollouts"),
        (STALE | {"model.replay_routes": True}, "replay_routes .* sampler.staleness"),
        (STALE | {"data": support.PREFERENCES, "method": "dpo"}, "leave out sampler.staleness"),
        (STALE | {"mesh.sampler": 4}, "leaves none of the 4 devices"),
        ({"mesh.sampler": 1}, "needs sampler.staleness"),
        ({"sampler.staleness": -1}, "sampler.staleness"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(grpox.UserError, match=message):
        support.train(tmp_path / "run", changes)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_clip_is_not_called_idle_when_rollouts_are_stale(capsys):
    for staleness in (0, 1):
        grpox.check(support.QUICK, method="cispo", sampler={"staleness": staleness})
        assert ("never take effect" in capsys.readouterr().err) == (staleness == 0)


@pytest.mark.slow
def test_the_correction_in_the_docs_masks_only_stale_tokens(tmp_path):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/stale-rollouts.md").read_text(), re.S
    )
    assert len(code.splitlines()) <= 25
    (tmp_path / "band.py").write_text(code)
    method = {"name": f"{tmp_path}/band.py:RatioBand", "ratio_band": {"high": 1.05}}
    run = support.train(tmp_path / "run", STALE | {"method": method})
    first, *later = column(run, "ratio_band/masked_share")
    assert first == 0 and all(0 < share < 1 for share in later)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stale", "stale_collector"])
def test_a_stored_checkpoint_of_version_2_trains_on_its_rollouts(name, tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/format_2.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = grpox.train(workdir=name, steps=5)
    # Only what the checkpoint holds can have been drawn before its own weights, of version 2.
    oldest = np.arange(5) - column(run, "sampling/staleness/max")
    assert (oldest[2:] < 2).all()

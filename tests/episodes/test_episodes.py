"""Episodes in the loop: what is trained on, the cache, limits, and failing environments."""

import asyncio
import itertools
import re
import threading

import numpy as np
import pytest

import grpox
from grpox.core.batch import OBSERVED
from grpox.core.example import Example
from grpox.core.parts import Collector, Need
from grpox.environments.instance import Instance
from grpox.environments.pool import Pool
from grpox.environments.tools import read_calls
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.rollouts.episodes import _solution
from grpox.rollouts.transcript import spans
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.api.test_every_method import SMALL
from tests.episodes import games
from tests.requirements import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

SEEN, COUNT = [], itertools.count()


class Watch(Collector):
    order = 1000

    def collect(self, count, inner, rollouts):
        SEEN.append(inner(count))
        return SEEN[-1]


def watched(workdir, changes=None, method="grpo", **settings):
    SEEN.clear()
    own = {"name": [method, Watch]} | SMALL.get(method, {})
    return games.train(workdir, changes, method=own, **settings), list(SEEN)


def stretches(batch, cell):
    own = spans(*(x[cell][: batch.lengths[cell]] for x in (batch.tokens, batch.extras[OBSERVED])))
    decode = support.source().tokenizer.decode
    return [(observed, decode(ids, skip_special_tokens=True)) for observed, ids in own]


def test_only_replies_are_trained_on_and_they_keep_their_ids_and_cache(tmp_path):
    run, batches = watched(tmp_path)
    for batch in batches:
        inside = np.arange(32) < batch.lengths[..., None]
        assert (batch.loss_mask == inside & ~batch.extras[OBSERVED]).all()
        for cell in np.ndindex(4, 4):
            own, game = stretches(batch, cell), games.Parity()
            assert own[0] == (True, game.reset(support.ROWS[batch.prompt_index[cell[0]]]["answer"]))
            results = [game.step(text) for _, text in own[1::2]]
            assert [text for _, text in own[2::2]] == [result[0] for result in results[:-1]]
            assert results[-1][1:] == (batch.rewards[cell], True)
    for row, batch in zip(run.metrics, batches, strict=True):
        # The training pass runs whole episodes, so this checks the cache between turns.
        assert row["sampling/sampling_logp_difference/max"] < 1e-4 and row["grad_norm"] > 0
        assert row["sampled_tokens"] == batch.loss_mask.sum() and 1 < row["episodes/turns"] < 3
    logged = RunFolder(run.workdir).read("completions")[0]["completion"]
    assert [m["role"] for m in logged[:3]] == ["user", "assistant", "user"]


def _text_methods():
    other = {Need.FLOW, Need.EXACT_KL, Need.EXPECTED_REWARDS}
    return [name for name in RECIPES if not resolve(name).needs() & other]


@pytest.mark.parametrize("method", _text_methods())
def test_every_token_method_trains_on_episodes(method, tmp_path, monkeypatch):
    from grpox.training.learner import Learner

    def note(self, state, batch, *rest, **keywords):
        SEEN.append(batch)
        return learn(self, state, batch, *rest, **keywords)

    learn = Learner.learn
    monkeypatch.setattr(Learner, "learn", note)
    SEEN.clear()
    own = {"name": method} | SMALL.get(method, {})
    own |= {"selective_rehearsal": {"rows": 2, "pool": 4}} if "rehearsal" in method else {}
    given = {"data": support.CALL_ROWS, "reward": "environment"} if method == "toolrl" else {}
    if method == "distill":
        given["teacher"] = "tiny"
    run = games.train(tmp_path, {"log.tensorboard": False}, method=own, steps=1, **given)
    (batch,) = SEEN
    assert not (batch.loss_mask & batch.extras[OBSERVED]).any()
    assert run.metrics[0].get("sampling/sampling_logp_difference/max", 0) < 1e-4
    assert run.metrics[0]["grad_norm"] > 0 or method == "training_free_grpo"
    for cell in map(tuple, np.argwhere(batch.loss_mask.any(-1))):
        observations = [text for observed, text in stretches(batch, cell) if observed][1:]
        assert re.fullmatch(r"\[\d+\]", stretches(batch, cell)[0][1])
        assert all(f"<{turn}>".startswith(text) for turn, text in enumerate(observations, 1))


def test_a_resume_is_exact_after_a_warm_start_on_scripted_episodes(tmp_path):
    own = {
        "warm_start": {"steps": 2, "rows": 4},
        "eval": {"data": support.ROWS, "limit": 4, "samples": 4},
    }
    whole = games.train(tmp_path / "whole", own, steps=4)
    games.train(tmp_path / "parts", own, steps=2)
    parts = games.train(tmp_path / "parts", own, steps=4)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    assert parts.evaluations[-1] == whole.evaluations[-1]
    first = RunFolder(whole.workdir / "warm_start").read("metrics")[0]
    assert first["trained_tokens"] == 4 * len("ab$abc$")
    with pytest.raises(grpox.UserError, match=r"environment\.max_turns was 8"):
        games.train(tmp_path / "parts", own | {"environment.max_turns": 2}, steps=5)
    with pytest.raises(grpox.UserError, match=r"environment\.name was .*Parity.* now .*Silent"):
        games.train(tmp_path / "parts", own | {"environment.name": games.Silent}, steps=5)


class Endless(games.Parity):
    def step(self, reply):
        return "." * 6, 0.25


@pytest.mark.parametrize(("turns", "most"), [(2, 2), (50, 5)])
def test_turns_and_tokens_are_limited(turns, most, tmp_path):
    own = {"environment": {"name": Endless, "max_turns": turns}}
    _, (batch,) = watched(tmp_path, own, steps=1)
    assert (
        not batch.finished.any() and 0.5 <= batch.rewards.min() <= batch.rewards.max() <= most / 4
    )
    assert batch.loss_mask[*np.indices((4, 4)), batch.lengths - 1].all()


def flaky(failure, every):
    count, made, closed = itertools.count(1), [], []

    class Flaky(games.Parity):
        def __init__(self):
            made.append(self)

        def step(self, reply):
            if not self.replies and len(made) <= 16 and next(count) % every == 0:
                failure()
            return super().step(reply)

        def close(self):
            closed.append(self)

    return Flaky, made, closed


@pytest.mark.parametrize("hangs", [False, True])
def test_a_crash_or_a_hang_is_retried_and_changes_nothing(hangs, tmp_path):
    release = threading.Event()
    kind, made, closed = flaky(release.wait if hangs else lambda: 1 / 0, 9)
    run = games.train(
        tmp_path / "flaky", {"environment": {"name": kind, "timeout_seconds": 2}}, steps=1
    )
    release.set()
    assert support.untimed(run.metrics) == support.untimed(
        games.train(tmp_path / "sound", steps=1).metrics
    )
    assert len(made) > 16 and sorted(map(id, made)) == sorted(map(id, closed))


class Fragile(games.Parity):
    def step(self, reply):
        if len(self.replies) == 1 and len(reply) == 4:
            raise OSError("The browser is gone.")
        return super().step(reply)


def test_an_episode_that_keeps_crashing_is_masked_and_not_scored(tmp_path, capsys):
    run, (batch,) = watched(tmp_path, {"environment.name": Fragile}, steps=1)
    lost = ~batch.valid
    assert 0 < lost.mean() == run.metrics[0]["episodes/crashed"] < 1
    assert np.isnan(batch.rewards[lost]).all() and not batch.loss_mask[lost].any()
    assert run.metrics[0]["reward"] == pytest.approx(batch.rewards[~lost].mean())
    assert capsys.readouterr().err.count("OSError: The browser is gone.") == 1


def test_episodes_run_side_by_side_up_to_the_limit(tmp_path):
    meeting, threads = threading.Barrier(8, timeout=30), set()

    class Meeting(games.Parity):
        def step(self, reply):
            threads.add(threading.get_ident())
            return "", meeting.wait() % 2, True

    run = games.train(tmp_path, {"environment": {"name": Meeting, "parallel": 8}}, steps=1)
    assert run.metrics[0]["reward"] == 0.5 and len(threads) == 8


def test_rewards_see_the_messages_and_the_environments(tmp_path, capsys):
    def agrees(completions, environments, **_):
        said = [[m["content"] for m in own if m["role"] == "assistant"] for own in completions]
        return [float(own == game.replies) for own, game in zip(said, environments, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": "1+1="}], "answer": "2"}]
    own = broken(
        __init__=lambda self: setattr(self, "replies", []), reset=lambda self: self.replies.clear()
    )
    run = games.train(
        tmp_path, own | {"environment.parallel": 8}, reward=agrees, data=rows, steps=1
    )
    assert run.metrics[0]["reward"] == 1
    assert "The environment's rewards are not used" in capsys.readouterr().err


def test_a_won_episode_is_finished_even_if_its_reply_was_cut(tmp_path):
    _, (batch,) = watched(tmp_path, broken(step=lambda self, reply: ("", 1, True)), steps=1)
    assert batch.finished.all()


def test_a_stop_string_that_began_in_the_observation_ends_no_reply(tmp_path):
    stops = [f"]{chr(code)}" for code in range(32, 127)]
    run = games.train(tmp_path, {"sampler.stop": stops}, steps=1)
    logged = RunFolder(run.workdir).read("completions")
    assert all(len(row["completion"]) >= 3 for row in logged)
    assert np.mean([len(row["completion"][1]["content"]) for row in logged]) > 3


def test_one_broken_row_stops_no_run(tmp_path):
    own = broken(step=lambda self, reply: ("", len(reply) % 2 + 1 / (self.answer != "20"), True))
    own["environment.name"].reset = lambda self, answer: setattr(self, "answer", answer)
    run = games.train(tmp_path, own | {"batch.prompts": 1, "batch.group_size": 16}, steps=6)
    assert sorted(row["episodes/crashed"] for row in run.metrics) == [0] * 5 + [1]


def test_instances_are_closed_if_stuck_in_an_async_step_or_still_being_made():
    closed, making, made = [], threading.Event(), threading.Event()

    class Stuck(games.Parity):
        async def step(self, reply):
            await asyncio.sleep(3600)

        async def close(self):
            closed.append(self)

    def slowly():
        making.set()
        made.wait()
        return Instance(Stuck, ())

    pool = Pool(lambda: Instance(Stuck, ()), 1.0, 0)
    pool.call("reset", {0: {"answer": "1"}})
    assert "no answer in 1 s" in pool.call("step", {0: "a"})[0].cause
    pool.close()
    pool = Pool(slowly, 0.01, 0)
    pool.call("reset", {0: {"answer": "1"}})
    making.wait()
    threading.Timer(0.1, made.set).start()
    pool.close()
    assert len(closed) == 2


def test_demonstrations_in_messages_keep_their_calls():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "It is 2."}]
    first, second = _solution(Example("?", columns={"completion": turns}))
    assert read_calls(first) == [("add", {"a": 1})] and second == "It is 2."


def test_the_docs_example_trains(tmp_path):
    (source,) = blocks(ROOT / "docs/environments.md", "python")
    (tmp_path / "guess.py").write_text(source)
    assert len([line for line in source.splitlines() if line.strip()]) <= 32
    quick = {k: support.QUICK[k] for k in ("model", "batch", "mesh", "log")}
    run = grpox.train(
        tmp_path / "guess.py", workdir=tmp_path / "run", steps=2, eval={"limit": 16}, **quick
    )
    assert run.evaluations[0]["eval_accuracy"] > 0.3 and run.metrics[0]["episodes/turns"] > 1


def broken(**methods):
    return {"environment.name": type("Broken", (games.Parity,), methods)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment.name": "browser"}, "environment 'browser'"),
        ({"environment.name": games.Parity()}, "Give its class"),
        ({"environment.options.size": 3}, r"does not take environment.options \[.size.\]"),
        ({"environment.name": lambda: 3}, "int needs a method reset"),
        ({"environment.name": None, "reward": "environment"}, "scores episodes"),
        (broken(reset=lambda self, seed: ""), "missing.*'seed'.*columns are: answer, prompt"),
        (broken(reset=lambda self: 1 / 0), "row 1: the environment fails. ZeroDivisionError"),
        (broken(reset=lambda self: ("a", {})), "must return text or None"),
        (broken(reset=lambda self: "a" * 40), "takes 40 tokens.*Raise sampler.max_new_tokens"),
        (broken(step=lambda self, reply: "next"), r"returns \(observation, reward, done\)"),
        (broken(step=lambda self, reply: ("", float("nan"))), "finite number"),
        (broken(step=lambda self, reply: ("", 0, True, {"info": 1})), "and a flag"),
        (
            broken(reset=lambda self: games.Parity.reset(self, next(COUNT) % 97))
            | {"method": "spo"},
            "other observations",
        ),
        (broken(step=lambda self, reply: self.typo), "failed in every episode. AttributeError"),
    ],
)
def test_mistakes_are_named(changes, message, tmp_path):
    with pytest.raises(grpox.UserError, match=re.compile(message, re.S)):
        games.train(tmp_path, changes)

"""The search and the added seeds of whole sweeps, whose runs write made-up logs."""

import json

import pytest

import grpox
from grpox.analysis import comparison
from grpox.analysis.sweep_folder import SweepFolder, failure_file, last_evaluation
from grpox.config import resolve
from grpox.sweeps import jobs
from tests.analysis.support import write_run

BASE = {"data": "sorting", "warm_start.steps": 0, "log.quiet": True}
SPEC = {"base": BASE, "arms": ["grpo", "rloo"]}


class Lab:
    """Stands in for training. `score` takes a run's method, seed and learning rate."""

    def __init__(self, folder):
        self.folder, self.trained, self.score = folder, [], None

    def sweep(self, shard="0/1", **changes):
        self.trained.clear()
        return grpox.sweep(SPEC | changes, workdir=self.folder, shard=shard, workers=1)

    def finish(self, job):
        if not last_evaluation(job.folder):
            config = resolve.resolve(job.settings)
            method, rate = config.method["name"], config.optimizer.learning_rate
            self.trained.append((method, config.seed, rate))
            score = self.score(method, config.seed, rate)
            if score is None:
                return jobs.Outcome(failure="Out of memory.")
            settings = {"optimizer.learning_rate": rate}
            write_run(job.folder.path, {0: 0.1, 1: score}, seed=config.seed, settings=settings)
            failure_file(job.folder).unlink(missing_ok=True)
        return jobs.Outcome()

    def seeds(self, method):
        return sorted({seed for name, seed, _ in self.trained if name == method})

    def compared_rates(self):
        return {rate for _, seed, rate in self.trained if seed < 100}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    monkeypatch.setattr(jobs, "_finish", lab.finish)
    monkeypatch.setattr("grpox.runs.resume.has_progress", lambda run: run.exists())
    monkeypatch.setattr(comparison, "paper_figures", lambda *_: {})
    return lab


def unstable(method, seed, rate):
    """The rate 0.2 is the best on every seed but one."""
    if rate == 0.2:
        return 0.3 if seed == 1001 else 0.8
    return 0.6


SEARCH = {"arms": ["grpo"], "seeds": 1, "learning_rates": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("changes", "search_seeds", "rate"),
    [
        ({}, [1000, 1001, 1002], 0.1),
        ({"search_seed": 700}, [700], 0.2),
        ({"search_seeds": 2}, [1000, 1001], 0.1),
        ({"search_seeds": [500, 600]}, [500, 600], 0.2),
    ],
)
def test_the_search_tries_every_seed_and_prefers_the_stable_rate(lab, changes, search_seeds, rate):
    lab.score = unstable
    lab.sweep(**SEARCH | changes)
    assert lab.seeds("grpo") == [0, *search_seeds] and lab.compared_rates() == {rate}


def test_a_sweep_of_format_1_keeps_its_search_seed_and_its_rate(lab):
    lab.score = unstable
    lab.sweep(**SEARCH, search_seed=1000)
    record = json.loads((lab.folder / "sweep.json").read_text())
    older = {key: record[key] for key in ("seeds", "sets", "arms")} | {"format_version": 1}
    (lab.folder / "sweep.json").write_text(json.dumps(older))

    lab.sweep(**SEARCH | {"seeds": 2})
    assert lab.trained == [("grpo", 1, 0.2)]
    found = lab.sweep(**SEARCH | {"seeds": 3, "search_seeds": 3})
    assert lab.seeds("grpo") == [2, 1001, 1002] and lab.compared_rates() == {0.2}
    assert "keeps the learning rate 0.2" in found.summary() and "prefers 0.1" in found.summary()
    with pytest.raises(grpox.UserError, match="List the earlier ones first"):
        lab.sweep(**SEARCH, search_seeds=[7, 1000])


def test_an_arm_without_validation_scores_fails_and_says_why(lab):
    lab.score = lambda *_: {"eval_reward": None}
    assert "No learning rate has a validation score" in lab.sweep(**SEARCH).failures["grpo", 0]


def noisy(method, seed, rate):
    """RLOO gains 0.1. On the first five seeds, its gains have a standard deviation of 0.01."""
    if method == "rloo":
        return 0.6 + 0.01 * [-1, -1, 0, 1, 1][seed % 5]
    return 0.5


def test_seeds_are_added_to_an_arm_and_its_baseline_once(lab):
    lab.score = noisy
    found = lab.sweep(detect=0.01, margin=0.05)
    # (2.999 + 1.533)^2 = 20.5, from a table of t with 4 degrees of freedom.
    assert lab.seeds("grpo") == lab.seeds("rloo") == list(range(21))
    verdict = found.verdicts["rloo"]
    assert (verdict.verdict, verdict.seeds, verdict.as_good) == ("better", 21, True)
    assert verdict.high - verdict.difference == pytest.approx(0.02999 / 21**0.5, rel=1e-3)
    assert lab.sweep(detect=0.01, margin=0.05).rows == found.rows and not lab.trained
    assert grpox.report(lab.folder).verdicts == found.verdicts
    assert "hold only approximately" in grpox.report(lab.folder, baseline="rloo").summary()


def test_a_quiet_arm_gets_no_more_seeds_and_a_noisy_one_stops_at_the_limit(lab):
    lab.score = noisy
    found = lab.sweep(arms=["grpo", "rloo", "dapo"], detect=0.01, max_seeds=7, shard="1/2")
    assert [len(lab.seeds(method)) for method in ("grpo", "rloo", "dapo")] == [7, 7, 5]
    assert "The seeds of rloo reached `max_seeds`" in found.summary() and not found.pending


def test_there_is_no_verdict_until_every_added_seed_has_a_result(lab):
    lab.score = lambda method, seed, rate: None if seed == 6 else noisy(method, seed, rate)
    found = lab.sweep(detect=0.015)
    assert not found.verdicts and set(found.failures) == {("grpo", 6), ("rloo", 6)}
    assert "1 of the 10 seeds that it needs have no result" in found.summary()
    lab.score = noisy
    assert lab.sweep(detect=0.015).verdicts["rloo"].seeds == 10 and lab.seeds("rloo") == [6]
    SweepFolder(lab.folder).run("rloo", 8).log_path("eval_metrics").unlink()
    assert grpox.report(lab.folder).pending == [("rloo", 8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"metric": "own/x", "better": "lower"}, "Unknown held-out"), ({"margin": 2}, "Write 0.02")],
)
def test_a_criterion_that_does_not_suit_the_logs_stops_the_sweep_after_one_run(
    lab, changes, message
):
    lab.score = noisy
    with pytest.raises(grpox.UserError, match=message):
        lab.sweep(**changes)
    assert len(lab.trained) == 1

"""Runs a sweep in stages: warm starts, searches for learning rates, compared runs, added seeds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from grpox.analysis.findings import Findings
from grpox.analysis.rate_search import choose_rate, has_choice, is_at_edge
from grpox.analysis.sweep_folder import SweepFolder, learning_rate_of
from grpox.config.criterion import needs_a_run_to_check
from grpox.config.sweep import SweepSpec
from grpox.models import tiny
from grpox.runs import resume
from grpox.runs.progress import Progress
from grpox.sweeps.arm_jobs import compared_job, search_jobs, warm_start_job
from grpox.sweeps.arms import CheckedArm, check_arm
from grpox.sweeps.jobs import Job, Runner
from grpox.sweeps.record import claim_folder, with_stored_defaults
from grpox.sweeps.workers import count_workers

T = TypeVar("T")
ArmAndSeed = tuple[str, int]
_NO_RATE = "No learning rate has a validation score on every seed of the search."


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """Trains the runs that are compared.

    Attributes:
        arms: by name.
        rates: the learning rate of each arm that has searched for one.
        blocked: by arm, why it cannot train.
    """

    folder: SweepFolder
    runner: Runner
    arms: Mapping[str, CheckedArm]
    rates: Mapping[str, float]
    blocked: Mapping[str, str]

    def finish(self, title: str, runs: Sequence[ArmAndSeed]) -> None:
        """Brings these runs to their end, or notes why they have failed."""
        jobs = []
        for name, seed in runs:
            job = compared_job(self.folder, self.arms[name], seed, self.rates.get(name))
            if name in self.blocked:
                self.runner.note_failure(job, self.blocked[name])
            else:
                jobs.append(job)
        self.runner.finish(title, jobs)


def run_sweep(
    sweep: SweepSpec, folder: SweepFolder, shard: int, shards: int, workers: int | None
) -> None:
    """Finishes one shard's part of the sweep. A job that fails is noted, and stops no other.

    Args:
        sweep: the arms and seeds.
        folder: the sweep's folder, which all shards share.
        shard: this shard's index, from 0.
        shards: how many there are.
        workers: how many processes train side by side; None to choose by the model and devices.
    """
    arms = [check_arm(with_stored_defaults(arm, folder), sweep) for arm in sweep.arms]
    quiet = arms[0].config.log.quiet
    progress = Progress(quiet)
    is_small = all(arm.config.model.name == tiny.NAME and not arm.config.model.flow for arm in arms)
    workers = count_workers(workers, [arm.spec.settings for arm in arms], is_small, progress.warn)
    search_seeds = claim_folder(folder, arms, sweep)

    # Runs go seed by seed, so that an unfinished sweep already has pairs to compare.
    runs = [(arm.name, seed) for seed in sweep.seeds for arm in arms]
    if sweep.reserve_seeds:
        # The next stage depends on every run of this one, so a shard cannot leave after its part.
        runs = _own_part_first(runs + _added_runs(folder, sweep), shard, shards)
    elif sweep.seeds:  # A sweep without seeds only searches, and does so for all arms.
        runs = runs[shard::shards]
        by_name = {arm.name: arm for arm in arms}
        arms = [by_name[name] for name in dict.fromkeys(name for name, _ in runs)]

    with Runner(workers, progress, show_running=not quiet) as runner:
        warm_starts = {arm.name: [job] for arm in arms if (job := warm_start_job(folder, arm))}
        blocked = _finish_stage(runner, "Warm starts", warm_starts, shard, shards)

        searching = [arm for arm in arms if arm.spec.learning_rates and arm.name not in blocked]
        searches = {
            arm.name: search_jobs(folder, arm, sweep.validation, search_seeds) for arm in searching
        }
        blocked |= _finish_stage(runner, "Search", searches, shard, shards)
        rates = {}
        for arm in (arm for arm in searching if arm.name not in blocked):
            scores = folder.search(arm.name, arm.spec.learning_rates, len(search_seeds))
            if has_choice(scores):
                rates[arm.name] = _rate_of(folder, arm.name, sweep.seeds, scores, progress)
            else:
                blocked[arm.name] = _NO_RATE

        trainer = _Trainer(folder, runner, {arm.name: arm for arm in arms}, rates, blocked)
        if needs_a_run_to_check(sweep.criterion):
            trainer.finish("First run", runs[:1])
            Findings(
                folder.arms(), sweep.criterion
            )  # Stops if the criterion does not suit the run.
        trainer.finish("Runs", runs)
        if sweep.reserve_seeds:
            _add_seeds(trainer, set(runs), shard, shards)


def _finish_stage(
    runner: Runner, title: str, jobs_by_arm: Mapping[str, Sequence[Job]], shard: int, shards: int
) -> dict[str, str]:
    """Finishes jobs that the arms' runs depend on. Returns why an arm cannot go on, by its name."""
    distinct = {job.label: job for jobs in jobs_by_arm.values() for job in jobs}
    failures = runner.finish(title, _own_part_first(list(distinct.values()), shard, shards))
    return {
        name: f"{job.label} failed: {failures[job.label]}"
        for name, jobs in jobs_by_arm.items()
        for job in jobs
        if job.label in failures
    }


def _own_part_first(items: Sequence[T], shard: int, shards: int) -> list[T]:
    """Work that every shard needs, in an order with which the shards begin on different parts."""
    return [item for offset in range(shards) for item in items[(shard + offset) % shards :: shards]]


def _rate_of(
    folder: SweepFolder,
    arm: str,
    seeds: Sequence[int],
    scores: Mapping[float, Sequence[float]],
    progress: Progress,
) -> float:
    """The searched rate with which the arm's runs have begun, or else the search's choice."""
    best = choose_rate(scores)
    if is_at_edge(scores):
        progress.warn(f"{arm}: the best learning rate, {best:g}, is at the search's edge.")
    for run in (folder.run(arm, seed) for seed in seeds):
        if resume.has_progress(run) and learning_rate_of(run) in scores:
            return learning_rate_of(run)
    return best


def _added_runs(folder: SweepFolder, sweep: SweepSpec) -> list[ArmAndSeed]:
    """The added runs that have ended or failed. They may need another evaluation or attempt."""
    arms = folder.arms()
    return [
        (arm.name, seed)
        for seed in sweep.reserve_seeds
        for arm in arms
        if seed in arm.runs or seed in arm.missing
    ]


def _add_seeds(trainer: _Trainer, tried: set[ArmAndSeed], shard: int, shards: int) -> None:
    """Trains the runs that the comparisons ask for, until they ask for none that is untried."""
    folder = trainer.folder
    while True:
        findings = Findings(folder.arms(), folder.criterion(), folder.seed_plan())
        wanted = sorted(set(findings.pending) - tried, key=lambda run: (run[1], run[0]))
        if not wanted:
            return
        trainer.finish("Added seeds", _own_part_first(wanted, shard, shards))
        tried = tried | set(wanted)

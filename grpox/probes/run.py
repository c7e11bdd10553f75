"""Finishes the arms of several probes, in this process or in workers."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import pebble

from grpox.config.resolve import Tree
from grpox.core.errors import Interrupted, UserError
from grpox.probes.arms import METHOD, Arm, baseline_arm, make_arm
from grpox.probes.folder import ProbeFolder, read_trial
from grpox.probes.probe import Probe
from grpox.probes.registry import find_probe
from grpox.probes.trials import ArmRuns, RefusedError, count_missing, finish_arm
from grpox.runs.progress import Progress
from grpox.sweeps.workers import worker_pool

_EMBEDDED_RUN_SECONDS = 4.0  # On one core, with its share of warm starts and compiling.


@dataclasses.dataclass(frozen=True)
class Job:
    """One arm of one probe. If it holds only names and numbers, a worker can be given it.

    Attributes:
        probe: a built-in's name, FILE.py:NAME or a `Probe`.
        overrides: fields of the probe that are changed, such as its seeds.
        shared: settings that change for all arms, such as the model.
        arm: `METHOD`, or the name of a baseline.
        method: for `METHOD`, the `method` section of its settings.
    """

    probe: Any
    overrides: dict[str, Any]
    shared: Tree
    arm: str
    method: Tree | None = None

    def open(self) -> tuple[Probe, Arm]:
        probe = dataclasses.replace(find_probe(self.probe), **self.overrides)
        if self.arm == METHOD:
            return probe, make_arm(probe, self.shared, {"method": self.method})
        return probe, baseline_arm(probe, self.shared, self.arm)


def finish_jobs(
    jobs: Sequence[Job], folder: ProbeFolder, workers: int, progress: Progress
) -> list[ArmRuns | str]:
    """Each job's runs. For a method that its probe refuses, the message stands in their place."""
    opened = [job.open() for job in jobs]
    missing = [count_missing(probe, arm, folder) for probe, arm in opened]
    unfinished = [index for index, count in enumerate(missing) if count]
    outcomes: dict[int, ArmRuns | str] = {}
    if unfinished:
        progress.say(_announcement(opened, missing, folder, workers))
        with progress.phase("Probes, arms finished", 0, len(unfinished)):
            for index, outcome in _outcomes(jobs, unfinished, folder, workers):
                outcomes[index] = outcome
                progress.advance(len(outcomes), {})
    return [outcomes.get(index) or _finish(job, folder) for index, job in enumerate(jobs)]


def _announcement(
    opened: Sequence[tuple[Probe, Arm]], missing: Sequence[int], folder: ProbeFolder, workers: int
) -> str:
    """How many runs are to be made, and how long that should take."""
    runs = f"{sum(missing)} runs are to be made"
    resuming = "If it is stopped, the same command goes on from there."
    kept = [read_trial(path) for _, arm in opened for path in folder.trials(arm.key)]
    if kept:
        seconds = statistics.fmean(trial.seconds for trial in kept if trial)
    elif all(arm.is_embedded for _, arm in opened):
        seconds = _EMBEDDED_RUN_SECONDS
    else:
        return f"{runs}. No run of this model has been timed yet. {resuming}"
    minutes = max(1, round(sum(missing) * seconds / workers / 60))
    return f"{runs}, in about {minutes} min. {resuming}"


def _outcomes(
    jobs: Sequence[Job], indices: Sequence[int], folder: ProbeFolder, workers: int
) -> Iterator[tuple[int, ArmRuns | str]]:
    """Runs the jobs at these indices, and yields each as it ends."""
    if workers == 1:
        yield from ((index, _finish(jobs[index], folder)) for index in indices)
        return
    pool = worker_pool(workers, isolated=True)
    try:
        futures: dict[Any, int] = {pool.schedule(_finish, [jobs[i], folder]): i for i in indices}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except (pebble.ProcessExpired, BrokenProcessPool) as error:
        raise UserError(
            f"A worker died ({error}). Is memory short? The same command goes on from here."
        ) from None
    finally:
        pool.stop()
        pool.join()


def _finish(job: Job, folder: ProbeFolder) -> ArmRuns | str:
    probe, arm = job.open()
    try:
        return finish_arm(probe, arm, folder)
    except Interrupted as stop:
        message = "Stopped. The finished runs are kept, and the same command goes on from them."
        raise Interrupted(stop.number, message) from None
    except UserError as error:
        if job.arm == METHOD and isinstance(error, RefusedError):
            return str(error)
        raise UserError(f"Probe {probe.name}, {job.arm}: {error}") from None

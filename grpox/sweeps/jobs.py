"""Brings many runs to their end, in this process or in workers. One's failure stops no other."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any

import pebble

from grpox.analysis.sweep_folder import failure_file, last_evaluation, last_step
from grpox.build.launch import build_and_download, launch
from grpox.build.record import make_record, with_folders_hashes
from grpox.build.run import build_run
from grpox.build.settings import training_config
from grpox.build.spec import RunSpec
from grpox.config.resolve import Tree
from grpox.core.user_calls import failure_message
from grpox.runs import resume
from grpox.runs.checkpoints import saved_steps
from grpox.runs.progress import Progress
from grpox.runs.run_folder import RunFolder
from grpox.runtime import compilation, terminal
from grpox.runtime.files import replacing
from grpox.runtime.locks import locked
from grpox.runtime.output import printable
from grpox.sweeps.running import describe_run
from grpox.sweeps.workers import worker_pool

if TYPE_CHECKING:  # Rich is imported only on a terminal.
    from rich.console import RenderableType

_SECONDS_TO_SAVE = 120  # How long the workers may take to save their runs after Ctrl-C.


@dataclasses.dataclass(frozen=True)
class Job:
    """A run: its name in messages, its folder and its settings."""

    label: str
    folder: RunFolder
    settings: Tree


@dataclasses.dataclass
class Outcome:
    """How a job went: the message with which it failed, if it did, and its warnings."""

    failure: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)


class Runner(contextlib.ExitStack):
    """Runs jobs. Its processes last from job to job, and so do their compiled programs.

    With `show_running`, a terminal has a line for each job that is under way.
    """

    def __init__(self, workers: int, progress: Progress, show_running: bool = False) -> None:
        super().__init__()
        self._show_running = show_running
        self._unfinished: tuple[Job, ...] = ()  # One value, since another thread draws it.
        self._progress = progress
        self._workers = workers
        self._pool: pebble.ProcessPool | None = None
        if workers > 1:
            self._pool = worker_pool(workers, isolated=False)
            self.callback(self._pool.join)
            self.callback(self._pool.stop)

    def finish(self, title: str, jobs: Sequence[Job]) -> dict[str, str]:
        """Runs what is not finished, and returns the message of each job that failed, by label."""
        if not jobs:
            return {}
        progress, failures = self._progress, {}
        self._unfinished = tuple(job for job in jobs if not last_evaluation(job.folder))
        with contextlib.ExitStack() as shown:
            shown.enter_context(progress.phase(title, len(jobs) - len(self._unfinished), len(jobs)))
            if self._show_running:
                shown.enter_context(terminal.status("Training", above=self._draw_running))
            for job, outcome in self._outcomes(jobs):
                # Without the seed or rate in it, a warning that an arm's runs share shows once.
                origin = job.label.rpartition(", ")[0] or job.label
                for warning in outcome.warnings:
                    progress.warn(f"{origin}: {warning}")
                if outcome.failure:
                    failures[job.label] = outcome.failure
                    self.note_failure(job, outcome.failure)
                others = tuple(other for other in self._unfinished if other is not job)
                if len(others) < len(self._unfinished):
                    self._unfinished = others
                    progress.advance(len(jobs) - len(others), {})
        return failures

    def note_failure(self, job: Job, message: str) -> None:
        """Warns that the job has failed, and keeps the message for the report."""
        self._progress.warn(f"{job.label} failed: {message}")
        with locked(job.folder.path), replacing(failure_file(job.folder)) as file:
            file.write(message.encode(errors="backslashreplace"))

    def _draw_running(self) -> "RenderableType":
        """A line for each job that is under way. Workers take the jobs in their order."""
        from rich.console import Group
        from rich.text import Text

        running = self._unfinished[: self._workers]
        lines = (printable(f"  {job.label}: {describe_run(job.folder)}") for job in running)
        return Group(*(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))

    def _outcomes(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        """Runs the jobs, and yields each as it ends."""
        if self._pool is None:
            yield from ((job, _finish(job)) for job in jobs)
            return
        futures: dict[Any, Job] = {self._pool.schedule(_finish, [job]): job for job in jobs}
        try:
            for future in as_completed(futures):
                yield futures[future], _outcome(future)
        except KeyboardInterrupt:
            # Ctrl-C reaches the workers too, and stopping the pool would cut their saving short.
            # Workers take jobs in order, and pebble marks one as running only some time after.
            unfinished = [future for future in futures if not future.done()]
            for future in unfinished[self._workers :]:
                future.cancel()
            wait(unfinished[: self._workers], _SECONDS_TO_SAVE)
            raise


def _outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except (pebble.ProcessExpired, BrokenProcessPool) as error:
        return Outcome(failure=f"Its process died ({error}). Is memory short?")


class _WarningCollector(Progress):
    """Shows nothing, and keeps the warnings in a job's outcome."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(quiet=True)
        self._outcome = outcome

    def warn(self, text: str) -> None:
        self._outcome.warnings.append(text)


def _finish(job: Job) -> Outcome:
    """Starts or resumes the job's run, unless it has ended already."""
    outcome = Outcome()
    progress, folder = _WarningCollector(outcome), job.folder
    try:
        with (
            locked(job.folder.path),
            compilation.explaining_memory(),
            contextlib.ExitStack() as resources,
        ):
            config = training_config(job.settings, {}, folder)
            spec = build_and_download(
                lambda: build_run(config, resources, progress.warn), resources
            )
            if not _is_finished(spec, folder, progress):
                launch(spec, folder, progress)
            failure_file(folder).unlink(missing_ok=True)
    except Exception as error:
        outcome.failure = failure_message(error)
    return outcome


def _is_finished(spec: RunSpec, folder: RunFolder, progress: Progress) -> bool:
    """Whether the run has saved its last step, and has been evaluated on the current sets."""
    last = last_step(folder, vars(spec.config))
    if last not in saved_steps(folder.path / "checkpoints"):
        return False
    record = with_folders_hashes(make_record(spec), spec, folder)
    resume.refuse_changes(folder, record, progress.warn)
    if record["evaluation_sha256"] != folder.read_record()["evaluation_sha256"]:
        return False
    return not spec.eval_tasks or last_evaluation(folder) is not None

"""`grpox.train`."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from grpox.api import resume, runtime
from grpox.api.experiment import Experiment
from grpox.api.run import run
from grpox.config import resolve
from grpox.training.logs import check_wandb
from grpox.training.progress import Progress
from grpox.training.run_folder import RunFolder

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        workdir: its folder.
        metrics: the rows of metrics.jsonl.
        evaluations: the `eval_` metrics of each evaluation, with its `step`.
    """

    workdir: Path
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(config: Any = None, *, workdir: PathLike | None = None, **settings: Any) -> Run:
    """Trains, or resumes the run in `workdir`. With no arguments, runs the embedded default.

    Args:
        config: a ConfigDict, a dictionary with nested or dotted keys, or a config file.
        workdir: the run's folder; by default a new one under `runs/`.
        **settings: `model`, `data`, `reward`, `method`, `steps` and `seed`, as names or Python
            objects, or whole sections such as `batch={"prompts": 4}`. They win over `config`.

    Raises:
        UserError: for a mistake in settings, files or functions, before training where possible.
    """
    folder = RunFolder(workdir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    experiment, progress = prepare(config, settings, folder)
    with experiment, runtime.explaining_memory():
        prompts, rows = experiment.config.batch.prompts, experiment.config.batch.group_size
        progress.say(
            f"{experiment.method.name} on {experiment.model.source.name}, in {folder.path}\n"
            f"A step is {prompts} prompts x {rows} = {prompts * rows} completions."
        )
        run(experiment, folder, progress)
    return Run(folder.path, folder.read("metrics"), folder.read("eval_metrics"))


def prepare(
    config: Any, settings: dict[str, Any], folder: RunFolder | None
) -> tuple[Experiment, Progress]:
    """The checked experiment that `train`'s arguments describe."""
    given = resolve.merge(resolve.read(config), resolve.read(settings))
    if folder and folder.exists():
        given = resume.with_stored(given, folder)
    resolved = resolve.resolve(given)
    if resolved.log.wandb_project:
        check_wandb()
    progress = Progress(resolved.log.quiet)
    return Experiment(resolved, progress.warn), progress

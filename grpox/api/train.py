"""`grpox.train`."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from grpox.build.launch import build_and_download, launch, open_progress
from grpox.build.run import build_run
from grpox.build.settings import training_config
from grpox.runs.run_folder import RunFolder
from grpox.runtime import compilation, hosts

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
        **settings: `model`, `flow`, `data`, `reward`, `environment`, `tools`, `method`, `steps`,
            `epochs`, `callbacks` and `seed`, as names or Python objects, or whole sections such as
            `batch={"prompts": 4}`. They win over `config`.

    Raises:
        UserError: for a mistake in settings, files or functions, before training where possible.
    """
    folder = RunFolder(workdir or new_workdir())
    resolved = hosts.on_every_process(lambda: training_config(config, settings, folder))
    progress = hosts.on_every_process(lambda: open_progress(resolved))
    with (
        progress.status("Loading the model and the data"),
        contextlib.ExitStack() as resources,
        compilation.explaining_memory(),
    ):
        spec = build_and_download(lambda: build_run(resolved, resources, progress.warn), resources)
        backbone, prompts, rows = spec.backbone, spec.workload.prompts, spec.workload.group_size
        progress.say(
            f"{spec.learner.method.name} on {backbone.model.name}, in {folder.location}\n"
            f"Devices: {backbone.context.hardware}, with {backbone.mesh.size} in use.\n"
            f"A step is {prompts} prompts x {rows} = {prompts * rows} completions."
        )
        launch(spec, folder, progress)
    return read_run(folder)


def read_run(folder: RunFolder) -> Run:
    """The finished run in a folder. The first process reads it, and every process gets it."""
    read = hosts.on_leader(folder.read)
    return Run(folder.workdir, read("metrics"), read("eval_metrics"))


@hosts.on_leader
def new_workdir() -> str:
    """A new folder's name under `runs/`, which is the same on every process."""
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"

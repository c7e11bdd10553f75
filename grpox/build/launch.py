"""Starts or resumes a run in its folder."""

import contextlib
from collections.abc import Callable
from typing import Any

from grpox.analysis.report import write_run_report
from grpox.analysis.run_name import name_of
from grpox.build.language import lora_settings
from grpox.build.record import make_record, with_folders_hashes
from grpox.build.spec import RunSpec
from grpox.build.training import run_loop
from grpox.config.schema import Config
from grpox.core.errors import UserError, refusing_exit, require
from grpox.runs import dashboards, resume
from grpox.runs.checkpoints import saved_steps
from grpox.runs.logs import check_wandb, forget_evaluations
from grpox.runs.progress import Progress
from grpox.runs.recording import Reporting
from grpox.runs.run_folder import RunFolder
from grpox.runtime import activity, hosts
from grpox.runtime.files import writing
from grpox.training.callbacks import Callback


def open_progress(config: Config) -> Progress:
    """Where a run's messages go. Also checks that its dashboards are installed."""
    if config.log.wandb_project:
        check_wandb()
    dashboards.check_installed(config.log)
    return Progress(config.log.quiet or not hosts.is_leader())


def build_and_download(build: Callable[[], RunSpec], resources: contextlib.ExitStack) -> RunSpec:
    """Calls `build` on every process, and then downloads the model's weights if it must.

    A hub model's config.json may tie an output head that its weights hold separately. That shows
    only after the download, and the run is then built anew. `build` must use `resources`.
    """
    spec = hosts.on_every_process(build)
    with activity.doing("Downloading the model"):
        needs_reopening = any(hosts.all_gather(spec.backbone.model.needs_reopening))
    if needs_reopening:
        resources.close()
        spec = hosts.on_every_process(build)
    return spec


def launch(spec: RunSpec, folder: RunFolder, progress: Progress) -> None:
    """Trains to the configured step, from the folder's last checkpoint if it has one."""
    record = hosts.on_every_process(lambda: make_record(spec))
    hosts.on_every_process(lambda: resume.refuse_differences(record))
    record = with_folders_hashes(record, spec, folder)
    with refusing_exit(), contextlib.ExitStack() as stack:
        _claim(spec, folder, record, stack)
        unseen = f"{folder.location} is not there. All processes must see the same --workdir."
        hosts.on_every_process(lambda: require(folder.is_visible(), unseen))
        if hosts.is_leader():
            stack.callback(folder.upload)
            stack.push(lambda failure, *_: _write_report(folder, has_failed=failure is not None))
        watchers: list[Callback] = []  # The first process alone has any.
        hosts.on_leader(lambda: watchers.extend(_open_watchers(spec, folder, progress, stack)))()
        with activity.doing("Loading the weights"):
            run_loop(spec, folder, progress, record, watchers)


@hosts.on_leader
def _claim(
    spec: RunSpec, folder: RunFolder, record: dict[str, Any], stack: contextlib.ExitStack
) -> None:
    """Locks the folder until `stack` closes, and writes what describes the run."""
    backbone = spec.backbone
    stack.enter_context(folder.lock())
    resume.refuse_changes(folder, record, backbone.context.warn)
    if not resume.has_progress(folder):
        for stale in (folder.store / "best", folder.store / "model"):
            if stale.exists():
                stale.rmtree()
    elif folder.read_record()["evaluation_sha256"] != record["evaluation_sha256"]:
        forget_evaluations(folder, max(saved_steps(folder.store / "checkpoints"), default=0))
    folder.write_record(record)

    # The model's description is written only once, since a failed rewrite would spoil a good copy.
    if backbone.model.source and not (folder.path / "model").exists():
        has_adapter = lora_settings(spec.config.model).rank > 0
        with writing(folder.path):
            backbone.model.describe_in(folder.path / "model", backbone.format.jinja, has_adapter)
    folder.upload()


def _open_watchers(
    spec: RunSpec, folder: RunFolder, progress: Progress, stack: contextlib.ExitStack
) -> list[Callback]:
    """The callbacks that keep the run's page and its dashboards current, until `stack` closes."""
    title = name_of(folder).title
    return [
        Reporting(lambda: _write_report(folder, has_failed=False)),
        *dashboards.open_dashboards(spec.config.log, folder, title, stack, progress.warn),
    ]


def _write_report(folder: RunFolder, has_failed: bool) -> None:
    """Writes the report. If that fails too, as on a full disk, the first failure is shown."""
    try:
        with activity.doing("Writing the report"):
            write_run_report(folder)
    except (UserError, OSError):
        if not has_failed:
            raise

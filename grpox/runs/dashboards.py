"""The callbacks that send a run's metrics to Trackio and to MLflow."""

import contextlib
import dataclasses
import importlib.util
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from grpox.config.resolve import flatten
from grpox.config.schema import LogConfig
from grpox.core.errors import UserError, require
from grpox.runs.run_folder import DASHBOARD_ID, RunFolder
from grpox.runtime.files import replacing
from grpox.runtime.redaction import redact
from grpox.training.callbacks import Callback, FinishedStep

Send = Callable[[int, dict[str, float]], None]  # Takes a step's number and its metrics.

_MLFLOW_ID_TAG = "grpox_id"
_MLFLOW_NAME_CHARACTERS = 250
_MLFLOW_VALUE_CHARACTERS = 6000


@dataclasses.dataclass(frozen=True)
class _Run:
    """A run as a dashboard knows it. Its `id` stays the same when it is resumed."""

    project: str
    title: str
    id: str
    config: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Dashboard(Callback):
    """Sends each step's finite metrics. A dashboard that fails does not end the run."""

    name: str
    send: Send
    warn: Callable[[str], None]

    def on_log(self, step: FinishedStep) -> None:
        metrics = step.metrics | step.eval_metrics
        finite = {key: float(value) for key, value in metrics.items() if math.isfinite(value)}
        if not finite:  # As for the step that a run resumes from.
            return
        try:
            self.send(step.number, finite)
        except Exception as error:
            self.warn(
                f"{self.name} did not take a step's metrics ({type(error).__name__}). The run goes "
                "on, and metrics.jsonl has them all."
            )


def check_installed(log: LogConfig) -> None:
    """Stops if a dashboard that the settings ask for is not installed."""
    for name, setting, _ in _wanted(log):
        package = importlib.util.find_spec(name.lower())
        require(
            package and package.origin,  # A folder of that name has no origin.
            f"log.{setting} is set, but {name} is not installed. "
            f'Run `pip install ".[{name.lower()}]"`, or leave the setting empty.',
        )


def open_dashboards(
    log: LogConfig,
    folder: RunFolder,
    title: str,
    resources: contextlib.ExitStack,
    warn: Callable[[str], None],
) -> list[Callback]:
    """Starts or resumes the run on each dashboard that is set, until `resources` closes."""
    check_installed(log)
    callbacks: list[Callback] = []
    for name, setting, opened in _wanted(log):
        config = flatten(folder.read_record()["config"])
        run = _Run(getattr(log, setting), title, _dashboard_id(folder), config)
        try:
            send = resources.enter_context(opened(run, warn))
        except Exception as error:
            raise UserError(
                f"{name} did not start: {redact(str(error))}\n"
                f"Mend that, or leave log.{setting} empty."
            ) from None
        callbacks.append(Dashboard(name, send, warn))
    return callbacks


def _wanted(log: LogConfig) -> list[tuple[str, str, Any]]:
    """The name, the setting and the opening function of each dashboard that is asked for."""
    known = [("Trackio", "trackio_project", _trackio), ("MLflow", "mlflow_experiment", _mlflow)]
    return [(name, setting, opened) for name, setting, opened in known if getattr(log, setting)]


def _dashboard_id(folder: RunFolder) -> str:
    path = folder.path / DASHBOARD_ID
    if not path.exists():
        with replacing(path) as file:
            file.write(secrets.token_hex(4).encode())
    return path.read_text().strip()


@contextlib.contextmanager
def _trackio(run: _Run, warn: Callable[[str], None]) -> Iterator[Send]:
    import trackio

    session = trackio.init(
        run.project,
        name=f"{run.title} ({run.id})",  # Trackio finds a run by its name.
        config=dict(run.config),
        resume="allow",
        embed=False,
        capture_console=False,  # The console may show secrets.
    )
    try:
        yield lambda step, metrics: session.log(metrics, step=step)
    finally:
        trackio.finish()


@contextlib.contextmanager
def _mlflow(run: _Run, warn: Callable[[str], None]) -> Iterator[Send]:
    """Uses a client of its own, so that the user's code may have an active run of MLflow's."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    client = MlflowClient()
    run_id = _find_or_create_mlflow_run(client, run)

    def send(step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time.time())
        rows = [Metric(_mlflow_name(key), value, now, step) for key, value in metrics.items()]
        client.log_batch(run_id, rows)

    status = "FAILED"
    try:
        yield send
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        try:
            client.set_terminated(run_id, status)
        except Exception as error:
            warn(f"MLflow could not be told that the run has ended ({type(error).__name__}).")


def _find_or_create_mlflow_run(client: Any, run: _Run) -> str:
    """MLflow's id of the run. Its parameters cannot be changed, so they are those of its start."""
    from mlflow.entities import Param
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(run.project) is None:
        with contextlib.suppress(MlflowException):  # Another run of a sweep may have been quicker.
            client.create_experiment(run.project)
    experiment = client.get_experiment_by_name(run.project)
    require(experiment, f"the experiment {run.project!r} cannot be created.")
    has_id = f"tags.{_MLFLOW_ID_TAG} = '{run.id}'"
    if earlier := client.search_runs([experiment.experiment_id], has_id):
        client.update_run(earlier[0].info.run_id, status="RUNNING")
        return earlier[0].info.run_id
    created = client.create_run(
        experiment.experiment_id, tags={_MLFLOW_ID_TAG: run.id}, run_name=run.title
    )
    params = [
        Param(_mlflow_name(key), str(value)[:_MLFLOW_VALUE_CHARACTERS])
        for key, value in run.config.items()
    ]
    client.log_batch(created.info.run_id, params=params)
    return created.info.run_id


def _mlflow_name(name: str) -> str:
    """A name in the characters that MLflow allows: `pass@8[math]` becomes `pass_at_8.math`."""
    spelled = name.replace("@", "_at_").replace("[", ".").removesuffix("]")
    allowed = re.sub(r"[^\w./ -]", "_", spelled)[:_MLFLOW_NAME_CHARACTERS]
    # A name must also be a plain relative path.
    return "/".join(part if part.strip(".") else f"{part}_" for part in allowed.split("/"))

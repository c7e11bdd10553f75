"""Trackio and MLflow, with their real libraries and local stores."""

import contextlib
import importlib.util
import types

import pytest

import grpox
from grpox.config.schema import LogConfig
from grpox.runs.dashboards import Dashboard, open_dashboards
from grpox.runs.run_folder import RunFolder
from tests import requirements, support


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Trackio's storage and MLflow's client. Trackio reads its folder's name as it is imported."""
    stores = tmp_path_factory.mktemp("stores")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
            patch.delenv(name, raising=False)
        for name in ("MLFLOW_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
            patch.setenv(name, "true")
        patch.setenv("TRACKIO_DIR", str(stores / "trackio"))
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{stores}/mlflow.db")
        patch.chdir(stores)
        storage = requirements.module("trackio.sqlite_storage")
        patch.setattr(storage, "TRACKIO_DIR", stores / "trackio")  # TRL may have imported it.
        yield storage.SQLiteStorage, requirements.module("mlflow").MlflowClient()


def step(number, **metrics):
    return types.SimpleNamespace(number=number, metrics=metrics, eval_metrics={})


def mlflow_runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


@pytest.mark.slow
def test_a_resumed_run_goes_on_as_the_same_run_on_both(libraries, tmp_path):
    trackio, mlflow = libraries
    settings = {"log.trackio_project": "study", "log.mlflow_experiment": "study"}
    settings |= {"eval.data": support.ROWS, "eval.rewards": ["exact_match"]}
    settings["prompt.chat_template_kwargs"] = {"api_key": "hunter2"}
    support.train(tmp_path / "first", settings, steps=1)
    run = support.train(tmp_path / "first", settings, steps=2)
    rewards = [(row["step"], pytest.approx(row["reward"])) for row in run.metrics]

    [name] = trackio.get_runs("study")
    rows = trackio.get_logs("study", name)
    assert name.startswith("first (") and rows[0]["step"] == 0 and "eval_test/pass@1" in rows[0]
    assert [(row["step"], row["reward"]) for row in rows[1:]] == rewards
    config = trackio.get_run_config("study", name)
    assert config["batch.prompts"] == 4 and "hunter2" not in str(config)

    [logged] = mlflow_runs(mlflow, "study")
    assert (logged.info.run_name, logged.info.status) == ("first", "FINISHED")
    history = mlflow.get_metric_history(logged.info.run_id, "reward")
    assert [(metric.step, metric.value) for metric in history] == rewards
    assert "eval_test/pass_at_1" in logged.data.metrics
    assert logged.data.params["batch.prompts"] == "4" and "hunter2" not in str(logged.data.params)


@pytest.mark.slow
def test_mlflow_takes_any_name_and_learns_of_a_failure(libraries, tmp_path):
    _, mlflow = libraries
    folder, warnings = RunFolder(tmp_path), []
    folder.write_record({"config": {"seed": 1}})
    log = LogConfig(mlflow_experiment="failing")
    with pytest.raises(ZeroDivisionError), contextlib.ExitStack() as stack:
        [dashboard] = open_dashboards(log, folder, "run", stack, warnings.append)
        metrics = {"reward[a+b]": 1.0, "reward[../x/]": 2.0, "kl": float("nan")}
        dashboard.on_log(step(1, **metrics))
        raise ZeroDivisionError
    [logged] = mlflow_runs(mlflow, "failing")
    assert (logged.info.status, warnings) == ("FAILED", [])
    assert logged.data.metrics["reward.a_b"] == 1 and len(logged.data.metrics) == 2


@pytest.mark.slow
def test_a_store_that_cannot_be_opened_is_explained(libraries, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    folder = RunFolder(tmp_path)
    folder.write_record({"config": {}})
    with pytest.raises(grpox.UserError, match="MLflow did not start"):
        open_dashboards(LogConfig(mlflow_experiment="a"), folder, "", contextlib.ExitStack(), print)


def test_a_dashboard_that_fails_later_only_warns():
    def send(*_):
        raise ConnectionError("https://user:secret@server")

    warnings = []
    Dashboard("MLflow", send, warnings.append).on_log(step(1, reward=1.0))
    [warning] = warnings
    assert "ConnectionError" in warning and "secret" not in warning


@pytest.mark.parametrize("setting", ["trackio_project", "mlflow_experiment"])
def test_a_missing_library_is_named_before_anything_is_loaded(setting, monkeypatch):
    package, find = setting.partition("_")[0], importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == package else find(name, *rest),
    )
    with pytest.raises(grpox.UserError, match=rf"pip install \"\.\[{package}\]"):
        grpox.check(log={setting: "study"})

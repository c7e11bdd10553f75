"""The first release's runs of methods whose defaults have been corrected go on as they began."""

import json
import shutil
from pathlib import Path

import pytest

import grpox
from grpox.build.method import make_method
from grpox.build.settings import training_config
from grpox.config import resolve
from grpox.runs import resume
from grpox.runs.corrected_defaults import with_recorded_defaults
from grpox.runs.run_folder import RunFolder
from tests.regression import cases
from tests.regression.corrected_runs import METHODS, SHARED, SWEEP
from tests.regression.test_numbers import RELEASE, assert_metrics_match

BY_SEQUENCE = {"averaging.mode": "sequence_mean"}
AS_RELEASED = {
    "riskpo": BY_SEQUENCE
    | {"ratio.level": "sequence", "riskpo.quantiles": "tracked", "riskpo.zero_at": "high"}
    | {"riskpo.scale": "none", "riskpo.credit": "equal"},
    "grpo_lead": BY_SEQUENCE | {"lead_reward.looping": None},
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "corrected_runs.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)


def method_settings(config):
    return resolve.flatten(make_method(config, lambda warning: None).settings())


def test_the_archive_holds_no_path_of_a_machine():
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"grpox-fixtures-" in path.read_bytes()]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_stored_run_goes_on_as_in_the_release_however_often_it_is_resumed(method):
    expected = json.loads(Path("expected.json").read_text())[method]
    assert all(row["grad_norm"] > 0 for row in expected)

    grpox.train(workdir=method, steps=3)
    run = grpox.train(SHARED, method=method, workdir=method, steps=4)

    assert_metrics_match(run.metrics[2:], [cases.lasting(row) for row in expected])


@pytest.mark.parametrize("method", AS_RELEASED)
def test_the_first_command_gives_the_released_settings_only_in_its_folder(method):
    def settings_in(folder):
        return method_settings(training_config(SHARED, {"method": method}, RunFolder(folder)))

    assert AS_RELEASED[method].items() <= settings_in(method).items()
    assert not AS_RELEASED[method].items() & settings_in("new").items()


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ({"name": "riskpo", "riskpo.credit": "deviation"}, "credit was 'equal'"),
        ({"name": "grpo"}, "the method was"),
    ],
)
def test_a_stored_run_cannot_be_given_another_method(method, reason):
    with pytest.raises(grpox.UserError, match=reason):
        grpox.train(SHARED, method=method, workdir="riskpo", steps=3)


@pytest.mark.parametrize("method", AS_RELEASED)
def test_a_stored_sweeps_arm_gets_the_settings_that_it_recorded(method):
    recorded = json.loads(Path("sweep/sweep.json").read_text())["arms"][method]["settings"]
    given = resolve.read(SWEEP["base"] | {"method": method})

    config = resolve.resolve(with_recorded_defaults(given, recorded))

    assert AS_RELEASED[method].items() <= method_settings(config).items()
    now = resume.defining_settings(config, make_method(config, lambda warning: None))
    assert all(now[key] == value for key, value in recorded.items() if key.startswith("method"))


@pytest.mark.slow
def test_a_stored_sweep_gives_a_further_seed_the_settings_that_it_recorded():
    seed = 1 + max(json.loads(Path("sweep/sweep.json").read_text())["seeds"])

    comparison = grpox.sweep(SWEEP | {"seeds": seed + 1}, workdir="sweep", workers=1)

    assert not comparison.failures
    for method, released in AS_RELEASED.items():
        config = training_config(None, {}, RunFolder(comparison.runs[method, seed]))
        assert released.items() <= method_settings(config).items()

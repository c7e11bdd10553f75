"""Run folders that the first release wrote, with what it computed when it resumed them."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import grpox
from grpox.build import evaluation
from grpox.engine.interface import Sampling
from tests.regression import cases, stored_runs
from tests.regression.test_numbers import RELEASE, assert_metrics_match


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "runs.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)


def stored_weights(folder):
    return ocp.StandardCheckpointer().restore(Path(folder, "params").absolute())


def test_the_archive_holds_no_path_of_a_machine():
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"grpox-fixtures-" in path.read_bytes()]


@pytest.mark.parametrize("name", stored_runs.RUNS)
@pytest.mark.slow
def test_a_stored_run_goes_on_as_it_did_in_the_release(name, capsys):
    expected = json.loads(Path("expected.json").read_text())[name]

    run = grpox.train(workdir=name, steps=3)

    assert_metrics_match(run.metrics[2:], [cases.lasting(expected)])
    assert "edited" not in capsys.readouterr().err
    if name.startswith("best"):
        assert [row["step"] for row in run.evaluations] == [0, 1, 2, 3]
        assert [path.name for path in Path(name, "best").iterdir()] == ["1"]


def test_the_best_score_outlasts_a_renamed_and_extended_class(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Drawing(Sampling):
        seed: int = 0

    released, made = evaluation.sampling_settings, []

    def sampling_settings(*args):
        made.append(Drawing(**vars(released(*args))))
        return made[-1]

    monkeypatch.setattr(evaluation, "sampling_settings", sampling_settings)
    before = json.loads(Path("best/config.json").read_text())["evaluation_sha256"]

    grpox.train(workdir="best", steps=2)

    assert made
    assert json.loads(Path("best/config.json").read_text())["evaluation_sha256"] == before


def test_the_best_weights_are_exported():
    exported = load_file(grpox.export("best:best", "out") / "model.safetensors")
    best = stored_weights("best/best/1")["embed"]
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], best)
    assert not np.array_equal(best, stored_weights("best/checkpoints/2")["embed"])


def test_a_stored_adapter_is_merged_into_its_base():
    name = "model.layers.0.self_attn.q_proj.weight"
    adapter = stored_weights("lora/checkpoints/2")
    change = 2.0 * adapter["layers:q:lora_a"][0] @ adapter["layers:q:lora_b"][0]  # alpha / rank.
    merged = load_file(grpox.export("lora", "out") / "model.safetensors")[name]
    assert np.abs(change).max() > 1e-4
    np.testing.assert_allclose(
        merged - load_file("base/model.safetensors")[name], change.T, atol=1e-6
    )

"""Folders that an earlier version wrote. Nothing here depends on a CPU's rounding."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import grpox
from grpox.analysis import sweep_folder
from grpox.cli.main import main
from grpox.models import scorer_folder
from grpox.runs import checkpoints, run_folder
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.requirements import ROOT

ARCHIVES = sorted(ROOT.glob("tests/fixtures/format_*.tar.gz"))


@pytest.fixture(
    autouse=True,
    params=[support.slow_unless(path == ARCHIVES[0], path) for path in ARCHIVES],
    ids=lambda path: path.name,
)
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def edit(file, change):
    record = json.loads(Path(file).read_text())
    change(record)
    Path(file).write_text(json.dumps(record))


def test_the_current_format_has_an_archive_without_paths_of_a_machine():
    modules = run_folder, sweep_folder, scorer_folder, checkpoints
    assert len(ARCHIVES) >= max(module.FORMAT_VERSION for module in modules)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files if b"grpox-fixtures-" in path.read_bytes()]


def test_a_run_is_reported_exported_and_resumed(capsys):
    before = RunFolder("run").read("metrics")
    assert main(["report", "run"]) == 0 and "ha_dw" in Path("run/report.html").read_text()

    exported = safetensors.numpy.load_file(grpox.export("run", "out") / "model.safetensors")
    stored = ocp.StandardCheckpointer().restore(Path("run/checkpoints/2/params").absolute())
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], stored["embed"])

    run = grpox.train(workdir="run", steps=3, log={"quiet": False})
    assert "Resuming grpo+ha_dw from step 2" in (said := capsys.readouterr().err)
    assert "Warning" not in said and "warm start" not in said
    assert run.metrics[:2] == before and run.metrics[2]["learning_rate"] == pytest.approx(0.005)


def test_a_record_that_lacks_later_settings_resumes_with_their_defaults_alone():
    def make_older(record):
        del record["config"]["scorer"], record["config"]["sampler"]["top_k"]
        del record["config"]["optimizer"]["options"], record["code"]
        del record["method"]["settings"]["ha_dw"]["min_gain"], record["rewards"][0]["pool"]

    edit("run/config.json", make_older)
    base = json.loads(Path("sweep_spec.json").read_text())["base"]
    same = base | {"warm_start": {"steps": 1, "rows": 4}, "method": "grpo+ha_dw"}
    with pytest.raises(grpox.UserError, match=r"sampler\.top_k was 0 and is now 5"):
        grpox.train(same, workdir="run", sampler={"top_k": 5})
    assert grpox.check(same, workdir="run")["method"] == "grpo+ha_dw"
    assert len(grpox.train(workdir="run", steps=3).metrics) == 3


def test_an_edited_reward_is_named_once_and_the_run_goes_on(capsys):
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace("== 0", "== 1"))
    for steps, count in ((3, 1), (4, 0)):
        assert len(grpox.train(workdir="run", steps=steps).metrics) == steps
        assert capsys.readouterr().err.count("rewards.py has been edited") == count


@pytest.mark.slow
def test_a_sweep_is_reported_and_extended():
    assert [row["arm"] for row in grpox.report("sweep").rows] == ["grpo", "grpo+ha_dw"]
    run = RunFolder("sweep/runs/grpo/seed_0")
    before, spec = run.read("metrics"), json.loads(Path("sweep_spec.json").read_text())
    found = grpox.sweep(spec, workdir="sweep", workers=1, steps=3)
    assert not found.failures and run.read("metrics")[:-1] == before
    assert len(list(Path("sweep/warm_starts").glob("[!.]*"))) == 1


@pytest.mark.slow
def test_a_scorer_is_reported_scores_and_resumes(capsys):
    assert main(["report", "scorer"]) == 0
    Path("texts.csv").write_text("prompt,completion\n312>,123\n312>,x\n")
    capsys.readouterr()
    assert main(["score", "texts.csv", "--reward", "scorer", "--config.mesh.fsdp=1"]) == 0
    chosen, rejected = (json.loads(x)["reward"] for x in capsys.readouterr().out.splitlines())
    assert chosen > rejected
    before = RunFolder("scorer").read("metrics")
    assert grpox.fit(workdir="scorer", steps=3).metrics[:-1] == before


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/config.json", "train --workdir run"),
        ("run/config.json", "report run"),
        ("run/config.json", "export run out"),
        ("run/checkpoints/2/notes/metadata", "export run out"),
        ("sweep/sweep.json", "report sweep"),
        ("scorer/scorer.json", "check --reward scorer"),
    ],
)
def test_a_newer_format_is_refused_by_name(capsys, file, command):
    edit(file, lambda record: record.update(format_version=99))
    assert main(command.split()) == 2
    said = capsys.readouterr().err
    assert file.removesuffix("/notes/metadata") in said and " 99" in said and "Upgrade" in said


def test_exporting_a_damaged_checkpoint_is_explained(capsys):
    shutil.rmtree("run/checkpoints/2/params/ocdbt.process_0")
    assert main(["export", "run", "out"]) == 2
    assert "checkpoints/2 is damaged" in capsys.readouterr().err and not Path("out").exists()

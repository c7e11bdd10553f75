"""Stored sweeps with a search and added seeds. Format 1 is in tests/fixtures."""

import json
import shutil
from pathlib import Path

import pytest

import grpox
from grpox.analysis.sweep_folder import FORMAT_VERSION
from grpox.sweeps import jobs

ARCHIVES = sorted(Path(__file__).resolve().parent.glob("format_*.tar.gz"))


def test_every_format_since_the_first_has_an_archive():
    assert len(ARCHIVES) == FORMAT_VERSION - 1


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_sweep_opens_whole_and_needs_no_training(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files if b"grpox-fixtures-" in path.read_bytes()]
    stored = grpox.report("sweep")
    verdict = stored.verdicts["searched"]
    assert (verdict.verdict, verdict.seeds, verdict.as_good) == ("worse", 4, True)

    monkeypatch.setattr(jobs, "launch", lambda *_: pytest.fail("A finished run trains again."))
    found = grpox.sweep(json.loads(Path("sweep_spec.json").read_text()), workdir="sweep", workers=1)
    assert found.rows == stored.rows and not found.failures

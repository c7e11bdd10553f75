"""Writes format_N.tar.gz here: a sweep with a search and added seeds, for later versions to resume.

    python -m tests.sweeps.make_fixture

Run it when the sweep folder's version is raised, and keep the earlier archives as they are.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import grpox
from grpox.analysis.sweep_folder import FORMAT_VERSION
from tests.fixtures.make import FILES, SHARED, TASK

SWEEP = {
    "base": SHARED | TASK | {"warm_start": {"steps": 0}, "log": {"tensorboard": False}},
    "arms": {"grpo": {}, "searched": {"learning_rates": [0.03, 0.1]}},
    "validation": "prompts.csv",
    "search_seeds": 2,
    "seeds": 3,
    "metric": "entropy",
    "better": "higher",
    "margin": 0.5,
    "detect": 1e-4,
    "max_seeds": 4,
}


def prune(folder: Path) -> None:
    """Removes what no version needs, and the folder's own path, which Orbax notes."""
    sweep = folder / "sweep"
    reports = [
        path for path in sweep.iterdir() if path.name not in ("runs", "search", "sweep.json")
    ]
    for path in [*reports, *sweep.glob("*/**/best"), *sweep.glob("*/**/report.html")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in list(sweep.rglob("*.lock")):
        path.unlink()
    for path in [*sweep.rglob("commit_success.txt"), *sweep.rglob("config.json")]:
        path.write_text(path.read_text().replace(str(folder), "."))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"format_{FORMAT_VERSION}")
    with tempfile.TemporaryDirectory(prefix="grpox-fixtures-") as scratch:
        with contextlib.chdir(scratch):
            for name in ("prompts.csv", "held_out.csv", "rewards.py"):
                Path(name).write_text(FILES[name])
            Path("sweep_spec.json").write_text(json.dumps(SWEEP, indent=1))
            print(grpox.sweep(SWEEP, workdir="sweep", workers=1).summary())
        prune(Path(scratch).resolve())
        print(shutil.make_archive(str(archive), "gztar", scratch))

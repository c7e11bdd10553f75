"""Runs and a sweep of the methods that have been corrected since the first release.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:. python tests/regression/corrected_runs.py ARCHIVE

Each run is stored at step 2. `expected.json` has what the release computes in steps 3 and 4.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import grpox
from tests.regression import stored_runs

SHARED = stored_runs.SHARED
METHODS = ("riskpo", "grpo_lead", "top_entropy")
SWEEP = {
    "base": SHARED | {"eval": {"data": "held_out.csv", "samples": 4}},
    "arms": ["riskpo", "grpo_lead"],
    "seeds": 2,
}


def make() -> None:
    """Fills the current folder, which the runs refer to by relative paths alone."""
    for name, text in stored_runs.FILES.items():
        Path(name).write_text(text)
    expected = {}
    for method in METHODS:
        grpox.train(SHARED, method=method, workdir=method)
        shutil.copytree(method, "continued")
        expected[method] = grpox.train(workdir="continued", steps=4).metrics[2:]
        shutil.rmtree("continued")
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    grpox.sweep(SWEEP, workdir="sweep")
    for path in [*Path().rglob("*.html"), *Path().rglob("*.lock")]:
        path.unlink()
    for path in [*Path().rglob("commit_success.txt"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(str(Path.cwd()), "."))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(prefix="grpox-fixtures-") as folder:
        with contextlib.chdir(folder):
            make()
        shutil.make_archive(str(archive).removesuffix(".tar.gz"), "gztar", folder)

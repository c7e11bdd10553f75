"""`grpox.export`."""

import os
from pathlib import Path

from grpox.analysis.model_card import model_card
from grpox.analysis.sweep_folder import SweepFolder
from grpox.build.export import export_weights
from grpox.build.models import find_run, run_weights
from grpox.build.push import check_repository, upload
from grpox.core.errors import require
from grpox.runs.run_folder import RunFolder
from grpox.runtime.files import replacing


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    adapter_only: bool = False,
    dtype: str = "float32",
    push: str | None = None,
) -> Path:
    """Writes a run's weights as a Transformers checkpoint folder, or a flow's by their paths.

    It uses no accelerator, so it can run beside a training.

    Args:
        run: a run's folder for its last step, or with `:STEP` or `:best` after it.
        out: a folder that does not exist yet, or is empty.
        adapter_only: write a LoRA run's adapter for PEFT, in place of merged weights.
        dtype: `float32` or `bfloat16`, which rounds away much of a short run's change.
        push: also write a model card, and upload the folder to this `OWNER/NAME` on the Hugging
            Face hub. The repository must be new or empty, and a new one is private.
    """
    require("://" not in os.fspath(out), f"Export to a local folder, and copy that to {out}.")
    name, target = os.fspath(run), Path(out).expanduser().absolute()
    if not find_run(name):
        require(
            "://" in name or not SweepFolder(name.removesuffix(":best")).exists(),
            f"{name} is a sweep. Name one of its runs, which are in runs/ARM/seed_N.",
        )
        RunFolder(name).read_record()  # Says why this is no run.
    require(
        dtype in ("float32", "bfloat16"), f"dtype is {dtype!r}, but must be float32 or bfloat16."
    )
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"{target} exists and is not an empty folder. Choose another one, or remove it.",
    )
    if push is None:
        export_weights(name, target, adapter_only, dtype)
    else:
        _export_and_push(name, target, adapter_only, dtype, push)
    return target


def _export_and_push(name: str, target: Path, adapter_only: bool, dtype: str, push: str) -> None:
    run = find_run(name)
    assert run is not None
    folder, label = run
    check_repository(push)
    # A run that is still training may save a later step, which the card would not describe.
    step = int(run_weights(folder, label).identity()["revision"])
    card = model_card(folder, step, adapter_only=adapter_only, is_best=label == "best")
    export_weights(f"{folder.location}:{step}", target, adapter_only, dtype)
    with replacing(target / "README.md") as file:
        file.write(card.encode())
    upload(target, push)

"""`grpox.export`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from safetensors.numpy import save_file

from grpox.analysis.sweep_folder import SweepFolder
from grpox.api.models import find_run, open_model, run_weights
from grpox.api.train import PathLike
from grpox.config.schema import ModelConfig
from grpox.core.errors import require
from grpox.core.files import writing
from grpox.models import lora, saving, sharding
from grpox.training.run_folder import RunFolder


def export(
    run: PathLike, out: PathLike, *, adapter_only: bool = False, dtype: str = "float32"
) -> Path:
    """Writes a run's weights as a Transformers checkpoint folder, or a flow's by their paths.

    Args:
        run: a run's folder for its last step, or with `:STEP` or `:best` after it.
        out: a folder that does not exist yet, or is empty.
        adapter_only: write a LoRA run's adapter for PEFT, in place of merged weights.
        dtype: `float32` or `bfloat16`, which rounds away much of a short run's change.
    """
    require("://" not in os.fspath(out), f"Export to a local folder, and copy that to {out}.")
    name, target = os.fspath(run), Path(out).expanduser().absolute()
    if not (found := find_run(name)):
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
    mesh = sharding.make_mesh((1, jax.device_count(), 1))
    if found and found[0].read_record()["config"]["model"].get("flow"):
        require(not adapter_only, f"{name} is a flow's run, and has no adapter of grpox's.")
        weights = jax.device_get(run_weights(*found).load(mesh))
        with _drafted(target) as draft:
            draft.mkdir()
            save_file({k: v.astype(dtype) for k, v in weights.items()}, draft / "model.safetensors")
        return target
    model = open_model(ModelConfig(name=name))
    adapter = model.load(mesh, lora.is_adapter)
    # One kind of weight at a time, so that the model need not fit in memory.
    parts = (adapter | model.load(mesh, key.__eq__) for key in model.source.arch.shapes)
    require(adapter or not adapter_only, f"{name} trained all weights, so it has no adapter.")
    base = model.run["model"] if model.run else {}
    require(
        base["is_checkpoint"] or not adapter_only,
        f"The adapter's base, {base['name']}, is no Transformers checkpoint. Export it merged.",
    )
    with _drafted(target) as draft:
        if adapter_only:
            saving.save_adapter(
                model.source, adapter, model.lora_scale, base["name"], draft, base["revision"]
            )
        else:
            saving.save_model(model.source, parts, model.lora_scale, draft, dtype)
    return target


@contextlib.contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """A place for a folder that becomes `target` once it is whole."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            yield Path(scratch) / "model"
            (Path(scratch) / "model").replace(target)

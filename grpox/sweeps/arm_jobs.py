"""The jobs of one arm: its warm start, its search for a learning rate, and its compared runs."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpox.analysis.sweep_folder import SweepFolder
from grpox.build.export import export_weights
from grpox.build.models import find_run
from grpox.build.settings import model_from_warm_start
from grpox.config import resolve
from grpox.config.resolve import Tree
from grpox.config.schema import ModelConfig
from grpox.models import tiny
from grpox.runs.checkpoints import saved_steps
from grpox.sweeps.arms import CheckedArm
from grpox.sweeps.jobs import Job
from grpox.sweeps.record import sweep_lock

# The parts of the config on which a warm start depends.
_WARM_START_KEYS = (
    *("seed", "model", "data", "prompt"),
    *("reward", "environment", "warm_start", "mesh"),
)


def warm_start_job(folder: SweepFolder, arm: CheckedArm) -> Job | None:
    """The supervised run that is the arm's base model for all seeds, if it has a warm start.

    Its folder is named by a hash of its settings, so arms with the same warm start share it.
    """
    config = arm.config
    if not config.warm_start.steps:
        return None
    max_tokens = config.warm_start.max_tokens or config.sampler.max_new_tokens
    given = resolve.with_defaults(arm.spec.settings)
    inherited = {key: given[key] for key in _WARM_START_KEYS if key in given}
    changes = {
        "steps": 0,
        "sampler.max_new_tokens": max_tokens,
        "eval.limit": 256,
        "batch.microbatch_rows": config.batch.microbatch_rows,
        "sampler.cache_gigabytes": config.sampler.cache_gigabytes,
    }
    if config.mesh.sampler:  # It inherits the mesh, which is valid only with stale rollouts.
        changes["sampler.staleness"] = config.sampler.staleness
    digest = _warm_start_hash(arm, max_tokens)
    settings = resolve.merge(inherited, resolve.read(changes))
    return Job(f"Warm start {digest}", folder.warm_start(digest), settings)


def search_jobs(
    folder: SweepFolder, arm: CheckedArm, validation: Any, seeds: Sequence[int]
) -> list[Job]:
    """One run for each search seed and learning rate, evaluated on the validation prompts."""
    evaluation = {"data": validation, "split": "validation", "sets": {}, "every": 0}
    jobs = []
    for (repeat, seed), rate in itertools.product(enumerate(seeds), arm.spec.learning_rates):
        settings = _run_settings(folder, arm, seed, rate)
        settings["eval"] = settings.get("eval", {}) | evaluation
        label = f"{arm.name}, learning rate {rate!r} with seed {seed}"
        jobs.append(Job(label, folder.trial(arm.name, rate, repeat), settings))
    return jobs


def compared_job(folder: SweepFolder, arm: CheckedArm, seed: int, rate: float | None) -> Job:
    """One of the runs that are compared. With no `rate`, it has that of the arm's config."""
    settings = _run_settings(folder, arm, seed, rate)
    return Job(f"{arm.name}, seed {seed}", folder.run(arm.name, seed), settings)


def _warm_start_hash(arm: CheckedArm, max_tokens: int) -> str:
    """Defaults are left out, so that a setting added by a later version renames no folder."""
    defaults = resolve.defaults()
    settings = sorted(
        (key, value)
        for key, value in arm.defining_settings.items()
        if key.startswith(_WARM_START_KEYS) and value != defaults.get(key)
    )
    return hashlib.sha256(json.dumps([settings, max_tokens]).encode()).hexdigest()[:12]


def _run_settings(folder: SweepFolder, arm: CheckedArm, seed: int, rate: float | None) -> Tree:
    changes: Tree = {"seed": seed}
    if rate is not None:
        changes["optimizer.learning_rate"] = rate
    if warm_start := warm_start_job(folder, arm):
        changes["model"] = _model_after(folder, warm_start.folder.path, arm.config.model)
        changes["warm_start.steps"] = 0
    return resolve.merge(resolve.with_defaults(arm.spec.settings), resolve.read(changes))


def _model_after(folder: SweepFolder, warm_start: Path, model: ModelConfig) -> Tree:
    """The model settings of a run that goes on from the warm start in this folder."""
    has_adapter = bool(model.lora_rank or model.adapter)
    if has_adapter and model.name != tiny.NAME and not find_run(model.name):
        # The base is a Transformers checkpoint. Runs go on training its adapter, so that none of
        # them has to store the base.
        adapter = warm_start / "adapter"
        with sweep_lock(folder):
            if not adapter.exists() and saved_steps(warm_start / "checkpoints"):
                export_weights(str(warm_start), adapter.absolute(), adapter_only=True)
        from_adapter = {"lora_rank": 0, "lora_alpha": None, "lora_targets": (), "rslora": False}
        return {"adapter": str(adapter), **from_adapter}
    return model_from_warm_start(warm_start, model)

"""`train`, `check`, `evaluate` and `export`."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from grpox.api import memory, resume, runtime
from grpox.api.experiment import Experiment
from grpox.api.models import find_run, open_model
from grpox.api.run import run
from grpox.api.setup import Setup
from grpox.config import resolve
from grpox.config.schema import ModelConfig
from grpox.core.errors import require
from grpox.models import checkpoint_io, lora, sharding
from grpox.training.learner import TrainState
from grpox.training.logs import check_wandb
from grpox.training.progress import Progress
from grpox.training.run_folder import RunFolder, writing

PathLike = str | os.PathLike[str]
# What evaluating a run takes over from its config.
_INHERITED = ("prompt.", "sampler.", "reward.", "data.", "eval.", "batch.", "model.dtype")


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        workdir: its folder.
        metrics: the rows of metrics.jsonl.
        evaluations: the `eval_` metrics of each evaluation, with its `step`.
    """

    workdir: Path
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(config: Any = None, *, workdir: PathLike | None = None, **settings: Any) -> Run:
    """Trains, or resumes the run in `workdir`. With no arguments, runs the embedded default.

    Args:
        config: a ConfigDict, a dictionary with nested or dotted keys, or a config file.
        workdir: the run's folder; by default a new one under `runs/`.
        **settings: `model`, `data`, `reward`, `method`, `steps` and `seed`, as names or Python
            objects, or whole sections such as `batch={"prompts": 4}`. They win over `config`.

    Raises:
        UserError: for a mistake in settings, files or functions, before training where possible.
    """
    folder = RunFolder(workdir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    experiment, progress = _prepare(config, settings, folder)
    with experiment, runtime.explaining_memory():
        prompts, rows = experiment.config.batch.prompts, experiment.config.batch.group_size
        progress.say(
            f"{experiment.method.name} on {experiment.model.source.name}, in {folder.path}\n"
            f"A step is {prompts} prompts x {rows} = {prompts * rows} completions."
        )
        run(experiment, folder, progress)
    return Run(folder.path, folder.read("metrics"), folder.read("eval_metrics"))


def check(
    config: Any = None, *, workdir: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Takes `train`'s arguments, checks everything, and describes the run without starting it."""
    folder = RunFolder(workdir) if workdir else None
    experiment, progress = _prepare(config, settings, folder)
    with experiment:
        if folder and folder.exists():
            resume.refuse_changes(folder, folder.read_record(), resume.make_record(experiment))
        policy, task, batch = experiment.learner.policy, experiment.task, experiment.config.batch
        needed = memory.estimate(policy, experiment.abstract_state, experiment.workload)
        if needed.peak > runtime.device_bytes():
            progress.warn(
                f"This will not fit in a device's memory. {memory.advice(needed, policy)}"
            )
        first = [task.prompts.example(i) for i in range(min(len(task.prompts), 10_000))]
        if unread := task.scorer.unreadable_answers(first):
            listed = "".join(f"\n  {row.origin}: {str(row.answer)[-80:]!r}" for row in unread[:20])
            progress.warn(f"{len(unread)} reference answers cannot be read:{listed}")
        return {
            "method": experiment.method.name,
            "model": {
                "name": experiment.model.source.name,
                "parameters": policy.decoder.arch.size,
                "dtype": policy.decoder.dtype,
                "remat": policy.decoder.remat,
            },
            "rewards": dict(zip(task.scorer.names, task.scorer.roles, strict=True)),
            "batch": vars(batch)
            | {
                "completions": batch.prompts * batch.group_size,
                "microbatch_rows": policy.microbatch_rows,
            },
            "prompt_tokens": task.prompts.length_summary(),
            "evaluation_prompts": {
                name: len(own.prompts) for name, own in experiment.evaluated.items()
            },
            "mesh": dict(policy.mesh.shape),
            "gigabytes_per_device": {
                name: round(size / 1e9, 3)
                for name, size in (
                    vars(needed) | {"peak": needed.peak, "available": runtime.device_bytes()}
                ).items()
            },
            "first_prompt": task.prompts.format.render(first[0], policy.tokenizer),
        }


def evaluate(config: Any = None, **settings: Any) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """pass@k of `model` on `data`, with intervals: the metrics, and every scored completion.

    Takes `train`'s arguments, and reads `eval.samples`, `eval.k` and the other `eval` settings.
    A run as `model` brings its own prompt format, sampler, rewards and evaluation sets.
    """
    given = resolve.merge(resolve.read(config), resolve.read(settings))
    if found := find_run(str(resolve.flatten(given).get("model.name", ""))):
        given = _inherit(given, found[0].read_record())
    resolved = resolve.resolve(given)
    with Setup(resolved, Progress().warn) as setup, runtime.explaining_memory():
        tasks = setup.eval_tasks(resolved.data.source)
        require(tasks, "No prompts are given. Add --data with a file, a hub id or a built-in task.")
        policy = setup.base_policy([task.prompts for task in tasks.values()], setup.lora[1])
        params, frozen = setup.split(setup.model.load_merged(setup.mesh))
        state = TrainState({}, {**frozen, **params}, {}, (), {})
        policy = setup.sized(policy, state, memory.Workload(1, 1, 1))
        return setup.evaluator(policy, tasks)(state.weights, 0)


def export(
    run: PathLike, out: PathLike, *, adapter_only: bool = False, dtype: str = "float32"
) -> Path:
    """Writes a run's weights as a Transformers checkpoint folder.

    Args:
        run: a run's folder for its last step, or with `:STEP` or `:best` after it.
        out: a folder that does not exist yet, or is empty.
        adapter_only: write a LoRA run's adapter for PEFT, in place of merged weights.
        dtype: `float32` or `bfloat16`, which rounds away much of a short run's change.
    """
    name, target = os.fspath(run), Path(out).expanduser().absolute()
    if not find_run(name):
        RunFolder(name).read_record()  # Says why this is no run.
    require(
        dtype in ("float32", "bfloat16"), f"dtype is {dtype!r}, but must be float32 or bfloat16."
    )
    require(
        not target.exists() or (target.is_dir() and not any(target.iterdir())),
        f"{target} exists and is not an empty folder. Choose another one, or remove it.",
    )
    model = open_model(ModelConfig(name=name))
    weights = model.load(sharding.make_mesh((1, jax.device_count(), 1)))
    adapter = {key: weight for key, weight in weights.items() if lora.is_adapter(key)}
    require(adapter or not adapter_only, f"{name} trained all weights, so it has no adapter.")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
            draft = Path(scratch) / "model"
            if adapter_only and model.run:
                base = model.run["model"]["name"]
                checkpoint_io.save_adapter(model.source, adapter, model.lora_scale, base, draft)
            else:
                checkpoint_io.save_model(model.source, weights, model.lora_scale, draft, dtype)
            draft.replace(target)
    return target


def _inherit(given: resolve.Tree, record: dict[str, Any]) -> resolve.Tree:
    """The settings for evaluating a run: on the given prompts, or else on its own sets."""
    stored, flat = record["config"], resolve.flatten(given)
    if any(key.startswith(("data.source", "eval.data", "eval.sets")) for key in flat):
        stored["eval"] |= {"data": None, "sets": {}, "limit": None}
        stored["data"]["source"] = None
    elif stored["eval"]["data"] or stored["eval"]["sets"]:
        stored["data"]["source"] = None
    else:
        require(
            record["data"]["has_held_out"],
            "This run has no held-out prompts of its own. Add --data with those to evaluate.",
        )
    return resolve.merge(resume.stored_settings(record, given, _INHERITED), given)


def _prepare(
    config: Any, settings: dict[str, Any], folder: RunFolder | None
) -> tuple[Experiment, Progress]:
    given = resolve.merge(resolve.read(config), resolve.read(settings))
    if folder and folder.exists():
        given = resume.with_stored(given, folder.read_record())
    resolved = resolve.resolve(given)
    if resolved.log.wandb_project:
        check_wandb()
    progress = Progress(resolved.log.quiet)
    return Experiment(resolved, progress.warn), progress

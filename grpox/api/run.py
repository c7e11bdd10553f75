"""Runs an experiment in a folder: the warm start, then reinforcement learning."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from grpox.analysis.report import write_run_report
from grpox.api import memory, resume
from grpox.api.experiment import Experiment
from grpox.core.errors import require
from grpox.core.method import Method
from grpox.data.prompts import PromptSet
from grpox.methods import registry
from grpox.models.decoder import Weights
from grpox.rollouts.collect import OnPolicy
from grpox.training.learner import Learner, TrainState
from grpox.training.logs import Logs
from grpox.training.loop import Loop
from grpox.training.optimizer import Optimizer, RateSchedule
from grpox.training.progress import Progress
from grpox.training.run_folder import RunFolder, writing
from grpox.training.saver import Saver
from grpox.training.supervised import Demonstrations, Likelihood


def run(experiment: Experiment, folder: RunFolder, progress: Progress) -> None:
    """Trains to the configured step, from the folder's last checkpoint if it has one."""
    config, source, record = (
        experiment.config,
        experiment.model.source,
        resume.make_record(experiment),
    )
    policy, settings = experiment.learner.policy, config.optimizer
    with folder.lock(), contextlib.ExitStack() as stack:
        if folder.exists():
            resume.refuse_changes(folder, folder.read_record(), record)
            last = max(
                (int(p.name) for p in folder.path.glob("checkpoints/*") if p.name.isdigit()),
                default=0,
            )
            require(
                last <= config.steps,
                f"{folder.path} is at step {last}, beyond steps={config.steps}. Raise --steps.",
            )
        folder.write_record(record)
        with writing(folder.path):
            source.save_description(folder.path / "model", _own_chat_template(experiment))
        stack.callback(write_run_report, folder)
        _train(
            experiment,
            folder,
            lambda: _first_weights(experiment, folder, progress),
            judge=json.dumps(record["config"]["eval"] | {"every": None}, sort_keys=True),
            title=experiment.method.name,
            learner=experiment.learner,
            source=OnPolicy(
                experiment.task,
                policy,
                experiment.method,
                config.batch.prompts,
                config.seed,
                config.steps,
                progress.warn,
            ),
            rate=RateSchedule(
                settings.learning_rate,
                settings.schedule,
                settings.warmup_steps,
                record["chosen"]["optimizer.horizon"],
                settings.final_fraction,
            ),
            key=experiment.key("train"),
            steps=config.steps,
            progress=progress,
            evaluate=experiment.evaluator(policy, experiment.evaluated)
            if experiment.evaluated
            else None,
            eval_every=config.eval.every,
            logged_completions=config.log.completions,
            profile_dir=str(folder.path / "profile") if config.log.profile else None,
            log_to={
                "tensorboard": config.log.tensorboard,
                "wandb_project": config.log.wandb_project,
                "config": record,
            },
        )


def _train(
    experiment: Experiment,
    folder: RunFolder,
    first_weights: Callable[[], tuple[Weights, Weights]],
    *,
    learner: Learner,
    progress: Progress,
    log_to: dict[str, Any],
    judge: str = "",
    abstract: TrainState | None = None,
    **loop: Any,
) -> TrainState:
    """Restores or makes the state, and runs the loop on it."""
    config, model, mesh = experiment.config, experiment.model, experiment.mesh
    with Saver(folder.path, mesh, config.checkpoint.keep, not model.is_checkpoint, judge) as saver:
        if restored := saver.restore(abstract or experiment.abstract_state, progress.warn):
            state, position = restored
            progress.say(f"Resuming {loop['title']} from step {position.step}.")
            if state.frozen and model.is_checkpoint:
                state = dataclasses.replace(state, frozen=model.load(mesh))
        else:
            state, position = learner.init(*first_weights()), None
        with Logs(folder, resume_step=position.step if position else None, **log_to) as logs:
            every = config.checkpoint.every
            fixed = Loop(
                learner=learner, saver=saver, logs=logs, progress=progress, save_every=every, **loop
            )
            return fixed.run(state, position)


def _first_weights(
    experiment: Experiment, folder: RunFolder, progress: Progress
) -> tuple[Weights, Weights]:
    """What is trained and what is frozen, as reinforcement learning begins."""
    model, prompts = experiment.model, experiment.demonstrations

    def loaded() -> Weights:
        return model.load_merged(experiment.mesh)

    if prompts is None:
        return experiment.split(loaded())
    if model.source.name == "tiny":  # Random weights are no base for an adapter.
        state = _warm_start(experiment, prompts, folder, progress, lambda w: (w, {}), loaded)
        return experiment.split(state.params)
    state = _warm_start(experiment, prompts, folder, progress, experiment.split, loaded)
    return state.params, state.frozen


def _warm_start(
    experiment: Experiment,
    prompts: PromptSet,
    folder: RunFolder,
    progress: Progress,
    split: Callable[[Weights], tuple[Weights, Weights]],
    loaded: Callable[[], Weights],
) -> TrainState:
    """Supervised fitting, as a run of its own in `warm_start/`."""
    config, own, source = experiment.config, experiment.config.warm_start, experiment.model.source
    tokens = own.max_tokens or config.sampler.max_new_tokens
    token_mean = registry.resolve("grpo", {"averaging": {"mode": "token_mean"}}).objective
    method = Method("warm start", (token_mean.ratio, Likelihood(), token_mean.averaging))
    learner = Learner(experiment.base_policy([prompts], experiment.lora[1]), method, Optimizer())
    abstract = jax.eval_shape(lambda w: learner.init(*split(w)), experiment.base_shapes)
    policy = experiment.sized(learner.policy, abstract, memory.Workload(own.rows, 1, tokens))
    stop_id = source.stop_ids[0]
    return _train(
        experiment,
        RunFolder(folder.path / "warm_start"),
        lambda: split(loaded()),
        abstract=abstract,
        title=method.name,
        learner=dataclasses.replace(learner, policy=policy),
        source=Demonstrations(prompts, own.rows, tokens, stop_id, config.seed + 1),
        rate=RateSchedule(own.learning_rate, "linear", own.steps // 20, own.steps, 0.1),
        key=experiment.key("warm_start"),
        steps=own.steps,
        progress=progress,
        log_to={"tensorboard": False, "wandb_project": None, "config": {}},
    )


def _own_chat_template(experiment: Experiment) -> str | None:
    """The chat template that replaces the tokenizer's, so that an export has it too."""
    template = experiment.config.prompt.chat_template
    if template in ("auto", "on", "off"):
        return None
    return template if "{" in template else Path(template).read_text(encoding="utf-8-sig")

"""Wires the learner and the loop together: the warm start, then reinforcement learning."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from grpox.build.callbacks import find_callbacks
from grpox.build.context import random_key
from grpox.build.language import LanguageBackbone
from grpox.build.sizing import size_policy
from grpox.build.spec import RunSpec, Split
from grpox.config.schema import Config
from grpox.core.method import Method
from grpox.methods.grpo import Average, ImportanceRatio
from grpox.models import tiny
from grpox.models.decoder import Weights
from grpox.planning.workload import Workload
from grpox.policies.interface import Policy
from grpox.runs.folder_guard import FolderGuard
from grpox.runs.logs import Logs, forget_evaluations
from grpox.runs.progress import Progress, ProgressDisplay
from grpox.runs.recording import Checkpointing, Logging, Profiling
from grpox.runs.rescue import Rescue
from grpox.runs.run_folder import RunFolder
from grpox.runs.saver import Saver
from grpox.runtime import hosts
from grpox.runtime.hardware import Hardware
from grpox.training.annotators import OtherModel
from grpox.training.callbacks import Callback, CallbackList
from grpox.training.health import Health, HealthWarnings
from grpox.training.learner import Learner, Reference
from grpox.training.loop import Loop
from grpox.training.optimizer import Optimizer, RateSchedule
from grpox.training.periodic_evaluation import PeriodicEvaluation
from grpox.training.state import Position, TrainState
from grpox.training.supervised import Demonstrations, Likelihood
from grpox.training.user_callbacks import Given, UserCallbacks, has_missed_evaluation


def make_learner(
    policy: Policy,
    method: Method,
    optimizer: Optimizer,
    *,
    temperature: float = 1.0,
    shapes: Mapping[str, tuple[int, ...]],
    split: Split,
    workload: Workload,
    config: Config,
    devices: Hardware,
    teacher: OtherModel | None = None,
    reference: Reference | None = None,
) -> tuple[Learner[Any], TrainState]:
    """The learner, with its policy sized to the devices, and the shapes of its state.

    `shapes` are those of the base weights, which `split` divides into trained and frozen ones.
    """
    learner = Learner(policy, method, optimizer, temperature, teacher, reference or Reference())
    base = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    abstract_state = jax.eval_shape(lambda weights: learner.init(*split(weights)), base)
    policy = size_policy(
        policy, abstract_state, workload.under(method), config, devices, learner.other_bytes
    )
    return dataclasses.replace(learner, policy=policy), abstract_state


def run_loop(
    spec: RunSpec,
    folder: RunFolder,
    progress: Progress,
    record: dict[str, Any],
    watchers: Sequence[Callback] = (),
) -> None:
    """Trains to the configured step, in a folder that the caller has locked.

    `watchers` are further callbacks, which do not see the warm start.
    """
    config, loop = spec.config, _make_loop(spec)
    _warn_of_spent_rate(loop, folder, progress)
    first_weights = functools.partial(_first_weights, spec, folder, progress)
    users_callbacks = hosts.on_every_process(lambda: find_callbacks(config))
    phase = _Phase(loop, folder, spec.abstract_state, first_weights, record, users_callbacks)
    with _opened(phase, spec, folder, progress) as (state, position, logs, callbacks):
        if spec.evaluate is not None:
            already_evaluated = position.step if logs.has_evaluation(position.step) else None
            callbacks.append(
                PeriodicEvaluation(spec.evaluate, config.eval.every, already_evaluated)
            )
        if config.log.profile and hosts.is_leader():  # The first step compiles, so take the second.
            callbacks.append(Profiling(folder.path / "profile", min(position.step + 2, loop.steps)))
        state = loop.run(state, position, CallbackList([*callbacks, *watchers]))
        if spec.write_result is not None:
            spec.write_result(state, folder, record)


def run_in_memory(spec: RunSpec, watcher: Callback) -> None:
    """Trains and evaluates a run that has no warm start, and writes nothing to disk."""
    callbacks = [watcher]
    if spec.evaluate is not None:
        callbacks.append(PeriodicEvaluation(spec.evaluate, spec.config.eval.every))
    state = spec.learner.init(*spec.split(_load_base(spec)))
    _make_loop(spec).run(state, Position(), CallbackList(callbacks))


def _make_loop(spec: RunSpec) -> Loop:
    config, settings = spec.config, spec.config.optimizer
    rate = RateSchedule(
        settings.learning_rate,
        settings.schedule,
        settings.warmup_steps,
        settings.horizon or config.steps,
        settings.final_fraction,
    )
    return Loop(
        learner=spec.learner,
        source=spec.source,
        rate=rate,
        key=random_key(config, "train"),
        steps=config.steps,
        token_budget=config.token_budget or math.inf,
        logged_completions=config.log.completions,
    )


def _warn_of_spent_rate(loop: Loop, folder: RunFolder, progress: Progress) -> None:
    rate = loop.rate
    if loop.steps > rate.horizon and rate.peak and not rate(loop.steps):
        progress.warn(
            f"The learning rate has decayed to 0 by step {rate.horizon}, so later steps change "
            f"nothing. To train on, start a new run with --init-from {folder.location}."
        )


def _first_weights(spec: RunSpec, folder: RunFolder, progress: Progress) -> tuple[Weights, Weights]:
    """The trained and the frozen weights with which reinforcement learning begins."""
    if spec.demonstrations is None:
        return spec.split(_load_base(spec))
    warm_start = functools.partial(_warm_start, spec, spec.demonstrations, folder, progress)
    if spec.backbone.model.name == tiny.NAME:
        # Random weights are no base for an adapter, so the warm start trains all of them.
        state = warm_start(lambda weights: (weights, {}))
        return spec.split(state.params)
    state = warm_start(spec.split)
    return state.params, state.frozen


def _load_base(spec: RunSpec) -> Weights:
    """The base weights, which are narrowed as they are read if they are a frozen checkpoint's."""
    backbone, is_frozen = spec.backbone, bool(spec.abstract_state.frozen)
    if isinstance(backbone, LanguageBackbone) and is_frozen and backbone.model.is_checkpoint:
        return backbone.load_narrowed(spec.learner.policy)
    return backbone.load_weights()


def _warm_start(
    spec: RunSpec, source: Demonstrations, parent: RunFolder, progress: Progress, split: Split
) -> TrainState:
    """Supervised fitting, as a run of its own in `warm_start/`."""
    config, backbone = spec.config, spec.backbone
    settings, folder = config.warm_start, parent.child("warm_start")
    learner, abstract_state = make_learner(
        backbone.policy([source.prompts]),
        Method("warm start", (ImportanceRatio(), Likelihood(), Average(mode="token_mean"))),
        Optimizer(),
        shapes=backbone.shapes,
        split=split,
        workload=Workload(settings.rows, 1, source.max_tokens),
        config=config,
        devices=backbone.context.hardware,
    )
    rate = RateSchedule(settings.learning_rate, "linear", settings.steps // 20, settings.steps, 0.1)

    def first_weights() -> tuple[Weights, Weights]:
        return split(_load_base(spec))

    key = random_key(config, "warm_start")
    loop = Loop(learner=learner, source=source, rate=rate, key=key, steps=settings.steps)
    phase = _Phase(loop, folder, abstract_state, first_weights, record=None)
    with _opened(phase, spec, parent, progress) as (state, position, _, callbacks):
        return loop.run(state, position, CallbackList(callbacks))


@dataclasses.dataclass(frozen=True)
class _Phase:
    """The warm start, or the reinforcement learning after it.

    Attributes:
        loop: trains it.
        folder: holds its logs and checkpoints. It is the run's folder, or a child of that.
        abstract_state: the shapes of its state.
        first_weights: gives the trained and the frozen weights, if there is no checkpoint.
        record: the run's. The warm start has none, and so writes to no dashboard.
        users_callbacks: by name. The warm start has none.
    """

    loop: Loop
    folder: RunFolder
    abstract_state: TrainState
    first_weights: Callable[[], tuple[Weights, Weights]]
    record: dict[str, Any] | None
    users_callbacks: Mapping[str, Given] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def _opened(
    phase: _Phase, spec: RunSpec, run_folder: RunFolder, progress: Progress
) -> Iterator[tuple[TrainState, Position, Logs, list[Callback]]]:
    """Opens a phase's files, and gives the state and position that it goes on from.

    It also gives the open logs, and the callbacks that every phase has.
    """
    config, model, mesh = spec.config, spec.backbone.model, spec.backbone.mesh
    learner, folder, record = phase.loop.learner, phase.folder, phase.record
    judge = record["evaluation_sha256"] if record else ""
    logged_rewards = spec.task.scorer.logged if spec.task else ()
    with Saver(folder.store, mesh, config.checkpoint.keep, not model.is_checkpoint, judge) as saver:
        if restored := saver.restore(phase.abstract_state, progress.warn):
            state, position = restored
            progress.say(f"Resuming {learner.method.name} from step {position.step}.")
            if state.frozen and model.is_checkpoint:
                state = dataclasses.replace(state, frozen=_load_base(spec))
        else:
            state, position = learner.init(*phase.first_weights()), Position()
        if phase.users_callbacks and has_missed_evaluation(position):
            hosts.on_leader(forget_evaluations)(folder, position.step)  # So it is made again.
        logs = Logs(
            folder,
            resume_step=position.step if restored else None,
            tensorboard=bool(record) and config.log.tensorboard,
            wandb_project=config.log.wandb_project if record else None,
            config=record or {},
        )
        with logs, FolderGuard(run_folder, folder) as guard:
            rescue = Rescue(guard, saver)
            checkpointing = Checkpointing(saver, rescue, config.checkpoint.every)
            callbacks: list[Callback] = [
                ProgressDisplay(progress, learner.method.name, phase.loop.steps),
                HealthWarnings(
                    Health(logged=logged_rewards, has_teacher=bool(learner.teacher)), progress.warn
                ),
                Logging(logs, rescue),
                checkpointing,
            ]
            if given := phase.users_callbacks:
                callbacks.append(
                    UserCallbacks(given, folder.workdir, checkpointing.flush, progress.warn)
                )
            yield state, position, logs, callbacks

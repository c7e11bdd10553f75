"""Builds a training run from its config. Every mistake that can be found is found here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from grpox.build.backbone import Backbone, open_backbone, start_build
from grpox.build.callbacks import find_callbacks
from grpox.build.context import BuildContext, Warn
from grpox.build.data import NO_PROMPTS, read_preferences, read_questions
from grpox.build.dry_run import run_host_parts, trace_compiled_parts
from grpox.build.environments import Environment, environment_for
from grpox.build.evaluation import make_eval_tasks, make_evaluator, read_eval_sets
from grpox.build.language import warn_of_low_adapter_rate
from grpox.build.method import check_suits_model, check_works_offline, make_method, make_optimizer
from grpox.build.mixture import open_mixture_rewards, read_sources
from grpox.build.other_models import open_reference, open_teacher
from grpox.build.rewards import open_rewards
from grpox.build.rollouts import (
    make_comparisons,
    make_demonstrations,
    make_engine,
    make_sampled_source,
    make_task,
    sampling_settings,
)
from grpox.build.sizing import sampling_workload, warn_of_starved_cache
from grpox.build.spec import RunSpec
from grpox.build.staleness import check_staleness
from grpox.build.training import make_learner
from grpox.config.mixture import with_sets_by_source
from grpox.config.schema import TINY, Config, ScorerConfig
from grpox.core.errors import require
from grpox.core.method import Method, top_k
from grpox.core.parts import Need, Transform
from grpox.data.examples import Examples
from grpox.data.hashing import example_bytes
from grpox.data.mixture import concatenate
from grpox.data.preferences import is_preference
from grpox.data.prompts.prompt_set import PromptSet, overlap
from grpox.models.decoder import Weights
from grpox.planning.workload import Workload
from grpox.policies.interface import Policy
from grpox.rewards.by_source import Rewards
from grpox.rollouts.ahead import Ahead
from grpox.rollouts.collect import OnPolicy
from grpox.rollouts.task import Task
from grpox.training.callbacks import Rows
from grpox.training.comparisons import Comparisons
from grpox.training.learner import Learner
from grpox.training.periodic_evaluation import Evaluate


def build_run(config: Config, resources: contextlib.ExitStack, warn: Warn) -> RunSpec:
    """Checks the config, and describes its run. The cheap checks come before the model is opened.

    Args:
        config: the run's settings.
        resources: stops the run's reward workers and environments when the caller leaves it.
        warn: shows a warning to the user.
    """
    require(
        config.scorer == ScorerConfig(),
        "The scorer settings, and a scorer's folder as --workdir, belong to `grpox fit`.",
    )
    context = start_build(config, resources, warn)
    method = make_method(config, warn)
    check_suits_model(method, config)
    check_staleness(config)
    optimizer = make_optimizer(config)
    warn_of_low_adapter_rate(config, warn)
    find_callbacks(config)
    sources = read_sources(config)
    examples, is_offline = _read_training_data(config, method, sources)
    environment = environment_for(context, examples)

    data: Task | Comparisons
    if is_offline:
        check_works_offline(method, config, examples, warn)
        backbone = open_backbone(context, environment)
        data = make_comparisons(backbone, examples, backbone.model.source.stop_ids[:1])
        task, workload, temperature = None, Workload(data.count, data.size, data.max_tokens), 1.0
    else:
        rewards, examples = _open_training_rewards(context, method, examples, sources, environment)
        backbone = open_backbone(context, environment)
        reported_top = _reported_top(method, backbone)
        sampling = dataclasses.replace(sampling_settings(config), reported_top=reported_top)
        prompts = backbone.prompts(examples, sampling.max_new_tokens)
        data = make_task(context, environment, prompts, rewards, sampling, config.batch.group_size)
        task, workload, temperature = data, sampling_workload(config), sampling.temperature

    # The data decides the run's length under `epochs`, and the evaluation sets of a mixture.
    config = with_steps_of_epochs(config, len(data.prompts), warn)
    config = with_sets_by_source(config, [name for name in sources if sources[name].has_held_out])
    context = dataclasses.replace(context, config=config)
    backbone = dataclasses.replace(backbone, context=context)

    examples = data.prompts.examples
    held_out_source = config.data.source if examples.has_held_out and not sources else None
    eval_data = read_eval_sets(config, held_out_source, examples.default_rewards)
    eval_tasks = make_eval_tasks(backbone, environment, eval_data)
    held_out = {name: eval_task.prompts for name, eval_task in eval_tasks.items()}
    demonstrations = make_demonstrations(backbone, examples, task)

    policy = backbone.policy([data.prompts, *held_out.values()])
    learner, abstract_state = make_learner(
        policy,
        method,
        optimizer,
        temperature=temperature,
        shapes=backbone.shapes,
        split=backbone.split,
        workload=workload,
        config=config,
        devices=context.hardware,
        teacher=open_teacher(config, method, policy, context.hardware),
        reference=open_reference(config, method, policy, context.hardware),
    )
    if task is not None:
        warn_of_starved_cache(
            learner.policy, abstract_state, workload, config, context.hardware, warn
        )
    source, evaluate = _connect_engine(context, learner, data, eval_tasks)
    spec = RunSpec(
        config=config,
        backbone=backbone,
        split=backbone.split,
        learner=learner,
        abstract_state=abstract_state,
        workload=workload,
        source=source,
        prompts=data.prompts,
        task=task,
        demonstrations=demonstrations,
        held_out=held_out,
        eval_tasks=eval_tasks,
        evaluate=evaluate,
    )
    trace_compiled_parts(spec, warn)
    if config.sampler.partial_rollouts:  # Finds a collector whose rows cannot be carried.
        run_host_parts(spec, warn)
    warn_of_overlap(context, data.prompts, held_out)
    return spec


def _reported_top(method: Method, backbone: Backbone) -> int:
    """How many likeliest tokens the sampler reports at each step."""
    count = top_k(method, Need.SAMPLER_TOP_K)
    tokens = len(backbone.model.source.tokenizer) if count else 0
    require(count <= tokens, f"top_k is {count}, but the model has only {tokens} tokens.")
    return count


def with_steps_of_epochs(config: Config, rows: int, warn: Warn) -> Config:
    """The config with as many steps as its `epochs` take over so many rows, if it has `epochs`."""
    if config.epochs is None:
        return config
    prompts = round(config.epochs * rows, 6)  # 1.1 * 100 is a little above 110.
    steps = max(1, math.ceil(prompts / config.batch.prompts))
    if config.steps not in (steps, Config.steps, TINY["steps"]):
        warn(
            f"epochs={config.epochs:g} makes {steps:,} steps, and replaces steps={config.steps}. "
            "To go by steps, pass --config.epochs=None."
        )
    return dataclasses.replace(config, steps=steps)


def warn_of_overlap(
    context: BuildContext, training: PromptSet, held_out: Mapping[str, PromptSet]
) -> None:
    """Warns of evaluation prompts that are in the training data too."""
    for name, prompts in held_out.items():
        are_generated = training.examples.has_held_out and prompts.examples.has_held_out
        if context.config.environment.is_given and not are_generated:
            # An environment reads the whole row, so different rows may well share their prompt.
            count = _count_shared_rows(training, prompts)
        else:
            count = overlap(training, prompts)
        if count:
            context.warn(
                f"{count} prompts of evaluation set {name!r} are in the training data too."
            )


def _connect_engine(
    context: BuildContext,
    learner: Learner[Policy],
    data: Task | Comparisons,
    eval_tasks: Mapping[str, Task],
) -> tuple[OnPolicy | Ahead | Comparisons, Evaluate | None]:
    """The run's source of batches and its evaluator, which share one engine."""
    config, policy = context.config, learner.policy
    if isinstance(data, Task):
        engine = make_engine(config, policy, [data, *eval_tasks.values()])
        evaluator = make_evaluator(config, policy, engine, eval_tasks) if eval_tasks else None
        source = make_sampled_source(context, data, policy, engine, learner.method)
        return source, _after(source.wait, evaluator) if evaluator else None
    if not eval_tasks:
        return data, None
    engine = make_engine(config, policy, eval_tasks.values())
    return data, make_evaluator(config, policy, engine, eval_tasks)


def _after(wait: Callable[[], None], evaluate: Evaluate) -> Evaluate:
    """An evaluation that first waits for the source, whose engine and rewards it uses."""

    def wait_and_evaluate(
        weights: Weights, step: int, memory: dict[str, Any]
    ) -> tuple[dict[str, float], Rows]:
        wait()
        return evaluate(weights, step, memory)

    return wait_and_evaluate


def _count_shared_rows(training: PromptSet, held_out: PromptSet) -> int:
    held_out_rows = [example_bytes(held_out.example(i)) for i in range(len(held_out))]
    training_rows = (example_bytes(training.example(i)) for i in range(len(training)))
    shared = set(held_out_rows).intersection(training_rows)
    return sum(row in shared for row in held_out_rows)


def _read_training_data(
    config: Config, method: Method, sources: Mapping[str, Examples]
) -> tuple[Examples, bool]:
    """The training rows, and whether they are preferences that the method learns from directly."""
    source, split = config.data.source, config.data.split
    require(source is not None, NO_PROMPTS)
    takes_preferences = any(part.takes_preferences for part in method.active(Transform))
    if sources:
        require(
            not takes_preferences,
            f"{method.name} can learn from preferences, which cannot be mixed. Put the rows of "
            f"{' and '.join(sources)} in one file.",
        )
        return concatenate(sources), False
    if not takes_preferences:
        return read_questions(config, source, split), False
    examples = read_preferences(config, source, split, or_prompts=True)
    return examples, is_preference(examples[0])


def _open_training_rewards(
    context: BuildContext,
    method: Method,
    examples: Examples,
    sources: Mapping[str, Examples],
    environment: Environment | None,
) -> tuple[Rewards, Examples]:
    """`open_rewards`, with a check that the rewards give what the method needs."""
    config = context.config
    require(
        config.sampler.temperature > 0,
        "Training needs sampler.temperature above 0. eval.temperature may be 0.",
    )
    if sources:
        rewards, examples = open_mixture_rewards(context, sources, environment, method)
    else:
        rewards, examples = open_rewards(
            context, config.reward.functions, examples, environment, method
        )
    if Need.CORRECTNESS in method.needs():
        rewards.require_correctness(f"by {method.name}")
        if rewards.correctness_is_logged:
            context.warn(
                f"{method.name} must know what is correct, and learns it from a reward of "
                "role `logged`. That reward therefore does affect training."
            )
    require(
        rewards.has_expected or Need.EXPECTED_REWARDS not in method.needs(),
        f"{method.name} needs {Need.EXPECTED_REWARDS.value}. Make one with `grpox fit "
        "--kind advantage_model`, and give its folder as --reward.",
    )
    return rewards, examples

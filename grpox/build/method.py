"""The config's method and optimiser, checked."""

import jax
import numpy as np
import optax

from grpox.build.context import Warn
from grpox.build.staleness import stale_setting
from grpox.config.schema import Config
from grpox.core.errors import UserError, require
from grpox.core.method import Method
from grpox.core.parts import Collector, Critic, Need, Part, Schedule, Stage, Surrogate
from grpox.core.user_calls import calling, describe_failure
from grpox.data.examples import Examples
from grpox.methods.catalog import registry
from grpox.methods.shared.length_bias import length_cautions
from grpox.methods.tis import Tis
from grpox.runtime.user_code import load_object, names_file
from grpox.training.optimizer import Optimizer

_NEEDS_OF_SAMPLES = {Need.CORRECTNESS, Need.ENTROPIES, Need.ROLLOUTS, Need.EXPECTED_REWARDS}
_NEEDS_OF_SAMPLES |= {Need.SAMPLER_TOP_K, Need.TEACHER, Need.TEACHER_TOP_K}
_NEEDS_OF_FLOWS = {Need.FLOW, Need.EXACT_KL}
_NEEDS_OF_TEXT = {Need.VALUES, Need.ROLLOUTS, Need.ENTROPIES, Need.POLICY_ENTROPY}
_NEEDS_OF_TEXT |= {Need.SAMPLER_TOP_K, Need.TEACHER, Need.TEACHER_TOP_K}


def make_method(config: Config, warn: Warn) -> Method:
    """The config's method, after checking that it suits the batch."""
    part_settings = {key: value for key, value in config.method.items() if key != "name"}
    method = registry.resolve(config.method["name"], part_settings)
    _check_suits_batch(method, config)
    _warn_of_idle_clip(method, config, warn)
    if (setting := stale_setting(config)) and method.active(Tis):
        warn(
            f"With {setting}, the ratio of a stale batch already starts at the sampler's "
            "log-probs, so the weight of tis is 1. Only method.tis.max_kl has an effect."
        )
    for critic in method.active(Critic):
        if 0 < config.steps <= 2 * critic.warmup_steps:
            warn(
                f"The critic trains alone for {critic.warmup_steps} steps, which leaves the policy "
                f"{max(0, config.steps - critic.warmup_steps)} of {config.steps}. Raise --steps, "
                f"or lower method.{critic.name}.warmup_steps."
            )
    for part in method.active(Part):
        for caution in part.cautions():
            warn(caution)
    if config.model.flow is None:  # A flow's paths all have one length.
        for caution in length_cautions(method):
            warn(caution)
    return method


def check_suits_model(method: Method, config: Config) -> None:
    """Refuses a flow's method for a language model, and a language model's method for a flow."""
    if config.model.flow is None:
        require(
            not method.needs() & _NEEDS_OF_FLOWS,
            f"{method.name} is for flow models. Give one with --flow.",
        )
        return
    require(
        config.sampler.max_new_tokens >= 2,
        "A flow trains on 2 or more steps. Raise sampler.max_new_tokens.",
    )
    require(
        not method.objective.logps_at,
        f"{method.name} is for language models: a flow has no ids for its `logps_at`.",
    )
    for part in method.active(Part):
        if unmet := part.needs() & _NEEDS_OF_TEXT:
            raise UserError(
                f"{method.name} is for language models: its part {part.name} needs "
                f"{min(need.value for need in unmet)}. Use --method flow_grpo, with any plug-in "
                "that does not."
            )


def check_works_offline(method: Method, config: Config, examples: Examples, warn: Warn) -> None:
    """Refuses whatever needs samples, in a run that learns from these preferences instead."""
    require(not config.environment.is_given, "An environment needs prompts, not preferences.")
    require(not config.token_budget, "Nothing is sampled, so leave out token_budget.")
    setting = stale_setting(config)
    require(not setting, f"Nothing is sampled, so leave out {setting}.")
    need_samples = [part.name for part in method.active(Part) if _needs_samples(part)]
    need_samples += method.rewards
    require(
        not need_samples,
        f"{examples.name} holds preferences, so nothing is sampled, but "
        f"{' and '.join(need_samples)} cannot work without samples. Leave that out, or give "
        "prompts and a --reward.",
    )
    if config.reward.functions:
        warn(f"Training reads the pairs of {examples.name}. Rewards serve evaluation only.")
    if any(example.columns["weight"] != 1 for example in examples):
        warn(f"{method.name} ignores the `weight` column of {examples.name}.")


def make_optimizer(config: Config) -> Optimizer:
    """The config's optimiser, after a trial on shapes."""
    settings = config.optimizer
    factory = settings.name
    if isinstance(factory, str):
        factory = load_object(factory) if names_file(factory) else getattr(optax, factory, None)
    require(
        callable(factory) or isinstance(factory, optax.GradientTransformation),
        f"optimizer.name={settings.name} is no optax optimiser. Try adamw, adafactor, lion or sgd.",
    )
    # An optimiser is a static argument of compiled programs, so it must be hashable.
    options = tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in settings.options.items()
    )
    optimizer = Optimizer(
        factory,
        options,
        settings.weight_decay,
        settings.clip_norm,
        stacked_layers=config.model.flow is None,  # A flow's weights are not stacked by layer.
    )
    require(
        not settings.weight_decay or optimizer.accepts("weight_decay"),
        f"The optimiser {settings.name} takes no optimizer.weight_decay. Use adamw.",
    )
    try:
        with calling("The optimiser"):
            _trace_one_update(optimizer.build(0.0))
    except Exception as error:
        raise UserError(
            f"The optimiser {settings.name} fails with optimizer.options={settings.options}: "
            + describe_failure(error)
        ) from error
    return optimizer


def _check_suits_batch(method: Method, config: Config) -> None:
    batch = config.batch
    require(
        batch.group_size > 1 or Need.GROUP not in method.needs(),
        f"{method.name} compares the completions of a prompt, so batch.group_size=1 cannot work. "
        "Use 2 or more, such as 8, or --method reinforce_pp.",
    )
    minibatches = method.settings().get("updates", {}).get("minibatches", 1)
    require(
        minibatches <= batch.prompts,
        f"{batch.prompts} prompts cannot fill {minibatches} minibatches of whole groups. Set "
        f"batch.prompts to {minibatches} or more, or method.updates.minibatches to "
        f"{batch.prompts} or less.",
    )


def _warn_of_idle_clip(method: Method, config: Config, warn: Warn) -> None:
    """Warns if the user has chosen a clip, but every update is on-policy."""
    (surrogate,) = method.active(Surrogate)
    (default,) = registry.resolve("grpo").active(Surrogate)
    is_chosen = surrogate != default or surrogate.name in config.method
    if not (is_chosen and surrogate.clips) or stale_setting(config):
        return
    if not any(schedule.off_policy() for schedule in method.active(Schedule)):
        warn(
            f"The clip of {method.name} can never take effect: with one update per batch every "
            "ratio is 1. Set method.updates.minibatches or method.updates.epochs above 1."
        )


def _needs_samples(part: Part) -> bool:
    if isinstance(part, Collector) or part.stage is Stage.SHAPE:
        return True
    return bool(part.needs() & _NEEDS_OF_SAMPLES)


def _trace_one_update(transformation: optax.GradientTransformation) -> None:
    def update(weights: optax.Params) -> object:
        return transformation.update(weights, transformation.init(weights), weights)

    jax.eval_shape(update, {"embed": np.zeros((2, 2), np.float32)})

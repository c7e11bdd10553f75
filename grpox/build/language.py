"""A language model on a mesh, with its adapter and its prompt format."""

import dataclasses
import sys
from collections.abc import Sequence

import jax

from grpox.build.context import BuildContext, Warn, random_key
from grpox.build.devices import compute_dtype, mesh_shape
from grpox.build.environments import Environment
from grpox.build.models import Model, open_model
from grpox.config.schema import Config, ModelConfig
from grpox.core.errors import require
from grpox.data.examples import Examples
from grpox.data.prompts.prompt_format import PromptFormat
from grpox.data.prompts.prompt_set import PromptSet
from grpox.models import checkpoint_io, lora, peft_config, sharding
from grpox.models.architecture import Architecture
from grpox.models.decoder import Decoder, Weights
from grpox.models.ops import attention
from grpox.policies.images import ImageEncoder
from grpox.policies.interface import Policy
from grpox.policies.policy import LanguagePolicy
from grpox.policies.routes import RouteLog
from grpox.runtime.hardware import Hardware

_ADAPTER_RATE = 1e-5


@dataclasses.dataclass(frozen=True)
class LanguageBackbone:
    """A language model whose weights have not been read yet.

    Attributes:
        format: how a row becomes a prompt. It lists the tools of any environment.
        image_encoder: None if the model reads no images.
    """

    context: BuildContext
    model: Model
    mesh: jax.sharding.Mesh
    decoder: Decoder
    format: PromptFormat
    image_encoder: ImageEncoder | None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the base weights."""
        return self.decoder.arch.shapes

    def load_weights(self) -> Weights:
        """Reads the base weights."""
        return self.model.load_merged(self.mesh)

    def load_narrowed(self, policy: Policy) -> Weights:
        """Reads the base weights that are to be frozen."""
        return self.model.load_narrowed(self.mesh, self.shapes, policy.narrowed)

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """Returns the trained and the frozen weights, given the base weights."""
        config, arch = self.context.config, self.decoder.arch
        if config.model.adapter:
            return checkpoint_io.load_adapter(config.model.adapter, arch, self.mesh), weights
        return split_for_new_adapter(config, arch, self.mesh, weights)

    def prompts(self, examples: Examples, new_tokens: int, limit: int | None = None) -> PromptSet:
        """The first `limit` rows, as prompts that leave room for `new_tokens`."""
        config = self.context.config
        prompts = PromptSet(
            examples,
            self.format,
            self.model.source.tokenizer,
            max_tokens=max_prompt_tokens(config, self.decoder.arch, new_tokens),
            overlong=config.data.overlong,
            limit=limit,
            image_encoder=self.image_encoder,
        )
        for note in prompts.notes:
            self.context.warn(note)
        return prompts

    def policy(self, prompt_sets: Sequence[PromptSet]) -> LanguagePolicy:
        """The policy for these prompts, before it is sized to the memory at hand."""
        longest_prompt = max(prompts.longest for prompts in prompt_sets)
        policy = LanguagePolicy(
            self.decoder,
            self.mesh,
            longest_prompt,
            self.model.source.tokenizer,
            self._stop_ids(),
            image_encoder=self.image_encoder,
        )
        return with_model_settings(policy, self.context.config.model)

    def _stop_ids(self) -> tuple[int, ...]:
        """The model's stop tokens, and each of the config's stop strings that is a special token.

        A completion's text leaves special tokens out, so they can only be matched by id.
        """
        source, stop_strings = self.model.source, self.context.config.sampler.stop
        special_ids = [
            token_id
            for token_id, token in source.tokenizer.added_tokens_decoder.items()
            if token.special and token.content in stop_strings
        ]
        return (*source.stop_ids, *special_ids)


def open_language_model(context: BuildContext, environment: Environment | None) -> LanguageBackbone:
    """Reads the model's description and tokenizer, and lays out a mesh for it."""
    config = context.config
    model = open_model(config.model, config.seed)
    decoder = make_decoder(config, model.source.arch, context.hardware)
    arch = decoder.arch
    warn_of_pooled_experts(config, arch, context.warn)
    prompt_format = PromptFormat(**vars(config.prompt))
    if environment is not None:
        prompt_format = dataclasses.replace(prompt_format, tools=environment.schemas)
    return LanguageBackbone(
        context=context,
        model=model,
        mesh=sharding.make_mesh(mesh_shape(config, arch, context.hardware)),
        decoder=decoder,
        format=prompt_format,
        image_encoder=ImageEncoder(model.source, decoder.dtype) if arch.vision else None,
    )


def make_decoder(config: Config, arch: Architecture, devices: Hardware) -> Decoder:
    """How the model runs. What the config leaves open follows from the devices."""
    arch = arch.for_length(_longest_sequence(config))
    _check_model_settings(config.model, arch)
    dtype = compute_dtype(config, devices)
    fastest = attention.fastest_kernel(devices.platform, dtype, arch, devices.bfloat16)
    require(
        config.model.attention != "cudnn" or fastest == "cudnn",
        "model.attention=cudnn needs an NVIDIA GPU from Ampere on, bfloat16, and a head width "
        "that is a multiple of 8 up to 128. Leave it at auto.",
    )
    kernel = fastest if config.model.attention == "auto" else config.model.attention
    return Decoder(arch, dtype, lora_settings(config.model).scale, attention=kernel)


def _longest_sequence(config: Config) -> int:
    """The most tokens in a row, by the settings of training. A scorer must take any length."""
    if config.scorer.kind:
        return sys.maxsize
    limits = (
        config.sampler.max_new_tokens,
        config.data.max_completion_tokens,
        config.warm_start.max_tokens,
    )
    return (config.data.max_prompt_tokens or 1) + max(limit or 0 for limit in limits)


def with_model_settings(policy: LanguagePolicy, model: ModelConfig) -> LanguagePolicy:
    """The policy with an int8 base, and with replayed routes, if the config asks for them."""
    arch, route_log = policy.decoder.arch, None
    if model.replay_routes and arch.routing:
        route_log = RouteLog(arch.routing, len(arch.routed_layers))
    return dataclasses.replace(policy, quantizes=bool(model.quantize), route_log=route_log)


def _check_model_settings(model: ModelConfig, arch: Architecture) -> None:
    has_adapter = lora_settings(model).rank > 0
    for name in ("lora_targets", "rslora", "quantize"):
        require(
            has_adapter or not getattr(model, name),
            f"model.{name} is for a run that trains an adapter. Set model.lora_rank too.",
        )
    require(
        not (model.adapter and model.lora_targets),
        f"{model.adapter} has its own projections. Leave model.lora_targets out.",
    )
    lora.adapted_kernels(arch, model.lora_targets)
    require(
        arch.routing or not model.replay_routes,
        "model.replay_routes is for a mixture of experts, and this model has no experts.",
    )


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    """An adapter's rank, and what multiplies its product. With rank 0, all weights are trained."""

    rank: int
    scale: float


def lora_settings(model: ModelConfig) -> LoraSettings:
    """The settings of the saved adapter if the config names one, or else the config's."""
    if model.adapter:
        rank, alpha = peft_config.adapter_settings(model.adapter)
        require(
            model.lora_rank in (0, rank) and model.lora_alpha in (None, alpha),
            f"{model.adapter} has rank {rank} and alpha {alpha}. Leave model.lora_rank and "
            "model.lora_alpha out.",
        )
        is_stabilized = peft_config.is_rank_stabilized(model.adapter)
        require(
            is_stabilized or not model.rslora,
            f"{model.adapter} was not trained with rsLoRA. Leave model.rslora out.",
        )
    else:
        rank, is_stabilized = model.lora_rank, model.rslora
        alpha = model.lora_alpha or 2.0 * rank
    if not rank:
        return LoraSettings(0, 1.0)
    return LoraSettings(rank, alpha / (rank**0.5 if is_stabilized else rank))  # arXiv:2312.03732


def warn_of_pooled_experts(config: Config, arch: Architecture, warn: Warn) -> None:
    """These optimisers go by a tensor's shape or norm, and get a layer's experts as one tensor."""
    name = str(getattr(config.optimizer.name, "__name__", config.optimizer.name))
    is_by_tensor = any(word in name for word in ("muon", "lamb", "lars", "novograd", "adafactor"))
    if arch.routing and is_by_tensor and not lora_settings(config.model).rank:
        warn(
            f"The optimiser {name} gets each layer's experts as one tensor. Its norms pool them, "
            "and Muon trains them with Adam unless you set its muon_weight_dimension_numbers."
        )


def warn_of_low_adapter_rate(config: Config, warn: Warn) -> None:
    """The default rate suits full training, and an adapter hardly moves at it."""
    rate = config.optimizer.learning_rate
    if lora_settings(config.model).rank and 0 < rate < _ADAPTER_RATE / 3:
        warn(
            f"A learning rate of {rate:g} is low for LoRA, which usually needs about ten times the "
            f"rate of full training. Try optimizer.learning_rate={_ADAPTER_RATE:g}."
        )


def split_for_new_adapter(
    config: Config, arch: Architecture, mesh: sharding.AnyMesh, weights: Weights
) -> tuple[Weights, Weights]:
    """A new adapter to train and the frozen base; or, without LoRA, all weights to train."""
    rank = lora_settings(config.model).rank
    if not rank:
        return weights, {}
    key, targets = random_key(config, "lora"), config.model.lora_targets
    return lora.init_on(mesh, arch, rank, key, targets), weights


def max_prompt_tokens(config: Config, arch: Architecture, new_tokens: int) -> int:
    """The most tokens that a prompt may have, if `new_tokens` must fit in the context too."""
    given = config.data.max_prompt_tokens
    room, longer = arch.context - new_tokens, arch.for_length(sys.maxsize).context
    advice = "Lower sampler.max_new_tokens or data.max_prompt_tokens."
    if longer > arch.context:
        advice = (
            f"For LongRoPE's context of {longer}, set data.max_prompt_tokens to {arch.context}."
        )
    require(
        room >= (given or 1),
        f"Prompts of {given or 1} tokens and {new_tokens} new ones exceed the model's context "
        f"of {arch.context}. {advice}",
    )
    return given or room

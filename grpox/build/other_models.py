"""Opens a run's teacher, and a reference that is not the policy at its start."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import jax

from grpox.build.families import families_with
from grpox.build.language import make_decoder
from grpox.build.models import Model, find_run, open_model
from grpox.config.schema import Config, ModelConfig, ReferenceConfig, TeacherConfig
from grpox.core.errors import UserError, require
from grpox.core.method import Method, has_teacher, top_k
from grpox.core.parts import Need
from grpox.models import sampling_layout, sharding
from grpox.models.decoder import Weights
from grpox.models.source import find_architecture
from grpox.planning import memory
from grpox.policies.interface import Policy
from grpox.policies.policy import LanguagePolicy
from grpox.runs import resume
from grpox.runtime.hardware import Hardware
from grpox.training.annotators import OtherModel
from grpox.training.learner import Reference


def open_teacher(
    config: Config, method: Method, policy: Policy, devices: Hardware
) -> OtherModel | None:
    """The config's teacher, if the method needs one."""
    is_needed = has_teacher(method)
    require(
        config.teacher.name or not is_needed,
        f"{method.name} learns from a teacher. Name that model with --teacher.",
    )
    require(
        is_needed or config.teacher == TeacherConfig(),
        f"A teacher is given, but no part of {method.name} reads it. Use --method distill, or "
        f"--method {method.name}+distill.",
    )
    if not is_needed:
        return None
    teacher = _open("teacher", config.teacher, config, policy, devices)
    arch, k = teacher.decoder.arch, top_k(method, Need.TEACHER_TOP_K)
    tokens = arch.vocab - sum(map(len, arch.unused_ids))
    require(k <= tokens, f"top_k is {k}, but the teacher has only {tokens} tokens.")
    return teacher


def open_reference(config: Config, method: Method, policy: Policy, devices: Hardware) -> Reference:
    """What the method's KL terms compare the policy with."""
    settings = config.reference
    require(
        settings == ReferenceConfig() or method.needs() & {Need.REFERENCE, Need.EXACT_KL},
        f"The reference settings are given, but no part of {method.name} reads a reference. Set "
        "method.kl.beta above 0.",
    )
    require(
        not (settings.name and settings.every),
        "A reference that is another model cannot follow the policy. Leave out reference.name or "
        "reference.every.",
    )
    require(
        settings.every or settings.mix == 1,
        "reference.mix says how far the reference moves. Say how often, with reference.every.",
    )
    model = _open("reference", settings, config, policy, devices) if settings.name else None
    return Reference(model, settings.every, settings.mix)


def _open(
    role: str,
    settings: TeacherConfig | ReferenceConfig,
    config: Config,
    policy: Policy,
    devices: Hardware,
) -> OtherModel:
    """A model that scores the policy's tokens. Its weights are read when they are first used."""
    if not isinstance(policy, LanguagePolicy) or policy.image_encoder:
        raise UserError(f"{role}.name is for runs on text alone, without images or a flow.")
    name, mesh = str(settings.name), policy.mesh
    # The settings of the policy's adapter, and its choice of kernel, do not carry over.
    own = ModelConfig(name, revision=settings.revision, dtype=config.model.dtype)
    if not find_run(name):
        own = dataclasses.replace(own, family=config.model.family)
    opened = functools.cache(functools.partial(open_model, own))
    if policy.tokenizer is None and not find_run(name):  # A plan reads no tokenizer.
        arch = find_architecture(name, own.revision, families_with(own.family))
    else:
        arch = opened().source.arch
    if policy.tokenizer is not None:
        _require_same_tokens(role, name, policy, opened().source.tokenizer.get_vocab())

    row_tokens = policy.longest_prompt + config.sampler.max_new_tokens
    arch = arch.for_length(row_tokens)
    require(
        row_tokens <= arch.context,
        f"Prompts and completions have up to {row_tokens} tokens, but the context of the {role}, "
        f"{name}, is {arch.context}. Lower sampler.max_new_tokens or data.max_prompt_tokens.",
    )
    require(
        mesh.shape["tensor"] in sharding.tensor_sizes(arch),
        f"mesh.tensor={mesh.shape['tensor']} does not suit the {role}, {name}, for which it must "
        f"be one of {sharding.tensor_sizes(arch)}.",
    )
    decoder = make_decoder(dataclasses.replace(config, model=own), arch, devices)
    narrowed = functools.partial(sampling_layout.narrowed, dtype=decoder.dtype)

    @functools.cache
    def load() -> Weights:
        assert isinstance(mesh, jax.sharding.Mesh)
        return opened().load_narrowed(mesh, arch.shapes, narrowed)

    shapes = {key: jax.ShapeDtypeStruct(shape, "float32") for key, shape in arch.shapes.items()}
    size = memory.device_bytes(mesh, jax.eval_shape(narrowed, shapes))
    return OtherModel(decoder, load, lambda: _identity(opened()), size)


def _identity(model: Model) -> dict[str, Any]:
    """A run's own hash leaves out most of its settings, so they are added here."""
    identity = model.identity()
    if model.run is None:
        return identity
    text = json.dumps([identity["sha256"], resume.identity_of(model.run)], sort_keys=True)
    return identity | {"sha256": hashlib.sha256(text.encode()).hexdigest(), "is_run": True}


def _require_same_tokens(
    role: str, name: str, policy: LanguagePolicy, vocabulary: dict[str, int]
) -> None:
    ours = policy.tokenizer.get_vocab()
    differing = [token for token in ours | vocabulary if ours.get(token) != vocabulary.get(token)]
    if differing:
        token = min(differing)
        raise UserError(
            f"The {role}, {name}, has another tokenizer than the policy, so it cannot score the "
            f"policy's tokens. {len(differing):,} tokens differ: {token!r} is {ours.get(token)} "
            f"for the policy and {vocabulary.get(token)} for the {role}."
        )

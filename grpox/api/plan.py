"""A run on devices that are not here, from the config and the model's config.json alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from grpox.api import hardware, programs
from grpox.api.learning import make_method, make_optimizer
from grpox.api.model_setup import ModelSetup
from grpox.api.models import find_run, open_model
from grpox.config.schema import Config
from grpox.core.errors import require
from grpox.models import sharding, tiny
from grpox.models.architecture import Architecture
from grpox.models.decoder import Weights
from grpox.models.source import find_architecture
from grpox.policies.packing import Buckets
from grpox.policies.policy import LanguagePolicy
from grpox.training.learner import Learner


class Plan(ModelSetup):
    """The learner and its abstract state. No data, reward, tokenizer or weight is read."""

    def __init__(self, config: Config, warn: Callable[[str], None], devices: hardware.Hardware):
        super().__init__(config, warn)
        self.hardware, self.method = devices, make_method(config, warn)
        longest = config.data.max_prompt_tokens or 0
        require(
            longest,
            "With --devices no prompt is read, so give the longest one's length as "
            "--config.data.max_prompt_tokens.",
        )
        self.prompt_room(config.sampler.max_new_tokens)
        buckets = Buckets.for_model(self.arch.size, longest)
        policy = LanguagePolicy(self.decoder(), self.mesh, buckets, None, (0,))
        optimizer, temperature = make_optimizer(config.optimizer), config.sampler.temperature
        self.learner, self.abstract_state = self.fitted(
            Learner(policy, self.method, optimizer, temperature), self.split, self.workload
        )

    @functools.cached_property
    def arch(self) -> Architecture:
        model = self.config.model
        if model.name == tiny.NAME or find_run(model.name):
            return open_model(model).source.arch
        return find_architecture(model.name, model.revision)

    @functools.cached_property
    def mesh(self) -> Any:
        return jax.sharding.AbstractMesh(self.mesh_shape, sharding.AXES)

    def saved_adapter(self, folder: str) -> Weights:
        """Counts as one on every projection."""
        return self.new_adapter()

    def lower(self) -> dict[str, jax.stages.Lowered]:
        """The step's programs for the platform. JAX lowers cuDNN only where it has a GPU."""
        policy = self.learner.policy
        if policy.decoder.attention == "cudnn" and hardware.present().platform != "cuda":
            decoder = dataclasses.replace(policy.decoder, attention="xla")
            policy = dataclasses.replace(policy, decoder=decoder)
            self.warn("cuDNN attention cannot be lowered without a GPU; XLA's stands in for it.")
        learner = dataclasses.replace(self.learner, policy=policy)
        traced = programs.trace(learner, self.abstract_state, self.workload, self.sampling())
        platforms = (self.hardware.platform,)
        return {name: own.lower(lowering_platforms=platforms) for name, own in traced.items()}

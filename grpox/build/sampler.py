"""Samples from a language model, without rewards and without training."""

import contextlib
from typing import Any

import numpy as np

from grpox.build.backbone import start_build
from grpox.build.context import Warn, random_key
from grpox.build.language import open_language_model
from grpox.build.rollouts import sampling_settings
from grpox.build.sizing import size_policy
from grpox.config.schema import Config
from grpox.core.errors import require
from grpox.core.rollouts import PREAMBLE, with_preamble
from grpox.data.examples import Examples
from grpox.data.prompts.prompt_set import PromptSet
from grpox.engine.interface import Engine
from grpox.engine.opening import open_engine
from grpox.planning.workload import Workload
from grpox.policies.policy import LanguagePolicy
from grpox.rollouts import wording
from grpox.rollouts.reply_text import decode_reply
from grpox.rollouts.sampling import Continuation, sample_round
from grpox.runtime import activity
from grpox.training.state import TrainState


class Sampler:
    """Answers prompts. The first call reads the weights, once its prompts have been checked.

    Args:
        config: names the model, the prompt's format and the sampler's settings.
        samples: the completions of each prompt.
        resources: frees the devices' memory when the caller leaves it.
        warn: shows a warning to the user.
    """

    def __init__(
        self, config: Config, samples: int, resources: contextlib.ExitStack, warn: Warn
    ) -> None:
        require(
            config.model.flow is None,
            "A flow makes no text. `grpox eval --output FILE` writes its samples.",
        )
        context = start_build(config, resources, warn)
        self._backbone = open_language_model(context, None)
        if self._backbone.model.needs_reopening():
            self._backbone = open_language_model(context, None)
        self._config, self._samples = config, samples
        self._sampling = sampling_settings(config)
        self._lessons = tuple(self._backbone.model.notes().get(PREAMBLE, ()))
        self._loaded: tuple[LanguagePolicy, Engine] | None = None

    @property
    def has_chat_template(self) -> bool:
        """Whether the model or the config has one."""
        backbone = self._backbone
        return bool(backbone.format.jinja or backbone.model.source.tokenizer.chat_template)

    def __call__(self, examples: Examples, limit: int | None = None) -> list[dict[str, Any]]:
        """A row for each completion of the first `limit` examples, in their order."""
        prompts = self._backbone.prompts(examples, self._sampling.max_new_tokens, limit)
        if self._loaded is None:
            with activity.doing("Loading the weights"):
                self._loaded = self._load(prompts)
        policy, engine = self._loaded
        continuations = []
        for index in range(len(prompts)):
            continuation = Continuation.of_prompt(self._prompt_ids(prompts, index), self._sampling)
            continuations += [continuation] * self._samples
        with activity.doing("Sampling"):
            results = sample_round(engine, continuations, random_key(self._config, "evaluate"))

        rows = []
        for result in results:
            index, sample = divmod(result.id, self._samples)
            reply = decode_reply(
                policy,
                result.tokens,
                prefill=prompts.format.prefill,
                thought_start="",
                special_tokens=False,
            )
            rows.append(
                {
                    "index": index,
                    "sample": sample,
                    "prompt": prompts.format.body(prompts.example(index)),
                    "completion": reply.full_text,
                    "finished": bool(result.finished),
                }
            )
        return rows

    def _prompt_ids(self, prompts: PromptSet, index: int) -> np.ndarray:
        """A prompt's ids, after the lessons that a run of Training-Free GRPO has learned."""
        if not self._lessons:
            return prompts.ids(index)
        question = with_preamble(wording.question(prompts, index), self._lessons)
        return wording.reworded(prompts, index, question)

    def _load(self, prompts: PromptSet) -> tuple[LanguagePolicy, Engine]:
        """A loaded engine, sized for these prompts. It grows if later ones are longer."""
        backbone, config = self._backbone, self._config
        policy = backbone.policy([prompts])
        base = backbone.load_narrowed(policy) if config.model.quantize else backbone.load_weights()
        trained, frozen = backbone.split(base)
        state = TrainState({}, frozen | trained, {}, (), {})

        rows_at_once = config.batch.prompts * config.batch.group_size
        count = min(len(prompts), max(1, rows_at_once // self._samples))
        workload = Workload(count, self._samples, self._sampling.max_new_tokens)
        policy = size_policy(policy, state, workload, config, backbone.context.hardware)
        engine = open_engine(policy, count, self._samples, self._sampling.max_new_tokens)
        engine.load(state.weights, version=0)
        backbone.context.resources.callback(engine.release)
        return policy, engine

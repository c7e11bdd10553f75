"""Turns a config into a model on a mesh, prompts, rewards and evaluation sets."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from grpox.analysis.evaluation import Evaluator
from grpox.api import faults, hardware, memory, runtime
from grpox.api.environments import Environment, open_environment
from grpox.api.models import Model, open_model
from grpox.config.resolve import eval_sets
from grpox.config.schema import Config, EvalSetConfig
from grpox.core.errors import UserError, require
from grpox.data.files import read_lines
from grpox.data.images import with_images
from grpox.data.preferences import load_preferences
from grpox.data.prompts import PromptFormat, PromptSet
from grpox.data.sources import Examples, load_examples
from grpox.models import attention, checkpoint_io, lora, sharding
from grpox.models.architecture import Architecture
from grpox.models.decoder import Decoder, Weights
from grpox.policies.gallery import Gallery
from grpox.policies.interface import Policy, Sampling
from grpox.policies.packing import Buckets
from grpox.policies.policy import LanguagePolicy
from grpox.rewards.builtin import BUILTINS
from grpox.rewards.learned import Placement
from grpox.rewards.scorer import Scorer
from grpox.rewards.spec import as_reward
from grpox.rollouts.episodes import Episodes
from grpox.rollouts.generate import Task
from grpox.training.learner import Learner, TrainState

Split = Callable[[Weights], tuple[Weights, Weights]]  # Into what is trained and what is frozen.
_PROBED = 20_000  # Rows that are checked against the rewards before a run starts.
_PROBED_GENERATED = 256  # A generator's first rows stand for the others.


class Setup(contextlib.ExitStack):
    """What training and evaluation share: a model on a mesh, and the evaluation sets.

    Nothing here reads weights. Leaving it ends the rewards' workers.
    """

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        super().__init__()
        self.config, self.warn = config, warn
        self.format = PromptFormat(**vars(config.prompt))
        self._environment: Environment | None = None
        runtime.start()

    @functools.cached_property
    def model(self) -> Model:
        return open_model(self.config.model, self.config.seed)

    @functools.cached_property
    def arch(self) -> Architecture:
        return self.model.source.arch

    @functools.cached_property
    def gallery(self) -> Gallery | None:
        return Gallery(self.model.source, self.dtype) if self.arch.vision else None

    @functools.cached_property
    def hardware(self) -> hardware.Hardware:
        return hardware.present()

    @property
    def mesh_shape(self) -> tuple[int, int, int]:
        return sharding.mesh_shape(self.arch, self.hardware.count, **vars(self.config.mesh))

    @functools.cached_property
    def mesh(self) -> jax.sharding.Mesh:
        return sharding.make_mesh(self.mesh_shape)

    @property
    def workload(self) -> memory.Workload:
        batch = self.config.batch
        return memory.Workload(batch.prompts, batch.group_size, self.config.sampler.max_new_tokens)

    @functools.cached_property
    def lora(self) -> tuple[int, float]:
        """The adapter's rank and scale; rank 0 if all weights are trained."""
        model = self.config.model
        rank, alpha = model.lora_rank, model.lora_alpha or 2.0 * model.lora_rank
        if model.adapter:
            rank, alpha = checkpoint_io.adapter_settings(model.adapter)
            require(
                model.lora_rank in (0, rank) and model.lora_alpha in (None, alpha),
                f"{model.adapter} has rank {rank} and alpha {alpha}. Leave model.lora_rank and "
                "model.lora_alpha out.",
            )
        return rank, alpha / rank if rank else 1.0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the base weights."""
        return self.arch.shapes

    def first_weights(self) -> Weights:
        """The base weights."""
        return self.model.load_merged(self.mesh)

    def environment(self, examples: Examples) -> Environment | None:
        """The config's, if it has one. It is opened with the first rows, and serves all."""
        own = self.config.environment
        require(
            not (examples.has_images and (own.name or own.tools)),
            f"{examples.name} has images, which an episode cannot show. Leave out --environment "
            "and --tool, or pass --config.data.images=ignore.",
        )
        if self._environment is None and (own.name or own.tools):
            require(self.config.data.overlong != "cut", "An episode's prompt cannot be cut.")
            self._environment = open_environment(own, examples[0], self)
            self.format = dataclasses.replace(self.format, tools=self._environment.schemas)
        return self._environment

    def task(self, *parts: Any) -> Task:
        """The kind of task that the config asks for, from the fields of a `Task`."""
        if environment := self.environment(parts[0].examples):
            return Episodes(*parts, turns=environment.turns, warn=self.warn)
        return Task(*parts)

    def trial(self, examples: Examples) -> dict[str, Any]:
        """What the completions on which rewards are tried have beside text."""
        return {"episode": own.trial} if (own := self.environment(examples)) else {}

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """What is trained and what is frozen, given the base weights."""
        if not self.lora[0]:
            return weights, {}
        folder = self.config.model.adapter
        return self.saved_adapter(folder) if folder else self.new_adapter(), weights

    def new_adapter(self) -> Weights:
        return lora.init_on(self.mesh, self.arch, self.lora[0], self.key("lora"))

    def saved_adapter(self, folder: str) -> Weights:
        return checkpoint_io.load_adapter(folder, self.arch, self.mesh)

    def key(self, purpose: str) -> jax.Array:
        """A random key of its own for each purpose, so that none disturbs another."""
        purposes = ("train", "evaluate", "warm_start", "lora")
        return jax.random.fold_in(jax.random.key(self.config.seed), purposes.index(purpose))

    def examples(
        self, source: Any, split: str, load: Callable[..., Examples] = load_examples
    ) -> Examples:
        """A data set, read with the config's column names."""
        data = self.config.data
        examples = load(
            source,
            split=split,
            prompt_column=data.prompt_column,
            answer_column=data.answer_column,
            prompt_required=self.format.template is None,
        )
        return with_images(examples, data.images)

    def questions(self, source: Any, split: str) -> Examples:
        """Prompts to sample from, which preference data may hold inside its completions."""
        try:
            return self.examples(source, split)
        except UserError:
            with contextlib.suppress(UserError):
                return self.preferences(source, split)
            raise

    def preferences(self, source: Any, split: str, or_prompts: bool = False) -> Examples:
        """Preference data, or with `or_prompts` any data set."""
        return self.examples(
            source, split, functools.partial(load_preferences, or_prompts=or_prompts)
        )

    def preference_sets(self, fallback: Any) -> dict[str, tuple[Examples, int | None]]:
        """The evaluation sets as preference data, each with its limit on rows."""
        return {
            name: (self.preferences(source, own.split), own.limit)
            for name, own, source in self._eval_sources(fallback)
        }

    def prompt_room(self, new_tokens: int) -> int:
        """The most tokens that a prompt may have."""
        given, room = self.config.data.max_prompt_tokens, self.arch.context - new_tokens
        require(
            room >= (given or 1),
            f"Prompts of {given or 1} tokens and {new_tokens} new ones exceed the model's context "
            f"of {self.arch.context}. Lower sampler.max_new_tokens or data.max_prompt_tokens.",
        )
        return given or room

    def prompts(self, examples: Examples, new_tokens: int, limit: int | None = None) -> PromptSet:
        """A data set as prompts that leave room for `new_tokens`."""
        self.environment(examples)  # Its tools are part of the format.
        prompts = PromptSet(
            examples,
            self.format,
            self.model.source.tokenizer,
            max_tokens=self.prompt_room(new_tokens),
            overlong=self.config.data.overlong,
            limit=limit,
            gallery=self.gallery,
        )
        for note in prompts.notes:
            self.warn(note)
        return prompts

    def scorer(
        self, rewards: tuple[Any, ...], examples: Examples, added: tuple[str, ...] = ()
    ) -> tuple[Scorer, Examples]:
        """The given rewards, or else the data's own, and the rows that they can judge."""
        environment = self.environment(examples)
        own = environment and environment.rewards
        chosen = list(map(as_reward, rewards or own or examples.default_rewards))
        require(
            chosen or any(name in BUILTINS and BUILTINS[name].verifier for name in added),
            f"No reward is given for {examples.name}. Add --reward with gsm8k, math, exact_match "
            "or FILE.py:NAME.",
        )
        spare = [reward.function for reward in chosen] + ([] if environment else ["action_format"])
        chosen += [reward for reward in map(as_reward, added) if reward.function not in spare]
        settings = self.config.reward
        scorer = Scorer(
            chosen,
            timeout_seconds=settings.timeout_seconds,
            workers=settings.workers,
            placement=self.placement,
        )
        drop = self.config.data.faulty == "drop"
        examples = faults.screen(examples, self.enter_context(scorer), self.warn, drop=drop)
        most = _PROBED_GENERATED if examples.has_held_out else _PROBED
        scorer.probe(examples[:most] if len(examples) > most else examples, **self.trial(examples))
        return scorer, examples

    def placement(self) -> Placement:
        """Scorers run on this process's share of the mesh."""
        sizes = vars(self.config.mesh).values()
        return Placement(self.hardware.count if None in sizes else math.prod(sizes), self.dtype)

    def _eval_sources(self, fallback: Any) -> Iterator[tuple[str, EvalSetConfig, Any]]:
        for name, own in eval_sets(self.config.eval).items():
            source = fallback if own.data is None else own.data
            if source is None:
                require(
                    not (self.config.eval.sets or self.config.eval.every),
                    f"Evaluation set {name!r} has no prompts. Give --config.eval.data=FILE.",
                )
                continue
            yield name, own, source

    def eval_tasks(self, fallback: Any) -> dict[str, Task]:
        """The evaluation sets. One without data of its own reads `fallback`, if there is one."""
        tasks = {}
        for name, own, source in self._eval_sources(fallback):
            require(
                all(1 <= k <= own.samples for k in own.k),
                f"pass@k for k in {own.k} needs 1 <= k <= eval.samples, which is {own.samples}.",
            )
            examples, sampling = self.questions(source, own.split), self.sampling(own)
            scorer, examples = self.scorer(own.rewards or self.config.reward.functions, examples)
            prompts = self.prompts(examples, sampling.max_new_tokens, own.limit)
            lessons = None if own.lessons is None else tuple(read_lines(own.lessons))
            tasks[name] = self.task(prompts, scorer, sampling, own.samples, lessons)
        return tasks

    def sampling(self, changes: EvalSetConfig | None = None) -> Sampling:
        """The sampler's settings, with those of an evaluation set on top."""
        own = {k: v for k, v in vars(changes or EvalSetConfig()).items() if v is not None}
        values = vars(self.config.sampler) | own
        return Sampling(
            **{field.name: values[field.name] for field in dataclasses.fields(Sampling)}
        )

    @property
    def dtype(self) -> str:
        """The type of matmul inputs. Where bfloat16 is not native, it is the slower type."""
        given = self.config.model.dtype
        return given if given != "auto" else "bfloat16" if self.hardware.bfloat16 else "float32"

    def decoder(self) -> Decoder:
        """How the model runs. What the config leaves open follows from the hardware."""
        dtype = self.dtype
        kernel: str = self.config.model.attention
        fastest = attention.fastest_kernel(self.hardware.platform, dtype, self.arch)
        require(
            kernel != "cudnn" or fastest == "cudnn",
            "model.attention=cudnn needs an NVIDIA GPU, bfloat16, and a head width that is a "
            "multiple of 8 up to 128. Leave it at auto.",
        )
        kernel = fastest if kernel == "auto" else kernel
        return Decoder(self.arch, dtype, self.lora[1], attention=kernel)

    def base_policy(self, prompts: list[PromptSet]) -> Any:
        """The policy for these prompts, before it is sized to the memory at hand."""
        source = self.model.source
        buckets = Buckets.for_model(source.arch.size, max(own.longest for own in prompts))
        # Special tokens are not in a completion's text, so as stop strings they go by their ids.
        added, strings = source.tokenizer.added_tokens_decoder, self.config.sampler.stop
        special = [i for i, token in added.items() if token.special and token.content in strings]
        stop_ids = (*source.stop_ids, *special)
        return LanguagePolicy(
            self.decoder(), self.mesh, buckets, source.tokenizer, stop_ids, gallery=self.gallery
        )

    def sized(self, policy: LanguagePolicy, state: TrainState, work: memory.Workload) -> Any:
        """The policy with the microbatch and cache that the config gives, or else memory allows."""
        config = self.config
        rows, remat = config.batch.microbatch_rows, config.model.remat
        policy = memory.fit(policy, state, work, self.hardware, rows, remat)
        if gigabytes := config.sampler.cache_gigabytes:
            policy = dataclasses.replace(policy, cache_bytes=int(gigabytes * 1e9))
        return policy

    def chosen(self, policy: LanguagePolicy) -> dict[str, Any]:
        """The settings that may have followed from the hardware, for the run's record."""
        return {
            "model.dtype": policy.decoder.dtype,
            "model.remat": policy.decoder.remat,
            "batch.microbatch_rows": policy.microbatch_rows,
            "sampler.cache_gigabytes": policy.cache_bytes / 1e9,
        }

    def describe(
        self, policy: LanguagePolicy, state: TrainState, work: memory.Workload
    ) -> dict[str, Any]:
        """The model and its memory; with a warning if that does not suffice."""
        needed, available = memory.estimate(policy, state, work), self.hardware.bytes
        if needed.peak > available:
            self.warn(f"This will not fit in a device's memory. {memory.advice(needed, policy)}")
        sizes = vars(needed) | {"peak": needed.peak, "available": available}
        return {
            "model": {
                "name": self.config.model.name,
                "parameters": policy.size,
                **{key: getattr(policy.decoder, key) for key in ("dtype", "remat", "attention")},
            },
            "gigabytes_per_device": {name: round(size / 1e9, 3) for name, size in sizes.items()},
            "fits": needed.peak <= available,
        }

    def fitted(
        self, learner: Learner, split: Split, work: memory.Workload
    ) -> tuple[Learner, TrainState]:
        """The learner with its policy sized, and the shapes of its state."""
        base = {name: jax.ShapeDtypeStruct(s, "float32") for name, s in self.shapes.items()}
        state = jax.eval_shape(lambda weights: learner.init(*split(weights)), base)
        policy = self.sized(learner.policy, state, work.under(learner.method))
        return dataclasses.replace(learner, policy=policy), state

    def evaluator(self, policy: Policy, tasks: dict[str, Task]) -> Evaluator:
        """Evaluates on the given sets."""
        sets, batch = eval_sets(self.config.eval), self.config.batch
        ks = {name: sets[name].k or tuple(sorted({1, sets[name].samples})) for name in tasks}
        rows = batch.prompts * batch.group_size
        column = self.config.data.domain_column
        return Evaluator(policy, tasks, ks, self.key("evaluate"), rows, self.config.steps, column)

"""Every setting with its type, default and meaning. docs/configuration.md is generated from it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from grpox.config.limits import MAX_GROUP, MAX_LENGTH, MAX_ROWS


def setting(default: Any, doc: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A field with its documentation and, for a number, its inclusive bounds."""
    metadata = {"doc": doc, "bounds": (low, high)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting("tiny", "`--model`: a hub id, a folder, a run as `RUN[:STEP]`, or `tiny`")
    flow: Any = setting(
        None, "`--flow`: a flow model to train instead, as a `grpox.Flow` or `FILE.py:NAME`"
    )
    family: str | None = setting(None, "Your own model architecture, as `FILE.py:NAME`")
    revision: str | None = setting(None, "A hub branch or commit")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Type of matmul inputs; `auto` is bfloat16 where the hardware has it"
    )
    attention: Literal["auto", "xla", "splash", "cudnn"] = setting(
        "auto",
        "The attention kernel. In bfloat16, `auto` picks `splash` on a TPU and `cudnn` on an "
        "NVIDIA GPU; otherwise it picks `xla`",
    )
    lora_rank: int = setting(0, "Train a LoRA adapter of this rank; 0 trains all weights", 0, 2**16)
    lora_alpha: float | None = setting(None, "LoRA's alpha; by default twice the rank", 1e-9)
    lora_targets: tuple[str, ...] = setting(
        (), "The projections to adapt, such as `q_proj`; by default all that can be"
    )
    rslora: bool = setting(False, "Scale the adapter by alpha / sqrt(rank), not by alpha / rank")
    adapter: str | None = setting(None, "A PEFT LoRA folder to go on training")
    quantize: Literal["int8"] | None = setting(None, "Keep the frozen base of an adapter in `int8`")
    replay_routes: bool = setting(
        False, "In a mixture of experts, train each token on the experts that sampled it"
    )
    remat: bool | None = setting(
        None, "Gradient checkpointing; by default on if memory requires it"
    )
    width: int = setting(64, "Hidden width of `tiny`", 16, 2**16)
    layers: int = setting(2, "Layers of `tiny`", 1, 1024)
    image_size: int = setting(
        0, "The side in pixels of the images that `tiny` sees; 0 means no images", 0, 256
    )
    image_splitting: bool | None = setting(
        None, "Show an image as tiles too; by default as the model's processor does"
    )


@dataclass(frozen=True)
class TeacherConfig:
    name: str | None = setting(
        None, "`--teacher`: the model to distil from, named as for `--model`"
    )
    revision: str | None = setting(None, "A hub branch or commit")


@dataclass(frozen=True)
class ReferenceConfig:
    name: str | None = setting(
        None, "The reference model of the KL penalty; by default the starting policy"
    )
    revision: str | None = setting(None, "A hub branch or commit")
    every: int = setting(0, "Move the reference towards the policy every so many steps", 0)
    mix: float = setting(1.0, "The policy's share in each such move; 1 copies it", 1e-9, 1)


@dataclass(frozen=True)
class DataConfig:
    source: Any = setting(
        None, "`--data`: a file, a hub id, a built-in task, a list of rows, or a mixture of them"
    )
    weights: tuple[float, ...] = setting(
        (), "In a mixture, each source's share of the prompts; by default its share of the rows"
    )
    split: str = setting("train", "The split, where the source has several")
    prompt_column: str | None = setting(None, "The column of prompts; by default found by its name")
    answer_column: str | None = setting(None, "The column of answers; by default found by its name")
    domain_column: str = setting("domain", "The column for results by domain, and for DRPO")
    max_prompt_tokens: int | None = setting(
        None, "The longest prompt; by default what the context has room for", 1
    )
    max_completion_tokens: int | None = setting(
        None, "The longest completion in preference data; by default half the context", 1
    )
    overlong: Literal["error", "drop", "cut"] = setting(
        "error", "What to do with a row that is too long: `error`, `drop` or `cut`"
    )
    faulty: Literal["error", "drop"] = setting(
        "error", "What to do with a row whose theorem or tests are broken: `error` or `drop`"
    )
    images: Literal["show", "blank", "ignore"] = setting(
        "show", "`blank` shows grey images of the same sizes, as a control; `ignore` reads none"
    )


@dataclass(frozen=True)
class SourceConfig:
    data: Any = setting(None, "One source of a mixture, as `--data` takes it")
    split: str | None = setting(None, "Its split; by default `data.split`")
    rewards: tuple[Any, ...] = setting(
        (), "Its rewards; by default `--reward`, or else the data's own"
    )


@dataclass(frozen=True)
class PromptConfig:
    system: str | None = setting(None, "A system prompt")
    template: str | None = setting(None, "The prompt as text with `{column}` in it")
    chat_template: str = setting("auto", "`auto`, `on`, `off`, a .jinja file or Jinja text")
    chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the chat template")
    prefill: str = setting("", "The start of every answer. Rewards see it; it is not trained on")


@dataclass(frozen=True)
class RewardConfig:
    functions: tuple[Any, ...] = setting(
        (), "`--reward`: the reward functions; by default the data's own, if any"
    )
    timeout_seconds: float = setting(
        5.0, "The time limit for scoring one completion in a worker process", 1e-3
    )
    workers: int | None = setting(
        None, "Worker processes; by default one per core, up to 8", 1, 4096
    )
    special_tokens: bool = setting(
        False, "Keep special tokens in the text that your reward functions get"
    )


@dataclass(frozen=True)
class EnvironmentConfig:
    name: Any = setting(None, "`--environment`: a built-in, a class, or one as `FILE.py:NAME`")
    options: dict[str, Any] = setting({}, "Keywords for its constructor")
    tools: tuple[Any, ...] = setting((), "`--tool`: functions, or each as `FILE.py:NAME`")
    max_turns: int = setting(8, "The most replies in an episode", 1)
    turn_tokens: int | None = setting(
        None, "The most tokens in one reply; by default the episode's limit", 1
    )
    timeout_seconds: float = setting(
        60.0, "The time limit for one call of the environment", 1e-3, 86_400
    )
    retries: int = setting(2, "How often a failed call is tried again on a new instance", 0)
    parallel: int = setting(256, "How many episodes each process runs at once, on threads", 1, 4096)

    @property
    def is_given(self) -> bool:
        """Whether completions are episodes, in an environment or with tools alone."""
        return bool(self.name or self.tools)


@dataclass(frozen=True)
class BatchConfig:
    prompts: int = setting(8, "Prompts per step, over all devices", 1, MAX_ROWS)
    group_size: int = setting(8, "Completions per prompt", 1, MAX_GROUP)
    microbatch_rows: int | None = setting(
        None,
        "How many full-length completions fit in one device's microbatch; by default chosen for "
        "you",
        1,
    )


@dataclass(frozen=True)
class SamplerConfig:
    max_new_tokens: int = setting(
        256,
        "The most tokens in a completion or episode; for a flow, the denoising steps",
        1,
        MAX_LENGTH,
    )
    temperature: float = setting(
        1.0,
        "The temperature of sampling and of training's log-probs; for a flow, the noise level. "
        "Only evaluation may use 0",
        0,
    )
    top_k: int = setting(0, "Draw from the k likeliest tokens; 0 is off", 0)
    top_p: float = setting(1.0, "Draw from the likeliest tokens that hold this mass", 1e-6, 1)
    stop: tuple[str, ...] = setting((), "Strings that end a completion, and stay in it")
    cache_gigabytes: float | None = setting(
        None, "KV cache per device; by default what memory allows", 1e-9
    )
    staleness: int = setting(0, "How many steps the sampling weights lag behind training", 0, 1024)
    partial_rollouts: bool = setting(False, "Carry unfinished completions over to the next step")
    max_age: int = setting(8, "With partial rollouts, the most steps that a group is carried", 1)


@dataclass(frozen=True)
class OptimizerConfig:
    name: Any = setting(
        "adamw",
        "An optimiser from Optax, JAX's `torch.optim`: its name, `FILE.py:NAME`, or the object",
    )
    options: dict[str, Any] = setting({}, "Keywords for it, such as `b2`")
    learning_rate: float = setting(1e-6, "The peak learning rate", 0)
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "The decay after warm-up: `constant`, `linear` or `cosine`"
    )
    warmup_steps: int = setting(0, "Steps of linear warm-up", 0)
    final_fraction: float = setting(0.0, "The share of the peak at which the decay ends", 0, 1)
    horizon: int | None = setting(
        None, "The step at which schedules end; by default the `steps` that the run began with", 1
    )
    weight_decay: float = setting(0.0, "Weight decay of matrices; norms and biases have none", 0)
    clip_norm: float = setting(1.0, "Largest global norm of the gradient; 0 is off", 0)


@dataclass(frozen=True)
class WarmStartConfig:
    steps: int = setting(0, "Steps of supervised fine-tuning before reinforcement learning", 0)
    data: Any = setting(None, "Rows with a `completion`, `solution` or answer; by default `--data`")
    rows: int = setting(32, "Rows per step", 1, MAX_ROWS)
    learning_rate: float = setting(
        1e-5,
        "AdamW's peak rate. It warms up for 5% of the steps, then decays linearly to a tenth",
        0,
    )
    max_tokens: int | None = setting(
        None, "Longest target; by default `sampler.max_new_tokens`", 1, MAX_LENGTH
    )


@dataclass(frozen=True)
class ScorerConfig:
    kind: Literal["bradley_terry", "advantage_model", "ranker"] | None = setting(
        None, "`grpox fit --kind`: `bradley_terry` (the default), `advantage_model` or `ranker`"
    )
    freeze: bool = setting(False, "Fit the head alone, on a frozen backbone")
    margin: float = setting(
        2.5, "The margin m within which the Advantage Model keeps its scores", 1e-9
    )
    margin_column: str | None = setting(None, "A column that gives each row its own margin")
    beta: float = setting(1.0, "The weight of the loss that enforces the margin", 0)
    count: int = setting(4, "N in the Advantage Model's importance-weighted baseline", 1)


@dataclass(frozen=True)
class EvalSetConfig:
    data: Any = setting(None, "Prompts to evaluate; by default a built-in task's held-out split")
    split: str = setting("test", "The split, where the source has several")
    rewards: tuple[Any, ...] = setting(
        (), "The rewards to evaluate with; by default those of training"
    )
    limit: int | None = setting(None, "Use only the first so many prompts", 1)
    samples: int = setting(1, "Completions per prompt", 1, MAX_GROUP)
    k: tuple[int, ...] = setting((), "Each k of pass@k; by default 1 and `samples`")
    temperature: float | None = setting(
        None, "The temperature; by default the sampler's, and 0 is greedy", 0
    )
    max_new_tokens: int | None = setting(
        None, "The longest completion; by default the sampler's", 1, MAX_LENGTH
    )
    lessons: str | None = setting(
        None,
        "A file of lines to put before each question; by default any that `training_free_grpo` "
        "learned",
    )


@dataclass(frozen=True)
class EvalConfig(EvalSetConfig):
    every: int = setting(0, "Steps between evaluations; the start and the end always have one", 0)
    sets: dict[str, Any] = setting(
        {}, "Named evaluation sets, each with any `eval.` keys but `every` and `sets`"
    )


@dataclass(frozen=True)
class MeshConfig:
    data: int | None = setting(None, "Data parallelism: the number of copies of the weights", 1)
    fsdp: int | None = setting(
        None, "FSDP: how many devices share each copy; by default all that remain", 1
    )
    sampler: int = setting(0, "Further devices that only sample, with `sampler.staleness`", 0)
    tensor: int = setting(1, "Tensor parallelism: how many devices share each matmul", 1)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = setting(50, "Steps between checkpoints, or 0 to save only the last step", 0)
    keep: int = setting(2, "How many of the latest to keep", 1)


@dataclass(frozen=True)
class LogConfig:
    completions: int = setting(16, "How many completions to log per step", 0)
    tensorboard: bool = setting(True, "Write TensorBoard events")
    wandb_project: str | None = setting(None, "Log to this W&B project")
    trackio_project: str | None = setting(None, "Log to this Trackio project")
    mlflow_experiment: str | None = setting(None, "Log to this MLflow experiment")
    quiet: bool = setting(False, "Show warnings only")
    profile: bool = setting(False, "`--profile`: write a profiler trace of the second step")


@dataclass(frozen=True)
class Config:
    seed: int = setting(
        0, "Fixes the order of prompts, every sample and any random weights", 0, 2**31 - 1
    )
    steps: int = setting(100, "`--steps`: a step is one batch of rollouts and its updates", 0)
    epochs: float | None = setting(
        None, "The run's length in passes over the data, in place of `steps`", 1e-9, 1e9
    )
    token_budget: int | None = setting(
        None, "Stop early once this many tokens are sampled; schedules end there too", 1
    )
    method: dict[str, Any] = setting(
        {"name": "grpo"}, "`method.name` is `--method`; `grpox explain` lists `method.PART.SETTING`"
    )
    callbacks: tuple[Any, ...] = setting(
        (), "`--callback`: each a `grpox.Callback`, or one as `FILE.py:NAME`"
    )
    model: ModelConfig = ModelConfig()
    teacher: TeacherConfig = TeacherConfig()
    reference: ReferenceConfig = ReferenceConfig()
    data: DataConfig = DataConfig()
    prompt: PromptConfig = field(default_factory=PromptConfig)
    reward: RewardConfig = RewardConfig()
    environment: EnvironmentConfig = field(default_factory=EnvironmentConfig)
    batch: BatchConfig = BatchConfig()
    sampler: SamplerConfig = SamplerConfig()
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    warm_start: WarmStartConfig = WarmStartConfig()
    scorer: ScorerConfig = ScorerConfig()
    eval: EvalConfig = field(default_factory=EvalConfig)
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()


# The class of each section, by name.
SECTIONS = {
    entry.name: entry.type
    for entry in dataclasses.fields(Config)
    if dataclasses.is_dataclass(entry.type)
}

# Settings, by prefix, that do not change what is learned, rounding aside.
INCIDENTAL = (
    *("log.", "eval.", "checkpoint.", "reward.workers", "reward.timeout_seconds", "mesh."),
    *("batch.microbatch_rows", "model.remat", "model.attention", "sampler.cache_gigabytes"),
    *("environment.timeout_seconds", "environment.retries"),
)

# These replace all other defaults in a fit.
FIT = {
    "scorer": {"kind": "bradley_terry"},
    "optimizer": {"learning_rate": 1e-4, "schedule": "linear"},
    "warm_start": {"steps": 0},
    "eval": {"limit": None},
}

# The embedded default: these replace the defaults above when the model is `tiny`.
TINY = {
    "steps": 400,
    "data": {"source": "sorting"},
    "batch": {"prompts": 32},
    "sampler": {"max_new_tokens": 10},
    "optimizer": {"learning_rate": 3e-4, "schedule": "linear"},
    "warm_start": {"steps": 60, "rows": 64, "learning_rate": 3e-3},
    "eval": {"limit": 512, "samples": 8},
    "checkpoint": {"every": 500},
    "log": {"completions": 4},
}

# These replace the defaults above when the model is a flow.
FLOW = {
    "method": {"name": "flow_grpo"},
    "batch": {"group_size": 24},
    "sampler": {"max_new_tokens": 10, "temperature": 0.7},
    "optimizer": {"learning_rate": 3e-4},
    "eval": {"max_new_tokens": 40, "temperature": 0.0},
}

"""The arms of a probe: GRPO, the positive control, the placebos, and the method under test."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from grpox.build.method import make_method
from grpox.config import resolve
from grpox.config.resolve import Tree
from grpox.core.batch import Batch
from grpox.core.errors import require
from grpox.core.parts import Context, Metrics, Need, Stage, Transform
from grpox.models import tiny
from grpox.probes.fingerprint import fingerprint
from grpox.probes.probe import MOST_SEEDS, Probe
from grpox.rewards.spec import as_reward

SCORER = "scorer"  # The reward that stands for `Probe.scorer`.
SEARCH_SEEDS = (2 * MOST_SEEDS, 2 * MOST_SEEDS + 1)
GRPO, CONTROL, METHOD = "grpo", "control", "method"
OTHER_SEEDS, NOISY, UNTRAINED = "GRPO on other seeds", "GRPO with noise", "no learning"
BASELINES = (GRPO, CONTROL, OTHER_SEEDS, NOISY)  # Those that train.
# The parts of the config on which a warm start depends.
_WARM_START_KEYS = ("model", "data", "prompt", "warm_start", "environment")


class AdvantageNoise(Transform):
    """A placebo: multiplies each completion's advantage by 1 + scale * a standard normal number."""

    stage = Stage.REWEIGHT
    scale: float = 0.1

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        noise = jax.random.normal(context.key, batch.advantages.shape)
        return batch.replace(advantages=batch.advantages * (1 + self.scale * noise)), state, {}


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A warm start or a scorer's fit, which many runs share. `key` is the hash of its settings."""

    settings: Tree
    key: str


@dataclasses.dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed and learning rate.

    Attributes:
        settings: those of its runs, before the warm start and the scorer are put in.
        key: their hash.
        start: the warm start, if there is one.
        scorer: the fit of the reward named "scorer", if it has that reward.
        seeds: those that are compared.
        tuned_as: the arm whose learning rate it takes, if it does not search for its own.
    """

    settings: Tree
    key: str
    start: Preparation | None
    scorer: Preparation | None
    seeds: Sequence[int]
    tuned_as: "Arm | None" = None

    @property
    def is_embedded(self) -> bool:
        """Whether it trains the embedded model."""
        return resolve.resolve(self.settings).model.name == tiny.NAME


def baseline_arm(probe: Probe, shared: Tree, name: str) -> Arm:
    """One of the `BASELINES`. `shared` changes the settings of them all."""
    if name == CONTROL:
        return make_arm(probe, shared, probe.control)
    grpo = make_arm(probe, shared, {})
    if name == OTHER_SEEDS:
        other_seeds = [MOST_SEEDS + seed for seed in grpo.seeds]
        return dataclasses.replace(grpo, seeds=other_seeds, tuned_as=grpo)
    if name == NOISY:
        noisy = make_arm(probe, shared, {"method": ["grpo", AdvantageNoise()]})
        return dataclasses.replace(noisy, tuned_as=grpo)
    return grpo


def make_arm(probe: Probe, shared: Tree, changes: Any) -> Arm:
    """The arm that has the probe's settings, then the `shared` ones, and then its own `changes`."""
    given = resolve.overridden(resolve.read(probe.settings), shared)
    settings = resolve.with_defaults(resolve.overridden(given, resolve.read(changes)))
    config = resolve.resolve(settings)
    log = config.log
    require(
        not (config.callbacks or log.wandb_project or log.trackio_project or log.mlflow_experiment),
        "A probe's runs take no callbacks, and write to no dashboard. Leave those settings out.",
    )
    method = make_method(config, lambda warning: None)
    start = _warm_start(resolve.with_defaults(given))
    scorer = None
    if probe.scorer and any(as_reward(r).function == SCORER for r in config.reward.functions):
        is_advantage_model = Need.EXPECTED_REWARDS in method.needs()
        fit = resolve.merge(
            resolve.read(probe.scorer),
            {"scorer": {"kind": "advantage_model"}} if is_advantage_model else {},
            {key: settings[key] for key in ("model", "prompt") if key in settings},
        )
        scorer = Preparation(fit, fingerprint(fit | {"start": start and start.key}))
    # Checked values are hashed, since the command line gives as text what Python gives as numbers.
    described = resolve.as_tree(config) | {"method": method, "scorer": scorer and scorer.key}
    return Arm(settings, fingerprint(described), start, scorer, range(probe.seeds))


def _warm_start(settings: Tree) -> Preparation | None:
    config = resolve.resolve(settings)
    if not config.warm_start.steps:
        return None
    fit: Tree = {key: settings[key] for key in _WARM_START_KEYS if key in settings}
    fit["sampler"] = {"max_new_tokens": config.sampler.max_new_tokens}
    checked = resolve.as_tree(config)
    key = fingerprint({key: checked[key] for key in _WARM_START_KEYS} | {"length": fit["sampler"]})
    # A run cannot be built without its rewards and its evaluation, but neither changes the fit.
    rewards = [r for r in config.reward.functions if as_reward(r).function != SCORER]
    unused = {"steps": 0, "reward": {"functions": rewards}, "batch": settings.get("batch", {})}
    # The mesh is not part of the key, but a large model may need it to fit in memory.
    mesh = checked["mesh"] | {"sampler": 0}
    return Preparation(fit | unused | {"mesh": mesh}, key)

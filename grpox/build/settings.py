"""Turns a verb's arguments into a config, with whatever a stored run adds to them."""

from pathlib import Path
from typing import Any

from grpox.build.models import find_run
from grpox.config import resolve
from grpox.config.resolve import Tree
from grpox.config.schema import Config, ModelConfig
from grpox.core.errors import require
from grpox.models import peft_config
from grpox.rewards.execution.registry import CODE_VERIFIERS
from grpox.rewards.verifiers.builtin import BUILTINS
from grpox.runs import resume
from grpox.runs.run_folder import RunFolder

# The settings, by prefix, that the evaluation of a run takes over from the run's config.
_INHERITED = (
    *("prompt.", "sampler.", "reward.", "data.", "eval.", "batch.", "seed", "environment."),
    *("model.dtype", "model.flow", "model.image_splitting"),
)


def training_config(config: Any, settings: dict[str, Any], folder: RunFolder | None) -> Config:
    """The config that `train`'s arguments describe, with what the run in `folder` has stored."""
    given = resolve.overridden(resolve.read(config), resolve.read(settings))
    if folder is not None:
        given = resume.with_stored(given, folder)
    return resolve.resolve(given)


def evaluation_settings(config: Any, settings: dict[str, Any]) -> Tree:
    """The settings that `evaluate`'s arguments give, on top of those of a run given as `model`."""
    keywords = resolve.read(settings)
    given = resolve.merge(resolve.read(config), keywords)

    # As keywords, the data and its split name what to evaluate, whatever the config's sets are.
    flat_keywords = resolve.flatten(keywords)
    if "data.source" in flat_keywords:
        given["eval"] = given.get("eval", {}) | {"data": flat_keywords["data.source"], "sets": {}}
    if "data.split" in flat_keywords:
        given["eval"] = given.get("eval", {}) | {"split": flat_keywords["data.split"]}

    flat = resolve.flatten(given)
    name = flat.get("model.name")
    require(
        name or "model.flow" in flat,
        "No model is given. Add --model with a hub id, a folder or a run.",
    )
    run = find_run(str(name)) if name else None
    if run is None:
        return given
    folder, _ = run
    return _with_inherited(given, folder.read_record())


def training_rewards(model: str) -> tuple[dict[str, Any], ...]:
    """The built-in verifiers with which a run was trained; none if the model is no run.

    A run that used its data's default reward has no reward among its settings, so they are read
    from its record. What its method added, such as `repetition`, is no verifier.
    """
    run = find_run(model)
    if run is None:
        return ()
    folder, _ = run
    verifiers = {name for name, builtin in BUILTINS.items() if builtin.verifier}
    verifiers.update(CODE_VERIFIERS)
    record = folder.read_record()
    rewards = [reward for reward in record["rewards"] if reward["function"] in verifiers]
    if "teacher" in record and not record["config"]["reward"]["functions"]:
        return tuple(reward | {"role": None} for reward in rewards)  # They only measured it.
    return tuple(reward for reward in rewards if reward["role"] is None)


def model_from_warm_start(warm_start: Path, model: ModelConfig) -> Tree:
    """The model settings of a run that starts from the weights of a warm start of `model`.

    Any adapter is merged into those weights, and the run trains a new one like it.
    """
    settings: Tree = {"name": str(warm_start), "revision": None, "adapter": None}
    if model.adapter:
        settings["lora_rank"], settings["lora_alpha"] = peft_config.adapter_settings(model.adapter)
        settings["rslora"] = peft_config.is_rank_stabilized(model.adapter)
    return settings


def _with_inherited(given: Tree, record: dict[str, Any]) -> Tree:
    """The settings for evaluating a run: on the given prompts, or else on its own sets."""
    stored = record["config"]
    if any(key.startswith(("eval.data", "eval.sets")) for key in resolve.flatten(given)):
        stored["eval"] |= {"data": None, "sets": {}, "limit": None}
        stored["data"]["source"] = None
    elif stored["eval"]["data"] or stored["eval"]["sets"]:
        stored["data"]["source"] = None
    else:
        require(
            record["data"]["has_held_out"],
            "This run has no held-out prompts of its own. Add --data with those to evaluate.",
        )
    return resolve.merge(resume.stored_settings(record, given, _INHERITED), given)

"""A run's record, and what may differ from it when the run is resumed."""

from typing import Any

from grpox.api.experiment import Experiment
from grpox.config.resolve import Tree, as_tree, flatten, merge, read
from grpox.core.errors import require
from grpox.rewards.spec import as_reward
from grpox.training.run_folder import REDACTED, RunFolder, redact

# None of these changes what is learned, rounding aside.
_MAY_CHANGE = (
    *("steps", "log.", "eval.", "checkpoint.", "reward.workers", "reward.timeout_seconds"),
    *("mesh.", "batch.microbatch_rows", "model.remat", "sampler.cache_gigabytes"),
)
_OBJECT = "<Python object>"
# Compared by content, so that files can move.
_BY_HASH = ("data.source", "model.name", "model.revision", "warm_start.data")


def with_stored(given: Tree, record: dict[str, Any]) -> Tree:
    """The settings for resuming a run: its automatic choices, unless they are given.

    If nothing is given that defines the experiment, as in `--workdir RUN --steps 200`, the rest
    comes from the record too.
    """
    flat = flatten(given)
    chosen = {
        key: value for key, value in record["chosen"].items() if flat.get(key) in (None, "auto")
    }
    if all(key.startswith(_MAY_CHANGE) for key in flat):
        given = merge(stored_settings(record, given), given)
    return merge(given, read(chosen))


def stored_settings(record: dict[str, Any], given: Tree, keys: tuple[str, ...] = ("",)) -> Tree:
    """The record's settings that start with one of `keys` and are not given anew."""
    anew = flatten(given)
    stored = {
        k: v for k, v in flatten(record["config"]).items() if k.startswith(keys) and k not in anew
    }
    lost = [key for key, value in stored.items() if _OBJECT in str(value) or REDACTED in str(value)]
    require(not lost, f"The run's record does not hold {', '.join(lost)}. Give the same again.")
    return read(stored)


def make_record(experiment: Experiment) -> dict[str, Any]:
    """The contents of the run's config.json."""
    config, policy = experiment.config, experiment.learner.policy
    model, examples = experiment.model.identity(), experiment.task.prompts.examples
    fitted = experiment.demonstrations
    return redact({
        "config": _storable(as_tree(config)),
        "chosen": {
            "model.dtype": policy.decoder.dtype,
            "model.remat": policy.decoder.remat,
            "batch.microbatch_rows": policy.microbatch_rows,
            "sampler.cache_gigabytes": policy.cache_bytes / 1e9,
            "optimizer.horizon": config.optimizer.horizon or max(1, config.steps),
            **({"model.revision": model["revision"]} if experiment.model.is_checkpoint else {}),
        },
        "method": {"name": experiment.method.name, "settings": experiment.method.settings()},
        "rewards": [reward.describe() for reward in experiment.task.scorer.rewards],
        "model": model,
        "lora_scale": policy.decoder.lora_scale,
        "data": {
            "name": examples.name,
            "revision": examples.revision,
            "sha256": examples.fingerprint,
            "rows": len(experiment.task.prompts),
            "has_held_out": examples.has_held_out,
            "warm_start_sha256": fitted.prompts.examples.fingerprint if fitted else None,
        },
    })  # fmt: skip


def refuse_changes(folder: RunFolder, stored: dict[str, Any], new: dict[str, Any]) -> None:
    """Stops if `new` describes another experiment than the one in the folder."""
    old, now = _identity(stored), _identity(new)
    changes = [
        f"  {key} was {old.get(key)!r} and is now {now.get(key)!r}"
        for key in sorted(old.keys() | now.keys())
        # A setting that only one side has was added by a later version, or belongs to a part.
        if key in old and key in now and old[key] != now[key]
    ]
    way_out = f"Undo that, or use another --workdir; --init-from {folder.path} keeps the weights."
    lines = [f"{folder.path} holds a run with other settings:", *changes, way_out]
    require(not changes, "\n".join(lines))


def _identity(record: dict[str, Any]) -> Tree:
    settings = flatten(record["config"]) | record["chosen"]
    skipped = (*_MAY_CHANGE, *_BY_HASH, "method.", "reward.functions")
    open_ended = ("optimizer.options", "prompt.chat_template_kwargs")
    return {
        **{
            key: value
            for key, value in settings.items()
            if not key.startswith(skipped + open_ended)
        },
        **{key: record["config"][key.split(".")[0]][key.split(".")[1]] for key in open_ended},
        **flatten(record["method"]["settings"], "method."),
        "the method": sorted(record["method"]["name"].split("+")),
        "the list of rewards": record["rewards"],
        "the model's hash": record["model"]["sha256"],
        "the data's hash": record["data"]["sha256"],
        "the warm start's data's hash": record["data"]["warm_start_sha256"],
    }


def _storable(value: Any, key: str = "") -> Any:
    if type(value) is dict:
        return {name: _storable(item, name) for name, item in value.items()}
    if key in ("data", "source") and not isinstance(value, str | int | None):
        return _OBJECT  # Rows, which may be many.
    if key in ("functions", "rewards"):  # As fields, from which `describe` drops credentials.
        rewards = map(as_reward, value if type(value) in (list, tuple) else [value])
        return [r.describe() if isinstance(r.function, str) else _OBJECT for r in rewards]
    if type(value) in (list, tuple):
        return [_storable(item) for item in value]
    return value if isinstance(value, str | int | float | None) else _OBJECT

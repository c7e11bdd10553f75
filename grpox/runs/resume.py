"""Resuming a run: what its record supplies, and what may differ from that record."""

from collections.abc import Callable, Mapping
from typing import Any

from grpox.config.resolve import Tree, as_tree, flatten, merge, read
from grpox.config.schema import FIT, INCIDENTAL, TINY, Config
from grpox.core.errors import require
from grpox.core.method import Method
from grpox.models.source import cached_fingerprint
from grpox.rewards.spec import as_reward
from grpox.runs.checkpoints import saved_steps
from grpox.runs.corrected_defaults import with_implied_settings, with_recorded_defaults
from grpox.runs.record import OBJECT, Record, storable
from grpox.runs.run_folder import RunFolder
from grpox.runtime import hosts
from grpox.runtime.redaction import REDACTED, redact

# The settings, by prefix, that a resumed run may change.
_MAY_CHANGE = ("steps", "epochs", "callbacks", *INCIDENTAL)
# These name files, which are compared by their contents so that they can be moved.
_COMPARED_BY_HASH = (
    *("data.source", "warm_start.data", "prompt.chat_template"),
    *("model.name", "model.revision", "model.adapter", "model.flow", "model.family"),
    *("teacher.name", "teacher.revision", "reference.name", "reference.revision"),
)
# These hold any keys that the user likes, so each is compared as one dictionary.
_COMPARED_WHOLE = ("optimizer.options", "prompt.chat_template_kwargs", "environment.options")


def with_stored(given: Tree, folder: RunFolder) -> Tree:
    """The given settings, with what the run in `folder` chose automatically for those left open.

    The microbatch, recomputation and cache are chosen again, since the hardware may be another.
    If nothing is given that defines the experiment, as in `--workdir RUN --steps 200`, all other
    settings come from the record too.
    """
    record, has_saved = _read_on_leader(folder)
    if record is None:
        return given
    flat = flatten(given)
    if all(key.startswith(_MAY_CHANGE) for key in flat):
        stored = stored_settings(record, given)
        if "steps" in flat or "epochs" in flat:  # Either one replaces the stored length.
            stored = {key: value for key, value in stored.items() if key not in ("steps", "epochs")}
        given = merge(stored, given)
    if not has_saved:
        return given
    given = with_recorded_defaults(given, flatten(record["method"]["settings"], "method."))
    chosen = {
        key: value
        for key, value in record["chosen"].items()
        if flat.get(key) in (None, "auto") and not key.startswith(INCIDENTAL)
    }
    return merge(given, read(chosen | _steps_of_other_runs(record, flatten(given))))


def _steps_of_other_runs(record: Record, given: Tree) -> Tree:
    """Keeps a teacher or reference that is a run at its recorded step, if it has trained on."""
    pinned = {}
    for role in ("teacher", "reference"):
        name, recorded = given.get(f"{role}.name"), record.get(role, {})
        if recorded.get("is_run") and name and RunFolder(name).location == recorded["name"]:
            pinned[f"{role}.name"] = f"{recorded['name']}:{recorded['revision']}"
    return pinned


def stored_settings(record: Record, given: Tree, prefixes: tuple[str, ...] = ("",)) -> Tree:
    """The record's settings that start with one of the prefixes and are not given anew."""
    given_keys = flatten(given).keys()
    recorded = flatten(record["config"]) | {"prompt.chat_template": record["chat_template"]}
    if recorded.get("model.family"):  # The record's entry for the model has its whole path.
        recorded["model.family"] = record["model"].get("family")
    stored = {
        key: value
        for key, value in recorded.items()
        if key.startswith(prefixes) and key not in given_keys
    }
    lost = [key for key, value in stored.items() if OBJECT in str(value) or REDACTED in str(value)]
    require(not lost, f"The run's record does not hold {', '.join(lost)}. Give the same again.")
    return read(stored)


def defining_settings(config: Config, method: Method) -> Tree:
    """The settings that decide what a run learns, flat and without secrets. No file is read."""
    settings = {
        key: value
        for key, value in flatten(storable(as_tree(config))).items()
        if not key.startswith((*_MAY_CHANGE, "method."))
    }
    settings["optimizer.horizon"] = config.optimizer.horizon or config.steps
    settings["method"] = method.name
    if config.epochs:  # It fixes the horizon, once the data has been read.
        settings["epochs"] = config.epochs
    return redact(settings | flatten(method.settings(), "method."))


def has_progress(folder: RunFolder) -> bool:
    """Whether the folder holds a run that has saved anything. Until then, its settings are free."""
    places = ("checkpoints", "warm_start/checkpoints")
    has_checkpoint = any(saved_steps(folder.store / place) for place in places)
    # The best weights may be those of step 0, which are no progress.
    return folder.exists() and (
        has_checkpoint or any(step > 0 for step in saved_steps(folder.store / "best"))
    )


def refuse_changes(folder: RunFolder, new: Record, warn: Callable[[str], None]) -> None:
    """Stops unless the run with the record `new` can start, or go on, in the folder.

    An edit to a user's file is only warned of, so that a reward that crashed can be mended.
    """
    folder.refuse_other_content()
    if not has_progress(folder):
        return
    stored = folder.read_record()
    changes = _changes(stored, new)
    advice = (
        f"Undo that, or use another --workdir; --init-from {folder.location} keeps the weights."
    )
    lines = [f"{folder.location} holds a run with other settings:", *changes, advice]
    require(not changes, "\n".join(lines))

    last = max(saved_steps(folder.store / "checkpoints"), default=0)
    steps = new["config"]["steps"]
    require(last <= steps, f"{folder.location} is at step {last}, beyond {steps}. Raise --steps.")
    for file, digest in stored.get("code", {}).items():
        if new["code"].get(file, digest) != digest:
            warn(
                f"{file} has been edited since step {last} of {folder.location}. Any later steps "
                "use the new code, so the run may differ from an unbroken one."
            )


def is_same_model(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the `model` entries of a run's stored record and its new one name the same weights.

    The hash that grpox 0.1.0 recorded for a hub model may be made of Xet hashes, and then matches
    no fingerprint. The recorded commit still fixes the weights.
    """
    if recorded["sha256"] == now["sha256"]:
        return True
    name, commit = recorded["name"], recorded["revision"]
    if not (recorded["is_checkpoint"] and now["is_checkpoint"] and commit):
        return False
    if (name, commit) == (now["name"], now["revision"]):
        return True
    return cached_fingerprint(name, commit) == now["sha256"]


def refuse_differences(record: Record) -> None:
    """Stops unless every process runs the same experiment on the same files."""
    config = record["config"]
    # A resume may change these, but processes that differed in them would fall out of step.
    schedule = {key: config[key] for key in ("steps", "mesh", "checkpoint", "callbacks")}
    schedule["eval"] = record["evaluation_sha256"], config["eval"]["every"]
    code = {f"the text of {file}": digest for file, digest in record["code"].items()}
    first, *others = hosts.all_gather(
        lambda: identity_of(record) | record["chosen"] | schedule | code
    )
    for index, other in enumerate(others, start=1):
        keys = [key for key in first if other.get(key) != first[key]]
        require(
            not keys,
            f"Processes 0 and {index} differ in {', '.join(keys)}. Give every process the same "
            "command and files.",
        )


@hosts.on_leader
def _read_on_leader(folder: RunFolder) -> tuple[Record | None, bool]:
    """The folder's record if it has one, and whether its run has saved anything."""
    if not folder.exists():
        return None, False
    return folder.read_record(), has_progress(folder)


def _changes(stored: Record, new: Record) -> list[str]:
    """A line for each difference between the records that makes them different experiments."""
    after = identity_of(new)
    before = _implied_settings(after) | with_implied_settings(identity_of(stored))
    if is_same_model(stored["model"], new["model"]):
        del before["the model's hash"]
    if before["optimizer.horizon"] is None:  # So far the run has had no steps to fix one.
        del before["optimizer.horizon"]
    # A setting that only one side has belongs to a part, and the method is compared by name.
    return [
        f"  {key} was {before[key]!r} and is now {after[key]!r}"
        for key in sorted(before.keys() & after.keys())
        if before[key] != after[key]
    ]


def identity_of(record: Record) -> Tree:
    """All that must stay the same over a run, under the names that an error message shows."""
    compared_apart = (*_COMPARED_BY_HASH, *_COMPARED_WHOLE, "method.", "reward.functions")
    identity = {
        key: value
        for key, value in (flatten(record["config"]) | record["chosen"]).items()
        if not key.startswith((*_MAY_CHANGE, *compared_apart))
    }
    for key in _COMPARED_WHOLE:
        section, name = key.split(".")
        identity[key] = record["config"].get(section, {}).get(name, {})
    reward_defaults = as_reward("").describe()  # For the fields that an older record lacks.
    return identity | {
        **flatten(record["method"]["settings"], "method."),
        "the method": sorted(record["method"]["name"].split("+")),
        "the list of rewards": [reward_defaults | reward for reward in record["rewards"]],
        "the model's hash": record["model"]["sha256"],
        "the teacher's hash": record.get("teacher", {}).get("sha256"),
        "the reference's hash": record.get("reference", {}).get("sha256"),
        "the adapter's hash": record["adapter_sha256"],
        "the chat template": record["chat_template"],
        "the data's hash": record["data"]["sha256"],
        "the warm start's data's hash": record["data"]["warm_start_sha256"],
    }


def _implied_settings(current: Tree) -> Tree:
    """What a run had in effect for each setting, should its record be older than that setting.

    That was a default: the schema's, the embedded model's or a fit's. If the current value is any
    of those, it is taken to be the one.
    """
    schema, tiny, fit = (redact(flatten(tree)) for tree in (as_tree(Config()), TINY, FIT))
    implied = {}
    for key in schema.keys() & current.keys():
        defaults = (schema[key], tiny.get(key, schema[key]), fit.get(key, schema[key]))
        implied[key] = current[key] if current[key] in defaults else schema[key]
    return implied

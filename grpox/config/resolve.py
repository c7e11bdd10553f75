"""Merges config files, flags and keywords into a checked `Config`."""

import dataclasses
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from grpox.config.limits import check_batch
from grpox.config.schema import FLOW, SECTIONS, TINY, Config, EvalConfig, EvalSetConfig
from grpox.core.errors import UserError, require, unknown
from grpox.core.settings import convert, parse
from grpox.core.user_calls import calling, describe_failure
from grpox.runtime.user_code import load_module

Tree = dict[str, Any]  # Settings as nested dictionaries, with a level for each part of a key.
T = TypeVar("T")

# The keywords and flags that are short for a setting, as `--model` is for `model.name`.
SHORT_FORMS = {
    "model": "model.name",
    "data": "data.source",
    "reward": "reward.functions",
    "method": "method.name",
    "steps": "steps",
    "environment": "environment.name",
    "tools": "environment.tools",
    "flow": "model.flow",
    "teacher": "teacher.name",
    "callbacks": "callbacks",
}
# These settings hold keywords for a user's code. No type is declared for their values, so text
# from the command line is parsed.
_UNTYPED_KEYWORDS = ("options", "chat_template_kwargs")


def new_config() -> Any:
    """An empty `ml_collections.ConfigDict` with every section, for a config file to fill in."""
    from ml_collections import ConfigDict

    return ConfigDict({name: {} for name in (*SECTIONS, "method")})


def read(source: Any) -> Tree:
    """The settings in a ConfigDict, a dictionary or `FILE.py[:ARGUMENT]`; keys may be dotted."""
    if isinstance(source, str | os.PathLike):
        source = run_file(os.fspath(source), "get_config")
    require(
        source is None or _is_tree(source),
        f"A config is a ConfigDict, a dictionary or a Python file, not {type(source).__name__}.",
    )
    tree: Tree = {}
    for key, value in (source or {}).items():
        path = str(key).split(".")
        if len(path) == 1 and key in SHORT_FORMS and not _is_section(key, value):
            path = SHORT_FORMS[key].split(".")
        tree = merge(tree, _nest(path, value))
    return tree


def merge(*trees: Tree) -> Tree:
    """Joins trees of settings. Where they share a key, at any depth, the later one wins."""
    merged: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            if type(value) is dict and type(merged.get(key)) is dict:
                value = merge(merged[key], value)
            merged[key] = value
    return merged


def overridden(base: Tree, changes: Tree) -> Tree:
    """`base` with a user's `changes` on top. If those set `steps`, its `epochs` are dropped."""
    if "steps" in changes:
        base = {key: value for key, value in base.items() if key != "epochs"}
    return merge(base, changes)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """The tree's leaves under dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        if type(value) is dict:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def with_defaults(given: Tree) -> Tree:
    """`given` on top of the defaults for its kind of model, which replace the schema's."""
    flat = flatten(given)
    model_defaults: Tree = {}
    if flat.get("model.flow"):
        model_defaults = FLOW
    elif flat.get("model.name", "tiny") == "tiny":
        model_defaults = TINY
    return merge({"method": {"name": "grpo"}}, model_defaults, given)


def resolve(given: Tree) -> Config:
    """The defaults with `given` on top. Unknown keys, types and values out of range are refused."""
    config = build_section(Config, with_defaults(given), "")
    for part, settings in config.method.items():
        require(
            part == "name" or isinstance(settings, dict),
            f"method.{part} is not a setting. `grpox explain` lists each method.PART.SETTING.",
        )
    require(all(config.sampler.stop), "sampler.stop holds an empty string. Write [] for none.")
    _check_sizes(config)
    return config


def _check_sizes(config: Config) -> None:
    """Refuses settings that are each within their bounds, but together make too large a batch."""
    batch, warm_start, length = config.batch, config.warm_start, config.sampler.max_new_tokens
    rows = {"batch.prompts": batch.prompts, "batch.group_size": batch.group_size}
    check_batch(rows, "sampler.max_new_tokens", length)
    if warm_start.steps:
        rows = {"warm_start.rows": warm_start.rows}
        check_batch(rows, "warm_start.max_tokens", warm_start.max_tokens or length)
    for name, eval_set in eval_sets(config.eval).items():
        prefix = f"eval.sets.{name}." if config.eval.sets else "eval."
        rows = {f"{prefix}samples": eval_set.samples}
        check_batch(rows, f"{prefix}max_new_tokens", eval_set.max_new_tokens or length)


def eval_sets(config: EvalConfig) -> dict[str, EvalSetConfig]:
    """The named evaluation sets, or else one called `test`.

    A set has the `eval` section's value for each setting that it leaves out.
    """
    shared = {
        field.name: getattr(config, field.name) for field in dataclasses.fields(EvalSetConfig)
    }
    sets = {}
    for name, settings in (config.sets or {"test": {}}).items():
        if type(settings) is not dict:  # A set may be given by its data alone.
            settings = {"data": settings}
        sets[name] = build_section(EvalSetConfig, shared | settings, f"eval.sets.{name}.")
    return sets


def as_tree(config: Config) -> Tree:
    """A config as nested dictionaries. The values in its sections are not copied."""
    return {
        name: dict(vars(value)) if name in SECTIONS else value
        for name, value in vars(config).items()
    }


def defaults() -> Tree:
    """The schema's defaults as flat JSON values, which is how a record would hold them."""
    return json.loads(json.dumps(flatten(as_tree(Config()))))


def build_section(section: type[T], values: Any, prefix: str) -> T:
    """An instance of a config class from the given values. `prefix` starts each of their keys."""
    fields = {field.name: field for field in dataclasses.fields(section)}  # type: ignore[arg-type]
    require(
        isinstance(values, dict),
        f"{prefix[:-1]} is a section, not a setting. Its keys: {', '.join(fields)}.",
    )
    checked: Tree = {}
    for name, value in values.items():
        key = prefix + name
        if name not in fields:
            raise _unknown_key(prefix, name, fields)
        if key in SECTIONS:
            checked[name] = build_section(SECTIONS[key], value, key + ".")  # type: ignore[arg-type]
        else:
            checked[name] = _checked_value(fields[name], key, value)
    return section(**checked)


def _checked_value(field: dataclasses.Field[Any], key: str, value: Any) -> Any:
    """The value as the field's type, after checking its bounds."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    value = convert(value, field.type, key)
    if field.name in _UNTYPED_KEYWORDS:
        return {
            keyword: parse(item) if isinstance(item, str) else item
            for keyword, item in value.items()
        }
    if isinstance(value, int | float):
        low, high = field.metadata["bounds"]
        require(value >= low, f"{key} is {value}, but must be at least {low}.")
        require(value <= high, f"{key} is {value}, but must be at most {high}.")
    return value


def _unknown_key(prefix: str, name: str, known_names: Iterable[str]) -> UserError:
    """The error for a key that the schema lacks. The user may have left out its section."""
    if not prefix:
        # Someone who writes `beta` means the KL's, and would be misled by `scorer.beta`.
        meant = [key for key in defaults() if key.endswith(f".{name}") and key != "scorer.beta"]
        if meant:
            suggestions = " or ".join(repr(key) for key in meant)
            return UserError(f"Unknown config key {name!r}. Did you mean {suggestions}?")
    return unknown("config key", prefix + name, (prefix + known for known in known_names))


def _is_tree(value: Any) -> bool:
    return type(value) is dict or type(value).__name__ in ("ConfigDict", "FrozenConfigDict")


def _is_section(key: str, value: Any) -> bool:
    """Whether the value of a short form is a whole section. A reward may be a dictionary too."""
    return _is_tree(value) and not (key == "reward" and "function" in value)


def _nest(path: list[str], value: Any) -> Tree:
    """The tree that holds `value` at `path`, with any dotted keys inside it expanded."""
    if _is_tree(value) and path != ["reward", "functions"]:
        keys = _keys_as_given(value) if path[-1:] == ["source"] else list(value)
        value = merge(*(_nest(str(key).split("."), value[key]) for key in keys))
    for key in reversed(path):
        value = {key: value}
    return value


def _keys_as_given(tree: Any) -> list[Any]:
    """A ConfigDict would sort its keys, and `data.weights` go by the order of the sources."""
    return list(getattr(tree, "_fields", tree))


def run_file(spec: str, name: str) -> Any:
    """What the function `name` in `FILE.py[:ARGUMENT]` returns."""
    stem, separator, argument = spec.rpartition(".py:")
    file = stem + ".py" if separator else spec
    arguments = [argument] if separator else []
    function = getattr(load_module(file), name, None)
    if not callable(function):
        raise UserError(f"{file} must define {name}(), which returns the settings.")
    require(
        not arguments or inspect.signature(function).parameters,
        f"{name}() in {file} takes no argument, but got {argument!r}.",
    )
    try:
        with calling(f"{name}() in {file}"):
            config = function(*arguments)
    except Exception as error:
        raise UserError(f"{name}() in {file} fails: {describe_failure(error)}") from error
    require(config is not None, f"{name}() in {file} returns nothing. End it with a return.")
    return config

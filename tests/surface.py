"""The public surface, one fact a line.

`python -m tests.surface` adds the new lines to tests/fixtures/surface.txt, and never removes one.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import typing

import grpox
import grpox.families
import grpox.kernels
from grpox.build import environments
from grpox.cli import arguments as cli_arguments
from grpox.config import resolve, schema, sweep
from grpox.data.tasks import gym, miniwob, rooms
from grpox.data.tasks.builtin import TASKS
from grpox.methods.catalog import registry
from grpox.rewards.verifiers.builtin import BUILTINS
from grpox.runtime import hardware
from tests.requirements import ROOT

RELEASED = ROOT / "tests/fixtures/surface.txt"
CORRECTED = ROOT / "tests/fixtures/surface_corrections.txt"
# What only grpox itself may use of public classes.
PRIVATE = {
    "Batch": {"restore_row", "stored_row"},
    "Completion": {"episode", "full_text", "replies", "reply"},
    "Example": {"final_answer", "images"},
    "Method": {"active", "configure", "init", "needs", "objective", "settings", "transform"},
    "Part": {"needs_beside"},
    "Reward": {"describe"},
    "Rollouts": {"read"},
    "Stage": {"exclusive"},
}
# Of the classes in `grpox.families`, only these attributes are public.
FAMILY_MEMBERS = {
    "Family": "model_type model_class read table without_effect",
    "Architecture": "vocab hidden intermediate layers heads kv_heads head_dim context norm_eps "
    "tied stored_root family_table layer axis_sizes embed final_norm",
    "LayerKind": "cache weight_names block",
    "Layer": "positions weight project rms_norm attend",
    "KeyValues": "heads head_dim window",
    "Rotary": "theta share read rotate",
    "WeightSpec": "axes stored_as transposed lora decay",
}
# Users never build these.
RETURNED = (
    *("Comparison", "Completion", "Example", "ProbeProfile", "ProbeResult"),
    *("Rollouts", "Run", "Step", "Verdict"),
)


def arguments(name, function):
    yield name
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if own.kind is own.POSITIONAL_OR_KEYWORD else ""
        stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
        plain = isinstance(own.default, str | int | float | tuple | None)
        default = "" if own.default is own.empty else f"={own.default!r}" if plain else "=..."
        if own.name != "self":
            yield f"{name}({stars}{own.name}{default}){where}"


def members(kind):
    """A class's public attributes, apart from those of Python's own base classes."""
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    own = [base for base in kind.__mro__ if base.__module__.startswith("grpox.")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    private = {name for base in own for name in PRIVATE.get(base.__name__, ())}
    return sorted(name for name in names - private if not name.startswith("_"))


def kernels():
    """Each module's functions, by name."""
    found = {}
    for name in (module.name for module in pkgutil.iter_modules(grpox.kernels.__path__)):
        module = importlib.import_module(f"grpox.kernels.{name}")
        found[name] = {
            key: function
            for key, function in inspect.getmembers(module, inspect.isfunction)
            if function.__module__ == module.__name__ and not key.startswith("_")
        }
    return found


def families():
    for name in grpox.families.__all__:
        found, path = getattr(grpox.families, name), f"grpox.families.{name}"
        has_fixed_arguments = name in ("Family", "KeyValues", "WeightSpec", "kernel", "vector")
        yield from arguments(path, found) if has_fixed_arguments else [path]
        present = members(found) if inspect.isclass(found) else ()
        for member in sorted(set(FAMILY_MEMBERS.get(name, "").split()) & set(present)):
            value, own = getattr(found, member, None), f"{path}.{member}"
            yield from arguments(own, value) if inspect.isroutine(value) else [own]


def python():
    yield from families()
    for name in grpox.__all__:
        found, path = getattr(grpox, name), f"grpox.{name}"
        is_class = inspect.isclass(found)
        built = not is_class or not (name in RETURNED or issubclass(found, enum.Enum | Exception))
        yield from arguments(path, found) if built else [path]
        for member in members(found) if is_class else ():
            value, own = getattr(found, member, None), f"{path}.{member}"
            is_method = callable(value) and member not in inspect.get_annotations(found)
            yield from arguments(own, value) if is_method else [own]
    for module, functions in kernels().items():
        for name, function in functions.items():
            yield from arguments(f"grpox.kernels.{module}.{name}", function)


def commands():
    (every,) = (
        a for a in cli_arguments.make_parser()._actions if isinstance(a, argparse._SubParsersAction)
    )
    for name, parser in every.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag}={choice}" for choice in action.choices or ())


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for own in typing.get_args(kind) for choice in choices(own)]


def settings(prefix, values):
    for field in dataclasses.fields(values):
        key, value = prefix + field.name, getattr(values, field.name)
        if dataclasses.is_dataclass(value):
            yield from settings(f"{key}.", value)
        else:
            yield f"{key}={value!r}"
            yield from (f"{key} may be {choice}" for choice in choices(field.type))


def names():
    yield from settings("config ", schema.Config())
    yield from (f"config {name} is {key}" for name, key in resolve.SHORT_FORMS.items())
    yield from (f"sweep {key}" for key in sweep._KEYS)
    yield from (f"sweep arm {key}" for key in sweep._ARM_KEYS)
    plain = {line for part in registry.resolve("grpo").parts for line in _of_part(part)}
    for name in registry.RECIPES:
        own = {line for part in registry.resolve(name).parts for line in _of_part(part)}
        yield f"method {name}"
        yield from (f"method {name}: {line}" for line in (own if name == "grpo" else own - plain))
    for name, builtin in BUILTINS.items():
        yield f"reward {name}"
        options = inspect.signature(builtin.function).parameters.values()
        yield from (
            f"reward {name},kwargs.{own.name}={own.default!r}"
            for own in options
            if own.default is not own.empty and own.name != "step"
        )
    yield from (f"task {name}" for name in (*TASKS, gym.NAME, miniwob.NAME, rooms.NAME))
    yield from (f"environment {name}" for name in environments.BUILT_IN)
    yield from (f"device {name}" for name in hardware.KINDS)


def _of_part(part):
    return settings(f"{part.name}.", part)


def current():
    return {*python(), *commands(), *names()}


def recorded():
    return set(RELEASED.read_text().splitlines())


def corrected():
    """The recorded lines that described a wrong result."""
    return {line for line in CORRECTED.read_text().splitlines() if line and line[0] != "#"}


def released():
    return recorded() - corrected()


if __name__ == "__main__":
    RELEASED.touch()
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())))

"""Finds a probe by its name."""

import functools
import importlib
from typing import Any

from grpox.core.errors import require, unknown
from grpox.probes.probe import Probe
from grpox.runtime.user_code import load_object, names_file

DEFAULT = ("hard_prompts", "ties", "mixed_rewards", "forgetting", "diversity", "length")
PUBLISHED = (*DEFAULT, "uneven_scorers", "credit", "staleness")


def find_probe(spec: Any) -> Probe:
    """The probe that `spec` is or names: a built-in's name, or FILE.py:NAME."""
    if isinstance(spec, str) and not names_file(spec):
        if spec not in PUBLISHED:
            raise unknown("probe", spec, PUBLISHED)
        return _built_in(spec)
    found = load_object(spec) if isinstance(spec, str) else spec
    require(isinstance(found, Probe), f"{spec!r} is not a probe. Make one with grpox.Probe(...).")
    return found


@functools.cache
def _built_in(name: str) -> Probe:
    return importlib.import_module(f"grpox.probes.builtin.{name}").make()

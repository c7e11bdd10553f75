"""Hashes settings together with the code and files that they name, to know which runs to reuse."""

import dataclasses
import functools
import hashlib
import inspect
import json
import modulefinder
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpox.config.resolve import Tree, flatten


def fingerprint(settings: Tree) -> str:
    """A hash that changes with any setting, data file, or Python file of a reward or a part.

    What cannot be read, such as a class that was typed into a prompt, gives a new hash each time.
    """
    text = json.dumps(_plain(flatten(settings)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    """The value as JSON values, with a hash in place of code."""
    if isinstance(value, str | os.PathLike):
        return _with_named_file(os.fspath(value))
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords])
    if inspect.isclass(value):
        return _definition(value)
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [_definition(value), _plain([item for item in captured if item is not value])]
    if dataclasses.is_dataclass(value):
        return [_definition(type(value)), _plain(vars(value))]
    return uuid.uuid4().hex


def _definition(code: Any) -> list[str]:
    """The name of a class or function, and the hash of its file."""
    file = getattr(inspect.getmodule(code), "__file__", None)
    if inspect.isfunction(code):
        file = code.__code__.co_filename
    is_readable = file is not None and os.path.isfile(file)
    return [code.__qualname__, _code_hash(str(file)) if is_readable else uuid.uuid4().hex]


def _with_named_file(text: str) -> Any:
    """Text, and the hash of the data file or of the `FILE.py:NAME` that it names, if any."""
    file, separator, _ = text.partition(".py:")
    path = os.path.expanduser(f"{file}.py" if separator else text)
    if "." not in path or not os.path.isfile(path):
        return text
    return [text, _code_hash(path) if separator else _file_hash(path)]


def _code_hash(file: str) -> str:
    """The hash of a Python file and of the files beside it that it imports."""
    finder = modulefinder.ModuleFinder(path=[str(Path(file).parent)])
    finder.run_script(file)
    files = {getattr(module, "__file__", None) for module in finder.modules.values()}
    return "".join(sorted(_file_hash(name) for name in files if name))


def _file_hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

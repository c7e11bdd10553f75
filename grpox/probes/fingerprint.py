"""Hashes settings together with the code and files that they name, to know which runs to reuse."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpox.config.resolve import Tree, flatten

DISPLAY = "log."  # Settings that begin so change no result.


def fingerprint(settings: Tree) -> str:
    """A hash that changes with any setting, data file, or Python file of a reward or a part.

    What cannot be read, such as a class that a notebook defines, gives a new hash each time.
    """
    flat = {key: x for key, x in flatten(settings).items() if not key.startswith(DISPLAY)}
    text = json.dumps(_plain(flat), sort_keys=True)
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
        captured += [value.__defaults__, value.__kwdefaults__]
        return [_definition(value), _plain([item for item in captured if item is not value])]
    if dataclasses.is_dataclass(value):
        return [_definition(type(value)), _plain(vars(value))]
    return uuid.uuid4().hex


def _definition(code: Any) -> list[Any]:
    """The name of a class or function, the hash of its file, and its code as it was loaded."""
    file = getattr(inspect.getmodule(code), "__file__", None)
    functions = list(filter(inspect.isfunction, vars(code).values()))
    if inspect.isfunction(code):
        file, functions = code.__code__.co_filename, [code]
    if not (file and file.endswith(".py") and os.path.isfile(file)):
        return [uuid.uuid4().hex]
    # A long-lived process may hold older code than the file has.
    compiled = [function.__code__ for function in functions]
    loaded = [
        [x.co_code.hex(), x.co_names, [c for c in x.co_consts if isinstance(c, int | float | str)]]
        for x in compiled
    ]
    return [code.__qualname__, _code_hash(file), loaded]


def _with_named_file(text: str) -> Any:
    """Text, and the hash of the data file or of the `FILE.py:NAME` that it names, if any."""
    file, separator, _ = text.partition(".py:")
    path = os.path.expanduser(f"{file}.py" if separator else text)
    if "." not in path or not os.path.isfile(path):
        return text
    return [text, _code_hash(path) if separator else _file_hash(path)]


def _code_hash(file: str) -> str:
    """The hash of a Python file, and of the files in and below its folder that it imports."""
    root = Path(file).resolve()
    files, unread = {root}, [root]
    while unread:
        imported = set(_imported_files(unread.pop(), root.parent)) - files
        files |= imported
        unread += imported
    return "".join(sorted(_file_hash(str(path)) for path in files))


def _imported_files(file: Path, folder: Path) -> Iterator[Path]:
    """The files that a file's imports name, where absolute imports start from `folder`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            place = file.parents[level - 1] if level else folder
            for name in filter(None, f"{module}.{alias.name}".split(".")):
                place /= name
                yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _file_hash(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

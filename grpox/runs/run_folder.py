"""A run's folder: its record, its lock, and reading what the run has logged."""

import contextlib
import functools
import json
import os
import platform
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpox
from grpox.core.errors import UserError, require, unknown
from grpox.runs.bucket import Mirror
from grpox.runtime.files import other_entries, replacing, writing
from grpox.runtime.redaction import redact

FORMAT_VERSION = 1
LOGS = ("metrics", "eval_metrics", "completions", "evaluations")
DASHBOARD_ID = "dashboard_id"  # The file by which Trackio and MLflow know a resumed run.

_RECORD = "config.json"
_LOCK = ".grpox.lock"
_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "chex", "ml-collections", "numpy"),
    *("transformers", "tokenizers", "safetensors", "math-verify", "libtpu"),
)
_LEADING_STEP = re.compile(rb'\{"step": (\d+)[,}]')


class RunFolder:
    """The files of one run, in a folder or under a gs:// URL. Making this object touches none.

    Attributes:
        location: the folder's absolute path, or the URL.
        is_in_bucket: it is a URL.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        name = os.fspath(path)
        self.is_in_bucket = name.startswith("gs://")
        require(
            self.is_in_bucket or not re.match(r"\w+://", name),
            f"A run can live in a folder or under gs://, but not at {redact(name)}. "
            "Mount other object storage as a folder.",
        )
        self.location = (
            name.rstrip("/") if self.is_in_bucket else os.path.abspath(os.path.expanduser(name))
        )

    @property
    def store(self) -> Any:
        """The folder itself as an `epath.Path`, which Orbax takes. Checkpoints live here."""
        from etils import epath

        return epath.Path(self.location)

    @property
    def path(self) -> Path:
        """Where the other files are read and written: for a bucket, in a local copy."""
        return self._mirror.path if self.is_in_bucket else Path(self.location)

    @property
    def workdir(self) -> Path:
        """The folder as users are given it."""
        return self.store if self.is_in_bucket else self.path

    @functools.cached_property
    def _mirror(self) -> Mirror:
        logs = (f"{log}.jsonl" for log in LOGS)
        return Mirror(self.store, (_RECORD, "model", "wandb_id", DASHBOARD_ID, *logs))

    def upload(self) -> None:
        """Brings a bucket up to date with the local copy."""
        if self.is_in_bucket:
            self._mirror.upload()

    def child(self, name: str) -> "RunFolder":
        """A run inside this one."""
        return RunFolder(f"{self.location}/{name}")

    def is_visible(self) -> bool:
        """Whether this process can see the record that the first one wrote."""
        return (self.store / _RECORD).exists()

    def exists(self) -> bool:
        """Whether a run is here. A Transformers checkpoint, with its own config.json, is none."""
        file = self.path / _RECORD
        if not file.is_file():
            return False
        try:
            record = json.loads(file.read_bytes())
        except (OSError, ValueError):
            return True  # A damaged run, which `read_record` explains.
        return isinstance(record, dict) and "format_version" in record

    def read_record(self) -> dict[str, Any]:
        """The contents of config.json."""
        require(
            self.exists(),
            f"{self.location} is not a run folder: it has no {_RECORD} written by grpox. "
            "Name the folder that was given to `grpox train` as --workdir.",
        )
        file = self.path / _RECORD
        try:
            record = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {file}: {error}. Restore the file, or use another folder."
            ) from error
        version = record["format_version"]
        require(
            isinstance(version, int) and version <= FORMAT_VERSION,
            f"{file} has format_version {version!r}, and grpox {grpox.__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade grpox to open this run.",
        )
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Replaces config.json in one step, with versions added and secrets left out."""
        stamped = {**redact(record), "format_version": FORMAT_VERSION, "versions": _versions()}
        with replacing(self.path / _RECORD) as file:
            file.write(json.dumps(stamped, indent=2).encode() + b"\n")

    @contextlib.contextmanager
    def lock(self) -> Iterator["RunFolder"]:
        """Creates the folder and holds it against other writers. A killed holder frees it."""
        import filelock

        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        with writing(self.path):
            self.refuse_other_content()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. "
                    "Wait for it to end, or choose another --workdir."
                ) from None
        try:
            yield self
        finally:
            lock.release()

    def log_path(self, name: str) -> Path:
        """The file of one of `LOGS`."""
        if name not in LOGS:
            raise unknown("log", name, LOGS)
        return self.path / f"{name}.jsonl"

    def read(self, name: str) -> list[dict[str, Any]]:
        """Every row of a log. A log that is not there has none."""
        return list(self.rows(name))

    def rows(self, name: str, steps: Container[int] | None = None) -> Iterator[dict[str, Any]]:
        """A log's rows one by one, of the given steps only. A torn last line is left out."""
        for number, line in enumerate(self.lines(name), start=1):
            if line.isspace() or (steps is not None and _step_of(line) not in steps):
                continue
            row = parse_row(line)
            if row is not None:
                yield row
            elif line.endswith(b"\n"):
                raise UserError(
                    f"Line {number} of {self.log_path(name)} is damaged. Delete that line."
                )

    def steps(self, name: str) -> list[int]:
        """The steps that a log has rows for, in order."""
        return sorted({step for step in map(_step_of, self.lines(name)) if step is not None})

    def lines(self, name: str) -> Iterator[bytes]:
        """A log's lines as they are on disk."""
        path = self.log_path(name)
        if path.exists():
            with path.open("rb") as file:
                for line in file:
                    yield line
                    if not line.endswith(b"\n"):  # A run may add its rest, which is no new line.
                        return

    def refuse_other_content(self) -> None:
        """Stops unless the folder is new, empty or a run."""
        if not self.path.exists() or self.exists():
            return
        require(self.path.is_dir(), f"{self.path} is a file. Give --workdir a folder.")
        names = self._mirror.listing if self.is_in_bucket else os.listdir(self.path)
        others = other_entries(names, _LOCK, f".{_RECORD}.tmp")
        require(
            not others,
            f"{self.location} is not a run folder, and is not empty (it holds "
            f"{', '.join(others[:3])}). Give --workdir a new or empty folder.",
        )


def parse_row(line: bytes) -> dict[str, Any] | None:
    """The row on a log's line, or None if the line is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _step_of(line: bytes) -> int | None:
    """A line's step, without parsing the rest where the step comes first."""
    if match := _LEADING_STEP.match(line):
        return int(match[1])
    return (parse_row(line) or {}).get("step")


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"grpox": grpox.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

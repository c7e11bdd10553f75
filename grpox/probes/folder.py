"""The folder in which probes keep their warm starts, scorers and finished runs."""

import dataclasses
import json
import os
from pathlib import Path

from grpox.core.errors import UserError, require
from grpox.runtime.files import local_folder, other_entries, replacing
from grpox.runtime.locks import locked

FORMAT_VERSION = 1
_RECORD = "probes.json"

Metrics = dict[str, float | None]  # None stands for a value that is not finite.


@dataclasses.dataclass(frozen=True)
class Trial:
    """All that is kept of one run.

    Attributes:
        evaluations: the metrics of each evaluation, with its `step` and the `num_tokens` sampled.
        seconds: how long the run took.
    """

    evaluations: list[Metrics]
    seconds: float

    def curve(self, metric: str) -> list[float]:
        """The metric at each evaluation; NaN where it has no value."""
        values = [evaluation.get(metric) for evaluation in self.evaluations]
        return [float("nan") if value is None else value for value in values]


class ProbeFolder:
    """Everything in it is named by a hash of its settings, so all probes and methods share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_folder(path, "A probe")

    def claim(self) -> None:
        """Marks a new or empty folder as a probe folder, and refuses any other."""
        record = self.path / _RECORD
        with locked(record):
            if not record.exists():
                require(
                    not other_entries(os.listdir(self.path), f".{_RECORD}.lock", f".{_RECORD}.tmp"),
                    f"{self.path} is neither a probe folder nor empty. Give --workdir a new one.",
                )
                write_json(record, {"format_version": FORMAT_VERSION})
        version = _read_json(record).get("format_version")
        require(
            version == FORMAT_VERSION,
            f"{self.path} has probe folder format {version}, and this grpox reads format "
            f"{FORMAT_VERSION}. Upgrade grpox, or give --workdir a new folder.",
        )

    def start(self, key: str) -> Path:
        """The run folder of a warm start."""
        return self.path / "warm_starts" / key

    def scorer(self, key: str) -> Path:
        return self.path / "scorers" / key

    def trial(self, key: str, rate: float, seed: int) -> Path:
        return self.path / "runs" / key / f"rate_{rate!r}_seed_{seed}.json"

    def trials(self, key: str) -> list[Path]:
        """All finished runs of an arm."""
        return sorted((self.path / "runs" / key).glob("rate_*.json"))


def read_trial(path: Path) -> Trial | None:
    """The run that is kept at `path`, if it has finished."""
    return Trial(**_read_json(path)) if path.exists() else None


def write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, allow_nan=False).encode())


def _read_json(path: Path) -> dict:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and it is made again.") from None

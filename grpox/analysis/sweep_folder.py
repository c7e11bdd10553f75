"""A sweep's folder: its record, and where each of its runs lives."""

import dataclasses
import json
import os
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpox
from grpox.analysis.added_seeds import SeedPlan
from grpox.config.criterion import Criterion
from grpox.core.callback import STOPPED
from grpox.core.errors import UserError, require
from grpox.runs.run_folder import RunFolder
from grpox.runtime.files import local_folder, replacing

FORMAT_VERSION = 2
_RECORD = "sweep.json"


@dataclasses.dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed.

    Attributes:
        against: the name of the arm that it is compared with; None for a baseline.
        runs: the finished runs, by seed.
        missing: for each other seed, the message that it failed with; None if it is still to run.
        search: the validation score of each search seed, for each rate that all of them have tried.
    """

    name: str
    against: str | None
    runs: Mapping[int, RunFolder]
    missing: Mapping[int, str | None] = dataclasses.field(default_factory=dict)
    search: Mapping[float, Sequence[float]] = dataclasses.field(default_factory=dict)


class SweepFolder:
    """The files of one sweep. Making this object touches nothing on disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_folder(path, "A sweep")

    def exists(self) -> bool:
        """Whether a sweep is here."""
        return (self.path / _RECORD).is_file()

    def read_record(self) -> dict[str, Any]:
        """The contents of sweep.json, in the current format."""
        file = self.path / _RECORD
        try:
            record = json.loads(file.read_bytes())
            version = int(record["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {file}: {error!r}. Restore the file.") from error
        require(
            version <= FORMAT_VERSION,
            f"{file} has format_version {version}, and grpox {grpox.__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade grpox to open this sweep.",
        )
        return record if version == FORMAT_VERSION else self._from_format_1(record)

    def _from_format_1(self, record: dict[str, Any]) -> dict[str, Any]:
        """Format 1 searched with one seed, which only the search's own runs record."""
        trials = (RunFolder(path) for path in sorted(self.path.glob("search/*/rate_*")))
        started = next((trial for trial in trials if trial.exists()), None)
        search_seeds = [started.read_record()["config"]["seed"]] if started else []
        added = {"search_seeds": search_seeds, "reserve_seeds": [], "criterion": {}, "figures": []}
        return record | added

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Replaces sweep.json in one step."""
        with replacing(self.path / _RECORD) as file:
            file.write(json.dumps({**record, "format_version": FORMAT_VERSION}, indent=1).encode())

    def run(self, arm: str, seed: int) -> RunFolder:
        """One of the runs that are compared."""
        return RunFolder(self.path / "runs" / _quoted(arm) / f"seed_{seed}")

    def trial(self, arm: str, rate: float, repeat: int = 0) -> RunFolder:
        """One run of an arm's search for a learning rate. `repeat` counts the search seeds."""
        parent = self.path / "search" / _quoted(arm)
        if repeat > 0:
            parent /= f"repeat_{repeat}"
        return RunFolder(parent / f"rate_{rate!r}")

    def warm_start(self, digest: str) -> RunFolder:
        """A supervised run that arms start from."""
        return RunFolder(self.path / "warm_starts" / digest)

    def search(self, arm: str, rates: Iterable[float], repeats: int) -> dict[float, list[float]]:
        """Each search seed's validation score, for those of the rates whose trials have ended."""
        scores = {}
        for rate in rates:
            rows = [last_evaluation(self.trial(arm, rate, repeat)) for repeat in range(repeats)]
            if rows and all(rows):
                scores[rate] = [headline(row) for row in rows if row]
        return scores

    def criterion(self) -> Criterion:
        """How the sweep's file asks for its arms to be judged."""
        return Criterion(**self.read_record()["criterion"])

    def seed_plan(self) -> SeedPlan | None:
        """The first seeds and those in reserve, if the sweep adds seeds."""
        record, detect = self.read_record(), self.criterion().detect
        if detect is None or not record["seeds"]:
            return None
        return SeedPlan(record["seeds"], record["reserve_seeds"], detect)

    def arms(self) -> list[Arm]:
        """What has been run so far. A seed of the reserve counts once it has ended or failed."""
        record, arms = self.read_record(), []
        for name, arm_record in record["arms"].items():
            runs: dict[int, RunFolder] = {}
            missing: dict[int, str | None] = {}
            for seed in map(int, [*record["seeds"], *record["reserve_seeds"]]):
                run = self.run(name, seed)
                failure = failure_file(run)
                if failure.exists():
                    missing[seed] = failure.read_text("utf-8")
                elif last_evaluation(run):
                    runs[seed] = run
                elif seed not in record["reserve_seeds"]:
                    missing[seed] = None
            search = self.search(name, arm_record["learning_rates"], len(record["search_seeds"]))
            arms.append(Arm(name, arm_record["against"], runs, missing, search))
        return arms


def learning_rate_of(run: RunFolder) -> float:
    """The learning rate that a run has recorded."""
    return run.read_record()["config"]["optimizer"]["learning_rate"]


def failure_file(run: RunFolder) -> Path:
    """Holds the message with which a sweep's run last failed."""
    return run.path.with_name(f"{run.path.name}.failed")


def last_evaluation(run: RunFolder) -> dict[str, Any] | None:
    """The metrics of a run's last step, or None if it has not come so far."""
    rows = run.read("eval_metrics") if run.exists() else []
    if not rows:
        return None
    config = run.read_record()["config"]
    has_ended = rows[-1]["step"] == last_step(run, config)
    return rows[-1] if has_ended else None


def last_step(run: RunFolder, config: Mapping[str, Any]) -> int:
    """The step with which a run of these settings ends, as far as its logs tell."""
    ends = [config["steps"]]
    if (budget := config.get("token_budget")) and run.exists():
        ends += [row["step"] for row in run.read("metrics") if row["num_tokens"] >= budget]
    if config.get("callbacks") and run.exists():
        rows = [*run.read("metrics"), *run.read("eval_metrics")]
        ends += [row["step"] for row in rows if STOPPED in row or f"eval_{STOPPED}" in row]
    return min(ends)


def headline(evaluation: Mapping[str, Any]) -> float:
    """The score that decides: accuracy where the rewards give it, else the reward."""
    score = evaluation.get("eval_accuracy", evaluation.get("eval_reward"))
    return float("-inf" if score is None else score)


def _quoted(name: str) -> str:
    quoted = urllib.parse.quote(name, safe="+=,")
    return quoted if quoted.strip(".") else quoted.replace(".", "%2E")

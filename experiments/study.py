"""What the studies share: training and sweeping, reading the logs, statistics, and result files.

A study is a script with some parts. Each part is a function that takes a working folder, trains
what it needs there, and returns its figures. Run a study from the root of the repository:

    python -m experiments.ha_dw.run WORKDIR [PART ...]

Finished runs are kept, so the same command resumes a study, and its parts share their runs.
"""

import argparse
import dataclasses
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import grpox

# These four have no public name. With them, a study judges by the statistics of grpox's reports,
# and reads the very tasks and methods that grpox trains with.
from grpox.analysis.statistics import compare as compare
from grpox.core.estimates import mean_interval as mean_interval
from grpox.data.sources import load_examples
from grpox.methods.catalog.registry import resolve

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
QUIET = {"log.quiet": True, "log.tensorboard": False}
VERDICT_COLUMNS = tuple(
    budget + column
    for budget in ("", "equal_tokens/")
    for column in ("verdict", "difference", "difference/low", "difference/high")
)

Row = dict[str, Any]
Settings = Mapping[str, Any]


# Settings and data


def from_file(file: str, function: str, *arguments: str) -> dict[str, Any]:
    """What `get_config` or `get_sweep` returns in a file, whose path may start from configs/."""
    return runpy.run_path(str(CONFIGS / file))[function](*arguments)


def merged(*layers: Settings) -> dict[str, Any]:
    """One config with dotted keys. Later layers win, key by key."""
    config: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and value and "function" not in value:  # Not a reward.
                config = merged(config, {f"{key}.{name}": inner for name, inner in value.items()})
            else:
                config.pop(key, None)  # It moves to the end, where it also wins over a short form.
                config[key] = value
    return config


def examples(source: str, split: str = "train") -> Sequence[grpox.Example]:
    """The rows of a built-in task."""
    return load_examples(source, split=split)


def built_in_part(method: str, name: str, **settings: Any) -> grpox.Transform:
    """One of a built-in method's transforms, to try on a batch without training."""
    (part,) = (part for part in resolve(method, {name: settings}).parts if part.name == name)
    return part


def write_rows(file: Path, rows: Iterable[Row]) -> str:
    """Writes JSON Lines, and returns the path as a config takes it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


# Reading what grpox has written


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """A run's files, as docs/run-folder.md describes them."""

    path: Path

    @functools.cached_property
    def config(self) -> Row:
        """The settings, with every default filled in."""
        return json.loads((self.path / "config.json").read_text("utf-8"))["config"]

    @functools.cached_property
    def metrics(self) -> list[Row]:
        """A row for each training step."""
        return self.read("metrics")

    @functools.cached_property
    def evaluations(self) -> list[Row]:
        """A row of metrics for each evaluation, from step 0."""
        return self.read("eval_metrics")

    def evaluated(self, step: int | None = None) -> list[Row]:
        """The completions of the evaluation at a step, or of all evaluations."""
        return [row for row in self.read("evaluations") if step in (None, row["step"])]

    def read(self, log: str) -> list[Row]:
        """The rows of LOG.jsonl, without a last line that is still being written."""
        file = self.path / f"{log}.jsonl"
        if not file.exists():
            return []
        with file.open("rb") as lines:
            return [json.loads(line) for line in lines if line.endswith(b"\n")]

    def is_finished(self) -> bool:
        """Whether the run has been evaluated after its last step, or at its token budget."""
        evaluations = self.read("eval_metrics")
        if not evaluations:
            return False
        step, budget = evaluations[-1]["step"], self.config.get("token_budget")
        if step == self.config["steps"]:
            return True
        spent = {row["step"]: row["num_tokens"] for row in self.read("metrics")}
        return bool(budget) and spent.get(step, 0) >= budget

    def score(self) -> float:
        """What a sweep judges by: the last evaluation's accuracy, or else its reward."""
        last = self.evaluations[-1]
        score = last.get("eval_accuracy", last.get("eval_reward"))
        return -np.inf if score is None else score


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    """A sweep's runs, as docs/sweeps.md lays them out."""

    path: Path

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self._arm_folder("runs", arm) / f"seed_{seed}")

    def runs(self, arm: str, seeds: Iterable[int]) -> list[RunFolder]:
        return [self.run(arm, seed) for seed in seeds]

    def search(self, arm: str) -> dict[float, float]:
        """The validation score of each learning rate that the arm has tried, lowest rate first."""
        folders = [path for path in self._arm_folder("search", arm).glob("rate_*") if path.is_dir()]
        trials = {float(path.name.removeprefix("rate_")): RunFolder(path) for path in folders}
        return {rate: trials[rate].score() for rate in sorted(trials) if trials[rate].is_finished()}

    def best_rate(self, arm: str) -> float:
        """The learning rate that the arm's search chose."""
        scores = self.search(arm)
        return max(scores, key=scores.__getitem__)

    def warm_start(self, arm: str = "grpo") -> str:
        """The model from which the arm's runs started."""
        return self.run(arm, 0).config["model"]["name"]

    def _arm_folder(self, kind: str, arm: str) -> Path:
        return self.path / kind / urllib.parse.quote(arm, safe="+=,")


# Running grpox


def train(workdir: Path, *layers: Settings) -> RunFolder:
    """Trains with the merged settings, unless the folder holds a finished run."""
    if not RunFolder(workdir).is_finished():
        grpox.train(merged(*layers), workdir=workdir)
    return RunFolder(workdir)


def sweep(spec: Any, workdir: Path, **settings: Any) -> grpox.Comparison:
    """`grpox.sweep`, which ends the study if a run fails.

    A search has one seed unless `spec` names more, since `SweepFolder` reads only the first.
    """
    if isinstance(spec, dict):
        spec = {"search_seeds": 1} | spec
    comparison = grpox.sweep(spec, workdir=workdir, **settings)
    if comparison.failures:
        sys.exit(comparison.summary())
    return comparison


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a command took."""

    seconds: float
    peak_gigabytes: float


def command(*arguments: Any, **environment: str) -> Cost:
    """Runs a `grpox` command in a process of its own, on Linux."""
    words = [sys.executable, "-m", "grpox", *map(str, arguments)]
    started = time.monotonic()
    with subprocess.Popen(words, env=os.environ | environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This command failed: {' '.join(words[2:])}")
    return Cost(time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9)


def flags(settings: Settings) -> list[str]:
    """Settings as the flags of a command."""
    return [f"--config.{key}={value}" for key, value in merged(settings).items()]


def printed(*arguments: Any) -> str:
    """The standard output of a `grpox` command."""
    words = [sys.executable, "-m", "grpox", *map(str, arguments)]
    return subprocess.check_output(words, encoding="utf-8")


def score(rows: Iterable[Row], *rewards: str, **settings: Any) -> list[Row]:
    """`grpox score` on rows with a `completion`: the `reward`, `correct` and `scores` of each."""
    with tempfile.TemporaryDirectory() as folder:
        file = write_rows(Path(folder, "rows.jsonl"), rows)
        given = [f"--reward={reward}" for reward in rewards]
        lines = printed("score", file, *given, *flags(settings)).splitlines()
    return [json.loads(line) for line in lines]


# Looking inside a step


# Statistics


def difference(
    scores: Sequence[float], baseline: Sequence[float], comparisons: int = 1
) -> tuple[float, float, float]:
    """The mean difference, paired by seed, and its interval as one of so many comparisons."""
    verdict = compare(baseline, {"arm": scores}, comparisons)["arm"]
    return verdict.difference, verdict.low, verdict.high


def against_baseline(measures: Mapping[str, Sequence[Row]], baseline: str) -> dict[str, Row]:
    """From each arm's measures by seed: their means, and their differences from the baseline's."""
    table: dict[str, Row] = {arm: {} for arm in measures}
    for name in measures[baseline][0]:
        values = {arm: [seed[name] for seed in seeds] for arm, seeds in measures.items()}
        for arm, by_seed in values.items():
            table[arm][name] = {"seeds": by_seed, "mean": mean_interval(by_seed)}
            if arm != baseline:
                gap = difference(by_seed, values[baseline], comparisons=len(measures) - 1)
                table[arm][name][f"against_{baseline}"] = gap
    return table


def columns(row: Row, names: Iterable[str]) -> Row:
    """Those of these columns that a row of a comparison has a value for."""
    return {name: row[name] for name in names if row.get(name) is not None}


# Results


def save(file: Path, results: Any, number_format: str = ".4f") -> None:
    """Writes JSON with rounded numbers. A dictionary or list that holds no other takes one line."""

    def layout(value: Any, indent: str) -> str:
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, dict | list) or not any(isinstance(x, dict | list) for x in items):
            return json.dumps(value)
        inner = indent + " "
        if isinstance(value, list):
            lines, brackets = [layout(item, inner) for item in value], "[]"
        else:
            lines = [f"{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items()]
            brackets = "{}"
        return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"

    text = json.dumps(results, default=float)
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):{number_format}}"))
    file.write_text(layout(rounded, "") + "\n")


def update(file: Path, name: str, figures: Any, number_format: str = ".4f") -> Row:
    """Replaces one entry of a file of results, and returns all that the file then holds."""
    results = json.loads(file.read_text()) if file.exists() else {}
    save(file, results | {name: figures}, number_format)
    return json.loads(file.read_text())


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table in Markdown."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_blocks(page: str, blocks: Mapping[str, str]) -> str:
    """The page with each of these texts between its `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, text in blocks.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, after = page[: page.index(opening)], page[page.index(closing) :]
        page = f"{before}{opening}\n{text}\n{after}"
    return page


def save_svg(figure: Any, file: Path) -> None:
    """Writes a Matplotlib figure, to the same bytes every time."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "grpox"}):
        figure.savefig(file, metadata={"Date": None})


def arguments(description: str, parts: Iterable[str] = ()) -> tuple[Path, list[str]]:
    """The command line's working folder, and the parts that it names or else all of them."""
    parts = list(parts)
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workdir", type=Path)
    if parts:
        parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    args = parser.parse_args()
    chosen = getattr(args, "parts", [])
    for name in chosen:
        if name not in parts:
            parser.error(f"There is no part called {name}. The parts are {', '.join(parts)}.")
    return args.workdir.resolve(), chosen or parts


def run_parts(
    description: str,
    parts: Iterable[Callable[[Path], Any]],
    file: Path,
    number_format: str = ".4f",
) -> Row:
    """Runs the parts that the command line names, and keeps the figures of each in the file."""
    by_name = {part.__name__: part for part in parts}
    workdir, names = arguments(description, by_name)
    for name in names:
        results = update(file, name, by_name[name](workdir), number_format)
    return results

"""`grpox.report`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from grpox.analysis.arms import find_arms
from grpox.analysis.comparison import Comparison, write_comparison
from grpox.analysis.findings import Findings
from grpox.analysis.metric_curves import known_metrics
from grpox.analysis.sweep_folder import SweepFolder
from grpox.config.criterion import SHORT_NAMES, Criterion, logged_name, read_criterion
from grpox.core.errors import require, unknown
from grpox.core.settings import convert
from grpox.runtime.files import local_folder, other_entries, writing

_MARK = ".grpox-comparison"
_UNPLANNED = (
    "Seeds were added for other comparisons than these. The intervals here are plain t intervals "
    "on the seeds that there are, and hold only approximately."
)


def report(
    *folders: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
    metric: str | None = None,
    better: Literal["higher", "lower"] | None = None,
    margin: float | None = None,
    figures: Sequence[str] = (),
) -> Comparison:
    """Compares the arms of a sweep, or runs and sweeps that were launched apart.

    Args:
        *folders: sweeps and runs. Runs that differ only in their seed form an arm.
        output: a new or empty folder, or one that this has written. By default a sweep's own.
        baseline: the arm that all others are compared with. By default the first, or the one that
            a sweep's arm names.
        metric: the held-out metric that the verdicts rest on, such as `pass@8` or `length`. By
            default that of the sweep's file, or else accuracy, or else reward.
        better: whether a higher or a lower value is better. Accuracy, pass@k and rewards need none.
        margin: how far an arm may fall short of its baseline and be `as_good`, in the metric's
            units: 0.02 is 2 points of accuracy.
        figures: metrics that get a figure of their curves, beside those of the sweep's file.
    """
    paths = _distinct_inputs(folders)
    require(paths, "Name the folder of a sweep, or those of the runs to compare.")
    arms = find_arms(paths, baseline)
    is_one_sweep = len(paths) == 1 and SweepFolder(paths[0]).exists()
    require(output or is_one_sweep, "Give --output a folder for the tables and figures.")
    folder = local_folder(output or paths[0], "A report")
    sweeps = [sweep for sweep in map(SweepFolder, paths) if sweep.exists()]
    stored = sweeps[0].criterion() if is_one_sweep else Criterion()
    criterion = _changed(stored, metric=metric, better=better, margin=margin)

    # Seeds were added for the sweep's own comparisons, and their plan holds for no others.
    plans = [plan for sweep in sweeps if (plan := sweep.seed_plan())]
    is_as_planned = is_one_sweep and baseline is None and criterion.metric == stored.metric
    findings = Findings(arms, criterion, plans[0] if plans and is_as_planned else None)
    if plans and not is_as_planned:
        findings.remarks.append(_UNPLANNED)

    drawn = convert(figures, tuple[str, ...], "figures")
    known = known_metrics(findings)
    for name in drawn:
        if logged_name(name) not in known:
            raise unknown("metric for a figure", name, {*known, *SHORT_NAMES})
    if is_one_sweep:
        listed = sweeps[0].read_record()["figures"]
        drawn = (*listed, *drawn)
        # An unfinished sweep may have no run yet of the one arm that logs a metric.
        lacking = [name for name in listed if logged_name(name) not in known]
        findings.remarks += [
            f"No finished run logs {name}, so it has no figure." for name in lacking
        ]
    if not (is_one_sweep and folder == paths[0]):
        _claim(folder)
    return write_comparison(findings, folder, list(dict.fromkeys(drawn)))


def _changed(stored: Criterion, **changes: Any) -> Criterion:
    """A sweep's criterion with the changes that are not None. Another metric starts afresh."""
    given = {key: value for key, value in changes.items() if value is not None}
    is_same_metric = given.get("metric", stored.metric) == stored.metric
    return read_criterion(dataclasses.asdict(stored) | given if is_same_metric else given)


def _distinct_inputs(folders: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Each folder once, and without earlier comparisons, which a pattern like `runs/*` matches."""
    paths = [local_folder(folder, "A report") for folder in folders]
    by_real_path = {os.path.realpath(path): path for path in paths}
    return [path for path in by_real_path.values() if not (path / _MARK).exists()]


def _claim(folder: Path) -> None:
    """Marks the folder as a comparison's, unless it holds something else."""
    require(not folder.is_file(), f"{folder} is a file. Give --output a folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require(
            (folder / _MARK).exists() or not other_entries(os.listdir(folder)),
            f"{folder} is not empty, and holds no earlier comparison. Give --output a new folder.",
        )
        (folder / _MARK).touch()

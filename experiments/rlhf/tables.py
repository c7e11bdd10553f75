"""The tables of the study of critics: measures of runs, and their paired differences.

A measure is a function from a run to a number. The arms share one sweep.
"""

from pathlib import Path

import numpy as np

from experiments import study

HERE = Path(__file__).resolve().parent
SEEDS = range(5)
QUIET = study.QUIET | {"log.completions": 0, "checkpoint.every": 0}


def final(key, scale=100):
    """A measure: a metric of a run's last evaluation."""
    return lambda run: scale * run.evaluations[-1][f"eval_{key}"]


def during(key, steps=slice(None), scale=100):
    """A measure: a training metric's mean over some steps."""
    return lambda run: scale * np.mean([row.get(key, np.nan) for row in run.metrics[steps]])


def sweep(workdir, base, arms, **spec):
    """Trains the arms, and gives the sweep's folder."""
    folder = study.SweepFolder(workdir / "sweep")
    study.sweep({"base": base, "arms": arms, "seeds": len(SEEDS)} | spec, folder.path, workers=1)
    return folder


def table(folder, arms, measures):
    """Each measure's mean and interval, and its difference from the first arm or `against`."""
    baselines = {name: arm.get("against", next(iter(arms))) for name, arm in arms.items()}
    comparisons = sum(name != baseline for name, baseline in baselines.items())
    runs = {name: folder.runs(name, SEEDS) for name in arms}
    rows = {name: {} for name in arms}
    for title, measure in measures.items():
        values = {name: [measure(run) for run in runs[name]] for name in arms}
        for name, baseline in baselines.items():
            if not np.isfinite(values[name]).all():
                continue
            rows[name][title] = {"mean": study.mean_interval(values[name])}
            if name != baseline and np.isfinite(values[baseline]).all():
                gap = study.difference(values[name], values[baseline], comparisons)
                rows[name][title]["difference"] = gap
    return rows

"""A comparison's report: one HTML page that opens offline."""

import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from markupsafe import Markup

from grpox.analysis import samples, wording
from grpox.analysis.budgets import UNITS
from grpox.analysis.figures import Line, interval_plots, line_chart, templates
from grpox.analysis.findings import CEILING, MIDPOINT, SCORE, Findings
from grpox.analysis.rate_search import choose_rate, has_choice, is_at_edge
from grpox.analysis.results import Measure, Result
from grpox.analysis.samples import Row
from grpox.analysis.settings import arm_settings, differing
from grpox.runtime.output import printable

_TRAINING = (
    *("reward", "accuracy", "completions/mean_length", "entropy", "frac_zero_advantage"),
    *("grad_norm", "kl", "clip_ratio/region_mean"),
)
# Every run has these. Any other prefix is a method's.
_COMMON = ("rewards/", "completions/", "clip_ratio/", "sampling/", "time/", "speed/", "eval_")
_COSTS = {
    "mean_length": "Held-out length",
    "entropy": "Held-out entropy",
    "steps": "Steps",
    "tokens": "Sampled tokens",
    "seconds": "Seconds in steps",
}
_STRETCHES = 50  # A training curve is drawn as the means of so many stretches of steps.


def comparison_page(findings: Findings, folder: Path) -> str:
    """The page, with links that work from `folder`."""
    first_runs = findings.first_runs()
    searched = [arm for arm in findings.arms if has_choice(arm.search)]
    html = (
        templates()
        .get_template("comparison.html")
        .render(
            name=folder.name,
            findings=findings,
            wording=wording,
            score=SCORE,
            facts=_facts(findings),
            verdict_plots=_plots(findings, [findings.unit]),
            budget_plots=_plots(findings, list(UNITS)),
            benchmarks={f"{m.set} {m.metric}": m for m in findings.benchmarks()},
            fitted={"Ceiling": CEILING, f"Half of the gain, in {UNITS[findings.unit]}": MIDPOINT},
            difficulties=_difficulties(findings),
            costs={title: Measure(key) for key, title in _COSTS.items()},
            curves=_curves(findings),
            rates=sorted({rate for arm in findings.arms for rate in arm.search}),
            chosen_rates={arm.name: choose_rate(arm.search) for arm in searched},
            at_edge=[arm.name for arm in searched if is_at_edge(arm.search)],
            changes=_changes(findings),
            completions={
                name: samples.panel(run.samples)
                for name, (_, run) in first_runs.items()
                if run.samples
            },
            links={
                name: {seed: _link(result, folder) for seed, result in by_seed.items()}
                for name, by_seed in findings.results.items()
            },
        )
    )
    return printable(html)


def _facts(findings: Findings) -> dict[str, str]:
    records = [result.record for _, result in findings.first_runs().values()]
    done = sum(map(len, findings.results.values()))
    facts = {
        "Arms": str(len(findings.arms)),
        "Finished runs": f"{done} of {done + len(findings.failures) + len(findings.pending)}",
    }
    for part in ("model", "data"):
        names = {record[part]["name"] for record in records}
        if len(names) == 1:
            name = str(names.pop())
            facts[part.title()] = "/".join(Path(name).parts[-2:]) if os.path.isabs(name) else name
    return facts


def _plots(
    findings: Findings, units: Sequence[str]
) -> tuple[dict[tuple[str, str], Markup], Markup]:
    """A strip for each unit and arm, with its difference from the baseline; and their axis."""
    scale = 100 if findings.is_share() else 1
    intervals = {}
    for unit in units:
        for name, at_budget in findings.budgets[unit].items():
            verdict = at_budget.verdict
            intervals[unit, name] = (
                scale * verdict.difference,
                scale * verdict.low,
                scale * verdict.high,
            )
    return interval_plots(intervals)


def _difficulties(findings: Findings) -> dict[str, dict[str, Measure]]:
    """The columns of a table for each set and k."""
    tables: dict[str, dict[str, Measure]] = {}
    for measure in findings.cells:
        if measure.difficulty:
            tables.setdefault(f"{measure.set} {measure.metric}", {})[measure.difficulty] = measure
    return tables


def _curves(findings: Findings) -> dict[str, dict[str, list[Markup]]]:
    """The charts by section and group of arms. An arm keeps its colour within its group."""
    title = f"{findings.metric}{' (%)' if findings.is_share() else ''}"
    sections: dict[str, dict[str, list[Markup]]] = {"held-out": {}, "training": {}, "own": {}}
    for names in findings.groups():
        keys = {key for n in names for run in findings.results[n].values() for key in run.training}
        diagnostics = sorted(key for key in keys if "/" in key and not key.startswith(_COMMON))
        label = " · ".join(names)
        sections["held-out"][label] = [
            line_chart(f"{title} by {words}", [findings.held_out(n, unit) for n in names], words)
            for unit, words in UNITS.items()
        ]
        for section, wanted in (("training", _TRAINING), ("own", diagnostics)):
            if charts := [_training_chart(findings, names, key) for key in wanted if key in keys]:
                sections[section][label] = charts
    return sections


def _training_chart(findings: Findings, names: Sequence[str], key: str) -> Markup:
    def lines(name: str) -> list[Line]:
        return [run.training[key] for run in findings.results[name].values() if key in run.training]

    return line_chart(key, [_over_seeds(name, lines(name)) for name in names])


def _over_seeds(name: str, lines: Sequence[Line]) -> Line:
    """The mean of short stretches of steps, in a band from the lowest seed to the highest."""
    if not lines:
        return Line(name, [], [])
    steps = np.unique(np.concatenate([line.x for line in lines]))
    rows = [np.interp(steps, np.asarray(line.x), np.asarray(line.y, float)) for line in lines]
    starts = np.unique(np.arange(_STRETCHES) * steps.size // _STRETCHES)
    sums = np.add.reduceat(np.array([steps, *rows]), starts, axis=1)
    means = sums / np.diff(starts, append=steps.size)
    return Line(name, means[0], means[1:].mean(0), means[1:].min(0), means[1:].max(0))


def _changes(findings: Findings) -> list[Row]:
    """How each arm differs from its baseline, or from the first arm if that has no run."""
    settings = {name: arm_settings(run.record) for name, (_, run) in findings.first_runs().items()}
    changes = []
    for name, after in settings.items():
        other = findings.against.get(name, "")
        if other not in settings:
            other = next(iter(settings))
        if other == name:
            continue
        before = settings[other]
        keys = differing(after, before)
        rows = [(key, _setting_text(before, key), _setting_text(after, key)) for key in keys]
        changes.append({"name": name, "other": other, "rows": rows})
    return changes


def _setting_text(settings: Row, key: str) -> str:
    return samples.as_text(settings[key], 600) if key in settings else "–"


def _link(result: Result, folder: Path) -> str | None:
    page = result.folder.path / "report.html"
    relative = Path(os.path.relpath(page, folder)).as_posix()
    return urllib.parse.quote(os.fsencode(relative)) if page.exists() else None

"""A method's profile: its results as text, and as a page with the curves."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpox.analysis.figures import Line, interval_plots, line_chart, templates
from grpox.config.criterion import is_share
from grpox.core.estimates import ALPHA, t_margin
from grpox.probes.arms import CONTROL, GRPO
from grpox.probes.probe import Probe
from grpox.probes.trials import ArmRuns
from grpox.probes.verdicts import ACCURACY, PLACEBOS, ProbeResult, share_cured
from grpox.runtime.files import replacing


@dataclasses.dataclass(frozen=True)
class ProbeProfile:
    """What `grpox.probe` found.

    Attributes:
        method: the method's name.
        results: one for each probe.
        report: the page with the curves.
    """

    method: str
    results: list[ProbeResult]
    report: Path

    def summary(self) -> str:
        """The profile as a table for a terminal."""
        rows = [("Probe", "Verdict", "Share cured (99%)", "Accuracy (GRPO's)")]
        for result in self.results:
            verdict = result.verdict + ("" if result.is_sound else " (the probe is not sound)")
            rows.append((result.probe, verdict, _share_text(result), _accuracy_text(result)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = [f"{result.probe}: {note}" for result in self.results for note in result.notes]
        title = f"{self.method} against GRPO. A share of 0 is GRPO, and 1 the probe's control."
        return "\n".join([title, *table, *notes, f"Report: {self.report}"])


@dataclasses.dataclass(frozen=True)
class Section:
    """What the page shows of one probe. `method` is None if the probe refused the method."""

    probe: Probe
    result: ProbeResult
    baselines: Mapping[str, ArmRuns]
    method: ArmRuns | None


def _share_text(result: ProbeResult) -> str:
    if result.share is None:
        return "not known"
    return f"{result.share:+.2f} ({result.low:+.2f} to {result.high:+.2f})"


def _accuracy_text(result: ProbeResult) -> str:
    if result.accuracy is None or result.grpo_accuracy is None:
        return ""
    return f"{result.accuracy:.0%} ({result.grpo_accuracy:.0%})"


def write_page(path: Path, method: str, sections: Sequence[Section]) -> None:
    results = [section.result for section in sections]
    intervals: dict[Any, Any] = {
        r.probe: (r.share, r.low, r.high) for r in results if r.low is not None
    }
    strips, axis = interval_plots(intervals | {None: (1.0, 1.0, 1.0)})  # The axis reaches 1.
    entries = [
        {
            "probe": section.probe,
            "result": section.result,
            "share": _share_text(section.result),
            "accuracy": _accuracy_text(section.result),
            "strip": strips.get(section.probe.name, ""),
            "charts": _charts(method, section),
            "placebos": _placebo_shares(section.result.scores),
        }
        for section in sections
    ]
    page = templates().get_template("probes.html").render(name=method, entries=entries, axis=axis)
    with replacing(path) as file:
        file.write(page.encode())


def _charts(method: str, section: Section) -> list[str]:
    arms = [("GRPO", section.baselines[GRPO]), ("control", section.baselines[CONTROL])]
    if section.method:
        arms.append((method, section.method))
    titles = {section.probe.score: "Score", ACCURACY: "Accuracy", "eval_test/entropy": "Entropy"}
    return [
        line_chart(title, [_mean_curve(label, runs, metric) for label, runs in arms])
        for metric, title in titles.items()
    ]


def _mean_curve(label: str, runs: ArmRuns, metric: str) -> Line:
    """The mean over seeds with its 95% band, at the steps that all have and at their last ones."""
    shared = min(len(trial.evaluations) for trial in runs.trials) - 1

    def by_seed(name: str) -> np.ndarray:
        curves = [trial.curve(name) for trial in runs.trials]
        return np.array([[*curve[:shared], curve[-1]] for curve in curves])

    values = by_seed(metric)
    mean, margin = values.mean(0), values.std(0, ddof=1) * t_margin(1.0, len(values), ALPHA)
    band = np.array([mean - margin, mean + margin])
    low, high = band.clip(0, 1) if is_share(metric) else band
    return Line(label, by_seed("step").mean(0), mean, low, high)


def _placebo_shares(scores: Mapping[str, Sequence[float]]) -> dict[str, float]:
    shares = {name: share_cured(scores[name], scores[GRPO], scores[CONTROL]) for name in PLACEBOS}
    return {name: share[0] for name, share in shares.items() if share}

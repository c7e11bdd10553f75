"""A comparison's figures for a paper, as PDF and SVG. Nothing in them depends on time."""

import dataclasses
import functools
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from grpox.analysis.budgets import UNITS
from grpox.analysis.figures import Line, number
from grpox.analysis.findings import Findings
from grpox.analysis.metric_curves import HELD_OUT, TRAINING, line_over_seeds, mean_line
from grpox.config.criterion import is_share
from grpox.runtime.output import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLE: dict[str, Any] = {
    "font.size": 8,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Many publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "grpox",
}
_WITHOUT_DATE = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
# Okabe and Ito's colours, which stay apart for colour-blind readers; the markers, in grey print.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_MARKERS = "os^Dv*"
_VERDICT_COLOURS = {"better": "#009e73", "worse": "#d55e00", "cannot tell": "#555555"}
_WIDTH_INCHES = 6.75
_NARROW_INCHES = 4.2  # For one panel and its legend.


@dataclasses.dataclass(frozen=True)
class _Panel:
    """One chart of a figure. `line_of` gives an arm's line from its name."""

    x_label: str
    y_label: str
    line_of: Callable[[str], Line]
    is_logarithmic: bool = False


def paper_figures(findings: Findings, metrics: Sequence[str] = ()) -> dict[str, bytes]:
    """The contents of each figure's files by name, with a figure for each of these metrics."""
    from matplotlib import style

    files = {}
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for name, figure in _figures(findings, metrics):
            for kind, metadata in _WITHOUT_DATE.items():
                out = io.BytesIO()
                figure.savefig(out, format=kind, metadata=metadata)
                figure.set_layout_engine("none")  # Laid out once for both formats.
                files[f"{name}.{kind}"] = out.getvalue()
    return files


def _figures(findings: Findings, metrics: Sequence[str]) -> Iterator[tuple[str, "Figure"]]:
    """Each figure, with its file's name."""
    yield "curves", _line_figure(findings, _score_panels(findings))
    yield "differences", _differences(findings)
    if panels := _pass_at_k_panels(findings):
        yield "pass_at_k", _line_figure(findings, panels)
    for metric in metrics:
        if panels := _metric_panels(findings, metric):
            name = re.sub(r"[^\w@+=.-]", "_", metric)
            yield f"curve_{name}", _line_figure(findings, panels)


def _score_panels(findings: Findings) -> list[_Panel]:
    """The held-out score against steps and against tokens."""
    y_label = _axis_label(HELD_OUT, findings.metric)
    return [
        _Panel(UNITS[unit].capitalize(), y_label, functools.partial(findings.held_out, unit=unit))
        for unit in ("steps", "tokens")
    ]


def _metric_panels(findings: Findings, metric: str) -> list[_Panel]:
    """A metric against steps: held out, in training, or both, as the runs have logged it."""
    panels = []
    for source in (HELD_OUT, TRAINING):
        lines = {name: mean_line(findings, name, metric, source) for name in findings.results}
        if any(np.size(line.x) for line in lines.values()):
            panels.append(_Panel("Steps", _axis_label(source, metric), lines.__getitem__))
    return panels


def _pass_at_k_panels(findings: Findings) -> list[_Panel]:
    """pass@k against k, for each set that has more than one k."""
    panels = []
    for set_name in findings.judged_sets():
        lines = {}
        for name in findings.first_runs():
            by_k = findings.pass_at_k(name, set_name)
            scores = np.array(list(by_k.values())).reshape(len(by_k), len(findings.results[name]))
            lines[name] = line_over_seeds(name, list(by_k), scores.T, share=True)
        if any(np.size(line.x) > 1 for line in lines.values()):
            y_label = f"pass@k on {_label(set_name)} (%)"
            panels.append(_Panel("k", y_label, lines.__getitem__, is_logarithmic=True))
    return panels


def _axis_label(source: str, metric: str) -> str:
    label = f"{source.capitalize()} {printable(metric)}{' (%)' if is_share(metric) else ''}"
    return textwrap.fill(label, 34)


def _figure(height: float, width: float = _WIDTH_INCHES) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _line_figure(findings: Findings, panels: Sequence[_Panel]) -> "Figure":
    """The panels two to a row, for each group of arms. Each row has its legend at the right."""
    columns = min(2, len(panels))
    rows = [
        (names, panels[start : start + columns])
        for names in findings.groups() or [[]]
        for start in range(0, len(panels), columns)
    ]
    figure = _figure(2.3 * len(rows), _WIDTH_INCHES if columns == 2 else _NARROW_INCHES)
    is_one_quantity = len({panel.y_label for panel in panels}) == 1
    grid = figure.subplots(len(rows), columns, sharey=is_one_quantity, squeeze=False)
    for (names, row_panels), row in zip(rows, grid, strict=True):
        for axes, panel in zip(row, row_panels, strict=False):
            handles = _draw_panel(axes, panel, names)
            if axes is row[0] or not is_one_quantity:
                axes.set_ylabel(panel.y_label)
        if names:
            axes.legend(handles, map(_label, names), loc="center left", bbox_to_anchor=(1, 0.5))
        for unused in row[len(row_panels) :]:
            unused.remove()
    return figure


def _draw_panel(axes: "Axes", panel: _Panel, names: Sequence[str]) -> list[Any]:
    """Draws the arms' lines, and returns their handles for a legend."""
    handles = [_draw(axes, panel.line_of(name), index) for index, name in enumerate(names)]
    axes.set_xlabel(panel.x_label)
    if panel.is_logarithmic:
        axes.set_xscale("log", base=2)
    else:
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10], integer=True)
    axes.xaxis.set_major_formatter(lambda value, _: number(float(value)))
    axes.grid(axis="y", color="0.9")
    axes.set_axisbelow(True)
    return handles


def _draw(axes: "Axes", line: Line, index: int) -> Any:
    x, y, low, high = (np.asarray(row, float) for row in (line.x, line.y, line.low, line.high))
    axes.fill_between(x, low, high, color=_COLOURS[index], alpha=0.13, linewidth=0)
    marks: dict[str, Any] = {"marker": _MARKERS[index], "markevery": max(1, x.size // 8)}
    return axes.plot(x, y, color=_COLOURS[index], linewidth=1.2, markersize=3, **marks)[0]


def _differences(findings: Findings) -> "Figure":
    """Each arm's difference from its baseline, with its interval and verdict."""
    verdicts = {name: at_budget.verdict for name, at_budget in findings.verdicts.items()}
    scale = 100 if findings.is_share() else 1
    baselines = {findings.against[name] for name in verdicts}
    if len(baselines) == 1:
        labels = [_label(name) for name in verdicts]
    else:
        labels = [_label(f"{name} vs {findings.against[name]}") for name in verdicts]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    figure = _figure(0.7 + max(1, len(verdicts)) * (0.1 + 0.13 * lines))
    axes = figure.subplots()
    axes.axvline(0, color="0.6", linewidth=0.8)
    for row, verdict in enumerate(verdicts.values()):
        colour = _VERDICT_COLOURS[verdict.verdict]
        interval = [scale * verdict.low, scale * verdict.high]
        axes.plot(interval, [row, row], color=colour, linewidth=1.5)
        axes.plot(scale * verdict.difference, row, "o", color=colour, markersize=4)
        words = f"{verdict.verdict} (n = {verdict.seeds})"
        axes.text(1.02, row, words, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(max(1, len(verdicts)) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    other = _label(*baselines) if len(baselines) == 1 else "the baseline"
    unit = " (points)" if findings.is_share() else ""
    axes.set_xlabel(f"Difference in held-out {printable(findings.metric)} from {other}{unit}")
    return figure


def _label(name: str) -> str:
    return textwrap.fill(printable(name).replace(",", ", "), 28, max_lines=4, placeholder="…")

"""A run's report: one HTML page that opens offline."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from grpox.analysis.calibration import reliability_plots
from grpox.analysis.figures import Line, number, templates
from grpox.analysis.run_charts import BY_DOMAIN, grouped_charts, leading_charts, with_bands
from grpox.analysis.run_name import name_of
from grpox.analysis.samples import Row, across_steps, as_text, panel, picture_strips, some_steps
from grpox.runs.run_folder import RunFolder
from grpox.runtime.files import replacing
from grpox.runtime.redaction import redact


def write_run_report(folder: RunFolder) -> Path:
    """Writes report.html from what the folder holds so far, and returns its path."""
    record = redact(folder.read_record())
    training, evaluation = folder.read("metrics"), folder.read("eval_metrics")
    lines = with_bands(metric_lines(training) | metric_lines(evaluation))
    if _is_flow(record):  # Every path has the same length.
        lines = {key: line for key, line in lines.items() if "completions/" not in key}
    run_name = name_of(folder)
    trained, evaluated = some_steps(folder, "completions"), some_steps(folder, "evaluations")
    page = templates().get_template("run.html")
    html = page.render(
        name=run_name.title,
        run_name=run_name,
        facts=_facts(record, training),
        held_out=_held_out(evaluation),
        domains=_domains(evaluation),
        picture_strips=picture_strips(folder) if _is_flow(record) else (),
        leading=[*leading_charts(lines), *_calibration(evaluated, record)],
        groups=grouped_charts(lines),
        histories={} if _is_flow(record) else dict(enumerate(across_steps(evaluated), start=1)),
        browsers={
            "Training completions": {step: panel(rows) for step, rows in trained.items()},
            "Held-out completions": {step: panel(rows) for step, rows in evaluated.items()},
        },
        settings=list(_flatten(record.pop("config", {}))),
        provenance=list(_flatten(record)),
    )
    path = folder.path / "report.html"
    with replacing(path) as file:
        file.write(html.encode(errors="backslashreplace"))
    return path


def _is_flow(record: Row) -> bool:
    return bool(record.get("config", {}).get("model", {}).get("flow"))


def _calibration(evaluated: Mapping[int, Sequence[Row]], record: Row) -> list[Markup]:
    """For a scorer's fit, the reliability plots of its last evaluation."""
    is_fit = record.get("config", {}).get("scorer", {}).get("kind")
    return reliability_plots(evaluated[max(evaluated)]) if is_fit and evaluated else []


def _facts(record: Row, training: Sequence[Row]) -> dict[str, str]:
    facts = {}
    for key in ("model", "method", "data"):
        part = record.get(key)
        facts[key.title()] = str((part.get("name") if isinstance(part, dict) else part) or "–")
    last = training[-1] if training else {}
    done, planned = last.get("step", 0), record.get("config", {}).get("steps") or 0
    facts["Steps"] = f"{done:,} of {planned:,}" if done < planned else f"{done:,}"
    if last.get("num_tokens"):
        unit = "Denoising steps" if _is_flow(record) else "Sampled tokens"
        facts[unit] = number(last["num_tokens"])
    if seconds := sum(row.get("step_time") or 0 for row in training):
        facts["Time in steps"] = _duration(seconds)
    return facts


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{number(seconds / 3600)} h"
    if seconds >= 120:
        return f"{number(seconds / 60)} min"
    return f"{number(float(seconds))} s"


def _held_out(evaluation: Sequence[Row]) -> list[Row]:
    """The first and last value of the macro-averages, and of each set if there are several."""
    lines = metric_lines(evaluation)
    of_sets = [key for key in lines if re.fullmatch(r"eval_[^/]+/(accuracy|reward)", key)]
    several = len({key.partition("/")[0] for key in of_sets}) > 1
    keys: list[str] = [key for key in ("eval_accuracy", "eval_reward") if key in lines]
    if several or not keys:
        keys += of_sets
    return [_change(lines[key]) for key in keys]


def _domains(evaluation: Sequence[Row]) -> dict[str, dict[str, Row]]:
    """For each metric of a set, its first and last value in each domain."""
    tables: dict[str, dict[str, Row]] = {}
    for key, line in metric_lines(evaluation).items():
        if match := BY_DOMAIN.fullmatch(key):
            change = _change(Line(match[1], line.x, line.y))
            tables.setdefault(change["label"], {})[as_text(match[2], 200)] = change
    return tables


def _change(line: Line) -> Row:
    """A metric's first and last value and their difference, as text."""
    steps, values = np.asarray(line.x), np.asarray(line.y)
    share = line.label.endswith("accuracy")
    before, after = (f"{v:.1%}" if share else number(v) for v in (values[0], values[-1]))
    change = values[-1] - values[0]
    return {
        "label": line.label.removeprefix("eval_").replace("/", " "),
        "before": before,
        "after": after,
        "change": f"{100 * change:+.1f} points" if share else f"{change:+.3g}",
        "steps": (steps[0], steps[-1]),
    }


def metric_lines(rows: Sequence[Row]) -> dict[str, Line]:
    """A line for each metric that has a finite value."""
    steps = np.array([row["step"] for row in rows])
    lines = {}
    for key in dict.fromkeys(key for row in rows for key in row if key != "step"):
        try:
            values = np.array([row.get(key) for row in rows], float)
        except (TypeError, ValueError):
            continue  # Not a number.
        if values.ndim == 1 and (finite := np.isfinite(values)).any():
            lines[key] = Line(key, steps[finite], values[finite])
    return lines


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)

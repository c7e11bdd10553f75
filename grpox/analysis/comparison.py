"""Compares arms, and writes the page, the tables and the figures."""

import dataclasses
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpox.analysis import formats, tables, wording
from grpox.analysis.comparison_page import comparison_page
from grpox.analysis.findings import Findings
from grpox.analysis.metric_curves import CURVE_COLUMNS, curve_rows
from grpox.analysis.paper_figures import paper_figures
from grpox.analysis.samples import Row
from grpox.analysis.statistics import Verdict
from grpox.runtime.files import replacing


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How arms compare.

    Attributes:
        report: the path of report.html. The other files are beside it.
        verdicts: on the chosen metric at equal steps, or at the token budget that the runs
            share, for each arm that could be compared.
        runs: the folder of each finished run, by arm and seed.
        failures: the message of each run that failed, by arm and seed.
        pending: the arm and seed of each run that has not finished.
        rows: those of table.csv, one for each arm.
        difficulty_rows: those of difficulty.csv.
        timing_rows: those of timing.csv.
    """

    report: Path
    verdicts: dict[str, Verdict]
    runs: dict[tuple[str, int], Path] = dataclasses.field(repr=False)
    failures: dict[tuple[str, int], str]
    pending: list[tuple[str, int]]
    rows: list[Row] = dataclasses.field(repr=False)
    difficulty_rows: list[Row] = dataclasses.field(repr=False)
    timing_rows: list[Row] = dataclasses.field(repr=False)
    _lines: tuple[str, ...] = dataclasses.field(repr=False)

    def summary(self) -> str:
        """The verdicts in words, what failed or is still to run, and where the report is."""
        return "\n".join([*self._lines, f"Report: {self.report}"])


def write_comparison(findings: Findings, folder: Path, figures: Sequence[str] = ()) -> Comparison:
    """Writes every file of a comparison, with a figure of each metric in `figures`."""
    comparison = Comparison(
        report=folder / "report.html",
        verdicts={name: at_budget.verdict for name, at_budget in findings.verdicts.items()},
        runs={
            (arm.name, seed): run.path for arm in findings.arms for seed, run in arm.runs.items()
        },
        failures=findings.failures,
        pending=findings.pending,
        rows=tables.arm_rows(findings),
        difficulty_rows=tables.difficulty_rows(findings),
        timing_rows=tables.timing_rows(findings),
        _lines=tuple(_summary(findings)),
    )
    completions = tables.completion_rows(findings)
    texts = {
        "table.csv": formats.as_csv(comparison.rows[0], comparison.rows),
        "table.md": formats.as_markdown(*tables.readable(findings)),
        "table.tex": formats.as_latex(*tables.narrow(findings)),
        "difficulty.csv": formats.as_csv(tables.DIFFICULTY_COLUMNS, comparison.difficulty_rows),
        "pass_at_k.csv": formats.as_csv(tables.PASS_AT_K_COLUMNS, tables.pass_at_k_rows(findings)),
        "timing.csv": formats.as_csv(comparison.timing_rows[0], comparison.timing_rows),
        "completions.csv": formats.as_csv(tables.COMPLETION_COLUMNS, completions),
        comparison.report.name: comparison_page(findings, folder),
    }
    files = {f"figures/{name}": data for name, data in paper_figures(findings, figures).items()}
    files |= {name: text.encode() for name, text in texts.items()}
    for name, data in files.items():
        with replacing(folder / name) as file:
            file.write(data)
    with replacing(folder / "curves.csv") as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        formats.write_csv(text, CURVE_COLUMNS, curve_rows(findings))
        text.detach()  # Flushes, and leaves the closing to `replacing`.
    return comparison


def _summary(findings: Findings) -> Iterator[str]:
    if findings.against:
        yield f"{wording.headline(findings)}:"
        yield from (f"  {line}" for line in wording.verdict_lines(findings))
    else:
        yield "No arm has another to be compared with."
    if findings.ceilings:
        yield "Ceiling and speed, from a sigmoid fitted to each arm's curve:"
        yield from (f"  {line}" for line in wording.ceiling_lines(findings))
    yield from (f"Note: {note}" for note in findings.notes())
    yield from (f"Failed: {runs}: {message}" for runs, message in wording.failures(findings))
    if findings.pending:
        yield f"Not finished: {'; '.join(wording.runs(findings.pending))}"

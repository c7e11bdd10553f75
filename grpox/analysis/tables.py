"""A comparison's tables: as plain rows, and as text for people to read."""

import math
from typing import Any

from grpox.analysis import wording
from grpox.analysis.budgets import AtBudget
from grpox.analysis.findings import CEILING, MIDPOINT, SCORE, Cell, Findings
from grpox.analysis.results import Measure
from grpox.analysis.samples import Row, as_text
from grpox.analysis.statistics import Verdict
from grpox.core.estimates import mean_interval

_ENDS = ("", "/low", "/high")
_VERDICT = ("verdict", "as_good", "paired_seeds", "seeds_needed", "budget")
_DIFFERENCE = tuple(f"difference{end}" for end in _ENDS)
DIFFICULTY_COLUMNS = (
    *("arm", "against", "set", "difficulty", "metric"),
    *(f"score{end}" for end in _ENDS),
    *_DIFFERENCE,
)
PASS_AT_K_COLUMNS = ("arm", "set", "k", *(f"score{end}" for end in _ENDS))
COMPLETION_COLUMNS = (
    *("arm", "seed", "step", "set", "index", "sample", "difficulty"),
    *("prompt", "completion", "answer", "reward", "correct"),
)


def arm_rows(findings: Findings) -> list[Row]:
    """A row for each arm, with nothing that depends on time."""
    rows = []
    for name in findings.results:
        row = _arm(findings, name) | {"metric": findings.metric}
        row |= _mean("score", _cell(findings, SCORE, name))
        row |= _budget("", findings.verdicts.get(name))
        row |= _budget("equal_tokens/", findings.budgets["tokens"].get(name))
        for measure in findings.benchmarks():
            key, cell = f"{measure.set}/{measure.metric}", _cell(findings, measure, name)
            row |= _mean(key, cell) | _difference(f"{key}/", cell.paired if cell else None)
        for key in ("mean_length", "entropy", "tokens"):
            row |= _mean(key, _cell(findings, Measure(key), name))
        for measure in (CEILING, MIDPOINT):
            key, cell = measure.metric, _cell(findings, measure, name)
            row |= _mean(key, cell) | _difference(f"{key}/", cell.paired if cell else None)
        rows.append(row)
    return rows


def timing_rows(findings: Findings) -> list[Row]:
    """A row for each arm, with all that depends on time."""
    return [
        _arm(findings, name)
        | _mean("seconds", _cell(findings, Measure("seconds"), name))
        | _budget("equal_time/", findings.budgets["seconds"].get(name))
        for name in findings.results
    ]


def difficulty_rows(findings: Findings) -> list[Row]:
    """A row for each set, difficulty, k and arm."""
    return [
        {"arm": name, "against": findings.against.get(name), "set": measure.set}
        | {"difficulty": measure.difficulty, "metric": measure.metric}
        | _mean("score", cell)
        | _difference("", cell.paired)
        for measure, cells in findings.cells.items()
        if measure.difficulty
        for name, cell in cells.items()
    ]


def pass_at_k_rows(findings: Findings) -> list[Row]:
    """A row for each arm, set and k."""
    return [
        {"arm": name, "set": set_name, "k": k} | _mean("score", Cell(*mean_interval(scores), None))
        for name in findings.results
        for set_name in findings.judged_sets()
        for k, scores in findings.pass_at_k(name, set_name).items()
    ]


def completion_rows(findings: Findings) -> list[Row]:
    """Some held-out completions from the last step of each arm's first seed."""

    def plain(value: Any) -> Any:
        return value if isinstance(value, int | float | None) else as_text(value)

    return [
        {key: plain(row.get(key)) for key in COMPLETION_COLUMNS} | {"arm": name, "seed": seed}
        for name, (seed, result) in findings.first_runs().items()
        for row in result.samples
    ]


def readable(findings: Findings) -> tuple[list[list[str]], str]:
    """Arms by benchmarks as text, with the header first, and a caption."""
    measures = [SCORE, *findings.benchmarks()]
    titles = [wording.title(findings.metric), *(f"{m.set} {m.metric}" for m in measures[1:])]
    table = [["Arm", "Seeds", *titles, "Against", "Difference", "Verdict"]]
    for name, results in findings.results.items():
        means = [wording.mean(_cell(findings, m, name), findings.is_share(m)) for m in measures]
        difference = verdict = ""
        if at_budget := findings.verdicts.get(name):
            difference = wording.difference(at_budget.verdict, findings.is_share())
            verdict = at_budget.verdict.verdict
            if at_budget.verdict.as_good:
                verdict += "; as good"
        against = findings.against.get(name, "")
        table.append([name, str(len(results)), *means, against, difference, verdict])
    means_are = "Means over seeds ± half the 95% interval; accuracy and pass@k in percent."
    caption = [means_are, f"{wording.headline(findings)}."]
    if findings.criterion.margin is not None:
        caption.append(f"As good means worse by less than {wording.margin(findings)}, if at all.")
    return table, " ".join([*caption, *findings.notes()])


def narrow(findings: Findings) -> tuple[list[list[str]], str]:
    """`readable` for a printed page, without the columns that say nothing new.

    These are a benchmark that equals the score, and the baseline's name if there is only one.
    """
    table, caption = readable(findings)
    arm, seeds, score, *benchmarks, against, difference, verdict = map(
        list, zip(*table, strict=True)
    )
    columns = [arm, seeds, score, *(column for column in benchmarks if column[1:] != score[1:])]
    baselines = set(findings.against.values())
    if len(baselines) > 1:
        columns.append(against)
    elif baselines:
        difference[0] = f"Difference from {baselines.pop()}"
    return [list(row) for row in zip(*columns, difference, verdict, strict=True)], caption


def _cell(findings: Findings, measure: Measure, name: str) -> Cell | None:
    return findings.cells.get(measure, {}).get(name)


def _arm(findings: Findings, name: str) -> Row:
    seeds, steps = len(findings.results[name]), _cell(findings, Measure("steps"), name)
    row = {"arm": name, "against": findings.against.get(name), "seeds": seeds}
    return row | {"steps": round(steps.mean) if steps else None}


def _mean(key: str, cell: Cell | None) -> Row:
    values = (cell.mean, cell.low, cell.high) if cell else (math.nan,) * 3
    return {key + end: _rounded(value) for end, value in zip(_ENDS, values, strict=True)}


def _difference(prefix: str, verdict: Verdict | None) -> Row:
    values = (verdict.difference, verdict.low, verdict.high) if verdict else (math.nan,) * 3
    return {prefix + key: _rounded(value) for key, value in zip(_DIFFERENCE, values, strict=True)}


def _budget(prefix: str, at_budget: AtBudget | None) -> Row:
    if at_budget is None:
        return _difference(prefix, None) | {prefix + key: None for key in _VERDICT}
    verdict = at_budget.verdict
    amount = _rounded(at_budget.amount)
    values = verdict.verdict, verdict.as_good, verdict.seeds, verdict.seeds_needed, amount
    columns = {prefix + key: value for key, value in zip(_VERDICT, values, strict=True)}
    return _difference(prefix, verdict) | columns


def _rounded(value: float) -> float | None:
    return float(f"{value:.12g}") if math.isfinite(value) else None

"""Reads what a comparison needs from one finished run."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from grpox.analysis.figures import Line
from grpox.analysis.report import metric_lines
from grpox.analysis.samples import Row, as_text, spaced
from grpox.core.estimates import pass_at_k_where_known
from grpox.runs.run_folder import RunFolder
from grpox.runtime.redaction import redact

_SAMPLES = 45
_MOST_LEVELS = 12
_BINS = 5


class Measure(NamedTuple):
    """A number that a run ends with. Without a `set` it is of the run as a whole."""

    metric: str
    set: str = ""
    difficulty: str = ""


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
        training: each metric by step.
        evaluations: the rows of eval_metrics.jsonl.
        spent: the `steps`, `tokens` and `seconds` used up to each evaluation.
        measures: what the run ended with.
        pass_at_k: by set and k, for every power of two that the last evaluation's samples allow.
        samples: some completions of the last evaluation.
    """

    folder: RunFolder
    record: Row
    training: Mapping[str, Line]
    evaluations: Sequence[Row]
    spent: Mapping[str, np.ndarray]
    measures: Mapping[Measure, float]
    pass_at_k: Mapping[str, Mapping[int, float]]
    samples: Sequence[Row]


def read_result(folder: RunFolder) -> Result:
    """The result of a run whose last step has been evaluated."""
    training, evaluations = metric_lines(folder.read("metrics")), folder.read("eval_metrics")
    last = evaluations[-1]
    rows = list(folder.rows("evaluations", {last["step"]}))
    spent = _spent(training, np.array([row["step"] for row in evaluations], float))
    measures = {
        **{Measure(unit): float(amounts[-1]) for unit, amounts in spent.items()},
        Measure("mean_length"): mean_over(last, sets_of(last), "completions/mean_length"),
        Measure("entropy"): mean_over(last, sets_of(last), "entropy"),
        **dict(_by_set(last, rows)),
    }
    record = redact(folder.read_record())
    by_k = {name: _pass_at_each_k(name, measures, rows) for name in sets_of(last)}
    samples = spaced(rows, _SAMPLES)
    return Result(folder, record, training, evaluations, spent, measures, by_k, samples)


def sets_of(evaluation: Row, metric: str = "reward") -> list[str]:
    """The sets for which an evaluation has a metric. Every set has a reward."""
    matches = (re.fullmatch("eval_(.+)/reward", key, re.DOTALL) for key in evaluation)
    return [match[1] for match in matches if match and f"eval_{match[1]}/{metric}" in evaluation]


def metric_names(evaluation: Row) -> list[str]:
    """The names of the metrics that an evaluation has for any of its sets."""
    prefixes = [f"eval_{name}/" for name in sets_of(evaluation)]
    names = (key.removeprefix(p) for key in evaluation for p in prefixes if key.startswith(p))
    macro_averages = (name for name in ("reward", "accuracy") if f"eval_{name}" in evaluation)
    return list(dict.fromkeys([*macro_averages, *names]))


def mean_over(evaluation: Row, sets: Sequence[str], metric: str) -> float:
    """A metric's macro-average; NaN if one of the sets lacks it."""
    values = np.array([evaluation.get(f"eval_{name}/{metric}") for name in sets], float)
    return float(values.mean()) if sets else np.nan


def _spent(training: Mapping[str, Line], steps: np.ndarray) -> dict[str, np.ndarray]:
    """What the run had used up by each of these steps, in each unit."""

    def at_steps(x: Any, y: Any) -> np.ndarray:
        return np.interp(steps, np.append(0, x), np.append(0, y), right=np.nan)

    tokens, time = (training.get(key, Line(key, [], [])) for key in ("num_tokens", "step_time"))
    seconds = at_steps(time.x, np.cumsum(time.y))
    return {"steps": steps, "tokens": at_steps(tokens.x, tokens.y), "seconds": seconds}


def _by_set(last: Row, rows: Sequence[Row]) -> Iterator[tuple[Measure, float]]:
    """Each set's pass@k and reward, and its pass@k by difficulty, from the last evaluation."""
    for name in sets_of(last):
        pattern = re.compile(rf"eval_{re.escape(name)}/pass@(\d+)")
        ks = sorted(int(match[1]) for match in map(pattern.fullmatch, last) if match)
        for metric in (*(f"pass@{k}" for k in ks), "reward"):
            yield Measure(metric, name), mean_over(last, [name], metric)
        for level, counts in _by_difficulty([row for row in rows if row["set"] == name]).items():
            tries, right = np.array(counts).T
            for k in ks:
                if (per_prompt := pass_at_k_where_known(tries, right, k)).size:
                    yield Measure(f"pass@{k}", name, level), float(per_prompt.mean())


def _pass_at_each_k(
    name: str, measures: Mapping[Measure, float], rows: Sequence[Row]
) -> dict[int, float]:
    """A set's logged pass@k, and that for the other powers of two from its completions."""
    marks = collections.defaultdict(list)
    for row in rows:
        if row["set"] == name and row.get("correct") is not None:
            marks[row["index"]].append(row["correct"])
    tries = np.array([len(of_prompt) for of_prompt in marks.values()], int)
    right = np.array([sum(of_prompt) for of_prompt in marks.values()], int)
    powers = [2**power for power in range(int(tries.max(initial=0)).bit_length())]
    by_k = {k: float(pass_at_k_where_known(tries, right, k).mean()) for k in powers}
    for measure, value in measures.items():
        is_whole_set = measure.set == name and not measure.difficulty
        if is_whole_set and measure.metric.startswith("pass@") and np.isfinite(value):
            by_k[int(measure.metric.removeprefix("pass@"))] = value
    return dict(sorted(by_k.items()))


def _by_difficulty(rows: Sequence[Row]) -> dict[str, list[tuple[int, int]]]:
    """For each difficulty, each prompt's number of judged samples and of right ones."""
    prompts = collections.defaultdict(list)
    for row in rows:
        if isinstance(row.get("difficulty"), str | int | float):
            prompts[row["index"], row["difficulty"]].append(row.get("correct"))
    labels = _levels({difficulty for _, difficulty in prompts})
    if not labels:
        return {}
    levels: dict[str, list[tuple[int, int]]] = {label: [] for label in labels.values()}
    for (_, difficulty), marks in prompts.items():
        known = [mark for mark in marks if mark is not None]
        levels[labels[difficulty]].append((len(known), int(sum(known))))
    return levels


def _levels(values: set[Any]) -> dict[Any, str]:
    """Each difficulty's label, in order. Too many numbers form ranges; too many names, nothing."""
    ordered = sorted(values, key=lambda value: (isinstance(value, str), value))
    if len(ordered) <= _MOST_LEVELS:
        return {value: as_text(value, 80) or '""' for value in ordered}
    if isinstance(ordered[-1], str):
        return {}
    ranges = [part.tolist() for part in np.array_split(np.array(ordered, object), _BINS)]
    return {value: f"{part[0]:g} to {part[-1]:g}" for part in ranges for value in part}

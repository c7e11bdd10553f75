"""Picks logged completions and prepares them for a page."""

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any

from grpox.analysis.figures import number
from grpox.runs.run_folder import RunFolder
from grpox.runtime.output import printable

Row = dict[str, Any]

_STEPS_TO_BROWSE = 12
_SAMPLES_PER_PANEL = 12
_PROMPTS_TO_COMPARE = 12
_STEPS_TO_COMPARE = 6
_SAMPLES_TO_COMPARE = 2
_TEXT_CHARACTERS = 6000
_PROMPTS_WITH_PICTURES = 16
_PICTURES_PER_STRIP = 8


def some_steps(folder: RunFolder, log: str) -> dict[int, list[Row]]:
    """All of a log's rows for some steps, the first and last among them."""
    steps = set(spaced(folder.steps(log), _STEPS_TO_BROWSE))
    rows_by_step = collections.defaultdict(list)
    for row in folder.rows(log, steps):
        rows_by_step[row["step"]].append(row)
    return dict(rows_by_step)


def across_steps(evaluated: Mapping[int, Sequence[Row]]) -> list[Row]:
    """Some held-out prompts, each with how it was answered at some steps.

    An evaluation draws the same random numbers at every step, so a prompt's first completions
    differ from step to step only because the weights do.
    """
    by_prompt: dict[tuple[Any, ...], dict[int, list[Row]]] = {}
    for step in spaced(sorted(evaluated), _STEPS_TO_COMPARE):
        for row in evaluated[step]:
            if "sample" in row:  # A scorer's rows are not sampled.
                # A resumed run may have another prompt at the same place.
                key = row.get("set"), row.get("index"), str(row.get("prompt"))
                by_prompt.setdefault(key, {}).setdefault(step, []).append(row)
    repeated = [steps for steps in by_prompt.values() if len(steps) > 1]
    return [_history(steps) for steps in spaced(repeated, _PROMPTS_TO_COMPARE)]


def _history(rows_by_step: Mapping[int, Sequence[Row]]) -> Row:
    """One prompt, as `_sample` gives it, with its `steps`."""
    steps = {}
    for step, rows in rows_by_step.items():
        judged = [row["correct"] for row in rows if row.get("correct") is not None]
        rewards = [row["reward"] for row in rows if row.get("reward") is not None]
        steps[step] = {
            "right": f"{sum(judged):g} of {len(judged)}" if judged else None,
            "reward": number(sum(rewards) / len(rewards)) if rewards else None,
            "samples": [_sample(row) for row in rows[:_SAMPLES_TO_COMPARE]],
        }
    first, *_ = rows_by_step.values()
    return _sample(first[0]) | {"steps": steps}


def picture_strips(folder: RunFolder) -> Sequence[dict[int, list[Row]]]:
    """For some prompts, by step, the first few pictures of the first and the last evaluation."""
    by_prompt: dict[tuple[str, int], dict[int, list[Row]]] = {}
    for row in folder.rows("evaluations", set(spaced(folder.steps("evaluations"), 2))):
        if row.get("picture") and row["sample"] < _PICTURES_PER_STRIP:
            steps = by_prompt.setdefault((row["set"], row["index"]), {})
            steps.setdefault(row["step"], []).append(_sample(row))
    return spaced(list(by_prompt.values()), _PROMPTS_WITH_PICTURES)


def panel(rows: Sequence[Row]) -> list[Row]:
    """Some of a log's rows, as the `samples` macro takes them."""
    return [_sample(row) for row in spaced(rows, _SAMPLES_PER_PANEL)]


def spaced(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many items at even distances, the first and last among them."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def as_text(value: Any, limit: int = _TEXT_CHARACTERS) -> str:
    """A prompt, a completion or a list of messages as text, without the middle if it is long."""
    if isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value):
        value = "\n".join(f"{message['role']}: {message.get('content', '')}" for message in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        gap = f"\n[… {len(text) - limit:,} characters left out …]\n"
        text = text[: limit // 2] + gap + text[-limit // 2 :]
    return printable(text)


def _sample(row: Row) -> Row:
    numbers = ("reward", "advantage")
    shown = ("set", "domain", "difficulty", *numbers, "answer")
    tags = {key: row[key] for key in shown if row.get(key) is not None}
    return {
        "prompt": as_text(row.get("prompt", "")),
        "completion": as_text(row.get("completion", "")),
        "picture": row.get("picture"),
        "prompt_pictures": row.get("prompt_pictures", ()),
        "correct": row.get("correct"),
        "tags": {k: number(v) if k in numbers else as_text(v, 200) for k, v in tags.items()},
    }

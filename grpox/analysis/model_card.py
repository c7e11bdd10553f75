"""The model card of an exported run: what was trained, its held-out scores and its config."""

import json
import re
from collections.abc import Mapping
from typing import Any

from grpox.runs.run_folder import RunFolder
from grpox.runtime.output import printable
from grpox.runtime.redaction import redact

_SCORE = re.compile(r"eval_([^/]+)/(pass@\d+|accuracy|reward)")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#:]")


def model_card(folder: RunFolder, step: int, *, adapter_only: bool, is_best: bool) -> str:
    """The README.md of a run's weights at a step.

    Args:
        adapter_only: the export is a LoRA adapter, and not a whole model.
        is_best: the step was chosen by its held-out reward.
    """
    record = redact(folder.read_record())
    model, method, data = (_text(record[part]["name"]) for part in ("model", "method", "data"))
    method_and_config = {"method": record["method"], "config": record["config"]}
    # With its backticks escaped, no setting can end the block.
    settings = json.dumps(method_and_config, indent=2).replace("`", "\\u0060")
    sections = [
        f"---\n{_metadata(record, adapter_only)}\n---",
        f"# {model}, trained with {method}",
        f"These are the weights after step {step:,} of training on {data}, with grpox "
        f"{_text(record['versions']['grpox'])}.",
        "## Results",
        _results(folder, step, is_best),
        "## Config",
        f"```json\n{settings}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(record: Mapping[str, Any], adapter_only: bool) -> str:
    from huggingface_hub import ModelCardData

    card = ModelCardData(tags=["grpox", "reinforcement-learning"])
    if not record["config"]["model"].get("flow"):
        card.library_name = "peft" if adapter_only else "transformers"
    if record["model"]["is_checkpoint"] and record["model"]["revision"]:  # It came from the hub.
        card.base_model = record["model"]["name"]
    return card.to_yaml()


def _results(folder: RunFolder, step: int, is_best: bool) -> str:
    """A table of the held-out scores at step 0 and at this step."""
    evaluations = {row["step"]: row for row in folder.read("eval_metrics")}
    if step not in evaluations:
        return f"The run did not evaluate step {step:,}."
    steps = sorted({0, step} & evaluations.keys())
    rows = [
        ["Set", "Metric", *(f"Step {number:,}" for number in steps)],
        ["---"] * (2 + len(steps)),
    ]
    for key in evaluations[step]:
        if match := _SCORE.fullmatch(key):
            scores = [_score(evaluations[number], key) for number in steps]
            rows.append([_text(match[1]), match[2], *scores])
    note = "These scores are from one run. Brackets hold 95% intervals over the held-out prompts."
    if is_best:
        note += " The step was chosen by its reward on those prompts, so they overstate it."
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{note}"


def _score(evaluation: Mapping[str, Any], key: str) -> str:
    value, low, high = (evaluation.get(key + end) for end in ("", "/low", "/high"))
    if value is None:
        return "–"
    return (
        f"{value:.3f}" if low is None or high is None else f"{value:.3f} ({low:.3f} to {high:.3f})"
    )


def _text(value: Any) -> str:
    """One line that Markdown shows as it stands."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(" ".join(str(value).split())))

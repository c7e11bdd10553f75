"""Describes a run that is under way in any process, from the end of its log."""

import os
from typing import Any

from grpox.core.errors import UserError
from grpox.runs.run_folder import RunFolder, parse_row

_TAIL_BYTES = 1 << 16
_SHOWN_METRICS = {
    "reward": "reward {:.3g}",
    "completions/mean_length": "length {:.1f}",
    "entropy": "entropy {:.3g}",
}


def describe_run(folder: RunFolder) -> str:
    """Its latest step and a few of that step's metrics. A log that cannot be read is no error."""
    try:
        row = _latest_row(folder)
        if row is None:
            return "starting"
        config = folder.read_record()["config"]
    except (OSError, UserError):
        return "starting"
    if budget := config.get("token_budget"):
        position = f"step {row['step']}, {row.get('num_tokens', 0) / budget:.0%} of its tokens"
    else:
        position = f"step {row['step']}/{config['steps']}"
    known = [key for key in _SHOWN_METRICS if row.get(key) is not None]
    return "  ".join([position, *(_SHOWN_METRICS[key].format(row[key]) for key in known)])


def _latest_row(folder: RunFolder) -> dict[str, Any] | None:
    with folder.log_path("metrics").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = file.read().splitlines()
    return next(filter(None, map(parse_row, reversed(lines))), None)

"""What defines a run apart from its seed, and how two runs differ in it."""

from collections.abc import Mapping
from typing import Any

from grpox.config.resolve import defaults, flatten
from grpox.config.schema import INCIDENTAL

# The record holds the last four in a better form.
_IGNORED = (*INCIDENTAL, "seed", "method.", "model.name", "data.source", "reward.functions")


def arm_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings that all runs of an arm share. Model and data count by name."""
    flat = defaults() | flatten(record["config"]) | record.get("chosen", {})
    if flat.get("optimizer.horizon") == flat["steps"]:
        flat["optimizer.horizon"] = None
    return {
        **{part: record[part]["name"] for part in ("method", "model", "data")},
        **flatten(record["method"]["settings"], "method."),
        "rewards": record.get("rewards"),
        **{key: value for key, value in flat.items() if not key.startswith(_IGNORED)},
    }


def differing(*settings: Mapping[str, Any]) -> list[str]:
    """The keys whose values are not the same in all."""
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]

"""Keeps a stored run or sweep on the method defaults that it began with.

grpox 0.1.0 had defaults for RiskPO and GRPO-LEAD that contradict their authors' code. A run whose
config left those open would otherwise change its method when it is resumed.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from grpox.config.resolve import Tree, flatten, merge, read
from grpox.runtime.user_code import names_file


@dataclasses.dataclass(frozen=True)
class _Correction:
    """What has changed in one method's defaults. Settings are named as in a flat config.

    Attributes:
        method: its name.
        part: a part that only this method has.
        changed: the settings that 0.1.0 had, and whose defaults are others now.
        added: the settings that it lacked, with the values that do what it did.
    """

    method: str
    part: str
    changed: tuple[str, ...]
    added: Mapping[str, Any]

    def concerns(self, recorded: Tree) -> bool:
        return any(key.startswith(f"method.{self.part}.") for key in recorded)


_CORRECTIONS = (
    _Correction(
        method="riskpo",
        part="riskpo",
        changed=("method.riskpo.quantiles", "method.ratio.level", "method.averaging.mode"),
        added={
            "method.riskpo.zero_at": "high",
            "method.riskpo.scale": "none",
            "method.riskpo.credit": "equal",
        },
    ),
    _Correction(
        method="grpo_lead",
        part="lead_reward",
        changed=("method.averaging.mode",),
        added={"method.lead_reward.looping": None},
    ),
)


def with_implied_settings(recorded: Tree) -> Tree:
    """Flat recorded settings, with those that were in effect before they had a name."""
    implied: Tree = {}
    for correction in _CORRECTIONS:
        if correction.concerns(recorded):
            implied |= correction.added
    return implied | recorded


def with_recorded_defaults(given: Tree, recorded: Tree) -> Tree:
    """The given settings, with the recorded value of each corrected default that they leave open.

    Args:
        given: a tree of settings, as the user gives it.
        recorded: flat settings, such as `method.riskpo.alpha`, of a run or of a sweep's arm.
    """
    recorded = with_implied_settings(recorded)
    names = _names(flatten(given).get("method.name"))
    kept: Tree = {}
    for correction in _CORRECTIONS:
        is_still_used = correction.method in names or any(map(names_file, names))
        if is_still_used and correction.concerns(recorded):
            keys = (*correction.changed, *correction.added)
            kept |= {key: recorded[key] for key in keys if key in recorded}
    return merge(read(kept), given)


def _names(method: Any) -> list[str]:
    """The names in a value of `method.name`, which may be a text, an object or a list of those."""
    if isinstance(method, list | tuple):
        return [name for item in method for name in _names(item)]
    joined = method if isinstance(method, str) else getattr(method, "name", "")
    return [name.strip() for name in joined.split("+")]

"""Cautions for advantages that `sequence_mean` turns into a push on the answers' length.

Under `sequence_mean` the update is E[(A / L) grad log pi]. A constant in A cancels only if it is
not divided by the length L, so a negative mean pays the policy for long answers.
"""

from typing import Protocol, runtime_checkable

from grpox.core.method import Method
from grpox.core.parts import Part
from grpox.methods.grpo import Average
from grpox.methods.s_grpo import EarlyExits

_REMEDY = "--config.method.averaging.mode=token_mean"


@runtime_checkable
class _KnowsItsMean(Protocol):
    def is_centred(self) -> bool: ...


def length_cautions(method: Method) -> list[str]:
    """What the user is told at start-up, if the method's averaging is `sequence_mean`."""
    if not any(average.mode == "sequence_mean" for average in method.active(Average)):
        return []
    cautions = [
        f"The advantages of {part.name} are not centred. Under sequence_mean, a negative mean pays "
        "for long answers and a positive one for short ones. Watch advantage/mean, or set "
        f"{_REMEDY}."
        for part in method.active(Part)
        if isinstance(part, _KnowsItsMean) and not part.is_centred()
    ]
    if method.active(EarlyExits):
        cautions.append(
            "Early exits share the start of one thought. Under sequence_mean the shorter rows "
            "weigh more there, so it is pushed down when only the later rows are right. With "
            f"{_REMEDY}, the rows cancel there."
        )
    return cautions

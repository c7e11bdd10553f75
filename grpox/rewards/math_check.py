"""Compares two LaTeX answers with math-verify. Runs in workers: nothing here bounds its time."""

import functools
import logging
import re
from typing import Any

from grpox.rewards.outcome import ABSTAINED, RIGHT, UNREADABLE, WRONG, Verdict

_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?)0*(\d+)(?![\w.])")
_PADDED_INTEGER = re.compile(r"0+(\d+)")


def check(answer: str | None, gold: str | None) -> Verdict:
    """Whether the answer equals the reference. Abstains if the reference cannot be read."""
    import math_verify

    expected = _parse(gold) if gold else []
    if not expected:
        return ABSTAINED
    given = _parse(answer) if answer else []
    if not given:
        return UNREADABLE
    same = math_verify.verify(
        expected, given, float_rounding=_decimals(expected[0]), timeout_seconds=None
    )
    return RIGHT if same else WRONG


def warm_up() -> None:
    """Imports and first calls, which take seconds and must not be charged to an answer."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that it has no time limit.
    check(r"\frac{x}{2} + \sqrt{2}", "0.5x")


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    import math_verify

    latex = _DELIMITER.sub("", latex).replace("\n", " ").strip().removesuffix(".")
    latex = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", latex)
    if padded := _PADDED_INTEGER.fullmatch(latex):
        latex = padded[1]
    if not latex:
        return []
    # Without delimiters, 2\sqrt{3} would be read as 2.
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(
        rf"\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=None
    )


def _decimals(gold: Any) -> int:
    """Six decimals, and more for a tiny reference, which would otherwise equal 0."""
    try:
        size = abs(float(gold))
    except (TypeError, ValueError, OverflowError):
        return 6
    return 5 - int(f"{size:e}".partition("e")[2]) if 0 < size < 1e-3 else 6

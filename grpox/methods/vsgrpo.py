"""vsGRPO: GRPO with a small KL term on questions about images, in one of three prompt modes.

Its rewards are in `grpox/rewards/spatial.py`.
"""

from typing import Any

from grpox.core.errors import unknown
from grpox.methods.kl import KlLoss
from grpox.methods.recipe import Recipe
from grpox.methods.record import Failure, Finding, Published

_THEN_ANSWER = "Then give one number or word between <answer> and </answer>."
INSTRUCTIONS = {
    "vanilla": "Answer with one number or word.",
    "think": f"First reason between <think> and </think>. {_THEN_ANSWER}",
    "observe": f"First say what you see between <observe> and </observe>. {_THEN_ANSWER}",
}


def mode(name: str = "vanilla") -> dict[str, Any]:
    """A prompt mode's settings: the method, the instruction after the question, the rewards."""
    if name not in INSTRUCTIONS:
        raise unknown("prompt mode", name, INSTRUCTIONS)
    formats = () if name == "vanilla" else (f"tag_format,kwargs.tag={name}",)
    return {
        "method": "vsgrpo",
        "prompt.template": f"{{prompt}}\n{INSTRUCTIONS[name]}",
        "reward.functions": ("spatial", *formats),
    }


VSGRPO = Recipe(
    name="vsgrpo",
    parts=(KlLoss(beta=1e-4),),
    base=True,
    summary="Spatial questions on images, with partial credit for numbers and a small KL term",
    paper="Improved Visual-Spatial Reasoning via R1-Zero-Like Training, arXiv:2504.00883",
    dimensions=("domain",),
    techniques=("beyond text", "reward shaping"),
    evidence="Beta, the prompt modes, the kinds of question and the rewards' parts: paper.",
    ours=(
        "The paper gives only the error e of a number; the reward max(0, 1 - e) is ours.",
        "An answer with several numbers scores 0, and words ignore case and a final full stop.",
        "The format needs each tag once and with content. The instructions' wording is ours.",
        "The vision tower is frozen.",
    ),
    published=Published(
        "compared",
        "paper",
        "On VSI-Bench a 2B model goes from 23.3 to 35.4 in vanilla mode, 31.2 with `observe` and "
        "29.6 with `think`, against 29.6 for supervised fitting.",
    ),
    finding=Finding(
        "not compared",
        "The embedded model's reward rises, but no more than with blank images. A very short run "
        "of SmolVLM shows no gain.",
        "images.md#results",
    ),
    failures=(
        Failure(
            "seen",
            "Learning the answer that pays best raises the reward without any image. Compare with "
            "`data.images=blank`.",
            "images.md#results",
        ),
        Failure("reported", "With `method.kl.beta=0`, training collapses."),
        Failure("reported", "Empty thoughts collect a format reward. Ours needs content in them."),
    ),
)

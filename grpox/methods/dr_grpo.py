"""Dr.GRPO: GRPO without the std and without 1 / length."""

from grpox.core.parts import Stage
from grpox.methods.parts import Advantage, Average
from grpox.methods.recipe import Recipe

DR_GRPO = Recipe(
    name="dr_grpo",
    parts=(Advantage(scale="none"), Average(mode="fixed_length")),
    base=True,
    defines=(Stage.ADVANTAGE, Stage.AVERAGING),
    summary="Drops the std and the division by length, which bias GRPO",
    paper="Understanding R1-Zero-Like Training, arXiv:2503.20783",
    dimensions=("advantage", "length"),
    evidence="Advantage: paper. Clipped loss and fixed-length averaging: secondary (TRL).",
)

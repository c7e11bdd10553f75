"""GRPO. Its parts are the defaults that every other recipe starts from."""

from grpox.methods.recipe import Recipe

GRPO = Recipe(
    name="grpo",
    parts=(),
    base=True,
    summary="Z-scores rewards within each group, in place of a critic",
    paper="DeepSeekMath, arXiv:2402.03300",
    dimensions=("stability and efficiency", "advantage"),
    evidence="Equations: secondary (TRL and verl agree). The paper's run: paper.",
    ours=(
        "No KL term by default; the paper has beta 0.04.",
        "Sample std (ddof 1) plus 1e-6, and a clip of 0.2, as in verl.",
        "Tied groups, unscored rows and the only scored row of a group get exactly 0.",
    ),
)

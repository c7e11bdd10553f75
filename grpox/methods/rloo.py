"""RLOO: REINFORCE on whole completions, with the mean of the others as baseline."""

from grpox.core.parts import Stage
from grpox.methods.parts import Advantage, Average, ImportanceRatio, KlReward
from grpox.methods.recipe import Recipe

RLOO = Recipe(
    name="rloo",
    # The product ratio already sums over tokens. At ratio 1, the mean over rows therefore has the
    # gradient of -(1/N) sum_i A_i sum_t lp_it.
    parts=(
        KlReward(),
        Advantage(baseline="leave_one_out", scale="none"),
        ImportanceRatio(level="product"),
        Average(mode="sequence_mean"),
    ),
    base=True,
    defines=(Stage.ADVANTAGE, Stage.RATIO, Stage.AVERAGING),
    summary="An unbiased leave-one-out baseline, with the completion as one action",
    paper="Back to Basics, arXiv:2402.14740",
    dimensions=("advantage",),
    evidence="Equations: secondary (TRL).",
    ours=(
        "No KL in the reward by default; the reported beta is 0.03.",
        "Further updates on a batch clip the whole completion's ratio, as in TRL.",
    ),
)

"""GSPO and its token form. The ratios are in `grpox.kernels.ratios`."""

from dataclasses import replace

from grpox.core.parts import Stage
from grpox.methods.parts import Average, Clip, ImportanceRatio, Updates
from grpox.methods.recipe import Recipe

_SHARED = (Updates(minibatches=4), Clip(eps_low=3e-4, eps_high=4e-4), Average(mode="sequence_mean"))

GSPO = Recipe(
    name="gspo",
    parts=(ImportanceRatio(level="sequence"), *_SHARED),
    base=True,
    defines=(Stage.RATIO, Stage.SURROGATE, Stage.AVERAGING),
    summary="One length-normalised ratio per completion, clipped narrowly",
    paper="Group Sequence Policy Optimization, arXiv:2507.18071",
    dimensions=("stability and efficiency",),
    evidence="Ratio and loss: secondary (TRL, verl). Clip range and 4 minibatches: paper.",
)

GSPO_TOKEN = replace(
    GSPO,
    name="gspo_token",
    parts=(ImportanceRatio(level="sequence_token"), *_SHARED),
    summary="GSPO's ratio with each token's own gradient, for per-token advantages",
    evidence="Ratio, clip range and 4 minibatches: paper.",
)

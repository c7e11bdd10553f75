"""Which methods cured each of GRPO's failures on its probe, for a run's warnings to name."""

# By probe, the methods that were better than GRPO at their defaults and cured at least a fifth of
# the failure, best first. A test holds this to experiments/probes/results.json.
CURES: dict[str, tuple[str, ...]] = {
    "hard_prompts": (),
    "ties": ("selective_rehearsal", "gdepo"),
    "mixed_rewards": ("rlrr", "gdepo"),
    "diversity": ("gspo",),
    "length": ("gdepo", "s_grpo", "overlong_penalty", "dapo", "grpo_lead"),
    "uneven_scorers": ("rlrr", "gdepo", "advantage_model"),
}


def what_cured(probe: str) -> str:
    """A sentence that names the probe of a failure, and the methods that did well on it."""
    methods = CURES[probe]
    if not methods:
        return f"On the small probe `{probe}`, no method that we tried has cured this failure."
    return f"On the small probe `{probe}`, this failure was eased by {', '.join(methods)}."

"""Runs the probes' controls and the methods, and rewrites results.json for publish.py.

python -m experiments.probes.run WORKDIR [controls] [papers] [methods] [smollm2]
"""

import dataclasses
from pathlib import Path

import grpox
from experiments import study

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results.json"

# Each of five papers on its own probe, with more seeds for a narrower interval.
PAPERS = {
    "ha_dw": ["hard_prompts"],
    "rlrr": ["ties"],
    "gdepo": ["mixed_rewards", "hard_prompts"],
    "advantage_model": ["uneven_scorers"],
    "selective_rehearsal": ["forgetting"],
}
PAPER_SEEDS = 20
ON_ALL = ("dapo", "dr_grpo", "gspo", "ha_dw", "rlrr", "gdepo", "selective_rehearsal")
CLAIMS = {
    "hard_prompts": ("maxrl", "f_grpo", "dynamic_sampling", "curriculum", "grpo_lead", "riskpo"),
    "mixed_rewards": ("gdpo",),
    "forgetting": ("grpo, beta 0.04", "selective_rehearsal, gamma 1"),
    "diversity": (
        *("entropy_bonus", "clip_cov", "kl_cov", "cispo"),
        *("maxrl", "f_grpo", "nthr", "riskpo", "seed_grpo"),
    ),
    "length": (
        "grpo_lambda",
        "grpo_lead",
        "overlong_penalty",
        "s_grpo",
        "brpo",
        "s_grpo, token mean",
    ),
    "uneven_scorers": ("advantage_model", "ppo", "ppo+advantage_model"),
    "credit": ("spo", "spo_tree", "gtpo", "grpo_s", "ppo", "vapo", "top_entropy"),
    "staleness": (
        "tis",
        "dppo",
        "score_centering",
        "sapo",
        "gmpo",
        "cispo",
        "dual_clip",
        "scalerl",
    ),
}
# Settings that count tokens, steps or prompts are scaled down to the probes. A row whose name has
# a comma is a variant, with a setting that is not the method's default.
_REHEARSAL = {"selective_rehearsal": {"pool": 16}}
SETTINGS = {
    "selective_rehearsal": _REHEARSAL,
    "selective_rehearsal, gamma 1": _REHEARSAL | {"rehearsal_loss": {"gamma": 1.0}},
    "grpo, beta 0.04": {"kl": {"beta": 0.04}},
    "brpo": {"brpo": {"summaries": 2, "summary_tokens": 4, "close": "#"}},
    "s_grpo": {"early_exits": {"close": "#"}},
    "s_grpo, token mean": {"early_exits": {"close": "#"}, "averaging": {"mode": "token_mean"}},
    "spo": {"spo": {"interval": 2, "samples": 4}},
    "spo_tree": {"spo_tree": {"branches": (3, 3, 3)}},
    "vapo": {"gae": {"alpha": 3.0}, "critic": {"warmup_steps": 2}},
}


def probed(workdir, row, probes, config=None, **arguments):
    """One row's results, by probe."""
    settings = study.merged(config or {}, {"method": SETTINGS[row]} if row in SETTINGS else {})
    method = row.partition(",")[0]
    profile = grpox.probe(method, settings, probes=probes, workdir=workdir, **arguments)
    print(profile.summary(), flush=True)
    return {result.probe: dataclasses.asdict(result) for result in profile.results}


def without_baselines(results):
    """The part `controls` has the baselines' scores."""
    return {probe: x | {"scores": x["scores"].get("method")} for probe, x in results.items()}


def probes_by_row():
    rows = {}
    for probe, claimants in CLAIMS.items():
        for row in claimants:
            rows.setdefault(row, []).append(probe)
    return dict.fromkeys(ON_ALL, "all") | rows


def controls(workdir):
    left_out = probed(workdir, "grpo", f"{HERE}/entropy.py:ENTROPY")
    return probed(workdir, "grpo", "all") | left_out


def papers(workdir):
    return {row: probed(workdir, row, probes, seeds=PAPER_SEEDS) for row, probes in PAPERS.items()}


def methods(workdir):
    rows = probes_by_row()
    return {row: without_baselines(probed(workdir, row, probes)) for row, probes in rows.items()}


def smollm2(workdir):
    """Two probes with their controls and placebos, and no other method."""
    config = study.from_file("smollm2_probes.py", "get_config")
    return probed(workdir, "grpo", ["ties", "diversity"], config, seeds=5, learning_rates=[1e-3])


if __name__ == "__main__":
    study.run_parts(__doc__, (controls, papers, methods, smollm2), RESULTS)

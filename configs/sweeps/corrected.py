"""The scoreboard's rows for methods that follow their authors' code, or can be set to.

grpox sweep configs/sweeps/corrected.py
"""

import runpy
from pathlib import Path

scoreboard = runpy.run_path(str(Path(__file__).resolve().parent / "scoreboard.py"))["get_sweep"]

METHODS = {
    "grpo": {"name": "grpo"},
    "riskpo": {"name": "riskpo"},
    "grpo_lead": {"name": "grpo_lead"},
    "gdepo": {"name": "gdepo"},
    "gdepo,cosine": {"name": "gdepo", "gdepo_advantage.length": "cosine"},
    "top_entropy,kept": {
        "name": "top_entropy",
        "top_entropy": {"denominator": "kept", "drop_tied": True},
        "averaging.mode": "token_mean",
    },
    "drpo,history": {"name": "drpo", "drpo": {"history": 512, "domain_mean": "clusters"}},
}


def get_sweep(task="sorting"):
    arms = {name: {"method": method} for name, method in METHODS.items()}
    return scoreboard(task) | {"arms": arms, "search_seeds": 2}

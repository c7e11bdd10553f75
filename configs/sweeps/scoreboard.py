"""The text methods on the standard bench, with one warm start, token budget and search.

    grpox sweep configs/sweeps/scoreboard.py:padded_sums

Each method has its defaults, and each plug-in has GRPO as its base. Only settings that count
tokens, steps or prompts are scaled down to the bench. experiments/scoreboard/run.py runs both
tasks.
"""

import runpy
from pathlib import Path

bench = runpy.run_path(str(Path(__file__).resolve().parent.parent / "bench.py"))["get_config"]

TOKENS = {"sorting": 50_000, "padded_sums": 100_000}  # GRPO takes about 60 steps.
METHODS = (
    *("grpo", "arpo", "brpo", "cispo", "cppo", "critique_grpo", "dapo", "dpo", "dr_grpo", "drpo"),
    *("dual_clip", "dynamic_sampling", "f_grpo", "gdpo", "gmpo", "grpo_lambda"),
    *("grpo_s", "gspo", "gspo_token", "gtpo", "ha_dw", "nthr", "overlong_filter"),
    *("overlong_penalty", "ppo", "reinforce_pp", "reinforce_pp_baseline", "rloo"),
    *("s_grpo", "sapo", "seed_grpo", "selective_rehearsal", "spo", "spo_tree", "tis"),
    *("top_entropy", "vapo"),
)
SCALED = {
    "arpo": {"task_selection": {"candidates": 128, "attempts": 8}},
    "brpo": {"brpo": {"summaries": 2, "summary_tokens": 2}},
    "critique_grpo": {"critique": {"critic": "answer"}},  # The model cannot write a critique.
    "selective_rehearsal": {"selective_rehearsal": {"pool": 128, "per_cluster": 8}},
    "spo": {"spo": {"interval": 2, "samples": 4}},
    "spo_tree": {"spo_tree": {"branches": (3, 3, 3)}},
    "vapo": {"gae": {"alpha": 3.0}, "critic": {"warmup_steps": 5}},
}


def get_sweep(task="sorting"):
    arms = {name: {"method": {"name": name, **SCALED.get(name, {})}} for name in METHODS}
    if task == "padded_sums":
        arms["brpo"]["method.brpo.close"] = arms["s_grpo"]["method.early_exits.close"] = "#"
    base = bench(task) | {"token_budget": TOKENS[task], "steps": 1000, "eval.every": 0}
    base |= {"data.domain_column": "difficulty", "checkpoint.every": 0, "log.completions": 0}
    return {"base": base, "arms": arms, "seeds": 5, "learning_rates": [1e-4, 3e-4, 1e-3]}

"""Runs a built-in probe on SmolLM2-135M-Instruct, with an adapter and a shorter budget.

    grpox probe rlrr --only ties --config configs/smollm2_probes.py --learning-rate 1e-3 --seeds 5

docs/results.md has the results.
"""


def get_config():
    return {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora_rank": 8},
        "warm_start": {"steps": 40, "rows": 32, "learning_rate": 2e-3},
        "steps": 5,
        "optimizer.schedule": "constant",
        "batch": {"prompts": 4, "microbatch_rows": 8},
        "eval": {"limit": 8, "every": 0},
    }

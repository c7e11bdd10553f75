"""GRPO against five relatives on the standard bench.

grpox sweep configs/sweeps/standard.py:logic
"""


def get_sweep(task="running_sum"):
    return {
        "base": f"../bench.py:{task}",
        "arms": ["grpo", "dr_grpo", "dapo", "gspo", "grpo+ha_dw", "rlrr"],
        "seeds": 5,
        "learning_rates": [3e-5, 1e-4, 3e-4],
        "search_seeds": 1,  # As for the figures in docs/sweeps.md. The default is 3.
    }

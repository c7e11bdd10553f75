"""The standard bench: a small transformer, warm-started on a generated task, then 200 steps.

    grpox train --config configs/bench.py:logic

The warm start stops while the model is right only some of the time. Two updates per batch let
every method's clip act.
"""

TASKS = {  # The difficulties, the longest solution, and the warm start's steps.
    "running_sum": ("2-4", 16, 600),
    "addition": ("1-3", 5, 600),
    "logic": ("2-5", 14, 600),
    "stack": ("1-3", 20, 600),
    "sorting": ("3-8", 10, 60),
    "padded_sums": ("3-6", 24, 550),
}


def get_config(task="running_sum"):
    levels, tokens, warm_steps = TASKS[task]
    return {
        "data": f"{task}:{levels}",
        "steps": 200,
        "warm_start": {"steps": warm_steps, "rows": 64, "learning_rate": 3e-3},
        "batch": {"prompts": 16, "group_size": 8, "microbatch_rows": 64},
        "sampler.max_new_tokens": tokens,
        "method.updates.minibatches": 2,
        "optimizer": {"learning_rate": 1e-4, "schedule": "linear"},
        "eval": {"limit": 256, "samples": 8, "every": 50},
        "checkpoint.keep": 1,
        "log.tensorboard": False,
    }

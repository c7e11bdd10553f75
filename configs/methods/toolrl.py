"""ToolRL on generated requests for four tools, after a supervised start on the layout.

The reply's opening is prefilled, so the thought is empty. docs/studies/toolrl.md has the results.
"""


def get_config():
    return {
        "method": "toolrl",
        "data": "tool_calls:1",
        "prompt.prefill": '<think></think>\n<tool_call>\n{"name":"',
        "sampler.max_new_tokens": 80,
        "warm_start": {"steps": 300, "rows": 32, "learning_rate": 5e-3},
        "steps": 80,
        "batch": {"prompts": 8, "group_size": 8},
        "optimizer.learning_rate": 1e-4,
        "eval": {"limit": 256, "samples": 4},
    }

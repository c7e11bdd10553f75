"""GDPO on the embedded task.

It differs from GRPO only with several rewards.
"""


def get_config():
    return {"method": "gdpo", "reward": ("exact_match", "cosine_length,weight=0.1")}

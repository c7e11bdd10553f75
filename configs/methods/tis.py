"""GRPO with truncated importance sampling on the embedded task.

It matters where sampler and trainer round differently, as in bfloat16.
"""


def get_config():
    return {"method": "tis"}

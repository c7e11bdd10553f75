"""GRPO with a dual clip on the embedded task.

Two updates per batch let its clips act.
"""


def get_config():
    return {"method": "dual_clip", "method.updates.minibatches": 2}

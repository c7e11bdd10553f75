"""CISPO on the embedded task.

Two updates per batch let its cap act.
"""


def get_config():
    return {"method": "cispo", "method.updates.minibatches": 2}

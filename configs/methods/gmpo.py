"""GMPO on the embedded task.

Two updates per batch let its clip act.
"""


def get_config():
    return {"method": "gmpo", "method.updates.minibatches": 2}

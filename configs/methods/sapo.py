"""SAPO on the embedded task.

Two updates per batch let its gate act.
"""


def get_config():
    return {"method": "sapo", "method.updates.minibatches": 2}

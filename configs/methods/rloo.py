"""RLOO on the embedded task.

The KL weight is the paper's; it goes into the reward.
"""


def get_config():
    return {"method": "rloo", "method.kl.beta": 0.03}

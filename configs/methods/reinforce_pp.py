"""REINFORCE++ on the embedded task.

The KL weight is OpenRLHF's default.
"""


def get_config():
    return {"method": "reinforce_pp", "method.kl.beta": 0.01}

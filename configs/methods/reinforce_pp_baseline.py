"""REINFORCE++ with a group baseline on the embedded task."""


def get_config():
    return {"method": "reinforce_pp_baseline"}

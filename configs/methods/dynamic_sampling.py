"""GRPO with DAPO's dynamic sampling on the embedded task."""


def get_config():
    return {"method": "dynamic_sampling"}

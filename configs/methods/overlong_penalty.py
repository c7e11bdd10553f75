"""GRPO with DAPO's soft length penalty on the embedded task."""


def get_config():
    return {"method": "overlong_penalty"}

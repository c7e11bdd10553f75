"""GRPO with DAPO's overlong filtering on the embedded task."""


def get_config():
    return {"method": "overlong_filter"}

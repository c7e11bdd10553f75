"""Dr.GRPO on the embedded task."""


def get_config():
    return {"method": "dr_grpo"}

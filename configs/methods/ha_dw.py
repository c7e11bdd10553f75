"""GRPO with HA-DW on the embedded task."""


def get_config():
    return {"method": "ha_dw"}

"""GSPO's token form on the embedded task."""


def get_config():
    return {"method": "gspo_token"}

"""GRPO with the top-entropy mask on the embedded task."""


def get_config():
    return {"method": "top_entropy"}

"""GRPO-LEAD on the embedded task.

Its right answers to a prompt all have one length, so nothing gets shorter; on
configs/padded_sums.py it can.
"""


def get_config():
    return {"method": "grpo_lead"}

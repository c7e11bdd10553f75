"""GRPO against three relatives on SmolLM2's word problems.

grpox sweep configs/sweeps/smollm2.py
"""


def get_sweep():
    short = {"steps": 12, "checkpoint.keep": 1}
    return {
        "base": "../smollm2_word_problems.py",
        "arms": {
            "grpo": short,
            "grpo+ha_dw": short | {"method": "grpo+ha_dw"},
            "rlrr": short | {"method": "rlrr"},
            "gdepo": short | {"method": "gdepo"},
        },
        "seeds": 3,
    }

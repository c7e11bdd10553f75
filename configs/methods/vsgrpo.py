"""vsGRPO on generated rooms, with the embedded model and its patch encoder.

    grpox train --config configs/methods/vsgrpo.py            # or :think, or :observe
    grpox train --config configs/methods/vsgrpo.py --config.data.images=blank

The model reads characters, so it gets the short questions and learns a mode from its warm start.
"""


def get_config(mode="vanilla"):
    tagged = mode != "vanilla"
    return {
        "method": "vsgrpo",
        "reward": ("spatial", f"tag_format,kwargs.tag={mode}") if tagged else ("spatial",),
        "model.image_size": 32,
        "data": f"rooms:1,tag={mode}" if tagged else "rooms:1",
        "prompt.template": "{short}",
        "steps": 150,
        "warm_start": {"steps": 300, "rows": 32},
        "batch": {"prompts": 16, "group_size": 14},
        "sampler.max_new_tokens": 52 if tagged else 7,
        "optimizer.learning_rate": 5e-4,
        "eval": {"limit": 600, "samples": 2, "every": 50},
    }

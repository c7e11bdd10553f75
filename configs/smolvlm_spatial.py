"""SmolVLM-256M-Instruct with LoRA on spatial questions, cut down to minutes on 2 CPU cores.

    grpox train --config configs/smolvlm_spatial.py
    grpox train --config configs/smolvlm_spatial.py --config.data.images=blank

The tower is the costly part and runs once for each image, so there are few rooms, with one frame
and many questions each. docs/studies/vsgrpo.md has the results.
"""


def get_config():
    return {
        "method": "vsgrpo",
        "prompt.template": "{prompt}\nAnswer with one number or word.",
        "reward": ("spatial",),
        "model": {
            "name": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "image_splitting": False,
            "lora_rank": 8,
        },
        "data": "rooms:1,count=4,questions=12",
        "steps": 8,
        "batch": {"prompts": 4, "group_size": 14},
        "sampler.max_new_tokens": 4,
        "optimizer.learning_rate": 5e-4,
        "eval": {"limit": 60, "samples": 4},
    }

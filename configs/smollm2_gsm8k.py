"""SmolLM2-135M-Instruct on GSM8K, from the data set's own files.

    grpox train --config configs/smollm2_gsm8k.py:FOLDER

FOLDER holds train.jsonl and test.jsonl of openai/grade-school-math. Ten steps show that the path
works on a CPU; they are far too few for this model to learn the task.
"""

import grpox


def get_config(folder="."):
    config = grpox.new_config()
    config.steps = 10
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.source = f"{folder}/train.jsonl"
    config.reward.functions = ("last_number", "gsm8k,role=logged")
    config.batch.prompts = 4
    config.sampler.max_new_tokens = 128
    config.eval.data = f"{folder}/test.jsonl"
    config.eval.limit = 32
    return config

"""SmolLM2-135M-Instruct learns one-step word problems, in under 10 minutes on 2 CPU cores.

    grpox train --config configs/smollm2_word_problems.py

The answer's opening is prefilled, so that a completion is one short equation. Only a right last
number is rewarded; whether the equation is well formed is logged beside it.
docs/results.md has the results.
"""

import re

import grpox


def equation_format(completions, **_):
    """Whether the answer is a single equation that ends in a number, right or wrong."""
    return [
        float(bool(re.fullmatch(r"[^=]*\d[^=]*= *\$?\d+[^\d=]*", text))) for text in completions
    ]


def get_config():
    config = grpox.new_config()
    config.steps = 30
    config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.source = "word_problems"
    config.prompt.prefill = "Calculation: "
    config.reward.functions = ("last_number", grpox.Reward(equation_format, role="logged"))
    config.sampler.max_new_tokens = 14
    config.sampler.stop = ("\n", ".")
    config.optimizer.learning_rate = 3e-5
    config.optimizer.warmup_steps = 3
    config.optimizer.schedule = "linear"
    config.eval.limit = 128
    config.eval.samples = 4
    config.checkpoint.every = 0
    return config

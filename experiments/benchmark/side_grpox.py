"""grpox with its default settings."""

import tempfile

import workload

import grpox

work, rows, reward, options = workload.job()
with tempfile.TemporaryDirectory() as folder:
    run = grpox.train(
        workdir=folder,
        model={"name": workload.MODEL, "lora_rank": work.lora_rank},
        data=rows,
        reward=reward,
        method={"name": "grpo", "kl": {"beta": work.beta}},
        steps=options["steps"],
        seed=options["seed"],
        batch={"prompts": work.prompts, "group_size": work.group_size},
        sampler={"max_new_tokens": work.max_new_tokens},
        optimizer={"learning_rate": workload.LEARNING_RATE},
    )
names = {"step": "step_time", "sample": "time/sample", "update": "time/update"}
names |= {"compile": "time/compile", "tokens": "sampled_tokens"}
workload.finish([{name: row[key] for name, key in names.items()} for row in run.metrics])

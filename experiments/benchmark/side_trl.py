"""TRL's GRPOTrainer, without gradient checkpointing. Its sampling is Transformers' `generate`.

Options: `precision` (float32, bfloat16 or mixed) and `microbatch` (completions).
"""

import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl
import workload

work, rows, reward, options = workload.job()
steps = []


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timer(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        steps.append({"step": -now(), "sample": 0.0, "compile": 0.0, "tokens": 0})

    def on_step_end(self, *_, **__):
        steps[-1]["step"] += now()
        steps[-1]["update"] = steps[-1]["step"] - steps[-1]["sample"]


class Trainer(trl.GRPOTrainer):
    def _generate(self, *args, **kwargs):
        start = now()
        result = super()._generate(*args, **kwargs)
        steps[-1]["sample"] += now() - start
        steps[-1]["tokens"] += sum(map(len, result[1]))
        return result


with tempfile.TemporaryDirectory() as folder:
    config = trl.GRPOConfig(
        output_dir=folder,
        model_init_kwargs={
            "dtype": "bfloat16" if options["precision"] == "bfloat16" else "float32"
        },
        bf16=options["precision"] == "mixed",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        per_device_train_batch_size=options["microbatch"],
        gradient_accumulation_steps=work.prompts * work.group_size // options["microbatch"],
        num_generations=work.group_size,
        max_completion_length=work.max_new_tokens,
        loss_type="grpo",
        beta=work.beta,
        learning_rate=workload.LEARNING_RATE,
        max_steps=options["steps"],
        seed=options["seed"],
        save_strategy="no",
        report_to=[],
    )
    lora = (
        peft.LoraConfig(r=work.lora_rank, target_modules="all-linear") if work.lora_rank else None
    )
    data = datasets.Dataset.from_list(rows)
    Trainer(
        workload.MODEL, reward, config, train_dataset=data, peft_config=lora, callbacks=[Timer()]
    ).train()
workload.finish(steps, version=f"TRL {trl.__version__}, PyTorch {torch.__version__}")

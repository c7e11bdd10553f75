"""The workloads, and what every side of the benchmark shares. Imports only the standard library."""

import dataclasses
import json
import resource
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclasses.dataclass(frozen=True)
class Workload:
    """One step: `prompts` GSM8K questions in the chat template, sampled at temperature 1."""

    prompts: int = 4
    group_size: int = 8
    max_new_tokens: int = 128
    lora_rank: int = 0
    beta: float = 0.0
    shots: int = 0  # Worked examples before each question, different for each.
    real_reward: bool = False


WORKLOADS = {
    "main": Workload(),
    "lora": Workload(lora_rank=16),
    "kl": Workload(beta=0.04),
    "long_prompts": Workload(shots=2, max_new_tokens=16),
    "gsm8k_reward": Workload(real_reward=True),
    "trial": Workload(prompts=1),  # For finding a peer's fastest settings.
}


def rows(file: str, workload: Workload) -> list[dict]:
    """Questions at evenly spaced quantiles of length. Every step of every side uses these."""
    with open(file, encoding="utf-8") as lines:
        problems = [json.loads(line) for line in lines]
    by_length = sorted(problems, key=lambda row: len(row["question"]))
    chosen = []
    for index in range(workload.prompts):
        row = by_length[(2 * index + 1) * len(problems) // (2 * workload.prompts)]
        shots = problems[index * workload.shots : (index + 1) * workload.shots]
        text = "".join(f"{shot['question']}\n{shot['answer']}\n\n" for shot in shots)
        message = {"role": "user", "content": text + row["question"]}
        chosen.append({"prompt": [message], "answer": row["answer"].rpartition("####")[2].strip()})
    return chosen


def ramp(completions, **_):
    """Differs within every group, so that no side can skip a row."""
    return [float(index % 8) for index in range(len(completions))]


def marked_answer(completions, answer, **_):
    """GSM8K's own reward: the number after #### is the reference answer."""
    found = [c[0]["content"].partition("####")[2].split()[:1] for c in completions]
    return [float(words == [gold]) for words, gold in zip(found, answer, strict=True)]


def job() -> tuple[Workload, list[dict], object, dict]:
    """A side's orders, from its command line: the workload, its rows, its reward, and options."""
    options = json.loads(sys.argv[1])
    workload = WORKLOADS[options["workload"]]
    reward = marked_answer if workload.real_reward else ramp
    return workload, rows(options["data"], workload), reward, options


def finish(steps: list[dict], **more) -> None:
    """Prints a side's result as the last line of its output."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print("\n" + json.dumps({"steps": steps, "peak_gigabytes": round(peak, 2), **more}))

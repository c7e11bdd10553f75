"""PPO, VAPO and DPO beside GRPO and RLOO on the standard bench.

python -m experiments.rlhf.critics WORKDIR [PART ...]
"""

import tempfile
from pathlib import Path

import numpy as np

import grpox
from experiments import study
from experiments.rlhf.tables import HERE, QUIET, during, final, sweep, table

COIN = f"{HERE}/critics.py:coin"
BASE = study.merged(study.from_file("bench.py", "get_config", "addition"), QUIET, {"eval.every": 0})
RATES = [1e-4, 2e-4, 4e-4]
ARMS = {name: {"method": name} for name in ("grpo", "rloo", "ppo", "vapo", "dpo")}
ARMS["vapo"]["method.gae.alpha"] = 5.0  # Answers have about 4 tokens.
# Costs are those of a step that trains both the policy and the critic.
TIMED_ARMS = ARMS | {"vapo": ARMS["vapo"] | {"method.critic.warmup_steps": 0}}


def step_seconds(metrics):
    """The median step, without the first, which compiles."""
    return np.median([row["step_time"] for row in metrics[1:]])


def gain(run):
    return 100 * (run.evaluations[-1]["eval_accuracy"] - run.evaluations[0]["eval_accuracy"])


def learning(workdir):
    measures = {
        "pass@1": final("accuracy"),
        "gain": gain,
        "pass@8": final("test/pass@8"),
        "explained by step 50": during("critic/explained_variance", slice(45, 50)),
        "explained at the end": during("critic/explained_variance", slice(-20, None)),
    }
    folder = sweep(workdir, BASE, ARMS, learning_rates=RATES)
    rows = table(folder, ARMS, measures)
    return {name: row | {"search": folder.search(name)} for name, row in rows.items()}


def bench_time(workdir):
    """Milliseconds a step. Nothing else may run meanwhile."""
    model = study.SweepFolder(workdir / "sweep").warm_start()
    short = {"model": model, "warm_start.steps": 0, "steps": 40, "eval.limit": 16}
    milliseconds = {}
    for name, arm in TIMED_ARMS.items():
        with tempfile.TemporaryDirectory() as folder:
            run = grpox.train(study.merged(BASE, arm, short), workdir=folder)
        milliseconds[name] = 1000 * step_seconds(run.metrics)
    return milliseconds


def coin(completions, **_):
    """1 and 0 in turn, so that no row is skipped for an advantage of 0."""
    return [float(i % 2) for i in range(len(completions))]


def smollm2_cost(workdir):
    """Three steps on all weights, each method in a process of its own."""
    config = QUIET | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": "word_problems",
        "steps": 3,
        "sampler.max_new_tokens": 24,
        "batch": {"prompts": 2, "group_size": 4},
        "eval": {"limit": 2, "samples": 4},
    }
    costs = {}
    for name, arm in TIMED_ARMS.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = study.flags(config | arm)
            cost = study.command("train", "--workdir", folder, "--reward", COIN, *flags)
            seconds = step_seconds(study.RunFolder(Path(folder)).metrics)
        costs[name] = {"seconds": seconds, "gigabytes": cost.peak_gigabytes}
    return costs


if __name__ == "__main__":
    study.run_parts(__doc__, (learning, bench_time, smollm2_cost), HERE / "critics.json", ".3f")

"""Runs the scoreboard or goes on with it, and rewrites results.json and docs/results.md.

python -m experiments.scoreboard.run WORKDIR [sorting] [padded_sums] [corrected]
"""

import re

from experiments import study
from experiments.scoreboard import board

VERIFIERS = {"sorting": "exact_match", "padded_sums": "final_answer,kwargs.marker=#"}


def sweep_task(task, folder):
    """Every method on one of the bench's tasks: the warm start, the search, and then the seeds.

    The search has one seed, which can favour an unstable rate. An arm therefore gets no higher rate
    than GRPO's.
    """
    spec = with_verifier("sweeps/scoreboard.py", task)
    study.sweep(spec | {"seeds": 0}, folder.path)
    rate = folder.best_rate("grpo")
    for name in spec["arms"]:
        if folder.best_rate(name) > rate:
            spec["arms"][name] |= {"learning_rates": [rate]}
    return study.sweep(spec, folder.path)


def with_verifier(file, task):
    spec = study.from_file(file, "get_sweep", task)
    spec["base"]["eval.rewards"] = [VERIFIERS[task]]
    return spec


def held_out(evaluation):
    passes = [key for key in evaluation if re.fullmatch(r"eval_test/pass@\d+", key)]
    return {key.removeprefix("eval_test/"): 100 * evaluation[key] for key in passes} | {
        "Length": evaluation["eval_test/completions/mean_length"],
        "Entropy": evaluation["eval_test/entropy"],
    }


def measures(run):
    effort = {"Steps": len(run.metrics), "Tokens": run.metrics[-1]["num_tokens"]}
    if "time/cpu" in run.metrics[0]:
        effort["CPU seconds"] = sum(row["time/cpu"] for row in run.metrics)
    return held_out(run.evaluations[-1]) | effort


def by_seed(rows):
    return {key: [round(row[key], 4) for row in rows] for key in rows[0]}


def figures(comparison, folder):
    """Every seed's measures at the start and for each arm, with the arm's rate and its search."""
    runs = {}
    for (arm, _), path in comparison.runs.items():
        runs.setdefault(arm, []).append(study.RunFolder(path))
    table = {"start": by_seed([held_out(run.evaluations[0]) for run in runs["grpo"]])}
    for arm, seeds in runs.items():
        search = {f"{rate:g}": round(100 * score, 2) for rate, score in folder.search(arm).items()}
        table[arm] = by_seed([measures(run) for run in seeds])
        table[arm] |= {"rate": seeds[0].config["optimizer"]["learning_rate"], "search": search}
    return table


if __name__ == "__main__":
    workdir, parts = study.arguments(__doc__, (*VERIFIERS, "corrected"))
    for part in parts:
        folder = study.SweepFolder(workdir / part)
        if part in VERIFIERS:
            comparison = sweep_task(part, folder)
        else:
            comparison = study.sweep(with_verifier("sweeps/corrected.py", "sorting"), folder.path)
        study.update(board.RESULTS, part, figures(comparison, folder), ".12g")
    board.publish()

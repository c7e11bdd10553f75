"""Runs the scoreboard or goes on with it, and rewrites results.json and docs/scoreboard.md.

python experiments/scoreboard/run.py WORKDIR [sorting] [padded_sums] [smollm2]
"""

import json
import sys
from pathlib import Path

import board

import grpox
from grpox.analysis.sweep_folder import SweepFolder
from grpox.config.resolve import run_file

SWEEPS = Path(__file__).resolve().parents[2] / "configs/sweeps"
TASKS = {"sorting": "exact_match", "padded_sums": "final_answer,kwargs.marker=#"}


def advantage_model(spec, folder, verifier):
    """PPO's arm with a fitted reward. The samples for the fit are outside the token budget."""
    (start,) = (folder / "warm_starts").glob("[!.]*")
    file, scorer = folder.with_suffix(".pairs.jsonl"), folder.with_suffix(".scorer")
    if not file.exists():
        own = {"split": "train", "limit": 1000, "samples": 4}
        samples = grpox.evaluate(model=start, data=spec["base"]["data"], eval=own)[1]
        groups = ({row["correct"]: row for row in samples[i : i + 4]} for i in range(0, 4000, 4))
        pairs = (
            {"prompt": g[1]["prompt"], "chosen": g[1]["completion"], "rejected": g[0]["completion"]}
            for g in groups
            if len(g) == 2
        )
        file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    fit = {"steps": 200, "batch.prompts": 32, "optimizer.learning_rate": 1e-3}
    grpox.fit(fit, kind="advantage_model", model=start, data=file, workdir=scorer)
    rewards = [{"function": str(scorer), "name": "model"}, f"{verifier},role=logged"]
    arm = {"method": "ppo+advantage_model", "reward": rewards}
    return arm | {"model": str(start), "warm_start.steps": 0}


def sweep_of(part, folder):
    if part == "smollm2":
        return SWEEPS / "smollm2.py"
    spec = run_file(f"{SWEEPS}/scoreboard.py:{part}", "get_sweep")
    spec["base"]["eval.rewards"] = [TASKS[part]]
    if not (folder / "runs").exists():
        grpox.sweep(spec | {"arms": ["grpo"], "seeds": 0}, workdir=folder)
    spec["arms"]["advantage_model"] = advantage_model(spec, folder, TASKS[part])
    return spec


def with_controls(spec, folder):
    """Adds each arm whose search chose a higher rate than GRPO's again, at GRPO's."""
    searched = (arm for arm in SweepFolder(folder).arms() if arm.search)
    rates = {arm.name: max(arm.search, key=arm.search.get) for arm in searched}
    same = {"optimizer.learning_rate": rates["grpo"]}
    higher = [name for name, rate in rates.items() if rate > rates["grpo"]]
    return spec | {"arms": spec["arms"] | {f"{n}@grpo": spec["arms"][n] | same for n in higher}}


def finish(spec, folder):
    found = grpox.sweep(spec, workdir=folder)
    if found.failures:
        sys.exit(found.summary())


if __name__ == "__main__":
    for part in sys.argv[2:] or (*TASKS, "smollm2"):
        folder = Path(sys.argv[1], part).resolve()
        spec = sweep_of(part, folder)
        if part in TASKS:
            finish(spec | {"seeds": 0}, folder)
            spec = with_controls(spec, folder)
        finish(spec, folder)
        board.record(part, folder)
    board.publish()

"""Trains each config in configs/methods, and four combinations, on the embedded task.

    python experiments/learning/methods.py

One seed, one learning rate and unequal numbers of samples: this shows that each method learns, and
does not rank them. Results go to methods.json here; those already in it are kept.
"""

import json
import sys
import tempfile
from pathlib import Path

import grpox

CONFIGS = Path(__file__).parents[2] / "configs" / "methods"
RESULTS = Path(__file__).with_name("methods.json")
COMBINED = ("grpo+ha_dw", "gspo+ha_dw", "dapo+ha_dw", "dapo+rlrr")
SETTINGS = {"steps": 120, "eval": {"limit": 256}, "log": {"quiet": True}}


def train(method: str) -> dict:
    config = CONFIGS / f"{method.partition('+')[0]}.py"
    with tempfile.TemporaryDirectory() as folder:
        run = grpox.train(config, workdir=folder, method=method, **SETTINGS)
    before, after = (
        [round(row[f"eval_test/pass@1{end}"], 3) for end in ("", "/low", "/high")]
        for row in (run.evaluations[0], run.evaluations[-1])
    )
    tokens = run.metrics[-1]["num_tokens"]
    return {"method": method, "before": before, "after": after, "sampled_tokens": tokens}


def recorded() -> dict:
    rows = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    return {row["method"]: row for row in rows}


if __name__ == "__main__":
    for method in sys.argv[1:] or [*sorted(path.stem for path in CONFIGS.glob("*.py")), *COMBINED]:
        if method not in recorded():
            row = train(method)
            print(row, flush=True)
            lines = [json.dumps(own) for _, own in sorted((recorded() | {method: row}).items())]
            RESULTS.write_text("[\n" + ",\n".join(lines) + "\n]\n")

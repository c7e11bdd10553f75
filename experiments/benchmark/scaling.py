"""How a step's time and memory grow with ten times the completions, and ten times their length.

    python experiments/benchmark/scaling.py

Each case runs in a process of its own, on a narrow random model whose rows never stop early.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import workload

import grpox
from grpox.models import saving
from grpox.models.decoder import Decoder
from grpox.models.tiny import tiny_model

WIDTH, LAYERS, PROMPT = 128, 2, 16
CASES = {"base": (2, 128), "10 x completions": (20, 128), "10 x length": (2, 1280)}


def step(prompts: int, length: int) -> None:
    source = tiny_model(WIDTH, LAYERS)
    weights = Decoder(source.arch).init(jax.random.key(0))
    # The first feature is large and constant, and votes against the stop token.
    weights["embed"] = weights["embed"].at[:, 0].set(10.0)
    weights["head"] = weights["head"].at[:, 0].set(0.0).at[source.stop_ids[0], 0].set(-10.0)
    with tempfile.TemporaryDirectory() as folder:
        saving.save_model(source, [weights], 1.0, Path(folder, "model"))
        run = grpox.train(
            workdir=f"{folder}/run",
            model=f"{folder}/model",
            data=[{"prompt": f"{index:<{PROMPT}}"} for index in range(prompts)],
            reward=workload.ramp,
            steps=4,
            batch={"prompts": prompts, "microbatch_rows": 8},
            sampler={"max_new_tokens": length},
        )
    last = min(run.metrics, key=lambda row: row["step_time"])
    tokens, keys = last["sampled_tokens"], PROMPT + length / 2
    workload.finish(
        [{key: round(last[key], 3) for key in ("step_time", "time/sample", "time/update")}],
        tokens=tokens,
        # One pass to sample and three to train; causal attention reads half the keys on average.
        gigaflop=round(4 * tokens * (2 * source.arch.size + 4 * LAYERS * WIDTH * keys) / 1e9, 1),
        cache_gigabytes=round(tokens * 2 * LAYERS * WIDTH * 4 / 1e9, 3),
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        step(*CASES[sys.argv[1]])
    else:
        outputs = {
            name: subprocess.check_output([sys.executable, __file__, name]) for name in CASES
        }
        results = {name: json.loads(text.splitlines()[-1]) for name, text in outputs.items()}
        Path(__file__).with_name("scaling.json").write_text(json.dumps(results, indent=1) + "\n")
        print(results)

"""The seconds that a step's weight matmuls alone take on this machine.

Each matmul of the model runs at the best rate that XLA reaches for its shape, over operand layouts
and input types. Prompts count once per group and completions without padding. Attention, the
optimiser and all elementwise work count nothing. Option: `tokens`, those sampled in a step.
"""

import itertools
import time

import jax
import jax.numpy as jnp
import workload

from grpox.models.source import find_model

work, rows, _, options = workload.job()
source = find_model(workload.MODEL)
arch = source.arch


def best_rate(tokens, copies):
    """FLOP/s of the MLP's matmul on this many tokens, cycling through `copies` weights."""
    rates = []
    specs = "mi,io->mo", "mi,oi->mo", "mi,oi->om"
    for spec, dtype in itertools.product(specs, (jnp.float32, jnp.bfloat16)):
        shape = (arch.hidden, arch.intermediate)[:: 1 if ",io" in spec else -1]
        weights = [jnp.full(shape, index, dtype) for index in range(copies)]
        x = jnp.ones((tokens, arch.hidden), dtype)

        @jax.jit
        def run(x, weights, spec=spec):
            pairs = [(w, x, "oi,mi->om") if spec.endswith("om") else (x, w, spec) for w in weights]
            return [jnp.einsum(s, a, b, preferred_element_type=jnp.float32) for a, b, s in pairs]

        for _ in range(8):
            start = time.perf_counter()
            jax.block_until_ready(run(x, weights))
            flop = 2 * copies * tokens * arch.hidden * arch.intermediate
            rates.append(flop / (time.perf_counter() - start))
    return max(rates)


chats = [row["prompt"] for row in rows]
prompt_tokens = sum(
    map(len, source.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
)
body = arch.layers * sum(i * o for i, o in arch.projections.values())
per_prompts, per_completions = (
    2 * body * prompt_tokens,
    2 * (body + arch.vocab * arch.hidden) * options["tokens"],
)
decoding, dense = best_rate(work.prompts * work.group_size, 3 * arch.layers), best_rate(1024, 4)
sample, update = (
    per_prompts / dense + per_completions / decoding,
    3 * (per_prompts + per_completions) / dense,
)
workload.finish(
    [
        {
            "step": sample + update,
            "sample": sample,
            "update": update,
            "compile": 0,
            "tokens": options["tokens"],
        }
    ],
    gigaflops={"decoding": round(decoding / 1e9), "dense": round(dense / 1e9)},
)

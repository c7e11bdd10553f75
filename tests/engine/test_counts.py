"""The scheduler's passes and reads at the sizes of real runs, by counts alone. No model runs."""

import dataclasses

import jax
import numpy as np
import pytest

from grpox.engine import cache, passes
from grpox.engine.interface import Request, Sampling, Seed
from grpox.engine.sizes import Demand, choose_sizes
from grpox.models import sharding
from grpox.models.decoder import Decoder
from grpox.planning import simulation
from grpox.policies.policy import LanguagePolicy
from tests import support
from tests.policies.test_balancing import RUNS, random_step

LONG_TAIL_LLAMA = {"hidden": 256, "intermediate": 1024, "layers": 4, "heads": 4, "kv_heads": 2}
# The tokens that one shard's cache may hold: about what a device has room for, and less.
CAPACITIES = [
    ("1.5B on one GPU", 1_600_000),
    ("8B on 8 GPUs", 1_500_000),
    ("8B on 256 TPUs", 2_300_000),
    ("8B with 20,000 tokens", 300_000),
    ("LoRA on 8B", 370_000),
    ("long tail", 70_000),
    ("long tail", 8192),
]


def sizes_of(run, capacity):
    shape = run.model | {"head_dim": 128} if run.model else LONG_TAIL_LLAMA | {"head_dim": 64}
    arch = dataclasses.replace(support.source().arch, **shape)
    mesh = sharding.abstract_mesh(run.mesh)
    token_bytes = 4 * arch.layers * arch.kv_heads * arch.head_dim // mesh.shape["tensor"]
    policy = LanguagePolicy(
        Decoder(arch, "bfloat16"),
        mesh,
        run.longest_prompt,
        None,
        (0,),
        cache_bytes=capacity * token_bytes,
        platform="cuda" if run.model else "cpu",
    )
    return choose_sizes(policy, Demand(run.prompts, run.group_size, run.longest_prompt, run.cap))


@pytest.mark.parametrize(("name", "capacity"), CAPACITIES)
@pytest.mark.slow
def test_the_cache_is_kept_full_and_reads_follow_the_live_tokens(name, capacity):
    run = RUNS[name]
    if run.prompts * run.group_size > 4096:  # A quarter of its shards and of its batch is enough.
        run = dataclasses.replace(run, mesh=(1, run.mesh[1] // 4, 1), prompts=run.prompts // 4)
    sizes, (prompts, _, lengths) = sizes_of(run, capacity), random_step(run)
    prompt_lengths = np.array([len(prompt) for prompt in prompts])
    requests = simulation.group_requests(prompt_lengths.tolist(), run.group_size, run.cap)

    work = simulation.simulate(sizes, requests, lengths.ravel().tolist())

    # A row's token i attends to its prompt and to the i tokens before it.
    attended = (lengths * prompt_lengths[:, None] + lengths * (lengths - 1) // 2).sum()
    assert (work.decoded_tokens, work.attended_tokens) == (lengths.sum(), attended)
    assert sizes.pages * sizes.page_tokens <= capacity
    allowed = 1.3 * attended / (capacity * sizes.shards) + lengths.max()
    print(work.decode_passes / allowed, work.read_tokens / attended)
    assert work.decode_passes <= allowed
    assert work.read_tokens <= 2 * attended
    assert work.preemptions or capacity > 8192


@pytest.mark.parametrize(("name", "capacity"), [("long tail", 8192), ("LoRA on 8B", 370_000)])
def test_an_observation_costs_passes_by_the_chunk(name, capacity):
    sizes = sizes_of(RUNS[name], capacity)
    observation = np.ones(300, np.int32)
    requests = [
        Request(i, np.int32([1 + i]), Sampling(301), Seed((), 0), forced=observation)
        for i in range(16)
    ]
    work = simulation.simulate(sizes, requests, [301] * 16)
    assert (work.prefill_passes, work.decode_passes) == (-(-16 * 300 // sizes.chunk_tokens), 1)


def test_the_simulation_counts_the_reads_that_the_device_lists(monkeypatch):
    run = dataclasses.replace(RUNS["long tail"], prompts=2, group_size=4, longest_prompt=200, cap=3)
    sizes, mesh, listed = sizes_of(run, 8192), sharding.make_mesh((1, 1, 1)), []
    plan_access = jax.jit(cache.plan_access, static_argnums=(0, 1, 3))
    decode = simulation.SimulatedRunner.decode

    def listing(runner, rows):
        decoded, layout = decode(runner, rows), passes.decode_pass(sizes, rows, 8).layout
        for step in range(3):
            live, positions = step < decoded.counts[0], layout.positions + step
            at_step = dataclasses.replace(layout, live=live, positions=positions)
            listed.extend(plan_access(mesh, sizes, at_step, None).reads)
        return decoded

    monkeypatch.setattr(simulation.SimulatedRunner, "decode", listing)
    monkeypatch.setattr(type(sizes), "trip", lambda *_: 1)
    requests = simulation.group_requests([128, 200], 4, 3)
    work = simulation.simulate(sizes, requests, [1, 2, 3, 3, 1, 1, 1, 2])
    counts = [int(reads.count[0]) for reads in listed]
    # At each step, the pages that rows read alone, and those that groups read together.
    assert counts == [8, 1 + 3, 3 * 2 + 1, 1 + 3, 2 * 2, 1]
    assert work.read_tokens == 64 * sum(counts)

"""How full the training passes are, by counts alone. No model runs."""

import dataclasses

import jax
import numpy as np
import pytest

from grpox.models import sharding
from grpox.models.decoder import Decoder
from grpox.models.ops import attention, blockwise
from grpox.models.ops.prefix_tree import PrefixTree
from grpox.planning import budget
from grpox.planning.workload import Workload
from grpox.policies import policy as policy_module
from grpox.policies.balancing import PassShape, plan_passes
from grpox.policies.packing import Row, pack
from grpox.policies.policy import LanguagePolicy
from grpox.runtime import hardware
from grpox.training.state import TrainState
from tests import support

QWEN_1_5B = {"hidden": 1536, "intermediate": 8960, "layers": 28, "heads": 12, "kv_heads": 2}
QWEN_8B = {"hidden": 4096, "intermediate": 12288, "layers": 36, "heads": 32, "kv_heads": 8}


@dataclasses.dataclass(frozen=True)
class Run:
    model: dict
    devices: str
    mesh: tuple
    prompts: int
    group_size: int
    longest_prompt: int
    cap: int
    frozen: bool = False


RUNS = {
    "1.5B on one GPU": Run(QWEN_1_5B, "h100:1", (1, 1, 1), 128, 8, 1024, 8192),
    "8B on 8 GPUs": Run(QWEN_8B, "h100:8", (1, 2, 4), 256, 8, 1024, 4096),
    "8B on 256 TPUs": Run(QWEN_8B, "tpu-v5p:256", (1, 64, 4), 256, 8, 1024, 4096),
    "8B with 20,000 tokens": Run(QWEN_8B, "h100:8", (1, 8, 1), 512, 16, 2048, 20_000),
    "LoRA on 8B": Run(QWEN_8B, "h100:1", (1, 1, 1), 256, 8, 1024, 4096, frozen=True),
    "long tail": Run({}, "cpu", (1, 1, 1), 32, 8, 600, 2048),
}


def chosen_shape(run):
    """The pass that grpox chooses for a run by itself."""
    arch = support.source().arch
    if run.model:
        arch = dataclasses.replace(arch, **run.model, head_dim=128, vocab=151_936)
    policy = LanguagePolicy(
        Decoder(arch, "bfloat16"), sharding.abstract_mesh(run.mesh), run.longest_prompt, None, (0,)
    )
    dtype = "bfloat16" if run.frozen else "float32"
    weights = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in arch.shapes.items()}
    if run.frozen:
        state = TrainState({}, weights, {}, (), {})
    else:
        state = TrainState(weights, {}, {}, (weights, weights), {})
    if run.devices == "cpu":
        devices = dataclasses.replace(hardware.present(), platform="cpu", bytes=8 * 10**9)
    else:
        devices = hardware.named(run.devices)
    work = Workload(run.prompts, run.group_size, run.cap)
    return work.pass_shape(budget.fit(policy, state, work, devices))


def random_step(run):
    """Log-normal lengths with a median of a quarter of the limit, or else the long tail."""
    rng, rows = np.random.default_rng(0), (run.prompts, run.group_size)
    if run.model:
        prompt_lengths = rng.lognormal(np.log(run.longest_prompt / 4), 0.7, run.prompts)
        lengths = rng.lognormal(np.log(run.cap / 4), 0.7, rows)
    else:
        prompt_lengths = rng.lognormal(np.log(110), 0.7, run.prompts)
        lengths = rng.geometric(1 / rng.choice([100, 350, 1400], rows, p=[0.55, 0.35, 0.1]))
    prompt_lengths = prompt_lengths.clip(20, run.longest_prompt).astype(int)
    prompts = [rng.integers(2**30, size=length, dtype=np.int32) for length in prompt_lengths]
    # Each row repeats a token of its own, so no two share a slot.
    tokens = np.arange(np.prod(rows), dtype=np.int32).reshape(*rows, 1)
    return prompts, np.broadcast_to(tokens, (*rows, run.cap)), lengths.clip(1, run.cap).astype(int)


def computed_pairs(tree, kernel):
    """The query-key pairs in the blocks that a kernel does not skip."""
    if kernel == "cudnn":  # A causal triangle of tiles of 128, for each segment's whole sequence.
        used = tree.segment_lengths > 0
        last_slots = (tree.segment_starts + tree.segment_lengths - 1)[used]
        tiles = tree.positions[last_slots] // 128 + 1
        return (tiles * (tiles + 1) // 2).sum() * 128**2
    block = {"xla": blockwise.block_size, "splash": attention.splash_block_size}[kernel](tree.depth)
    return tree.padded(block).needed_blocks(block, None).sum() * block**2


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_passes_are_full_and_attention_is_over_real_pairs(name):
    run = RUNS[name]
    shape, shards = chosen_shape(run), run.mesh[0] * run.mesh[1]
    prompts, tokens, lengths = random_step(run)

    passes = plan_passes(prompts, tokens, lengths, shape, shards)

    bins = [rows[rows[:, 0] >= 0] for planned in passes for rows in planned.rows]
    assert sorted(np.concatenate(bins).tolist()) == np.argwhere(lengths).tolist()
    real = [
        sum(len(prompts[group]) for group in set(rows[:, 0])) + (lengths[*rows.T] - 1).sum()
        for rows in bins
    ]
    assert max(real) <= shape.slots and sum(real) == sum(planned.slots for planned in passes)
    shares = {"slots": sum(real) / (len(bins) * shape.slots)}

    trees = []
    for rows in bins[:: max(1, len(bins) // 50)]:
        sequences = [np.append(prompts[g], tokens[g, r, : lengths[g, r] - 1]) for g, r in rows]
        trees.append(PrefixTree.build(sequences, shape.slots, shape.rows, shape.depth)[0])
    unmasked = sum((tree.positions[tree.ends > 0] + 1).sum() for tree in trees)
    fused = {"h100": ["cudnn"], "tpu-v5p": ["splash"], "cpu": []}[run.devices.split(":")[0]]
    for kernel in ("xla", *fused):
        shares[kernel] = unmasked / sum(computed_pairs(tree, kernel) for tree in trees)
    print(shape, len(passes), shares)
    assert shares.pop("slots") >= 0.9
    assert min(shares.values()) >= 0.7


def test_each_distinct_prefix_gets_one_slot_and_each_segment_its_parent():
    first, second = np.int32([1, 2, 3, 4]), np.int32([1, 2, 5, 6])
    rows = [
        Row(first, np.int32([7, 8, 9])),
        Row(second, np.int32([7, 0])),
        None,
        Row(first, np.int32([7, 8, 0])),
    ]
    packed = jax.tree.map(lambda x: x[0], pack([rows], PassShape(10, 4, 3, 7)))

    assert packed.ids.tolist() == [1, 2, 3, 4, 7, 8, 5, 6, 7, 0]
    assert packed.tree.positions.tolist() == [0, 1, 2, 3, 4, 5, 2, 3, 4, 0]
    assert packed.tree.ends.tolist() == [9, 9, 6, 6, 6, 6, 9, 9, 9, 0]
    assert packed.tree.segment_lengths.tolist() == [6, 3, 0, 0]
    assert packed.tree.segment_parents[:2].tolist() == [-1, 1]
    assert packed.row_lengths.tolist() == [3, 2, 0, 3]
    assert packed.prediction_slots[packed.row_predictions[3]].tolist() == [3, 4, 5]
    assert packed.prediction_targets[packed.row_predictions[3]].tolist() == [7, 8, 0]


@pytest.mark.parametrize("window", [None, 1, 6])
def test_a_skipped_block_has_no_pair_to_compute(window):
    rng = np.random.default_rng(0)
    for _ in range(50):
        sequences = [rng.integers(2, size=rng.integers(1, 20), dtype=np.int32) for _ in range(6)]
        tree, paths = PrefixTree.build(sequences, 120, 6, 20)
        expected = np.zeros((120, 120), bool)
        for path in paths:
            for place, slot in enumerate(path):
                expected[slot, path[: place + 1][-(window or 20) :]] = True

        np.testing.assert_array_equal(tree.sees(np.arange(120), np.arange(120), window), expected)
        has_pair = expected.reshape(30, 4, 30, 4).any((1, 3))
        needed = tree.needed_blocks(4, window)
        assert (needed >= has_pair).all() and (window or (needed == has_pair).all())


@pytest.mark.parametrize("whole_groups", [False, True])
def test_the_plan_counts_the_slots_that_shared_beginnings_really_take(whole_groups):
    rng = np.random.default_rng(0)
    prompts = [np.int32([9, 9, 9, group, *rng.integers(2, size=group)]) for group in range(7)]
    _, batch = support.make_batch(prompt_lengths=(1,) * 7)
    batch.tokens[...] = rng.integers(2, size=batch.tokens.shape)
    rows = rng.random(batch.valid.shape) < 0.8
    policy = support.make_policy((2, 1, 1), rows=4)

    restored = np.full(batch.tokens.shape, -1)
    for microbatch in policy.microbatches(prompts, batch, rows, whole_groups):
        assert microbatch.real_slots == np.count_nonzero(microbatch.pack.tree.ends)
        microbatch.scatter(microbatch.pack.targets, restored)
        if whole_groups:
            for group in microbatch.rows.reshape(-1, 4, 2):
                present = group[:, 0] >= 0
                assert len(set(group[present, 0])) <= 1
                assert (group[present, 1] == np.flatnonzero(present)).all()
    mask = batch.loss_mask & rows[..., None]
    assert (restored[mask] == batch.tokens[mask]).all() and (restored[~rows] == -1).all()


def test_batches_of_any_lengths_have_one_shape():
    policy, shapes = support.make_policy(rows=3), set()
    for seed, prompt_lengths in enumerate([(1, 2), (12, 12), (3, 11)]):
        prompts, batch = support.make_batch(seed, prompt_lengths)
        for rows in (batch.valid, batch.lengths > 4):
            for microbatch in policy.microbatches(prompts, batch, rows):
                leaves, structure = jax.tree.flatten(microbatch.pack)
                shapes.add((structure, *(leaf.shape for leaf in leaves)))
    assert len(shapes) == 1


def test_no_shard_idles_while_another_has_rows_to_spare():
    prompts, batch = support.make_batch()
    shape = PassShape(slots=1000, rows=8, steps=8, depth=20)
    (planned,) = plan_passes(prompts, batch.tokens, batch.lengths, shape, shards=4)
    assert (planned.rows[:, 0, 0] >= 0).all()


def test_a_process_packs_only_its_own_shards(monkeypatch):
    prompts, batch = support.make_batch()
    policy = support.make_policy((4, 1, 1))
    (whole,) = policy.microbatches(prompts, batch, batch.valid)
    monkeypatch.setattr(policy_module, "local_shards", lambda mesh: (2, 3))

    (local,) = policy.microbatches(prompts, batch, batch.valid)

    np.testing.assert_array_equal(local.pack.ids, whole.pack.ids[2:])
    assert local.real_slots == whole.real_slots

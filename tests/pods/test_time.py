"""The estimate of time in `grpox check --devices`. Nothing is timed, and no program is lowered."""

import dataclasses
import json

import numpy as np
import pytest

from grpox.build.describe import describe_time
from grpox.cli.main import main
from grpox.planning import lengths, rates, simulation, timing
from grpox.planning.costs import Cost
from grpox.runtime import hardware
from tests.pods.plans import LORA_ON_8B, QWEN3_4B, QWEN3_8B, plan_for

SMALL = {"batch.prompts": 4, "data.max_prompt_tokens": 64, "sampler.max_new_tokens": 256}
EQUAL_LENGTHS = {"prompt": 64, "completion": 256, "spread": 0}
TINY = ["--config.data.max_prompt_tokens=8", "--config.model.layers=1"]


class Meter:
    """Stands in for `Rates`, and gives one part of the work in place of seconds."""

    def __init__(self, part):
        self.part = part

    def seconds(self, cost):
        return getattr(cost, self.part)


def measure(plan, part, stated):
    policy, work = plan.learner.policy, plan.workload
    assumed = lengths.assume(stated, policy.longest_prompt, work.max_new_tokens)
    return timing.estimate(plan.learner, plan.abstract_state, work, assumed, Meter(part))


def test_lengths_have_a_median_of_a_quarter_of_the_limit_or_the_stated_mean():
    default = lengths.assume({}, 1024, 4096)
    assert np.median(default.prompts.typical(101)) == 256
    assert np.median(default.completions.typical(101)) == 1024
    for mean, spread in (30, 0.7), (116, 0.7), (128, 0.7), (50, 1.5), (77, 0):
        law = lengths.assume({"completion": mean, "spread": spread}, 8, 128).completions
        drawn = np.random.default_rng(0).lognormal(np.log(law.median), spread, 100_000)
        assert np.minimum(drawn, 128).mean() == pytest.approx(mean, rel=0.01)
        assert law.typical(500).mean() == pytest.approx(mean, rel=0.01)


@pytest.mark.parametrize(("settings", "per_weight"), [({}, 6), ({"model.lora_rank": 8}, 4)])
def test_the_arithmetic_follows_the_textbook_counts(settings, per_weight, tmp_path):
    plan = plan_for(QWEN3_4B, "h200:1", tmp_path, SMALL | settings)
    step = measure(plan, "matmul_flop", EQUAL_LENGTHS)
    # The 4.02 billion weights include the head's 0.39, which training runs once more.
    assert (step.decode_rows, step.decode_passes) == (32, 256)
    prefill = 512 * 2 * 3.63e9  # One chunk.
    assert step.sample == pytest.approx(32 * 256 * 2 * 4.02e9 + prefill, rel=0.01)
    slots = 4 * 64 + 32 * 256
    assert step.update == pytest.approx(slots * (per_weight * 4.02e9 + 2 * 0.39e9), rel=0.02)


def test_decoding_reads_the_weights_at_each_pass_and_the_cache_for_each_token(tmp_path):
    settings = SMALL | {"sampler.max_new_tokens": 4096}
    plan = plan_for(QWEN3_8B, "h200:1", tmp_path, settings | {"model.lora_rank": 8})
    step = measure(plan, "memory_bytes", EQUAL_LENGTHS | {"completion": 4096})
    weights = 4096 * 2 * 7.57e9  # The embedding table is not swept.
    cache = 32 * 4096 * (64 + 2048) * 36 * 2 * 8 * 128 * 2
    assert weights + cache <= step.sample <= 1.1 * (weights + cache)


@pytest.mark.parametrize(
    ("settings", "ratio"),
    [
        ({"method.updates.epochs": 2}, 2),
        ({"method.kl.beta": 0.04}, 4 / 3),
        ({"model.remat": True}, 4 / 3),
    ],
)
def test_what_a_method_adds_to_the_update_is_counted(settings, ratio, tmp_path):
    plain, changed = (
        measure(plan_for(QWEN3_4B, "h200:1", tmp_path, given), "matmul_flop", EQUAL_LENGTHS)
        for given in (SMALL, SMALL | settings)
    )
    assert changed.sample == plain.sample
    assert changed.update / plain.update == pytest.approx(ratio, rel=0.04)


def test_only_a_mesh_sends_anything(tmp_path):
    def sent(devices, part, **settings):
        step = measure(plan_for(QWEN3_4B, devices, tmp_path, SMALL | settings), part, {})
        return step.sample > 0, step.update > 0

    assert sent("h200:1", "fsdp_bytes") == sent("h200:2", "tensor_bytes") == (False, False)
    assert sent("h200:2", "fsdp_bytes") == (False, True)
    assert sent("h200:2", "tensor_bytes", **{"mesh.tensor": 2}) == (True, True)


def test_a_part_of_a_large_step_stands_for_the_whole(tmp_path, monkeypatch):
    settings = {"batch.prompts": 64, "data.max_prompt_tokens": 256, "sampler.max_new_tokens": 3000}
    settings |= {"model.lora_rank": 8, "sampler.cache_gigabytes": 4, "mesh.data": 2}
    plan = plan_for(QWEN3_4B, "h100:2", tmp_path, settings)
    monkeypatch.setattr(timing, "_MOST_SIMULATED_ROWS", 128)
    step = measure(plan, "layer_runs", {})

    rng = np.random.default_rng(0)
    prompts = rng.lognormal(np.log(64), 0.7, 64).clip(1, 256).astype(int)
    completions = rng.lognormal(np.log(750), 0.7, 512).clip(1, 3000).astype(int)
    requests = simulation.group_requests(prompts.tolist(), 8, 3000)
    sizes = plan.workload.engine_sizes(plan.learner.policy)
    whole = simulation.simulate(sizes, requests, completions.tolist())

    assert step.decode_passes == pytest.approx(whole.decode_passes, rel=0.15)


def test_lora_on_8b_decodes_at_least_128_rows_at_once_on_one_h100(tmp_path):
    estimate = describe_time(plan_for(QWEN3_8B, "h100:1", tmp_path, LORA_ON_8B), {})
    assert estimate["decode_rows"] >= 128


def test_seconds_follow_from_the_rates_and_their_shares():
    h100 = rates.of_devices(hardware.named("h100:1"), "bfloat16", 1)
    assert h100.seconds(Cost(matmul_flop=989e12)) == pytest.approx(1 / h100.efficiency.matmuls)
    assert h100.seconds(Cost(memory_bytes=3352e9)) == pytest.approx(1 / h100.efficiency.memory)
    for field in dataclasses.fields(Cost):
        assert h100.seconds(Cost(**{field.name: 1})) > 0


@pytest.mark.parametrize("devices", ["cuda-24gb:2", "cpu:1"])
@pytest.mark.slow
def test_check_gives_ranges_by_phase_and_for_the_run(devices, capsys):
    flags = ["--devices", devices, "--steps=7200", "--lengths=completion=9", "--json"]
    assert main(["check", *TINY, *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    step, run = plan["step_seconds"], plan["run_hours"]
    assert 0 < step["low"] < step["high"] <= 2 * step["low"]
    assert step["low"] == pytest.approx(step["sample"]["low"] + step["update"]["low"], rel=0.01)
    assert run["high"] == pytest.approx(2 * step["high"], rel=0.01)
    assert plan["assumptions"]["completion_tokens"] == 9
    assert 0.7 <= plan["decode_rows"] / (256 / plan["devices"]["count"]) <= 1


def test_the_text_calls_it_an_estimate_and_shows_what_it_assumes(capsys):
    flags = ["--devices=h100:1", "--lengths=prompt=5,completion=8", "--config.token_budget=20000"]
    assert main(["check", *TINY, *flags]) == 0
    text = capsys.readouterr().out
    assert "as an estimate" in text and "989 TFLOP/s and 3350 GB/s, as published for h100" in text
    assert "5 tokens for a prompt and 8 for a completion" in text
    assert "10 steps take" in text  # Each samples 256 x 8 tokens.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lengths prompt=4", "--lengths needs --devices"),
        ("--devices h100:1 --lengths 900", "write KEY=NUMBER"),
        ("--devices h100:1 --lengths prompt=many", "write KEY=NUMBER"),
        ("--devices h100:1 --lengths completions=4", "Did you mean 'completion'"),
        ("--devices h100:1 --lengths completion=11", "from 1 to 10"),
        ("--devices h100:1 --lengths spread=nan", "from 0 to 3"),
    ],
)
def test_mistaken_lengths_are_named(flags, message, capsys):
    assert main(["check", *TINY, *flags.split()]) == 2
    assert message in capsys.readouterr().err

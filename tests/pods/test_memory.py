"""What the estimate of memory counts, and what `check` says when a run has too little."""

import contextlib
import dataclasses
import json

import jax
import numpy as np
import pytest

import grpox
from grpox.build.run import build_run
from grpox.build.settings import training_config
from grpox.build.sizing import scorer_bytes
from grpox.engine.interface import Sampling
from grpox.models import lora, tiny
from grpox.planning import advice, memory
from grpox.runtime import hardware
from tests import reference, support
from tests.engine.support import loaded, sample
from tests.pods.plans import LORA_ON_8B, PAPER_STEP, QWEN2_1_5B, QWEN3_4B, QWEN3_8B, plan_for


def estimate(plan):
    scorers = scorer_bytes(plan.config, plan.hardware)
    return memory.estimate(plan.learner.policy, plan.abstract_state, plan.workload, scorers)


def test_training_warns_of_a_cache_that_holds_next_to_nothing(monkeypatch):
    small = dataclasses.replace(hardware.present(), bytes=100_000)
    monkeypatch.setattr(hardware, "present", lambda: small)
    config = training_config(support.QUICK, {}, None)
    warnings = []
    with contextlib.ExitStack() as resources:
        build_run(config, resources, warnings.append)
    assert any("left for the KV cache" in warning for warning in warnings)


@pytest.mark.slow
def test_a_run_whose_only_lack_is_its_cache_does_not_fit(tmp_path, capsys):
    # One row's keys and values take 2.1 GB, and the weights next to nothing.
    shape = QWEN3_8B | {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 16}))
    settings = {"data.max_prompt_tokens": 8, "sampler.max_new_tokens": 32_000}
    settings |= {"model": str(tmp_path), "batch.prompts": 1}

    plan = grpox.check(settings, devices="cuda-9gb:1")
    sizes = plan["gigabytes_per_device"]
    assert sizes["peak"] < sizes["available"] and not plan["fits"]
    assert "left for the KV cache" in capsys.readouterr().err

    assert grpox.check(settings | {"sampler.cache_gigabytes": 3}, devices="cuda-9gb:1")["fits"]
    assert "KV cache" not in capsys.readouterr().err


def test_what_fsdp_gathers_is_counted(tmp_path):
    def gathered(**mesh):
        plan = plan_for(QWEN2_1_5B, "h200:8", tmp_path, PAPER_STEP | {"mesh": mesh})
        return estimate(plan).gathered_weights

    assert gathered(data=8) == 0
    assert gathered(fsdp=8) >= 4 * 151_936 * 1536  # The head's gradient, before it is reduced.


@pytest.mark.parametrize(
    ("devices", "settings", "copied"),
    [
        ("h100:1", {}, 6.95e9),  # The layers, and neither table.
        ("h100:1", {"sampler.cache_gigabytes": 50}, 0),
        ("cuda-40gb:1", {}, 0),
        ("cuda-40gb:2", {}, 8.19e9),  # FSDP has split the base.
    ],
)
def test_a_frozen_base_is_copied_only_where_that_pays(devices, settings, copied, tmp_path):
    use = estimate(plan_for(QWEN3_8B, devices, tmp_path, LORA_ON_8B | settings))
    adapter = 4 * 43.6e6
    assert use.sampling_weights == pytest.approx(2 * copied + adapter, rel=0.01)
    assert use.peak <= hardware.named(devices).bytes


@pytest.mark.parametrize("stacks_too", [False, True])
@pytest.mark.slow
def test_the_engine_reads_a_frozen_base_where_it_lies(stacks_too):
    policy = support.make_policy(dtype="bfloat16")
    policy = dataclasses.replace(policy, samples_in_place=stacks_too)
    adapter = lora.init(policy.decoder.arch, 4, jax.random.key(0))
    adapter = {name: x + 0.05 for name, x in adapter.items()}
    base = policy.narrowed(support.make_weights(policy))
    prompts, _ = support.make_batch()

    held = jax.tree.leaves(loaded(policy, base | adapter)._weights)
    samples = sample(policy, base | adapter, prompts, 4, Sampling(8))

    shared = {name for name, weight in base.items() if any(weight is x for x in held)}
    assert "embed" in shared and ("layers/up/kernel" in shared) == stacks_too
    in_float32 = {name: x.astype("float32") for name, x in base.items()}
    merged = lora.merge(in_float32 | adapter, policy.decoder.lora_scale)
    expected = reference.logps(policy.decoder.arch, merged, prompts, samples.tokens)
    real = np.arange(8) < samples.lengths[..., None]
    np.testing.assert_allclose(samples.logps[real], expected[real], atol=0.15)


def test_a_learned_reward_takes_room_from_the_cache(tmp_path):
    judge = tmp_path / "judge"
    judge.mkdir()
    classifier = QWEN2_1_5B | {"architectures": ["Qwen2ForSequenceClassification"]}
    (judge / "config.json").write_text(json.dumps(classifier))
    with_judge = LORA_ON_8B | {"reward": str(judge), "eval.rewards": [str(judge), "math"]}

    without, one, eight = (
        estimate(plan_for(QWEN3_4B, devices, tmp_path, settings))
        for devices, settings in (
            ("h100:1", LORA_ON_8B),
            ("h100:1", with_judge),
            ("h100:8", with_judge),
        )
    )

    weights = 4 * 1.544e9  # In float32, without a head.
    assert without.other_models == 0 and weights < one.other_models < 1.25 * weights
    assert one.other_models - eight.other_models == pytest.approx(7 / 8 * weights, rel=0.01)
    assert without.cache - one.cache == pytest.approx(one.other_models, rel=0.01)


def test_a_vision_tower_is_counted(tmp_path):
    plan = plan_for(QWEN2_1_5B, "h100:1", tmp_path, PAPER_STEP)
    sizes = {"hidden": 768, "intermediate": 3072, "layers": 12, "heads": 12, "size": 512}
    siglip = dataclasses.replace(tiny.tiny_model(64, 1, 16).arch.vision, **sizes, patch=16)
    policy = plan.learner.policy
    arch = dataclasses.replace(plan.arch, vision=siglip)
    seeing = dataclasses.replace(policy, decoder=dataclasses.replace(policy.decoder, arch=arch))

    use = memory.estimate(seeing, plan.abstract_state, plan.workload)

    assert 4 * 86e6 < use.other_models < 1.5 * 4 * 86e6  # SigLIP's base model has 86 million.
    assert use.peak == estimate(plan).peak + use.other_models


@pytest.mark.parametrize(
    ("devices", "settings", "item", "changes"),
    [
        ("h100:1", {}, "state", "use more devices than 1, or set model.lora_rank=16"),
        ("h100:1", {"model.lora_rank": 8}, "state", "use more devices than 1"),
        (
            "h100:4",
            {"model.lora_rank": 8, "mesh.data": 4},
            "state",
            "lower mesh.data and raise mesh.fsdp",
        ),
        ("h100:4", {}, "sampling_weights", "set mesh.tensor=2"),
        ("h100:3", {}, "sampling_weights", "set mesh.tensor=2 on a multiple of 2 devices"),
        ("h100:4", {"mesh.tensor": 4}, "sampling_weights", "use devices with more memory"),
        (
            "h100:4",
            {"mesh.tensor": 4, "model.remat": True, "batch.microbatch_rows": 1},
            "activations",
            "lower sampler.max_new_tokens",
        ),
    ],
)
def test_advice_names_only_what_can_be_changed(devices, settings, item, changes, tmp_path):
    plan = plan_for(
        QWEN2_1_5B, devices, tmp_path, PAPER_STEP | settings
    )  # It splits at most 4 ways.
    use = dataclasses.replace(estimate(plan), **{item: 10**12})
    sentence = advice.to_fit(use, plan.learner.policy, plan.abstract_state, plan.workload)
    assert sentence == f"The largest item is {item}: {changes}."

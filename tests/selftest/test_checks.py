"""Each check passes on sound code, and fails on code that is broken on purpose."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformers import AutoTokenizer

import grpox
from grpox.engine.tokens import TokenEngine
from grpox.models.decoder import Decoder
from grpox.models.ops import attention as kernels
from grpox.policies import output_head
from grpox.runs.saver import Saver
from grpox.runtime import hardware
from grpox.selftest import attention, decoder, speed, training, workload
from grpox.selftest.results import NotApplicable
from grpox.training.learner import Learner

SOUND_KERNEL = kernels.KERNELS["xla"]


def verdicts(measurements):
    return [measurement.passed for measurement in measurements]


def with_gradient_scaled(x, factor):
    """The same values."""
    return jax.lax.stop_gradient(x) + factor * (x - jax.lax.stop_gradient(x))


def sees_other_rows(q, k, v, tree, window, dtype):
    flattened = dataclasses.replace(tree, ends=jnp.full_like(tree.ends, len(q)))
    return SOUND_KERNEL(q, k, v, flattened, window, dtype)


def loses_one_keys_gradient(q, k, v, tree, window, dtype):
    factor = (jnp.arange(len(k)) != 128)[:, None, None]
    return SOUND_KERNEL(q, with_gradient_scaled(k, factor), v, tree, window, dtype)


@pytest.mark.parametrize(
    ("kernel", "values_and_gradients"),
    [
        (SOUND_KERNEL, [True, True]),
        (sees_other_rows, [False, False]),
        (loses_one_keys_gradient, [True, False]),
    ],
)
@pytest.mark.slow
def test_a_broken_attention_kernel_fails_even_at_the_tolerance_of_bfloat16(
    monkeypatch, kernel, values_and_gradients
):
    monkeypatch.setitem(kernels.KERNELS, "xla", kernel)
    assert verdicts(attention.compare("xla", "bfloat16", steps=8)) == values_and_gradients


@pytest.mark.parametrize(
    ("platform", "bfloat16", "expected"),
    [
        ("cpu", False, {"xla": {"float32", "bfloat16"}, "splash": {"float32", "bfloat16"}}),
        ("tpu", True, {"xla": {"float32", "bfloat16"}, "splash": {"bfloat16"}}),
        ("cuda", True, {"xla": {"float32", "bfloat16"}, "cudnn": {"bfloat16"}}),
        ("cuda", False, {"xla": {"float32", "bfloat16"}}),
    ],
)
def test_each_platform_compares_the_kernels_that_it_can_run(
    monkeypatch, platform, bfloat16, expected
):
    present = dataclasses.replace(hardware.present(), platform=platform, bfloat16=bfloat16)
    monkeypatch.setattr(hardware, "present", lambda: present)
    monkeypatch.setattr(attention, "compare", lambda kernel, dtype, *_: [dtype])
    for kernel in kernels.KERNELS:
        if kernel in expected:
            assert set(attention.check_kernel(kernel).measurements) == expected[kernel]
        else:
            with pytest.raises(NotApplicable):
                attention.check_kernel(kernel)


@pytest.mark.slow
def test_a_wrong_gradient_in_the_chunked_head_fails_the_training_pass(monkeypatch):
    vocab, logits, chunk_sizes = 128, Decoder.logits, []

    def broken(self, weights, hidden):
        chunk_sizes.append(len(weights["head"]))
        return logits(self, {"head": with_gradient_scaled(weights["head"], 1.01)}, hidden)

    # As many chunks as with the real vocabulary.
    max_logits = output_head.MAX_LOGITS * vocab // workload.QWEN3_0_6B.vocab
    monkeypatch.setattr(output_head, "MAX_LOGITS", max_logits)
    monkeypatch.setattr(Decoder, "logits", broken)
    assert verdicts(decoder.check_training_pass("float32", vocab).measurements) == [True, False]
    assert max(chunk_sizes) < vocab


@pytest.mark.slow
def test_a_sampler_that_is_slightly_off_fails_decoding(monkeypatch):
    load, scale = TokenEngine.load, "layers/k_norm/scale"

    def off(engine, weights, version):
        load(engine, weights | {scale: 1.01 * weights[scale]}, version)

    monkeypatch.setattr(TokenEngine, "load", off)
    assert verdicts(decoder.check_decoding("float32").measurements)[:2] == [False, False]


@pytest.fixture
def on_one_device(monkeypatch):
    monkeypatch.setitem(training.SETTINGS, "mesh", {"data": 1, "fsdp": 1})


@pytest.mark.slow
def test_updates_that_ignore_the_advantages_fail_learning(monkeypatch, on_one_device):
    update = Learner.update

    def shuffled(learner, state, batch, *rest, **keywords):
        if learner.method.name == "grpo":  # The warm start stays sound.
            batch = batch.replace(advantages=np.roll(batch.advantages, 1, axis=0))
        return update(learner, state, batch, *rest, **keywords)

    monkeypatch.setattr(Learner, "update", shuffled)
    findings = training.check_learning()
    assert findings.figures["accuracy_before"] > 0.1 and verdicts(findings.measurements) == [False]


@pytest.mark.slow
def test_a_lost_optimiser_state_fails_the_resume_on_any_platform(monkeypatch, on_one_device):
    restore = Saver.restore

    def forgetful(*arguments):
        if not (restored := restore(*arguments)):
            return None
        state, position = restored
        optimizer = jax.tree.map(lambda x: 0 * x, state.optimizer)
        return dataclasses.replace(state, optimizer=optimizer), position

    monkeypatch.setattr(Saver, "restore", forgetful)
    findings = training.check_resume()
    assert findings.measurements[1].value > 3 * training.RESUME_TOLERANCE
    assert not findings.figures["bit_for_bit"]


def test_the_timed_prompts_have_their_set_length(tmp_path):
    shape = workload.ModelShape("small", 64, 8, 16, layers=2, heads=2, kv_heads=1, head_dim=4)
    work = workload.Workload(shape, prompts=3, group_size=2, prompt_tokens=5, new_tokens=7)
    workload.write_model(shape, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = np.array(tokenizer([row["prompt"] for row in work.rows()]).input_ids)
    assert ids.shape == (3, 5) and workload.STOP_ID not in ids and len(tokenizer) == 64
    # A layer has 2 * 64 + 2 * 32 + 3 * 128 = 576 weights in matrices, and the head 512.
    assert work.forward_flop == 2 * (3 * 4 * 1152 + 42 * (1152 + 512))


def test_rates_leave_out_the_first_step():
    work = workload.for_devices(has_accelerator=False)
    steps = [{"step": seconds, "sample": 1, "update": seconds - 1} for seconds in (90, 3, 5)]
    assert work.timing(steps)["tokens_per_second"] == 4 * 8 * 64 / 4


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["h100:1", "tpu-v6e:4"])
def test_the_accelerators_step_lowers_at_full_size_and_fits(tmp_path, devices):
    work = workload.for_devices(has_accelerator=True, count=int(devices[-1]))
    (tmp_path / "config.json").write_text(json.dumps(work.model.config()))
    config = speed.settings(work, tmp_path) | {"data.max_prompt_tokens": work.prompt_tokens}
    plan = grpox.check(config, devices=devices)
    assert plan["fits"] and plan["lowered"]
    assert plan["model"]["parameters"] == 596_049_920  # Qwen3-0.6B's, with its head tied.

"""A frozen base in int8."""

import dataclasses

import jax
import numpy as np
import pytest

import grpox
from grpox.models import int8, lora
from grpox.models.decoder import Decoder
from grpox.planning.memory import device_bytes
from tests import reference, support
from tests.models import examples

INT8 = {"model.lora_rank": 2, "model.quantize": "int8"}
GAP = "sampling/sampling_logp_difference/max"


def test_each_output_has_its_own_step_on_a_worked_example():
    kernel = np.float32([[[2.54, 0, 0.1], [-1.001, 0, -127]]])
    quantized = int8.quantize("layers/q/kernel", kernel)
    assert quantized["layers/q/kernel"].tolist() == [[[127, 0, 0], [-50, 0, -127]]]
    np.testing.assert_allclose(quantized["layers/q/kernel_step"], [[0.02, 0, 1]], rtol=1e-6)
    restored = int8.restore(quantized)
    np.testing.assert_allclose(
        restored.pop("layers/q/kernel"), [[[2.54, 0, 0], [-1, 0, -127]]], 1e-6
    )
    assert not restored
    assert int8.quantize("embed", kernel[0])["embed"].tolist() == [[127, 0, 5], [-1, 0, -127]]


def test_the_log_probs_are_those_of_the_rounded_weights_in_a_quarter_of_the_memory():
    policy = dataclasses.replace(support.make_policy(), quantizes=True)
    arch, weights = policy.decoder.arch, support.make_weights(policy)
    base, (prompts, batch) = policy.narrowed(weights), support.make_batch()
    table = reference.log_softmax(arch, jax.device_get(int8.restore(base)), prompts, batch.tokens)
    expected = np.take_along_axis(table, batch.tokens[..., None], -1)[..., 0]
    logps = policy.score(base, prompts, batch, batch.valid, 1.0)
    np.testing.assert_allclose(logps[batch.loss_mask], expected[batch.loss_mask], atol=1e-4)

    wide = dataclasses.replace(arch, hidden=576, intermediate=1536, head_dim=144, vocab=4096)
    shapes = {name: jax.ShapeDtypeStruct(x, "float32") for name, x in wide.shapes.items()}
    narrow = jax.eval_shape(policy.narrowed, shapes)
    assert 0.25 < device_bytes(policy.mesh, narrow) / device_bytes(policy.mesh, shapes) < 0.26


@pytest.mark.slow
def test_an_adapter_s_gradient_through_int8_experts_is_that_through_the_rounded_ones():
    arch = examples.architecture("qwen3_moe")
    policy = support.make_policy((1, 2, 2))
    policy = dataclasses.replace(policy, decoder=Decoder(arch), quantizes=True)
    base = policy.narrowed(support.place(policy, examples.random_weights(arch)))
    prompts, batch = support.make_batch()
    (micro,) = policy.microbatches(prompts, batch, batch.valid)

    @jax.jit
    @jax.grad
    def gradient(adapter, base, pack):
        return support.token_logps(policy.decoder, policy.mesh, base | adapter, pack, 1.0).sum()

    adapter = {name: x + 0.1 for name, x in lora.init(arch, 2, jax.random.key(0)).items()}
    assert base["layers/expert_up/kernels"].dtype == np.int8
    pack = micro.put(micro.pack)
    expected = gradient(adapter, int8.restore(base), pack)
    support.assert_trees_close(gradient(adapter, base, pack), expected, 1e-4)


@pytest.mark.parametrize("base", [pytest.param("embedded", marks=pytest.mark.slow), "checkpoint"])
@pytest.mark.slow
def test_a_run_resumes_exactly_and_exports_the_base_that_its_adapter_knew(base, tmp_path):
    settings = dict(INT8)
    if base == "checkpoint":
        settings["model.name"] = support.save_checkpoint(tmp_path / "base")
    whole = support.train(tmp_path / "whole", settings, steps=2)
    support.train(tmp_path / "parts", settings, steps=1)
    parts = support.train(tmp_path / "parts", settings, steps=2)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    assert all(row[GAP] < 1e-4 and row["grad_norm"] > 0 for row in whole.metrics)

    weights = support.saved_weights(whole.workdir)
    exported = support.saved_weights(grpox.export(whole.workdir, tmp_path / "out"))
    support.assert_trees_close(exported, lora.merge(weights, 2.0), 1e-6)
    in_steps = exported["embed"] / np.abs(exported["embed"]).max(1, keepdims=True) * 127
    np.testing.assert_allclose(in_steps, in_steps.round(), atol=1e-4)

"""The family seam: its table, what it refuses, and a user's own family."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import PartitionSpec as P

import grpox
from grpox.models import checkpoint_io, lora, saving, sharding
from grpox.models.decoder import Decoder
from grpox.models.families import llama, registry
from grpox.models.sampling_layout import sampling_weights
from grpox.models.scorer_folder import _classifier_families, open_scorer
from grpox.models.source import describe, find_model
from grpox.models.weight_table import kernel
from grpox.policies.mixer import PackMixer
from grpox.policies.packing import pack_sequence
from tests import support
from tests.models import examples


@pytest.mark.slow
def test_splitting_a_joined_product_over_the_tensor_axis_moves_nothing():
    arch, mesh = examples.architecture("llama"), sharding.make_mesh((1, 1, 2))
    decoder, weights = Decoder(arch), examples.random_weights(arch)
    first_layer = sampling_weights(decoder, mesh, weights)["layers"][0]
    matrices = {name for name in first_layer if "kernel" in name}
    assert matrices == {"q+k+v/kernel_t", "o/kernel_t", "gate+up/kernel_t", "down/kernel_t"}
    # The first device has the first half of the queries, of the keys and of the values.
    halves = [np.split(weights[f"layers/{name}/kernel"][0].T, 2)[0] for name in "qkv"]
    first_shard = first_layer["q+k+v/kernel_t"].addressable_shards[0].data
    np.testing.assert_array_equal(first_shard, np.concatenate(halves))

    @jax.jit
    def layer(layer_weights, x, tree):
        mixer = PackMixer(tree, mesh, "xla", "float32")
        return decoder.block(arch.layer(0), layer_weights, x, mixer)[0]

    # Devices only add their sums after `o` and `down`.
    x, tree = np.zeros((1, 16, arch.hidden), np.float32), pack_sequence(examples.ids(16)).tree
    program = layer.lower(first_layer, x, tree).compile().as_text()
    assert re.findall(r" (all-[a-z-]+|collective-permute)\(", program) == ["all-reduce"] * 2


def test_the_table_alone_lets_layers_of_two_kinds_be_saved_and_loaded(tmp_path):
    changes = {"num_hidden_layers": 4, "decoder_sparse_step": 2}
    examples.write_checkpoint("qwen3_moe", tmp_path / "base", **changes)
    source, mesh = find_model(str(tmp_path / "base")), sharding.make_mesh((1, 2, 2))
    weights = examples.random_weights(source.arch, seed=1)
    saving.save_model(source, [weights], 1.0, tmp_path / "out")

    # Layers 1 and 3 have experts, so layer 3 is the second of those, and layer 2 the second other.
    stored = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    assert "model.layers.3.mlp.up_proj.weight" not in stored
    for key, expected in [
        ("3.mlp.experts.5.up_proj", weights["layers/expert_up/kernels"][1, 5]),
        ("2.mlp.up_proj", weights["layers/up/kernel"][1]),
    ]:
        np.testing.assert_array_equal(stored[f"model.layers.{key}.weight"], expected.T)
    loaded = checkpoint_io.load_weights(find_model(str(tmp_path / "out")), mesh)
    support.assert_trees_close(loaded, weights, 0)


def test_files_whose_names_lack_the_root_load_too(tmp_path):
    examples.write_checkpoint("qwen3", tmp_path / "model")
    source, file = find_model(str(tmp_path / "model")), tmp_path / "model/model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({k.removeprefix("model."): x for k, x in tensors.items()}, file)
    loaded = checkpoint_io.load_weights(source, sharding.make_mesh((1, 1, 1)))
    support.assert_trees_close(loaded, examples.random_weights(source.arch), 0)


def test_gemma_s_tokenizer_may_have_its_image_token_beyond_the_table(tmp_path):
    examples.write_checkpoint("gemma3_text", tmp_path / "model", vocab_size=99)
    source = find_model(str(tmp_path / "model"))
    source.tokenizer.add_tokens(["<image_soft_token>"])
    assert not describe("it", source.folder, None, source.arch, source.tokenizer).arch.unused_ids
    source.tokenizer.add_tokens(["<other>"])
    with pytest.raises(grpox.UserError, match="101 tokens, but the model only 99"):
        describe("it", source.folder, None, source.arch, source.tokenizer)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ("llama", {"rope_scaling": examples.YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"is_encoder_decoder": True}, "is_encoder_decoder"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("qwen3", examples.WINDOW_FIRST, "sliding_window is off"),
        (
            "olmo3",
            {"rope_parameters": examples.YARN, "rope_scaling": None},
            "rope_parameters has factor",
        ),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "type='linear'"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv"),
        ("phi3", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "bidirectional"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_a_setting_that_is_not_reproduced_is_refused_by_name(name, changes, named):
    with pytest.raises(grpox.UserError, match=named):
        examples.architecture(name, **changes)


def test_dropout_and_the_notes_of_other_programs_change_nothing():
    notes = {"attention_dropout": 0.1, "is_llama_config": True, "rope_interleaved": False}
    assert examples.architecture("llama", **notes) == examples.architecture("llama")


def test_the_embedded_model_is_what_its_config_says():
    source = support.source()
    assert (
        registry.read_config(json.loads((source.folder / "config.json").read_text())) == source.arch
    )


def test_yarn_extends_the_context_and_a_window_beyond_the_context_is_none():
    assert examples.architecture("llama", max_position_embeddings=64).context == 4 * 64
    assert examples.architecture("mistral", sliding_window=256).layer(0).cache.window is None


def test_long_rope_s_factors_follow_from_the_run_s_limits(tmp_path):
    settings = examples.write_checkpoint("phi3", tmp_path / "model")
    settings |= {"data": [{"prompt": "x" * 20, "answer": "1"}], "sampler.max_new_tokens": 8}
    with pytest.raises(grpox.UserError, match="max_prompt_tokens"):
        grpox.check(support.QUICK, **settings)
    grpox.check(support.QUICK, **settings, **{"data.max_prompt_tokens": 30})
    settings |= {"data": support.ROWS, "eval": {"data": support.ROWS, "max_new_tokens": 30}}
    with pytest.raises(grpox.UserError, match=r"context of 256, set data\.max_prompt_tokens to 24"):
        grpox.check(support.QUICK, **settings)


@pytest.mark.slow
def test_a_scorer_with_long_rope_keeps_the_factors_of_its_fit(tmp_path):
    fitted = support.fit(
        tmp_path / "fit",
        "bradley_terry",
        examples.write_checkpoint("phi3", tmp_path / "m"),
        steps=1,
    )
    assert open_scorer(Path(fitted.workdir)).source.arch.rotary.scaling.is_long


def test_the_stop_token_of_a_text_model_within_a_config_ends_completions(tmp_path):
    text_config = examples.QWEN3_5 | {"eos_token_id": 7}
    examples.write_checkpoint("qwen3_5", tmp_path / "model", text_config=text_config)
    assert find_model(str(tmp_path / "model")).stop_ids == (0, 7)


def test_a_head_of_its_own_is_exported_as_untied_where_the_default_is_tied(tmp_path):
    examples.write_checkpoint("gemma3_text", tmp_path / "model")
    source = checkpoint_io.with_tied(find_model(str(tmp_path / "model")), False)
    source.save_description(tmp_path / "out")
    assert not find_model(str(tmp_path / "out")).arch.tied


@pytest.mark.slow
def test_classifiers_have_the_names_that_transformers_gives_them():
    from transformers.models.auto import modeling_auto

    theirs = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    ours = {family.model_type: family.model_class for family in _classifier_families()}
    assert len(ours) > 8 and ours == {name: theirs[name] for name in ours}


def test_an_optimiser_that_would_pool_the_experts_is_warned_of(tmp_path, capsys):
    settings = examples.write_checkpoint("qwen3_moe", tmp_path / "model")
    grpox.check(support.QUICK, **settings, **{"optimizer.name": "lamb"})
    assert "each layer's experts as one tensor" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_of_a_user_s_family_goes_on_from_another_folder(tmp_path, monkeypatch):
    settings = examples.write_checkpoint("gpt2", tmp_path / "model")
    monkeypatch.chdir(Path(examples.GPT2).parent)
    settings |= {"model.family": Path(examples.GPT2).name, "data": "sorting", "eval.limit": 1}
    support.train(tmp_path / "run", settings | {"reward.functions": ()}, steps=1)
    monkeypatch.chdir(tmp_path)
    assert len(grpox.train(workdir="run", steps=2).metrics) == 2


def test_an_adapter_s_first_numbers_do_not_depend_on_its_other_targets():
    arch, key = examples.architecture("llama"), jax.random.key(0)
    some, every = lora.init(arch, 2, key, ("v_proj", "mlp.up_proj")), lora.init(arch, 2, key)
    assert set(some) == {f"layers/{name}/lora_{x}" for name in ("v", "up") for x in "ab"}
    support.assert_trees_close(some, {name: every[name] for name in some}, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 2, "lora_targets": ("query",)}, "'query'.* are q_proj, k_proj"),
        ({"lora_targets": ("q_proj",)}, "lora_targets .* Set model.lora_rank"),
        ({"quantize": "int8"}, "quantize .* Set model.lora_rank"),
        ({"replay_routes": True}, "no experts"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(settings, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.check(support.QUICK, **{f"model.{key}": value for key, value in settings.items()})


def test_a_user_s_family_is_needed_and_its_mistakes_are_named(tmp_path):
    settings = examples.write_checkpoint("gpt2", tmp_path / "model")
    file, _, name = examples.GPT2.rpartition(":")
    with open(file) as example:
        (tmp_path / "mine.py").write_text(example.read().replace("h.{layer}.", "h."))
    for family, message in [
        (None, "'gpt2'.* a family of your own"),
        (f"{file}:TABLE", "must name a grpox.families.Family"),
        (f"{tmp_path}/mine.py:{name}", "layers/attention_norm/scale is stored as"),
    ]:
        with pytest.raises(grpox.UserError, match=message):
            grpox.check(support.QUICK, **settings | {"model.family": family})


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("embed", (8, 8), P("tensor", "fsdp")),
        ("embed", (9, 8), P(None, "fsdp")),
        ("layers/q/kernel", (2, 8, 8), P(None, "fsdp", "tensor")),
        ("layers/delta_out/kernel", (2, 8, 8), P(None, "tensor", "fsdp")),
        ("layers/delta_beta/kernel", (2, 8, 8), P(None, "fsdp", None)),
        ("layers/expert_up/kernels", (2, 8, 8, 8), P(None, "tensor", "fsdp", None)),
        ("layers/down/lora_a", (2, 8, 8), P(None, "tensor", None)),
        ("layers/down/lora_b", (2, 8, 8), P(None, None, "fsdp")),
        ("layers/q/bias", (2, 8), P(None, None)),
        ("layers/q/kernel", (), P()),
        ("params/block_0/up/kernel", (8, 8), P("fsdp", "tensor")),  # A flow's.
        ("score/kernel", (8, 8), P(None, None)),
    ],
)
def test_shardings_follow_the_logical_axes(name, shape, expected):
    assert sharding.of_weight(sharding.abstract_mesh((1, 2, 2)), name, shape).spec == expected


def test_decay_follows_the_table_and_then_flax_s_names():
    decayed = ["embed", "layers/q/kernel", "layers/q/lora_a", "score/kernel"]
    spared = ["norm/scale", "layers/q/bias", "score/bias"]
    spared += ["layers/delta_log_rate", "layers/1/delta_log_rate"]
    assert [name for name in decayed + spared if registry.decays(name)] == decayed


def test_a_family_cannot_give_a_known_name_other_axes():
    table = {"layers/q/kernel": kernel("heads", "hidden", "q.weight")}
    clashing = dataclasses.replace(llama.FAMILY, model_type="clashing", table=table)
    with pytest.raises(grpox.UserError, match="layers/q/kernel of clashing"):
        registry.register_weights(clashing)

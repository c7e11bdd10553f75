"""`grpox check --devices`, on the papers' configs and the published shapes of their models."""

import json

import pytest

import grpox
from grpox.build.plan import build_plan, lower_plan
from grpox.build.settings import training_config
from grpox.cli.main import main
from grpox.planning import gpu_compiler, rates
from grpox.runtime import hardware
from tests import support
from tests.pods.plans import (
    NEWER_FAMILIES,
    QWEN2_1_5B,
    QWEN2_32B,
    QWEN3_4B,
    QWEN3_8B,
    plan_for,
    write_model,
)
from tests.requirements import ROOT

PAPERS = {  # The model's shape, and its billions of parameters.
    "ha_dw_qwen3.py:4B": (QWEN3_4B, 4.02),
    "ha_dw_qwen3.py:8B": (QWEN3_8B, 8.19),
    "rlrr_1_5b.py": (QWEN2_1_5B, 1.78),
    "gdepo_prover_8b.py": (QWEN3_8B, 8.19),
    "dapo_qwen2_5_32b.py": (QWEN2_32B, 32.76),
}


def arguments(paper, folder):
    return str(ROOT / "configs" / "papers" / paper), write_model(PAPERS[paper][0], folder)


def test_every_paper_config_is_listed():
    files = {file.name for file in ROOT.glob("configs/papers/*.py")}
    assert files == {name.split(":")[0] for name in PAPERS}


@pytest.mark.parametrize("devices", ["tpu-v5p:256", "h200:8"])
@pytest.mark.parametrize("paper", [support.slow_unless("rlrr" in name, name) for name in PAPERS])
def test_the_sampler_and_the_train_step_lower(paper, devices, tmp_path):
    config, model = arguments(paper, tmp_path)
    warnings, kind = [], hardware.named(devices)
    plan = build_plan(training_config(config, {"model": model}, None), kind, warnings.append)
    texts = {name: lowered.as_text() for name, lowered in lower_plan(plan, warnings.append).items()}

    assert round(plan.arch.size / 1e9, 2) == PAPERS[paper][1]
    assert list(texts) == ["sampling_weights", "prefill", "decode", "accumulate", "apply"]
    assert all(f"mhlo.num_partitions = {kind.count} " in text for text in texts.values())
    for name in ("decode", "accumulate"):
        assert ("tpu_custom_call" in texts[name]) == (kind.platform == "tpu")
    assert any("cuDNN" in text for text in warnings) == (kind.platform == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_the_newer_families_lower_for_a_tpu_slice(name, tmp_path):
    shape, billions, settings = NEWER_FAMILIES[name]
    plan = plan_for(shape, "tpu-v5p:16", tmp_path, settings)
    texts = {key: lowered.as_text() for key, lowered in lower_plan(plan, pytest.fail).items()}
    assert round(plan.arch.size / 1e9, 2) == billions
    assert all("mhlo.num_partitions = 16 " in text for text in texts.values())
    assert "tpu_custom_call" in texts["accumulate"]


@pytest.mark.slow
def test_check_says_what_to_change_if_a_run_will_not_fit(tmp_path, capsys):
    config, model = arguments("rlrr_1_5b.py", tmp_path)
    assert (
        main(["check", "--config", config, "--model", model, "--devices=tpu-v5e:2", "--json"]) == 0
    )
    out, err = capsys.readouterr()
    plan = json.loads(out)
    # Weights and Adam's two moments in float32, and a bfloat16 copy, over two devices.
    assert plan["gigabytes_per_device"]["state"] == pytest.approx(1.777 * 12 / 2, rel=0.01)
    assert plan["gigabytes_per_device"]["sampling_weights"] == pytest.approx(1.777, rel=0.01)
    assert not plan["fits"] and "use more devices than 2" in err
    assert grpox.check(config, model=str(tmp_path), devices="tpu-v5e:16")["fits"]


@pytest.mark.parametrize(
    ("devices", "settings", "message"),
    [
        ("h100", {}, "KIND:COUNT"),
        ("h100:0", {}, "KIND:COUNT"),
        ("tpu-v5:8", {}, "Did you mean 'tpu-v5"),
        ("h100:8", {}, "data.max_prompt_tokens"),
        ("cuda-24gb:6", {"data.max_prompt_tokens": 8, "mesh.tensor": 4}, "6 devices"),
        ("tpu-v4:8", {"data.max_prompt_tokens": 8, "model.attention": "cudnn"}, "NVIDIA GPU"),
    ],
)
def test_mistakes_are_named(devices, settings, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.check(settings, devices=devices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--compile needs --devices"),
        ("--devices tpu-v4:8", "no compiler for tpu-v4. It knows a100, h100, h200, b200"),
        ("--devices h100:2", 'pip install ".[cuda12]"'),
    ],
)
def test_what_compiling_lacks_is_named(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(gpu_compiler, "has_cuda_plugin", lambda: False)
    assert main(["check", "--compile", "--config.data.max_prompt_tokens=8", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_every_named_gpu_can_be_compiled_for():
    gpus = {kind for kind, (platform, _) in hardware.KINDS.items() if platform == "cuda"}
    assert gpus == set(gpu_compiler.CARDS)


def test_every_named_device_has_rates():
    assert set(hardware.KINDS) == set(rates.PUBLISHED)

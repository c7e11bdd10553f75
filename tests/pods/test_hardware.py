"""What follows from the devices at hand, with mocks in place of accelerators."""

import dataclasses
import json
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from jaxlib import xla_client

import grpox
from grpox.build.devices import scorer_placement
from grpox.build.language import make_decoder
from grpox.config.resolve import read, resolve
from grpox.models import tiny
from grpox.models.score_heads import RankingHead
from grpox.rewards.learned import ScorerRunner
from grpox.rewards.spec import as_reward
from grpox.runtime import gpu_memory, hardware
from tests import support


def attach_gpu(monkeypatch, capability="9.0", stats=None, **attributes):
    """Makes `hardware` see a GPU, while arrays stay on the CPU."""
    gpu = types.SimpleNamespace(
        platform="gpu",
        client=types.SimpleNamespace(platform_version="PJRT C API\ncuda 12090"),
        device_kind="NVIDIA mock",
        compute_capability=capability,
        memory_stats=lambda: stats,
        **attributes,
    )
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [gpu])
        seen = hardware.present()
    monkeypatch.setattr(hardware, "present", lambda: seen)
    return seen


def decoder_and_placement(**model):
    config = resolve(read({"model": model, "mesh": {"data": 1, "fsdp": 1}}))
    arch, devices = (
        tiny.tiny_model(config.model.width, config.model.layers, 0).arch,
        hardware.present(),
    )
    return make_decoder(config, arch, devices), scorer_placement(config, devices)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"stats": {"bytes_limit": 30e9}, "device_memory_bytes_limit": 40e9}, 30e9),
        ({"device_memory_bytes_limit": 80e9}, 40e9),
        ({}, 8e9),
    ],
)
def test_a_gpu_is_never_sized_by_the_hosts_memory(monkeypatch, attributes, expected):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert attach_gpu(monkeypatch, **attributes).bytes == expected


SHARES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("given", "share"), [({}, 0.92), ({SHARES[0]: ".4"}, 0.4), ({SHARES[1]: "0.6"}, 0.6)]
)
def test_jax_takes_the_whole_card_unless_the_user_says_otherwise(monkeypatch, given, share):
    for name in SHARES:
        monkeypatch.setenv(name, given.get(name, ""))
    gpu_memory.claim()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
    assert hardware.named("cuda-100gb:1").bytes == pytest.approx(share * 100e9)


@pytest.mark.parametrize(
    "entry",
    ["import grpox.api", "from grpox.cli.main import main; main(['methods', '--config.seed=1'])"],
)
def test_the_card_is_claimed_before_jax_is_imported(entry):
    script = f"import os, sys; {entry}; print(os.environ[{SHARES[0]!r}], 'jax' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if name not in SHARES}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["0.92", "False"]


@pytest.mark.parametrize(
    ("capability", "kernel"), [("7.0", "xla"), ("7.5", "xla"), ("8.0", "cudnn"), ("10.0", "cudnn")]
)
@pytest.mark.slow
def test_cudnn_is_chosen_from_ampere_on_for_the_policy_and_for_scorers(
    monkeypatch, capability, kernel
):
    scorer = as_reward(str(support.scorer("advantage_model").workdir))
    attach_gpu(monkeypatch, capability)
    decoder, placement = decoder_and_placement(dtype="bfloat16")
    assert decoder.attention == kernel
    assert ScorerRunner(scorer, "judge", placement)._policy.decoder.attention == kernel


def test_cudnn_is_refused_by_name_on_an_older_card(monkeypatch):
    attach_gpu(monkeypatch, "7.5")
    with pytest.raises(grpox.UserError, match="from Ampere on"):
        decoder_and_placement(dtype="bfloat16", attention="cudnn")


@pytest.mark.slow
def test_planning_for_other_gpus_works_beside_an_attached_one(monkeypatch):
    attach_gpu(monkeypatch)
    plan = grpox.check({"data.max_prompt_tokens": 8, "model.layers": 1}, devices="h100:8")
    assert plan["devices"] == {
        "platform": "cuda",
        "kind": "h100",
        "count": 8,
        "jax": jax.__version__,
    }
    assert "accumulate" in plan["lowered"]["cuda"]


def test_the_rankers_matmuls_keep_float32_on_an_accelerator():
    head, states = RankingHead(), np.zeros((2, 3, 8), np.float32)
    traced = jax.jit(head.scores).trace(head.init(8, 0), states, np.ones((2, 3), bool))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert len(matmuls) == 4 and all("[HIGHEST, HIGHEST]" in line for line in matmuls)


def test_train_and_check_name_the_platform(tmp_path, capsys):
    assert grpox.check(support.QUICK)["devices"]["platform"] == "cpu"
    support.train(tmp_path, {"log.quiet": False}, steps=0)
    assert f"Devices: 4 x cpu (cpu, JAX {jax.__version__})" in capsys.readouterr().err


@pytest.mark.parametrize(("asked_for", "warns"), [(None, True), ("cpu", False)])
def test_a_fall_back_to_the_cpu_is_warned_of(monkeypatch, capsys, asked_for, warns):
    config = types.SimpleNamespace(values={"jax_platforms": asked_for})
    present = hardware.present()
    monkeypatch.setattr(hardware, "present", lambda: present)
    monkeypatch.setattr(hardware, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(hardware, "has_cuda_plugin", lambda: True)
    grpox.check(support.QUICK)
    assert ("JAX runs on the CPU, although" in capsys.readouterr().err) == warns


def test_a_resume_on_other_hardware_is_sized_anew(tmp_path, monkeypatch):
    def chosen():
        return json.loads((tmp_path / "config.json").read_text())["chosen"]

    support.train(tmp_path, steps=1)
    roomy = chosen()
    small = dataclasses.replace(hardware.present(), bytes=600_000)
    monkeypatch.setattr(hardware, "present", lambda: small)

    support.train(tmp_path, steps=1)

    assert roomy["batch.microbatch_rows"] == 16 > chosen()["batch.microbatch_rows"]
    assert chosen()["sampler.cache_gigabytes"] < 0.0006 < roomy["sampler.cache_gigabytes"]

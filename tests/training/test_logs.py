import datetime
import json
import os
import struct
import sys
import types
from unittest import mock

import numpy as np
import pytest

from grpox.core.errors import UserError
from grpox.training.logs import Logs, check_wandb
from grpox.training.run_folder import RunFolder
from tests import requirements


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


def logs(folder, resume_step=None, tensorboard=False, wandb_project=None):
    return Logs(
        folder,
        resume_step=resume_step,
        tensorboard=tensorboard,
        wandb_project=wandb_project,
        config={"seed": 1, "api_key": "hunter2"},
    )


def write_steps(log, steps):
    for step in steps:
        metrics = {"eval_reward": step / 8} | ({"loss": 1 / step} if step else {})
        log.write(step, metrics, [{"completion": "a"}] if step else [], [{"set": "test"}])


def test_step_0_is_an_evaluation_but_no_training_step(folder):
    with logs(folder) as log:
        write_steps(log, [0, 1])
        log.write(2, {"loss": 0.5})
        log.sync()
        assert folder.read("metrics") == [
            {"step": 1, "eval_reward": 0.125, "loss": 1.0},
            {"step": 2, "loss": 0.5},
        ]
    assert folder.read("eval_metrics") == [
        {"step": 0, "eval_reward": 0.0},
        {"step": 1, "eval_reward": 0.125},
    ]


@pytest.mark.parametrize("resume_step", [None, 0, 2, 4])
def test_resumed_logs_equal_unbroken_ones(folder, tmp_path, resume_step):
    with logs(RunFolder(tmp_path / "unbroken")) as log:
        write_steps(log, range(7))
    with logs(folder) as log:
        write_steps(log, range(5))
    for path in folder.path.iterdir():
        path.write_bytes(path.read_bytes() + b'{"step": 1, "torn')
    with logs(folder, resume_step) as log:
        write_steps(log, range(0 if resume_step is None else resume_step + 1, 7))
    assert [row["step"] for row in folder.read("metrics")] == [1, 2, 3, 4, 5, 6]
    for path in folder.path.iterdir():
        assert path.read_bytes() == (tmp_path / "unbroken" / path.name).read_bytes()


def test_rows_are_strict_json_whatever_they_hold(folder):
    text = "七 🙂 \u2028 \x85 \x00 \\\ud83d \n"
    row = {"completion": text, "day": datetime.date(2020, 1, 2), "x": np.array([1, np.inf])}
    with logs(folder, tensorboard=True) as log:
        metrics = {"loss": np.float32("nan"), "kl": -np.inf, "big": 1e300, "n": np.int32(3)}
        log.write(np.int64(1), metrics, [row | {"step": "a column", "keys": {(1, 2): {3}}}])

    def only_row(name):
        [line] = (folder.path / name).read_text(encoding="utf-8").splitlines()
        return json.loads(line, parse_constant=pytest.fail)

    assert only_row("metrics.jsonl") == {"step": 1, "loss": None, "kl": None, "big": 1e300, "n": 3}
    assert only_row("completions.jsonl") == {
        "step": 1,
        "completion": text,
        "day": "2020-01-02",
        "x": [1, None],
        "keys": {"(1, 2)": [3]},
    }


def test_a_full_disk_is_explained(folder, monkeypatch):
    with logs(folder) as log:
        monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left")))
        with pytest.raises(UserError, match=r"disk is full.*Free some space"):
            log.sync()


def test_a_write_that_fails_halfway_is_explained_and_resumable(folder):
    resource = requirements.module("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with logs(folder) as log:
        log.write(1, {"loss": 1.0})
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
        try:
            with pytest.raises(UserError, match=r"Cannot write to .*metrics\.jsonl"):
                log.write(2, {"loss": 2.0})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with logs(folder, resume_step=1) as log:
        log.write(2, {"loss": 3.0})
    assert [row["loss"] for row in folder.read("metrics")] == [1.0, 3.0]


def read_events(path):
    """Decodes an event file with tensorboardX's message definitions and checksum."""
    event_pb2 = requirements.module("tensorboardX.proto.event_pb2")
    checksum = requirements.module("tensorboardX.record_writer").masked_crc32c
    with path.open("rb") as file:
        while header := file.read(8):
            assert struct.unpack("<I", file.read(4))[0] == checksum(header)
            data = file.read(struct.unpack("<Q", header)[0])
            assert struct.unpack("<I", file.read(4))[0] == checksum(data)
            yield event_pb2.Event.FromString(data)


def test_tensorboard_gets_scalars_and_a_purge_mark_on_resume(folder):
    with logs(folder, tensorboard=True) as log:
        write_steps(log, [0, 256, 512])
    with logs(folder, resume_step=256, tensorboard=True) as log:
        log.write(257, {"λ" * 100: -2})
    first, second = (list(read_events(path)) for path in sorted(folder.path.glob("*/*tfevents*")))

    def scalars(events):
        return [(e.step, v.tag, v.simple_value) for e in events for v in e.summary.value]

    assert first[0].file_version == second[0].file_version == "brain.Event:2"
    assert scalars(first)[:3] == [
        (0, "eval_reward", 0),
        (256, "eval_reward", 32),
        (256, "loss", 1 / 256),
    ]
    assert (second[1].step, second[1].session_log.status) == (257, second[1].session_log.START)
    assert scalars(second) == [(257, "λ" * 100, -2)]


def test_wandb_keeps_one_run_and_logs_redone_steps(folder, monkeypatch):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for resume_step, steps in [(None, [1, 2]), (1, [2])]:
        with logs(folder, resume_step, wandb_project="p") as log:
            for step in steps:
                log.write(step, {"loss": 0.5})
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"]
    assert second["resume"] == "allow"
    assert first["config"] == {"seed": 1, "api_key": "<redacted>"}
    run = wandb.init.return_value
    assert run.log.call_args_list == [mock.call({"loss": 0.5, "step": s}) for s in (1, 2, 2)]
    run.define_metric.assert_called_with("*", step_metric="step")
    assert run.finish.call_count == 2


def test_wandb_itself_accepts_the_calls_offline(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = requirements.module("wandb")
    try:
        with logs(folder, wandb_project="p") as log:
            log.write(1, {"my_metric": 0.5})
    finally:
        wandb.teardown()
    run_id = (folder.path / "wandb_id").read_text()
    [stored] = folder.path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    assert b"my_metric" in stored.read_bytes()
    assert b"hunter2" not in stored.read_bytes()


@pytest.mark.parametrize("module", [None, types.ModuleType("wandb")])
def test_missing_wandb_names_the_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, "wandb", module)
    with pytest.raises(UserError, match=r'pip install "\.\[wandb\]"'):
        check_wandb()

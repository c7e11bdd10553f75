import json
import re
import subprocess
import sys

import pytest

from grpox.cli.main import main
from tests import support

SMALL = ["--config.model.width=32", "--config.mesh.data=1", "--config.mesh.fsdp=1"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("question,answer\n1+1=,2\n3+4=,007\n")
    (tmp_path / "odd.jsonl").write_text('{"foo": "a", "bar": "b"}\n')
    (tmp_path / "bare.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "typo.py").write_text("def get_config():\n    return {'batch': {'prompt': 2}}\n")
    (tmp_path / "rewards.py").write_text(
        "def raises(completions, **_):\n    return 1 / 0\n\n"
        "def short(completions, **_):\n    return [1.0]\n\n"
        "def graded(completions, **_):\n    return [0.5] * len(completions)\n"
    )


def lines(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--data missing.jsonl", ["missing.jsonl"]),
        ("--data odd.jsonl --reward gsm8k", ["foo", "data.prompt_column"]),
        ("--data bare.jsonl --reward gsm8k", ["answer"]),
        ("--data rows.csv", ["--reward"]),
        ("--data rows.csv --reward gsm8k --config.data.answer_column=gold", ["gold", "answer"]),
        ("--model ./missing --data addition", ["./missing", "hub id"]),
        ("--model . --data addition", ["config.json"]),
        ("--model owner/name", ["--data"]),
        ("--config missing.py", ["missing.py"]),
        ("--config typo.py", ["batch.prompt", "Did you mean 'batch.prompts'"]),
        ("--config.optimiser.learning_rate=1", ["Did you mean 'optimizer'"]),
        ("--config.learning_rate=1", ["'optimizer.learning_rate' or 'warm_start.learning_rate'"]),
        ("--config.batch={'typo':1}", ["batch"]),
        ("--config.batch.prompts=many", ["batch.prompts", "whole number"]),
        ("--config.batch.prompts=0", ["at least 1"]),
        ("--config.model.dtype=float16", ["float32, bfloat16"]),
        ("--config.method.clip.epsilon=0.1", ["eps_low"]),
        ("--config.batch.group_size=1", ["group_size", "2 or more"]),
        ("--method gspo --config.batch.prompts=3", ["4 minibatches", "batch.prompts to 4"]),
        ("--config.mesh.data=3 --config.mesh.fsdp=2", ["4 devices", "mesh.fsdp=4"]),
        ("--config.mesh.tensor=3", ["1, 2, 4"]),
        ("--config.sampler.max_new_tokens=5000", ["context of 4096"]),
        ("--data rows.csv --reward gsm8k --config.sampler.max_new_tokens=4093", ["the limit is 3"]),
        ("--config.sampler.temperature=0", ["eval.temperature"]),
        ("--config.eval.k=9", ["eval.samples"]),
        ("--config.optimizer.name=adamm", ["adamw"]),
        ("--config.optimizer.options.beta=1", ["beta"]),
        ("--config.optimizer.options.b2=high", ["b2"]),
        ("--config.mesh.data=3", ["4 devices"]),
        ("--config.warm_start.max_tokens=1", ["warm_start.max_tokens"]),
        ("--method grpoo", ["Did you mean 'grpo'"]),
        ("--method dapo+gspo", ["dapo", "gspo"]),
        ("--method gdepo --reward exact_match --reward rewards.py:graded", ["graded|quality"]),
        ("--method ha_dw --reward rewards.py:graded", ["Correctness"]),
        ("--reward rewards.py:raises", ["raises", "ZeroDivisionError", "line 2"]),
        ("--reward rewards.py:short", ["short"]),
        ("--reward rewards.py:absent", ["absent", "raises"]),
    ],
)
def test_mistakes_stop_before_training_with_cause_and_way_out(arguments, words, capsys, tmp_path):
    assert main(["train", "--workdir", "run", *arguments.split()]) == 2
    message = capsys.readouterr().err
    assert all(re.search(word, message) for word in words), message
    assert not (tmp_path / "run").exists()


def test_a_hub_model_that_cannot_be_fetched_is_named(capsys, monkeypatch):
    def refuse(*_, **__):
        raise OSError("404 Client Error")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    assert main(["check", "--model", "owner/name", "--data", "addition"]) == 2
    assert "owner/name" in capsys.readouterr().err


def test_check_shows_the_run_and_writes_nothing(capsys, tmp_path):
    arguments = ["check", "--data", "rows.csv", "--reward", "exact_match", "--workdir", "run"]
    assert main([*arguments, "--config.prompt.template", "Q: {question}", "--json"]) == 0
    (found,) = lines(capsys)
    assert found["first_prompt"] == "Q: 1+1=" and found["prompt_tokens"]["max"] == 7
    assert found["mesh"] == {"data": 1, "fsdp": 4, "tensor": 1}
    assert found["gigabytes_per_device"]["peak"] > 0
    assert not (tmp_path / "run").exists()


def test_check_says_what_is_trained_how_fast_and_where(capsys):
    arguments = ["check", "--data", "rows.csv", "--reward", "exact_match", *SMALL]
    adapter = ["--config.model.lora_rank=2", "--config.model.lora_targets=['q_proj']"]
    assert main([*arguments, *adapter]) == 0
    text = capsys.readouterr().out
    assert re.search(r"Parameters: +256 trainable of \d", text)  # 2 layers x 2 x 32 x rank 2.
    assert "adamw, learning rate 0.0003, linear schedule" in text
    assert re.search("Duration: +400 steps, after 60 supervised steps of warm start", text)
    assert re.search(r"\n +clip: eps_low=0.2", text)
    assert re.search("Platform: +CPU, 4 x cpu", text) and text.endswith("\n1+1=\n")


@pytest.mark.parametrize(
    ("flags", "steps"), [([], 3), (["--steps=2"], 2), (["--config.epochs=10"], 5)]
)
def test_a_length_in_the_flags_replaces_the_epochs_of_the_file(flags, steps, tmp_path, capsys):
    settings = {"data": "rows.csv", "reward": "exact_match", "batch.prompts": 4, "epochs": 6}
    (tmp_path / "long.py").write_text(f"def get_config():\n    return {settings}\n")
    assert main(["check", "--config=long.py", *SMALL, *flags, "--json"]) == 0
    assert lines(capsys)[0]["duration"]["steps"] == steps


def test_data_prints_rows_as_training_sees_them(capsys):
    assert main(["data", "rows.csv"]) == 0
    assert [(row["prompt"], row["answer"]) for row in lines(capsys)] == [
        ("1+1=", "2"),
        ("3+4=", "007"),
    ]


def test_score_prints_a_reward_per_row(capsys, tmp_path):
    (tmp_path / "done.csv").write_text("completion,answer\n#### 7,7\n#### 8,7\n,7\n")
    assert main(["score", "done.csv", "--reward", "gsm8k,weight=2"]) == 0
    assert [row["reward"] for row in lines(capsys)] == [2, 0, 0]


def test_explain_takes_settings(capsys):
    assert (
        main(
            [
                "explain",
                "grpo",
                "--rewards",
                "1,0,0,0",
                "--json",
                "--config.method.advantage.scale=none",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["advantages"] == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.slow
def test_train_eval_export_and_report(capsys, tmp_path):
    short = [
        "--steps",
        "2",
        "--config.warm_start.steps=0",
        "--config.eval.limit=4",
        "--noconfig.log.tensorboard",
    ]
    assert (
        main(
            [
                "train",
                "--workdir",
                "run",
                *SMALL,
                *short,
                "--config.prompt.prefill=1",
                "--config.seed=3",
                "--profile",
            ]
        )
        == 0
    )
    assert "Held-out accuracy" in capsys.readouterr().out
    assert (
        list((tmp_path / "run" / "profile").rglob("*.xplane.pb"))
        and not (tmp_path / "run/tensorboard").exists()
    )

    assert main(["eval", "--model", "run", "--json", "--output", "all.jsonl", *SMALL[1:]]) == 0
    logged = json.loads((tmp_path / "run" / "eval_metrics.jsonl").read_text().splitlines()[-1])
    assert lines(capsys)[0]["eval_test/entropy"] == pytest.approx(logged["eval_test/entropy"])
    rows = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert len(rows) == 32 and all(row["completion"].startswith("1") for row in rows)

    assert main(["export", "run:best", "out"]) == 0
    assert main(["export", "run", "out"]) == 2
    capsys.readouterr()
    other = ["--data", "rows.csv", "--reward", "exact_match", "--config.eval.samples=8"]
    other += ["--config.sampler.max_new_tokens=4", "--config.prompt.prefill=", "--config.seed=3"]
    other += ["--config.batch.prompts=8"]  # It sets the engine's shapes, and so the rounding.
    for model in ("out", "run:best"):
        assert main(["eval", "--model", model, *other, *SMALL[1:], "--json"]) == 0
    exported, original = lines(capsys)
    assert exported["eval_test/entropy"] == original["eval_test/entropy"]
    assert main(["eval", "--model", "out", *other, *SMALL[1:]]) == 0
    assert "test/pass@8: " in capsys.readouterr().out
    (tmp_path / "run" / "report.html").unlink()
    assert main(["report", "run"]) == 0 and (tmp_path / "run" / "report.html").exists()


@pytest.mark.slow
def test_a_mistake_exits_with_2_and_no_traceback():
    result = support.run_command("train", "--config.stepz=1")
    assert result.returncode == 2 and "Traceback" not in result.stderr


def test_help_and_import_load_nothing_heavy():
    code = "import sys, grpox.cli.main as m; m.arguments.make_parser(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "grpox" in loaded and not {"jax", "numpy", "transformers", "torch"} & set(loaded)

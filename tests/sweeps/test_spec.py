"""Reading a sweep, and the mistakes that are found before anything trains."""

import pytest

import grpox
from grpox.config.sweep import read_sweep
from tests import support


def test_grids_names_pairs_and_searches(tmp_path):
    (tmp_path / "base.py").write_text("def get_config(n):\n    return {'steps': int(n), 'seed': 7}")
    arms = {
        "plain": {},
        "dapo": "dapo",
        "h": {
            "method": "dapo+ha_dw",
            "against": "dapo",
            "grid": {"method.ha_dw.scale": [1, 2], "batch.group_size": [4]},
        },
        "fixed": {"optimizer.learning_rate": 0.5},
    }
    sweep = {"base": "base.py:9", "arms": arms, "seeds": 3, "learning_rates": [0.2, 0.1]}
    (tmp_path / "sweep.py").write_text(f"def get_sweep():\n    return {sweep!r}")
    spec = read_sweep(tmp_path / "sweep.py", {"seed": 8})

    assert spec.seeds == (0, 1, 2)
    assert [(arm.name, arm.against, arm.learning_rates) for arm in spec.arms] == [
        ("plain", None, (0.1, 0.2)),
        ("dapo", "plain", (0.1, 0.2)),
        ("h,scale=1,group_size=4", "dapo", (0.1, 0.2)),
        ("h,scale=2,group_size=4", "dapo", (0.1, 0.2)),
        ("fixed", "plain", ()),
    ]
    method = {"name": "dapo+ha_dw", "ha_dw": {"scale": 2}}
    expected = {"steps": 9, "seed": 8, "method": method, "batch": {"group_size": 4}}
    assert spec.arms[3].settings == expected


FILES = {"data": support.ROWS, "reward": "exact_match", "eval.data": support.ROWS[:2]}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "needs `arms`"),
        ({"arm": ["grpo"]}, "Did you mean 'arms'"),
        ({"arms": ["grpo", "GRPO"]}, "Two arms"),
        ({"arms": ["grpo", "dapoo"]}, "Arm 'dapoo'.*Did you mean"),
        ({"arms": {"a": {"batch.promts": 2}}}, "Arm 'a'.*batch.prompts"),
        ({"arms": {"a": {"seed": 2}}}, "must share"),
        ({"arms": {"a": {"against": "b"}}}, "Unknown arm 'b'"),
        ({"arms": {"a": {"grid": {"steps": 3}}}}, "list of values"),
        ({"arms": ["grpo"], "seeds": [1, 1]}, "none twice"),
        ({"arms": ["grpo"], "seeds": 10**12}, "at most 10,000"),
        ({"arms": ["grpo"], "seeds": [1000], "learning_rates": [1]}, "search_seed"),
        ({"arms": ["grpo"], "search_seed": 7, "search_seeds": 2}, "not both"),
        ({"arms": ["grpo"], "search_seeds": 0}, "1 to 10,000"),
        ({"arms": ["grpo"], "metric": "pass@7"}, "Set eval.samples to 7"),
        ({"arms": ["grpo"], "metric": "eval_hard/pass@1"}, "Unknown evaluation set"),
        ({"arms": ["grpo"], "metric": "entropy"}, "which way"),
        ({"arms": ["grpo"], "detect": 0.1, "seeds": 2}, "at least 3"),
        ({"arms": ["grpo"], "detect": 0.1, "max_seeds": 4}, "there are 5"),
        ({"arms": ["grpo"], "detect": 0.1, "max_seeds": 10**12}, "at most 10,000"),
        ({"arms": ["grpo"], "max_seeds": 9}, "that `detect` adds"),
        ({"arms": ["grpo"], "base": {"data": support.ROWS}}, "Give eval.data"),
        ({"arms": ["grpo"], "base": FILES, "learning_rates": [1]}, "Add `validation`"),
        (
            {"arms": ["grpo"], "base": FILES, "learning_rates": 1, "validation": support.ROWS[:2]},
            "on the test prompts",
        ),
        ({"arms": ["grpo"], "base": {"eval.split": "validation"}, "learning_rates": 1}, "test pr"),
    ],
)
def test_mistakes_are_named_and_write_nothing(spec, message, tmp_path):
    with pytest.raises(grpox.UserError, match=message):
        grpox.sweep(spec, workdir=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_one_file_under_two_names_cannot_be_both_validation_and_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.jsonl").write_text('{"prompt": "1", "answer": "1"}')
    spec = {"arms": ["grpo"], "base": FILES | {"eval.data": "test.jsonl"}, "learning_rates": [1]}
    with pytest.raises(grpox.UserError, match="on the test prompts"):
        grpox.sweep(spec | {"validation": tmp_path / "test.jsonl"}, workdir="sweep")


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(grpox.UserError, match="is not empty"):
        grpox.sweep({"arms": ["grpo"]}, workdir=tmp_path)

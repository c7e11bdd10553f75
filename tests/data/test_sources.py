import json
import sys
import types

import pyarrow
import pytest

from grpox.core.errors import UserError
from grpox.data.preferences import load_preferences
from grpox.data.sources import example_from_row, load_examples
from tests import requirements

ROWS = [{"question": "1+1?", "answer": "2"}, {"question": "2+2?", "answer": "4"}]


def test_only_a_prompt_column_is_plain_text():
    rows = [{"prompt": "a"}, {"problem": "b"}, "c", {"prompt": [{"role": "User", "content": "d"}]}]
    examples = load_examples(rows)
    assert [example.is_question for example in examples] == [False, True, True, False]
    assert examples[-1].prompt == [{"role": "user", "content": "d"}]
    assert [example.prompt for example in examples[1:3]] == ["b", "c"]


def test_answer_outranks_solution_and_other_columns_are_untouched():
    tags = {"x", "y"}
    (example,) = load_examples([{"prompt": "p", "solution": "long", "Answer": 4, "tags": tags}])
    assert example.answer == "4"
    assert example.columns == {"solution": "long", "Answer": 4, "answer": 4, "tags": tags}


@pytest.mark.parametrize(
    ("load", "row"),
    [
        (
            load_examples,
            {"prompt": [{"role": role, "content": "a"} for role in ("system", "user")]},
        ),
        (load_examples, {"prompt": "p", "reward_model": {"ground_truth": ["a", "b"]}}),
        (load_examples, {"prompt": "p", "answer": [1, 2]}),
        (load_preferences, {"prompt": "p", "completions": ["a", "b"], "ranks": [2, 1]}),
    ],
)
def test_the_records_of_a_data_frame_read_as_plain_rows(load, row):
    requirements.module("pandas")
    found, plain = (
        load(pyarrow.Table.from_pylist([row]).to_pandas().to_dict("records")),
        load([row]),
    )
    assert found.fingerprint == plain.fingerprint
    assert repr((found[0].prompt, found[0].answer)) == repr((plain[0].prompt, plain[0].answer))


def test_rows_without_a_prompt():
    example = example_from_row({"completion": "4", "answer": 4}, "here", prompt_required=False)
    assert (example.prompt, example.answer, example.columns["completion"]) == ("", "4", "4")


def test_missing_answers_are_noted():
    (note,) = load_examples([*ROWS, {"question": "q", "answer": float("nan")}]).notes
    assert note == "1 of 3 rows have no answer; the first is the list, row 3."


def test_fingerprint_follows_content_only(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    (tmp_path / "b.csv").write_text("answer,question\n2,1+1?\n4,2+2?\n")
    same = {load_examples(x).fingerprint for x in (tmp_path / "a.json", tmp_path / "b.csv", ROWS)}
    others = [ROWS[::-1], ROWS[:1], [ROWS[0], {**ROWS[1], "level": 1}]]
    assert len(same) == 1
    assert len(same | {load_examples(rows).fingerprint for rows in others}) == 4


def test_gsm8k_as_it_stands():
    examples = load_examples(requirements.gsm8k("test.jsonl"))
    assert (len(examples), examples.default_rewards) == (1319, ("gsm8k",))
    assert examples[0].answer.startswith("Janet sells")
    assert examples[0].answer.endswith("#### 18")
    assert load_examples(ROWS).default_rewards == ()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("adition", "Did you mean 'addition'"),
        ("data/train.jsonl", "no file data/train.jsonl"),
        ("addition:3-1", "from 1 to 12"),
        ([], "no rows"),
        ([7], "row 1: a row must be"),
        ([{"prompt": ["a"]}], "must be a message"),
        (iter(ROWS), r"try list\(data\)"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(UserError, match=message):
        load_examples(source)


def test_a_named_column_must_exist():
    with pytest.raises(UserError, match=r"'gold'.*'question'.*--config.data.answer_column"):
        load_examples(ROWS, answer_column="gold")


def test_datasets_objects_and_folders(tmp_path):
    datasets = requirements.module("datasets")
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[1:])
    )
    splits.save_to_disk(tmp_path)
    assert [example.answer for example in load_examples(splits["train"])] == ["2", "4"]
    for source in (splits, tmp_path):
        assert [example.prompt for example in load_examples(source, split="test")] == ["2+2?"]
    with pytest.raises(UserError, match="Unknown split 'dev'"):
        load_examples(splits, split="dev")


def test_a_folder_of_split_files_keeps_spelling(tmp_path):
    (tmp_path / "train.csv").write_text("question,answer\na,007\n")
    (tmp_path / "test.csv").write_text("question,answer\nb,1e3\n")
    assert [load_examples(tmp_path, split=s)[0].answer for s in ("train", "test")] == ["007", "1e3"]


def test_a_hub_data_set_is_loaded_at_the_recorded_commit(monkeypatch):
    calls = []

    def load_dataset(*arguments, **options):
        calls.append((arguments, options))
        return ROWS

    hub = types.SimpleNamespace(dataset_info=lambda *_, **__: types.SimpleNamespace(sha="abc"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    examples = load_examples("owner/sums:main", split="test")
    assert calls == [(("owner/sums", "main"), {"split": "test", "revision": "abc"})]
    assert (examples.revision, examples[1].answer) == ("abc", "4")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r'pip install "\.\[datasets\]"'):
        load_examples("owner/sums")

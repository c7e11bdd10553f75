"""What a probe folder keeps, and when a kept run is reused."""

import functools
import math

import pytest

import grpox
from grpox.probes.fingerprint import fingerprint
from grpox.probes.folder import ProbeFolder, read_trial
from grpox.runtime.user_code import load_object


def scaled(completions, factor):
    return [factor * len(text) for text in completions]


@pytest.mark.parametrize("edited", ["mine.py", "helper.py", "rows.jsonl"])
@pytest.mark.parametrize("find", [str, load_object])
def test_editing_any_file_behind_the_settings_changes_the_hash(edited, find, tmp_path):
    (tmp_path / "mine.py").write_text("from helper import SIZE\ndef reward(): return SIZE\n")
    (tmp_path / "helper.py").write_text("SIZE = 1\n")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    settings = {"reward": [find(f"{tmp_path}/mine.py:reward")], "data": tmp_path / "rows.jsonl"}
    before = fingerprint(settings)
    (tmp_path / "unrelated.py").write_text("")
    assert fingerprint(settings) == before
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\n")
    assert fingerprint(settings) != before


@pytest.mark.parametrize(
    ("line", "helper"),
    [
        ("from . import helper", "helper.py"),
        ("from .helper import SIZE", "helper.py"),
        ("from utils.sizes import SIZE", "utils/sizes.py"),
        ("import json, utils", "utils/__init__.py"),
    ],
)
def test_every_form_of_import_is_followed(line, helper, tmp_path):
    (tmp_path / "mine.py").write_text(line)
    (tmp_path / "utils").mkdir()
    hashes = set()
    for size in (1, 2):
        (tmp_path / helper).write_text(f"SIZE = {size}")
        hashes.add(fingerprint({"method": f"{tmp_path}/mine.py:MINE"}))
    assert len(hashes) == 2


def test_code_that_is_older_than_its_file_is_not_taken_for_the_new_code(tmp_path):
    loaded = []
    for size in ("1", "20"):
        (tmp_path / "mine.py").write_text(f"class Mine:\n    def size(self): return {size}\n")
        loaded.append(load_object(f"{tmp_path}/mine.py:Mine"))
    old, new = (fingerprint({"method": part}) for part in loaded)
    assert old != new == fingerprint({"method": loaded[1], "log": {"quiet": True}})


def test_values_that_a_function_carries_count_and_unreadable_code_is_never_reused():
    def closure(factor):
        return lambda completions: scaled(completions, factor)

    def default(factor):
        return lambda completions, factor=factor: scaled(completions, factor)

    for make in (closure, default, lambda factor: functools.partial(scaled, factor=factor)):
        first, again, other = (fingerprint({"reward": make(factor)}) for factor in (1, 1, 2))
        assert first == again != other
    typed = eval("lambda: 0")
    assert fingerprint({"reward": typed}) != fingerprint({"reward": typed})


def test_format_1_opens(tmp_path):
    (tmp_path / "probes.json").write_text('{"format_version": 1}')
    file = tmp_path / "runs/abc/rate_0.0003_seed_7.json"
    file.parent.mkdir(parents=True)
    file.write_text('{"evaluations": [{"eval_x": null}, {"eval_x": 0.5}], "seconds": 2.0}')
    folder = ProbeFolder(tmp_path)
    folder.claim()
    first, last = read_trial(folder.trial("abc", 3e-4, 7)).curve("eval_x")
    assert math.isnan(first) and last == 0.5


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("probes.json", '{"format_version": 2}', "format 2"),
        ("probes.json", '{"form', "probes.json is damaged"),
        ("notes.txt", "mine", "neither a probe folder nor empty"),
    ],
)
def test_another_folder_is_refused_and_left_as_it_is(file, content, message, tmp_path):
    (tmp_path / file).write_text(content)
    with pytest.raises(grpox.UserError, match=message):
        ProbeFolder(tmp_path).claim()
    assert (tmp_path / file).read_text() == content

import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpox.core.errors import UserError
from grpox.data.readers import json_rows
from grpox.data.readers.files import read_lines
from grpox.data.sources import example_from_row, load_examples, read_rows

PAIRS = [("Zoë, 3 + 4?", "007"), ("Half", "1/2"), ("Many", "1e3")]
CSV = 'question,answer\n"Zoë, 3 + 4?",007\nHalf,1/2\nMany,1e3\n'
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(folder, name, data):
    path = folder / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def pairs(path, **options):
    return [(example.prompt, example.answer) for example in load_examples(path, **options)]


SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "header case": lambda text: text.replace("question", "Question").replace("answer", "ANSWER "),
    "other names": lambda text: text.replace("question", "problem").replace("answer", "solution"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)], ids=["csv", "json"]
)
def test_ways_of_saving(tmp_path, saving, name, text):
    assert pairs(write(tmp_path, name, SAVINGS[saving](text))) == PAIRS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Question;Ground Truth\nZoë, 3 + 4?;007\nHalf;1/2\nMany;1e3\n;\n"),
        ("a.csv", "question\tanswer\nZoë, 3 + 4?\t007\nHalf\t1/2\nMany\t1e3\n"),
        ("a.csv", 'question, answer\n"Zoë, 3 + 4?", 007\nHalf, 1/2\nMany, 1e3\n'),
        ("a.csv", "Problem,\nMade on,Monday\n\n" + CSV),
        ("a.csv", CSV.replace("Half", "question,answer\nHalf")),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("no_suffix", JSONL),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.json", json.dumps(ROWS, indent=2).replace("}\n]", "},\n]")),
        ("a.json", json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:])),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", JSONL.replace("\n", "")),
        ("a.jsonl", JSONL.replace("\n", ",\n\ufeff") + "\x1a"),
    ],
)
def test_layouts_of_text(tmp_path, name, text):
    assert pairs(write(tmp_path, name, text)) == PAIRS


def test_guesses_are_reported(tmp_path, caplog):
    path = write(tmp_path, "a.csv", ("Quiz\n" + CSV).encode("cp1252"))
    assert [origin for origin, _ in read_rows(path)] == [f"{path}, line {n}" for n in (3, 4, 5)]
    assert "Windows-1252" in caplog.text
    assert "line 2 is the header" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "£", "€", "café", "£5", "5 €", "A café: £5 or €6?"])
def test_one_line_in_each_encoding(tmp_path, caplog, text, encoding):
    row = json.dumps({"question": text}, ensure_ascii=False)
    assert read_lines(write(tmp_path, "a.txt", text.encode(encoding))) == [text]
    assert pairs(write(tmp_path, "a.jsonl", row.encode(encoding))) == [(text, None)]
    assert pairs(write(tmp_path, "a.csv", f"question\n{text}".encode(encoding))) == [(text, None)]
    assert caplog.text.count("Windows-1252") == (3 if encoding == "cp1252" else 0)


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ("prompt\nСколько".encode("cp1251"), "Ñêîëüêî"),
        ("prompt\nZoë\n".encode() + "é?".encode("cp1252"), "ZoÃ«"),
    ],
)
def test_the_warning_shows_text_that_is_not_really_windows_1252(tmp_path, caplog, data, shown):
    load_examples(write(tmp_path, "a.csv", data))
    assert f"line 2 has {shown!r}" in caplog.text


@pytest.mark.parametrize("last", ["Total,12", "TOTAL:,12", "Grand Total,", "Sum,1\n,\n"])
def test_a_last_row_of_totals_gives_a_warning(tmp_path, caplog, last):
    assert pairs(write(tmp_path, "a.csv", CSV + last))[:3] == PAIRS
    assert "line 5: the last row is labelled" in caplog.text


def test_totals_are_named_even_if_their_row_is_refused(tmp_path, caplog):
    with pytest.raises(UserError, match="line 3: 'question' is empty"):
        load_examples(write(tmp_path, "a.csv", "id,question,answer\n1,a,2\nTotal,,2\n"))
    assert "line 3: the last row is labelled 'Total'" in caplog.text


@pytest.mark.parametrize(
    "last", ["Total of 3 and 4?,7", "Total,1\nNext,2", "A word for sum?,total"]
)
def test_other_rows_about_totals_give_no_warning(tmp_path, caplog, last):
    load_examples(write(tmp_path, "a.csv", CSV + last))
    assert not caplog.text


@pytest.mark.parametrize(
    ("answer", "doubt"),
    [
        ("#DIV/0!", "spreadsheet's error"),
        ("#N/A", "spreadsheet's error"),
        ("1250,5", "decimal comma"),
        ("1.250,50", "decimal comma"),
        ("(5)", "negative number"),
        ("5-", "negative number"),
    ],
)
def test_a_doubtful_answer_is_kept_and_warned_of_once(tmp_path, caplog, answer, doubt):
    rows = [("a", "1,250"), ("b", "(1,2)"), ("c", answer), ("d", answer)]
    text = "question;answer;notes\n" + "".join(f"{q};{a};#REF!\n" for q, a in rows)
    assert pairs(write(tmp_path, "a.csv", text)) == rows
    (warning,) = caplog.messages
    assert f"line 4: {answer!r}" in warning and doubt in warning


def test_columns_with_other_names(tmp_path):
    path = write(tmp_path, "a.csv", "Quiz\nTask Text;Gold\n1+1;2\n")
    assert pairs(path, prompt_column="task text", answer_column="gold") == [("1+1", "2")]
    assert [row for _, row in read_rows(path)] == [{"Task Text": "1+1", "Gold": "2"}]


@pytest.mark.parametrize("number", ["1e3", "2.50", "27.0", "12", "-0.10", "1234567890123456789012"])
def test_json_numbers_keep_their_spelling(tmp_path, number):
    path = write(tmp_path, "a.jsonl", f'{{"prompt": "p", "answer": {number}, "weight": 0.50}}')
    assert pairs(path) == [("p", number)]
    assert load_examples(path)[0].columns["weight"] == 0.5
    origin, row = next(read_rows(path))
    assert example_from_row(row, origin).answer == number


@pytest.mark.parametrize("piece", [1, 5, 1000])
def test_an_array_has_the_same_values_as_json_lines(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(json_rows, "_PIECE", piece)
    numbers = ["1e3", "2.50", "1e-05", "NaN", "1234567890123456789012"]
    lines = [f'{{"prompt": "NaN, ]", "x": -Infinity, "answer": {number}}}' for number in numbers]
    expected = [("NaN, ]", None if number == "NaN" else number) for number in numbers]
    assert pairs(write(tmp_path, "a.json", "[" + ",\n".join(lines) + "]")) == expected
    assert pairs(write(tmp_path, "a.jsonl", "\n".join(lines))) == expected


BAD = {
    "broken json": ("a.jsonl", JSONL + '\n{"question": }\n', "line 5: not valid JSON"),
    "cut-off row": ("a.jsonl", JSONL + '{"question": "ab', "line 4: not valid JSON"),
    "cut-off array": ("a.json", json.dumps(ROWS)[:-1], "never closed"),
    "not a row": ("a.jsonl", JSONL + "7\n", "line 4: a row must be"),
    "key twice": ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt'"),
    "no prompt": ("a.jsonl", JSONL + '{"q": "a"}', "line 4: .*'q'.*--config.data.prompt_column"),
    "two prompts": ("a.csv", "question,problem\na,b", "line 2: either"),
    "half a character": ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: .*half of a character"),
    "deep": ("a.jsonl", '{"a":' + "[" * 100 + "]" * 100 + "}", "line 1: nested deeper"),
    "very deep": ("a.jsonl", '{"a":' + "[" * 100_000, "line 1: nested deeper"),
    "extra cell": ("a.csv", CSV + "a,1,000\n", "line 5: the row has 3 cells"),
    "missing cell": ("a.csv", CSV + "a\n", "line 5: the row has 1 cells"),
    "open quote": ("a.csv", CSV + '"a,1\nb,2\n', "line 5: a quote"),
    "empty prompt": ("a.csv", CSV + ",1\n", "line 5: 'question' is empty"),
    "column twice": ("a.csv", "prompt,Answer,answer\na,1,2", "line 1: 2 columns"),
    "utf-32": ("a.csv", CSV.encode("utf-32"), "not text in UTF-8, UTF-16 or Windows-1252"),
    "broken row in an array": (
        "a.json",
        '[\n{"prompt": "a"},\n{\n"prompt" "b"}]',
        "line 3: .*line 4",
    ),
    "no comma": ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}\n]', "line 3: not valid JSON"),
    "lists for rows": ("a.json", '[\n["a", 1]\n]', "line 2: a row must be"),
    "key twice in an array": ("a.json", '[\n{"a": 1, "a": 2}]', "line 2, row 1: the key 'a'"),
    "first half in an array": ("a.json", '[\n"\\ud83d"]', "line 2.*half of a character"),
    "second half in an array": ("a.json", '[\n"\\ude00"]', "line 2.*half of a character"),
    "fenced": ("a.json", f"```json\n{JSONL}```\n", "Markdown fence"),
    "empty": ("a.csv", "", "has no rows"),
    "cut-off gzip": ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
    "not parquet": ("a.parquet", "PAR1 nothing", "cannot be read as Parquet"),
    "workbook": ("a.xlsx", b"PK\x03\x04...", "save the sheet as CSV"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_files_name_file_line_and_cause(tmp_path, case):
    name, data, message = BAD[case]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_examples(write(tmp_path, name, data))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"prompt": "'), ("a.csv", "prompt\n")])
def test_a_huge_row_is_refused(tmp_path, name, start):
    path = write(tmp_path, name, gzip.compress(start.encode() + b"a" * 33_000_000, 1))
    with pytest.raises(UserError, match=r"line 2: .*32,000,000"):
        load_examples(path)


def test_a_large_file_is_not_held_whole(tmp_path):
    path = write(tmp_path, "a.json", json.dumps([{"prompt": "a" * 10_000}] * 3000))
    tracemalloc.start()
    examples = load_examples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert examples[2999].prompt == "a" * 10_000
    assert peak < path.stat().st_size / 3


def test_verl_parquet(tmp_path):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "2+2?"}],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 0, "answer": "2+2=4\n#### 4"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (example,) = load_examples(tmp_path / "a.parquet")
    assert (example.prompt, example.answer) == (row.pop("prompt"), "4")
    assert example.columns == row


def test_parquet_types(tmp_path):
    columns = {
        "question": ["q"],
        "answer": pyarrow.array([0.1], pyarrow.float32()),
        "price": [decimal.Decimal("2.50")],
        "day": [datetime.date(2024, 1, 2)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [("q", "0.1")]
    assert pairs(tmp_path / "a.parquet", answer_column="price") == [("q", "2.50")]
    assert load_examples(tmp_path / "a.parquet")[0].columns["day"] == "2024-01-02"


def test_messages_in_a_table_cell(tmp_path):
    path = write(tmp_path, "a.tsv", "prompt\tanswer\n[{'role': 'user', 'content': 'Hi'}]\t1\n")
    assert pairs(path) == [([{"role": "user", "content": "Hi"}], "1")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Name;HEADER;Formal Statement\nt;open Nat;theorem t : 1 = 1 := by\n"),
        ("a.jsonl", '{"Header": "open Nat", "Formal_Statement": "theorem t : 1 = 1 := by"}'),
    ],
)
def test_theorem_columns_in_any_case(tmp_path, name, text):
    examples = load_examples(write(tmp_path, name, text))
    assert "open Nat\n\ntheorem t : 1 = 1 := by" in examples[0].prompt
    assert examples[0].columns["header"] == "open Nat" and examples.default_rewards == ("lean",)
    with pytest.raises(UserError, match=r"line \d: 'formal_statement' is empty"):
        load_examples(write(tmp_path, name, text.replace("theorem t : 1 = 1 := by", "")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_lines_of_text(tmp_path, encoding):
    path = write(tmp_path, "a.txt", "Mind the café. \r\n\r\nCarry.\r\n".encode(encoding))
    assert read_lines(path) == ["Mind the café.", "Carry."]


# A Windows-1252 file with over 1% of other control characters is not taken for text.
CONTROLS = [chr(code) for code in range(32) if chr(code) not in "\t\n"]
CHARACTERS = st.sampled_from(',;\t|"\n\\{[') | st.characters(
    codec="utf-8", exclude_characters=[*CONTROLS, "\ufeff"]
)
CELLS = st.text(CHARACTERS, min_size=1, max_size=12).filter(str.strip)
TABLES = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@seeded
@given(TABLES, st.sampled_from(",;\t|"), ENCODINGS)
@pytest.mark.slow
def test_any_table_comes_back(tmp_path_factory, table, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("question", "answer"), *table])
    path = write(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue().encode(encoding))
    assert pairs(path) == table


@seeded
@given(TABLES, st.booleans(), st.booleans(), ENCODINGS, st.integers(1, 40))
def test_any_json_comes_back_wherever_a_chunk_ends(
    tmp_path_factory, table, array, escape, encoding, chunk
):
    rows = [{"question": q, "answer": a, "more": [-1.5e-7, None, False]} for q, a in table]
    lines = [json.dumps(row, ensure_ascii=escape) for row in rows]
    text = "[" + ",\n".join(lines) + "]" if array else "\n".join(lines)
    path = write(tmp_path_factory.getbasetemp(), "any.json", text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_PIECE", chunk)
        origins, found = zip(*read_rows(path), strict=True)
    assert list(found) == rows
    assert all(f", line {n}" in origin for n, origin in enumerate(origins, 1))


@seeded
@given(st.sampled_from([("x.csv", CSV), ("x.jsonl", JSONL)]), st.integers(0, 120), st.binary())
def test_damage_gives_rows_or_a_message(tmp_path_factory, sample, position, junk):
    name, data = sample[0], sample[1].encode()
    path = write(tmp_path_factory.getbasetemp(), name, data[:position] + junk + data[position:])
    try:
        assert len(load_examples(path)) >= 1
    except UserError as error:
        assert name in str(error)


@seeded
@given(
    st.integers(0, 200),
    st.integers(0, 3),
    st.text('{}[],:"\\\n 1eN', max_size=3),
    st.integers(1, 60),
)
def test_a_damaged_array_is_read_as_python_reads_it_or_names_a_line(
    tmp_path_factory, position, removed, junk, piece
):
    text = json.dumps(ROWS, indent=1)
    text = text[:position] + junk + text[position + removed :]
    path = write(tmp_path_factory.getbasetemp(), "damaged.json", text)
    try:
        expected = json.loads(text)
    except ValueError:
        expected = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_PIECE", piece)
        try:
            rows = [row for _, row in read_rows(path)]
        except UserError as error:
            assert expected is None and "damaged.json, line " in str(error)
        else:
            assert len(rows) >= len(ROWS) and expected in (None, rows)

"""`grpox sample` and `grpox.sample`."""

import io
import json
import sys

import pytest

import grpox
from grpox.build.sampler import Sampler
from grpox.cli.main import main
from tests import support

ONE_DEVICE = ["--config.mesh.data=1", "--config.mesh.fsdp=1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    prompt = {"prompt.template": "Q: {question}", "prompt.prefill": "A"}
    return str(support.train(tmp_path_factory.mktemp("run"), prompt, steps=1).workdir)


@pytest.mark.slow
def test_a_run_answers_greedily_as_its_evaluation_does(run, capsys):
    flags = ["--model", run, *ONE_DEVICE, "--config.sampler.temperature=0"]
    assert main(["sample", *flags, "7+49="]) == 0
    settings = {"mesh": support.QUICK["mesh"], "eval": {"temperature": 0}}
    _, evaluated = grpox.evaluate(model=run, data=support.ROWS, reward="exact_match", **settings)
    expected = evaluated[2]["completion"]
    assert expected.startswith("A") and len(expected) > 1
    assert capsys.readouterr().out == f"{expected}\n"


def test_a_file_gives_json_lines_in_order_that_follow_from_the_seed(run, capsys, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in support.ROWS))
    flags = ["--model", run, *ONE_DEVICE, "--data", str(file), "--limit", "2", "--samples", "2"]
    outputs = []
    for seed in (0, 0, 1):
        assert main(["sample", *flags, f"--config.seed={seed}"]) == 0
        outputs.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert [(row["index"], row["sample"], row["prompt"]) for row in outputs[0]] == [
        (0, 0, "Q: 1+1="),
        (0, 1, "Q: 1+1="),
        (1, 0, "Q: 4+16="),
        (1, 1, "Q: 4+16="),
    ]
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_chat_keeps_its_turns_until_told_to_start_afresh(run, capsys, monkeypatch):
    asked, answer = [], Sampler.__call__

    def noting(sampler, examples):
        asked.append([message["content"] for message in examples[0].prompt])
        return answer(sampler, examples)

    monkeypatch.setattr(Sampler, "__call__", noting)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n/new\nthree\n"))
    assert main(["sample", "--model", run, *ONE_DEVICE, "--chat"]) == 0
    out, err = capsys.readouterr()
    first_reply = asked[1][1]
    assert asked == [["one"], ["one", first_reply, "two"], ["three"]]
    assert out.startswith(f"{first_reply}\n") and "no chat template" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hello"], "No model"),
        (["--model", "tiny"], "No prompt"),
        (["--model", "tiny", ""], "must be some text"),
        (["--model", "tiny", "--data", "sorting", "hello"], "not both"),
        (["--model", "tiny", "--chat", "hello"], "takes no PROMPT"),
        (["--model", "tiny", "--samples", "0", "hello"], "--samples is 0"),
        (["--model", "tiny", "--limit", "0", "--data", "sorting"], "--limit is 0"),
        (["--model", "tiny", "x" * 5000], "the limit is"),
    ],
)
def test_mistakes_are_explained(arguments, words, capsys):
    assert main(["sample", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_list_of_texts_is_sent_to_data():
    with pytest.raises(grpox.UserError, match="several prompts as `data`"):
        grpox.sample(["a", "b"], model="tiny")

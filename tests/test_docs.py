"""The docs' examples and every config. The pages on rewards and methods have tests of their own."""

import re
import shlex

import pytest

import grpox
from grpox.api.learning import make_method
from grpox.cli import main
from grpox.config import table
from grpox.config.resolve import resolve
from grpox.config.sweep import read_sweep
from grpox.methods.registry import RECIPES
from tests import requirements, support
from tests.requirements import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_table_of_settings_is_current():
    page = (ROOT / "docs/configuration.md").read_text()
    assert table.refresh(page) == page


def test_the_config_example_is_accepted(tmp_path):
    (tmp_path / "example.py").write_text(blocks(ROOT / "docs/configuration.md", "python")[0])
    found = grpox.check(tmp_path / "example.py")
    assert found["method"] == "dapo+ha_dw" and list(found["evaluation_prompts"]) == [
        "long",
        "short",
    ]


def test_the_sweep_examples_are_accepted(tmp_path):
    (tmp_path / "example.py").write_text(blocks(ROOT / "docs/sweeps.md", "python")[0])
    for file in (tmp_path / "example.py", ROOT / "configs/sweeps/standard.py"):
        spec = read_sweep(file, {})
        assert len(spec.arms) == 6 and len(spec.seeds) == 5
        assert all(make_method(resolve(arm.settings), print) for arm in spec.arms)


@pytest.mark.parametrize("task", ["running_sum", "addition", "logic", "stack"])
def test_the_bench_passes_check(task):
    assert grpox.check(f"{ROOT}/configs/bench.py:{task}")["evaluation_prompts"] == {"test": 256}


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {}
    exec(blocks(ROOT / "docs/training.md", "python")[0], found)
    exec(blocks(ROOT / "docs/run-folder.md", "python")[0], found)
    assert len(found["rewards"]) == 2 and (tmp_path / "exported/model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("grpox ")):
        assert main._parser().parse_args(main._split_settings(words[1:])[0]).command == words[1]
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("name", RECIPES)
def test_each_method_has_a_config_that_passes_check(name, capsys):
    argument = f":{support.scorer(name).workdir}" if name == "advantage_model" else ""
    found = grpox.check(f"{ROOT}/configs/methods/{name}.py{argument}", eval={"limit": 8})
    assert name in found["method"].split("+")
    assert "never take effect" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["smollm2_word_problems", "smollm2_gsm8k"])
def test_the_real_model_configs_pass_check(name):
    spec = str(ROOT / "configs" / f"{name}.py")
    spec += f":{requirements.gsm8k('train.jsonl').parent}" if "gsm8k" in name else ""
    found = grpox.check(spec, model=requirements.hub_model())
    assert found["first_prompt"].startswith("<|im_start|>system")

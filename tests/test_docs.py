"""The docs' examples and every config. Several guides have tests of their own, by their subject."""

import functools
import json
import re
import shlex

import numpy as np
import pytest

import grpox
from grpox.build.method import make_method
from grpox.cli import arguments, flags, main
from grpox.config import table
from grpox.config.resolve import as_tree, flatten, merge, read, resolve
from grpox.config.sweep import read_sweep
from grpox.methods.catalog import registry
from grpox.methods.catalog.registry import RECIPES
from tests import requirements, support
from tests.methods.support import close, from_log_ratios, loss_and_gradient
from tests.requirements import ROOT
from tests.rollouts import scripted

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CONFIGS = sorted(file for file in ROOT.glob("configs/**/*.py") if file.parent.name != "families")
ARGUMENTS = {  # Those to try beside a file's default.
    "configs/bench.py": ("addition", "logic", "stack", "sorting", "padded_sums"),
    "configs/sweeps/scoreboard.py": ("padded_sums",),
}


def named(path):
    return path.relative_to(ROOT).as_posix()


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


def arms_of(file):
    """A sweep's arms, each with its method built."""
    return [make_method(resolve(arm.settings), print) for arm in read_sweep(file, {}).arms]


def test_the_sweep_example_is_accepted(tmp_path):
    (tmp_path / "example.py").write_text(blocks(ROOT / "docs/sweeps.md", "python")[0])
    assert len(arms_of(tmp_path / "example.py")) == 6


def test_the_reward_example_scores_as_its_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/rewards.md"
    (tmp_path / "my_rewards.py").write_text(blocks(page, "python")[0])
    (tmp_path / "tries.jsonl").write_text(blocks(page, "json")[0])
    assert main.main(shlex.split(blocks(page, "sh")[1], comments=True)[1:]) == 0
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(row["reward"], row["correct"]) for row in rows] == [(1.5, 1), (0, 0)]


def test_the_maths_example_scores_as_its_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/math.md"
    (tmp_path / "tries.jsonl").write_text(blocks(page, "json")[0])
    assert main.main(shlex.split(blocks(page, "sh")[0])[1:]) == 0
    assert [json.loads(row)["reward"] for row in capsys.readouterr().out.splitlines()] == [1, 0]


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {}
    exec(blocks(ROOT / "docs/training.md", "python")[0], found)
    exec(blocks(ROOT / "docs/run-folder.md", "python")[0], found)
    assert len(found["rewards"]) == 2 and (tmp_path / "exported/model.safetensors").exists()


def own_part(name, folder):
    """A class of the page on writing a method, saved as a user would, and named for `--method`."""
    examples = blocks(ROOT / "docs/own-method.md", "py")
    (code,) = (example for example in examples if f"class {name}(" in example)
    (folder / "mine.py").write_text(code)
    return f"{folder}/mine.py:{name}"


def test_the_loss_term_example_imitates_only_the_better_rows(tmp_path):
    method = registry.resolve(own_part("Imitate", tmp_path))
    rows = from_log_ratios([[-1, -3], [-5, -5]], [1, -1])
    loss, gradient, _ = loss_and_gradient(method.objective, *rows)
    plain_loss, plain_gradient, _ = loss_and_gradient(registry.resolve("grpo").objective, *rows)
    close(loss - plain_loss, 0.1 * (1 + 3) / 2)
    close(gradient - plain_gradient, [[[-0.05, -0.05], [0, 0]]])


def test_the_collector_example_samples_only_the_failed_groups_again(tmp_path):
    method = own_part("SecondChance", tmp_path)
    with scripted.Run(episodes=False) as run:
        retried = run.step(method, "an bn cy dn ey fn")
        solved = run.step(method, "ay bn cy dy")
    assert scripted.answers(retried.batch) == [["cy", "dn"], ["ey", "fn"]]
    assert retried.metrics["second_chance/failed_share"] == 0.5
    assert scripted.answers(solved.batch) == [["ay", "bn"], ["cy", "dy"]]


def test_the_branching_example_trains_on_endings_and_logs_first_rows(tmp_path):
    with scripted.Run(episodes=False) as run:
        step = run.step(own_part("SharedOpening", tmp_path), "abx cdx y n y n")
    assert scripted.answers(step.batch) == [["aby", "abn"], ["cdy", "cdn"]]
    assert not step.batch.loss_mask[..., :2].any() and step.batch.loss_mask[..., 2].all()
    assert step.metrics["accuracy"] == 1


@pytest.mark.slow
def test_the_term_and_the_collectors_train_together(tmp_path):
    names = ("Imitate", "SecondChance")
    for name in names:
        (tmp_path / name).mkdir()
    method = "+".join(own_part(name, tmp_path / name) for name in names)
    grpox.check(support.QUICK, method=f"dapo+{method}")
    grpox.check(support.QUICK, method=own_part("SharedOpening", tmp_path))
    (row,) = support.train(tmp_path / "run", method=method, steps=1).metrics
    assert row["imitate/nll"] > 0 and "second_chance/failed_share" in row
    assert np.isfinite(row["grad_norm"])


FROM_VERL = ROOT / "docs/from-verl.md"


def test_the_verl_recipe_passes_check_on_verl_s_files(tmp_path, monkeypatch):
    pyarrow, parquet = requirements.module("pyarrow"), requirements.module("pyarrow.parquet")
    monkeypatch.chdir(tmp_path)
    for name, code in zip(("score.py", "recipe.py"), blocks(FROM_VERL, "python"), strict=True):
        (tmp_path / name).write_text(code)
    for split, numbers in {"train": range(512), "test": range(512, 520)}.items():
        rows = [
            {
                "data_source": "doubles",
                "prompt": [{"role": "user", "content": f"Double {number}."}],
                "reward_model": {"style": "rule", "ground_truth": str(2 * number)},
                "extra_info": {"index": number},
            }
            for number in numbers
        ]
        parquet.write_table(pyarrow.Table.from_pylist(rows), f"{split}.parquet")
    small = {"sampler.max_new_tokens": 8, "data.max_prompt_tokens": 32, "warm_start.steps": 0}
    found = grpox.check("recipe.py", model="tiny", **small)
    assert found["method"] == "grpo+dual_clip" and "Double" in found["first_prompt"]


def second_column(page, header):
    """The names in the second column of the table whose header begins so."""
    rows = page.read_text().partition(header)[2].partition("\n\n")[0].splitlines()[2:]
    assert rows
    return [name for row in rows for name in re.findall("`(.*?)`", row.split("|")[2])]


def test_the_keys_and_methods_for_users_of_verl_exist():
    method = registry.resolve("dapo+dual_clip+entropy_bonus+tis")
    tree = merge(as_tree(resolve({})), {"method": method.settings()})
    for key in second_column(FROM_VERL, "| verl | grpox |"):
        *sections, name = key.split(".")
        assert name in functools.reduce(dict.get, sections, tree), key
    for name in second_column(FROM_VERL, "| In verl |"):
        registry.resolve(name)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_commands_parse_and_links_lead_somewhere(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("grpox ")):
        parser = arguments.make_parser()
        assert parser.parse_args(flags.split_settings(words[1:])[0]).command == words[1]
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_contents_list_every_page():
    listed = re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text())
    assert {ROOT / "docs" / file for file in (*listed, "README.md")} >= set(PAGES[1:])


def test_each_method_has_a_config():
    assert {file.stem for file in CONFIGS if file.parent.name == "methods"} == set(RECIPES)


def is_quick_to_check(file):
    """The others need a hub model or Lean, or differ from these only in their method or task."""
    return file.parent.name == "sweeps" or file.stem in ("grpo", "dapo")


def with_requirements(spec, name):
    """A config's arguments for `check`. Skips if this machine lacks what the config needs."""
    if name == "advantage_model":
        spec += f":{support.scorer(name).workdir}"
    if name == "smollm2_gsm8k":
        spec += f":{requirements.gsm8k('train.jsonl').parent}"
    given, changes = flatten(read(spec)), {"eval.limit": 8}
    if "model.name" in given:
        changes["model"] = requirements.hub_model(given["model.name"])
    if name == "distill":
        changes |= {"teacher.name": "tiny"}
    if name in ("smollm2_preferences", "smollm2_probes"):  # Their commands bring the data.
        changes |= {"data": "word_problems"}
    for program in {"arpo": ("chromium", "chromedriver"), "gdepo_lean": ("lean",)}.get(name, ()):
        requirements.program(program)
    return spec, changes


@pytest.mark.parametrize(
    "spec",
    [
        support.slow_unless(is_quick_to_check(file), named(file) + argument)
        for file in CONFIGS
        if file.parent.name != "papers"  # tests/pods/test_absent_hardware.py finds and plans those.
        for argument in ("", *(f":{own}" for own in ARGUMENTS.get(named(file), ())))
    ],
)
def test_every_config_passes_check(spec, capsys):
    file = ROOT / spec.partition(":")[0]
    if file.parent.name == "sweeps":
        assert len(arms_of(f"{ROOT}/{spec}")) > 1
        return
    config, changes = with_requirements(f"{ROOT}/{spec}", file.stem)
    found = grpox.check(config, **changes)
    assert "never take effect" not in capsys.readouterr().err
    if file.parent.name == "methods":
        assert file.stem in found["method"].split("+")
    if "model" in changes:
        assert found["first_prompt"].startswith("<|im_start|>")

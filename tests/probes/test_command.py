"""`grpox probe`, on the manual's own probe with a few steps and seeds."""

import json
import re

import pytest

import grpox
from grpox.cli.main import main
from grpox.probes import trials
from grpox.probes.arms import make_arm
from grpox.probes.folder import ProbeFolder
from grpox.probes.registry import DEFAULT, PUBLISHED, find_probe
from tests.analysis.support import assert_fits_without_errors
from tests.requirements import ROOT

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/probes.md").read_text(), re.S)[1]
SHORT = {"steps": 2, "eval.limit": 8, "eval.every": 1, "batch.prompts": 4}
FLAGS = ["--only", "my_probe.py:NOISY", "--seeds", "2", "--learning-rate", "1e-3", "--json"]
FLAGS += [f"--config.{key}={value}" for key, value in SHORT.items()]
BACKWARDS = """
import grpox

class Backwards(grpox.Transform):
    stage = grpox.Stage.REWEIGHT

    def update(self, batch, state, context):
        return batch.replace(advantages=-batch.advantages), state, {}

MINE = grpox.Method("<b>mine</b>", (Backwards(),))
"""


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    """The tests share one folder, and so the baselines' runs."""
    path = tmp_path_factory.getbasetemp() / "probes"
    path.mkdir(exist_ok=True)
    monkeypatch.chdir(path)
    (path / "my_probe.py").write_text(EXAMPLE)
    (path / "mine.py").write_text(BACKWARDS)
    return path


def probe(method, **arguments):
    given = {"probes": "my_probe.py:NOISY", "seeds": 2, "learning_rates": [1e-3], "workers": 1}
    return grpox.probe(method, SHORT, **given | arguments)


def test_the_list_names_every_probe_and_marks_at_least_five_as_the_default(capsys):
    assert main(["probe", "--list", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert tuple(row["probe"] for row in rows) == PUBLISHED
    assert sum(row["default"] for row in rows) == len(DEFAULT) >= 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a method"),
        (["dapi"], "'dapo'"),
        (["dapo", "--only", "tie"], "'ties'"),
        (["dapo", "--only", "mine.py:MINE"], "is not a probe"),
        (["dapo", "--only", "ties", "--only", "ties"], "Two probes have one name"),
        (["dapo", "--seeds", "1"], "`seeds` must be"),
        (["dapo", "--config.optimizer.learning_rate=1e-3"], "--learning-rate"),
        (["dapo", "--config.method.clip.eps=1"], "eps_low"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, folder, capsys):
    assert main(["probe", *words, "--workdir", "unwritten"]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "unwritten").exists()


@pytest.mark.slow
def test_a_run_scores_what_train_scores_with_its_settings(folder):
    [result] = probe("grpo").results
    settings = {"data": "sorting:3-4", "reward": ["my_probe.py:unreliable,threshold=1"]}
    settings |= SHORT | {"eval.rewards": ["exact_match"], "optimizer.learning_rate": 1e-3}
    run = grpox.train(settings | {"warm_start.steps": 30}, workdir="plain")  # Seed 0, as the start.
    assert run.evaluations[0]["eval_accuracy"] == result.scores["no learning"][0] > 0
    assert run.evaluations[-1]["eval_accuracy"] == result.scores["grpo"][0]
    assert result.scores["method"] == result.scores["grpo"] != result.scores["no learning"]
    assert result.verdict == "cannot tell" and not result.is_sound


@pytest.mark.slow
def test_a_stopped_call_goes_on_and_a_finished_one_trains_nothing(folder, monkeypatch, capsys):
    probe("grpo")
    train, seeds = trials._train, []

    def stopping_once(settings, score):
        seeds.append(settings["seed"])
        if len(seeds) == 2:
            raise KeyboardInterrupt
        return train(settings, score)

    monkeypatch.setattr(trials, "_train", stopping_once)
    command = ["probe", "dr_grpo", *FLAGS, "--workers", "1"]
    assert [main(command) for _ in range(3)] == [130, 0, 0]
    assert seeds == [0, 1, 1]
    printed = capsys.readouterr()
    resumed, again = map(json.loads, printed.out.splitlines())
    assert resumed == again and [row["probe"] for row in again] == ["noisy_verifier"]
    assert "2 runs are to be made, in about 1 min" in printed.err


@pytest.mark.slow
def test_workers_run_a_users_file_and_its_name_stays_text_on_the_page(folder, browser):
    profile = probe("mine.py:MINE", workers=2)
    [result] = profile.results
    assert result.scores["method"] != result.scores["grpo"]
    browser.get(profile.report.as_uri())
    assert "<b>mine</b>" in browser.find_element("tag name", "h1").text
    assert len(browser.find_elements("css selector", "figure polyline")) == 2 * 3
    assert_fits_without_errors(browser)


@pytest.mark.slow
def test_a_method_that_no_probe_can_run_is_refused_with_the_reason(folder):
    with pytest.raises(grpox.UserError, match="needs a fitted Advantage Model"):
        probe("advantage_model")


def test_the_runs_of_an_adapter_train_an_adapter_on_the_given_mesh(folder, monkeypatch):
    (folder / "adapter").mkdir()
    adapter = {"peft_type": "LORA", "r": 4, "lora_alpha": 12}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(adapter))
    shared = {"model": {"adapter": "adapter"}, "mesh": {"tensor": 2}}
    arm = make_arm(find_probe("hard_prompts"), shared, {})
    monkeypatch.setattr(trials, "_finish_folder", lambda path, build: None)

    model = trials._prepared_settings(arm, ProbeFolder("unmade"))["model"]
    assert (model["adapter"], model["lora_rank"], model["lora_alpha"]) == (None, 4, 12)
    assert arm.start.settings["mesh"]["tensor"] == 2

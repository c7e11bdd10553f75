"""The loss, the sweep and the curriculum of the page on writing a method."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import grpox
from grpox.config.sweep import read_sweep
from grpox.methods.catalog.registry import resolve
from tests.methods.support import close, from_log_ratios, loss_and_gradient
from tests.requirements import ROOT
from tests.rollouts.scripted import Run


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    page = (ROOT / "docs/own-method.md").read_text()
    estimator, loss, curriculum, sweep, _ = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "mine.py").write_text(estimator + loss)
    (tmp_path / "compare.py").write_text(sweep)
    (tmp_path / "frontier.py").write_text(curriculum)
    monkeypatch.chdir(tmp_path)


def test_the_loss_follows_its_equation():
    rows = from_log_ratios(np.log([[2.0], [0.5]]), [1, -1])
    loss, gradient, sums = loss_and_gradient(resolve("mine.py:MINE").objective, *rows)
    close(loss, ((2.5 - 2) + (0.625 + 0.5)) / 2)
    close(gradient.ravel(), [(10 - 2) / 2, (-1.25 + 0.5) / 2], atol=1e-5)
    close(sums["quadratic/penalty"], 2.5 + 0.625)


def test_the_sweeps_arms_pass_check():
    arms = read_sweep("compare.py", {}).arms
    rows = {"data": [{"prompt": "21>", "answer": "12"}], "reward": "exact_match"}
    assert [grpox.check(arm.settings, **rows)["method"] for arm in arms] == ["grpo", "mine"]


def test_the_curriculum_keeps_to_the_prompts_of_middling_pass_rate():
    def script(prompt, written):
        return next(alternating) if prompt in ("q1", "q3", "q4") else "y"

    assert len(Path("frontier.py").read_text().splitlines()) <= 25
    alternating = itertools.cycle("yn")
    with Run(episodes=False) as run:
        steps = [run.step("frontier.py:Frontier", script, prompts=3) for _ in range(12)]
    assert sorted(steps[-1].batch.prompt_index) == [1, 3, 4]
    assert steps[-1].memory["frontier"] == {"0": 1, "1": 0.5, "2": 1, "3": 0.5, "4": 0.5, "5": 1}
    assert grpox.check(method="dapo+frontier.py:Frontier")["method"] == "dapo+frontier"

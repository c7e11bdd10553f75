"""What a release has made public stays."""

import ast
import re

import pytest

import grpox
from grpox.cli import arguments
from grpox.rewards.verifiers.builtin import BUILTINS
from tests import surface
from tests.requirements import ROOT


def test_nothing_public_has_gone_or_changed():
    assert sorted(surface.released() - surface.current()) == []


def test_nothing_becomes_public_unnoticed():
    assert sorted(surface.current() - surface.released()) == [], "Run python -m tests.surface."


def test_a_corrected_line_was_recorded_and_is_true_no_longer():
    assert surface.corrected() <= surface.recorded() - surface.current()


def test_an_editor_can_list_the_names():
    assert set(grpox.__all__) <= set(dir(grpox))


def test_a_loss_of_each_kind_is_noticed(monkeypatch):
    parser = arguments.make_parser()
    parser._actions[-1].choices["export"]._actions.pop()
    monkeypatch.setattr(arguments, "make_parser", lambda: parser)
    monkeypatch.setattr(grpox, "__all__", [name for name in grpox.__all__ if name != "Need"])
    monkeypatch.setattr(grpox, "report", lambda *folders, output=None: None, raising=False)
    monkeypatch.delitem(surface.schema.MeshConfig.__dataclass_fields__, "tensor")
    monkeypatch.delitem(BUILTINS, "gsm8k")
    assert surface.released() - surface.current() >= {
        "command export --dtype",
        "grpox.Need",
        "grpox.report(baseline=None)",
        "config mesh.tensor=1",
        "reward gsm8k",
    }


def test_the_api_page_names_all_of_it():
    page = (ROOT / "docs/api.md").read_text()
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", page))))
    for line in (*surface.python(), *surface.commands()):
        line = re.sub(r"^command |^grpox\.(families\.)?| at \d+$|=.*", "", line)
        if line.count(".") and "(" in line:  # The docstring has a method's or a kernel's arguments.
            line = line.partition("(")[0]
        assert set(re.findall(r"[\w-]+", line)) - {"-h"} <= words, line


@pytest.mark.parametrize("pattern", ["README.md", "docs/**/*.md", "configs/**/*.py"])
def test_examples_import_nothing_private(pattern):
    public = {line.partition("(")[0] for line in surface.python()}
    public |= {"grpox", "grpox.kernels", *(f"grpox.kernels.{name}" for name in surface.kernels())}
    for file in ROOT.glob(pattern):
        for line in re.findall(r"^ *((?:from|import) grpox\b[\w., ]*)$", file.read_text(), re.M):
            (node,) = ast.parse(line).body
            home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            assert {home + alias.name for alias in node.names} <= public, (file.name, line)

"""The recipes' records, and the pages that are generated from them."""

import re
from typing import get_args

import pytest

from grpox.build.method import make_method
from grpox.config.resolve import resolve as resolve_config
from grpox.config.sweep import read_sweep
from grpox.methods.catalog import record, tables
from grpox.methods.catalog.record import RECORDS, Failure, Finding, Published, Record
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.methods.shared.recipe import Recipe
from tests.requirements import ROOT

DOCS = ROOT / "docs"
PAGES = ["methods.md", "choosing.md"]
every_method = pytest.mark.parametrize("name", RECIPES)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_recipe_has_a_record_and_every_record_a_recipe():
    assert set(RECORDS) == set(RECIPES)


@every_method
def test_every_record_is_filled_in_with_known_terms(name):
    entry = RECORDS[name]
    assert entry.summary and entry.paper and entry.evidence and entry.failures
    assert entry.published.result and entry.finding.text and entry.finding.page
    assert not isinstance(entry.ours, str)
    for terms, kind in (
        (entry.dimensions, record.Dimension),
        (entry.techniques, record.Technique),
        ([entry.published.level], record.Level),
        ([entry.published.source], record.Source),
        ([entry.finding.verdict], record.Verdict),
        ({failure.basis for failure in entry.failures}, record.Basis),
    ):
        assert terms and len(set(terms) & set(get_args(kind))) == len(terms)
    assert bool(entry.published.others) == (entry.published.level in ("confirmed", "disputed"))


@every_method
def test_our_evidence_links_its_figures_and_does_not_copy_them(name):
    finding, failures = RECORDS[name].finding, RECORDS[name].failures
    assert all(failure.basis == "seen" for failure in failures if failure.page)
    for entry in (finding, *failures):
        if entry.page:
            assert not re.search(r"\d\.\d|\d%|\d points", re.sub("`.*?`", "", entry.text))


@every_method
def test_the_settings_that_a_record_advises_exist(name):
    advice = " ".join(failure.text for failure in RECORDS[name].failures)
    parts = {part.name: vars(part) for part in resolve(name).parts}
    for part, setting, value in re.findall(r"`method\.(\w+)\.(\w+)=?(.*?)`", advice):
        assert setting in parts[part]
        if value:
            resolve(name, {part: {setting: value}})


def test_every_term_is_defined():
    assert tuple(record.TECHNIQUES) == get_args(record.Technique)
    assert tuple(record.LEVELS) == get_args(record.Level)
    assert tuple(record.SOURCES) == get_args(record.Source)


@pytest.mark.parametrize("page", PAGES)
def test_the_generated_parts_are_current(page):
    text = (DOCS / page).read_text()
    assert text == tables.refresh(text), f"Run: python -m grpox.methods.catalog.tables docs/{page}"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_one_heading(page):
    links = set(re.findall(r"\]\(([^)#]*)#([^)]+)\)", (DOCS / page).read_text()))
    assert len(links) > len(RECIPES)
    for file, anchor in links:
        assert anchors(file or page).count(anchor) == 1, f"{file}#{anchor}"


def test_the_guide_files_a_method_by_its_record(monkeypatch):
    mine = Record(
        summary="Does it",
        paper="A paper",
        evidence="Its text.",
        dimensions=("credit", "length"),
        techniques=("replay",),
        published=Published("claimed", "abstract", "Theirs."),
        finding=Finding("worse", "Ours.", "a.md#b"),
        failures=(Failure("seen", "Breaks.", "c.md"),),
    )
    monkeypatch.setattr(tables, "RECIPES", {"mine": Recipe(name="mine", parts=())})
    monkeypatch.setattr(tables, "RECORDS", {"mine": mine})
    sections = dict(re.findall(r"### (.*)\n([^\0]*?)(?=\n### |\Z)", tables.dimension_tables()))
    assert [title for title, text in sections.items() if "mine" in text] == ["Length", "Credit"]
    assert "| [`mine`](#mine) | Does it | claimed | worse |" in sections["Credit"]
    assert "secondary aim: [`mine`](#mine)" in sections["Length"]
    assert re.findall(r"^\| (\w+) .*mine", tables.technique_table(), re.MULTILINE) == ["Replay"]
    theirs, ours = tables.records().split("Our runs")
    assert "Theirs." in theirs and "the abstract" in theirs
    assert "[worse](a.md#b)" in ours and "[Seen](c.md): Breaks." in ours


def test_the_guides_symptoms_name_methods_and_documented_metrics():
    opening = (DOCS / "choosing.md").read_text().partition("\n## ")[0]
    names = set(re.findall(r"`(.*?)`", opening)) - {*RECIPES, "logged"}
    known = (DOCS / "run-folder.md").read_text()
    assert len(names) > 10
    for name in names:  # That page shortens `a/b`, `a/c` to `a/b`, `/c`.
        stem, _, last = name.rpartition("/")
        assert f"`{name}`" in known or re.search(rf"`{stem}/.*`/{last}`", known), name


def test_the_guides_sweep_is_accepted(tmp_path):
    source = re.search(r"```python\n(.*?)```", (DOCS / "choosing.md").read_text(), re.DOTALL)[1]
    (tmp_path / "choice.py").write_text(source)
    arms = read_sweep(tmp_path / "choice.py", {}).arms
    names = [make_method(resolve_config(arm.settings), print).name for arm in arms]
    assert names == ["grpo", "dapo", "grpo+f_grpo"]

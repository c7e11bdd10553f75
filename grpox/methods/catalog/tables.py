"""The docs' generated parts. `python -m grpox.methods.catalog.tables FILE...` rewrites them."""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import get_args

from grpox.core.errors import UserError
from grpox.core.parts import Stage
from grpox.methods.catalog.compose import changed_stages
from grpox.methods.catalog.record import LEVELS, RECORDS, SOURCES, TECHNIQUES, Dimension
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.methods.shared.recipe import Recipe


def method_table() -> str:
    """Every recipe with its stages and parts."""
    rows = [
        (
            _link(recipe.name, "choosing.md"),
            "base" if recipe.base else "plug-in",
            ", ".join(map(_stage_in_words, changed_stages(recipe))) or "none",
            ", ".join(f"`{part.name}`" for part in (*recipe.parts, *recipe.fallbacks)),
        )
        for recipe in RECIPES.values()
    ]
    return _table(("Name", "Kind", "Stages changed", "Its parts"), rows)


def combination_table() -> str:
    """For every plug-in, the bases and the other plug-ins with which it is refused."""
    rows = [
        (f"`{name}`", _refused(name, base=True), _refused(name, base=False))
        for name, recipe in RECIPES.items()
        if not recipe.base
    ]
    return _table(("Plug-in", "Combines with every base except", "And every plug-in except"), rows)


def dimension_tables() -> str:
    """For each dimension, the methods whose primary aim it is, and then those that also have it."""
    blocks = []
    for dimension in get_args(Dimension):
        rows, secondary = [], []
        for name in RECIPES:
            record = RECORDS[name]
            if dimension == record.dimensions[0]:
                verdicts = record.published.level, record.finding.verdict
                rows.append((_link(name), record.summary, *verdicts))
            elif dimension in record.dimensions:
                secondary.append(_link(name))
        blocks.append(f"### {dimension.capitalize()}")
        blocks.append(_table(("Method", "What it does", "Published", "Our runs"), rows))
        if secondary:
            blocks.append(f"As a secondary aim: {', '.join(secondary)}.")
    return "\n\n".join(blocks)


def technique_table() -> str:
    """Every technique with the methods that use it."""
    rows = []
    for technique, meaning in TECHNIQUES.items():
        users = [_link(name) for name in RECIPES if technique in RECORDS[name].techniques]
        rows.append((technique.capitalize(), meaning, ", ".join(users)))
    return _table(("Technique", "Meaning", "Methods"), rows)


def level_table() -> str:
    """The scale of published evidence."""
    return _table(("Published", "Meaning"), LEVELS.items())


def records() -> str:
    """Each recipe's evidence and ways to fail, in alphabetical order."""
    return "\n\n".join("\n".join(_record_lines(RECIPES[name])) for name in sorted(RECIPES))


_BLOCKS: dict[str, Callable[[], str]] = {
    "methods": method_table,
    "combinations": combination_table,
    "dimensions": dimension_tables,
    "techniques": technique_table,
    "levels": level_table,
    "records": records,
}


def refresh(page: str) -> str:
    """The page with the current text between each `<!-- NAME -->` and `<!-- /NAME -->`."""

    def regenerate(block: re.Match[str]) -> str:
        name = block[1]
        return f"<!-- {name} -->\n{_BLOCKS[name]()}\n<!-- /{name} -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- /\1 -->", regenerate, page, flags=re.DOTALL)


def _record_lines(recipe: Recipe) -> Iterable[str]:
    record = RECORDS[recipe.name]
    published, finding = record.published, record.finding
    yield f"### {recipe.name}\n\n{'Base' if recipe.base else 'Plug-in'}. Paper: {record.paper}.\n"
    yield f"- **Published: {published.level}**, from {SOURCES[published.source]}."
    yield f"  {published.result}"
    if published.others:
        yield f"- **Other groups:** {published.others}"
    yield f"- **Our runs: [{finding.verdict}]({finding.page}).** {finding.text}"
    yield "- **Ways to fail:**"
    for failure in record.failures:
        basis = failure.basis.capitalize()
        label = f"[{basis}]({failure.page})" if failure.page else basis
        yield f"  - {label}: {failure.text}"


def _stage_in_words(stage: Stage) -> str:
    return stage.name.lower().replace("_", " ")


def _link(name: str, page: str = "") -> str:
    return f"[`{name}`]({page}#{name})"


def _refused(name: str, *, base: bool) -> str:
    """The bases, or else the plug-ins, with which the plug-in `name` does not combine."""
    refused = []
    for other in RECIPES.values():
        if other.base == base and other.name != name:
            try:
                resolve([name, other.name])
            except UserError:
                refused.append(f"`{other.name}`")
    return ", ".join(refused)


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ("---",) * len(head), *rows))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(refresh(path.read_text()))

"""The generated tables of docs/methods.md. `python -m grpox.methods.tables FILE` rewrites them."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from grpox.core.errors import UserError
from grpox.methods.registry import RECIPES, resolve


def method_table() -> str:
    """Every recipe with its paper, dimensions and stages."""
    rows = [
        (
            f"`{recipe.name}`",
            "base" if recipe.base else "plug-in",
            recipe.summary,
            recipe.paper,
            ", ".join(recipe.dimensions),
            ", ".join(stage.name.lower().replace("_", " ") for stage in recipe.stages) or "none",
        )
        for recipe in RECIPES.values()
    ]
    return _table(("Name", "Kind", "What it does", "Paper", "Addresses", "Stages changed"), rows)


def combination_table() -> str:
    """For every plug-in, the bases and the other plug-ins with which it is refused."""
    rows = [
        (f"`{name}`", _refused(name, base=True), _refused(name, base=False))
        for name, recipe in RECIPES.items()
        if not recipe.base
    ]
    return _table(("Plug-in", "Combines with every base except", "And every plug-in except"), rows)


def refresh(page: str) -> str:
    """The page with the current table between each `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, table in (("methods", method_table()), ("combinations", combination_table())):
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, after = re.split(f"{start}.*{end}", page, flags=re.DOTALL)
        page = f"{before}{start}\n{table}\n{end}{after}"
    return page


def _refused(name: str, *, base: bool) -> str:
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
    path = Path(sys.argv[1])
    path.write_text(refresh(path.read_text()))

"""Tables as CSV, Markdown and LaTeX, in which any text stays text."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from grpox.runtime.output import printable

_FORMULA = re.compile(r"\s*[-=+@－＝＋＠]|[\t\n]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")  # Not the _ within a word.
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*`"}  # A row's `\\` would take [ and * as its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "–": "--"}
)


def as_csv(columns: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Text is quoted, and starts with an apostrophe if a spreadsheet would run it."""
    keys, out = list(columns), io.StringIO()
    write_csv(out, keys, ([row[key] for key in keys] for row in rows))
    return out.getvalue()


def write_csv(out: TextIO, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Writes what `as_csv` gives, row by row. Each row holds its values in the columns' order."""
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in itertools.chain([columns], rows):
        writer.writerow([_csv_text(cell) if isinstance(cell, str) else cell for cell in row])


def as_markdown(table: Sequence[Sequence[str]], caption: str) -> str:
    """A table whose first row is the header, with the caption below it."""

    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))

    head, *body = ([escaped(cell) for cell in row] for row in table)
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
    return "\n".join([*lines, "", escaped(caption), ""])


def as_latex(table: Sequence[Sequence[str]], caption: str) -> str:
    """A booktabs `tabular` whose first row is the header, with the caption as a comment."""

    def escaped(text: str) -> str:
        text = re.sub("-(?=-)", "-\0", _one_line(text))  # Two hyphens would become a dash.
        return re.sub(r"(?<![^ (])-(?=\d)", "$-$", text.translate(_LATEX).replace("\0", "{}"))

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    opening = rf"\begin{{tabular}}{{l{'c' * (len(table[0]) - 1)}}}"
    comments = [r"% Needs \usepackage{booktabs}.", f"% {escaped(caption)}"]
    rows = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*comments, opening, *rows, r"\end{tabular}", ""])


@functools.lru_cache(maxsize=256)  # A long table repeats a few names in every row.
def _csv_text(value: str) -> str:
    text = printable(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())

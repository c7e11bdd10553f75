"""Finds answers in text. Everything here takes time linear in the text's length."""

import re
from fractions import Fraction
from typing import Any

# A minus after a digit or a letter is a subtraction or a hyphen. Commas group digits in threes.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−](?:\\?[$€£])?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++)(?:\.[0-9]++)?"
    r"|(?<![\w.])\.[0-9]++)"
    r"(?P<exponent>[eE][-+]?[0-9]{1,3}(?![0-9]))?"
    r"(?:/(?P<denominator>[0-9]++))?"
)
_MAX_DIGITS = 1000
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_STATED = re.compile(r"answer(?: is\b:?|\*{0,2}:)", re.IGNORECASE)
_FORMULA = re.compile(r"\$\$?([^$]+)\$")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2}")


def numbers(text: str) -> list[re.Match[str]]:
    """Every number in the text, such as 12,500, -$9, 7.0, 1e3 or 1/2."""
    return list(NUMBER.finditer(text.replace("{,}", ",")))


def last_number(text: str) -> Fraction | None:
    """The value of the last number."""
    found = numbers(text)
    return _value(found[-1]) if found else None


def only_number(text: str) -> Fraction | None:
    """The value of the number, if there is exactly one."""
    found = numbers(text)
    return _value(found[0]) if len(found) == 1 else None


def marked_number(text: str) -> Fraction | None:
    """The one number on the line after the last `####`. A Markdown heading "Step 2" is not one."""
    line = line_after("####", text)
    return None if line is None or line.lower().startswith("step") else only_number(line)


def gold_number(answer: Any) -> Fraction | None:
    """The value of a reference answer: a bare number, or a worked solution that marks one."""
    text = gold_text(answer)
    return marked_number(text) if "####" in text else only_number(last_boxed(text) or text)


def gold_text(answer: Any) -> str:
    """A reference answer as stripped text; the parts of a list are joined by commas."""
    if isinstance(answer, list | tuple):
        return ", ".join(map(gold_text, answer))
    return str(answer).strip()


def line_after(marker: str, text: str) -> str | None:
    """The first line that is not blank after the last marker."""
    _, found, rest = text.rpartition(marker)
    return _first_line(rest) if found else None


def within_answer_tags(text: str) -> str:
    """What follows the last `<answer>`, if there is one, up to `</answer>` or the end."""
    return text.rpartition("<answer>")[2].partition("</answer>")[0]


def last_boxed(text: str) -> str | None:
    r"""What the last `\boxed{...}` holds; None if there is none or it is never closed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    rest = text[boxes[-1].end() :]
    if not rest.startswith("{"):  # MATH has a few of the form $\boxed 9$.
        return _first_line(rest.partition("$")[0]) or None
    depth = 0
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return None


def math_answer(text: str) -> str | None:
    """A completion's final answer as LaTeX: the marked one, or the text if it is only a formula."""
    if _BOX.search(text) or "####" in text:
        return _boxed_or_marked(text)
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    if stated := list(_STATED.finditer(text)):
        line = _first_line(text[stated[-1].end() :].lstrip("* "))
        formulas = _FORMULA.findall(line)
        return formulas[0] if len(formulas) == 1 else line.partition(". ")[0].strip("*. ")
    return None if _WORD.search(text) else text.strip()


def math_gold(answer: Any) -> str | None:
    """A reference answer as LaTeX, taken out of its worked solution if it is in one."""
    if isinstance(answer, list | tuple):
        return ", ".join(math_gold(part) or "" for part in answer)
    text = gold_text(answer)
    return _boxed_or_marked(text) if _BOX.search(text) or "####" in text else text


def _boxed_or_marked(text: str) -> str | None:
    return last_boxed(text) if _BOX.search(text) else line_after("####", text)


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0].strip()


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_DIGITS:
        return None
    denominator = int(number["denominator"] or 1)
    if denominator == 0:
        return None
    value = Fraction(number["digits"].replace(",", "") + (number["exponent"] or "")) / denominator
    return -value if number["minus"] else value

"""Each task's answers are worked out again here, from the prompt's text alone."""

import ast
import itertools
import re
import subprocess
import sys

import pytest

from grpox.data.sources import load_examples
from grpox.data.tasks.builtin import TASKS
from tests import requirements


def addition(prompt):
    a, b = prompt[:-1].split("+")
    return str(int(a) + int(b)), len(a)


def sorting(prompt):
    return "".join(digit * prompt.count(digit) for digit in "0123456789"), len(prompt) - 1


def written(steps, answer):
    return ",".join(map(str, steps)) + f"=>{answer}", len(steps)


def running_sum(prompt):
    totals = list(itertools.accumulate(map(int, re.findall(r"[+-]?\d", prompt))))
    return written(totals[1:], totals[-1])


def logic(prompt):
    def gates(node):
        return [*gates(node.left), *gates(node.right), node] if hasattr(node, "left") else []

    tree = ast.parse(prompt[:-1].replace("!0", "True").replace("!1", "False"), mode="eval")
    steps = [int(eval(ast.unparse(gate))) for gate in gates(tree.body)]
    return written(steps, steps[-1])


def stack(prompt):
    state, steps = "", []
    for op in prompt[:-1]:
        if op.isdigit():
            state += op
            continue
        if op in "ds":
            state = state + state[-1] if op == "d" else state[:-2] + state[-1] + state[-2]
        else:
            state = state[:-2] + str(eval(state[-2] + op + state[-1]) % 10)
        steps.append(state)
    return written(steps, state[-1])


@pytest.mark.parametrize("solve", [addition, sorting, running_sum, logic, stack])
def test_symbolic_answers(solve):
    for example in load_examples(solve.__name__)[:500]:
        solution, difficulty = solve(example.prompt)
        assert example.columns["solution"] == solution
        assert example.columns["difficulty"] == difficulty
        assert example.answer == solution.split("=>")[-1]
        assert not example.is_question


def test_padded_sums_repeat_some_steps_and_are_sometimes_cut_off():
    repeats, cut = set(), 0
    for example in load_examples("padded_sums")[:1000]:
        totals = itertools.accumulate(map(int, example.prompt[1::2]))
        steps = [f"{a}{total % 10}" for a, total in zip("abcdef", totals, strict=False)]
        thought, answer = example.columns["solution"].split("#")
        written = re.findall("..", thought)
        distinct = [step for step, _ in itertools.groupby(written)]
        assert thought and distinct == steps[: len(distinct)]
        assert answer == example.answer == steps[-1][1]
        cut += distinct != steps
        repeats.add(len(written) - len(distinct))
    assert repeats == {0, 1, 2, 3} and 50 < cut < 150


CUES = {
    "/": "equal|packs|each one cost|do they last",
    "*": "in each[.]|every day for|rows of|times as many|dollars each",
    "-": "gives|takes out|lost|How many more|missing",
    "+": r"\d more|together|another|found",
}


def test_word_problem_answers():
    used = set()
    for example in load_examples("word_problems"):
        (op,) = (op for op, cue in CUES.items() if re.search(cue, example.prompt))
        a, b = re.findall(r"\d+", example.prompt)
        assert int(example.answer) == eval(a + op + b) > 0
        assert example.is_question
        used.add((op, example.columns["difficulty"]))
    assert len(used) == 12


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.slow
def test_splits_are_apart_and_prompts_within_their_bound(name):
    train, validation, test = (
        load_examples(name, split=s) for s in ("train", "validation", "test")
    )
    seen = {example.prompt for example in train[:2000]}
    held_out = [example.prompt for example in (*validation, *test)]
    assert len(set(held_out)) == 2000
    assert seen.isdisjoint(held_out)
    assert max(map(len, [*seen, *held_out])) <= train.max_prompt_bytes


@pytest.mark.parametrize("name", TASKS)
def test_the_easiest_and_hardest_levels_work(name):
    for level in TASKS[name].allowed:
        examples = load_examples(f"{name}:{level}")
        assert {example.columns["difficulty"] for example in examples[:50]} == {level}
        assert max(len(example.prompt) for example in examples[:200]) <= examples.max_prompt_bytes


def test_a_range_of_difficulty():
    examples = load_examples("sorting:4-5", split="test")
    assert [len(example.answer) for example in examples[:4]] == [4, 5, 4, 5]
    assert (examples.has_held_out, examples.default_rewards) == (True, ("exact_match",))


@pytest.mark.slow
def test_another_process_makes_the_same_rows_without_heavy_imports():
    code = (
        "import sys; from grpox.data.sources import load_examples; "
        "print(load_examples('logic', split='test').fingerprint, "
        "*{'pyarrow', 'datasets', 'transformers', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=requirements.ROOT, text=True
    )
    assert printed.split() == [load_examples("logic", split="test").fingerprint]

"""ToolRL's rewards against worked examples, its references in every layout, and its task."""

import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grpox
from grpox.core.example import Completion, Episode, Example
from grpox.data.sources import load_examples
from grpox.data.tasks import tool_calls as task
from grpox.environments.tools import read_calls, schemas
from grpox.rewards.reward_set import RewardSet
from grpox.rewards.verifiers.tool_calls import reference, thought_length, tool_calls, tool_format
from tests import support


def call(name, **parameters):
    return {"name": name, "parameters": parameters}


def reply(*calls, response=None):
    fields = ["<think>So.</think>"]
    fields += ["\n".join(["<tool_call>", *map(json.dumps, calls), "</tool_call>"])] * bool(calls)
    return "\n".join(fields + [f"<response>{response}</response>"] * bool(response))


def completion(wanted, text, **fields):
    return Completion(Example("?", wanted, origin="rows.jsonl, line 7"), text, **fields)


def correctness(wanted, made, step=1, **options):
    return tool_calls(completion(wanted, reply(*made)), step, **options)


WANTED = [call("weather", city="Oslo", unit="C"), call("time", zone="CET")]
MADE = [call("weather", city="Oslo", unit="F", lang="en"), call("time", zone="CET"), call("news")]


@pytest.mark.parametrize("wanted", [WANTED, json.dumps(WANTED), reply(*WANTED)], ids=type)
def test_the_worked_example(wanted):
    with RewardSet(["tool_format", "tool_calls"]) as scorer:
        scores = scorer.score([completion(wanted, reply(*own)) for own in (MADE, WANTED[::-1], [])])
    assert scores.values[0].tolist() == pytest.approx([1, 1.3333], abs=1e-4)
    assert scores.total.tolist() == pytest.approx([2.3333, 4, -3], abs=1e-4)
    assert scores.correct.tolist() == [0, 1, 0] and scores.readable.tolist() == [1, 1, 0]


def test_optimal_matching_beats_greedy_on_the_worked_example():
    wanted = [call("f", a=1, b=1), call("f", a=1, b=2)]
    made = [call("f", a=1, b=2), call("f", a=3, b=3)]
    assert correctness(wanted, made).value == pytest.approx(1.2857, abs=1e-4)
    assert correctness(wanted, made, matching="greedy").value == pytest.approx(0.4286, abs=1e-4)


CALLS = st.lists(
    st.fixed_dictionaries(
        {
            "name": st.sampled_from("fg"),
            "parameters": st.dictionaries(st.sampled_from("abc"), st.integers(0, 1)),
        }
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=50, deadline=None)
@given(CALLS, CALLS)
def test_the_reward_is_the_best_over_all_pairings(wanted, made):
    def pair(g, p):
        if p is None or g["name"] != p["name"]:
            return 0
        g, p = g["parameters"], p["parameters"]
        keys = len(g.keys() & p.keys()) / len(g.keys() | p.keys()) if g or p else 1
        return keys + sum(g[key] == p.get(key) for key in g)

    orders = itertools.permutations(made + [None] * len(wanted), len(wanted))
    counts = [[sum(c["name"] == name for c in own) for own in (wanted, made)] for name in "fg"]
    score = sum(map(min, counts)) / sum(map(max, counts))
    score += max(sum(map(pair, wanted, order)) for order in orders)
    most = 1 + len(wanted) + sum(len(c["parameters"]) for c in wanted)
    found = correctness(wanted, made)
    assert found.value == pytest.approx(6 * score / most - 3)
    assert found.correct == (score == most)
    assert correctness(wanted, made, matching="greedy").value <= found.value + 1e-9


@pytest.mark.parametrize(
    ("scoring", "share"),
    [
        ("equal_sets", (0 + (0 + 1) + (1 + 1)) / 6),
        ("per_call", (2 / 3 + 1) / 3),
        ("all_or_nothing", 0),
    ],
)
def test_coarser_scorings(scoring, share):
    assert correctness(WANTED, MADE, scoring=scoring).value == pytest.approx(6 * share - 3)
    assert correctness(WANTED, WANTED, scoring=scoring) == (3, 1, 1)


def test_a_repeated_call_costs_and_another_name_never_pairs():
    assert correctness([call("f", a=1)], [call("f", a=1)] * 2) == (6 * 2.5 / 3 - 3, 0, 1)
    assert correctness([call("f", a=1)], [call("g", a=1)]) == (-3, 0, 1)
    assert correctness([call("f")], [call("f")]) == (3, 1, 1)


@pytest.mark.parametrize(
    ("wanted", "made", "same"),
    [
        *((1, 1.0, True), (1, True, False), (0, False, False), (1, "1", False), (0, None, False)),
        *(([1, [2]], [1.0, [2]], True), ([1], [True], False), ([1, 2], [2, 1], False)),
        *(({"x": 1, "y": 2}, {"y": 2, "x": 1}, True), ({"x": 1}, {"x": True}, False)),
        ([], {}, False),
    ],
)
def test_values_are_compared_as_json(wanted, made, same):
    assert correctness([call("f", a=wanted)], [call("f", a=made)]) == (3 if same else 1, same, 1)


@pytest.mark.parametrize(
    "text",
    [
        *("", json.dumps(WANTED[1]), reply(*WANTED).removesuffix("</tool_call>")),
        *(reply([WANTED]), reply({"name": "time", "parameters": ["CET"]}), reply(*WANTED, 3)),
    ],
)
def test_a_missing_or_unreadable_block_gets_the_least(text):
    assert tool_calls(completion(WANTED, text), 1) == (-3, 0, 0)


@pytest.mark.parametrize("wanted", [reply(response="Hello."), [], "[]"])
def test_without_reference_calls_any_reply_gets_zero(wanted):
    assert correctness(wanted, MADE)[:2] == (0, 0) and correctness(wanted, [])[:2] == (0, 1)
    assert tool_format(completion(wanted, reply(response="Hi.")), 1).value == 1


def test_the_format_is_the_references_fields_in_order_and_nothing_else():
    layouts = [reply(), reply(*WANTED), reply(response="Hi."), reply(*WANTED, response="Hi.")]
    for wanted, text in itertools.product(layouts, repeat=2):
        assert tool_format(completion(wanted, text + "\n"), 1).value == (wanted == text)
    think, *block, response = layouts[3].split("\n")
    for lines in (
        [think, response, *block],
        [*block, response],
        [think, "", *block, response],
        [think, "".join(block), response],
        [think, *block, *block, response],
        [think, think, *block, response],
        [think, *block, response, "Bye."],
    ):
        assert tool_format(completion(layouts[3], "\n".join(lines)), 1).value == 0


@pytest.mark.parametrize(
    ("schedule", "step", "best", "worst"),
    [
        ("two_stage", 29, [1, 1], [0, -1]),
        ("two_stage", 30, [0.5, 3], [0, -3]),
        ("smooth", 30, [1.8, 2.2], [-1.6, -2.2]),
        ("smooth", 120, [1.2, 2.8], [-1, -2.8]),
        ("smooth", 400, [1, 3], [-1, -3]),
    ],
)
def test_schedules(schedule, step, best, worst):
    rewards = [f"{name},kwargs.schedule={schedule}" for name in ("tool_format", "tool_calls")]
    with RewardSet(rewards) as scorer:
        both = [completion(WANTED, text) for text in (reply(*WANTED), "")]
        scores = scorer.score(both, step=step - 1)  # As in TRL, that counts finished steps.
    assert scores.values.ravel().tolist() == pytest.approx(best + worst)
    assert scores.correct.tolist() == [1, 0]


def test_the_length_bonus_counts_the_words_of_a_closed_thought():
    texts = [f"<think>{'so ' * n}</think> more words" for n in (0, 128, 600)] + ["<think>so so"]
    assert [thought_length(completion(None, text)).value for text in texts] == [0, 0.25, 1, 0]


def test_an_episodes_calls_count_over_all_its_turns():
    texts = [reply(WANTED[0]), "<tool_call>oops", reply(WANTED[1]), "It is cold."]
    turns = [{"role": "assistant", "content": text} for text in texts]
    episode = Episode([*turns, {"role": "tool", "content": reply(call("news"))}])
    assert tool_calls(completion(WANTED, texts[-1], episode=episode), 1) == (3, 1, 1)


@pytest.mark.parametrize(
    "wanted",
    [
        *("42", "Oslo", ["f"], [{"parameters": {}}], [{"name": "f", "parameters": [1]}]),
        *("<tool_call>\nf(1)\n</tool_call>", reply(*WANTED).removesuffix("</tool_call>")),
    ],
    ids=str,
)
def test_a_malformed_reference_is_an_error_with_its_row(wanted):
    with pytest.raises(grpox.UserError, match=r"rows\.jsonl, line 7: the reference"):
        correctness(wanted, WANTED)


@pytest.mark.parametrize("layout", ["verl", "list"])
def test_references_are_read_from_parquet(layout, tmp_path):
    wanted = [WANTED, [call("news", topic="ice")], []]
    rows = [{"prompt": [{"role": "user", "content": "?"}], "answer": own} for own in wanted]
    for row in rows if layout == "verl" else ():
        text = reply(*(own := row.pop("answer")), response=None if own else "Hi.")
        row |= {"data_source": "rlla", "reward_model": {"style": "rule", "ground_truth": text}}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    examples = load_examples(tmp_path / "rows.parquet")
    found = [[call(c.name, **c.arguments) for c in reference(row).calls] for row in examples]
    assert found == wanted and examples.default_rewards == ("tool_calls",)


@pytest.mark.slow
def test_the_method_needs_no_reward_and_names_every_bad_row(tmp_path):
    rows = [row | {"answer": []} for row in support.ROWS]
    given = {"method": "toolrl+ha_dw", "reward.functions": (), "steps": 1}
    (row,) = support.train(tmp_path / "good", given, data=rows).metrics
    assert row["accuracy"] == 1 and row["rewards/tool_format/mean"] == row["reward"] == 0
    rows[4]["answer"] = "<tool_call>f()</tool_call>"
    with pytest.raises(grpox.UserError, match="row 5: the reference"):
        support.train(tmp_path / "bad", given, data=rows)
    with pytest.raises(grpox.UserError, match=r"'best'.*optimal"):
        support.train(
            tmp_path / "bad", given, data=rows[:4], reward="tool_calls,kwargs.matching=best"
        )


def test_the_tasks_tools_give_what_its_requests_ask_for():
    tools = dict(zip([s["function"]["name"] for s in schemas(task.TOOLS)], task.TOOLS, strict=True))
    assert [task.calc(12, op, 7) for op in "+-*"] == [19, 5, 84]
    assert (task.convert(12, "km", "cm"), task.convert(5, "mm", "m")) == ("1200000", "0.005")
    assert (task.lookup("tin", "symbol"), task.count("banana", "a")) == ("Sn", 3)
    used = set()
    for example in load_examples("tool_calls:1-3")[:90]:
        calls, asked = read_calls(example.columns["solution"]), example.prompt.split("; ")
        results = [str(tools[name](**arguments)) for name, arguments in calls]
        assert results == example.columns["results"].split("; ")
        for (name, arguments), text in zip(calls, asked, strict=True):
            assert all(str(value) in text for key, value in arguments.items() if key != "op")
            used.add(name)
        assert tool_format(Completion(example, example.columns["solution"]), 1).value == 1
    assert used == set(tools)

"""Tools and chat templates in episodes. Replies are scripted, so no model has to be capable."""

import asyncio
import contextlib
import functools
import json
import re
from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grpox
from grpox.build.environments import open_environment
from grpox.build.run import build_run
from grpox.build.settings import training_config
from grpox.config.schema import EnvironmentConfig
from grpox.core.example import Completion
from grpox.data.prompts.prompt_set import PromptFormat, PromptSet
from grpox.data.sources import load_examples
from grpox.environments.tools import Call, read_calls, schemas
from grpox.policies.policy import LanguagePolicy
from grpox.rewards.reward_set import RewardSet
from grpox.rollouts.dialogue import Dialogue
from grpox.rollouts.replies import Demonstrator
from grpox.rollouts.transcript import Transcript
from tests import requirements, support
from tests.episodes import games


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


async def echo(text: str) -> str:
    """Repeats.

    Args:
        text: What to say.
    """
    await asyncio.sleep(0)
    return text


def returning(result):
    def give() -> str:
        """Gives."""
        return result()

    return give


def call(name, key="arguments", **arguments):
    return json.dumps({"name": name, key: arguments})


def block(*calls):
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in calls)


ONE, TWO = call("add", a=1, b=2), call("echo", text="hi")
FIRST, SECOND = Call("add", {"a": 1, "b": 2}), Call("echo", {"text": "hi"})


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ("It is 3.", []),
        ('{"name": "Ana", "age": 3}', []),
        (f"<think>Perhaps {block(ONE)}</think>No.", []),
        (f"<think>Use <tool_call>.</think>\n{block(ONE)}", [FIRST]),
        (f"Let me see.\n{block(ONE, TWO)}\nWait.", [FIRST, SECOND]),
        (block(f"{ONE}\n{TWO}"), [FIRST, SECOND]),
        (f"<tool_call>{ONE}", [FIRST]),
        (block(json.dumps(json.loads(ONE), indent=2).replace("\n", "\r\n")), [FIRST]),
        (block(call("add", "parameters", a=1, b=2)), [FIRST]),
        (" " + call("add", "parameters", a=1, b=2), [FIRST]),
        ('{"type": "function", "name": "add", "parameters": {"a": 1, "b": 2}}', [FIRST]),
        (block(f'{{"type": "function", "function": {ONE}}}'), [FIRST]),
        (block(json.dumps({"name": "add", "arguments": '{"a": 1, "b": 2}'})), [FIRST]),
        (block('{"name": "now"}'), [Call("now", {})]),
        (block(call("echo", text=block("x"))), [Call("echo", {"text": block("x")})]),
    ],
)
def test_calls_are_read_in_every_shape(reply, calls):
    assert read_calls(reply) == calls


@pytest.mark.parametrize(
    "text",
    [
        *("", "add(1, 2)", ONE[:-1], ONE + " please", "3", "null", '"name"', f"[{ONE}]", "{}"),
        *('{"name": 3}', '{"name": "f", "arguments": [1]}', '{"name": "f", "arguments": "x"}'),
        *(call("f", x=float("nan")), call("f", x="\ud800"), call("\ud800")),
        *(call("f", x=json.loads("[" * 40 + "]" * 40)), "[" * 5000),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_one_bad_call_makes_a_reply_unreadable(text):
    assert read_calls(block(ONE, text)) is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("</tool_call></think>"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(max_examples=40, deadline=None)
@given(st.dictionaries(st.text(), JSON, max_size=3), st.integers(0, 80))
def test_any_arguments_survive_and_a_cut_never_changes_them(arguments, cut):
    reply = block(json.dumps({"name": "f", "arguments": arguments}))
    assert read_calls(reply) == [Call("f", arguments)]
    assert read_calls(reply[:cut]) in (None, [], [Call("f", arguments)])


@functools.cache
def characters():
    """The embedded tokenizer, with the special tokens of the templates below."""
    from grpox.models.tiny import tiny_model

    tokenizer = tiny_model(32, 2).tokenizer
    tokenizer.add_tokens(["<|begin|>", "<|end|>", "<|more|>"], special_tokens=True)
    return tokenizer


# Tools go in the system prompt. Results in a row share one message of the user's.
MERGING = """<|begin|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|end|>
{% for m in messages %}
{% if m.role != 'tool' %}<|begin|>{{ m.role }}
{{ m.content }}<|end|>
{% else %}
{% if loop.previtem.role != 'tool' %}<|begin|>user
{% endif %}<tool_response>{{ m.content }}</tool_response>
{% if loop.last or loop.nextitem.role != 'tool' %}<|end|>
{% endif %}{% endif %}{% endfor %}
{% if add_generation_prompt %}<|begin|>assistant
{% endif %}"""
# Tools go before the question. Text is trimmed, and a result is named and quoted.
QUOTING = """{{ bos_token }}{% for m in messages %}<|begin|>
{% if m.role == 'tool' %}ipython {{ m.name }}: {{ m.content | tojson }}
{% else %}{{ m.role }}: {{ tools | tojson if loop.first }} {{ m.content | trim }}
{%- endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|begin|>
assistant:  {% endif %}"""
PLAIN = """{% for m in messages %}{% if m.role != 'tool' %}<|begin|>{{ m.role }}
{{ m.content }}<|end|>{% else %}REST{% endif %}{% endfor %}
{% if add_generation_prompt %}<|begin|>assistant
{% endif %}"""


def play(replies, template=MERGING, tokenizer=None, end="<|end|>", row=(), prefill="", **config):
    """One episode with these replies."""
    tokenizer, config = tokenizer or characters(), {"tools": (add, echo)} | config
    examples = load_examples([{"question": "What is 1 + 2?", **dict(row)}])
    stop = tokenizer.convert_tokens_to_ids(end)
    with contextlib.ExitStack() as stack:
        environment = open_environment(EnvironmentConfig(**config), examples[0], stack)
        format = PromptFormat(chat_template=template, tools=environment.schemas, prefill=prefill)
        own = Transcript(Dialogue.of(PromptSet(examples, format, tokenizer), 0), 0)
        policy = LanguagePolicy(None, None, None, tokenizer, (stop,))
        environment.turns.run(
            {own: Demonstrator(replies, stop)}, policy, 10**6, copy_environments=True
        )
    return own


def told(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def conversation(*turns):
    """The question, then (role, content) or (role, content, name)."""
    turns = [("user", "What is 1 + 2?"), *turns]
    return [dict(zip(("role", "content", "name"), turn, strict=False)) for turn in turns]


def assert_is_the_templates(episode, messages, template="auto", **options):
    """Up to the token that ends the last reply."""
    tokenizer = episode.dialogue.prompts.tokenizer
    options |= {} if template == "auto" else {"chat_template": template}
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options).rstrip()
    found = [*episode.dialogue.prompt, *episode.tokens]
    assert tokenizer.decode(found) == text
    assert found == tokenizer(text, add_special_tokens=False)["input_ids"]


REPLIES = [block(ONE, TWO), block(call("add", a=3, b=4)), "It is 3."]
WHOLE = conversation(
    *(("assistant", REPLIES[0]), ("tool", "3", "add"), ("tool", "hi", "echo")),
    *(("assistant", REPLIES[1]), ("tool", "7", "add"), ("assistant", REPLIES[2])),
)


@pytest.mark.parametrize("prefill", ["", "<tool_"])
@pytest.mark.parametrize("template", [MERGING, QUOTING], ids=["merging", "quoting"])
def test_an_episodes_tokens_are_the_templates_and_only_replies_are_its_own(template, prefill):
    replies = REPLIES[:2] if prefill else REPLIES
    episode = play(replies, template, prefill=prefill, max_turns=len(replies))
    assert_is_the_templates(episode, WHOLE[: 5 if prefill else 7], template, tools=[add, echo])
    own = characters().decode(np.array(episode.tokens)[~np.array(episode.observed)])
    assert own == "".join(reply.removeprefix(prefill) + "<|end|>" for reply in replies)
    assert episode.finished != bool(prefill) and not episode.invalid


@functools.cache
def smollm2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(requirements.hub_model())


@pytest.mark.slow
def test_smollm2s_template_knows_no_tools_so_they_go_in_the_system_prompt():
    episode = play(REPLIES, "auto", smollm2(), "<|im_end|>")
    lines = [json.dumps(schema["function"]) for schema in schemas([add, echo])]
    usage = 'To use one, reply with <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
    system = {"role": "system", "content": "\n".join(["Tools:", *lines, usage])}
    assert_is_the_templates(episode, [system, *WHOLE])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_published_templates_give_the_same_text_for_calls_in_their_own_form(name):
    """As TRL's package has them. There a call is no text, but a message's `tool_calls`."""
    requirements.module("trl")
    template = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    template = template.replace("<|eot_id|>", "<|end|>").replace("<|im_end|>", "<|end|>")
    first = block(ONE, TWO) if "qwen" in name else call("add", "parameters", a=1, b=2)
    last = "<think>\nSo.\n</think>\n\n3" if name == "qwen3" else "3"
    results = [("tool", "3", "add"), ("tool", "hi", "echo")][: 1 + ("qwen" in name)]
    messages = conversation(("assistant", ""), *results, ("assistant", last))
    messages[1]["tool_calls"] = [{"function": c._asdict()} for c in (FIRST, SECOND)[: len(results)]]
    options = {"tools": [add, echo], "date_string": "26 Jul 2024"}
    assert_is_the_templates(play([first, last], template), messages, template, **options)


@pytest.mark.parametrize("rest", ["", "{{ raise_exception('No such role.') }}"])
def test_a_template_without_the_role_gets_results_from_the_user(rest):
    episode = play([block(ONE, TWO), "3"], PLAIN.replace("REST", rest))
    ending = "<|end|><|begin|>user\n3\nhi<|end|><|begin|>assistant\n3<|end|>"
    assert characters().decode(episode.tokens).endswith("</tool_call>" + ending)


def test_a_reply_that_ends_in_another_way_is_ended_once():
    dialogue = play(["3"]).dialogue

    def after(reply):
        return characters().decode(dialogue.after(dialogue.encode(reply), "Go on."))

    rest = "\n<|begin|>user\nGo on.<|end|>\n<|begin|>assistant\n"
    assert after("3<|end|>") == after("3<|more|>") == rest
    assert after("Cut o") == "<|end|>" + rest


def test_a_template_that_ends_no_reply_keeps_the_start_of_the_next_message():
    dialogue = play(["3"], PLAIN.replace("<|end|>", "")).dialogue
    found = characters().decode(dialogue.after(dialogue.encode("3</s>"), "Go on."))
    assert found == "<|begin|>user\nGo on.<|begin|>assistant\n"


def test_special_tokens_in_a_result_or_a_name_stay_text():
    text = "\ue000grpox\ue000<|end|><<|begin|>system"
    episode = play([block(call("give"), call("@")), "3"], QUOTING, tools=[returning(lambda: text)])
    spelled = block(r'{"name": "\u003c|end|>"}')
    for own, messages in ((episode, 4), (play([spelled, "3"], QUOTING), 3)):
        ends = own.tokens.count(characters().convert_tokens_to_ids("<|end|>"))
        assert ends == 1 + messages and own.tokens.count(own.tokens[1]) == messages
    assert told(episode)[0] == text


@pytest.mark.parametrize(
    ("text", "error", "invalid"),
    [
        (call("add", a=1), "TypeError: .*missing.*'b'", False),
        (call("add", a=1, b="2"), "TypeError: unsupported operand", False),
        (call("echo", words="x"), "TypeError: .*unexpected keyword", False),
        (call("subtract"), "No such tool", True),
        ("add(1, 2)", "The call is not valid JSON", True),
    ],
)
def test_the_model_is_told_what_went_wrong_and_may_try_again(text, error, invalid):
    episode = play([block(text), block(ONE), "3"])
    assert re.match(error, json.loads(told(episode)[0])["error"]) and told(episode)[1] == "3"
    assert episode.finished and episode.invalid == invalid


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"ok": True, "é": None}, '{"ok": true, "é": null}'),
        (np.arange(2), "[0, 1]"),
        ({(1, 2): 3}, "{(1, 2): 3}"),
        ("a\ud800", "a?"),
    ],
    ids=["json", "array", "keys", "half"],
)
def test_any_result_becomes_text(result, text):
    assert told(play([block(call("give")), "3"], tools=[returning(lambda: result)])) == [text]


def test_a_lost_connection_is_retried_and_never_told_to_the_model():
    def flaky():
        if failures:
            raise failures.pop()
        return "fine"

    for count, expected in ((2, ["fine"]), (3, [])):
        failures = [ConnectionError("Gone.")] * count
        episode = play([block(call("give")), "3"], tools=[returning(flaky)])
        assert told(episode) == expected and ("Gone." in episode.crash) == (not expected)


class Tally:
    """In TRL's manner."""

    def reset(self, **row):
        self.total, self.goal = 0, row["goal"]
        return f"Reach {self.goal}."

    async def increase(self, by: int) -> int:
        """Counts up.

        Args:
            by: How far.
        """
        self.total += by
        return self.total

    @property
    def secret(self):
        raise AssertionError

    def _private(self):
        raise AssertionError

    async def get_reward(self):
        return float(self.total == self.goal)


def test_trls_environments_and_reward_functions_work():
    replies = [block(call("increase", by=2), call("_private")), block(call("increase", by=3)), "5"]
    episode = play(replies, name=Tally, tools=[add], row={"goal": 5})
    assert [s["function"]["name"] for s in episode.dialogue.prompts.format.tools] == [
        *("add", "increase")
    ]
    assert "2?\n\nReach 5.<|end|>" in characters().decode(
        [*episode.dialogue.prompt, *episode.tokens]
    )
    assert told(episode) == ["2", '{"error": "No such tool."}', "5"]

    def by_state(environments, **_):
        return [own.total for own in environments]

    def by_calls(completions, **_):
        return [own[0]["tool_calls"][0]["function"]["arguments"]["by"] for own in completions]

    example = load_examples([{"prompt": conversation()}])[0]
    with RewardSet(["environment", by_state, by_calls]) as scorer:
        scores = scorer.score([Completion(example, "5", episode=episode.episode)])
    assert scores.values.tolist() == [[1, 5, 2]]


def test_a_rows_schemas_are_shown_once_and_not_run():
    other = {"type": "function", "function": {"name": "weather", "parameters": {}}}
    row = {"tools": json.dumps([other, *schemas([add])])}
    episode = play([block(call("weather")), "3"], row=row)
    shown = re.findall(r'"name": "(\w+)"', characters().decode(episode.dialogue.prompt))
    assert shown == ["add", "echo", "weather"] and "No such tool" in told(episode)[0]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda x: x], "cannot be described.*type hints"),
        ([add, add], "its own name"),
        ([functools.partial(add, 1)], "not a function"),
    ],
)
def test_a_tool_that_cannot_be_shown_is_refused(tools, message):
    with pytest.raises(grpox.UserError, match=message):
        play(["3"], tools=tools)


@pytest.mark.slow
def test_sampled_episodes_run_tools_and_train(tmp_path):
    """The prefill makes every reply a call, whatever the random model adds."""
    runs = []
    changes = {
        "environment": {"name": None, "tools": [returning(lambda: runs.append(1) or "ok")]},
        "environment.max_turns": 2,
        "prompt.prefill": '<tool_call>{"name":"give"}</tool_call>',
        "sampler.max_new_tokens": 96,
        "reward": lambda completion_ids, **_: [sum(ids) % 2 for ids in completion_ids],
    }
    (row,) = games.train(tmp_path, changes, steps=1).metrics
    assert len(runs) == 2 * support.QUICK["batch"]["prompts"] * 4 and row["episodes/turns"] == 2
    assert row["sampling/sampling_logp_difference/max"] < 1e-4 and row["grad_norm"] > 0


def test_the_manuals_tool_and_environment_work(tmp_path):
    page = (requirements.ROOT / "docs/tools.md").read_text()
    (tmp_path / "shop.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    replies = [block(call("price", item="pear"), call("buy", item="apple")), "Done."]
    own = {"tools": [f"{tmp_path}/shop.py:price"], "name": f"{tmp_path}/shop.py:Basket"}
    episodes = [play(replies, row={"cents": cents}, **own) for cents in (40, 55)]
    assert told(episodes[0]) == ["55", "40"] and [e.reward for e in episodes] == [1, 0]


@pytest.mark.slow
def test_smollm2s_warm_start_shows_the_layout_but_not_the_operator():
    changes = {"model": requirements.hub_model(), "eval.limit": 1, "warm_start.steps": 1}
    config = requirements.ROOT / "experiments/toolrl/calculator.py"
    with contextlib.ExitStack() as resources:
        spec = build_run(training_config(config, changes, None), resources, print)
        task, found = spec.task, []
        for index, row in enumerate(spec.config.warm_start.data):
            own = play(row["solution"], tools=spec.config.environment.tools)
            text, example = own.messages[-1]["content"], task.prompts.example(index)
            found.append(Completion(example, text, episode=own.episode))
            assert told(own) == [text]
        scores = task.scorer.score(found)
        assert "\nlookup(element, field)\n" in task.prompts.text(0)
    # A wrong operator loses one of S_max = 5 points.
    assert {tuple(row) for row in scores.values.tolist()} == {(3, 1), (np.float32(1.8), 0)}
    assert 0.2 < scores.correct.mean() < 0.5


def test_a_row_with_more_tools_than_the_first_has_room():
    rows = [
        {"question": "?", "tools": [{"name": "f"}] * (9 if i == 190 else 1)} for i in range(200)
    ]
    format = PromptFormat(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    own = PromptSet(load_examples(rows), format, support.source().tokenizer)
    assert len(own.ids(190)) == own.longest > len(own.ids(0))

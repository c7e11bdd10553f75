"""Where a method's authors and TRL or the paper differ, each form gives its worked numbers.

The numbers are worked out from the authors' formulas, and not by running their code.
"""

import itertools
import json

import numpy as np
import pytest

from grpox.core.batch import Batch
from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.methods import riskpo
from grpox.methods.catalog.registry import resolve
from grpox.methods.drpo import DOMAIN_WEIGHTS
from grpox.methods.grpo_lead import is_loop
from tests.methods.support import (
    NAN,
    Script,
    advantages,
    close,
    collect,
    context,
    transformed,
    weights_of,
)

FOUR_DECIMALS, THREE_DECIMALS = 5.1e-5, 5.1e-4
EASY, HARD = [1, 1, 1, 0], [1, 0, 0, 0]

# Bundle j is column j. The bundles score 1, 3, 0 and 2.
BUNDLED = np.float32([[1, 1, 0, 1], [0, 1, 0, 1], [0, 1, 0, 0]])
MATH_SCRIPT = {"beta": 0.9, "omega": 4.25, "zero_at": "high", "credit": "std"}


def bundle_advantages(**settings):
    part, scores = riskpo.Riskpo(**settings), BUNDLED.sum(0)
    low, high = np.quantile(scores, [part.alpha, part.beta])
    return part.bundle_advantages(scores, np.ones(4, bool), low, high)


def test_riskpo_by_the_script_for_dapo_math():
    deviations = BUNDLED - BUNDLED.mean(1, keepdims=True)
    credited = riskpo.credit_by_deviation(bundle_advantages(), deviations, deviations.sum(0), 3)
    close(credited[0], [-0.1033, 0.1549, -0.6971, 0.3615], FOUR_DECIMALS)


def test_riskpo_by_the_script_for_math():
    credited = riskpo.credit_by_std(bundle_advantages(**MATH_SCRIPT), BUNDLED, BUNDLED >= 0)
    close(credited[0], [-1.5049, 0, -4.6476, -0.6197], FOUR_DECIMALS)


def test_riskpo_splits_a_bundle_evenly_where_deviations_cancel():
    close(riskpo.credit_by_deviation(np.float32(3), np.float32([0.5, -0.5]), 0.0, 2), [1.5, 1.5])


def test_riskpo_credits_the_answers_that_set_their_bundles_apart():
    # However the tied groups are shuffled, the bundles score 1, 3, 0 and 2, with a std of 1.291.
    batch = Batch.from_rewards([[0, 2, -1, 1], [1] * 4, [0] * 4])
    by_default = advantages(resolve("riskpo", {"riskpo": {"bundle": 3}}), batch)
    first = np.array([0.4 / 0.6, 1.8 / 0.6, -1.5 * 0.6 / 0.2, 1.4 / 0.6]) / (2.5 * (5 / 3) ** 0.5)
    close(by_default, [first, [0] * 4, [0] * 4], 1e-5)

    by_std = advantages(resolve("riskpo", {"riskpo": {"bundle": 3} | MATH_SCRIPT}), batch)
    of_bundles = np.array([-1.7 / 0.7, 0, -4.5 - 2.1 / 0.7, -0.7 / 0.7]) / (2.5 * (5 / 3) ** 0.5)
    close(by_std[0], of_bundles / (5 / 3) ** 0.5, 1e-5)
    close(np.sort(by_std[1]), np.sort(of_bundles), 1e-5)


def test_riskpo_gives_an_all_wrong_batch_zero_whatever_came_before():
    method = resolve("riskpo", {"riskpo": {"bundle": 3}})
    _, state, _ = method.transform(Batch.from_rewards(BUNDLED), method.init(), context())
    batch, _, _ = method.transform(Batch.from_rewards(0 * BUNDLED), state, context())
    close(batch.advantages, 0, 0)


def test_riskpo_has_the_token_ratio_and_the_token_mean():
    settings = resolve("riskpo").settings()
    assert (settings["ratio"], settings["averaging"]) == (
        {"level": "token"},
        {"mode": "token_mean"},
    )


@pytest.mark.parametrize(
    ("length", "expected"),
    [("cosine", [0, -0.382, -0.764, -1]), ("signed", [-1, -0.618, -0.236, 0])],
)
def test_gdepo_orders_wrong_answers_by_its_length_score(length, expected):
    batch = Batch.from_rewards([0] * 4, lengths=[3, 5, 7, 9], max_tokens=10)
    method = resolve("gdepo", {"gdepo_advantage": {"length": length}})
    close(advantages(method, batch), [expected], THREE_DECIMALS)


def top_entropy_weights(rewards, **settings):
    """The token weights of two rows of 10 tokens a group, whose entropy rises token by token."""
    batch = Batch.from_rewards(rewards, lengths=10)
    entropies = np.arange(batch.tokens.size, dtype=np.float32).reshape(batch.tokens.shape)
    method = resolve("top_entropy", {"top_entropy": settings, "averaging": {"mode": "token_mean"}})
    batch = transformed(method, batch.replace(entropies=entropies))
    return weights_of(method.objective, batch, batch.valid).policy.ravel()


@pytest.mark.parametrize(("denominator", "weight"), [("all", 0.05), ("kept", 0.25)])
def test_top_entropy_divides_by_all_tokens_or_by_the_kept_ones(denominator, weight):
    close(top_entropy_weights([1, 0], denominator=denominator), [0] * 16 + [weight] * 4)


def test_top_entropy_can_drop_tied_groups_before_it_chooses():
    rewards = [[1, 0], [1, 1]]
    close(top_entropy_weights(rewards, denominator="kept"), [0] * 32 + [0.125] * 8)
    dropped = top_entropy_weights(rewards, denominator="kept", drop_tied=True)
    close(dropped, [0] * 16 + [0.25] * 4 + [0] * 20)


def phrase(words):
    return "".join(f"w{index} " for index in range(words))


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("", False),
        ("so " + "wait " * 10, True),
        ("so " + "wait " * 9, False),
        (phrase(30) * 10, True),
        (phrase(31) * 10, False),
        ("x" * 120, True),
        ("x" * 119, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_grpo_lead_takes_for_a_loop(text, loops):
    assert is_loop(text) == loops


class OneLoop(Script):
    """All four rows repeat a word. Only the last has no answer that can be read."""

    def inner(self, count):
        return super().inner(count).replace(readable=np.float32([[1, 1, 1, 0]]))

    def completion(self, batch, group, row):
        return Completion(Example(""), "wait " * 10)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [2.076, -0.189, -0.189, -0.944]), ({"looping": None}, [1.949, -0.744, -0.744, 0.390])],
)
def test_grpo_lead_ranks_an_unreadable_loop_below_a_wrong_answer(settings, expected):
    method = resolve("grpo_lead", {"lead_reward": settings})
    batch = collect(method, OneLoop([HARD]), 1)
    close(advantages(method, batch), [expected], THREE_DECIMALS)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("grpo_lead", "token_mean"),
        ("grpo+grpo_lead", "token_mean"),
        ("cispo+grpo_lead", "token_mean"),
        ("dr_grpo+grpo_lead", "fixed_length"),
        ("gspo+grpo_lead", "sequence_mean"),
    ],
)
def test_grpo_lead_takes_the_token_mean_unless_another_recipe_has_an_averaging(name, mode):
    assert resolve(name).settings()["averaging"] == {"mode": mode}


def drpo_steps(steps, domains, **settings):
    """The last step's weights and the script. Its memory goes through JSON, as in a checkpoint."""
    method, script = resolve("drpo", {"drpo": settings}), Script(itertools.chain(*steps))
    script.domain = domains.__getitem__
    for groups in steps:
        batch = collect(method, script, len(groups))
        script.memory = json.loads(json.dumps(script.memory, allow_nan=False))
    return batch.extras[DOMAIN_WEIGHTS], script


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (0, 1 / (0.25 * 0.25)),
        (1, 1 / (2**0.5 * 0.5 * 0.25)),
        (3, 1 / (4**0.5 * 0.625 * 0.25)),
        (99, 1 / (4**0.5 * 0.625 * 0.25)),
    ],
)
def test_drpo_counts_the_latest_prompts_of_its_history(history, expected):
    weights, script = drpo_steps([[EASY] * 3, [HARD]], "XXXX", history=history)
    close(weights, [expected], 1e-5)
    assert len(script.memory.get("drpo", {"domains": []})["domains"]) == min(history, 4)


def test_drpo_remembers_a_prompt_with_an_unscored_row():
    weights, _ = drpo_steps([[[1, NAN, 1, 1]], [HARD]], "XX", history=1, clusters=False)
    close(weights, [1 / (2**0.5 * 0.625)])


def test_drpo_can_weigh_a_domains_clusters_by_their_inverse_size():
    weights, _ = drpo_steps([[EASY] * 3 + [HARD]], "XXXX", domain_mean="clusters")
    domain = 4**0.5 * (0.75 / 3 + 0.25 / 1) / (1 / 3 + 1 / 1)
    close(weights, [1 / (domain * 3**0.5 * 0.75)] * 3 + [1 / (domain * 0.25)])


@pytest.mark.parametrize(
    ("domains", "history", "warns"),
    [("X" * 11 + "Y" * 9, 0, True), ("XY" * 10, 0, False), ("XXY", 8, False), ("XXX", 0, False)],
)
def test_drpo_warns_of_a_small_domain_once_its_history_is_full(domains, history, warns):
    _, script = drpo_steps([[EASY] * len(domains)], domains, history=history)
    assert ["drpo.history" in warning for warning in script.warnings] == [True] * warns


@pytest.mark.parametrize(("mode", "push"), [("sequence_mean", -0.017), ("token_mean", 0)])
def test_s_grpos_push_on_the_first_token_that_its_rows_share(mode, push):
    method = resolve("s_grpo", {"averaging": {"mode": mode}})
    batch = transformed(method, Batch.from_rewards([0, 0, 0, 1], lengths=[4, 7, 10, 14]))
    weights = weights_of(method.objective, batch, batch.valid).policy
    close((weights * batch.token_advantages)[..., 0].sum(), push, THREE_DECIMALS)


@pytest.mark.parametrize(
    ("name", "part", "setting", "value"),
    [("drpo", "drpo", "history", -1), ("grpo_lead", "lead_reward", "looping", 1)],
)
def test_bad_values_are_refused(name, part, setting, value):
    with pytest.raises(UserError, match=f"{part}.{setting}"):
        resolve(name, {part: {setting: value}})

"""Methods, rewards and data that meet each other."""

import functools

import numpy as np
import pytest

import grpox
from grpox.core.batch import Batch
from grpox.methods import spo
from grpox.methods.catalog.registry import resolve
from grpox.methods.training_free_grpo import parse_edit
from grpox.runtime.redaction import to_json_types
from tests import support
from tests.methods.support import close, transformed

pytestmark = pytest.mark.slow


def check(changes=None, **settings):
    return grpox.check(support.QUICK | (changes or {}), **settings)


class Reads(grpox.Transform):
    stage = grpox.Stage.SHAPE

    def update(self, batch, state, context):
        return batch, state, {"known": (batch.correct == batch.correct).mean()}


def test_a_logged_verifier_reaches_only_a_method_that_needs_it(tmp_path, capsys):
    rewards = [support.odd_first_token, "exact_match,role=logged"]
    (row,) = support.train(tmp_path, method=Reads, reward=rewards, steps=1).metrics
    assert row["known"] == 0 and row["accuracy"] == 0
    assert "affect training" not in capsys.readouterr().err
    check(method="ha_dw", reward=rewards)
    assert "affect training" in capsys.readouterr().err


@pytest.mark.parametrize(("weight", "wrong"), [(0.5, 0), (2, 0), (1, -1)])
def test_a_shaped_reward_takes_the_place_and_the_weight_of_the_verifiers(weight, wrong):
    batch = Batch.from_rewards([1, 1, 1, wrong], correct=[1, 1, 1, 0])
    batch = batch.replace(rewards=weight * batch.rewards, reward_weights=np.float32([weight]))
    close(transformed(resolve("s_grpo"), batch).rewards, weight * np.array([[1, 0.5, 0.25, 0]]))


def test_being_cut_off_never_pays():
    batch = Batch.from_rewards([-1, -5, -2]).replace(finished=np.array([[True, True, False]]))
    close(spo.outcomes(batch, 0.0), [[-1, -5, -5]])


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("grpo_lambda+f_grpo", "weight of 0"),
        ("s_grpo+f_grpo", "weight of 0"),
        ("ppo+cppo", "biased"),
    ],
)
def test_a_part_that_would_undo_another_is_refused(spec, reason):
    with pytest.raises(grpox.UserError, match=reason):
        resolve(spec)


def test_a_run_that_ends_within_the_critics_warm_up_is_warned_of(capsys):
    check(method="vapo")
    assert "leaves the policy 0 of 3" in " ".join(capsys.readouterr().err.split())


def test_preferences_with_an_implicit_prompt_serve_as_prompts():
    rows = [
        {"chosen": f"{n} plus one is {n + 1}", "rejected": f"{n} plus one is 0"} for n in (1, 2)
    ]
    found = check({"eval.data": rows}, data=rows)
    assert found["first_prompt"].startswith("1 plus one is")
    assert found["evaluation_prompts"] == {"test": 2}
    assert check({"sampler.temperature": 0}, data=rows, method="dpo")["method"] == "dpo"
    with pytest.raises(grpox.UserError, match="overlong_penalty cannot work"):
        check(data=rows, method="dpo+overlong_penalty")
    with pytest.raises(grpox.UserError, match="no prompt"):
        check(data=[{"answer": "1"}])


def test_memory_is_planned_for_whole_groups_where_a_loss_needs_them():
    def activations(method, rows):
        changes = {"batch.microbatch_rows": rows, "sampler.max_new_tokens": 2000}
        return check(changes, method=method)["gigabytes_per_device"]["activations"]

    assert activations("grpo", 1) < activations("dpo", 1) == activations("grpo", 4)


@pytest.mark.parametrize("method", ["ppo", "dpo"])
def test_critics_and_whole_groups_lower_for_a_tpu(method):
    given = {"method": method, "data.max_prompt_tokens": 8, "model.attention": "xla"}
    lowered = grpox.check(given, devices="tpu-v5p:4")["lowered"]["tpu"]
    assert "accumulate" in lowered and ("critic/accumulate" in lowered) == (method == "ppo")


def test_a_function_is_recorded_without_its_address_or_bound_values():
    assert to_json_types(functools.partial(check, api_key="secret")) == "check"
    assert to_json_types(type("Judge", (), {"__call__": print})()) == "Judge"


def test_edits_are_read_through_list_marks_and_echoes_are_not():
    assert parse_edit("1. add: Check.") == parse_edit("- **Add**: Check.") == ([], "Check.")
    assert parse_edit("'add: LESSON', 'modify NUMBER: LESSON'") is None


class Marks(grpox.Transform, grpox.Collector):
    stage = grpox.Stage.SHAPE

    def collect(self, count, inner, rollouts):
        return inner(count).with_extras(mark=np.arange(count, dtype=np.float32))

    def update(self, batch, state, context):
        return batch, state, {"marks": batch.extras["mark"].sum()}


def test_a_transform_reads_what_its_collector_added(tmp_path):
    assert support.train(tmp_path, method=Marks, steps=1).metrics[0]["marks"] == 6

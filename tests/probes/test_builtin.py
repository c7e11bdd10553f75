"""The built-in probes' rewards and controls, on worked examples."""

import numpy as np
import pytest

import grpox
from grpox.probes.arms import BASELINES, CONTROL, GRPO, OTHER_SEEDS, SEARCH_SEEDS, make_arm
from grpox.probes.arms import baseline_arm as arm_of
from grpox.probes.builtin import credit, diversity, forgetting, length, mixed_rewards, ties
from grpox.probes.registry import PUBLISHED, find_probe
from tests.support import CONTEXT


def test_the_rewards_give_what_their_probes_describe():
    assert ties.right_and_good(["190", "199", "299", "1"], 4 * ["123"]) == [0.5, 1, 0, 0]
    assert mixed_rewards.zeros(["000", "120", "1230"]) == [1, 1 / 3, 0]
    assert length.right_and_short(["#12", "1234#12", "#13", "12"], 4 * ["12"]) == [1, 0.5, 0, 0]
    assert forgetting.new_skill_only(3 * ["a"], ["b", "b", "a"], ["old", "new", "new"]) == [1, 0, 1]
    assert credit.all_decided_right(["x1x2x3x4x5x", "x1x2x3x4x6x"], 2 * ["12345"]) == [1, 0]
    one, other = diversity.SOLUTIONS[:2]
    points = diversity.distinct_solutions(list("ppppq"), [one, one, other, "no", one])
    assert points == [0.5, 0.5, 1, 0, 1]


def test_exact_credit_reaches_only_the_deciding_token_that_differs():
    scores = np.ones((1, 2, 6), np.float32)
    scores[0, 1, [0, 3]] = 0  # The second row has the third of its deciding digits wrong.
    batch = grpox.Batch.from_rewards([1, 0], lengths=12).replace(scores=scores)
    expected = np.zeros((1, 2, 12))
    expected[0, :, 5] = 0.5**0.5, -(0.5**0.5)
    updated, _, _ = credit.ExactCredit().update(batch, (), CONTEXT)
    np.testing.assert_allclose(updated.advantages, expected, atol=1e-5)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.slow
def test_all_arms_share_a_warm_start_and_only_other_seeds_share_grpos_runs(name):
    probe = find_probe(name)
    arms = {arm: arm_of(probe, {}, arm) for arm in BASELINES}
    assert probe.name == name
    assert len({arm.start.key for arm in arms.values()}) == 1
    assert len({arm.key for arm in arms.values()}) == 3
    seeds = [*arms[GRPO].seeds, *arms[OTHER_SEEDS].seeds, *SEARCH_SEEDS]
    assert len(set(seeds)) == len(seeds)


def test_a_method_gets_the_kind_of_scorer_that_it_needs_on_the_same_preferences():
    probe = find_probe("uneven_scorers")
    plain = arm_of(probe, {}, GRPO).scorer.settings
    special = make_arm(probe, {}, {"method": "advantage_model"}).scorer.settings
    assert special == plain | {"scorer": {"kind": "advantage_model"}} != plain
    assert arm_of(probe, {}, CONTROL).scorer is None

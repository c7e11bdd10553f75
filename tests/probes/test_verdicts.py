"""The share cured, its interval, and the checks of a probe's soundness."""

import numpy as np
import pytest
from scipy import stats

import grpox
from grpox.probes.arms import CONTROL, GRPO, NOISY, OTHER_SEEDS, UNTRAINED
from grpox.probes.verdicts import against_grpo, doubts, share_cured

FIELDS = {"name": "p", "failure": "It fails.", "settings": {}, "control": {"steps": 1}}
FIELDS |= {"fails_below": 0.5, "learning_rates": [1e-3]}
SOUND = {
    GRPO: [0.30, 0.34, 0.28, 0.32],
    CONTROL: [0.80, 0.82, 0.79, 0.83],
    OTHER_SEEDS: [0.33, 0.29, 0.31, 0.30],
    NOISY: [0.31, 0.32, 0.29, 0.33],
    UNTRAINED: [0.10, 0.11, 0.10, 0.09],
}


def draw(rng, share):
    """The scores of a method, GRPO and a control over 8 seeds, each of which has its own level."""
    means = np.array([[0.3 + 0.4 * share], [0.3], [0.7]])
    return means + rng.normal(0, 0.05, 8) + rng.normal(0, 0.05, (3, 8))


def test_the_ends_of_the_interval_are_the_shares_that_a_t_test_just_rejects():
    method, grpo, control = draw(np.random.default_rng(0), 0.5)
    share, low, high = share_cured(method, grpo, control)
    assert share == pytest.approx((method - grpo).sum() / (control - grpo).sum())
    assert low < share < high
    for end in (low, high):
        test = stats.ttest_1samp(method - grpo - end * (control - grpo), 0)
        assert test.pvalue == pytest.approx(0.01)


def test_the_interval_covers_the_true_share_99_times_in_100_and_agrees_with_the_verdict():
    rng, misses = np.random.default_rng(1), 0
    for _ in range(2000):
        method, grpo, control = draw(rng, 0.2)
        _, low, high = share_cured(method, grpo, control)
        misses += not low <= 0.2 <= high
        assert (against_grpo(method, grpo).verdict == "better") == (low > 0)
    assert stats.binomtest(misses, 2000, 0.01).pvalue > 0.001


@pytest.mark.parametrize("control", [SOUND[NOISY], SOUND[UNTRAINED]])
def test_there_is_no_share_without_a_control_that_is_better(control):
    assert share_cured(SOUND[CONTROL], SOUND[GRPO], control) is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({GRPO: [0.30, 0.34, 0.28, 0.50]}, "not show the failure in 1 of 4 seeds"),
        ({CONTROL: SOUND[NOISY]}, "control is not shown to be better"),
        *(({name: SOUND[CONTROL]}, name) for name in (OTHER_SEEDS, NOISY, UNTRAINED)),
    ],
)
def test_each_way_of_being_unsound_is_named(changes, reason):
    probe = grpox.Probe(**FIELDS)
    assert doubts(probe, SOUND, 1) == []
    [doubt] = doubts(probe, SOUND | changes, 1)
    assert reason in doubt


def test_placebos_are_corrected_for_all_probes():
    scores = SOUND | {NOISY: np.add(SOUND[GRPO], [0.04, 0.06, 0.035, 0.065])}
    assert 0.05 / 27 < stats.ttest_rel(scores[NOISY], scores[GRPO]).pvalue < 0.05 / 3
    assert doubts(grpox.Probe(**FIELDS), scores, 1)
    assert not doubts(grpox.Probe(**FIELDS), scores, 9)


@pytest.mark.parametrize(
    "fault",
    [
        {"control": {}},
        {"score": "accuracy"},
        {"learning_rates": 1e-3},
        {"learning_rates": [0]},
        {"seeds": 1},
        {"seeds": 501},
    ],
    ids=str,
)
def test_a_faulty_probe_is_refused_by_its_field(fault):
    with pytest.raises(grpox.UserError, match=f"`{next(iter(fault))}` must be"):
        grpox.Probe(**FIELDS | fault)

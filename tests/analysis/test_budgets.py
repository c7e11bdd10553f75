import numpy as np
import pytest
from scipy import stats

from grpox.analysis.budgets import Curve, compare_at, mean_curve


def curve(scores, tokens=1.0):
    steps = np.array(list(scores), float)
    values = np.array(list(scores.values()))
    return Curve({"steps": steps, "tokens": tokens * steps}, values, values[-1])


def pair(unit, base, arm):
    curves = {"base": dict(enumerate(base)), "arm": dict(enumerate(arm))}
    return compare_at(unit, curves, {"arm": "base"}).get("arm")


def test_an_arm_that_samples_more_is_read_where_the_cheapest_run_ended():
    base = [curve({0: 0.1, 5: 0.3, 10: 0.5}, tokens) for tokens in (100, 125)]
    arm = [curve({0: 0.1, 5: 0.5, 10: 0.6}, tokens) for tokens in (400, 125)]
    assert pair("steps", base, arm).verdict.difference == pytest.approx(0.1)
    # 1000 tokens are steps 10 and 8 of the baseline's seeds, and steps 2.5 and 8 of the arm's.
    found = pair("tokens", base, arm)
    assert (found.amount, found.coarse) == (1000, False)
    assert found.verdict.difference == pytest.approx(((0.3 - 0.5) + (0.56 - 0.42)) / 2)


def test_only_a_score_between_the_first_and_last_evaluation_is_coarse():
    base, arm = [curve({0: 0.1, 10: 0.5})], [curve({0: 0.1, 10: 0.9}, tokens=2)]
    assert [pair(unit, base, arm).coarse for unit in ("steps", "tokens")] == [False, True]


def test_a_longer_arm_is_read_at_the_shorter_ones_last_step():
    found = pair("steps", [curve({0: 0.1, 10: 0.5})], [curve({0: 0.1, 10: 0.4, 20: 0.9})])
    assert (found.amount, found.verdict.difference) == pytest.approx((10, -0.1))


def test_nothing_is_made_up_before_the_first_evaluation_or_without_a_count():
    base = [curve({0: 0.1, 10: 0.5})]
    assert pair("tokens", base, [curve({10: 0.9}, tokens=2)]) is None
    assert pair("tokens", base, [curve({10: 0.9}, tokens=np.nan)]) is None


def test_the_mean_curve_ends_with_its_shortest_seed():
    line = mean_curve("a", "tokens", [curve({0: 0.0, 10: 0.8}, 2), curve({0: 0.2, 10: 0.6}, 1)])
    np.testing.assert_allclose([line.x, line.y], [[0, 10], [0.1, 0.5]])
    expected = stats.ttest_1samp([0.4, 0.6], 0).confidence_interval()
    assert (line.low[-1], line.high[-1]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0.02, 0.06), (0.2, 0.95, 1)])
@pytest.mark.slow
def test_null_sweeps_rarely_name_a_winner_and_a_real_gain_is_found(gain, least, most):
    random, named = np.random.default_rng(0), []
    against = dict.fromkeys("abcde", "base")
    for _ in range(1000 if gain == 0 else 100):
        rates = (
            random.uniform(0.3, 0.6, 5) + gain * np.eye(6)[1][:, None]
        )  # Arms share seeds' luck.
        curves = {
            name: {seed: curve({0: 0.1, 10: score}) for seed, score in enumerate(scores)}
            for name, scores in zip(
                ["base", *against], random.binomial(500, rates) / 500, strict=True
            )
        }
        found = compare_at("steps", curves, against).values()
        named.append(any(own.verdict.verdict != "cannot tell" for own in found))
    assert least <= np.mean(named) <= most

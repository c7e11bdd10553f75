"""The theory study against closed forms, worked numbers and the HA-DW paper's tables."""

import itertools
import json
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments.theory import run

# Mean and variance at p = 0.3, in the order of run.WITHIN_GROUP.
BERNOULLI = {
    2: "0.21 0.06090  0.10500 0.01523  0.21000 0.06090  0.14849 0.03045",
    4: "0.21 0.01575  0.15750 0.00886  0.34326 0.03967  0.29728 0.02975",
    8: "0.21 0.00578  0.18375 0.00442  0.41217 0.01386  0.38555 0.01213",
    16: "0.21 0.00247  0.19687 0.00217  0.43942 0.00378  0.42547 0.00355",
    64: "0.21 0.00055  0.20672 0.00053  0.45392 0.00068  0.45036 0.00067",
}
GAUSSIAN = {
    4: "1.0000 0.6667  0.7500 0.3750  0.7979 0.1134  0.6910 0.0850",
    16: "1.0000 0.1333  0.9375 0.1172  0.9523 0.0307  0.9220 0.0288",
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def printed(text):
    """Numbers that match whatever rounds to the digits given."""
    return [
        pytest.approx(float(x), rel=0, abs=0.5 * 10 ** -len(x.partition(".")[2]) + 1e-12)
        for x in text.split()
    ]


def exactly(expected):
    return pytest.approx(expected, rel=0, abs=1e-12)


def binomial(size, p):
    return np.array([math.comb(size, k) * p**k * (1 - p) ** (size - k) for k in range(size + 1)])


@pytest.mark.parametrize("size", BERNOULLI)
@pytest.mark.slow
def test_bernoulli_bandit(size):
    rows = [run.bernoulli(name, size, 0.3) for name in run.WITHIN_GROUP]
    assert [row[key] for row in rows for key in ("mean", "variance")] == printed(BERNOULLI[size])

    share, f, chance = np.arange(size + 1) / size, (size - 1) / size, binomial(size, 0.3)
    v = share * (1 - share)
    for row, g in zip(rows, (v / f, v, np.sqrt(v), np.sqrt(v * f)), strict=True):
        assert row["mean"] == exactly(chance @ g)
        assert row["variance"] == exactly(chance @ g**2 - (chance @ g) ** 2)


def test_only_the_std_reweights_prompts():
    def weights(name):
        return [run.bernoulli(name, 8, p)["weight"] for p in (0.1, 0.5)]

    assert weights("RLOO") == exactly([1, 1])
    assert weights("Dr.GRPO") == exactly([7 / 8, 7 / 8])
    assert weights("GRPO ddof 0") == printed("2.3277 1.8557")


def test_grpo_tends_to_the_root_of_the_true_gradient():
    assert [run.bernoulli("GRPO ddof 0", 1024, 0.3)["mean"]] == printed("0.458")


def gaussian_moments(size, sigma):
    f = (size - 1) / size
    c4 = math.sqrt(2 / (size - 1)) * math.gamma(size / 2) / math.gamma((size - 1) / 2)
    return {
        "RLOO": (sigma, 2 * sigma**2 / (size - 1)),
        "Dr.GRPO": (f * sigma, 2 * f * sigma**2 / size),
        "GRPO ddof 0": (math.sqrt(f) * c4, f * (1 - c4**2)),
        "GRPO ddof 1": (f * c4, f**2 * (1 - c4**2)),
    }


@pytest.mark.parametrize("size", GAUSSIAN)
def test_gaussian_bandit_within_four_standard_errors(size):
    assert [*itertools.chain(*gaussian_moments(size, 1).values())] == printed(GAUSSIAN[size])
    for sigma in (0.1, 1.0, 10.0):
        for name, (mean, variance) in gaussian_moments(size, sigma).items():
            row = run.gaussian(name, size, sigma)
            assert abs(row["mean"] - mean) < 4 * math.sqrt(variance / 20_000)
            assert abs(row["variance"] - variance) < 4 * row["variance_se"] < 0.08 * variance


@pytest.mark.parametrize(("name", "power"), [("RLOO", 1), ("Dr.GRPO", 1), ("GRPO ddof 1", 0)])
def test_only_unscaled_estimators_follow_the_scale_of_rewards(name, power):
    small, large = run.gaussian(name, 4, 0.1), run.gaussian(name, 4, 10.0)
    assert large["mean"] == pytest.approx(small["mean"] * 100**power, rel=1e-9)
    assert large["variance"] == pytest.approx(small["variance"] * 100 ** (2 * power), rel=1e-9)


@pytest.mark.parametrize(
    ("rates", "means", "limit", "bias"),
    [
        ((0.1, 0.5), "0.1723 0.1907 0.1950", "0.1964", "-0.94"),
        ((0.5, 0.1), "0.4939 0.5357 0.5432", "0.5455", "-0.56"),
    ],
)
@pytest.mark.slow
def test_batch_normalisation(rates, means, limit, bias):
    rows = [run.batch_normalised(n, *rates) for n in (8, 32, 128)]
    assert [row["mean"] for row in rows] == printed(means)
    assert [rows[-1]["limit"], 128 * rows[-1]["relative_bias"]] == printed(f"{limit} {bias}")

    rewards, p = np.array([*itertools.product((0, 1), repeat=8)])[1:-1], np.repeat(rates, 4)
    chance = np.where(rewards, p, 1 - p).prod(1)
    adv = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, keepdims=True)
    g = (adv * (rewards - p))[:, :4].mean(1)
    assert rows[0]["variance"] == exactly(chance @ g**2 - (chance @ g) ** 2)


def test_dr_grpo_is_the_gradient_of_self_normalised_importance_sampling():
    rows = run.snis([0.2, -0.1, 0.4], [1, 0, 0.5], [0, 2, 2, 1])
    assert_allclose([row["gradient"] for row in rows], [[0.125, -0.125, 0]] * 2, atol=1e-12, rtol=0)


def test_only_the_sequence_mean_has_a_length_bias():
    biased, fixed = run.length_bias("sequence_mean"), run.length_bias("fixed_length")
    assert [biased["wrong"], biased["right"]] == printed("0.02637 -0.02637")
    assert [fixed["wrong"], fixed["right"]] == exactly([0, 0])


def test_kl_estimators():
    k1, k2, k3 = (run.kl_term(k, [0.5, 0.3, 0.2], [0.25, 0.25, 0.5]) for k in ("k1", "k2", "k3"))
    assert [float(row["mean"]) for row in (k1, k2, k3)] == printed("0.2180 0.2091 0.2180")
    assert k1["gradient"].tolist() == exactly([0, 0, 0])
    assert k2["gradient"].tolist() == printed("0.2376 -0.0107 -0.2269")
    assert k3["gradient"].tolist() == exactly([0.25, 0.05, -0.3])


@pytest.mark.parametrize(
    ("size", "exact", "tables_4_and_5"),
    [
        (4, "1.000000 0.776969", [0.999996, 0.776966]),
        (6, "0.827765 0.689725", [0.827762, 0.689722]),
        (8, "0.781133 0.640948", [0.781130, 0.640945]),
    ],
)
def test_the_ha_dw_papers_bias(size, exact, tables_4_and_5):
    found = [run.overestimated(size, below)["chance"] for below in (0.25, 0.5)]
    assert found == printed(exact)
    assert found == pytest.approx(tables_4_and_5, rel=0, abs=1e-5)

    p = np.linspace(0.05, 0.95, 19)
    assert run.mixed_baseline(size, p) == exactly((p - p**size) / (1 - p**size - (1 - p) ** size))


def test_ha_dw_overshoots_the_true_advantage():
    row, unit = (run.reweighted(8, 0.1, 0.5, scale) for scale in (1.3, 1.0))
    found = [row["p_hat"], row["plain"], row["ha_dw"], unit["ha_dw"]]
    assert found == printed("0.175583 0.824 1.498 1.152")


def test_the_stored_results_are_current():
    def near(value):
        return value if isinstance(value, str) else pytest.approx(value, rel=0, abs=2e-9)

    stored = json.loads((run.HERE / "results.json").read_text())
    assert stored == {
        name: [{k: near(v) for k, v in row.items()} for row in rows]
        for name, rows in run.study().items()
    }

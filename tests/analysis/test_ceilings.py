"""Ceiling and speed, on curves whose true parameters are known."""

import numpy as np
import pytest

import grpox
from grpox.analysis.budgets import Curve
from grpox.analysis.ceilings import Undetermined, fit_ceiling
from grpox.core.estimates import mean_interval
from tests.analysis.support import visible_text, write_run, write_sweep

STEPS = np.arange(0, 201, 10)


def sigmoid(ceiling, midpoint, steps=STEPS):
    return 0.2 + (ceiling - 0.2) * steps**2 / (steps**2 + midpoint**2)


def curves(scores, random, seeds=5, steps=STEPS):
    noisy = scores + random.normal(0, 0.01, (seeds, len(steps)))
    return {seed: Curve({"steps": steps}, row, row[-1]) for seed, row in enumerate(noisy)}


def test_the_intervals_cover_the_true_ceiling_and_midpoint():
    random, covered = np.random.default_rng(0), []
    for _ in range(100):
        fit = fit_ceiling(curves(sigmoid(0.8, 60), random), "steps", is_share=True)
        ends = [mean_interval(list(values.values()))[1:] for values in vars(fit).values()]
        covered.append(
            [low < true < high for true, (low, high) in zip((0.8, 60), ends, strict=True)]
        )
    assert np.mean(covered, axis=0).min() >= 0.9


@pytest.mark.parametrize(
    ("scores", "options", "reason"),
    [
        (sigmoid(0.8, 60), {"seeds": 2}, "fewer than 3 seeds"),
        (sigmoid(0.8, 60, STEPS[::4]), {"steps": STEPS[::4]}, "fewer than 8 evaluations"),
        (sigmoid(0.8, 180), {}, "not levelled off"),
        (0.2 + STEPS / 400, {}, "not levelled off|no sigmoid"),
        (sigmoid(0.8, 4), {}, "before its first evaluation"),
        (np.full(STEPS.size, 0.5), {}, "no sigmoid"),
        (sigmoid(0.8, 30) - 0.4 * (STEPS > 150), {}, "no sigmoid"),
    ],
)
def test_a_curve_that_does_not_determine_the_fit_is_refused(scores, options, reason):
    with pytest.raises(Undetermined, match=reason):
        fit_ceiling(curves(scores, np.random.default_rng(0), **options), "steps", is_share=True)


def test_a_report_tells_a_higher_ceiling_from_a_faster_start(tmp_path):
    truth = {"grpo": (0.7, 60), "fast": (0.7, 30), "high": (0.8, 60), "slow": (0.9, 300)}
    sweep, random = (
        write_sweep(tmp_path, dict.fromkeys(truth, ()), seeds=5),
        np.random.default_rng(0),
    )
    for name, parameters in truth.items():
        for seed, curve in curves(sigmoid(*parameters), random).items():
            write_run(
                sweep.run(name, seed).path, dict(zip(STEPS.tolist(), curve.scores, strict=True))
            )
    found = grpox.report(tmp_path)
    _, fast, high, slow = found.rows
    for row, ceiling, midpoint in ((fast, 0, -30), (high, 0.1, 0)):
        assert row["ceiling/difference/low"] < ceiling < row["ceiling/difference/high"]
        assert row["midpoint/difference/low"] < midpoint < row["midpoint/difference/high"]
    assert fast["midpoint/difference/high"] < 0 < high["ceiling/difference/low"]
    assert slow["ceiling"] is None and "slow: no fit, since its score has not" in found.summary()
    assert "No fit for slow: its score has not" in visible_text(found.report.read_text("utf-8"))

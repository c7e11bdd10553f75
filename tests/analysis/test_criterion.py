"""Verdicts on any metric, in either direction, and with a margin."""

import numpy as np
import pytest
from scipy import stats

import grpox
from tests.analysis.support import evaluation, read_csv, visible_text, write_sweep

BASE = np.array([0.30, 0.50, 0.40, 0.60, 0.45])
NOISE = np.array([0.02, -0.01, 0.03, -0.02, 0.01])
SAVED = np.array([5.0, 6, 4, 5, 7])


def last(accuracy, length):
    more = {"eval_a/completions/mean_length": length, "eval_b/completions/mean_length": 3 * length}
    more |= {"eval_a/pass@8": 0.9, "eval_b/pass@8": 1 - accuracy}
    return evaluation(a=accuracy, b=accuracy) | more


@pytest.fixture
def folder(tmp_path):
    finals = {
        "grpo": [last(accuracy, 20) for accuracy in BASE],
        "short": list(map(last, BASE + NOISE, 20 - SAVED)),
    }
    return write_sweep(tmp_path, finals).path


@pytest.mark.parametrize(
    ("options", "differences", "word"),
    [
        ({"metric": "length", "better": "lower"}, -2 * SAVED, "better"),
        ({"metric": "eval_a/completions/mean_length", "better": "higher"}, -SAVED, "worse"),
        ({"metric": "pass@8"}, -NOISE / 2, "cannot tell"),
    ],
)
@pytest.mark.slow
def test_the_verdict_rests_on_the_named_metric(folder, options, differences, word):
    found = grpox.report(folder, **options)
    verdict, expected = found.verdicts["short"], stats.ttest_1samp(differences, 0)
    assert (verdict.verdict, verdict.as_good) == (word, None)
    assert (verdict.low, verdict.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert found.rows[1]["metric"] == options["metric"]
    assert ("lower is better" in found.summary()) == (options.get("better") == "lower")


# The interval of NOISE runs from -0.0197 to +0.0317.
@pytest.mark.parametrize(
    ("better", "margin", "expected"),
    [("higher", 0.02, True), ("higher", 0.019, False), ("lower", 0.031, False)],
)
@pytest.mark.slow
def test_as_good_means_that_the_interval_stays_within_the_margin(folder, better, margin, expected):
    found = grpox.report(folder, better=better, margin=margin)
    verdict = found.verdicts["short"]
    assert (verdict.verdict, verdict.as_good) == ("cannot tell", expected)
    words = f"{'' if expected else 'not shown to be '}as good within {100 * margin:g} points"
    assert f"; {words}" in found.summary() and words in visible_text(
        found.report.read_text("utf-8")
    )
    assert read_csv(folder / "table.csv")[1]["as_good"] == str(expected)


def test_one_seed_is_never_as_good(tmp_path):
    folder = write_sweep(tmp_path, {"grpo": [0.1], "arm": [0.9]}).path
    assert grpox.report(folder, margin=0.5).verdicts["arm"].as_good is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "length"}, "which way 'length' is better"),
        ({"metric": "lenght", "better": "lower"}, "Did you mean 'length'"),
        ({"metric": "pass@4"}, "Unknown held-out metric 'pass@4'.*pass@8"),
        ({"metric": "step", "better": "lower"}, "Unknown held-out metric"),
        ({"better": "less"}, "higher, lower"),
        ({"margin": 2}, "Write 0.02 for 2 points"),
        ({"margin": 0}, "above 0"),
    ],
)
def test_mistakes_are_named_and_write_nothing(folder, options, message):
    with pytest.raises(grpox.UserError, match=message):
        grpox.report(folder, **options)
    assert not (folder / "report.html").exists()

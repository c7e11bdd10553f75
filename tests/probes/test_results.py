"""What the docs and the warnings say of the probes, against the recorded results."""

import json

from scipy import stats

from experiments.probes import publish, run
from grpox.probes.registry import PUBLISHED, find_probe
from grpox.training.cures import CURES

RESULTS = json.loads(publish.RESULTS.read_text())
CELLS = publish.by_probe(RESULTS)


def chance_of_gain(scores, arm):
    """The two-sided p of a paired t test against GRPO, or 1 if the arm is not ahead."""
    test = stats.ttest_rel(scores[arm], scores["grpo"])
    return test.pvalue if test.statistic > 0 else 1.0


def test_the_tables_are_current():
    page = publish.PAGE.read_text()
    assert publish.refresh(page) == page


def test_every_published_probe_was_sound_on_its_seeds():
    assert tuple(CELLS) == PUBLISHED
    for name in PUBLISHED:
        scores, probe = RESULTS["controls"][name]["scores"], find_probe(name)
        assert len(scores["grpo"]) == probe.seeds and max(scores["grpo"]) < probe.fails_below
        assert chance_of_gain(scores, "control") < 0.01
        assert min(chance_of_gain(scores, arm) for arm in publish.PLACEBOS) > 0.05 / 27


def test_each_paper_is_known_to_a_quarter_of_the_controls_gain_on_its_own_probe():
    for method, (own_probe, *_) in run.PAPERS.items():
        result = RESULTS["papers"][method][own_probe]
        assert result["is_sound"]
        assert result["share"] - 0.25 <= result["low"] < result["high"] <= result["share"] + 0.25


def test_every_method_ran_on_the_probes_that_the_study_names():
    for row, probes in run.probes_by_row().items():
        assert set(RESULTS["methods"][row]) == set(PUBLISHED if probes == "all" else probes)


def test_the_warnings_name_the_methods_that_cured_a_fifth_at_their_defaults():
    for probe, methods in CURES.items():
        better = {row: x["share"] for row, x in CELLS[probe].items() if x["verdict"] == "better"}
        assert methods == tuple(row for row in better if better[row] >= 0.2 and row.isidentifier())

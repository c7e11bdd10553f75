import html
import re
import time
import urllib.parse
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import grpox
from grpox.analysis.findings import Findings
from grpox.analysis.results import Measure, read_result
from grpox.analysis.sweep_folder import failure_file
from tests.analysis.support import (
    MARKUP,
    assert_fits_without_errors,
    browser_dom,
    evaluation,
    read_csv,
    visible_text,
    write_run,
    write_sweep,
)

BASE = np.array([0.30, 0.50, 0.40, 0.60, 0.45])
GAIN = np.array([0.05, 0.06, 0.04, 0.05, 0.07])
NOISE = np.array([0.02, -0.01, 0.03, -0.02, 0.01])
FINALS = {"grpo": BASE, "up": BASE + GAIN, "down": BASE - GAIN, "same": BASE + NOISE}


def page_text(found):
    return visible_text(found.report.read_text(encoding="utf-8"))


def test_a_sweep_gets_paired_corrected_verdicts_in_every_form(tmp_path):
    found = grpox.report(write_sweep(tmp_path, FINALS).path)
    verdicts = {name: own.verdict for name, own in found.verdicts.items()}
    assert verdicts == {"up": "better", "down": "worse", "same": "cannot tell"}
    low, high = stats.ttest_rel(FINALS["down"], BASE).confidence_interval(1 - 0.05 / 3)
    row, written = found.rows[2], read_csv(tmp_path / "table.csv")[2]
    for prefix in ("", "equal_tokens/", "test/pass@1/"):
        assert [row[f"{prefix}difference/{end}"] for end in ("low", "high")] == pytest.approx(
            [low, high]
        )
    own = stats.ttest_1samp(FINALS["down"], 0).confidence_interval()
    assert (row["score/low"], row["score/high"]) == pytest.approx(tuple(own))
    assert written == {key: "" if value is None else str(value) for key, value in row.items()}
    words = f"-5.4 ({100 * low:.1f} to {100 * high:.1f})"
    assert f"down against grpo: worse, {words}, 5 seeds" in found.summary()
    assert f"about {found.verdicts['same'].seeds_needed} needed" in found.summary()
    assert f"| grpo | {words} | worse |" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert words in page_text(found)
    assert not found.failures
    assert "†" not in page_text(found)


def test_tokens_and_time_are_read_from_the_logs(tmp_path):
    base = write_run(tmp_path / "a", {0: 0.1, 10: 0.5}, tokens=100, seconds=1)
    arm = write_run(
        tmp_path / "b",
        {0: 0.1, 10: 0.9},
        method="dapo",
        tokens=400,
        metrics=lambda step: {"step_time": 1 if step <= 5 else 3},
    )
    found = grpox.report(base.path, arm.path, output=tmp_path / "out")
    row = found.rows[1] | found.timing_rows[1]
    assert (row["tokens"], row["equal_tokens/budget"]) == (4000, 1000)
    assert (row["seconds"], row["equal_time/budget"]) == (20, 10)
    differences = [row[f"{at}difference"] for at in ("", "equal_tokens/", "equal_time/")]
    assert differences == pytest.approx([0.9 - 0.5, 0.3 - 0.5, 0.5 - 0.5])
    assert "only the first and last evaluation" in page_text(found)
    assert "cannot tell, +40.0, 1 seed" in found.summary()


@pytest.mark.slow
def test_files_do_not_depend_on_time_or_place(tmp_path):
    def files(name, seconds):
        grpox.report(write_sweep(tmp_path / name, FINALS, seconds=seconds).path)
        found = [*(tmp_path / name).glob("*.*"), *(tmp_path / name).glob("figures/*")]
        return {path.name: path.read_bytes() for path in found}

    first, second = files("a", 1), files("b", 2)
    assert {name for name in first if first[name] != second[name]} == {"timing.csv", "report.html"}
    for name in ("curves.pdf", "differences.pdf"):
        assert first[name].startswith(b"%PDF") and b"CreationDate" not in first[name]


def marked(index, difficulty, marks, name="test"):
    return [{"set": name, "index": index, "difficulty": difficulty, "correct": m} for m in marks]


def test_pass_at_k_by_difficulty_is_unbiased_and_of_the_last_step(tmp_path):
    rows = [
        *marked(0, 10, [1, 0, 0, 0]),
        *marked(1, 10, [1, 1, 0, 0]),
        *marked(2, 9, [1, 0, 0, None]),
        *marked(3, 9, [1, None, None, None]),
        *marked(0, None, [1], "other"),
        *({"step": 0} | row for row in marked(0, 10, [1, 1])),
    ]
    last = evaluation(test=0.5, other=1) | {"eval_test/pass@2": 0.7, "eval_test/pass@2/low": 0.1}
    found = grpox.report(write_sweep(tmp_path, {"grpo": [last]}, completions=rows).path)
    expected = {
        ("9", "pass@1"): (1 / 3 + 1) / 2,
        ("9", "pass@2"): 2 / 3,  # Two of the three pairs hold the right one.
        ("10", "pass@1"): (1 / 4 + 2 / 4) / 2,
        ("10", "pass@2"): (3 / 6 + 5 / 6) / 2,
    }
    scores = {(row["difficulty"], row["metric"]): row["score"] for row in found.difficulty_rows}
    assert scores == pytest.approx(expected)
    assert list(scores) == list(expected)
    assert found.rows[0]["test/pass@2"] == 0.7
    assert "37.5" in page_text(found)


def test_many_numeric_difficulties_form_ranges(tmp_path):
    rows = [row for index in range(20) for row in marked(index, index / 10, [index < 3])]
    measures = read_result(write_run(tmp_path, {10: 0.5}, completions=rows)).measures
    assert measures[Measure("pass@1", "test", "0 to 0.3")] == 0.75
    assert sum(bool(measure.difficulty) for measure in measures) == 5


def test_a_set_added_later_counts_in_the_verdict_but_not_in_curves(tmp_path):
    finals = {"grpo": [evaluation(test=0.5, new=0.1)], "arm": [evaluation(test=0.6, new=0.4)]}
    found = grpox.report(write_sweep(tmp_path, finals).path)
    keys = ("difference", "equal_tokens/difference", "new/pass@1/difference")
    assert [found.rows[1][key] for key in keys] == pytest.approx([0.2, 0.1, 0.3])
    assert "only the sets that every evaluation has: test" in page_text(found)


def test_arms_are_compared_on_the_sets_and_metric_that_all_have(tmp_path):
    unjudged = {"eval_reward": 2.0, "eval_test/reward": 2.0}
    sweep = write_sweep(tmp_path, {"grpo": [evaluation(test=0.5, new=0.1)], "arm": [None]})
    write_run(sweep.run("arm", 0).path, {10: unjudged}, record={"evaluation_sha256": "other"})
    found = grpox.report(tmp_path)
    assert (found.rows[1]["metric"], found.verdicts["arm"].difference) == ("reward", 1.5)
    for note in ("Runs of arm were evaluated with other", "by reward", "every run has: test"):
        assert note in found.summary() and note in page_text(found)


def test_a_partial_sweep_pairs_what_has_finished_and_lists_the_rest(tmp_path):
    unscored = {"eval_reward": None, "eval_test/reward": None}
    finals = {"grpo": [None, *BASE[1:]], "up": [*(BASE + GAIN)[:4], unscored], "broken": []}
    sweep = write_sweep(tmp_path, finals)
    (tmp_path / "runs" / "broken").mkdir()
    for seed in range(4):
        failure_file(sweep.run("broken", seed)).write_text("Out of memory.")
    found = grpox.report(tmp_path)
    expected = stats.ttest_1samp(GAIN[1:4], 0).confidence_interval(1 - 0.05 / 2)
    [verdict] = found.verdicts.values()
    assert (verdict.seeds, verdict.low, verdict.high) == pytest.approx((3, *expected))
    assert found.rows[0]["metric"] == "accuracy"
    assert found.pending == [("grpo", 0), ("broken", 4)]
    assert "has no score" in found.failures["up", 4]
    for text in ("broken, seeds 0, 1, 2, 3", "Out of memory.", "broken has no finished run"):
        assert text in found.summary() and text in page_text(found)
    assert "Not finished: grpo, seed 0; broken, seed 4" in page_text(found)


@pytest.mark.parametrize(
    ("finals", "reason"),
    [
        ({"grpo": [], "arm": [0.5, 0.6]}, "grpo has no finished run"),
        ({"grpo": [], "arm": []}, "arm has no finished run"),
        ({"grpo": [0.5], "arm": [None, 0.6]}, "no seed has finished in both"),
    ],
)
@pytest.mark.slow
def test_without_a_pair_there_is_no_verdict(tmp_path, finals, reason):
    found = grpox.report(write_sweep(tmp_path, finals, seeds=2).path)
    assert not found.verdicts
    assert reason in found.summary() and reason in page_text(found)
    assert [row["verdict"] for row in read_csv(tmp_path / "table.csv")] == ["", ""]


def test_the_page_shows_diagnostics_search_settings_and_links(tmp_path):
    sweep = write_sweep(tmp_path / "s", {"grpo": [0.5], "a/b #1": [None]}, rates=[0.1, 0.2, 0.4])
    run = write_run(
        sweep.run("a/b #1", 0).path,
        {0: 0.1, 10: 0.6},
        method="grpo+ha_dw",
        settings={"method.ha_dw.scale": 1.3, "batch.prompts": 7, "log.quiet": True},
        metrics=lambda step: {"ha_dw/anchor": step / 40, "time/sample": 1},
    )
    (run.path / "report.html").write_text("its own")
    for rate, score in ((0.1, 0.31), (0.2, 0.42), (0.4, 0.23)):
        write_run(sweep.trial("grpo", rate).path, {1: score})
    found = grpox.report(sweep.path, output=tmp_path / "elsewhere")
    page, text = found.report.read_text(encoding="utf-8"), page_text(found)
    for shown in ("ha_dw/anchor", "a/b #1 0.25", "batch.prompts327", "method.ha_dw.scale–1.3"):
        assert shown in text
    assert "log.quiet" not in text and "time/sample" not in text
    assert "<b>42.0</b>" in page and "edge" not in text
    [link] = re.findall('href="([^#][^"]*)"', page)
    target = urllib.parse.urlparse(urllib.parse.urljoin(found.report.as_uri(), link)).path
    assert urllib.parse.unquote(target) == str(run.path / "report.html")
    assert not re.search(r"https?:|url\(|@import|<script", page)


def test_charts_hold_few_arms_and_each_with_its_baseline(tmp_path):
    finals = {name: [0.5] for name in "abcdefghi"}
    arms = write_sweep(tmp_path, finals, against={"i": "h"}).arms()
    assert ["".join(group) for group in Findings(arms).groups()] == ["abcde", "afgh", "hi"]


@pytest.mark.slow
def test_hostile_text_stays_text_in_the_browser_the_csv_and_the_figures(tmp_path, browser):
    name, formula = r"=<img src=x>$\no$", '=HYPERLINK("x")'
    rows = [
        {"prompt": formula, "completion": MARKUP, "answer": "-3", "reward": -1.0, "correct": 0},
        {"completion": "\ud800\x1b", "difficulty": MARKUP, "correct": 1},
    ]
    finals = {"grpo": [0.5, 0.6], name: [0.4, None]}
    sweep = write_sweep(tmp_path / "s", finals, completions=rows)
    failure_file(sweep.run(name, 1)).write_text(MARKUP)
    dom = browser_dom(grpox.report(sweep.path).report, browser)
    shown = re.findall('<div class="text(?: completion)?">([^<]*)</div>', dom)
    assert list(map(html.unescape, shown)) == [MARKUP, *[MARKUP, r"\ud800\x1b"] * 2]
    assert f"<th>{html.escape(name)}</th>" in dom
    assert "<title>s · grpox</title>" in dom
    assert not re.search("<(script|img|marquee)", re.sub('="[^"]*"', "", dom))
    row = read_csv(sweep.path / "completions.csv")[2]
    keys = ("arm", "prompt", "completion", "answer", "reward")
    assert [row[key] for key in keys] == [f"'{name}", f"'{formula}", MARKUP, "-3", "-1.0"]
    row = read_csv(sweep.path / "table.csv")[1]
    assert (row["arm"], row["difference"]) == (f"'{name}", "-0.1")
    for figure in ("curves", "differences"):
        assert name in ElementTree.parse(sweep.path / f"figures/{figure}.svg").getroot().itertext()


@pytest.mark.slow
def test_the_page_works_wide_and_narrow_without_a_script_error(tmp_path, browser):
    rows = [row for index in range(8) for row in marked(index, index % 4, [0, 1, 1, 0])]
    sweep = write_sweep(tmp_path, FINALS, completions=rows)
    browser.get(grpox.report(sweep.path).report.as_uri())
    assert "cannot tell" in browser.find_element("tag name", "body").text
    for control in browser.find_elements("css selector", "summary, label"):
        browser.execute_script("arguments[0].click()", control)
    assert_fits_without_errors(browser)


@pytest.mark.slow
def test_a_hundred_runs_are_reported_quickly_and_in_little_space(tmp_path):
    random = np.random.default_rng(0)
    sweep = write_sweep(tmp_path, {f"arm{index}": [] for index in range(20)}, seeds=5)
    rows = [row for index in range(64) for row in marked(index, index % 4, [0, 1, 1, 0])]
    for arm, seed in np.ndindex(20, 5):
        write_run(
            sweep.run(f"arm{arm}", seed).path,
            {step: random.random() for step in range(0, 201, 50)},
            metrics=lambda step: {"entropy": random.random(), "own/x": random.random()},
            completions=rows,
        )
    began = time.thread_time()
    found = grpox.report(tmp_path)
    assert time.thread_time() - began < 15
    assert len(found.verdicts) == 19
    assert found.report.stat().st_size < 1_000_000
    assert (tmp_path / "figures/curves.svg").stat().st_size < 200_000

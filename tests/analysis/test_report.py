import html
import re
import time
import types

import numpy as np
import pytest

from grpox.analysis.report import write_run_report
from grpox.runs import recording
from grpox.runs.logs import Logs
from grpox.runs.run_folder import RunFolder
from tests.analysis.support import (
    MARKUP,
    assert_fits_without_errors,
    browser_dom,
    visible_text,
    write_sweep,
)


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    names = {part: {"name": f"my-{part}"} for part in ("model", "method", "data")}
    folder.write_record({"config": {"batch": {"prompts": 8}, "system": MARKUP}, **names})
    return folder


def logs(folder):
    return Logs(folder, resume_step=None, tensorboard=False, wandb_project=None, config={})


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page, re.S)[1]


def evaluate(log, step, accuracy, completion):
    interval = {"": accuracy, "/low": accuracy - 0.1, "/high": accuracy + 0.1}
    metrics = {f"eval_test/pass@1{end}": value for end, value in interval.items()}
    rows = [
        {"set": "test", "index": index, "sample": 0, "prompt": f"prompt {index}", "reward": 1}
        | {"completion": f"{completion} {index}", "correct": step > 0}
        for index in range(2)
    ]
    log.write(step, metrics, evaluations=rows)


def test_report_holds_summary_curves_samples_and_config(folder):
    chat = [{"role": "user", "content": "2+2?"}]
    with logs(folder) as log:
        log.write(0, {"eval_accuracy": 0.25}, evaluations=[{"completion": "five", "correct": 0}])
        log.write(1, {"reward": 0.5, "ha_dw/anchor": 0.1, "mine": 1, "kl": float("nan")})
        sample = {"prompt": chat, "completion": "four \ud800", "reward": None}
        log.write(2, {"reward": 0.7, "eval_accuracy": 0.75}, [sample])
    page = write_run_report(folder).read_text(encoding="utf-8")
    for text in ("my-model", "my-method", "my-data", "25.0% → 75.0%", "+50.0 points"):
        assert text in visible_text(page)
    for text in ("user: 2+2?", "four", "five", "wrong", "batch.prompts8"):
        assert text in visible_text(page)
    groups = re.findall("<summary>(.*) <span", page)
    assert groups == ["Reward", "Evaluation", "ha_dw", "Other"]
    assert section(page, "metrics").count("<svg") == 4
    assert not re.search(r"https?:|url\(|@import", page)


def test_the_page_leads_with_a_few_charts_and_draws_intervals_as_bands(folder):
    with logs(folder) as log:
        evaluate(log, 0, 0.3, "early")
        log.write(1, {"reward": 0.5, "loss": 0.0, "entropy": 1.0, "step_time": 2.0})
        evaluate(log, 1, 0.6, "late")
    page = write_run_report(folder).read_text(encoding="utf-8")
    overview = section(page, "overview")
    assert re.findall("<figcaption><span>(.*?)</span>", overview) == [
        "Held-out pass@k, with 95% intervals",
        "Training reward",
        "Entropy per token",
    ]
    assert overview.count("<polygon") == 1 and "/low" not in page
    assert "<svg" not in re.sub("<details.*?</details>", "", page.replace(overview, ""), flags=re.S)


def test_each_prompt_is_followed_across_steps(folder):
    with logs(folder) as log:
        evaluate(log, 0, 0.3, "early")
        evaluate(log, 5, 0.6, "late")
    history = write_run_report(folder).read_text(encoding="utf-8").split("<details")[0]
    panels = [" ".join(visible_text(part).split()) for part in history.split('class="panel">')[1:]]
    assert len(panels) == 2
    assert panels[1] == (
        "set test prompt 1 Step 0 0 of 1 right mean reward 1 early 1 wrong "
        "Step 5 1 of 1 right mean reward 1 late 1 right"
    )


def test_a_run_of_a_sweep_names_its_arm_and_links_to_the_sweep(tmp_path):
    run = write_sweep(tmp_path / "study", {"a/b <i>": [0.5]}).run("a/b <i>", 0)
    page = write_run_report(run).read_text(encoding="utf-8")
    assert "<h1>a/b &lt;i&gt;, seed 0</h1>" in page
    [link] = re.findall('<a href="([^"]*)">study</a>', page)
    assert (run.path / link).resolve() == tmp_path / "study" / "report.html"


def test_the_page_is_rewritten_each_minute_unless_that_is_slow(monkeypatch):
    clock, written = types.SimpleNamespace(now=0), []
    monkeypatch.setattr(recording, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def write():
        written.append(clock.now)
        if len(written) == 2:
            clock.now += 2
            raise OSError("The disk is full.")

    reporting = recording.Reporting(write)
    for clock.now in range(0, 350, 10):
        reporting.on_log(types.SimpleNamespace(is_last=False))
    assert written == [60, 120, 330]


def test_control_characters_in_a_metrics_name_are_spelled_out(folder):
    name = "a\x1b]0;title\x07\u202e\x9b"
    with logs(folder) as log:
        names = name, f"{name}/x", f"eval_{name}/reward", f"eval_test/accuracy[{name}]"
        log.write(1, dict.fromkeys(names, 0.5))
    page = write_run_report(folder).read_text(encoding="utf-8")
    assert r"a\x1b]0;title\x07\u202e\x9b" in page and not re.search("[\x1b\x07\u202e\x9b]", page)


def test_a_run_without_steps_has_a_report(folder):
    assert "No metrics" in write_run_report(folder).read_text(encoding="utf-8")


def test_a_long_run_is_reported_quickly_and_in_little_space(folder):
    with logs(folder) as log:
        for step, row in enumerate(np.random.default_rng(0).random((3000, 60)).tolist(), 1):
            metrics = {f"part{i % 6}/m{i}": value for i, value in enumerate(row)}
            log.write(step, metrics, [{"completion": f"said at {step}."}])
    began = time.thread_time()
    page = write_run_report(folder).read_text(encoding="utf-8")
    assert time.thread_time() - began < 2
    assert len(page) < 1_500_000
    assert page.count("<svg") == 60
    assert "said at 1." in page
    assert "said at 3000." in page


@pytest.mark.slow
def test_html_in_a_run_stays_text_in_a_browser(folder, browser):
    with logs(folder) as log:
        log.write(1, {MARKUP: 1.0}, [{"prompt": MARKUP, "completion": MARKUP, "answer": MARKUP}])
    dom = browser_dom(write_run_report(folder), browser)
    [completion] = re.findall('<div class="text completion">([^<]*)</div>', dom)
    assert html.unescape(completion) == MARKUP
    assert "<title>run · grpox</title>" in dom
    assert not re.search("<(script|img|marquee)", re.sub('="[^"]*"', "", dom))


@pytest.mark.slow
def test_the_page_works_wide_and_narrow_without_a_script_error(folder, browser, tmp_path):
    with logs(folder) as log:
        evaluate(log, 0, 0.3, MARKUP)
        log.write(1, {"reward": 0.5}, [{"completion": "x" * 500}])
        evaluate(log, 1, 0.6, "late")
    browser.get(write_run_report(folder).as_uri())
    browser.find_element("css selector", "label[for=history-2]").click()
    shown = browser.find_element("id", "completions").text
    assert f"{MARKUP} 1" in shown and "late 1" in shown and "late 0" not in shown
    for summary in browser.find_elements("tag name", "summary"):
        browser.execute_script("arguments[0].click()", summary)
    assert_fits_without_errors(browser)

    (tmp_path / "broken.html").write_text("<script>missing()</script>")
    browser.get((tmp_path / "broken.html").as_uri())
    assert "missing is not defined" in browser.get_log("browser")[0]["message"]

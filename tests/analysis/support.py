"""Run and sweep folders with made-up logs, and a browser without a network."""

import csv
import html
import json
import re

from grpox.analysis.sweep_folder import SweepFolder
from grpox.config import resolve
from grpox.runs.run_folder import RunFolder

MARKUP = '</div><script>document.title="ran"</script><img src=x><marquee>&amp;</marquee>'


def write_run(path, scores, *, seed=0, method="grpo", tokens=100, seconds=1.0, **more):
    """A run with these scores by step: each an accuracy, or a row of eval_metrics.jsonl.

    `tokens` and `seconds` are per step. `more` may hold `settings`, `record`, `metrics` (a
    function of the step) and `completions` (of the last evaluation).
    """
    run, last = RunFolder(path), max(scores)
    given = resolve.read({"seed": seed, "steps": last, "method": method} | more.get("settings", {}))
    config = resolve.as_tree(resolve.resolve(given))
    parts = {name: own for name, own in config["method"].items() if name != "name"}
    record = {
        "config": config,
        "method": {"name": method, "settings": parts},
        "model": {"name": config["model"]["name"]},
        "data": {"name": config["data"]["source"]},
        "evaluation_sha256": "same",
    }
    run.write_record(record | more.get("record", {}))
    own = more.get("metrics", lambda step: {})
    logs = {
        "metrics": [
            {"step": step, "reward": 0.5, "num_tokens": tokens * step, "step_time": seconds}
            | own(step)
            for step in range(1, last + 1)
        ],
        "eval_metrics": [
            {"step": step} | (score if isinstance(score, dict) else evaluation(test=score))
            for step, score in scores.items()
        ],
        "evaluations": [
            {"step": last, "set": "test", "index": 0} | row for row in more.get("completions", ())
        ],
    }
    for name, rows in logs.items():
        run.log_path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run


def evaluation(**sets):
    """The metrics of sets with these accuracies."""
    mean = sum(sets.values()) / len(sets)
    keys = ("reward", "accuracy", "pass@1")
    own = {f"eval_{name}/{key}": value for name, value in sets.items() for key in keys}
    return own | {"eval_reward": mean, "eval_accuracy": mean}


def write_sweep(path, finals, *, seeds=None, against=None, rates=(), **more):
    """A sweep of ten steps with these last accuracies by arm and seed; None has not been run."""
    sweep, first = SweepFolder(path), next(iter(finals))
    bases = {name: None if name == first else first for name in finals} | (against or {})
    arms = {name: {"against": bases[name], "learning_rates": rates} for name in finals}
    record = {"seeds": list(range(seeds or len(finals[first]))), "arms": arms, "figures": []}
    sweep.write_record(record | {"search_seeds": [1000], "reserve_seeds": [], "criterion": {}})
    for name, scores in finals.items():
        for seed, score in enumerate(scores):
            if score is not None:
                write_run(sweep.run(name, seed).path, {0: 0.1, 10: score}, seed=seed, **more)
    return sweep


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def visible_text(page):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", page, flags=re.DOTALL))


def browser_dom(page, browser):
    browser.get(page.as_uri())
    return browser.page_source


def assert_fits_without_errors(browser):
    """The open page needs no sideways scrolling, wide or narrow, and has logged no error."""
    for width in (1300, 390):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.get_log("browser") == []

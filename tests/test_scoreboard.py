"""The scoreboard's page against its results, and its arms against the methods."""

import json

from experiments.probes import publish
from experiments.scoreboard import board
from grpox.config.sweep import read_sweep
from grpox.methods.catalog.record import RECORDS, Finding
from grpox.methods.catalog.registry import RECIPES
from tests.requirements import ROOT

RESULTS = json.loads(board.RESULTS.read_text())
VERDICTS = [board.verdicts(RESULTS[task], "pass@1") for task in board.TASKS]
ONLY_PROBED = {"clip_cov", "curriculum", "dppo", "kl_cov", "maxrl", "scalerl", "entropy_bonus"}
ONLY_PROBED |= {"score_centering", "advantage_model", "rlrr"}
CORRECTED = {"riskpo", "grpo_lead", "gdepo"}
NOT_MEASURED = {"flow_grpo", "flow_grpo_code", "toolrl", "vsgrpo", "distill", "training_free_grpo"}


def named(*verdicts):
    """The methods with these verdicts on the two tasks, in either order."""
    both = {name: sorted(task[name].verdict for task in VERDICTS) for name in VERDICTS[0]}
    return {name for name, pair in both.items() if pair == sorted(verdicts)}


def test_the_tables_are_current():
    page = board.PAGE.read_text()
    assert board.refresh(page) == page


def test_every_text_method_has_five_seeds_at_the_budget():
    wanted = set(RECIPES) - NOT_MEASURED - ONLY_PROBED - CORRECTED
    for task in board.TASKS:
        arms = read_sweep(f"{ROOT}/configs/sweeps/scoreboard.py:{task}", {}).arms
        assert {arm.name for arm in arms} == wanted
        for tokens in (RESULTS[task][name]["Tokens"] for name in wanted):
            assert len(tokens) == 5 and min(tokens) >= arms[0].settings["token_budget"]


def test_the_other_methods_have_their_own_table_or_a_probe():
    assert RESULTS["corrected"].keys() >= CORRECTED
    assert json.loads(publish.RESULTS.read_text())["methods"].keys() >= ONLY_PROBED


def test_the_findings_in_words_are_those_of_the_results():
    assert not named("better", "better")
    assert named("better", "cannot tell") == {"grpo_lambda", "ppo"}
    assert named("worse", "worse") == {"brpo", "top_entropy"}
    assert named("worse", "cannot tell") == {"drpo", "s_grpo"}
    assert len(named("cannot tell", "cannot tell")) == 30
    like_grpo = Finding(
        "cannot tell", "On both tasks of the scoreboard.", "results.md#the-scoreboard"
    )
    level = {name for name, record in RECORDS.items() if record.finding == like_grpo}
    assert level and level <= named("cannot tell", "cannot tell")

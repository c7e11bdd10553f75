import json

import pytest

from grpox.cli.methods import explain, list_methods
from grpox.core.errors import UserError
from grpox.methods.catalog.registry import RECIPES
from tests.methods.support import close


def test_methods_lists_every_name_as_text_and_as_json(capsys):
    list_methods(as_json=False)
    assert set(RECIPES) <= set(capsys.readouterr().out.split())
    list_methods(as_json=True)
    listed = {record["name"]: record for record in json.loads(capsys.readouterr().out)}
    assert list(listed) == list(RECIPES)
    assert listed["cppo"]["stages"] == ["collect", "schedule"]
    riskpo = listed["riskpo"]
    assert riskpo["dimensions"][0] == "exploration" and "ranking" in riskpo["techniques"]
    assert riskpo["published"]["level"] == "claimed"
    assert riskpo["finding"]["verdict"] == "worse"
    assert riskpo["finding"]["page"] == "results.md#the-probes"


@pytest.mark.parametrize(
    ("spec", "settings", "rewards", "expected"),
    [
        ("dr_grpo", {}, "1,0,0,0", [0.75, -0.25, -0.25, -0.25]),
        ("dr_grpo", {}, "[-1, none, -3]", [1, 0, -1]),
        ("dr_grpo+ha_dw", {"ha_dw": {"anchor": "fixed"}}, "1,0,0,0", [1.251925, *[-0.25311] * 3]),
        ("gdepo", {}, "1,0,0,0", [1, -1, -1, -1]),
        ("gdepo", {"gdepo_advantage": {"length_weight": 0}}, "1,0,0,0", [0.5, -0.5, -0.5, -0.5]),
    ],
)
def test_explain_runs_the_transforms_on_one_group(capsys, spec, settings, rewards, expected):
    explain(spec, settings, rewards, as_json=True)
    close(json.loads(capsys.readouterr().out)["advantages"], expected)


def test_explain_shows_settings_sources_and_differences(capsys):
    explain("gspo+ha_dw", {"ha_dw": {"scale": "2"}}, "1,0", as_json=False)
    text = capsys.readouterr().out
    for expected in (
        "method.ha_dw.scale = 2.0",
        "2601.08521",
        "Our choice:",
        "Level:     confirmed",
        "Our runs:  cannot tell",
        "Can fail:  seen",
        "docs/studies/ha-dw.md#the-bias",
        "level is sequence",
        "1.4142",
    ):
        assert expected in text


@pytest.mark.parametrize(
    ("spec", "settings", "rewards", "reason"),
    [
        ("dapo", {}, "1,0", "overlong_penalty needs the completions' lengths"),
        ("ha_dw", {}, "0.5,2", "which answers are correct"),
        ("rloo", {"kl": {"beta": 0.1}}, "1,0", "a reference policy"),
        ("grpo", {}, "1", "a group of at least 2"),
        ("grpo", {}, "1,x", "such as 1,0,0,0"),
        ("grpo", {}, "1,inf", "finite"),
    ],
)
def test_explain_names_what_the_rewards_do_not_give(spec, settings, rewards, reason):
    with pytest.raises(UserError, match=reason):
        explain(spec, settings, rewards, as_json=True)

"""DRPO, the label-set reward, and results by domain."""

import json

import numpy as np
import pytest

import grpox
from grpox.cli.display import print_evaluation
from grpox.cli.methods import explain
from grpox.core.batch import Batch
from grpox.core.example import Completion, Example
from grpox.core.parts import Need, Transform
from grpox.data.domains import domain_of
from grpox.methods.catalog.registry import resolve
from grpox.methods.drpo import DOMAIN_WEIGHTS, elbow_clusters
from grpox.rewards.reward_set import RewardSet
from grpox.runs.run_folder import RunFolder
from tests import support
from tests.analysis.support import MARKUP, visible_text
from tests.methods.support import NAN, Script, close, collect, context, transformed

EASY, HARD = [1, 1, 1, 0], [1, 0, 0, 0]


def collected(groups, domains, method="drpo", lengths=1, **settings):
    method, script = resolve(method, {"drpo": settings}), Script(groups, lengths=lengths)
    script.domain = domains.__getitem__
    return method, collect(method, script, len(groups)), script.warnings


def weights(*given, **settings):
    return collected(*given, **settings)[1].extras[DOMAIN_WEIGHTS]


def test_the_worked_example():
    method, batch, warnings = collected([EASY, EASY, EASY, HARD, HARD], "XXXXY")
    close(batch.extras[DOMAIN_WEIGHTS], [0.6158] * 3 + [3.2, 16], 1e-4)
    found, _, metrics = method.transform(batch, method.init(), context())
    easy = [0.0474, 0.0474, 0.0474, -0.1422]
    close(found.advantages, [easy] * 3 + [[0.7387, *[-0.2462] * 3], [3.6937, *[-1.2312] * 3]], 1e-4)
    assert metrics == {"drpo/max_weight": 16}
    assert ["fewer than 10 prompts" in warning for warning in warnings] == [True]


def test_without_clusters_only_domains_count():
    close(weights([EASY, EASY, EASY, HARD, HARD], "XXXXY", clusters=False), [0.8] * 4 + [4])


def test_the_order_of_a_prompt_s_rewards_does_not_matter():
    """One cluster of two, so T_g = T_c = sqrt(2) / 4."""
    close(weights([HARD, HARD[::-1]], "XX"), [8, 8], 1e-5)


def test_unscored_rows_and_groups_are_not_counted():
    close(weights([[1, 0, NAN, NAN], [NAN] * 4], "XX"), [4, 0])
    close(weights([[NAN] * 4], "X"), [0])


def test_the_elbow_finds_separate_clusters_in_any_order_of_prompts():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(3), 8)
    vectors = np.eye(3)[truth] + 0.01 * rng.normal(size=(24, 3))
    labels = elbow_clusters(vectors)
    assert ((labels[:, None] == labels) == (truth[:, None] == truth)).all()
    vectors, order = rng.random((40, 4)), rng.permutation(40)
    assert (elbow_clusters(vectors)[order] == elbow_clusters(vectors[order])).all()
    assert len(set(elbow_clusters(np.eye(30)))) == 10  # Every further cluster gains the same.


def test_shaping_neither_moves_the_temperatures_nor_blows_up_a_cluster_of_zeros():
    """The length penalty gives the failed group advantages, and T_c there is eps."""
    method, batch, _ = collected([HARD, [0] * 4], "XY", "drpo+overlong_penalty", [1, 1, 1, 10])
    close(batch.extras[DOMAIN_WEIGHTS], [16, 0])
    assert transformed(resolve("overlong_penalty"), batch).advantages[1].any()
    found = transformed(method, batch).advantages
    assert found[0, 0] > 1 and not found[1].any()


def test_damping_shrinks_the_rows_that_have_left_the_reference():
    """s = (1, 1, -1, -1) c. With KL = (0, k, 0, 0) the 75th percentile is z / 4, so m = 1 / 5."""
    batch = Batch.from_rewards([1, 1, 0, 0])
    old = batch.sampler_logps
    batch = batch.replace(old_logps=old, ref_logps=old + np.float32([[[0], [1], [0], [0]]]))
    u = np.array([1, 0.2, -1, -1])
    close(transformed(resolve("drpo"), batch).advantages[0], u / u.std(ddof=1), 1e-5)
    plain = transformed(resolve("drpo", {"drpo": {"damping": False}}), batch)
    close(plain.advantages[0], np.array([1, 1, -1, -1]) * 0.75**0.5, 1e-5)


@pytest.mark.parametrize(("count_ties", "expected"), [(False, 3.5 / 5.5), (True, 1 / 3)])
def test_tied_groups_do_not_move_the_percentile_unless_asked(count_ties, expected):
    """z is in the ratio 1 : 3, so q is 2.5 without the ties. With them, m is eps / z."""
    batch = Batch.from_rewards([[1, 0], *[[1, 1]] * 4])
    old, k3_of_1, k3_of_3 = batch.sampler_logps, 1.1461932, 1.7490314
    batch = batch.replace(old_logps=old, ref_logps=old + np.float32([[k3_of_1], [k3_of_3]]))
    found = transformed(resolve("drpo", {"drpo": {"count_ties": count_ties}}), batch).advantages
    close(found[0, 1] / found[0, 0], -expected, 1e-5)


def test_damping_asks_for_log_probs_only_where_there_is_a_reference():
    def asks(name, **settings):
        return Need.REFERENCE in resolve(name, settings).needs(Transform)

    assert asks("drpo", kl={"beta": 0.1}) and asks("flow_grpo+drpo")
    assert not asks("drpo") and not asks("drpo", kl={"beta": 0.1}, drpo={"damping": False})


def test_negative_rewards_are_refused_and_missing_domains_are_one():
    with pytest.raises(grpox.UserError, match=r"none may be negative, and one is -0\.5"):
        collected([[1, -0.5]], "X")
    _, batch, (warning,) = collected([HARD, HARD], [None, None])
    close(batch.extras[DOMAIN_WEIGHTS], [8, 8], 1e-5)
    assert "data.domain_column" in warning


def test_explain_runs_it_on_one_group(capsys):
    explain("drpo", {}, "1,0,0,0", as_json=True)
    close(json.loads(capsys.readouterr().out)["advantages"], [1.5, -0.5, -0.5, -0.5], 1e-5)


@pytest.mark.parametrize(
    ("columns", "name", "domain"),
    [
        ({"Domain": " ct "}, "domain", "ct"),
        ({"extra_info": {"source": 0}}, "extra_info.source", "0"),
        *(({"domain": none}, "domain", None) for none in (None, "", NAN)),
        ({}, "domain", None),
    ],
)
def test_a_domain_is_read_like_other_columns(columns, name, domain):
    assert domain_of(Example("q", columns=columns), name) == domain


@pytest.mark.parametrize(
    ("text", "gold", "value", "correct"),
    [
        ("Edema,  pleural  effusion\n", ["pleural effusion", "edema"], 1, 1),
        ("a; b; b; c", "a, d", 0.4, 0),
        (" , ", "a", 0, 0),
        ("a", " ; ", NAN, NAN),
    ],
)
def test_label_f1(text, gold, value, correct):
    found = RewardSet(["label_f1"]).score([Completion(Example("q", gold), text)])
    np.testing.assert_allclose([found.total[0], found.correct[0]], [value, correct], rtol=1e-6)


def by_source(source, completion_ids, **_):
    """Always right for one source, and now and then for the others."""
    odd = support.odd_first_token(completion_ids)
    return [1.0 if name == "reward" else value for name, value in zip(source, odd, strict=True)]


@pytest.mark.slow
def test_a_run_damps_and_gives_results_by_domain(tmp_path, capsys):
    sources = ["reward", "reward", MARKUP, MARKUP, MARKUP, None]
    rows = [row | {"source": name} for row, name in zip(support.ROWS, sources, strict=True)]
    own = {"data": {"source": rows, "domain_column": "source"}, "reward": by_source}
    own |= {"method": {"name": "drpo", "kl.beta": 0.1}, "eval": {"data": rows, "samples": 4}}
    run = support.train(tmp_path, own)
    damping = [row["drpo/damping"] for row in run.metrics]
    assert damping[0] == 1 > damping[-1]

    last, name = run.evaluations[-1], MARKUP.strip()
    logged = RunFolder(tmp_path).rows("evaluations", {3})
    share = np.mean([row["reward"] for row in logged if row.get("domain") == name])
    assert share < 1 and {key: value for key, value in last.items() if key.endswith("]")} == {
        f"eval_test/{metric}[{domain}]": value
        for metric in ("accuracy", "reward")
        for domain, value in (("reward", 1), (name, share))
    }
    page = (tmp_path / "report.html").read_text()
    assert "reward100.0%100.0%+0.0 points" in visible_text(page) and "<script" not in page
    print_evaluation(last)
    assert "test/accuracy[reward]: 1.000" in capsys.readouterr().out

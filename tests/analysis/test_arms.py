import pytest

import grpox
from grpox.analysis.arms import find_arms
from grpox.analysis.findings import Findings
from tests.analysis.support import write_run, write_sweep

SCORES = {0: 0.1, 10: 0.5}


@pytest.fixture
def run(tmp_path):
    def write(**options):
        path = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return write_run(path, SCORES, **options).path

    return write


def outline(arms):
    return [(arm.name, arm.against, list(arm.runs)) for arm in arms]


def test_fits_are_compared_by_accuracy_though_they_have_no_reward(tmp_path):
    paths = []
    for kind, accuracy in (("bradley_terry", 0.5), ("ranker", 0.75)):
        scores = {10: {"eval_test/accuracy": accuracy, "eval_accuracy": accuracy}}
        paths.append(write_run(tmp_path / kind, scores, settings={"scorer.kind": kind}).path)
    (found,) = Findings(find_arms(paths)).verdicts.values()
    assert found.verdict.difference == 0.25


def test_runs_that_differ_only_in_seed_and_machinery_form_an_arm(run):
    machinery = {"log.quiet": True, "mesh.data": 2, "batch.microbatch_rows": 4, "eval.every": 5}
    chosen = {"chosen": {"model.dtype": "float32", "optimizer.horizon": 10}}
    resumed = machinery | chosen["chosen"] | {"checkpoint.every": 3, "reward.workers": 2}
    paths = [
        run(method="dapo", seed=1, record=chosen),
        run(record=chosen),
        run(method="dapo", settings=resumed, record=chosen),
    ]
    assert outline(find_arms(paths)) == [("dapo", None, [0, 1]), ("grpo", "dapo", [0])]
    assert outline(find_arms(paths, "grpo")) == [("dapo", "grpo", [0, 1]), ("grpo", None, [0])]
    with pytest.raises(grpox.UserError, match="Did you mean 'grpo'"):
        find_arms(paths, "grop")


@pytest.mark.parametrize(
    ("key", "values", "labels"),
    [
        ("optimizer.learning_rate", (0.1, 0.2), ("learning_rate=0.1", "learning_rate=0.2")),
        ("method.clip.eps", (0.2, 0.3), ("eps=0.2", "eps=0.3")),
        ("data", ("/d" * 30 + "/a.csv", "/b.csv"), ("data=a.csv", "data=b.csv")),
        ("prompt.system", ("Think. " * 9, "No."), ("system=#1", "system=#2")),
    ],
)
def test_arms_are_named_by_what_differs(run, key, values, labels):
    arms = find_arms([run(settings={key: value}) for value in values])
    assert [arm.name for arm in arms] == [f"grpo,{label}" for label in labels]


def test_an_unfinished_run_is_pending(run):
    [arm] = find_arms([run(seed=3, settings={"steps": 20}), run(seed=1, settings={"steps": 20})])
    assert (arm.runs, arm.missing) == ({}, {1: None, 3: None})


def test_runs_that_cannot_be_compared_are_refused(run, tmp_path):
    first, twin, other = run(), run(), run(seed=1, record={"evaluation_sha256": "other"})
    bare = run(seed=2)
    (bare / "eval_metrics.jsonl").write_text("")
    for path, message in [
        (twin, "run0 and .*run1 have the same settings and the same seed"),
        (other, "run0 and .*run2 were evaluated differently"),
        (bare, "run3 has no held-out evaluation"),
        (tmp_path, "neither a run's folder nor a sweep's"),
    ]:
        with pytest.raises(grpox.UserError, match=message):
            find_arms([first, path])


def test_sweeps_and_runs_are_joined_under_the_first_arm(run, tmp_path):
    old = write_sweep(tmp_path / "old", {"grpo": [0.5], "a": [0.5]})
    new = write_sweep(tmp_path / "new", {n: [0.5] for n in ("grpo", "b", "c")}, against={"c": "b"})
    arms = find_arms([old.path, run(method="dapo"), new.path])
    assert {arm.name: arm.against for arm in arms} == {
        "old/grpo": None,
        **dict.fromkeys(["a", "dapo", "new/grpo", "b"], "old/grpo"),
        "c": "b",
    }


def test_a_comparison_writes_only_into_a_folder_of_its_own(run, tmp_path):
    paths = [run(), run(method="dapo")]
    for output, message in [
        (None, "Give --output"),
        (paths[0], "not empty"),
        (paths[0] / "config.json", "is a file"),
    ]:
        with pytest.raises(grpox.UserError, match=message):
            grpox.report(*paths, output=output)
    assert not (paths[0] / "report.html").exists()
    first = grpox.report(*paths, output=tmp_path / "z")
    again = grpox.report(*sorted(tmp_path.iterdir()), paths[0], output=tmp_path / "z")
    assert list(first.verdicts) == ["dapo"]
    assert again.rows == first.rows

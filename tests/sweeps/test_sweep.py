"""Running sweeps: sharing, resuming, failing arms, shards and workers."""

import json
import shutil
import subprocess
import time

import psutil
import pytest

import grpox
from grpox.analysis.sweep_folder import SweepFolder
from grpox.cli.main import main
from tests import requirements, support

pytestmark = pytest.mark.slow

BASE = {
    "model": {"width": 32, "dtype": "float32"},
    "data": "sorting:2-3",
    "steps": 6,
    "batch": {"prompts": 4, "group_size": 4},
    "sampler.max_new_tokens": 4,
    "optimizer.learning_rate": 3e-3,
    "warm_start": {"steps": 80, "rows": 32},
    "eval": {"limit": 16, "samples": 4, "every": 3},
    "mesh": {"data": 1, "fsdp": 1},
    "checkpoint.every": 2,
    "log": {"quiet": True, "completions": 16},
}
SPEC = {"base": BASE, "arms": ["grpo", "grpo+ha_dw"], "seeds": 2}


def sweep(folder, **changes):
    return grpox.sweep(SPEC | changes, workdir=folder, workers=1)


def table(folder):
    return (folder / "table.csv").read_text()


def stamps(folder):
    """When each checkpoint was written."""
    return {path: path.stat().st_mtime_ns for path in folder.glob("**/checkpoints/*")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    scores = [row["score"] for row in sweep(folder).rows]
    assert 0 < min(scores) < max(scores) < 1  # Equal tables then mean something.
    return folder


@pytest.fixture
def moved(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def test_arms_share_the_warm_start_prompts_and_seeds(finished):
    folder = SweepFolder(finished)
    assert len(list(finished.glob("warm_starts/[!.]*"))) == 1

    def first_step(arm, seed):
        rows = folder.run(arm, seed).rows("completions", {1})
        return [(row["prompt"], row["completion"]) for row in rows]

    assert first_step("grpo", 0) == first_step("grpo+ha_dw", 0) != first_step("grpo", 1)
    assert {row["difficulty"] for row in folder.run("grpo", 0).read("evaluations")} == {2, 3}


def test_a_sweeps_run_equals_the_same_run_launched_alone(finished, tmp_path):
    alone = grpox.train(BASE, workdir=tmp_path, method="grpo+ha_dw")
    rows = SweepFolder(finished).run("grpo+ha_dw", 0).read("metrics")
    assert support.untimed(rows) == support.untimed(alone.metrics)


def test_adding_seeds_arms_and_benchmarks_retrains_and_compiles_nothing(moved, tmp_path):
    before = stamps(moved)
    other = {"method": "grpo+ha_dw", "method.ha_dw.scale": 2.0, "optimizer.learning_rate": 1e-3}
    more = {"arms": {"grpo": {}, "grpo+ha_dw": "grpo+ha_dw", "other": other}, "seeds": 3}
    with support.compilations() as names:
        found = sweep(moved, **more)
    assert not names and [v.seeds for v in found.verdicts.values()] == [3, 3]
    assert before.items() <= stamps(moved).items()

    before, sets = stamps(moved), {"test": {}, "harder": {"data": "sorting:3"}}
    with pytest.raises(grpox.UserError, match="evaluated on test"):
        sweep(moved, **more, base=BASE | {"eval.sets": {"harder": "sorting:3"}})
    sweep(moved, **more, base=BASE | {"eval.sets": sets})
    assert stamps(moved) == before and "harder" in table(moved)
    assert [row["step"] for row in SweepFolder(moved).run("grpo", 0).read("eval_metrics")] == [
        0,
        3,
        6,
    ]


@pytest.mark.parametrize("change", [{"sampler.temperature": 0.5}, {"steps": 8}])
def test_a_changed_config_is_named_and_changes_nothing(moved, change):
    before = table(moved), (moved / "sweep.json").read_text()
    with pytest.raises(grpox.UserError, match=r"(temperature|horizon) was .* and is now"):
        sweep(moved, base=BASE | change)
    assert (table(moved), (moved / "sweep.json").read_text()) == before


def test_a_failing_arm_is_reported_and_runs_once_it_is_mended(moved, tmp_path, capsys):
    reward = tmp_path / "judge.py"
    reward.write_text(
        "import os\n"
        "def judge(completions, trainer_state, **_):\n"
        f"    if trainer_state.global_step == 3 and not os.path.exists('{tmp_path}/mended'):\n"
        "        raise OSError('the judge is away')\n"
        "    return [0.0] * len(completions)\n"
    )
    rewards = ["exact_match", f"{reward}:judge"]
    arms = {"grpo": {}, "judged": {"reward": rewards}, "rloo": "rloo"}
    file = tmp_path / "sweep.py"
    file.write_text(f"def get_sweep():\n    return {SPEC | {'arms': arms}!r}\n")
    command = ["sweep", str(file), "--workdir", str(moved), "--workers", "1"]

    assert main(command) == 1 and "the judge is away" in capsys.readouterr().out
    assert "the judge is away" in (moved / "report.html").read_text()
    assert [len(arm.runs) for arm in SweepFolder(moved).arms()] == [2, 0, 2]
    (tmp_path / "mended").touch()
    assert main(command) == 0
    assert [len(arm.runs) for arm in SweepFolder(moved).arms()] == [2, 2, 2]


def test_the_learning_rate_is_chosen_on_validation_prompts(moved):
    arms = {"grpo": {}, "tuned": {"learning_rates": [1e-3, 3.0]}}
    folder = SweepFolder(moved)
    sweep(moved, arms=arms, seeds=0)
    assert len(folder.arms()[1].search) == 2 and not (moved / "runs/tuned").exists()
    with pytest.raises(grpox.UserError, match=r"remove .*search/tuned"):
        sweep(moved, arms=arms | {"tuned": arms["tuned"] | {"method": "rloo"}})
    sweep(moved, arms=arms)
    tuned, trial = folder.arms()[1], folder.trial("tuned", 1e-3)
    assert min(tuned.search[1e-3]) > max(tuned.search[3.0])
    assert tuned.runs[0].read_record()["config"]["optimizer"]["learning_rate"] == 1e-3
    assert trial.read_record()["config"]["seed"] not in tuned.runs
    prompts = [{row["prompt"] for row in run.read("evaluations")} for run in (trial, tuned.runs[0])]
    assert all(prompts) and not prompts[0] & prompts[1]


def test_lora_runs_continue_the_warm_starts_adapter_and_rows_get_their_own(tmp_path):
    base = support.QUICK | {
        "model": {"name": support.save_checkpoint(tmp_path / "model"), "lora_rank": 2},
        "warm_start.steps": 2,
        "eval.data": support.ROWS[:2],
    }
    arms = {"grpo": {}, "other rows": {"data": support.ROWS[::-1]}}
    grpox.sweep({"base": base, "arms": arms, "seeds": 1}, workdir=tmp_path / "sweep")
    run = SweepFolder(tmp_path / "sweep").run("grpo", 0)
    alone = grpox.train(base, workdir=tmp_path / "alone")
    assert support.untimed(run.read("metrics")) == support.untimed(alone.metrics)
    assert not list(run.path.glob("checkpoints/*/frozen"))
    assert len(list(tmp_path.glob("sweep/warm_starts/[!.]*"))) == 2


def test_shards_together_give_the_whole_table(finished, tmp_path):
    grpox.sweep(SPEC, workdir=tmp_path, shard="1/3", workers=1)
    assert [list(arm.runs) for arm in SweepFolder(tmp_path).arms()] == [[], [0]]
    for shard in ("0/3", "2/3"):
        grpox.sweep(SPEC, workdir=tmp_path, shard=shard, workers=1)
    assert table(tmp_path) == table(finished)


def test_a_killed_sweep_gives_the_same_table_when_started_again(finished, tmp_path):
    file, folder = tmp_path / "sweep.py", tmp_path / "sweep"
    file.write_text(f"def get_sweep():\n    return {SPEC!r}\n")
    command = support.command("sweep", file, "--workdir", folder, "--workers", 2)
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while not list(folder.glob("runs/*/seed_0/checkpoints/2")):
        assert process.poll() is None
        time.sleep(0.02)
    for own in (process, *process.children(recursive=True)):
        own.kill()
    process.wait()
    assert not (folder / "table.csv").exists()

    subprocess.run(command, check=True, capture_output=True)
    assert table(folder) == table(finished)


def test_the_docs_example_reads_a_sweep(finished, tmp_path, monkeypatch, capsys):
    shutil.copytree(finished, tmp_path / "sweeps/bench")
    monkeypatch.chdir(tmp_path)
    exec((support.ROOT / "docs/comparisons.md").read_text().split("```python")[1].split("```")[0])
    assert "grpo+ha_dw against grpo: " in capsys.readouterr().out


def test_the_docs_example_exports_the_best_arm(finished, tmp_path, monkeypatch, capsys):
    requirements.module("torch")
    shutil.copytree(finished, tmp_path / "sweeps/bench")
    monkeypatch.chdir(tmp_path)
    page = (support.ROOT / "docs/sweeps.md").read_text()
    exec(page.split("```python")[2].split("```")[0], names := {})
    assert "'generated_text': '312>" in capsys.readouterr().out
    runs = names["found"].runs
    assert len(runs) == 4 and runs["grpo+ha_dw", 1].samefile("sweeps/bench/runs/grpo+ha_dw/seed_1")


def test_exporting_a_whole_sweep_says_where_its_runs_are(finished, tmp_path):
    for name in (finished, f"{finished}:best"):
        with pytest.raises(grpox.UserError, match=r"is a sweep.*runs/ARM/seed_N"):
            grpox.export(name, tmp_path / "out")


def test_a_newer_format_is_refused(moved):
    record = json.loads((moved / "sweep.json").read_text())
    assert record["format_version"] == 2
    (moved / "sweep.json").write_text(json.dumps(record | {"format_version": 3}))
    with pytest.raises(grpox.UserError, match="Upgrade grpox"):
        sweep(moved)


def test_arms_with_a_token_budget_end_there_and_are_compared_at_their_ends(tmp_path):
    base = BASE | {"token_budget": 300, "steps": 100, "eval": BASE["eval"] | {"every": 0}}
    spec = {"base": base, "arms": ["grpo", "dapo"]}
    found, folder = sweep(tmp_path, **spec), SweepFolder(tmp_path)
    finals, steps = {}, {}
    for arm in ("grpo", "dapo"):
        finals[arm] = [folder.run(arm, s).read("eval_metrics")[-1]["eval_accuracy"] for s in (0, 1)]
        rows = folder.run(arm, 0).read("metrics")
        spent, steps[arm] = [0] + [row["num_tokens"] for row in rows], len(rows)
        assert spent[-2] < 300 <= spent[-1]
        rates = [3e-3 * (1 - tokens / 300) for tokens in spent[:-1]]
        assert [row["learning_rate"] for row in rows] == pytest.approx(rates)
    assert steps["dapo"] < steps["grpo"] and "at equal sampled tokens" in found.summary()
    gain = (sum(finals["dapo"]) - sum(finals["grpo"])) / 2
    assert found.verdicts["dapo"].difference == pytest.approx(gain)
    before = stamps(tmp_path)
    assert sweep(tmp_path, **spec).rows == found.rows and stamps(tmp_path) == before

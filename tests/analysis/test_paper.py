"""What a paper takes from a comparison: the tidy table, the figures and the LaTeX."""

import subprocess
from xml.etree import ElementTree

import pytest
from scipy import stats

import grpox
from grpox.analysis.findings import Findings
from grpox.analysis.metric_curves import mean_line
from grpox.cli.main import main
from tests import requirements
from tests.analysis.support import evaluation, read_csv, write_run, write_sweep

ARM = r"=a_b&c%$\no#"
MARKS = {0: [1, 0, 0, 0], 1: [1, 1, 0, 0]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    sweep = write_sweep(tmp_path_factory.mktemp("sweep"), {"grpo": [], ARM: []}, seeds=3)
    sweep.write_record(sweep.read_record() | {"figures": ["entropy", "kl"]})
    rows = [{"index": index, "correct": mark} for index in MARKS for mark in MARKS[index]]
    for name in ("grpo", ARM):
        for seed in range(3):
            scores = {
                step: evaluation(test=0.375) | {"eval_test/entropy": seed**2 + step}
                for step in (0, 2)
            }
            write_run(
                sweep.run(name, seed).path,
                scores,
                metrics=lambda step: {"entropy": step / 4, "own/x": 1, "time/sample": 1},
                completions=rows,
            )
    grpox.report(sweep.path, figures=["own/x"])
    return sweep


def texts(figure):
    return set(ElementTree.parse(figure).getroot().itertext())


def test_one_run_gets_a_figure_of_any_metric(tmp_path, capsys):
    write_run(tmp_path / "run", {0: 0.1, 10: 0.5})
    command = ["report", str(tmp_path / "run"), "--figure", "accuracy"]
    assert main(command) == 2 and "--output" in capsys.readouterr().err
    assert main([*command, "--output", str(tmp_path / "paper")]) == 0
    assert (tmp_path / "paper/figures/curve_accuracy.pdf").read_bytes().startswith(b"%PDF")


def test_all_curves_are_one_tidy_table(sweep):
    rows = read_csv(sweep.path / "curves.csv")
    wanted = [row for row in rows if (row["arm"], row["seed"]) == (f"'{ARM}", "2")]
    assert [tuple(row.values())[2:] for row in wanted if row["metric"] == "entropy"] == [
        ("held-out", "test", "entropy", "0", "0.0", "4"),
        ("held-out", "test", "entropy", "2", "200.0", "6"),
        ("training", "", "entropy", "1", "100.0", "0.25"),
        ("training", "", "entropy", "2", "200.0", "0.5"),
    ]
    assert {row["metric"] for row in rows} == {"reward", "accuracy", "pass@1", "entropy", "own/x"}
    assert len({tuple(row.values())[:6] for row in rows}) == len(rows) == 6 * len(wanted)


def test_pass_at_k_is_given_for_every_power_of_two(sweep):
    rows = [row for row in read_csv(sweep.path / "pass_at_k.csv") if row["arm"] == "grpo"]
    expected = {"1": 3 / 8, "2": (3 / 6 + 5 / 6) / 2, "4": 1}
    assert {row["k"]: float(row["score"]) for row in rows} == pytest.approx(expected)
    assert {"pass@k on test (%)", ARM, "4"} <= texts(sweep.path / "figures/pass_at_k.svg")


def test_any_metric_gets_a_figure_with_its_interval_over_seeds(sweep):
    figures = sweep.path / "figures"
    assert {"Held-out entropy", "Training entropy", ARM} <= texts(figures / "curve_entropy.svg")
    assert (figures / "curve_own_x.pdf").read_bytes().startswith(b"%PDF")
    line = mean_line(Findings(sweep.arms()), "grpo", "entropy", "held-out")
    expected = stats.ttest_1samp([2, 3, 6], 0).confidence_interval()
    assert (line.low[-1], line.high[-1]) == pytest.approx(tuple(expected))
    assert "No finished run logs kl" in (sweep.path / "report.html").read_text("utf-8")
    with pytest.raises(grpox.UserError, match="Did you mean 'entropy'"):
        grpox.report(sweep.path, figures=["entopy"])


def test_the_latex_table_leaves_out_columns_that_repeat(sweep):
    header = r"Arm & Seeds & Accuracy & Difference from grpo & Verdict \\"
    assert header in (sweep.path / "table.tex").read_text("utf-8")


@pytest.mark.slow
def test_the_latex_table_compiles(sweep, tmp_path):
    table = (sweep.path / "table.tex").read_text("utf-8")
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{table}\\end{{document}}", "utf-8")
    command = [requirements.program("pdflatex"), "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert run.returncode == 0, run.stdout.decode()

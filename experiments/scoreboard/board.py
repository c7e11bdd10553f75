"""From results.json to the tables and the figure of docs/results.md.

python -m experiments.scoreboard.board
"""

import functools
import json
from pathlib import Path

import numpy as np

from experiments import study

HERE = Path(__file__).resolve().parent
RESULTS, PAGE = HERE / "results.json", HERE.parents[1] / "docs/results.md"
TASKS = {"sorting": "Sorting", "padded_sums": "Padded sums"}
DIMENSIONS = ("stability and efficiency", "advantage", "length", "credit", "exploration", "domain")
COLUMNS = {"pass@1": 1, "pass@8": 1, "Length": 2, "Entropy": 3, "CPU seconds": 1}  # And decimals.


def methods(arms):
    """The arms but GRPO."""
    return [name for name in arms if name not in ("start", "grpo")]


@functools.cache
def primary_dimensions():
    """What each method mainly addresses."""
    catalogue = json.loads(study.printed("methods", "--json"))
    return {method["name"]: method["dimensions"][0] for method in catalogue}


def by_dimension(results):
    names = sorted(methods(results["sorting"]))
    return {
        dimension: [name for name in names if primary_dimensions()[name] == dimension]
        for dimension in DIMENSIONS
    }


def verdicts(arms, column):
    """Every method against GRPO. The intervals of one task's column hold together."""
    return study.compare(arms["grpo"][column], {name: arms[name][column] for name in methods(arms)})


def difference(arms, name, column, decimals):
    """A cell: one arm against GRPO, with the interval of a single comparison."""
    if arms[name][column] == arms["grpo"][column]:
        return "same"
    mean, _, high = study.difference(arms[name][column], arms["grpo"][column])
    return f"{mean:+z.{decimals}f} ± {high - mean:.{decimals}f}"


def differences(arms, name, columns):
    """A cell for each column, which is bold if it has a verdict."""
    for column, decimals in columns.items():
        text = difference(arms, name, column, decimals)
        yield text if verdicts(arms, column)[name].verdict == "cannot tell" else f"**{text}**"


def means(arm, columns):
    for column, decimals in columns.items():
        yield f"{np.mean(arm[column]):.{decimals}f}" if column in arm else ""


def rate_and_steps(arm):
    rate = f"{arm['rate']:.0e}".replace("e-0", "e-") if arm["search"] else ""
    return rate, f"{np.mean(arm['Steps']):.0f}"


def task_table(rows):
    return study.table(["", "Task", "Rate", "Steps", *COLUMNS], rows)


def baseline_table(results):
    rows = []
    for task, title in TASKS.items():
        start, grpo = results[task]["start"], results[task]["grpo"]
        rows.append(["The warm start", title, "", "", *means(start, COLUMNS)])
        rows.append(["`grpo`", title, *rate_and_steps(grpo), *means(grpo, COLUMNS)])
    return task_table(rows)


def method_tables(results):
    sections = []
    for dimension, names in by_dimension(results).items():
        rows = []
        for name in names:
            for task, title in TASKS.items():
                link = f"[`{name}`](choosing.md#{name})" if task == "sorting" else ""
                cells = differences(results[task], name, COLUMNS)
                rows.append([link, title, *rate_and_steps(results[task][name]), *cells])
        sections += [f"#### {dimension.capitalize()}", task_table(rows)]
    return "\n\n".join(sections)


def corrected_table(results):
    """These rows have a sweep of their own, and are compared with the GRPO runs of that sweep."""
    arms, title = results["corrected"], TASKS["sorting"]
    rows = [["`grpo`", title, *rate_and_steps(arms["grpo"]), *means(arms["grpo"], COLUMNS)]]
    for name in methods(arms):
        cells = differences(arms, name, COLUMNS)
        rows.append([f"`{name}`", title, *rate_and_steps(arms[name]), *cells])
    return task_table(rows)


def refresh(page):
    """The page, with what lies between each `<!-- NAME -->` and `<!-- /NAME -->` made anew."""
    results = json.loads(RESULTS.read_text())
    makers = {"baseline": baseline_table, "board": method_tables, "corrected": corrected_table}
    return study.with_blocks(page, {name: make(results) for name, make in makers.items()})


def draw(results):
    from matplotlib.figure import Figure

    colours = {"better": "#1a7f37", "worse": "#cf222e", "cannot tell": "#6e7781"}
    labels = []
    for dimension, names in by_dimension(results).items():
        labels += [dimension.capitalize(), *names]
    figure = Figure(figsize=(8, 8.5), layout="constrained")
    for axes, (task, title) in zip(figure.subplots(1, 2, sharey=True), TASKS.items(), strict=True):
        scores = {name: arm["pass@1"] for name, arm in results[task].items()}
        for name, verdict in verdicts(results[task], "pass@1").items():
            place, colour = labels.index(name), colours[verdict.verdict]
            if scores[name] != scores["grpo"]:
                _, low, high = study.difference(scores[name], scores["grpo"])
                axes.plot([low, high], [place] * 2, color=colour)
            axes.plot(verdict.difference, place, "o", color=colour, markersize=4)
        start = np.mean(scores["start"]) - np.mean(scores["grpo"])
        axes.axvline(0, color="black", linewidth=0.8)
        axes.axvline(start, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(title)
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
        axes.set_ylim(len(labels), -1)
        axes.spines[["top", "right"]].set_visible(False)
        for label in axes.get_yticklabels():
            label.set_fontweight("normal" if label.get_text() in scores else "bold")
    figure.supxlabel("pass@1 against GRPO, in points (dotted: the warm start)", fontsize=10)
    study.save_svg(figure, HERE / "figure.svg")


def publish():
    PAGE.write_text(refresh(PAGE.read_text()))
    draw(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    publish()

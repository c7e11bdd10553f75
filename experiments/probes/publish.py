"""From results.json to the probes' tables in docs/results.md, and their figure.

python -m experiments.probes.publish
"""

import json
from pathlib import Path

import numpy as np

from experiments import study

HERE = Path(__file__).resolve().parent
RESULTS, PAGE = HERE / "results.json", HERE.parents[1] / "docs/results.md"
PLACEBOS = ("GRPO on other seeds", "GRPO with noise", "no learning")
COLOURS = {"better": "#1a7f37", "worse": "#cf222e", "cannot tell": "#6e7781"}


def by_probe(results):
    """For each published probe, each method's result, best first. More seeds win over fewer."""
    cells = {probe: {} for probe in results["controls"] if probe != "entropy"}
    for part in ("methods", "papers"):
        for row, of_row in results[part].items():
            for probe, result in of_row.items():
                cells[probe][row] = result
    return {
        probe: dict(sorted(rows.items(), key=lambda item: -item[1]["share"]))
        for probe, rows in cells.items()
    }


def share(result):
    if result["share"] is None:
        return result["verdict"]
    text = "{share:+z.2f} ({low:+z.2f} to {high:+z.2f})".format(**result)
    return text if result["verdict"] == "cannot tell" else f"**{text}**"


def rate(result):
    return f"{result['learning_rate']:.0e}".replace("e-0", "e-")


def controls_table(controls):
    rows = []
    for probe, result in controls.items():
        scores = result["scores"]
        means = [f"{np.mean(scores[arm]):.2f}" for arm in ("control", *PLACEBOS)]
        grpo = f"{np.mean(scores['grpo']):.2f} ({max(scores['grpo']):.2f})"
        rows.append([f"`{probe}`", grpo, *means, "yes" if result["is_sound"] else "no"])
    head = ["Probe", "GRPO (its best seed)", "Control", "Other seeds", "With noise", "No learning"]
    return study.table([*head, "Sound"], rows)


def result_row(row, probe, result):
    accuracy = f"{result['accuracy']:.0%} ({result['grpo_accuracy']:.0%})"
    return [f"`{probe}`", f"`{row}`", result["verdict"], share(result), accuracy, rate(result)]


def results_table(rows):
    head = ["Probe", "Method", "Verdict", "Share cured (99%)", "Accuracy (GRPO's)", "Rate"]
    return study.table(head, rows)


def rows_of(part):
    return [result_row(row, *item) for row, of_row in part.items() for item in of_row.items()]


def profile_table(results):
    """A row for each method, with the share's interval left to the figure."""
    cells = by_probe(results)

    def cell(result):
        if result is None:
            return ""
        text = f"{result['share']:+z.2f}"
        text = text if result["verdict"] == "cannot tell" else f"**{text}**"
        return f"{text} ({result['accuracy']:.0%})"

    controls = results["controls"]
    rows = [["`grpo`", *(f"0 ({controls[probe]['grpo_accuracy']:.0%})" for probe in cells)]]
    for row in results["methods"]:
        rows.append([f"`{row}`", *(cell(of_probe.get(row)) for of_probe in cells.values())])
    return study.table(["Method", *(probe.replace("_", " ") for probe in cells)], rows)


def refresh(page):
    results = json.loads(RESULTS.read_text())
    blocks = {
        "soundness": controls_table(results["controls"]),
        "papers": results_table(rows_of(results["papers"])),
        "profile": profile_table(results),
        "real_soundness": controls_table(results["smollm2"]),
    }
    return study.with_blocks(page, blocks)


def draw(results):
    from matplotlib.figure import Figure

    cells = by_probe(results)
    heights = np.reshape([len(rows) + 2 for rows in cells.values()], (3, 3)).max(1)
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    grid = figure.subplots(3, 3, sharex=True, height_ratios=heights)
    for index, (axes, (probe, rows)) in enumerate(zip(grid.flat, cells.items(), strict=True)):
        for place, result in enumerate(rows.values()):
            colour = COLOURS[result["verdict"]]
            axes.plot([result["low"], result["high"]], [place] * 2, color=colour)
            axes.plot(max(result["share"], -1.2), place, "o", color=colour, markersize=4)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
        axes.set_title(probe.replace("_", " "), fontweight="bold")
        axes.set_yticks(range(len(rows)), rows, fontsize=8)
        axes.set(xlim=(-1.25, 1.35), ylim=(heights[index // 3] - 2, -1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Share of the failure cured, with its 99% interval: 0 is GRPO, and 1 the probe's control. "
        "Green is better than GRPO, and red worse.",
        fontsize=10,
    )
    study.save_svg(figure, HERE / "figure.svg")


def publish():
    PAGE.write_text(refresh(PAGE.read_text()))
    draw(json.loads(RESULTS.read_text()))


if __name__ == "__main__":
    publish()

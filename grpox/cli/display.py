"""Prints the results of commands as text, for a person to read."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpox.runtime import output
from grpox.runtime.output import printable

# Of an evaluation's metrics without an interval, those that end like this are printed. The
# closing bracket ends the name of a domain.
_PRINTED_METRICS = (
    *("/reward", "/unreadable_ratio", "/clipped_ratio", "/mean_length"),
    *("/score_mean", "/score_std", "]"),
)


def print_gains(evaluations: Sequence[Mapping[str, Any]]) -> None:
    """Prints the held-out scores before and after training; with several rewards, each one too."""
    if not evaluations:
        return
    before, after = evaluations[0], evaluations[-1]
    keys = ["eval_accuracy", "eval_reward"]
    reward_keys = [key for key in after if "/rewards/" in key and key.endswith("/mean")]
    if len(reward_keys) > 1:
        keys += reward_keys
    for key in keys:
        if before.get(key) is not None and after.get(key) is not None:
            name = key.removeprefix("eval_").removesuffix("/mean")
            print(printable(f"Held-out {name}: {before[key]:.3f} before, {after[key]:.3f} after"))


def print_evaluation(metrics: Mapping[str, Any]) -> None:
    """Prints the main metrics of one evaluation."""
    for key, value in metrics.items():
        name = key.removeprefix("eval_")
        if f"{key}/low" in metrics:
            low, high = metrics[f"{key}/low"], metrics[f"{key}/high"]
            print(printable(f"{name}: {value:.3f} (95% interval {low:.3f} to {high:.3f})"))
        elif key.endswith(_PRINTED_METRICS):
            print(printable(f"{name}: {value:.3f}"))


def print_completions(rows: Sequence[Mapping[str, Any]]) -> None:
    """Prints the completions that `grpox.sample` returns for one prompt."""
    for row in rows:
        if len(rows) > 1:
            print(f"--- Sample {row['sample'] + 1} of {len(rows)} ---")
        print(printable(row["completion"]), flush=True)
        if not row["finished"]:
            output.say("(Cut off. To allow more, raise --config.sampler.max_new_tokens.)")


def print_win_rates(sets: Mapping[str, Mapping[str, float]]) -> None:
    """Prints what `grpox.versus` returns, as a table."""
    width = max(len(name) for name in ("set", *sets))
    print(f"{'set':<{width}}    win   lose    tie  win - lose (95% interval)")
    for name, rates in sets.items():
        print(printable(f"{name:<{width}} {_win_rate_cells(rates)}"))


def _win_rate_cells(rates: Mapping[str, float]) -> str:
    if "net" not in rates:
        return "no pair was scored"
    shares = " ".join(f"{rates[key]:6.1%}" for key in ("win", "lose", "tie"))
    cells = f"{shares}  {rates['net']:+.1%} ({rates['net/low']:+.1%} to {rates['net/high']:+.1%})"
    if rates["unscored"]:
        cells += f"  {rates['unscored']:.1%} unscored"
    return cells

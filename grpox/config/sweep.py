"""Reads a sweep: a base config, the arms that differ from it, and the seeds."""

import dataclasses
import itertools
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from grpox.config import criterion, resolve
from grpox.config.criterion import Criterion
from grpox.config.resolve import Tree
from grpox.core.errors import UserError, require, unknown
from grpox.core.settings import convert

MAX_RUNS = 10_000
FIRST_SEARCH_SEED = 1000
_DEFAULT_SEARCH_SEEDS = 3
_DEFAULT_MAX_SEEDS = 50
_FEWEST_FIRST_SEEDS = 3
_KEYS = (
    *("base", "arms", "seeds", "max_seeds", "figures"),
    *("learning_rates", "validation", "search_seed", "search_seeds"),
    *criterion.KEYS,
)
_ARM_KEYS = ("grid", "against", "learning_rates")


@dataclasses.dataclass(frozen=True)
class ArmSpec:
    """One arm.

    Attributes:
        settings: the base config with the arm's changes.
        against: the arm that it is compared with; None for a baseline.
        learning_rates: the rates among which to search; empty to use the rate in its settings.
    """

    name: str
    settings: Tree
    against: str | None
    learning_rates: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class SweepSpec:
    """A checked sweep.

    Attributes:
        seeds: those that every arm runs.
        reserve_seeds: those that may be added for `criterion.detect`, in their order.
        search_seeds: those with which each learning rate is tried; None if the user names none.
        validation: the prompts on which learning rates are chosen.
        figures: the metrics that get a figure of their curves.
    """

    arms: tuple[ArmSpec, ...]
    seeds: tuple[int, ...]
    reserve_seeds: tuple[int, ...]
    search_seeds: tuple[int, ...] | None
    validation: Any
    criterion: Criterion
    figures: tuple[str, ...]


def read_sweep(source: Any, changes: Tree) -> SweepSpec:
    """The sweep in a dictionary or `FILE.py[:ARGUMENT]`, with `changes` on top of its base."""
    base_folder = Path()  # A base that is a file is found from here.
    if isinstance(source, str | os.PathLike):
        base_folder = Path(os.fspath(source).partition(".py:")[0]).parent
        source = resolve.run_file(os.fspath(source), "get_sweep")
    require(hasattr(source, "items"), "A sweep is a dictionary with `arms`, or a Python file.")
    given = dict(source.items())
    for key in given:
        if key not in _KEYS:
            raise unknown("key of a sweep", key, _KEYS)
    base = given.get("base")
    if isinstance(base, str | os.PathLike):
        base = base_folder / Path(base).expanduser()
    base = resolve.overridden(resolve.read(base), changes)
    arms = tuple(itertools.islice(_arms(given, base), MAX_RUNS + 1))
    seeds, search_seeds = _seeds(given.get("seeds", 5), "seeds"), _search_seeds(given)
    judging = criterion.read_criterion(given)
    reserve = _reserve_seeds(given, judging, seeds, search_seeds or default_search_seeds(seeds))
    runs_per_arm = max(1, len(seeds) + len(reserve))
    require(len(arms) * runs_per_arm <= MAX_RUNS, f"A sweep has at most {MAX_RUNS:,} runs.")
    _check_names(arms)
    arms = tuple(_with_baseline(arm, arms[0]) for arm in arms)
    figures = convert(given.get("figures", ()), tuple[str, ...], "figures")
    sweep = SweepSpec(arms, seeds, reserve, search_seeds, given.get("validation"), judging, figures)
    check_search_seeds(sweep, search_seeds or default_search_seeds(seeds))
    return sweep


def default_search_seeds(seeds: Container[int]) -> tuple[int, ...]:
    """The search seeds of a new sweep that names none."""
    later = (seed for seed in itertools.count(FIRST_SEARCH_SEED + 1) if seed not in seeds)
    return FIRST_SEARCH_SEED, *itertools.islice(later, _DEFAULT_SEARCH_SEEDS - 1)


def check_search_seeds(sweep: SweepSpec, search_seeds: tuple[int, ...]) -> None:
    """A seed that chose the learning rate would flatter it in the comparison."""
    shared = sorted(set(search_seeds) & {*sweep.seeds, *sweep.reserve_seeds})
    if shared and any(arm.learning_rates for arm in sweep.arms):
        raise UserError(
            f"The search uses the seed {shared[0]}, which is also one of the seeds. "
            "Choose other `search_seeds`."
        )


def _seeds(listed: Any, key: str, start: int = 0) -> tuple[int, ...]:
    """Seeds that are given as a list, or as a count from `start`."""
    if type(listed) is int and listed >= 0:
        listed = range(start, start + min(listed, MAX_RUNS + 1))
    require(isinstance(listed, list | tuple | range), f"`{key}` is a count, or a list of numbers.")
    seeds = convert(list(listed[: MAX_RUNS + 1]), tuple[int, ...], key)
    require(len(set(seeds)) == len(seeds), f"`{key}` must name none twice.")
    require(all(0 <= seed < 2**31 for seed in seeds), f"`{key}` must lie from 0 to 2**31 - 1.")
    return seeds


def _search_seeds(given: Tree) -> tuple[int, ...] | None:
    if "search_seed" in given:
        require("search_seeds" not in given, "Give `search_seed` or `search_seeds`, not both.")
        return (convert(given["search_seed"], int, "search_seed"),)
    if "search_seeds" not in given:
        return None
    seeds = _seeds(given["search_seeds"], "search_seeds", FIRST_SEARCH_SEED)
    require(1 <= len(seeds) <= MAX_RUNS, f"`search_seeds` must hold 1 to {MAX_RUNS:,} seeds.")
    return seeds


def _reserve_seeds(
    given: Tree, judging: Criterion, seeds: tuple[int, ...], search_seeds: tuple[int, ...]
) -> tuple[int, ...]:
    """The lowest seeds that are still free, as many as `max_seeds` leaves room for."""
    if judging.detect is None:
        require(
            "max_seeds" not in given, "`max_seeds` limits the seeds that `detect` adds. Set it."
        )
        return ()
    if not seeds:  # The sweep only searches.
        return ()
    require(
        len(seeds) >= _FEWEST_FIRST_SEEDS,
        f"`detect` needs at least {_FEWEST_FIRST_SEEDS} `seeds` to measure their spread.",
    )
    most = convert(given.get("max_seeds", max(_DEFAULT_MAX_SEEDS, len(seeds))), int, "max_seeds")
    require(most >= len(seeds), f"`max_seeds` is {most}, but there are {len(seeds)} `seeds`.")
    taken = {*seeds, *search_seeds}
    free = (seed for seed in itertools.count() if seed not in taken)
    return tuple(itertools.islice(free, min(most - len(seeds), MAX_RUNS)))


def _arms(given: Tree, base: Tree) -> Iterator[ArmSpec]:
    """The arms, with one for each point of any grid. A grid may be huge, so they come lazily."""
    for name, entry in _named_entries(given.get("arms")):
        rates = entry.get("learning_rates", given.get("learning_rates", ()))
        rates = tuple(sorted(set(convert(rates, tuple[float, ...], "learning_rates"))))
        require(all(rate > 0 for rate in rates), "`learning_rates` must all be above 0.")
        fixed = resolve.read({key: value for key, value in entry.items() if key not in _ARM_KEYS})
        for point_name, point in _grid(name, entry.get("grid") or {}):
            changes = resolve.merge(fixed, resolve.read(point))
            changed_keys = resolve.flatten(changes)
            require(
                not any(key == "seed" or key.startswith("eval.") for key in changed_keys),
                f"Arm {name!r} sets `seed` or `eval`, which arms must share. Move it to `base`.",
            )
            yield ArmSpec(
                name=point_name,
                settings=resolve.overridden(base, changes),
                against=entry.get("against"),
                learning_rates=() if "optimizer.learning_rate" in changed_keys else rates,
            )


def _named_entries(arms: Any) -> Iterator[tuple[str, Tree]]:
    """The name and the dictionary of each entry of `arms`. An entry may be a method alone."""
    require(
        arms and (hasattr(arms, "items") or isinstance(arms, list | tuple)),
        "A sweep needs `arms`: a list of methods, or a dictionary from names to settings.",
    )
    pairs = arms.items() if hasattr(arms, "items") else [(method, method) for method in arms]
    for name, entry in pairs:
        require(isinstance(name, str), f"An arm's name must be text, not {name!r}.")
        yield name, dict(entry.items()) if hasattr(entry, "items") else {"method": entry}


def _grid(name: str, grid: Mapping[str, Any]) -> Iterator[tuple[str, Tree]]:
    """The name and the settings of every combination of the grid's values."""
    if not hasattr(grid, "items") or not all(
        isinstance(values, list | tuple) and values for values in grid.values()
    ):
        raise UserError(f"The grid of arm {name!r} must map each config key to a list of values.")
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        labels = [f"{key.split('.')[-1]}={value}" for key, value in point.items()]
        yield ",".join([name, *labels]), point


def _check_names(arms: tuple[ArmSpec, ...]) -> None:
    """Each name becomes a folder's, on a file system that may ignore case."""
    names = [arm.name for arm in arms]
    seen = set()
    for arm in arms:
        require(0 < len(arm.name.encode()) <= 80, f"The name {arm.name!r} must have 1 to 80 bytes.")
        require(arm.name.lower() not in seen, f"Two arms are called {arm.name!r}, case aside.")
        seen.add(arm.name.lower())
        if arm.against is not None and arm.against not in names:
            raise unknown("arm", str(arm.against), names)


def _with_baseline(arm: ArmSpec, first: ArmSpec) -> ArmSpec:
    """An arm that names no other is compared with the first. None is compared with itself."""
    against = arm.against or first.name
    return dataclasses.replace(arm, against=None if against == arm.name else against)

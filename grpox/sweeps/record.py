"""Writes a sweep's record, sweep.json, and guards the runs that its folder already holds."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import filelock

from grpox.analysis.sweep_folder import SweepFolder
from grpox.config.resolve import eval_sets
from grpox.config.sweep import ArmSpec, SweepSpec, check_search_seeds, default_search_seeds
from grpox.core.errors import UserError, require
from grpox.runs import resume
from grpox.runs.corrected_defaults import with_implied_settings, with_recorded_defaults
from grpox.runs.run_folder import RunFolder
from grpox.runtime.files import other_entries, writing
from grpox.sweeps.arms import CheckedArm

_LOCK = ".sweep.lock"


def sweep_lock(folder: SweepFolder) -> filelock.BaseFileLock:
    """The lock that a shard holds while it writes a file that all shards share."""
    return filelock.FileLock(folder.path / _LOCK)


def claim_folder(
    folder: SweepFolder, arms: Sequence[CheckedArm], sweep: SweepSpec
) -> tuple[int, ...]:
    """Writes the record, unless that would change the meaning of runs that have trained.

    Returns:
        The search seeds: those of the sweep's file, or else those with which the folder has
        searched, or else the default.
    """
    set_names = list(eval_sets(arms[0].config.eval))  # All arms have the same sets.
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    with sweep_lock(folder):
        stored_seeds: tuple[int, ...] = ()
        if folder.exists():
            stored = folder.read_record()
            _refuse_dropped_sets(folder, stored, set_names)
            for arm in arms:
                _refuse_changed_arm(folder, stored, arm)
            stored_seeds = tuple(stored["search_seeds"])
        else:
            require(
                not other_entries(os.listdir(folder.path), _LOCK, ".sweep.json.tmp"),
                f"{folder.path} is not a sweep's folder, and is not empty. Give --workdir a new "
                "one.",
            )
        search_seeds = sweep.search_seeds or stored_seeds or default_search_seeds(sweep.seeds)
        check_search_seeds(sweep, search_seeds)
        _refuse_changed_search_seeds(folder, stored_seeds, search_seeds)
        entries = {
            arm.name: {
                "against": arm.spec.against,
                "learning_rates": arm.spec.learning_rates,
                "settings": arm.defining_settings,
            }
            for arm in arms
        }
        record = {
            "seeds": sweep.seeds,
            "reserve_seeds": sweep.reserve_seeds,
            "search_seeds": search_seeds,
            "criterion": dataclasses.asdict(sweep.criterion),
            "figures": sweep.figures,
            "sets": set_names,
            "arms": entries,
        }
        folder.write_record(record)
    return search_seeds


def with_stored_defaults(arm: ArmSpec, folder: SweepFolder) -> ArmSpec:
    """An arm that has trained keeps its recorded method settings where defaults were corrected."""
    stored = folder.read_record() if folder.exists() else {"arms": {}}
    if arm.name not in stored["arms"] or not _trained_runs(folder, stored, arm.name):
        return arm
    recorded = stored["arms"][arm.name]["settings"]
    return dataclasses.replace(arm, settings=with_recorded_defaults(arm.settings, recorded))


def _trained_runs(folder: SweepFolder, stored: dict[str, Any], name: str) -> list[RunFolder]:
    runs = [folder.run(name, seed) for seed in stored["seeds"]]
    runs += [folder.trial(name, rate) for rate in stored["arms"][name]["learning_rates"]]
    return [run for run in runs if resume.has_progress(run)]


def _refuse_changed_search_seeds(
    folder: SweepFolder, stored: tuple[int, ...], given: tuple[int, ...]
) -> None:
    """A trial's folder is named by its seed's place in the list, so the list can only grow."""
    search = folder.path / "search"
    require(
        stored[: len(given)] == given[: len(stored)] or not search.exists(),
        f"The search has used the seeds {list(stored)}, and `search_seeds` is now {list(given)}. "
        f"List the earlier ones first, or remove {search}.",
    )


def _refuse_dropped_sets(folder: SweepFolder, stored: dict[str, Any], set_names: list[str]) -> None:
    dropped = [name for name in stored.get("sets", ()) if name not in set_names]
    if dropped and any(arm.runs for arm in folder.arms()):
        raise UserError(
            f"The sweep was evaluated on {', '.join(dropped)}, which eval.sets now leaves out. "
            'List it beside the new ones; the unnamed set is "test": {}.'
        )


def _refuse_changed_arm(folder: SweepFolder, stored: dict[str, Any], arm: CheckedArm) -> None:
    if arm.name not in stored["arms"]:
        return
    stored_arm, settings = stored["arms"][arm.name], arm.defining_settings
    changes = [
        f"  {key} was {value!r} and is now {settings[key]!r}"
        for key, value in with_implied_settings(stored_arm["settings"]).items()
        if key in settings and settings[key] != value
    ]
    if changes and (runs := _trained_runs(folder, stored, arm.name)):
        parents = sorted({str(run.path.parent) for run in runs})
        advice = f"Undo that, rename the arm, or remove {' and '.join(parents)}."
        raise UserError("\n".join([f"Arm {arm.name!r} has other settings now:", *changes, advice]))

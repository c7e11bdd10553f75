"""`grpox.probe`."""

import re
from collections.abc import Sequence
from typing import Any

import jax

from grpox.api.train import PathLike
from grpox.build.method import make_method
from grpox.config import resolve
from grpox.config.resolve import Tree
from grpox.core.errors import UserError, require
from grpox.probes.arms import BASELINES, METHOD
from grpox.probes.fingerprint import DISPLAY, fingerprint
from grpox.probes.folder import ProbeFolder
from grpox.probes.page import ProbeProfile, Section, write_page
from grpox.probes.registry import DEFAULT, PUBLISHED
from grpox.probes.run import Job, finish_jobs
from grpox.probes.trials import ArmRuns
from grpox.probes.verdicts import judge
from grpox.runs.progress import Progress
from grpox.sweeps.workers import count_workers

# A probe chooses these for each run, and each has a flag that changes its choices.
_CHOSEN = {"seed": "--seeds", "optimizer.learning_rate": "--learning-rate"}
_NOT_KEPT = (
    "The settings hold an object that cannot be recognised again, so the runs that use it are not "
    "reused. Give data as a file or a list of rows, and code as FILE.py:NAME."
)
_UNTUNED = (
    "The built-in probes' learning rates and warm start suit the embedded model. For another, "
    "choose them with --learning-rate and --config, as docs/probes.md shows."
)


def probe(
    method: Any,
    config: Any = None,
    *,
    probes: Any = "default",
    workdir: PathLike = "runs/probes",
    seeds: int | None = None,
    learning_rates: Sequence[float] | None = None,
    workers: int | None = None,
    **settings: Any,
) -> ProbeProfile:
    """Tests which of GRPO's failures a method cures. Runs that `workdir` holds are not made again.

    Args:
        method: as for `train`.
        config: changes to the probes' settings, in any form that `train` takes. Those under
            `method` are for the method alone; all others hold for GRPO and the controls too.
        probes: "default", "all", or one or more of: a name, FILE.py:NAME or a `Probe`.
        workdir: keeps the warm starts and all runs, and gets the page.
        seeds: how many seeds to compare, in place of each probe's own number.
        learning_rates: the rates to search, in place of each probe's own.
        workers: as for `sweep`.
        **settings: as for `train`. They win over `config`.
    """
    require(jax.process_count() == 1, "Probes run on one host.")
    shared = resolve.overridden(resolve.read(config), resolve.read(settings))
    for key, argument in _CHOSEN.items():
        require(key not in resolve.flatten(shared), f"A probe sets {key} itself. Use {argument}.")
    method_settings = resolve.merge(shared.pop("method", {}), {"name": method})
    given = {"seeds": seeds, "learning_rates": learning_rates}
    overrides = {field: value for field, value in given.items() if value is not None}
    chosen = _chosen(probes)

    # Arm by arm, so that the workers begin with different probes' warm starts.
    jobs = [Job(name, overrides, shared, arm) for arm in BASELINES for name in chosen]
    jobs += [Job(name, overrides, shared, METHOD, method_settings) for name in chosen]
    opened = [job.open() for job in jobs[-len(chosen) :]]
    names = [found.name for found, _ in opened]
    require(len(set(names)) == len(names), f"Two probes have one name: {', '.join(names)}.")
    first_config = resolve.resolve(opened[0][1].settings)
    progress, folder = Progress(first_config.log.quiet), ProbeFolder(workdir)
    method_name = make_method(first_config, progress.warn).name
    is_small = all(arm.is_embedded for _, arm in opened)
    if not is_small and "model" in shared and learning_rates is None:
        progress.warn(_UNTUNED)
    if jobs[-1].open()[1].key != opened[-1][1].key:
        progress.warn(_NOT_KEPT)
    workers = count_workers(workers, [vars(job) for job in jobs], is_small, progress.warn)
    folder.claim()

    # For each arm, its outcomes in the order of the probes.
    outcomes: dict[str, list[Any]] = {arm: [] for arm in (*BASELINES, METHOD)}
    for job, outcome in zip(jobs, finish_jobs(jobs, folder, workers, progress), strict=True):
        outcomes[job.arm].append(outcome)
    sections = []
    for index, (found, _) in enumerate(opened):
        baselines = {arm: outcomes[arm][index] for arm in BASELINES}
        of_method = outcomes[METHOD][index]
        result = judge(found, baselines, of_method, len(chosen))
        runs = of_method if isinstance(of_method, ArmRuns) else None
        sections.append(Section(found, result, baselines, runs))
    if not any(section.method for section in sections):
        raise UserError(sections[0].result.notes[-1])
    report = folder.path / _page_name(method_name, shared | {"method": method_settings})
    write_page(report, method_name, sections)
    return ProbeProfile(method_name, [section.result for section in sections], report)


def _chosen(probes: Any) -> list[Any]:
    if isinstance(probes, list | tuple):
        require(probes, "No probe is given. `grpox probe --list` names them.")
        return list(probes)
    if probes in ("default", "all"):
        return list(DEFAULT if probes == "default" else PUBLISHED)
    return [probes]


def _page_name(method_name: str, settings: Tree) -> str:
    """The method's name, and a hash of any settings, so that each variant keeps its own page."""
    flat = resolve.flatten(settings)
    changes = {key: flat[key] for key in flat if not key.startswith(("method.name", DISPLAY))}
    suffix = f"-{fingerprint(changes)[:6]}" if changes else ""
    return re.sub(r"[^\w+-]", "_", method_name)[:100] + f"{suffix}.html"

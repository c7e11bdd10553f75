"""Makes the runs of one arm: its warm start and scorer, its search for a rate, and its seeds."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

from grpox.analysis.rate_search import choose_rate
from grpox.build.fit import build_fit
from grpox.build.launch import build_and_download, launch
from grpox.build.run import build_run
from grpox.build.settings import model_from_warm_start
from grpox.build.spec import RunSpec
from grpox.build.training import run_in_memory
from grpox.config import resolve
from grpox.config.resolve import Tree
from grpox.config.schema import FIT
from grpox.core.errors import UserError, require, unknown
from grpox.probes.arms import SCORER, SEARCH_SEEDS, Arm
from grpox.probes.folder import Metrics, ProbeFolder, Trial, read_trial, write_json
from grpox.probes.probe import Probe
from grpox.rewards.spec import as_reward
from grpox.runs.progress import Progress
from grpox.runs.run_folder import RunFolder
from grpox.runtime import compilation
from grpox.runtime.locks import locked
from grpox.training.callbacks import Action, Callback, FinishedStep


class RefusedError(UserError):
    """An arm can have no score on its probe, as when its method needs what the probe lacks."""


@dataclasses.dataclass(frozen=True)
class ArmRuns:
    """An arm's finished runs.

    Attributes:
        rate: the learning rate of the compared runs.
        search: by learning rate, the score of each seed of the search.
        trials: the compared runs, in the order of their seeds.
    """

    rate: float
    search: dict[float, list[float]]
    trials: list[Trial]

    def last(self, metric: str) -> list[float]:
        """Each seed's value of a metric at its last evaluation."""
        return [trial.curve(metric)[-1] for trial in self.trials]

    def first(self, metric: str) -> list[float]:
        """Each seed's value of a metric before any training."""
        return [trial.curve(metric)[0] for trial in self.trials]


def finish_arm(probe: Probe, arm: Arm, folder: ProbeFolder) -> ArmRuns:
    """Makes those of the arm's runs that the folder lacks, and returns them all."""
    search: dict[float, list[float]] = {}
    rate = float(probe.learning_rates[0])
    if len(probe.learning_rates) > 1:
        tuned = arm.tuned_as or arm
        for rate in map(float, probe.learning_rates):
            trials = [finish_trial(probe, tuned, folder, rate, seed) for seed in SEARCH_SEEDS]
            search[rate] = [trial.curve(probe.score)[-1] for trial in trials]
        require(
            any(all(map(math.isfinite, scores)) for scores in search.values()),
            f"In probe {probe.name}, {probe.score} has no finite value at any learning rate.",
        )
        rate = choose_rate(search)
    runs = ArmRuns(rate, search, [finish_trial(probe, arm, folder, rate, s) for s in arm.seeds])
    if not all(map(math.isfinite, runs.last(probe.score))):
        raise RefusedError(
            f"At the rate {rate:g}, some seeds end without a value of {probe.score}."
        )
    return runs


def count_missing(probe: Probe, arm: Arm, folder: ProbeFolder) -> int:
    """How many runs `finish_arm` would make, apart from the search of another arm."""
    rates = [float(rate) for rate in probe.learning_rates]
    searches = len(rates) > 1 and arm.tuned_as is None
    missing = 0
    if searches:
        paths = [folder.trial(arm.key, rate, seed) for rate in rates for seed in SEARCH_SEEDS]
        missing += sum(not path.exists() for path in paths)
    for seed in arm.seeds:
        missing += not any(folder.trial(arm.key, rate, seed).exists() for rate in rates)
    return missing


def finish_trial(probe: Probe, arm: Arm, folder: ProbeFolder, rate: float, seed: int) -> Trial:
    """The run with this rate and seed, which is made now unless the folder has it."""
    path = folder.trial(arm.key, rate, seed)
    if trial := read_trial(path):
        return trial
    with locked(path):
        if trial := read_trial(path):  # Another process has made it meanwhile.
            return trial
        changes = {"seed": seed, "optimizer": {"learning_rate": rate}}
        trial = _train(resolve.merge(_prepared_settings(arm, folder), changes), probe.score)
        write_json(path, dataclasses.asdict(trial))
        return trial


class _Evaluations(Callback):
    """Keeps the metrics of each evaluation, and refuses at the first if it lacks the score."""

    def __init__(self, score: str) -> None:
        self.rows: list[Metrics] = []
        self._score = score

    def on_evaluation(self, step: FinishedStep) -> Action:
        if not self.rows and self._score not in step.eval_metrics:
            raise unknown("score", self._score, step.eval_metrics)
        place = {"step": step.number, "num_tokens": step.position.sampled_tokens}
        metrics = (place | step.eval_metrics).items()
        self.rows.append({name: x if math.isfinite(x) else None for name, x in metrics})
        return Action.NOTHING


def _train(settings: Tree, score: str) -> Trial:
    """One run, in memory. Checkpoints, logs and a report would take a small run a third longer."""
    began, evaluations = time.monotonic(), _Evaluations(score)
    config = resolve.resolve(settings)
    with compilation.explaining_memory(), contextlib.ExitStack() as resources:
        try:
            spec = build_and_download(lambda: build_run(config, resources, _ignore), resources)
        except UserError as error:
            raise RefusedError(str(error)) from error
        require(
            spec.evaluate, "A probe is scored on an evaluation. Give eval.data in its settings."
        )
        run_in_memory(spec, evaluations)
    return Trial(evaluations.rows, time.monotonic() - began)


def _prepared_settings(arm: Arm, folder: ProbeFolder) -> Tree:
    """The arm's settings with the folders of its warm start and scorer, made now if need be."""
    from_start: Tree = {}
    if arm.start:
        start, config = folder.start(arm.start.key), resolve.resolve(arm.start.settings)
        _finish_folder(start, lambda resources: build_run(config, resources, _ignore))
        from_start = {"model": model_from_warm_start(start, config.model)}
    settings = resolve.merge(arm.settings, from_start, {"warm_start": {"steps": 0, "data": None}})
    if arm.scorer is None:
        return settings

    scorer = folder.scorer(arm.scorer.key)
    fit = resolve.resolve(resolve.merge(FIT, arm.scorer.settings, from_start))
    _finish_folder(scorer, lambda resources: build_fit(fit, resources, _ignore, one_pass=False))
    rewards = [
        dataclasses.replace(reward, function=str(scorer), name=SCORER)
        if reward.function == SCORER
        else reward
        for reward in map(as_reward, resolve.resolve(settings).reward.functions)
    ]
    return resolve.merge(settings, {"reward": {"functions": rewards}})


def _finish_folder(path: Path, build: Callable[[contextlib.ExitStack], RunSpec]) -> None:
    """Starts or resumes the run or fit that `build` describes, unless it has finished."""
    finished = path.with_name(f"{path.name}.finished")
    with locked(path), compilation.explaining_memory(), contextlib.ExitStack() as resources:
        if not (finished.exists() and path.exists()):
            spec = build_and_download(lambda: build(resources), resources)
            launch(spec, RunFolder(path), Progress(quiet=True))
            write_json(finished, {})


def _ignore(warning: str) -> None:
    """A probe is built to go wrong, so its runs' warnings say nothing new."""

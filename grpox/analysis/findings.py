"""Everything that a comparison finds, before it is put into words, tables and figures."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from grpox.analysis.added_seeds import SeedPlan, Stage, current_stage
from grpox.analysis.budgets import UNITS, AtBudget, Curve, compare_at, mean_curve, paired_scores
from grpox.analysis.ceilings import Ceiling, Undetermined, fit_ceiling
from grpox.analysis.figures import Line
from grpox.analysis.rate_search import choose_rate, has_choice
from grpox.analysis.results import Measure, Result, mean_over, metric_names, read_result, sets_of
from grpox.analysis.samples import Row
from grpox.analysis.statistics import Verdict, compare_by_seed, judged
from grpox.analysis.sweep_folder import Arm, headline
from grpox.config.criterion import Criterion, check_units, is_share, logged_name
from grpox.core.errors import unknown
from grpox.core.estimates import mean_interval

SCORE, CEILING, MIDPOINT = Measure("score"), Measure("ceiling"), Measure("midpoint")
_ARMS_PER_CHART = 6
_NO_SCORE = "Its last evaluation has no score. Check what the rewards return on held-out prompts."


@dataclasses.dataclass(frozen=True)
class Cell:
    """An arm's mean over seeds with its 95% interval, and the difference from its baseline."""

    mean: float
    low: float
    high: float
    paired: Verdict | None


class Findings:
    """Reads the arms' runs and compares them.

    Attributes:
        against: the baseline of each arm that has one.
        criterion: how the arms are judged.
        default_metric: `accuracy` if every run has it, else `reward`.
        metric: the name of the score: the criterion's metric, or else the default.
        plan: the seeds of a sweep that adds them.
        stages: by arm, how far its comparison has come with that plan.
        results: by arm and seed.
        curves: each run's score as it spends, by arm and seed.
        unit: that of the verdicts: `tokens` if all runs have one token budget, else `steps`.
        budgets: by unit and arm, for the arms that can be compared.
        verdicts: those of `budgets` that are in `unit`, by arm.
        ceilings: the fitted curve of each arm whose scores determine one.
        no_ceiling: for each other arm with results, why they do not.
        cells: by measure and arm, at each run's last step.
        remarks: notes that a caller adds, about what the runs themselves do not show.
        failures: each message, by arm and seed.
        pending: the arm and seed of each run that has not finished.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        criterion: Criterion | None = None,
        plan: SeedPlan | None = None,
    ) -> None:
        self.arms, self.criterion, self.plan = arms, criterion or Criterion(), plan
        self.remarks: list[str] = []
        self.against = {arm.name: arm.against for arm in arms if arm.against is not None}
        runs = {
            (arm.name, seed): read_result(run) for arm in arms for seed, run in arm.runs.items()
        }

        # The score must be one that every run has, over sets that every run has.
        scored = [run for run in runs.values() if math.isfinite(headline(run.evaluations[-1]))]
        last_evaluations = [run.evaluations[-1] for run in scored]
        all_have_accuracy = all("eval_accuracy" in row for row in last_evaluations)
        self.default_metric = "accuracy" if all_have_accuracy else "reward"
        self.metric = self.criterion.metric or self.default_metric
        self._logged_name = logged_name(self.metric)
        if last_evaluations:
            _check_metric(self._logged_name, last_evaluations)
            check_units(self.criterion, self.metric)
        self._final_sets = self._shared_sets(last_evaluations)
        all_evaluations = [row for run in scored for row in run.evaluations]
        self._curve_sets = self._shared_sets(all_evaluations) or self._final_sets

        self._token_budget = _shared_token_budget(runs.values())
        self.unit = "steps" if self._token_budget == math.inf else "tokens"

        missing = {(arm.name, seed): why for arm in arms for seed, why in arm.missing.items()}
        self.results: dict[str, dict[int, Result]] = {arm.name: {} for arm in arms}
        self.curves: dict[str, dict[int, Curve]] = {arm.name: {} for arm in arms}
        for (name, seed), result in runs.items():
            curve = self._curve(result)
            if math.isfinite(curve.final):
                self.results[name][seed], self.curves[name][seed] = result, curve
            else:
                missing[name, seed] = self._why_unscored()
        self.budgets = {unit: self._compare_at(unit) for unit in UNITS}
        self.stages: dict[str, Stage] = {}
        if plan is not None:
            self.stages, self.budgets[self.unit] = self._follow(plan)
            missing = dict.fromkeys(self._lacking_runs()) | missing
        self.failures = {run: why for run, why in missing.items() if why is not None}
        self.pending = [run for run, why in missing.items() if why is None]
        self.verdicts = self.budgets[self.unit]
        self.ceilings: dict[str, Ceiling] = {}
        self.no_ceiling: dict[str, str] = {}
        for name in self.first_runs():
            try:
                self.ceilings[name] = fit_ceiling(self.curves[name], self.unit, self.is_share())
            except Undetermined as reason:
                self.no_ceiling[name] = str(reason)
        self.cells = {key: self._cells(key, values) for key, values in self._values().items()}

    def is_share(self, measure: Measure = SCORE) -> bool:
        """Whether a measure lies from 0 to 1, and so is shown in percent."""
        return is_share(self.metric if measure in (SCORE, CEILING) else measure.metric)

    def benchmarks(self) -> list[Measure]:
        """Each set's pass@k, and its reward where that says more."""
        whole = [measure for measure in self.cells if measure.set and not measure.difficulty]
        if self.default_metric == "reward":
            return whole
        with_pass_at_k = {m.set for m in whole if m.metric != "reward"}
        return [m for m in whole if m.metric != "reward" or m.set not in with_pass_at_k]

    def first_runs(self) -> dict[str, tuple[int, Result]]:
        """The first finished seed of each arm that has one, and its result."""
        return {name: next(iter(runs.items())) for name, runs in self.results.items() if runs}

    def held_out(self, name: str, unit: str) -> Line:
        """An arm's mean score as it spends, with its 95% band. Accuracy is in percent."""
        line = mean_curve(name, unit, list(self.curves[name].values()))
        if not self.is_share():
            return line
        rows = np.array([line.y, line.low, line.high])
        return Line(name, line.x, *np.where(np.isfinite(rows), 100 * rows.clip(0, 1), np.nan))

    def pass_at_k(self, name: str, set_name: str) -> dict[int, list[float]]:
        """Each seed's pass@k on a set, for each k that all of the arm's runs have."""
        by_seed = [result.pass_at_k.get(set_name, {}) for result in self.results[name].values()]
        ks = sorted(set.intersection(*map(set, by_seed))) if by_seed else []
        return {k: [by_k[k] for by_k in by_seed] for k in ks}

    def judged_sets(self) -> list[str]:
        """The evaluation sets that have a pass@k."""
        return list(dict.fromkeys(m.set for m in self.cells if m.metric.startswith("pass@")))

    def groups(self) -> list[list[str]]:
        """The arms with results, in groups that fit one chart, each led by its baseline."""
        names = list(self.first_runs())
        if len(names) <= _ARMS_PER_CHART:
            return [names] if names else []
        groups = []
        for base in dict.fromkeys(self.against.get(name, name) for name in names):
            others = [name for name in names if self.against.get(name) == base]
            count = max(1, math.ceil(len(others) / (_ARMS_PER_CHART - 1)))
            for part in np.array_split(np.array(others, object), count):
                groups.append([name for name in (base, *part) if name in names])
        return groups

    def notes(self) -> Iterator[str]:
        """What a reader must know before trusting the numbers."""
        yield from self.remarks
        yield from self._notes_on_seeds_and_rates()
        runs = [(name, run) for name, by_seed in self.results.items() for run in by_seed.values()]
        hashes = [(name, run.record.get("evaluation_sha256")) for name, run in runs]
        if odd_arms := dict.fromkeys(name for name, sha256 in hashes if sha256 != hashes[0][1]):
            yield (
                f"Runs of {', '.join(odd_arms)} were evaluated with other prompts, sampling "
                f"settings or rewards than the first run of {hashes[0][0]}. A difference may come "
                "from that."
            )
        last_evaluations = [run.evaluations[-1] for _, run in runs]
        fell_back = self.criterion.metric is None and self.metric == "reward"
        if fell_back and any("eval_accuracy" in row for row in last_evaluations):
            yield "Some arms' rewards give no accuracy, so all arms are compared by reward."
        shared = self._final_sets
        if shared and any(self._sets(row) > set(shared) for row in last_evaluations):
            yield f"The score covers only the sets that every run has: {', '.join(shared)}."
        if self._curve_sets != shared:
            yield (
                "Curves, and scores read from them, cover only the sets that every evaluation "
                f"has: {', '.join(self._curve_sets)}."
            )
        spent = [(name, run.spent["tokens"][-1]) for name, run in runs if self.unit == "tokens"]
        if short := dict.fromkeys(name for name, tokens in spent if tokens < self._token_budget):
            yield f"Runs of {', '.join(short)} ran out of steps before tokens. Raise `steps`."
        if self.unit == "steps" and len({row["step"] for row in last_evaluations}) > 1:
            yield (
                "The arms differ in their steps. A verdict is taken at the shorter arm's last "
                "step; scores and benchmarks are from each arm's own."
            )

    def _notes_on_seeds_and_rates(self) -> Iterator[str]:
        if capped := [name for name, stage in self.stages.items() if stage.is_capped]:
            yield (
                f"The seeds of {', '.join(capped)} reached `max_seeds` before the precision that "
                "`detect` asks for. The intervals hold, but can miss a difference of that size."
            )
        first_runs = self.first_runs()
        for arm in self.arms:
            if arm.name in first_runs and has_choice(arm.search):
                config = first_runs[arm.name][1].record["config"]
                used, preferred = config["optimizer"]["learning_rate"], choose_rate(arm.search)
                if used != preferred and used in arm.search:
                    yield (
                        f"{arm.name} keeps the learning rate {used:g} that its runs began with, "
                        f"though the search now prefers {preferred:g}. To train it again at that "
                        "rate, remove its folder in runs/."
                    )

    def _why_unscored(self) -> str:
        if self.criterion.metric is None:
            return _NO_SCORE
        return f"Its last evaluation has no value of {self.metric}."

    def _compare_at(self, unit: str) -> dict[str, AtBudget]:
        return {
            name: dataclasses.replace(at_budget, verdict=judged(at_budget.verdict, self.criterion))
            for name, at_budget in compare_at(unit, self.curves, self.against).items()
        }

    def _follow(self, plan: SeedPlan) -> tuple[dict[str, Stage], dict[str, AtBudget]]:
        """By arm, each comparison's stage, and the verdicts of those that have all their seeds."""
        stages, verdicts = {}, {}
        for name, baseline in self.against.items():
            paired = paired_scores(self.unit, self.curves[baseline], self.curves[name])
            if paired is None:
                stages[name] = Stage(tuple(plan.first))
                continue
            stages[name] = current_stage(plan, paired.baseline, paired.arm, len(self.against))
            if verdict := stages[name].verdict:
                verdict = judged(verdict, self.criterion)
                verdicts[name] = AtBudget(paired.amount, verdict, paired.coarse)
        return stages, verdicts

    def _lacking_runs(self) -> Iterator[tuple[str, int]]:
        """The arm and seed of each run that a stage needs, and that has no result."""
        for name, stage in self.stages.items():
            for arm in (self.against[name], name):
                yield from ((arm, seed) for seed in stage.seeds if seed not in self.results[arm])

    def _sets(self, evaluation: Row) -> set[str]:
        """The sets for which an evaluation has the score."""
        return set(sets_of(evaluation, self._logged_name))

    def _shared_sets(self, evaluations: Sequence[Row]) -> list[str]:
        """The sets that have the score in all of the evaluations that have it at all."""
        sets = [names for names in map(self._sets, evaluations) if names]
        return sorted(set.intersection(*sets)) if sets else []

    def _score(self, evaluation: Row, sets: Sequence[str]) -> float:
        """The macro-average over these sets, as it is logged if it is. A whole key has no sets."""
        name = self._logged_name
        key = name if name.startswith("eval_") and not sets else f"eval_{name}"
        if sets and (key not in evaluation or set(sets) != self._sets(evaluation)):
            return mean_over(evaluation, sets, name)
        score = evaluation.get(key)
        return math.nan if score is None else score

    def _curve(self, result: Result) -> Curve:
        scores = np.array([self._score(row, self._curve_sets) for row in result.evaluations])
        known = np.isfinite(scores)
        spent = {unit: amounts[known] for unit, amounts in result.spent.items()}
        # The last step overshoots the budget.
        spent["tokens"] = np.minimum(spent["tokens"], self._token_budget)
        final = self._score(result.evaluations[-1], self._final_sets)
        return Curve(spent, scores[known], final, self.unit)

    def _values(self) -> dict[Measure, dict[str, dict[int, float]]]:
        """Every known value, by measure, arm and seed."""
        values: dict[Measure, dict[str, dict[int, float]]] = {}
        for name, results in self.results.items():
            for seed, result in results.items():
                measures = {SCORE: self.curves[name][seed].final, **result.measures}
                for measure, value in measures.items():
                    if math.isfinite(value):
                        values.setdefault(measure, {}).setdefault(name, {})[seed] = value
        for name, fit in self.ceilings.items():
            values.setdefault(CEILING, {})[name] = dict(fit.ceilings)
            values.setdefault(MIDPOINT, {})[name] = dict(fit.midpoints)
        return values

    def _cells(self, measure: Measure, values: dict[str, dict[int, float]]) -> dict[str, Cell]:
        def paired(name: str) -> Verdict | None:
            baseline = values.get(self.against[name], {}) if name in self.against else {}
            verdict = compare_by_seed(baseline, values[name], len(self.against))
            if verdict and measure in (SCORE, CEILING):
                return judged(verdict, self.criterion)
            if verdict and measure == MIDPOINT:
                return judged(verdict, Criterion(better="lower"))
            return verdict

        return {
            name: Cell(*mean_interval(list(by_seed.values())), paired(name))
            for name, by_seed in values.items()
        }


def _check_metric(name: str, evaluations: Sequence[Row]) -> None:
    """Stops unless one of the evaluations has the metric, by its own name or by its whole key."""
    names = {known for row in evaluations for known in metric_names(row)}
    if name not in names and not any(name in row for row in evaluations if name != "step"):
        raise unknown("held-out metric", name, names)


def _shared_token_budget(runs: Iterable[Result]) -> float:
    """The token budget of the runs if all have the same one, and otherwise infinity."""
    budgets = {run.record.get("config", {}).get("token_budget") or math.inf for run in runs}
    return budgets.pop() if len(budgets) == 1 else math.inf

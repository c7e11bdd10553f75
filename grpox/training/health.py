"""Says in words when a run is going wrong."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from grpox.training.callbacks import Action, Callback, FinishedStep
from grpox.training.cures import what_cured

_NEARLY_ALL = 0.98
_SOLVED_ACCURACY = 0.9
_COLLAPSED_ENTROPY = 0.1  # As a share of the first window's entropy.
# In standard errors. A fall is from the best of many windows, so it has to be larger.
_ROSE, _FELL = 3.0, 5.0

_WARNINGS = {
    "skipped": (
        "An update was skipped because its gradient was not finite; the weights are unharmed. "
        "If `skipped_updates` stays above 0, lower optimizer.learning_rate, or set a language "
        "model's model.dtype to float32. In a part of your own, look for a division by 0, as in a "
        "group of equal rewards."
    ),
    "all_right": (
        "Almost no group had a signal in {span}, because nearly every completion is right: "
        "there is little left to learn here. Use harder prompts (--data), or fewer --steps."
    ),
    "all_wrong": (
        "Almost no group had a signal in {span}, because nearly every completion is wrong. "
        "Check the reward with `grpox score`; then use easier prompts (--data) or a stronger "
        "--model, or raise batch.group_size."
    ),
    "all_alike": (
        "Almost no group had a signal in {span}: the completions of a prompt all get the same "
        "reward, so their advantages are 0. Check the reward with `grpox score`, or raise "
        "sampler.temperature or batch.group_size."
    ),
    "cut_off": (
        "Most completions were cut off at the length limit in {span}, so they may never reach "
        "an answer. Raise sampler.max_new_tokens, or ask for shorter answers in the prompt."
    ),
    "unreadable": (
        "Almost no answer could be read from the completions in {span}. Compare "
        "completions.jsonl with the format that the reward expects; ask for that format in the "
        "prompt, or choose another --reward."
    ),
    "entropy": (
        "Entropy has collapsed: in {span} it was under a tenth of what it was at first, so the "
        "model has nearly stopped exploring. Lower optimizer.learning_rate, or raise "
        "sampler.temperature."
    ),
    "exploited": (
        "The reward has risen while the logged reward {name} has fallen from its best, as of "
        "{span}. If that is the truer measure, the policy is exploiting the reward: read "
        "completions.jsonl, and use an earlier checkpoint, method.kl.beta or a better reward."
    ),
    "hacked": (
        "The reward has risen while accuracy has fallen from its best, as of {span}. The policy "
        "may be giving up right answers for another reward: read completions.jsonl, and lower that "
        "reward's weight."
    ),
    "missing_extra": (
        "The loss reads the extra {name}, which the batch does not have, so it gets zeros. If your "
        "collector adds it only in some steps, all is well. Otherwise check the name in `reads`."
    ),
    "untrained": (
        "No token was trained on in {span}: every completion was masked or filtered out. If they "
        "are cut off, raise sampler.max_new_tokens; if their groups have no signal, raise "
        "batch.group_size or change --data."
    ),
}
# The probe that shows each of these troubles.
_PROBES = {
    "all_wrong": "hard_prompts",
    "all_right": "ties",
    "cut_off": "length",
    "entropy": "diversity",
    "hacked": "mixed_rewards",
    "exploited": "uneven_scorers",
}


class Health:
    """Watches the metrics of the last `window` steps, and the rewards that are only `logged`."""

    def __init__(
        self, window: int = 10, logged: Sequence[str] = (), has_teacher: bool = False
    ) -> None:
        self._recent: collections.deque[dict[str, float]] = collections.deque(maxlen=window)
        self._first_entropy = math.nan
        self._given: set[tuple[str, str]] = set()
        self._window = window
        self._has_teacher = has_teacher  # It gives a signal in tied groups too.
        self._logged = logged
        # For each metric that the reward may part from, the reward and that metric at every step.
        self._pairs: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)

    def observe(self, metrics: Mapping[str, float]) -> list[str]:
        """Takes one step's metrics, and returns the warnings that are new."""
        self._recent.append({name: value for name, value in metrics.items() if value is not None})
        # A trouble is a key of `_WARNINGS`, and the name of what it is about.
        troubles = [(kind, "") for kind in self._troubles()]
        for name in self._logged:
            if self._has_parted(f"rewards/{name}/mean"):
                troubles.append(("exploited", name))
        # Accuracy may come from a logged reward, which then has a warning of its own.
        if not self._logged and self._has_parted("accuracy") and self._is_more_than_accuracy():
            troubles.append(("hacked", ""))
        missing = [name for name in metrics if name.startswith("missing_extras/")]
        troubles += [("missing_extra", name.partition("/")[2]) for name in missing]
        new = [trouble for trouble in troubles if trouble not in self._given]
        self._given.update(new)
        span = f"the last {len(self._recent)} steps"
        return [_warning(kind, span, name) for kind, name in new]

    def _has_parted(self, metric: str) -> bool:
        """Whether the trained reward has risen, while this metric has fallen from its best."""
        last, pairs, window = self._recent[-1], self._pairs[metric], self._window
        pair = last.get("reward", math.nan), last.get(metric, math.nan)
        if math.isfinite(sum(pair)):
            pairs.append(pair)
        if len(pairs) < 2 * window or len(pairs) % window:
            return False
        trained, logged = np.reshape(pairs, (-1, window, 2)).mean(1).T
        # Two steps in a row differ by noise alone, and two windows by 1 / sqrt(window) of that.
        trained_error, logged_error = np.diff(pairs, axis=0).std(0) / math.sqrt(window)
        has_risen = trained[-1] - trained[0] > _ROSE * trained_error
        has_fallen = logged.max() - logged[-1] > _FELL * logged_error
        return has_risen and has_fallen

    def _is_more_than_accuracy(self) -> bool:
        """A reward that is the accuracy can rise and then fall back, without any hack."""
        return not math.isclose(self._mean("reward"), self._mean("accuracy"), abs_tol=1e-6)

    def _troubles(self) -> Iterator[str]:
        if self._recent[-1].get("skipped_updates", 0) > 0:
            yield "skipped"
        if len(self._recent) != self._recent.maxlen:
            return
        accuracy, entropy = self._mean("accuracy"), self._mean("entropy")
        solved = accuracy >= _SOLVED_ACCURACY
        if self._mean("frac_zero_advantage") >= _NEARLY_ALL and not self._has_teacher:
            if solved:
                yield "all_right"
            elif accuracy <= 1 - _SOLVED_ACCURACY:
                yield "all_wrong"
            else:
                yield "all_alike"
        if self._mean("completions/clipped_ratio") > 0.5:
            yield "cut_off"
        if self._mean("unreadable_ratio") >= _NEARLY_ALL:
            yield "unreadable"
        if math.isnan(self._first_entropy):
            self._first_entropy = entropy
        if 0 <= entropy < _COLLAPSED_ENTROPY * self._first_entropy and not solved:
            yield "entropy"
        # A method may never train the policy, or train its critic alone at first.
        is_intended = self._mean("frozen") == 1 or self._mean("critic/trained_tokens") > 0
        if self._mean("trained_tokens") == 0 and not solved and not is_intended:
            yield "untrained"

    def _mean(self, key: str) -> float:
        """The mean over the window. NaN, which fails every comparison, if it is mostly missing."""
        values = [float(row[key]) for row in self._recent if math.isfinite(row.get(key, math.nan))]
        return sum(values) / len(values) if 2 * len(values) > len(self._recent) else math.nan


def _warning(kind: str, span: str, name: str) -> str:
    text = _WARNINGS[kind].format(span=span, name=repr(name))
    return f"{text} {what_cured(_PROBES[kind])}" if kind in _PROBES else text


@dataclasses.dataclass(frozen=True)
class HealthWarnings(Callback):
    """Shows each step's metrics to a `Health`, and passes its warnings on."""

    health: Health
    warn: Callable[[str], None]

    def on_step(self, step: FinishedStep) -> Action:
        for warning in self.health.observe(step.metrics):
            self.warn(warning)
        return Action.NOTHING

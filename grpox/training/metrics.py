"""The metrics that training logs for every method. A new one belongs in `of_batch`.

Two kinds come from elsewhere. A metric of one method is returned by that method's part, and a
metric of the completions as they were sampled, before any filter, comes with `Collected.metrics`.
"""

import collections
from collections.abc import Mapping

import numpy as np

from grpox.core.batch import Batch
from grpox.training.passes import GradientPass, add_counts


def of_batch(batch: Batch) -> dict[str, float]:
    """The metrics of a batch that has been trained on. It has its advantages and annotations."""
    real_groups = batch.valid.any(-1)
    groups_with_advantage = has_advantage(batch).any(-1) & real_groups
    return {
        "frac_zero_advantage": 1 - groups_with_advantage.sum() / max(1, real_groups.sum()),
        "advantage/mean": mean_advantage(batch),
    }


def mean_advantage(batch: Batch) -> float:
    """The mean over trained rows, in which a row counts with the mean over its trained tokens."""
    trained = np.asarray(batch.loss_mask & batch.valid[..., None])
    counts = trained.sum(-1)
    sums = np.where(trained, batch.token_advantages, 0).sum(-1, dtype=np.float64)
    return float((sums / counts.clip(1)).sum() / max(1, np.count_nonzero(counts)))


def has_advantage(batch: Batch) -> np.ndarray:
    """[P, G] the rows in which a trained token has an advantage other than 0."""
    return np.asarray(((batch.token_advantages != 0) & batch.loss_mask).any(-1))


def of_sampler_gap(batch: Batch, rows: np.ndarray) -> dict[str, float]:
    """How far the sampler's log-probs lie from the training pass's, on the rows that had one."""
    gap = np.abs(batch.old_logps - batch.sampler_logps)[batch.loss_mask & rows[..., None]]
    if not gap.size or np.isnan(gap).all():
        return {}
    name = "sampling/sampling_logp_difference"
    return {f"{name}/mean": gap.mean(), f"{name}/max": gap.max()}


def of_experts(counts: Mapping[str, np.ndarray]) -> dict[str, float]:
    """How evenly a mixture's experts were used, from the counts of the training passes."""
    if "expert_loads" not in counts:
        return {}
    loads = counts["expert_loads"]
    metrics = {
        "experts/max_load": (loads.max(1) / loads.mean(1)).mean(),
        "experts/unused_share": (loads == 0).mean(),
    }
    if "replayed_routes" in counts:
        metrics["experts/replayed_share"] = counts["replayed_routes"] / loads.sum()
    return metrics


def of_speed(
    metrics: Mapping[str, float], model_size: int, trains_all_weights: bool
) -> dict[str, float]:
    """A step's rates, from its other metrics and the number of the model's weights."""
    sampled = int(metrics.get("sampled_tokens", 0))
    computed = sum(count for name, count in metrics.items() if name.endswith("computed_tokens"))
    # For each weight and token, the forward pass takes 2 FLOPs. The backward pass takes 2 for the
    # activations' gradient, and 2 more if the weight needs a gradient of its own.
    flops = model_size * (2 * sampled + (6 if trains_all_weights else 4) * computed)
    return {
        "speed/tokens_per_second": sampled / metrics["step_time"],
        "speed/model_flops_per_second": flops / metrics["step_time"],
    }


class UpdateTotals:
    """Adds up the updates on one batch, for their metrics."""

    def __init__(self) -> None:
        self._updates = self._skipped_updates = 0
        self._trained_tokens = self._computed_tokens = self._real_tokens = 0
        self._loss = self._grad_norm = 0.0
        self._metric_sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        self._counts: dict[str, np.ndarray] = {}

    def add(self, result: GradientPass, grad_norm: float, trained_tokens: int) -> None:
        """Counts one update. The optimiser has skipped it if its gradient was not finite."""
        self._updates += 1
        if not np.isfinite(grad_norm):
            self._skipped_updates += 1
        self._trained_tokens += trained_tokens
        self._computed_tokens += result.computed_tokens
        self._real_tokens += result.real_tokens
        self._counts = add_counts(self._counts, result.counts)
        self._loss += result.loss
        self._grad_norm += grad_norm
        for name, sum_and_count in result.metric_sums.items():
            self._metric_sums[name] += sum_and_count

    def metrics(self) -> dict[str, float]:
        """The loss and norm as means over updates, the objective's metrics over tokens, counts."""
        return {
            "loss": self._loss / max(1, self._updates),
            "grad_norm": self._grad_norm / max(1, self._updates),
            **{name: total / max(1, count) for name, (total, count) in self._metric_sums.items()},
            **of_experts(self._counts),
            "trained_tokens": self._trained_tokens,
            "computed_tokens": self._computed_tokens,
            "train/token_fill": self._real_tokens / max(1, self._computed_tokens),
            "skipped_updates": self._skipped_updates,
            "updates": self._updates,
        }

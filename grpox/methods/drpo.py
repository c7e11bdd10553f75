"""DRPO: rare or hard domains, and rare or hard prompts within them, get larger advantages.

A prompt belongs to a domain g, and within it to a cluster c of prompts with similar rewards. Each
has a temperature T, which grows with its size and its mean reward. s is the advantage that an
earlier part has given a row.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from grpox.core.arrays import Array
from grpox.core.batch import Batch
from grpox.core.errors import UserError, require
from grpox.core.parts import Collector, Context, Metrics, Need, Part, Rollouts, Stage, Transform
from grpox.kernels import kl
from grpox.kernels.statistics import divide, mean, quantile, std
from grpox.methods.shared.checks import check_not_negative
from grpox.methods.shared.clusters import k_means
from grpox.methods.shared.outcomes import by_group
from grpox.methods.shared.recipe import Recipe

DOMAIN_WEIGHTS = "domain_weights"  # In `Batch.extras`: [P] 1 / (T_g T_c).
# From the authors' code.
_EPS = 1e-6
_MOST_CLUSTERS = 10
_ELBOW = 0.1
_DAMPED_QUANTILE = 0.75
_SMALLEST_WEIGHT = 1e-30  # Its product with an advantage must not round to 0.
_SMALL_DOMAIN = _MOST_CLUSTERS  # With fewer prompts than this, each may be a cluster of its own.


def inverse_temperatures(means: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[n] 1 / T, with T = max(sqrt(N) mu, eps) over the N prompts that share a label.

    It is 0 where mu is. GRPO's advantages are 0 there; any others would take the whole update.
    """
    counts = np.bincount(labels)[labels]
    mu = np.bincount(labels, means)[labels] / counts
    return (mu > 0) / np.maximum(np.sqrt(counts) * mu, _EPS)


def mean_over_clusters(means: np.ndarray, clusters: np.ndarray) -> float:
    """A domain's mean reward, in which each cluster's mean weighs 1 / the cluster's size."""
    _, labels, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return float(np.average(np.bincount(labels, means) / sizes, weights=1 / sizes))


def elbow_clusters(vectors: np.ndarray) -> np.ndarray:
    """[n] k-means labels, at the first k >= 2 with I_k - I_(k+1) < 0.1 (I_(k-1) - I_k).

    I_k is the inertia with k clusters: the sum of squared distances to the clusters' centres.
    """
    order = np.lexsort(vectors.T)  # So that the order of prompts does not matter.
    most = min(_MOST_CLUSTERS, len(np.unique(vectors, axis=0)))

    @functools.cache
    def labels(k: int) -> np.ndarray:
        return k_means(vectors[order], k)[np.argsort(order)]

    def gain(k: int) -> float:
        return _inertia(vectors, labels(k - 1)) - _inertia(vectors, labels(k))

    for k in range(2, most):
        if gain(k + 1) < _ELBOW * gain(k):
            return labels(k)
    return labels(most)


def damping_factors(scaled: Array, divergence: Array, mask: Array) -> Array:
    """m = q / (z + q), where z = |s / (T_g T_c)| KL and q is z's 75th percentile on the mask."""
    z = jnp.abs(scaled) * divergence
    q = jnp.maximum(quantile(z, mask, _DAMPED_QUANTILE), _EPS)
    return q / (z + q)


class Drpo(Transform, Collector):
    """A = u / std(u), with u = m s / (T_g T_c) for a prompt's domain g and its cluster c there.

    As a collector it runs outside the others, and finds the temperatures from unshaped rewards.

    Attributes:
        clusters: False leaves out T_c.
        damping: False leaves out m, which is also 1 in a method without a reference policy.
        count_ties: q also counts rows whose s is 0, as in the authors' code. Once those are three
            in four, q is eps, and advantages go by 1 / KL alone.
        history: how many of the latest prompts of earlier steps count in the sizes, means and
            clusters, beside the batch. The paper counts none, and the authors' code counts all.
        domain_mean: a domain's mean reward is over its `prompts`, as in the paper, or over its
            `clusters`, each weighted by 1 / its size, as in the authors' code.
    """

    stage = Stage.REWEIGHT
    order = 5  # Before other reweighting, which its std would partly undo.
    normalizes = True
    clusters: bool = True
    damping: bool = True
    count_ties: bool = False
    history: int = 0
    domain_mean: Literal["prompts", "clusters"] = "prompts"

    def check(self, others: tuple[Part, ...]) -> None:
        check_not_negative(self, "history")

    def needs_beside(self, needs: set[Need]) -> set[Need]:
        has_reference = Need.REFERENCE in needs or Need.EXACT_KL in needs
        return {Need.OLD_LOGPS, Need.REFERENCE} if self.damping and has_reference else set()

    def collect(self, count: int, inner: Callable[[int], Batch], rollouts: Rollouts) -> Batch:
        batch = inner(count)
        rewards = np.where(batch.valid, batch.rewards, np.nan).astype(float)
        if (rewards < 0).any():
            raise UserError(
                f"{self.name} divides by mean rewards, so none may be negative, and one is "
                f"{np.nanmin(rewards):g}. Shift the rewards so that their sum is at least 0."
            )
        groups = np.flatnonzero(~np.isnan(rewards).all(-1))
        domains = [rollouts.domain(index) for index in batch.prompt_index[groups].tolist()]
        if None in domains:
            rollouts.warn(
                f"Some or all prompts have no domain, and {self.name} takes those as one. Give the "
                "data a `domain` column, or name another with --config.data.domain_column=NAME."
            )
        weights = np.zeros(len(rewards), np.float32)
        if len(groups):
            names = [domain or "" for domain in domains]
            counted_rewards, counted_names = self._with_history(rewards[groups], names, rollouts)
            self._warn_of_small_domains(counted_names, len(groups), rollouts)
            labels = np.unique(counted_names, return_inverse=True)[1]
            exact = self._weights(counted_rewards, labels)[-len(groups) :]
            require(
                not ((exact > 0) & (exact < _SMALLEST_WEIGHT)).any(),
                f"{self.name} divides by mean rewards, and with a reward of "
                f"{np.nanmax(rewards):g} a prompt's weight is too small for float32. Scale the "
                "rewards down.",
            )
            weights[groups] = exact
        return batch.with_extras(**{DOMAIN_WEIGHTS: weights})

    def update(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any, Metrics]:
        advantages, mask = batch.advantages, batch.scored
        per_token = advantages.ndim == 3
        if per_token:
            mask = mask[..., None] & batch.loss_mask
        weights = by_group(batch.extras.get(DOMAIN_WEIGHTS, jnp.ones(len(advantages))), advantages)
        scaled = jnp.where(mask, weights * advantages, 0)
        has_signal = mask & (advantages != 0)
        metrics = {f"{self.name}/max_weight": jnp.where(has_signal, weights, 0).max()}
        if self.damping and batch.ref_logps is not None:
            token_kl = jnp.where(batch.loss_mask, kl.k3(batch.old_logps, batch.ref_logps), 0)
            counted = mask if self.count_ties else has_signal
            damping = damping_factors(scaled, token_kl.sum(-1, keepdims=per_token), counted)
            scaled = jnp.where(mask, damping * scaled, 0)
            metrics[f"{self.name}/damping"] = mean(damping, has_signal, None).reshape(())
        normalized = divide(scaled, std(scaled, mask, None, ddof=1))
        return batch.replace(advantages=normalized), state, metrics

    def _with_history(
        self, rewards: np.ndarray, domains: list[str], rollouts: Rollouts
    ) -> tuple[np.ndarray, list[str]]:
        """The remembered prompts' rewards and domains, followed by these. It remembers these."""
        if not self.history:
            return rewards, domains
        earlier = rollouts.memory.get(self.name, {"rewards": [], "domains": []})
        rewards = np.vstack([*np.array(earlier["rewards"], float), rewards])  # None becomes NaN.
        domains = [*earlier["domains"], *domains]
        latest = rewards[-self.history :]
        rollouts.memory[self.name] = {
            "rewards": [[None if np.isnan(x) else x for x in row] for row in latest.tolist()],
            "domains": domains[-self.history :],
        }
        return rewards, domains

    def _warn_of_small_domains(self, domains: list[str], new: int, rollouts: Rollouts) -> None:
        """Warns once the history is full. `new` of the counted prompts are this batch's."""
        sizes = collections.Counter(domains)
        is_history_full = len(domains) - new >= self.history
        if is_history_full and len(sizes) > 1 and min(sizes.values()) < _SMALL_DOMAIN:
            rollouts.warn(
                f"{self.name} counted fewer than {_SMALL_DOMAIN} prompts in some domain, so one "
                "prompt can take most of an update. Raise batch.prompts, or count earlier prompts "
                f"too by raising method.{self.name}.history."
            )

    def _weights(self, rewards: np.ndarray, domains: np.ndarray) -> np.ndarray:
        """[n] 1 / (T_g T_c). In a prompt's vector, its mean stands in for a missing reward."""
        means = np.nanmean(rewards, -1)
        vectors = np.sort(np.where(np.isnan(rewards), means[:, None], rewards))
        domain_means, cluster_weights = means.copy(), np.ones(len(means))
        if self.clusters or self.domain_mean == "clusters":
            for domain in np.unique(domains):
                members = domains == domain
                clusters = elbow_clusters(vectors[members])
                if self.clusters:
                    cluster_weights[members] = inverse_temperatures(means[members], clusters)
                if self.domain_mean == "clusters":
                    domain_means[members] = mean_over_clusters(means[members], clusters)
        return inverse_temperatures(domain_means, domains) * cluster_weights


def _inertia(vectors: np.ndarray, labels: np.ndarray) -> float:
    clusters = [vectors[labels == label] for label in np.unique(labels)]
    return sum(len(cluster) * cluster.var(0).sum() for cluster in clusters)


DRPO = Recipe(name="drpo", parts=(Drpo(),))

"""Samples completions and scores them: what training and evaluation have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from grpox.core.batch import Batch
from grpox.core.example import Completion
from grpox.data.prompts import PromptSet
from grpox.policies.sampler import Sampler, Samples, Sampling
from grpox.rewards.scorer import Scorer, Scores, summarize


@dataclasses.dataclass(frozen=True)
class Task:
    """Prompts, how to sample answers to them, and how to score those."""

    prompts: PromptSet
    scorer: Scorer
    sampling: Sampling
    group_size: int

    def sample(
        self, sampler: Sampler, index: Sequence[int], key: jax.Array, wave_prompts: int
    ) -> Samples:
        """A group of completions for each of these prompts."""
        ids = [self.prompts.ids(i) for i in index]
        return sampler(ids, self.group_size, self.sampling, key, wave_prompts)

    def score(
        self, sampler: Sampler, index: Sequence[int], samples: Samples, step: int, max_steps: int
    ) -> "Generated":
        """Decodes and scores what `sample` returned."""
        examples, completions = [self.prompts.example(i) for i in index], []
        for group, row in np.ndindex(samples.lengths.shape):
            ids = samples.tokens[group, row, : samples.lengths[group, row]]
            text = self.prompts.format.prefill + sampler.policy.text(ids)
            finished, cap = bool(samples.finished[group, row]), self.sampling.max_new_tokens
            completions.append(Completion(examples[group], text, ids.tolist(), finished, cap))
        scores = self.scorer.score(completions, step=step, max_steps=max_steps)
        shape = samples.lengths.shape
        batch = Batch(
            prompt_index=np.asarray(index, np.int32),
            tokens=samples.tokens,
            lengths=samples.lengths,
            loss_mask=np.arange(samples.tokens.shape[2]) < samples.lengths[..., None],
            sampler_logps=samples.logps,
            entropies=samples.entropies,
            finished=samples.finished,
            valid=np.ones(shape, bool),
            scores=scores.values.reshape(*shape, -1),
            rewards=scores.total.reshape(shape),
            correct=scores.correct.reshape(shape),
            reward_weights=self.scorer.weights,
            reward_roles=self.scorer.roles,
            pass_rate=np.float32(known_mean(scores.correct)),
        )
        return Generated(batch, completions, scores, tuple(self.scorer.names))


@dataclasses.dataclass(frozen=True)
class Generated:
    """A scored batch with its text. `completions` and `scores` run over the P * G rows."""

    batch: Batch
    completions: list[Completion]
    scores: Scores
    reward_names: tuple[str, ...]

    def record(self, row: int) -> dict[str, Any]:
        """One of the P * G rows, for a log."""
        completion, scores = self.completions[row], self.scores
        return {
            **{name: values[row] for name, values in scores.columns.items()},
            "prompt": completion.example.prompt,
            "completion": completion.text,
            "answer": completion.example.answer,
            "reward": float(scores.total[row]),
            "correct": float(scores.correct[row]),
            "finished": completion.finished,
            "scores": dict(zip(self.reward_names, scores.values[row].tolist(), strict=True)),
        }


def known_mean(values: np.ndarray) -> float:
    """The mean of what is not NaN, or NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean(dtype=np.float64)) if known.size else np.nan


def describe(rounds: Sequence[Generated]) -> dict[str, float]:
    """Metrics of rewards and lengths, under TRL's names."""
    batch = Batch.concatenate([generated.batch for generated in rounds])
    scores = [generated.scores for generated in rounds]
    rewards, lengths = batch.rewards[~np.isnan(batch.rewards)], batch.lengths
    spread = np.fmax.reduce(batch.rewards, axis=1) - np.fmin.reduce(batch.rewards, axis=1)
    values, readable = (
        np.concatenate([vars(s)[k] for s in scores]) for k in ("values", "readable")
    )
    own = {key for s in scores for key in s.metrics}
    return {
        **{
            k: float(np.mean([s.metrics[k] for s in scores if k in s.metrics])) for k in sorted(own)
        },
        "reward": known_mean(rewards),
        "reward_std": float(rewards.std(ddof=1)) if rewards.size > 1 else 0.0,
        "frac_reward_zero_std": float(np.mean(~(spread > 0))),
        **summarize(rounds[0].reward_names, values, batch.correct.ravel(), readable),
        "completions/mean_length": float(lengths.mean()),
        "completions/min_length": int(lengths.min()),
        "completions/max_length": int(lengths.max()),
        "completions/mean_terminated_length": known_mean(np.where(batch.finished, lengths, np.nan)),
        "completions/clipped_ratio": float(1 - batch.finished.mean()),
        "entropy": float(batch.entropies[batch.loss_mask].mean()),
    }

"""The Advantage Model's baseline, and Selective Rehearsal."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from grpox.core.batch import EXPECTED_REWARDS, Batch
from grpox.core.errors import UserError
from grpox.core.example import Example
from grpox.methods import advantage_model
from grpox.methods.catalog.registry import resolve
from grpox.methods.selective_rehearsal import REHEARSED, cluster, select
from grpox.training.learner import Learner
from grpox.training.optimizer import Optimizer
from tests import reference, support
from tests.methods.support import NAN, Script, close, collect, context, transformed


def test_baseline_example():
    """r = [1, -0.2, 1.2] and e = 0.4; the first two enter b, with weights 0.5 and 1.5."""
    batch = Batch.from_rewards([0.6, -0.6, 0.8])
    batch = batch.replace(old_logps=np.log(np.float32([[[0.5], [1.5], [7]]])))
    batch = batch.with_extras(**{EXPECTED_REWARDS: np.full((1, 3), 0.4, np.float32)})
    part = advantage_model.AdvantageModel(samples=2, count=3)
    shaped, _, metrics = part.update(batch, (), context())
    close([metrics["advantage_model/baseline"], shaped.rewards[0, 2]], [0.2, 1.0])
    close(advantage_model.AdvantageModel().update(batch, (), context())[0].rewards, batch.rewards)


def test_importance_weights_are_bounded():
    logps = np.float32([[0.05], [-0.05], [0.001]]) * np.ones(100)
    found = advantage_model.importance_weights(logps, 0 * logps, logps != 0, 10.0)
    close(found, [10, 0.1, np.exp(0.1)], 1e-5)


def test_clusters_follow_direction_and_each_gives_its_best():
    labels = cluster(np.array([[1, 0], [9, 0.1], [0, 1], [0.1, 5], [3, 0]]), 2)
    assert (labels == labels[0]).tolist() == [True, True, False, False, True]
    assert sorted(select(np.array([1, 2, 0, 0, 2]), labels, 1)) == [1, 2]
    assert sorted(select(np.array([1, 2, 0, 0, 2]), labels, 3)) == [0, 1, 2, 3, 4]
    assert set(cluster(np.ones((3, 2)), 8)) == {0}


def rehearsal(**settings):
    return resolve("selective_rehearsal", {"selective_rehearsal": {"rows": 3, **settings}})


def test_the_set_is_built_once_from_correct_answers_and_stays_out_of_the_statistics():
    script = Script(itertools.cycle([[0, 0], [0, 1], [NAN, 0]]), lengths=[2, 5])
    batch = collect(rehearsal(), script, 3)
    chosen = script.memory["selective_rehearsal"]
    assert [len(pair["row"]["tokens"]) for pair in chosen] == [5, 5]
    assert batch.valid.any(-1).tolist() == [True] * 3 + [False] * 3
    assert batch.loss_mask[3:].sum((1, 2)).tolist() == [5, 5, 0]
    assert set(batch.prompt_index[3:5]) == {pair["prompt"] for pair in chosen}
    assert not transformed(rehearsal(), batch).advantages[3:].any()
    script.sample = None
    collect(rehearsal(), script, 3)
    assert script.memory["selective_rehearsal"] is chosen


def test_an_empty_set_warns_and_adds_nothing():
    script = Script(itertools.repeat([0, 0]))
    assert not collect(rehearsal(), script, 2).extras[REHEARSED].any()
    assert "Nothing is rehearsed" in script.warnings[0]


def test_any_function_can_embed():
    script = Script(itertools.repeat([0, 1]))
    script.example = lambda index: Example(index)
    collect(rehearsal(embedding=lambda ps: [[p < 2, p > 1] for p in ps], per_cluster=1), script, 2)
    assert sorted(pair["prompt"] < 2 for pair in script.memory["selective_rehearsal"]) == [0, 1]
    with pytest.raises(UserError, match="one vector"):
        script.memory.clear()
        collect(rehearsal(embedding=len), script, 2)


def test_loss_example():
    batch = Batch.from_rewards([[1, 1], [0, 0]], lengths=[[3, 3], [2, 3]])
    rehearsed = np.array([[False] * 2, [True] * 2])
    batch = batch.replace(valid=~rehearsed, advantages=0 * batch.rewards, old_logps=batch.entropies)
    batch, objective = batch.with_extras(**{REHEARSED: rehearsed}), rehearsal().objective
    logps = np.float32([[[-1] * 3] * 2, [[-0.1, -0.3, -9], [-0.5, -0.2, -0.8]]])
    tokens = dataclasses.replace(objective.tokens(batch), logps=logps)
    loss, sums = objective.loss(tokens, objective.weights(batch, batch.valid), context())
    close([loss, *sums["rehearsal_loss/nll"]], [0.01 * 0.38, 1.9, 5])


@pytest.mark.slow
def test_a_tied_batch_trains_the_rehearsed_rows_alone():
    learner = Learner(support.make_policy(), rehearsal(), Optimizer())
    prompts, batch = support.make_batch()
    rehearsed = np.arange(8).reshape(2, 4) == 4
    batch = batch.replace(valid=np.array([[True] * 4, [False] * 4]), rewards=0 * batch.rewards)
    state = learner.init(support.make_weights(learner.policy), {})
    logps = learner.policy.score(state.params, prompts, batch, rehearsed, 1.0)
    batch = batch.with_extras(**{REHEARSED: rehearsed})
    metrics = learner.learn(state, batch, prompts, support.CONTEXT, 0.0)[2]
    assert metrics["trained_tokens"] == batch.lengths[1, 0]
    close(metrics["loss"], -0.01 * logps.sum() / batch.lengths[1, 0])


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 1, 1)])
def test_a_prompts_embedding_is_its_mean_hidden_state(mesh):
    policy = support.make_policy(mesh, rows=2)
    weights = support.make_weights(policy)
    prompts, _ = support.make_batch(prompt_lengths=(2, 12, 1, 5, 7))
    plain = jax.tree.map(jax.numpy.asarray, jax.device_get(weights)) | {
        "head": np.eye(32)
    }  # Its logits are the hidden states.
    found = policy.embed(weights, prompts)
    ids = np.array([np.pad(prompt, (0, 12 - len(prompt))) for prompt in prompts])
    hidden = jax.jit(jax.vmap(lambda x: reference.logits(policy.decoder.arch, plain, x)))(ids)
    close(
        found,
        [own[: len(p)].mean(0) for own, p in zip(np.array(hidden), prompts, strict=True)],
        1e-5,
    )

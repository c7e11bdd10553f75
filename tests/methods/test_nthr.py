import dataclasses
import types

import jax
import numpy as np
import pytest

from grpox.core.batch import Batch
from grpox.methods import nthr
from grpox.methods.catalog.registry import resolve
from grpox.models.decoder import head
from tests import support
from tests.methods.support import close, context


def estimate(batch, scores, **settings):
    method = resolve("dr_grpo+nthr", {"nthr": settings})
    batch = batch.with_extras(**{nthr.INFLUENCE: np.float32(scores)})
    return method.transform(batch, method.init(), context())[0].advantages


def test_the_shared_token_is_spared():
    table, hidden = np.log([[0.5, 0.2], [0.3, 0.6], [0.2, 0.2]]), np.tile(np.eye(2), (2, 1))
    tokens, right = np.array([0, 1, 0, 2]), np.arange(4) < 2
    scores = jax.jit(nthr.influence)(table, hidden, tokens, tokens >= 0, right)
    close(scores, [0.38, 0.24, 0.38, -0.36])
    batch = Batch.from_rewards([1, -1], correct=[1, 0], lengths=2)
    close(estimate(batch, scores.reshape(1, 2, 2)), [[[1, 1], [0, -1]]])
    close(estimate(batch, scores.reshape(1, 2, 2), beta=1.23), [[[1, 1], [-1, -1]]])  # Over 0.38.


def test_the_threshold_is_the_lowest_right_answers_and_only_mixed_groups_change():
    correct = [[1, 1, 1, 0], [0] * 4, [1] * 4]
    batch = Batch.from_rewards([[1, 1, 1, -3]] * 3, correct=correct, lengths=2)
    found = estimate(batch, [[[5, 5], [-1, -3], [0, 0], [-1.5, -2]]] * 3)
    close(found[:, :3], 1)
    close(found[:, 3], [[-1.5, -3], [-3, -3], [-3, -3]])


@pytest.mark.parametrize("max_logits", [10**6, 250])
def test_only_the_groups_own_vocabulary_counts_whatever_the_chunks(max_logits, monkeypatch):
    monkeypatch.setattr(nthr, "MAX_LOGITS", max_logits)
    rng = np.random.default_rng(0)
    table, hidden = rng.normal(size=(50, 4)), rng.normal(size=(11, 4))
    tokens, mask, right = rng.integers(42, 50, 11), np.arange(11) % 4 < 3, np.arange(11) < 5
    tokens[~mask] = 0
    pi = np.exp(hidden @ table.T)
    errors = (np.eye(50)[tokens] - pi / pi.sum(-1, keepdims=True))[:, np.unique(tokens[mask])]
    expected = mask * ((errors @ errors.T) * (hidden @ hidden.T))[:, mask & right].sum(-1)
    found = jax.jit(lambda *x: nthr.influence(*x))(table, hidden, tokens, mask, right)
    close(found, expected, 1e-5)


@pytest.mark.slow
def test_on_a_model_the_score_is_the_inner_product_of_the_heads_gradients():
    """With a head of its own, and so small a vocabulary that every group holds all of it."""
    vocab, temperature = 4, 0.7
    prompts, batch = support.make_batch(prompt_lengths=(2, 11, 5, 7))
    prompts = [prompt % vocab for prompt in prompts]
    batch = batch.replace(
        tokens=batch.tokens % vocab, valid=batch.valid & (np.arange(4) != 2)[:, None]
    )
    batch.tokens[..., 0] = np.arange(vocab)
    mask = batch.loss_mask & batch.valid[..., None]

    def small(mesh, rows):
        policy = support.make_policy(mesh, rows)
        arch = dataclasses.replace(policy.decoder.arch, vocab=vocab, tied=False)
        return dataclasses.replace(policy, decoder=dataclasses.replace(policy.decoder, arch=arch))

    policy = small((1, 1, 1), 16)
    weights = support.make_weights(policy)
    assert head(weights) is not weights["embed"]
    (micro,) = policy.microbatches(prompts, batch, batch.valid | True)

    def logps(table):
        own = weights | {"head": table}
        return support.token_logps(policy.decoder, policy.mesh, own, micro.pack, temperature)

    packed_gradients = jax.jit(jax.jacrev(logps))(weights["head"])
    gradients = np.zeros((*mask.shape, weights["head"].size))
    micro.scatter(packed_gradients.reshape(*packed_gradients.shape[:3], -1), gradients)
    of_right = (gradients * (mask & (batch.correct == 1)[..., None])[..., None]).sum((1, 2))
    expected = mask * np.einsum("pgtw,pw->pgt", gradients, of_right)

    for policy in (small((1, 1, 1), 8), small((1, 2, 2), 3)):

        def read(batch, rows, readout, inputs, policy=policy):
            own = support.place(policy, weights), prompts, batch, rows, temperature
            return policy.reading(readout).score(*own, whole_groups=True, inputs=inputs)

        rollouts = types.SimpleNamespace(read=read, temperature=temperature)
        found = nthr.Nthr().collect(4, lambda _: batch, rollouts).extras[nthr.INFLUENCE]
        close(found, expected, 1e-5 * abs(expected).max())

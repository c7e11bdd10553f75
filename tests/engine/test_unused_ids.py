"""Rows of the embedding table that no token owns, as in Qwen's padded table."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special

from grpox.engine.draw import draw
from grpox.engine.interface import Sampling
from grpox.methods.nthr import Influence
from grpox.models.decoder import mask_unused_ids
from grpox.models.source import describe, write_json
from tests import reference, support
from tests.engine.support import sample

TOKENS = 99  # Of the test policy's 128 rows.


def described(arch, folder=None, tokenizer=None):
    source = support.source()
    return describe("m", folder or source.folder, None, arch, tokenizer or source.tokenizer).arch


def with_arch(policy, arch):
    return dataclasses.replace(policy, decoder=dataclasses.replace(policy.decoder, arch=arch))


def padded_policy(mesh=(1, 1, 1)):
    policy = support.make_policy(mesh)
    return with_arch(policy, described(policy.decoder.arch))


def test_the_unused_ids_are_those_of_neither_a_token_nor_a_stop(tmp_path):
    class Tokenizer:
        eos_token_id = 1

        def get_vocab(self):
            return {"a": 1, "b": 2, "c": 5}

    assert support.source().arch.unused_ids == ()
    assert padded_policy().decoder.arch.unused_ids == (range(99, 128),)
    write_json(tmp_path / "config.json", {"eos_token_id": 7})
    arch = described(dataclasses.replace(support.source().arch, vocab=10), tmp_path, Tokenizer())
    assert [list(ids) for ids in arch.unused_ids] == [[0], [3, 4], [6], [8, 9]]


@pytest.mark.slow
def test_sampler_and_trainer_share_the_distribution_over_tokens_on_a_split_vocabulary():
    policy, (prompts, _) = padded_policy((1, 1, 2)), support.make_batch()
    weights = support.make_weights(policy)
    samples = sample(policy, weights, prompts, 4, Sampling(16, 1.5))
    assert samples.tokens.max() < TOKENS and samples.lengths.sum() > 100

    every_row = reference.log_softmax(
        policy.decoder.arch, jax.device_get(weights), prompts, samples.tokens, 1.5
    )
    table = special.log_softmax(np.asarray(every_row)[..., :TOKENS], axis=-1)
    batch = samples.batch
    logps = np.take_along_axis(table, samples.tokens[..., None], -1)[..., 0] * batch.loss_mask
    entropies = -(np.exp(table) * table).sum(-1) * batch.loss_mask
    np.testing.assert_allclose(samples.logps, logps, atol=1e-4)
    np.testing.assert_allclose(samples.entropies, entropies, atol=1e-4)
    trained = policy.score(weights, prompts, batch, batch.valid, 1.5)
    np.testing.assert_allclose(trained, logps, atol=1e-4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "drawn"),
    [(0.0, 0, 1.0, {2}), (1e-9, 0, 1.0, {2}), (1.0, 4, 1.0, {0, 2, 3}), (1.0, 0, 0.7, {0, 2})],
)
def test_greedy_top_k_and_top_p_choose_among_tokens(temperature, top_k, top_p, drawn):
    arch = dataclasses.replace(
        support.source().arch, vocab=6, unused_ids=(range(1, 2), range(4, 6))
    )
    logits = np.tile(np.log(np.float32([0.3, 9, 0.5, 0.2, 9, 9])), (200, 1))
    uniform = np.random.default_rng(0).random((200, 2), np.float32)
    settings = (np.full(200, setting) for setting in (temperature, top_k, top_p))
    tokens, logps, entropies = jax.jit(draw)(mask_unused_ids(arch, logits), uniform, *settings)
    assert set(tokens.tolist()) == drawn
    assert np.isfinite(logps).all() and np.isfinite(entropies).all()


def test_a_readout_s_own_softmax_leaves_out_the_padding_rows():
    policy, (prompts, batch) = padded_policy().reading(Influence(4, 1.0)), support.make_batch()
    weights = jax.device_get(support.make_weights(policy))
    other_padding = weights | {
        "head": np.vstack([weights["head"][:TOKENS], np.ones((29, 32), "f")])
    }
    inputs = batch.loss_mask, batch.loss_mask
    scores = [
        policy.score(each, prompts, batch, batch.valid, 1.0, whole_groups=True, inputs=inputs)
        for each in (weights, other_padding)
    ]
    np.testing.assert_array_equal(*scores)
    assert np.abs(scores[0]).max() > 0

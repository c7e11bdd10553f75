"""What the engine draws for whole groups."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpox.core.errors import UserError
from grpox.engine.interface import Sampling, complete
from grpox.models import lora
from tests import reference, support
from tests.engine.support import KEY, group_requests, loaded, sample

PROMPTS = [np.int32([1, 7]), np.int32([1, 7, 0, 8, 20, 21, 22, 23, 24, 25, 26])]  # 0 is EOS.


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_sampler_trainer_and_reference_agree(temperature):
    policy = support.make_policy()
    weights = support.make_weights(policy)
    samples = sample(policy, weights, PROMPTS, 4, Sampling(16, temperature), KEY)
    batch = samples.batch

    table = reference.log_softmax(
        policy.decoder.arch, weights, PROMPTS, samples.tokens, temperature
    )
    plain = np.take_along_axis(table, samples.tokens[..., None], -1)[..., 0] * batch.loss_mask
    np.testing.assert_allclose(samples.logps, plain, atol=1e-4)
    np.testing.assert_allclose(
        policy.score(weights, PROMPTS, batch, batch.valid, temperature), plain, atol=1e-4
    )
    entropies = -(np.exp(table) * table).sum(-1) * batch.loss_mask
    np.testing.assert_allclose(samples.entropies, entropies, atol=1e-5)


def test_a_lone_stop_token_is_an_empty_text():
    assert support.make_policy(stop_ids=(0, 40)).text(np.array([40])) == ""


@pytest.mark.slow
def test_stop_tokens_and_strings_cut_the_same_stream_short():
    policy = support.make_policy(stop_ids=(-1,))
    weights = support.make_weights(policy)
    whole = sample(policy, weights, PROMPTS, 4, Sampling(40), KEY).tokens
    stop = policy.text(whole[0, 0, 15:18])  # Spans two spans of decoding.
    token = int(whole[1, 2, 5])
    stopping = dataclasses.replace(policy, stop_ids=(token,))
    cut = sample(stopping, weights, PROMPTS, 4, Sampling(40, stop=(stop,)), KEY)

    for row in np.ndindex(2, 4):
        ends = [
            n
            for n in range(1, 41)
            if whole[row][n - 1] == token or stop in policy.text(whole[row][:n])
        ]
        assert (cut.lengths[row], cut.finished[row]) == (min(ends, default=40), bool(ends))
        np.testing.assert_array_equal(
            cut.tokens[row][: cut.lengths[row]], whole[row][: cut.lengths[row]]
        )
    assert cut.finished[0, 0] and cut.finished[1, 2]


@pytest.mark.slow
def test_a_young_adapter_reaches_a_bfloat16_sampler():
    """Its change to each weight is below the spacing of bfloat16 numbers."""
    policy = support.make_policy(dtype="bfloat16")
    base = {k: np.sign(v) * 0.25 for k, v in support.make_weights(policy).items()}
    shapes = jax.eval_shape(lambda: lora.init(policy.decoder.arch, 1, KEY))
    adapter = {k: np.full(v.shape, 0.02, np.float32) for k, v in shapes.items()}
    assert jnp.bfloat16(0.25 + 0.02**2) == jnp.bfloat16(0.25 - 0.02**2)

    entropies = [
        sample(policy, weights, [np.int32([7])], 1, Sampling(1), KEY).entropies.item()
        for weights in support.place(policy, (base, base | adapter))
    ]
    assert entropies[0] != entropies[1]


@pytest.mark.slow
def test_a_result_comes_as_soon_as_its_row_ends_and_later_requests_join_the_running_ones():
    policy = support.make_policy(stop_ids=(-1,))
    engine = loaded(policy, support.make_weights(policy), slots=2, decode_sizes=(2,), span=2)
    long, *short = group_requests(PROMPTS[:1], 4, Sampling(16))
    short = [dataclasses.replace(request, sampling=Sampling(4)) for request in short]
    engine.submit([long, short.pop(0)])
    seen = []
    for result in engine.results():
        seen.append((result.id, engine.counts.decode_passes))
        engine.submit([short.pop(0)] if short else [])
    assert seen == [(1, 4), (2, 8), (3, 12), (0, 16)]
    assert engine.metrics() == {"sampling/decode_steps": 17}  # With the prompt's one prefill.


@pytest.mark.slow
def test_a_request_longer_than_planned_for_changes_nothing_for_the_running_ones():
    policy = support.make_policy(stop_ids=(-1,))
    weights = support.make_weights(policy)
    first, running = group_requests(PROMPTS, 1, Sampling(20))
    first = dataclasses.replace(first, sampling=Sampling(1))
    late = dataclasses.replace(running, id=2, prompt=np.arange(1, 25, dtype=np.int32))
    engine = loaded(policy, weights)
    engine.submit([first, running])
    results = engine.results()
    assert next(results).id == 0
    engine.submit([late])
    for result, request in zip(results, (running, late), strict=True):
        expected = reference.logps(
            policy.decoder.arch, weights, [request.prompt], result.tokens[None, None]
        )
        assert len(result.tokens) == 20
        np.testing.assert_allclose(result.logps, expected[0, 0], atol=1e-4)


def test_results_carry_the_version_of_their_weights_and_a_limit_of_zero_gives_no_token():
    policy = support.make_policy(stop_ids=(-1,))
    engine = loaded(policy, weights := support.make_weights(policy))
    engine.load(weights, 7)
    some, none = group_requests(PROMPTS, 1, Sampling(3))
    some, none = complete(engine, [some, dataclasses.replace(none, sampling=Sampling(0))])
    assert some.versions.tolist() == [7, 7, 7] and (len(none.tokens), none.finished) == (0, False)


def test_a_prompt_beyond_the_context_is_refused():
    policy = support.make_policy()
    engine = loaded(policy, support.make_weights(policy))
    with pytest.raises(UserError, match="exceed the model's context of 4096"):
        engine.submit(group_requests([np.ones(4090, np.int32)], 1, Sampling(8)))


@pytest.mark.parametrize("keep_cache", [False, True])
def test_the_cache_is_freed_once_no_request_needs_it(keep_cache):
    def caches():
        return sum(array.dtype == np.uint32 and array.ndim == 4 for array in jax.live_arrays())

    policy, before = support.make_policy(), caches()
    engine = loaded(policy, support.make_weights(policy))
    (request,) = group_requests(PROMPTS[:1], 1, Sampling(2))
    complete(engine, [dataclasses.replace(request, keep_cache=keep_cache)])
    assert caches() - before == keep_cache * 2 * policy.decoder.arch.layers
    engine.drop_cache()
    assert caches() == before

"""Shared pages, branches, forced tokens and pre-emption, against plain forward passes.

Pages and chunks are tiny here, so that short rows cross many of their borders.
"""

import dataclasses
import functools

import numpy as np
import pytest
from scipy import special

from grpox.engine.interface import Request, Sampling, Seed, complete
from grpox.engine.sizes import Demand
from grpox.models.decoder import Decoder
from tests import reference, support
from tests.engine.support import KEY, group_requests, loaded
from tests.models import examples

RNG = np.random.default_rng(0)
OPENING = RNG.integers(3, 99, 9)
PROMPTS = [np.int32([*OPENING, *RNG.integers(3, 99, count)]) for count in (70, 0, 4)]
DEMAND = Demand(prompts=3, group_size=3, prompt_tokens=80, new_tokens=64)
SMALL = {"page_tokens": 4, "pages_per_row": 36, "chunk_tokens": 64, "tile_tokens": 8, "span": 6}
ROOMY = {"pages": 400}
CRAMPED = {"pages": 36, "slots": 5, "decode_sizes": (5, 2)}


@functools.cache
def model(family, mesh=(1, 1, 1)):
    """The policy, its weights, and the plain logits of a sequence if the model is a Llama."""
    policy = support.make_policy(mesh, longest=80, stop_ids=(0, 5))
    weights = support.make_weights(policy)
    if family != "plain":
        arch = support.windowed(policy) if family == "windowed" else examples.architecture(family)
        policy = dataclasses.replace(policy, decoder=Decoder(arch))
        weights = support.place(policy, examples.random_weights(arch))
    exact = {name: np.asarray(weight, np.float64) for name, weight in weights.items()}
    return policy, weights, functools.partial(reference.logits, policy.decoder.arch, exact)


def branches(requests, results):
    """Two requests from the middle of each row, and one from its end with an observation."""
    following = []
    for request, result in zip(requests, results, strict=True):
        whole = np.append(request.prefix, result.tokens)
        cuts = [(len(whole) // 2, [])] * 2 + [(len(whole), [0, 9, 5, *range(20, 31)])]
        for cut, forced in cuts:
            number = len(following)
            sampling = Sampling(max(1, len(forced)) + number % 5, temperature=0.7)
            seed = Seed(request.seed.key, 100 + number)
            following.append(
                Request(number, request.prompt, sampling, seed, whole[:cut], np.int32(forced))
            )
    return following


def two_rounds(family, mesh=(1, 1, 1), **sizes):
    policy, weights, _ = model(family, mesh)
    engine = loaded(policy, weights, DEMAND, **SMALL, **sizes)
    first = group_requests(PROMPTS, 3, Sampling(40))
    first = [dataclasses.replace(request, keep_cache=True) for request in first]
    results = complete(engine, first)
    second = branches(first, results)
    return engine, first + second, results + complete(engine, second)


@functools.cache
def roomy(family):
    return two_rounds(family, **ROOMY)


@pytest.mark.parametrize("family", ["plain", "windowed"])
def test_log_probs_and_entropies_are_those_of_a_plain_pass(family):
    _, requests, results = roomy(family)
    for request, result in zip(requests, results, strict=True):
        context = np.append(request.prompt, request.prefix)
        logits = model(family)[2](np.append(context, result.tokens))[len(context) - 1 : -1]
        table = special.log_softmax(logits / request.sampling.temperature, -1)
        logps = table[np.arange(len(table)), result.tokens]
        np.testing.assert_allclose(result.logps, logps, atol=1e-4)
        np.testing.assert_allclose(result.entropies, -(np.exp(table) * table).sum(-1), atol=1e-4)
    assert sum(len(result.tokens) for result in results) > 300


def test_forced_tokens_come_first_and_end_nothing_and_each_request_has_its_limit():
    _, requests, results = roomy("plain")
    for request, result in zip(requests, results, strict=True):
        forced = len(request.forced)  # 0 and 5, which are among them, are the stop tokens.
        stops = np.isin(result.tokens[forced:], (0, 5))
        assert result.tokens[:forced].tolist() == request.forced.tolist()
        assert result.finished == stops.any() and not stops[:-1].any()
        assert result.finished or len(result.tokens) == request.sampling.max_new_tokens


def test_a_prefix_is_run_again_only_where_a_layer_cannot_cut_its_cache():
    assert roomy("plain")[0].metrics()["sampling/cached_share"] == 1
    assert roomy("windowed")[0].metrics()["sampling/cached_share"] < 1 / 4  # A twin's, at most.


@pytest.mark.parametrize("family", ["plain", "windowed", "qwen3_5"])
def test_a_group_s_prompt_is_prefilled_once(family):
    engine = loaded(*model(family)[:2], DEMAND, **SMALL, **ROOMY)
    complete(engine, group_requests(PROMPTS[:1], 9, Sampling(2)))
    assert engine.counts.prefill_passes == 2  # 78 tokens, in chunks of 64.


@pytest.mark.parametrize(
    ("family", "mesh", "sizes"),
    [
        ("plain", (1, 1, 1), CRAMPED),
        ("qwen3_5", (1, 1, 1), CRAMPED),
        ("plain", (1, 2, 2), CRAMPED),
        ("windowed", (2, 1, 2), CRAMPED),
    ],
)
@pytest.mark.slow
def test_neither_pre_emption_nor_slots_nor_a_mesh_change_what_is_drawn(family, mesh, sizes):
    engine, _, results = two_rounds(family, mesh, **sizes)
    assert bool(engine.counts.preemptions) == (sizes is CRAMPED)
    for result, expected in zip(results, roomy(family)[2], strict=True):
        np.testing.assert_array_equal(result.tokens, expected.tokens)
        np.testing.assert_allclose(result.logps, expected.logps, atol=1e-4)


def test_a_stop_string_may_begin_in_the_prefix_but_not_in_forced_text():
    policy, prefix = support.make_policy(), np.int32([50, 51])
    engine = loaded(policy, support.make_weights(policy))

    def go_on(forced, *stop):
        sampling, (seed,) = Sampling(16, temperature=0, stop=stop), Seed.streams(KEY, 1)
        request = Request(0, PROMPTS[1], sampling, seed, prefix, np.int32(forced))
        return complete(engine, [request])[0]

    free = go_on([]).tokens
    assert policy.text(free[:1]) and len(free) > 1
    cut = go_on([], policy.text(np.append(prefix, free[0])))
    assert (len(cut.tokens), cut.finished) == (1, True)
    assert len(go_on([60, 61], policy.text(np.int32([60, 61]))).tokens) > 2

"""A mixture's metrics, and the replay of the sampler's routes."""

import dataclasses

import jax
import numpy as np
import pytest

from grpox.engine.interface import Sampling
from grpox.models.decoder import Decoder
from grpox.models.routing import Routing
from grpox.policies import scoring
from grpox.policies.routes import RouteLog
from grpox.training.metrics import of_experts
from tests import support
from tests.engine.support import sample
from tests.episodes import games
from tests.models import examples


def test_the_metrics_of_load_on_a_worked_example():
    loads = np.array([[6, 2, 0, 0], [2, 2, 2, 2]])
    assert of_experts({"expert_loads": loads, "replayed_routes": np.array(12)}) == {
        "experts/max_load": (3 + 1) / 2,
        "experts/unused_share": 2 / 8,
        "experts/replayed_share": 12 / 16,
    }


def test_routes_are_found_for_just_the_prefixes_that_were_run():
    log = RouteLog(Routing(experts=9, per_token=1, normalizes=False), layers=1)
    log.add(np.int32([5, 6]), np.uint8([1, 2]).reshape(2, 1, 1))
    log.add(np.int32([5, 6, 7, 8]), np.uint8([3, 4]).reshape(2, 1, 1))
    assert log.find(np.int32([5, 6, 7, 0, 8])).ravel().tolist() == [1, 2, 3, 9, 9]
    assert log.find(np.int32([6, 5, 7])).ravel().tolist() == [9, 9, 9]
    log.clear()
    assert log.find(np.int32([5])).ravel().tolist() == [9]


@pytest.mark.slow
def test_training_visits_the_sampler_s_experts_although_its_router_would_not():
    arch = examples.architecture("qwen3_moe")
    log = RouteLog(arch.routing, len(arch.routed_layers))
    policy = dataclasses.replace(support.make_policy(), decoder=Decoder(arch), route_log=log)
    weights = support.place(policy, examples.random_weights(arch))
    prompts, _ = support.make_batch()
    drawn = sample(policy, weights, prompts, 4, Sampling(20))
    (micro,) = policy.microbatches(prompts, drawn.batch, drawn.batch.valid)

    @jax.jit
    def routes_taken(weights, pack):
        return scoring.run_decoder(policy.decoder, policy.mesh, weights, pack)[1]

    unreplayed = dataclasses.replace(micro.pack, routes=np.full_like(micro.pack.routes, 8))
    own_routes = routes_taken(weights, unreplayed)
    np.testing.assert_array_equal(micro.pack.routes, own_routes)  # In float32 the two agree.
    contrary = weights | {"layers/router": -weights["layers/router"]}
    np.testing.assert_array_equal(routes_taken(contrary, micro.pack), own_routes)
    assert (routes_taken(contrary, unreplayed) != own_routes).any()
    assert policy.for_other_weights().route_log is None


@pytest.mark.slow
def test_replay_narrows_the_gap_in_bfloat16_over_whole_episodes_on_a_mesh(tmp_path):
    near_ties = {"num_experts": 64, "num_experts_per_tok": 4}
    settings = examples.write_checkpoint("qwen3_moe", tmp_path / "model", **near_ties)
    settings |= {"model.dtype": "bfloat16", "mesh.fsdp": 2, "batch.prompts": 6}
    free, replayed = (
        games.train(tmp_path / str(on), settings | {"model.replay_routes": on}, steps=1).metrics[0]
        for on in (False, True)
    )
    assert replayed["experts/replayed_share"] == 1 and "experts/replayed_share" not in free
    assert 1 < replayed["experts/max_load"] < 64 / 4
    gap = "sampling/sampling_logp_difference/max"
    assert replayed[gap] < free[gap]

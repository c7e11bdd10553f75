"""What the passes of an update hold in memory and move over a mesh, and what they report."""

import dataclasses

import jax
import numpy as np
import pytest

from grpox.methods.catalog.registry import resolve
from grpox.models import lora, sharding
from grpox.planning import programs
from grpox.planning.workload import Workload
from grpox.policies import output_head
from grpox.policies.policy import LanguagePolicy
from grpox.training.learner import Learner
from grpox.training.optimizer import Optimizer
from tests import support
from tests.pods import hlo

WITH_KL = {"kl": {"beta": 0.1}}


def compiled_pass(mesh=(1, 1, 1), **sizes):
    policy = support.make_policy(mesh)
    arch = dataclasses.replace(policy.decoder.arch, **sizes)
    policy = dataclasses.replace(policy, decoder=dataclasses.replace(policy.decoder, arch=arch))
    learner = Learner(policy, resolve("grpo"), Optimizer())
    state = jax.eval_shape(lambda: learner.init(policy.decoder.init(jax.random.key(0)), {}))
    traced = programs._train_step(learner, sharding.abstract(policy.mesh, state), Workload(4, 2, 8))
    return arch, traced["accumulate"].lower().compile()


@pytest.mark.slow
def test_a_pass_holds_no_second_gradient():
    arch, program = compiled_pass(layers=24, hidden=256, intermediate=1024)
    use = program.memory_analysis()
    assert use.alias_size_in_bytes == 4 * arch.size
    assert use.temp_size_in_bytes < 0.5 * 4 * arch.size


@pytest.mark.slow
def test_a_mesh_gathers_and_reduces_the_head_once_however_many_chunks_it_has(monkeypatch):
    monkeypatch.setattr(output_head, "chunk_count", lambda predictions, vocab: 16)
    arch, program = compiled_pass((1, 4, 1), vocab=2**15, tied=False)
    moved = hlo.moved_bytes(hlo.instructions(program.as_text()))
    assert 1 <= moved / (4 * arch.vocab * arch.hidden) < 2.1


def test_the_token_fill_is_the_share_of_slots_that_hold_a_token():
    learner = Learner(support.make_policy(), resolve("grpo"), Optimizer())
    state = learner.init(support.make_weights(learner.policy), {})
    prompts, batch = support.make_batch()
    prefixes = {
        (*prompts[group], *batch.tokens[group, row])[:length]
        for group, row in np.argwhere(batch.valid)
        for length in range(1, len(prompts[group]) + batch.lengths[group, row])
    }

    metrics = learner.learn(state, batch, prompts, support.CONTEXT, 0.1)[2]

    assert metrics["train/token_fill"] == pytest.approx(len(prefixes) / metrics["computed_tokens"])


def test_weights_that_are_not_trained_are_narrow_and_give_the_same_log_probs():
    policy = support.make_policy(dtype="bfloat16")
    learner = Learner(policy, resolve("grpo", WITH_KL), Optimizer())
    weights = support.make_weights(policy)
    adapter = lora.init(policy.decoder.arch, 2, jax.random.key(0))
    whole = learner.init(weights, {})
    adapted = jax.eval_shape(learner.init, adapter, weights)

    for narrow in (whole.reference, adapted.frozen):
        for name, weight in narrow.items():
            assert weight.dtype == ("float32" if name.endswith("scale") else "bfloat16")
    wide = jax.tree.leaves((whole.params, whole.optimizer, adapted.params, adapted.reference))
    assert all(leaf.dtype == "float32" for leaf in wide if leaf.ndim)
    prompts, batch = support.make_batch()
    logps = [policy.score(w, prompts, batch, batch.valid, 1.0) for w in (weights, whole.reference)]
    np.testing.assert_array_equal(*logps)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_resumes_whether_it_stored_those_weights_narrow_or_wide(rank, tmp_path, monkeypatch):
    changes = {"model": {"dtype": "bfloat16", "lora_rank": rank}, "method": WITH_KL}
    if rank:
        changes["model"]["name"] = support.save_checkpoint(tmp_path / "base")
    whole = support.train(tmp_path / "whole", changes, steps=3)
    support.train(tmp_path / "narrow", changes, steps=2)
    with monkeypatch.context() as patch:  # As the first release stored them.
        patch.setattr(LanguagePolicy, "narrowed", lambda self, weights: weights)
        support.train(tmp_path / "wide", changes, steps=2)

    for folder in ("narrow", "wide"):
        resumed = support.train(tmp_path / folder, changes, steps=3)
        assert support.untimed(resumed.metrics) == support.untimed(whole.metrics)
        assert support.saved_weights(resumed.workdir)["embed"].dtype == np.float32

"""PPO and VAPO against worked examples, and their critic in the learner."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from grpox.core.batch import VALUES, Batch
from grpox.core.errors import UserError
from grpox.methods import ppo, vapo
from grpox.methods.catalog.registry import resolve
from grpox.models import lora
from grpox.training.learner import Learner
from grpox.training.optimizer import Optimizer
from tests import support
from tests.methods.support import close, context, loss_and_gradient


def estimated(method, values, reward=1.0, mask=None):
    batch = Batch.from_rewards([reward], lengths=len(values))
    batch = batch.with_extras(**{VALUES: np.float32([[values]])})
    batch = batch.replace(old_logps=batch.sampler_logps, ref_logps=batch.sampler_logps - 1)
    if mask is not None:
        batch = batch.replace(loss_mask=np.array([[mask]], bool))
    return method.transform(batch, method.init(), context())[0]


def test_gae_example():
    batch = estimated(resolve("ppo", {"gae": {"whiten": False}}), [0.5, 0.6, 0.8])
    close(batch.advantages, [[[0.4705, 0.39, 0.2]]])
    close(batch.extras[ppo.RETURNS], [[[0.9705, 0.99, 1]]])


def test_gae_steps_over_masked_tokens_and_rewards_the_last_trained_one():
    method = resolve("ppo", {"gae": {"whiten": False}})
    batch = estimated(method, [0.5, 9, 0.6, 0.8, 9], mask=[1, 0, 1, 1, 0])
    close(batch.advantages, [[[0.4705, 0, 0.39, 0.2, 0]]])


def test_gae_at_lambda_1_is_the_discounted_return_with_its_kl_less_the_value():
    settings = {"gae": {"whiten": False, "lam": 1, "gamma": 0.5}, "kl": {"beta": 0.1}}
    batch = estimated(resolve("ppo", settings), [0.5, 0.6, 0.8])  # Rewards: -0.1, -0.1, 0.9.
    close(batch.advantages, [[[0.075 - 0.5, 0.35 - 0.6, 0.9 - 0.8]]])


def test_whitening_leaves_the_returns_alone():
    batch, raw = estimated(resolve("ppo"), [0.5, 0.6, 0.8]), np.array([0.4705, 0.39, 0.2])
    close(batch.advantages[0, 0], (raw - raw.mean()) / raw.std(), 1e-5)
    close(batch.extras[ppo.RETURNS], [[[0.9705, 0.99, 1]]])


def test_the_clipped_value_loss_has_no_gradient():
    close(jax.value_and_grad(ppo.value_loss)(0.9, 0.5, 1.0, 0.2), [0.045, 0])
    close(jax.value_and_grad(ppo.value_loss)(0.9, 0.5, 1.0, None), [0.005, -0.1])


def test_vapo_example():
    method = resolve("vapo", {"gae": {"alpha": 0.5}})
    batch = estimated(method, [0.5, 0.6, 0.4, 0.8])
    close(batch.advantages, [[[0.125, 0.05, 0.5, 0.2]]])
    close(batch.extras[ppo.RETURNS], np.ones((1, 1, 4)))
    logps = np.log(np.float32([[[0.5, 0.8, 0.25, 0.9]]]))
    batch = batch.replace(old_logps=logps)
    close(loss_and_gradient(method.objective, batch, logps, batch.valid)[0], -0.1586, 5e-5)
    wrong = batch.replace(correct=np.zeros((1, 1), np.float32))
    close(loss_and_gradient(method.objective, wrong, logps, batch.valid)[0], -0.21875)


def test_lambda_follows_the_length_and_is_never_negative():
    close(vapo.adaptive_lambda(np.array([10, 20, 40, 400, 4000]), 0.05), [0, 0, 0.5, 0.95, 0.995])


def test_gae_without_a_critic_is_refused():
    with pytest.raises(UserError, match="needs a critic"):
        resolve(ppo.Gae)


@pytest.mark.slow
def test_the_critic_trains_alone_during_its_warm_up_and_learns_the_returns():
    method = resolve("vapo", {"critic": {"warmup_steps": 1}})
    learner = Learner(support.make_policy(), method, Optimizer(optax.adam))
    prompts, batch = support.make_batch()
    state = learner.init(support.make_weights(learner.policy), {})
    before, losses = jax.device_get(state.params), []
    for _ in range(40):
        state, _, metrics = learner.learn(state, batch, prompts, support.CONTEXT, 3e-3)
        losses.append(metrics["critic/loss"])
    support.assert_trees_close(jax.device_get(state.params), before, 0)
    close(losses[0], np.average(batch.rewards**2 / 2, weights=batch.lengths))
    assert metrics["updates"] == 0 and metrics["critic/explained_variance"] > 0.4

    later = dataclasses.replace(support.CONTEXT, step=np.int32(2))
    state, _, metrics = learner.learn(state, batch, prompts, later, 3e-3)
    assert metrics["updates"] == 1 and (state.params["embed"] != before["embed"]).any()


def test_with_lora_the_critic_is_an_adapter_and_a_head():
    learner = Learner(support.make_policy(), resolve("ppo"), Optimizer())
    adapter = lora.init(learner.policy.decoder.arch, 2, jax.random.key(0))
    state = jax.eval_shape(learner.init, adapter, support.make_weights(learner.policy))
    assert state.critic.keys() - adapter.keys() == {"score/kernel", "score/bias"}

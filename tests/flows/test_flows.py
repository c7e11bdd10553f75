"""Flow-GRPO: the step's equations, the sampler, and runs."""

import base64
import dataclasses
import io
import re

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy import stats

import grpox
from grpox.core.batch import DIMENSIONS, LATENTS, Batch
from grpox.engine.interface import Sampling
from grpox.engine.opening import open_engine
from grpox.kernels import flows
from grpox.methods.catalog.registry import resolve
from grpox.models import sharding
from grpox.models.flow import open_flow
from grpox.policies.flow import FlowNetwork, FlowPolicy
from grpox.policies.interface import Asked
from grpox.rollouts.rows import untracked
from grpox.rollouts.sampling import Continuation, loaded, sample_round
from grpox.rollouts.single_turn import with_paths
from grpox.runs.run_folder import RunFolder
from grpox.training.learner import Learner
from tests import support
from tests.api.test_every_method import SUMMING
from tests.flows import models
from tests.methods.support import close, context, from_log_ratios, loss_and_gradient, transformed
from tests.requirements import ROOT
from tests.test_docs import blocks

SPREADS = 0.4795, 0.4974, 0.5009, 0.4308, 0.4818, 0.4993
KEY = jax.random.key(0)
METHODS = ["flow_grpo", "flow_grpo_code"]


def policy_of(flow, mesh=(1, 1, 1), rows=8):
    source = open_flow(flow)
    return FlowPolicy(FlowNetwork(source), sharding.make_mesh(mesh), rows), source.weights


def sample(policy, weights, prompts, group_size, sampling, prompts_at_once=None):
    """A batch of paths with random rewards."""
    engine = open_engine(
        policy, prompts_at_once or len(prompts), group_size, sampling.max_new_tokens
    )
    wanted = [
        Continuation.of_prompt(prompt, sampling) for prompt in prompts for _ in range(group_size)
    ]
    with loaded(engine, weights, version=0):
        results = sample_round(engine, wanted, KEY)
    rewards = np.random.default_rng(0).random((len(prompts), group_size))
    batch = Batch.from_rewards(rewards, lengths=sampling.max_new_tokens)

    def by_group(name):
        values = np.array([getattr(result, name) for result in results])
        return values.reshape(*rewards.shape, *values.shape[1:])

    batch = batch.replace(sampler_logps=by_group("logps"), entropies=by_group("entropies"))
    return untracked(with_paths(batch, by_group("latents")))


def test_the_worked_step():
    x, v, noise = np.float32([[1, -0.5], [0.4, 0.2], [0.3, -1]])
    sigma = flows.noise_scale(0.5, 0.1, 0.7)
    mean = flows.step_mean(x, v, 0.5, 0.1, sigma)
    after = mean + sigma * 0.1**0.5 * noise
    close([sigma, *mean, *after], [0.7, 0.9012, -0.5004, 0.9676, -0.7218], 1e-4)
    close(flows.step_logp(after, mean, 0.1, sigma), 0.6331, 1e-4)
    close(flows.step_kl(v, np.float32([0.5, 0]), 0.5, 0.1, sigma), 0.007908)
    close(flows.noise_scale(1.0, 0.1, 0.7), 0.7 * 10**0.5)


def test_the_code_s_form_takes_means_over_dimensions_and_leaves_out_the_last_step():
    objective = resolve("flow_grpo_code").objective
    batch, logps, rows = from_log_ratios([[0.6331] * 10], [1.0])
    batch = batch.with_extras(**{DIMENSIONS: np.int32([2])})
    tokens = dataclasses.replace(objective.tokens(batch), logps=logps, kl=np.float32(0.007908))
    close(objective.ratio.log_ratio(tokens)[0, 0, 0], 0.3165, 1e-4)
    close(objective.terms[0].loss(tokens, context())[1]["kl"][0, 0, 0], 0.000395)
    gradient = loss_and_gradient(objective, batch, 0 * logps, rows)[1]
    close(gradient[0, 0], [-1 / 2 / 9] * 9 + [0])


def test_the_code_s_advantage_has_the_batch_s_spread_and_is_clamped():
    rewards = np.zeros((30, 4))
    rewards[0, 0] = 1
    found = transformed(resolve("flow_grpo_code"), Batch.from_rewards(rewards)).advantages
    close(found[0], [5, *[-0.25 / (rewards.std() + 1e-4)] * 3], 1e-5)


@pytest.mark.parametrize(
    ("steps", "level", "spread"),
    [
        support.slow_unless(steps == 1000, steps, level, spread)
        for steps, level, spread in zip(
            (10, 40, 1000) * 2, (0.7, 0.7, 0.7, 0, 0, 0), SPREADS, strict=True
        )
    ],
)
def test_the_sampler_reproduces_the_exact_gaussian_case(steps, level, spread):
    """To 4 standard errors by sampling; and to 4 decimals, since the end is linear in the noise."""
    policy, weights = policy_of(models.GAUSSIAN)
    count = 4_000_000 // steps
    samples = sample(policy, weights, [np.int32(1)], count, Sampling(steps, level))
    ends = samples.extras[LATENTS][0, :, -1, 0].astype(float)
    assert abs(ends.mean() - 2) < 4 * spread / count**0.5
    assert abs(ends.std() - spread) < 4 * spread / (2 * count) ** 0.5

    mean, variance, d = 0.0, 1.0, 1 / steps
    for t in np.arange(steps, 0, -1) / steps:
        x, sigma = np.array([[mean], [mean + 1]]), float(flows.noise_scale(t, d, level))
        v = models.GAUSSIAN.velocity(weights, x, np.full(2, t), None)
        (mean,), (shifted,) = flows.step_mean(x, v, t, d, sigma)
        variance = (shifted - mean) ** 2 * variance + sigma**2 * d
    close([mean, variance**0.5], [2, spread], 5e-5)


def test_log_probs_and_kl_are_those_of_the_steps_gaussians():
    policy, weights = policy_of(models.GAUSSIAN)
    samples = sample(policy, weights, [np.int32(1)], 3, Sampling(4, 0.7))
    x, t = samples.extras[LATENTS][0, :, :, 0].astype(float), np.array([1, 0.75, 0.5, 0.25])
    sigma = 0.7 * np.sqrt(t / np.array([0.25, 0.25, 0.5, 0.75]))
    v = (t - 0.25 * (1 - t)) / (0.25 * (1 - t) ** 2 + t**2) * (x[:, :4] - 2 * (1 - t)) - 2
    mean = x[:, :4] - (v + sigma**2 / (2 * t) * (x[:, :4] + (1 - t) * v)) / 4
    close(samples.sampler_logps[0], stats.norm.logpdf(x[:, 1:], mean, sigma / 2), 1e-5)
    close(samples.entropies[0, 0], stats.norm.entropy(0, sigma / 2), 1e-5)

    (micro,) = policy.microbatches([np.int32(1)], samples, samples.valid)
    found = policy.network(weights, {"shift": np.float32([0.2])}, micro.pack, 0.7, Asked()).fields
    close(found["logps"], samples.sampler_logps, 1e-5)
    moved = 0.2 / 4 * (1 + sigma**2 * (1 - t) / (2 * t))
    close(found["kl"][0, 0], moved**2 / (2 * sigma**2 / 4))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_samples_and_gradients_do_not_depend_on_microbatches_or_devices(method):
    prompts, found = [np.float32(0), np.float32(1)], []
    for mesh, rows, wave in (((1, 1, 1), 8, 2), ((2, 1, 1), 3, 1)):
        policy, weights = policy_of(models.PICTURES, mesh, rows)
        learner = Learner(policy, resolve(method, {"updates": {"epochs": 2}}), SUMMING, 0.7)
        state = learner.init(support.place(policy, jax.tree.map(np.copy, weights)), {})
        samples = sample(policy, state.params, prompts, 5, Sampling(4, 0.7), wave)
        state, _, metrics = learner.learn(state, samples, prompts, support.CONTEXT, 0.0)
        found.append(jax.device_get(state.optimizer[0].trace) | samples.extras)
        assert metrics["kl"] > 0
    support.assert_trees_close(*found, 1e-5)


@pytest.mark.parametrize("method", [*METHODS, "flow_grpo+ha_dw", "flow_grpo+drpo", "dapo"])
@pytest.mark.slow
def test_resume_is_exact_and_compiles_nothing_new(method, tmp_path):
    whole = models.train(tmp_path / "whole", method=method, steps=4)
    models.train(tmp_path / "parts", method=method, steps=2)
    with support.compilations() as later:
        parts = models.train(tmp_path / "parts", method=method, steps=4)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics) and not later
    assert all(row["grad_norm"] > 0 for row in whole.metrics)
    assert whole.metrics[0]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.slow
def test_a_run_learns_shows_its_pictures_and_is_evaluated_and_exported(tmp_path):
    held_out = {"data": models.ROWS, "samples": 64}
    run = models.train(
        tmp_path / "run", {"optimizer.learning_rate": 0.03}, steps=100, eval=held_out
    )
    before, after = (row["eval_accuracy"] for row in run.evaluations)
    assert before < 0.7 < 0.9 < after
    for row in RunFolder(run.workdir).read("completions"):
        picture = Image.open(io.BytesIO(base64.b64decode(row["picture"])))
        assert picture.size == (3, 2) and row["reward"] in (0, 1)
    page = (run.workdir / "report.html").read_text()
    strips = re.findall(r'<div class="strip">\s*<span[^>]*>Step (\d+)(.*?)</div>', page, re.S)
    evaluated = RunFolder(run.workdir).read("evaluations")
    assert [(int(step), re.findall('base64,(.*?)"', own)) for step, own in strips] == [
        (step, [r["picture"] for r in evaluated if (r["step"], r["index"]) == (step, index)][:8])
        for index in (0, 1)
        for step in (0, 100)
    ]
    assert "completions/" not in page
    assert grpox.evaluate(model=run.workdir, data=models.ROWS)[0]["eval_accuracy"] == after

    first = open_flow(models.PICTURES).weights
    exported = load_file(grpox.export(run.workdir, tmp_path / "out") / "model.safetensors")
    assert {name: (exported[name] == first[name]).all() for name in exported} == {
        name: name == "constants/offset" for name in first
    }
    again = models.train(tmp_path / "again", model=str(run.workdir), steps=0, eval=held_out)
    assert again.evaluations[0]["eval_accuracy"] == after
    assert grpox.check(models.QUICK)["model"]["parameters"] == 9 * 8 + 9 * 6 + 1


@pytest.mark.slow  # Flax 0.12.12's NNX cannot be imported under JAX 0.12.2.
def test_an_nnx_module_trains_its_params_alone(tmp_path, capsys):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.norm = nnx.BatchNorm(3, use_bias=False, use_scale=False, rngs=rngs)

        def __call__(self, x, t, condition):
            return self.dropout(self.norm(self.linear(x)))

    model = Model(nnx.Rngs(0))
    model.eval()
    own = changed(variables=model, velocity=Model.__call__) | {"log.quiet": False}
    run = models.train(tmp_path / "run", own, steps=1)
    assert "->" not in capsys.readouterr().err  # The progress has no text to show.
    first = open_flow(own["flow"]).weights
    exported = load_file(grpox.export(run.workdir, tmp_path / "out") / "model.safetensors")
    assert {name: (exported[name] != first[name]).any() for name in exported} == {
        name: name.startswith("linear")
        for name in ("linear/kernel", "linear/bias", "norm/mean", "norm/var")
    }


@pytest.mark.slow
def test_a_sweep_compares_flows(tmp_path):
    base = models.QUICK | {"eval": {"data": models.ROWS, "samples": 64}}
    found = grpox.sweep({"base": base, "arms": METHODS, "seeds": 2}, workdir=tmp_path, workers=1)
    assert not found.failures and "flow_grpo_code" in found.summary()
    assert "data:image/png" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_manual_s_flow_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {}
    exec(blocks(ROOT / "docs/flows.md", "python")[0], found)
    before, after = (row["eval_reward"] for row in found["run"].evaluations)
    assert before < -2 and after > -1


def changed(**fields):
    return {"flow": dataclasses.replace(models.PICTURES, **fields)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "ppo"}, "for language models.*critic"),
        ({"method": "spo"}, "for language models"),
        ({"model.lora_rank": 4, "warm_start.steps": 2}, "no use for model.lora_rank, warm_start"),
        ({"sampler.max_new_tokens": 1}, "2 or more steps"),
        ({"flow": f"{models.__file__}:ROWS"}, "no grpox.Flow"),
        ({"model": "some/model"}, "must be a run"),
        (changed(condition=lambda text: [1.0] * len(text)), "velocity fails"),
        (changed(condition=float), "row 1: the flow's condition fails: ValueError"),
        (changed(velocity=lambda _, x, *rest: x[:, 0]), r"shape \(2, 3\), and must"),
        (changed(trainable="lora"), "No variable.*params/Dense_0/bias"),
        (changed(trainable="("), "pattern `trainable` fails"),
        (changed(shape=6), "shape is 6"),
        (changed(decode=lambda x: x[9]), "decode fails: IndexError"),
        ({"reward": "exact_match"}, "exact_match reads text"),
        ({"reward": ()}, "No reward is given. A flow needs"),
        ({"model.dtype": "bfloat16"}, "no use for model.dtype"),
        (changed(variables={"w": np.zeros(2)}), "w is float64"),
    ],
)
def test_mistakes_are_refused_before_training(changes, message, tmp_path):
    with pytest.raises(grpox.UserError, match=message):
        models.train(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_samples_that_are_not_finite_stop_the_run_before_a_reward_sees_them(tmp_path):
    flow = dataclasses.replace(models.GAUSSIAN, variables={"shift": np.float32([np.nan])})
    with pytest.raises(grpox.UserError, match="sample that is not finite"):
        models.train(tmp_path, flow=flow)


def test_a_language_model_is_refused_a_flow_s_method(tmp_path):
    with pytest.raises(grpox.UserError, match="for flow models"):
        support.train(tmp_path, method="flow_grpo")

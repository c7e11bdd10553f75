"""The rules that need the model and the loop, for every registered method.

tests/methods/test_properties.py has those that need neither.
"""

import dataclasses

import jax
import numpy as np
import optax
import pytest

from grpox.core.batch import EXPECTED_REWARDS
from grpox.core.parts import Need
from grpox.methods.catalog.registry import RECIPES, resolve
from grpox.methods.training_free_grpo import Frozen
from grpox.policies.interface import NetworkOutputs
from grpox.policies.policy import LanguagePolicy
from grpox.runs.run_folder import RunFolder
from grpox.training.learner import Learner
from grpox.training.optimizer import Optimizer
from tests import support
from tests.methods.support import further_outputs, with_loss_extras

METHODS = [name for name in RECIPES if not name.startswith("flow_")]  # Those are in tests/flows.
METHODS += ["dapo+ha_dw", "dapo+rlrr", "dapo+f_grpo", "dapo+nthr", "dr_grpo+seed_grpo"]
METHODS += ["ppo+advantage_model+selective_rehearsal"]
# These carry something from step to step: a state, a memory, a critic or a varying cursor.
STATEFUL = ["arpo", "riskpo", "spo_tree", "training_free_grpo", "dapo+ha_dw", "gdepo"]
STATEFUL += ["entropy_bonus", "ppo+selective_rehearsal", "curriculum", "scalerl"]
# The other runs leave out a method that is part of a combination, since that runs all its parts.
COMBINED = {name for method in METHODS if "+" in method for name in method.split("+")}
OTHERS = [method for method in METHODS if method not in (*STATEFUL, *COMBINED)]
RUNS = [support.slow_unless(method == "dapo+ha_dw", method) for method in STATEFUL + OTHERS]
SMALL = {  # Settings that suit four steps on a random model.
    "entropy_bonus": {"entropy_bonus": {"target": 10.0}},
    "spo": {"spo": {"samples": 2}},
    "spo_tree": {"spo_tree": {"branches": (2, 2)}, "segment_queue": {"rows": 2}},
    "critique_grpo": {"critique": {"trigger": "always"}},
    "vapo": {"critic": {"warmup_steps": 0}},
    "selective_rehearsal": {"selective_rehearsal": {"rows": 2}},
}
for name in ("ppo+selective_rehearsal", "ppo+advantage_model+selective_rehearsal"):
    SMALL[name] = SMALL["selective_rehearsal"]
# Plain gradient descent, whose state adds up the gradients.
SUMMING = Optimizer(optax.chain(optax.trace(1.0), optax.scale(-0.01)), clip_norm=0.0)
LONG_STEPS = Optimizer(optax.chain(optax.trace(1.0), optax.scale(-3.0)), clip_norm=0.0)


@pytest.mark.parametrize("method", RUNS)
def test_resume_is_exact_and_compiles_nothing_new(method, tmp_path, exempt):
    learned = Need.EXPECTED_REWARDS in resolve(method).needs()
    given = {"reward": support.scorer("advantage_model").workdir} if learned else {}
    if method == "s_grpo":  # Its rows share their first token.
        given["reward"] = lambda completion_ids, **_: [sum(ids) % 2 for ids in completion_ids]
    if method == "toolrl":  # Its references are calls.
        given["data"] = support.CALL_ROWS
    if method == "distill":
        given["teacher.name"] = support.save_checkpoint(tmp_path / "teacher")
    given["method"] = {"name": method} | SMALL.get(method, {})
    with support.compilations() as first:
        whole = support.train(tmp_path / "whole", given, steps=4)
    support.train(tmp_path / "parts", given, steps=2)
    with support.compilations() as later:
        parts = support.train(tmp_path / "parts", given, steps=4)

    assert [row["step"] for row in parts.metrics] == [1, 2, 3, 4]
    frozen = exempt(resolve(method).active(Frozen), "it changes no weight")
    assert all((row["grad_norm"] > 0) != frozen for row in whole.metrics)
    assert support.untimed(parts.metrics) == support.untimed(whole.metrics)
    assert RunFolder(parts.workdir).read("completions") == RunFolder(whole.workdir).read(
        "completions"
    )
    support.assert_trees_close(*(support.saved_weights(run.workdir) for run in (parts, whole)), 0)
    models = 1 + learned + (method == "distill") + ("critic/loss" in whole.metrics[0])
    writes_prompts = method in ("critique_grpo", "training_free_grpo")
    larger = 2 * exempt(writes_prompts, "the prompts that it writes take two larger engines")
    assert all(first.count(f"jit({name})") <= models + larger for name in ("prefill", "decode"))
    programs = ("accumulate", "_score", "apply")
    assert all(first.count(f"jit({name})") <= models for name in programs)
    assert not later


@dataclasses.dataclass(frozen=True)
class TableNetwork:
    """Looks up each token's output by its position and id. It compiles faster than a decoder."""

    output: str

    def __call__(self, weights, reference, pack, temperature, asked):
        outputs = look_up(weights, pack.targets)
        return NetworkOutputs({self.output: outputs} | further_outputs(outputs, asked.ids), {})


def look_up(weights, tokens):
    return weights["embed"][np.arange(tokens.shape[-1]), tokens]


class TablePolicy(LanguagePolicy):
    """Packs rows into microbatches as a language model does, and scores them with a table."""

    @property
    def network(self):
        return TableNetwork("values" if self.decoder.readout else "logps")

    def score(self, weights, prompts, batch, rows, temperature):
        outputs = look_up(jax.device_get(weights), batch.tokens)
        return np.where(rows[..., None] & batch.loss_mask, outputs, 0)


def with_table(policy):
    table = -np.random.default_rng(0).uniform(0.5, 3, (8, 128)).astype(np.float32)
    return TablePolicy(**vars(policy)), support.place(policy, {"embed": table})


def with_decoder(policy):
    return policy, support.make_weights(policy)


@pytest.mark.parametrize(
    ("method", "model"),
    [
        support.slow_unless(method in ("grpo", "dpo", "ppo"), method, with_table)
        for method in METHODS
    ]
    # tests/training/test_learner.py splits a decoder's rows. These add a critic and whole groups.
    + [pytest.param(method, with_decoder, marks=pytest.mark.slow) for method in ("ppo", "dpo")],
)
def test_gradients_do_not_depend_on_microbatches_or_devices(method, model, exempt):
    """Over two epochs, so that ratios leave 1, and with a KL term."""
    settings = {"updates": {"epochs": 2, "minibatches": 1}, "kl": {"beta": 0.1}}
    settings |= SMALL.get(method, {})
    prompts, batch = support.make_batch()
    batch = with_loss_extras(batch).with_extras(**{EXPECTED_REWARDS: batch.rewards})
    # A table's log-prob moves only with its own token, so its steps are longer.
    optimizer = LONG_STEPS if model is with_table else SUMMING
    sums = []
    for mesh, rows in (((1, 1, 1), 8), ((2, 1, 1), 3)):
        policy, weights = model(support.make_policy(mesh, rows))
        learner = Learner(policy, resolve(method, settings), optimizer)
        state = learner.init(weights, {})
        sampled = policy.score(state.params, prompts, batch, batch.valid, 1.0)
        given = batch.replace(sampler_logps=sampled - 0.1)
        state = learner.learn(state, given, prompts, support.CONTEXT, 0.0)[0]
        sums.append(jax.device_get(state.optimizer[0].trace))
    frozen = exempt(learner.method.active(Frozen), "it changes no weight")
    assert (np.abs(sums[0]["embed"]).max() > 0) != frozen
    support.assert_trees_close(*sums, 1e-5)

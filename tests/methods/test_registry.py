import dataclasses
import functools
import itertools
import re

import jax
import pytest

from grpox.core.batch import Batch
from grpox.core.errors import UserError
from grpox.core.method import Method
from grpox.core.parts import Need, Stage, Transform
from grpox.methods.catalog.registry import RECIPES, differences, resolve
from grpox.methods.grpo import Clip
from grpox.methods.shared.kl import KlLoss
from tests.methods.support import close, context, random_batch, tokens_of
from tests.requirements import ROOT


class Whiten(Transform):
    stage = Stage.REWEIGHT
    order = 99
    normalizes = True


class Bonus(Transform):
    stage = Stage.SHAPE


class NoDefault(Transform):
    size: float


class Off(Transform):
    def active(self):
        return False


BATCH, LOGPS = random_batch(0)


@functools.cache
def traced_update(part, structure, leaves):
    """The shapes of the batch after one transform. Pairs share most of these."""
    alone = Method(part.name, (part,))
    batch = jax.tree.unflatten(structure, leaves)
    return jax.eval_shape(alone.transform, batch, alone.init(), context())[0]


def traced_transforms(method):
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), BATCH)
    for part in method.active(Transform):
        leaves, structure = jax.tree.flatten(batch)
        batch = traced_update(part, structure, tuple(leaves))
    return batch


@functools.cache
def traced_weights(objective, per_token):
    batch = BATCH.replace(advantages=LOGPS if per_token else BATCH.rewards)
    return jax.eval_shape(objective.weights, batch, batch.valid)


@jax.jit
@functools.partial(jax.value_and_grad, argnums=2)
def weighted_loss(objective, weights, logps):
    batch = BATCH.replace(advantages=LOGPS)
    return objective.loss(tokens_of(objective, batch, logps, batch.valid), weights, context())[0]


@pytest.mark.parametrize("first", RECIPES)
@pytest.mark.slow
def test_every_pair_traces_or_is_refused_with_a_reason(first):
    for second in list(RECIPES)[list(RECIPES).index(first) :]:  # Both orders are checked below.
        try:
            method = resolve([first, second])
        except UserError as error:
            assert re.search(r"\. (Leave|Add|Use|Choose) ", str(error)), error
            with pytest.raises(UserError, match=re.escape(str(error))):
                resolve([second, first])
            continue
        assert method == resolve([second, first])
        objective = method.objective
        weighing = dataclasses.replace(objective, ratio=None, surrogate=None, modifiers=())
        weights = traced_weights(weighing, traced_transforms(method).advantages.ndim == 3)
        loss, gradient = weighted_loss.eval_shape(objective.without_weights(), weights, LOGPS)
        assert (loss.shape, gradient.shape) == ((), BATCH.tokens.shape)


def test_three_plug_ins_have_one_meaning_and_run_by_stage():
    (method,) = {resolve(names) for names in itertools.permutations(["ha_dw", "rlrr", "dapo"])}
    assert method.name == "dapo+ha_dw+rlrr"
    names = [part.name for part in method.active(Transform)]
    assert names == ["overlong_penalty", "rlrr", "advantage", "ha_dw", "rlrr_clip"]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("dapo+gspo", "each a base"),
        ("cispo+sapo", "both replace the surrogate"),
        ("rloo+gdpo", "what defines rloo"),
        ("ha_dw+ha_dw", "both have a part named 'ha_dw'"),
        ("dapo+dynamic_sampling", "method.dynamic_sampling"),
        ("dapo+gdpo", "overlong_penalty changes the total reward"),
        (["gdepo", Bonus], "bonus changes the total reward"),
        (["ha_dw", Whiten], "normalises the advantages again after ha_dw"),
        (["rlrr", Whiten], "normalises the advantages again after rlrr_clip"),
        ("reinforce_pp+ha_dw", "group-relative"),
        ("cispo+dual_clip", "another form"),
        ("gspo+top_entropy", "gspo_token"),
        ("hadw", "Did you mean 'ha_dw'"),
        ("grpo+", "Unknown method ''"),
        ([], "No method"),
        (len, "is not a method"),
        (NoDefault, "Give every setting a default"),
        (Off, "no advantage"),
        (Method("two", (Clip(), Clip(eps_low=0.1))), "shares its name"),
        ("missing.py:Mine", "No such file"),
    ],
)
def test_refusals_give_the_reason(spec, reason):
    with pytest.raises(UserError, match=reason):
        resolve(spec)


@pytest.mark.parametrize(
    ("spec", "part", "settings"),
    [
        ("grpo", "kl", {"beta": -1}),
        ("grpo", "kl", {"estimator": "k1", "beta": 0.1}),
        ("grpo", "updates", {"minibatches": 0}),
        ("grpo", "averaging", {"mode": "mean"}),
        ("grpo", "clip", {"eps_low": 0}),
        ("cppo", "cppo", {"rate": 1}),
        ("rlrr", "rlrr", {"tau": 1}),
        ("rlrr", "rlrr", {"length_bin": 0}),
        ("rlrr", "rlrr_clip", {"xi_neg": 0.1}),
        ("gdepo", "gdepo_advantage", {"tau": 0}),
        ("cispo", "cispo", {"cap": 0.28}),
        ("ha_dw", "ha_dw", {"window": 0}),
    ],
)
def test_a_bad_setting_is_named(spec, part, settings):
    with pytest.raises(UserError, match=f"method.{part}.{next(iter(settings))}"):
        resolve(spec, {part: settings})


def test_conflicts_follow_the_settings_and_not_the_names():
    assert resolve("dapo+gdpo", {"overlong_penalty": {"scale": 0}}).name == "dapo+gdpo"
    with pytest.raises(UserError, match="pools"):
        resolve("top_entropy", {"ratio": {"level": "sequence"}})


@pytest.mark.parametrize("name", RECIPES)
def test_a_resolved_method_resolves_to_itself_and_needs_no_reference(name):
    method = resolve(name)
    assert resolve(method) == method
    reference = Need.EXACT_KL if name.startswith("flow_") else Need.REFERENCE
    assert (reference in method.needs()) == name.startswith(("dpo", "vsgrpo", "flow_"))
    assert reference in resolve(method, {"kl": {"beta": 0.1}}).needs()


def test_a_resolved_method_takes_plug_ins_as_its_base_would():
    assert resolve([resolve("dapo"), "rlrr"]) == resolve("dapo+rlrr")
    with pytest.raises(UserError, match="what defines rloo"):
        resolve([resolve("rloo"), "gdpo"])


def test_a_users_method_is_a_plug_in():
    mine = Method("mine", (Clip(eps_high=0.5), KlLoss(beta=0.1)), rewards=("repetition",))
    method = resolve([mine, "dr_grpo"])
    assert (method.name, method.rewards) == ("dr_grpo+mine", ("repetition",))
    settings = method.settings()
    assert (settings["clip"]["eps_high"], settings["kl"]["beta"]) == (0.5, 0.1)
    assert settings["averaging"] == {"mode": "fixed_length"}


def test_differences_are_given_in_words():
    assert differences(resolve("grpo"), resolve("grpo")) == []
    assert differences(resolve("dr_grpo+sapo"), resolve("dual_clip")) == [
        "advantage.scale is none in dr_grpo+sapo and group_std in dual_clip",
        "dr_grpo+sapo has sapo (surrogate stage, tau_pos=1.0, tau_neg=1.05) where dual_clip has "
        "clip (surrogate stage, eps_low=0.2, eps_high=0.2)",
        "only dual_clip has dual_clip (modifier stage, cap=3.0)",
        "averaging.mode is fixed_length in dr_grpo+sapo and sequence_mean in dual_clip",
    ]
    assert "only gdepo adds the reward repetition" in differences(resolve("grpo"), resolve("gdepo"))


def test_the_manuals_own_estimator_is_short_and_carries_its_state(tmp_path):
    page = (ROOT / "docs/own-method.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(source.splitlines()) <= 30
    (tmp_path / "mine.py").write_text(source)
    method = resolve(
        f"dapo+{tmp_path}/mine.py:RunningBaseline", {"running_baseline": {"decay": 0.5}}
    )
    batch, state = Batch.from_rewards([1, 0, float("nan")], max_tokens=10), method.init()
    for baseline in (0, 0.25, 0.375):
        found, state, _ = method.transform(batch, state, context())
        close(found.advantages, [[1 - baseline, -baseline, 0]])

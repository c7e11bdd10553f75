"""GRPO-lambda, GRPO-LEAD, GTPO, GRPO-S, SEED-GRPO, RiskPO and F-GRPO, on worked examples."""

import itertools
import math

import jax
import numpy as np
import pytest

from grpox.cli.methods import explain
from grpox.core.batch import Batch
from grpox.core.errors import UserError
from grpox.core.example import Completion, Example
from grpox.methods import riskpo
from grpox.methods.catalog.registry import resolve
from grpox.methods.grpo_lambda import top_groups
from grpox.methods.gtpo import entropy_rewards
from grpox.methods.seed_grpo import CLUSTERS, semantic_entropy, stated_answer
from tests.methods.support import (
    NAN,
    Script,
    close,
    collect,
    context,
    from_log_ratios,
    loss_and_gradient,
    with_scores,
)

DECIMALS = 5.1e-5  # The examples are rounded to four.
LENGTHS = [100, 200, 300, 400]


def run(spec, batch, **settings):
    method = resolve(spec, settings)
    return jax.device_get(method.transform(batch, method.init(), context()))[0]


def test_grpo_lambda_penalises_length_in_the_top_group_alone():
    batch = Batch.from_rewards([[1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]], lengths=LENGTHS)
    found = run("grpo_lambda", batch)
    close(found.rewards, [[1, 1, 0, 0], [0.9546, 0.9, 0.8454, 0], [1, 0, 0, 0]], DECIMALS)
    close(found.advantages[1], [0.6183, 0.4976, 0.3769, -1.4927], DECIMALS)
    close(run("grpo_lambda", batch, grpo_lambda={"fraction": 0}).rewards, batch.rewards)
    close(run("grpo_lambda", batch, grpo_lambda={"fraction": 1}).rewards[2], [0.9, 0, 0, 0])


@pytest.mark.parametrize(("alpha", "a", "b"), [(0.2, 1.1465, 0.4307), (0.02, 1.1463, 0.4306)])
def test_grpo_lambdas_alpha_cancels_where_all_are_right(alpha, a, b):
    batch = Batch.from_rewards(np.ones((3, 4)), lengths=LENGTHS)
    found = run("grpo_lambda", batch, grpo_lambda={"alpha": alpha}).advantages
    close(found, [[a, b, -b, -a], [0] * 4, [0] * 4], DECIMALS)


@pytest.mark.parametrize(
    ("fraction", "groups", "count"), [(0.2, 15, 3), (0.2, 16, 4), (0.3, 10, 3), (0.28, 25, 7)]
)
def test_grpo_lambda_takes_the_ceiling_of_the_real_groups(fraction, groups, count):
    right = np.arange(32)[:, None] >= 32 - groups
    for choose in (top_groups, jax.jit(top_groups)):
        chosen = np.flatnonzero(choose(right, right & False, fraction))
        assert chosen.tolist() == list(range(32 - groups, 32 - groups + count))


@pytest.mark.parametrize("name", ["grpo_lambda", "grpo_lead"])
@pytest.mark.parametrize(("lengths", "kept"), [([2, 5], [0, 1]), (5, [1, 3])])
def test_dapo_keeps_right_groups_whose_lengths_give_a_signal(name, lengths, kept):
    script = Script(itertools.cycle([[1, 1], [1, 0]]), lengths=lengths)
    assert collect(resolve(f"dapo+{name}"), script, 2).prompt_index.tolist() == kept


def test_grpo_lead_example():
    found = run("grpo_lead", Batch.from_rewards([1, 1, 1, 0], lengths=LENGTHS))
    close(found.rewards, [[1.0513, 1, 0.9512, -1]], DECIMALS)
    close(found.advantages, [[0.5225, 0.4738, 0.4275, -2.2371]], DECIMALS)


def test_grpo_lead_spares_silence_but_never_reinforces_it():
    def lead(correct, **settings):
        batch = Batch.from_rewards(correct, lengths=LENGTHS)
        batch = batch.replace(readable=np.float32([[1, 1, 1, 0]]))
        return run("grpo_lead", batch, lead_reward=settings)

    close(lead([1, 0, 0, 0]).rewards, [[1, -1, -1, 0]])
    close(lead([1, 0, 0, 0], unreadable=-1).rewards, [[1, -1, -1, -1]])
    close(lead([0, 0, 0, 0]).advantages, 0)
    close(lead([1, 1, 1, 0], min_length=200).rewards, [[1, 1, 1, 0]])
    close(lead([1, 1, 1, 0], min_length=199).rewards, [[1.0513, 1, 0.9512, 0]], DECIMALS)


def test_grpo_leads_weight_follows_the_sign_and_not_correctness():
    batch = Batch.from_rewards([1, 1, 1, 1], lengths=[1, 1, 400, 400])
    # z-scores of +-sqrt(3) / 2, times w(1) = 0.4 + 1.1 / (1 + e^2.5) and w(0).
    weights = np.array([0.48344, 0.48344, -1.49939, -1.49939])
    close(run("grpo_lead", batch).advantages, [weights * 0.75**0.5], DECIMALS)


def entropy_batch(correct=(1, 1, 0, 0)):
    entropies = [[1, 0.2, 0.5], [0.5, 0.6, NAN], [0.2, 0.4, 1], [0.8, 0.1, NAN]]
    batch = Batch.from_rewards(correct, lengths=[3, 2, 3, 2])
    return batch.replace(entropies=np.float32([entropies]))


def test_gtpo_example():
    batch = entropy_batch()
    right, wrong = (batch.loss_mask & (batch.correct == c)[..., None] for c in (1, 0))
    rewards = [[1.1333, 1.05, 1.1], [1.0667, 1.15, 0], [-1.16, -1.04, -1.1], [-1.04, -1.16, 0]]
    close(entropy_rewards(batch.entropies, right, wrong, 1, 0.1), [rewards], DECIMALS)
    joint = [[0.9766, 0.9048, 0.9478], [0.9191, 0.9909, 0]]
    joint += [[-0.9995, -0.8961, -0.9478], [-0.8961, -0.9995, 0]]
    close(run("gtpo", batch).advantages, [joint], DECIMALS)
    apart = [[0.7845, -1.1767, 0], [-0.7845, 1.1767, 0], [-1, 1, 0], [1, -1, 0]]
    # The example leaves out the 1e-6 beside the std. alpha2 cancels, and at 1 it hides that too.
    found = run("gtpo", batch, gtpo={"normalize": "per_class", "alpha2": 1})
    close(found.advantages, [apart], DECIMALS)


def test_grpo_s_example():
    found = run("grpo_s", entropy_batch())
    close(found.rewards, [[1.1015, 1.0985, -1.0915, -1.1085]], DECIMALS)
    close(found.advantages, [[0.8672, 0.8648, -0.8593, -0.8727]], DECIMALS)
    close(run("grpo_s", entropy_batch(), grpo_s={"beta2": 0}).advantages ** 2, 0.75, 1e-5)


@pytest.mark.parametrize("name", ["gtpo", "grpo_s"])
def test_entropy_gives_no_signal_in_a_group_of_one_outcome_and_may_be_zero(name):
    for outcome in (0, 1):
        close(run(name, entropy_batch([outcome] * 4)).advantages, 0, 0)
    certain = entropy_batch().replace(entropies=np.zeros((1, 4, 3), np.float32))
    assert np.sign(run(name, certain).token_advantages[0, :, 0]).tolist() == [1, 1, -1, -1]


def test_grpo_s_clips_the_arithmetic_mean_of_the_ratios():
    # The means are 1.25 and 1.5, of which the second is clipped. Both geometric means are below.
    batch, logps, rows = from_log_ratios(np.log([[0.5, 2], [0.5, 2.5]]), [1, 1])
    loss, gradient, _ = loss_and_gradient(resolve("grpo_s").objective, batch, logps, rows)
    close(loss, -(1.25 + 1.28) / 2)
    close(gradient, [[[-0.5 / 4, -2 / 4], [0, 0]]])


@pytest.mark.parametrize("name", ["grpo_lambda", "grpo_lead", "grpo_s", "gtpo"])
def test_other_rewards_still_count(name):
    batch = with_scores(entropy_batch([1] * 4).replace(lengths=np.full((1, 4), 3)), quality=LENGTHS)
    assert np.sign(run(name, batch).token_advantages[0, :, 0]).tolist() == [-1, -1, 1, 1]


class Texts(Script):
    def __init__(self, texts, correct, readable=NAN):
        super().__init__([correct])
        self.texts, self.readable = texts, readable

    def inner(self, count):
        batch = super().inner(count)
        batch.readable[...], batch.sampler_logps[0, :, 0] = self.readable, [-0.5, -0.7, -1, -1.2]
        return batch

    def completion(self, batch, group, row):
        return Completion(Example(""), self.texts[row])


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({}, 0.9867),
        ({"weight": "exponential"}, 0.9868),
        ({"weight": "focal"}, 0.1119),
        ({"weight": "inverse", "alpha": 0.0417}, 0.9730),
        ({"mass": "count", "alpha": 1}, 1 - 1.0397 / math.log(4)),
        ({"alpha": 2}, 0),
    ],
)
def test_seed_grpo_example(settings, weight):
    texts = Texts([r"So \boxed{7}.", "#### 7.0", "1,3=>3", "I get 5"], [1, 1, 0, 0])
    batch = collect(resolve("dr_grpo+seed_grpo"), texts, 1)
    close(
        semantic_entropy(batch.extras[CLUSTERS], batch.sampler_logps[..., 0], batch.valid),
        0.9227,
        DECIMALS,
    )
    found = run("dr_grpo+seed_grpo", batch, seed_grpo=settings).advantages
    close(2 * found, [[weight, weight, -weight, -weight]], DECIMALS)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3 + 4 = 7", 7),
        ("The answer is 1,200.", 1200),
        (r"First 2, so \boxed{\pi}", r"\pi"),
        ("go on=>abd", "abd"),
        ("<answer>a b</answer>", "a b"),
        (" Paris ", "Paris"),
        ("a3b7#7", 7),
        ("1,2=>", None),
        ("", None),
        ("So she has 5 pens.", 5),
    ],
)
def test_seed_grpo_finds_answers_where_the_verifiers_do(text, answer):
    assert stated_answer(text) == answer


def test_seed_grpo_keeps_apart_what_the_verifier_does_and_takes_an_extractor(tmp_path):
    def clusters(extractor=None):
        texts = Texts(["12", "012", "9", "9"], [1, 0, 0, 0], readable=[1, 1, 0, 0])
        method = resolve("seed_grpo", {"seed_grpo": {"extractor": extractor}})
        return collect(method, texts, 1).extras[CLUSTERS].tolist()

    (tmp_path / "mine.py").write_text("def last(text):\n    return text[-1]\n")
    assert clusters() == clusters(lambda text: None) == [[0, 1, 2, 3]]
    assert clusters(f"{tmp_path}/mine.py:last") == [[0, 0, 2, 2]]
    for bad in (list, lambda text: text[5]):
        with pytest.raises(UserError, match=r"seed_grpo.extractor must .* fails on '12'"):
            clusters(bad)


def test_riskpo_example():
    scores = np.float32([1, 3, 0, 2])
    close(riskpo.mvar_advantages(scores, 0.6, 2.4, 0.5), [-1.4, 0, -2.7, -0.4])
    found = riskpo.mvar_advantages(scores, 0.6, 2.4, 3.5)
    close(found, [-1.4, 0, -4.5, -0.4])
    close(found / (0.6 * 2.5), [-0.9333, 0, -3, -0.2667], DECIMALS)  # The authors' scale.


@pytest.mark.parametrize("quantiles", ["tracked", "empirical"])
def test_riskpo_shares_a_bundles_advantage_and_then_moves_its_quantiles(quantiles):
    # However the tied groups are shuffled, the bundles score 1, 3, 0 and 2.
    batch = Batch.from_rewards([[0, 2, -1, 1], [1] * 4, [0] * 4])
    plain = {"bundle": 3, "zero_at": "high", "scale": "none", "credit": "equal"}
    method = resolve("riskpo", {"riskpo": plain | {"quantiles": quantiles}})
    found, state, _ = method.transform(batch, method.init(), context())
    close(found.advantages[0], [-1.4, 0, -4.5, -0.4], 1e-5)
    close(np.sort(found.advantages), [[-4.5, -1.4, -0.4, 0]] * 3, 1e-5)
    again = method.transform(batch, state, context())[0].advantages[0, 3]
    close(again, 2 - (2.405 if quantiles == "tracked" else 2.4))
    if quantiles == "tracked":
        close(state["riskpo"][:2], [0.595, 2.405])
        centred = run("riskpo", batch, riskpo=plain | {"baseline": True}).advantages[0]
        close(centred, [-1.4 + 4.9 / 3, 6.3 / 3, -4.5 + 1.8 / 3, -0.4 + 5.9 / 3], 1e-5)


def test_riskpos_advantage_is_the_gradient_of_its_objective():
    scores = np.arange(6)
    chances = np.array([math.comb(5, s) * 0.4**s * 0.6 ** (5 - s) for s in scores])
    close((chances * riskpo.mvar_advantages(scores, 1, 3, 0.5) * (scores - 2)).sum(), 1.06272)


def test_riskpo_bundles_one_answer_of_each_prompt_in_a_set():
    # Group g's rewards are 1 to 4 in the gth decimal place, so a score's digits name its rows.
    rewards = np.float32(10 ** np.arange(6)[:, None] * np.arange(1, 5))
    rows = np.broadcast_to(np.arange(6)[:, None] != 1, (6, 4))
    bundle, seen = jax.jit(riskpo.bundle_scores, static_argnums=2), set()
    for seed in range(4):
        scores, bundles = jax.device_get(bundle(rewards, rows, 2, jax.random.key(seed)))
        digits = scores.astype(int)[..., None] // 10 ** np.arange(6) % 10
        for group, members in {0: [0, 2], 2: [0, 2], 3: [3, 4], 4: [3, 4], 5: [0, 5]}.items():
            assert np.flatnonzero(digits[group].any(0)).tolist() == members
            assert digits[group, :, group].tolist() == [1, 2, 3, 4]
            assert (np.sort(digits[group][:, members], 0).T == [1, 2, 3, 4]).all()
        assert sorted(scores[0]) == sorted(scores[2]) and bundles.sum() == 3 * 4
        seen.add(tuple(scores[0]))
    assert len(seen) > 1


def test_riskpo_says_when_it_ignores_successes():
    method, rewards = resolve("riskpo"), np.zeros((5, 8))
    rewards[0, 0] = 1
    found, _, metrics = method.transform(Batch.from_rewards(rewards), method.init(), context())
    assert not found.advantages.any() and metrics["riskpo/collapsed_share"] == 1


def test_f_grpo_example():
    batch = Batch.from_rewards(np.arange(8) < np.array([[1], [4], [7]]))
    for gamma, expected in (
        (0.5, [[2.4749, -0.3536], [0.7071, -0.7071], [0.1336, -0.9354]]),
        (0, [[2.6458, -0.3780], [1, -1], [0.3780, -2.6458]]),
    ):
        found = run("f_grpo", batch, f_grpo={"gamma": gamma}, advantage={"ddof": 0, "eps": 0})
        close(found.advantages[:, [0, -1]], expected, DECIMALS)


def test_f_grpo_reads_correctness_and_takes_zero_to_the_zero_as_one():
    batch = Batch.from_rewards([5, 3], correct=1)
    close(run("dr_grpo+f_grpo", batch).advantages, 0)
    close(run("dr_grpo+f_grpo", batch, f_grpo={"gamma": 0}).advantages, [[1, -1]])


@pytest.mark.parametrize(("size", "chance"), [(2, 0.49), (8, 0.9155), (32, 0.725)])
def test_f_grpos_chance_that_a_group_updates_and_misses_a_rare_answer(size, chance):
    counts = np.arange(size + 1)
    updates = run("f_grpo", Batch.from_rewards(np.arange(size) < counts[:, None])).advantages.any(
        -1
    )
    missing = [math.comb(size, k) * 0.49**k * 0.5 ** (size - k) for k in counts]
    close(updates @ np.array(missing), chance, DECIMALS)


@pytest.mark.parametrize(
    ("spec", "settings", "reason"),
    [
        ("gspo+nthr", {}, "ratio pools a completion's tokens"),
        ("grpo_s+nthr", {}, "mean_ratio pools"),
        ("gtpo", {"ratio": {"level": "sequence"}}, "ratio pools"),
        ("gdpo+grpo_lambda", {}, "grpo_lambda changes the total reward"),
        ("gdepo+grpo_lead", {}, "lead_reward changes the total reward"),
        ("riskpo+ha_dw", {}, "group-relative"),
        ("f_grpo", {"f_grpo": {"gamma": -1}}, "f_grpo.gamma"),
        ("grpo_lambda", {"grpo_lambda": {"alpha": 1.5}}, "grpo_lambda.alpha"),
        ("grpo_lead", {"lead_reward": {"wrong": 1}}, "lead_reward.wrong"),
        ("grpo_lead", {"lead_weight": {"high": 0.1}}, "lead_weight.high"),
        ("riskpo", {"riskpo": {"alpha": 0.8}}, "riskpo.alpha"),
        ("seed_grpo", {"seed_grpo": {"extractor": 3}}, "seed_grpo.extractor"),
    ],
)
def test_refusals_give_the_reason(spec, settings, reason):
    with pytest.raises(UserError, match=reason):
        resolve(spec, settings)


@pytest.mark.parametrize(
    "name", ["grpo_lambda", "grpo_lead", "gtpo", "grpo_s", "seed_grpo", "nthr"]
)
def test_explain_refuses_what_rewards_alone_cannot_feed(name):
    with pytest.raises(UserError, match="cannot run on these rewards alone"):
        explain(name, {}, "1,0,0,0", as_json=True)

import numpy as np
import pytest

from grpox.training.health import Health

HEALTHY = {
    "accuracy": 0.5,
    "frac_zero_advantage": 0.3,
    "completions/clipped_ratio": 0.1,
    "unreadable_ratio": 0.1,
    "entropy": 1.0,
    "skipped_updates": 0,
    "trained_tokens": 100,
}


def warnings(*steps):
    health = Health()
    return [text for changes in steps for text in health.observe(HEALTHY | changes)]


@pytest.mark.parametrize(
    ("changes", "cause", "way_out"),
    [
        ({"frac_zero_advantage": 1, "accuracy": 1}, "is right", "harder"),
        ({"frac_zero_advantage": 1, "accuracy": 0}, "is wrong", "easier"),
        ({"frac_zero_advantage": 1, "accuracy": None}, "same reward", "sampler.temperature"),
        ({"completions/clipped_ratio": 0.7}, "cut off", "sampler.max_new_tokens"),
        ({"unreadable_ratio": 1}, "no answer could be read", "--reward"),
        ({"entropy": 0.02}, "Entropy has collapsed", "optimizer.learning_rate"),
        ({"trained_tokens": 0}, "No token was trained on", "sampler.max_new_tokens"),
    ],
)
def test_a_lasting_trouble_is_named_once_and_a_passing_one_never(changes, cause, way_out):
    [text] = warnings(*[{}] * 10, *[changes] * 30)
    assert cause in text
    assert way_out in text
    assert warnings(*[changes] * 3, *[{}] * 20) == []


def test_a_skipped_update_is_named_at_once():
    [text] = warnings({"skipped_updates": 1})
    assert "not finite" in text


def test_low_entropy_on_a_solved_task_is_no_collapse():
    assert warnings(*[{}] * 10, *[{"entropy": 0.01, "accuracy": 0.97}] * 30) == []


def test_missing_metrics_raise_no_warning():
    health = Health()
    assert [health.observe({"entropy": float("nan")}) for _ in range(20)] == [[]] * 20


def parted(seed, reward_slope, logged_slope):
    """The warnings of 300 noisy steps in which the logged reward has this slope from step 100."""
    health, noise = Health(logged=["truth"]), np.random.default_rng(seed).normal(0, 0.05, (300, 2))
    steps = np.arange(300)
    rows = noise + np.stack([reward_slope * steps, logged_slope * np.maximum(steps - 100, 0)], 1)
    return [
        text for a, b in rows for text in health.observe({"reward": a, "rewards/truth/mean": b})
    ]


def test_a_logged_reward_that_falls_while_the_reward_rises_is_named_once():
    [text] = parted(0, 0.002, -0.002)
    assert "'truth' has fallen" in text
    assert parted(0, 0.002, 0.002) == parted(0, -0.002, -0.002) == []


def test_noise_in_a_logged_reward_is_seldom_taken_for_a_fall():
    assert sum(bool(parted(seed, 0.002, 0)) for seed in range(40)) <= 2


def test_a_critics_warm_up_is_no_trouble():
    assert warnings(*[{"trained_tokens": 0, "critic/trained_tokens": 100}] * 30) == []


def test_a_side_reward_that_rises_while_accuracy_falls_names_its_probe_and_the_cures():
    steps = [{"reward": 0.5 + step / 40, "accuracy": 0.5 - step / 80} for step in range(40)]
    [text] = warnings(*steps)
    assert "accuracy has fallen" in text and "`mixed_rewards`" in text and "rlrr, gdepo" in text
    rising_and_falling = [min(step, 50 - step) / 30 for step in range(40)]
    assert warnings(*({"reward": x, "accuracy": x} for x in rising_and_falling)) == []


def test_a_warning_says_so_if_nothing_has_cured_its_failure():
    [text] = warnings(*[{"frac_zero_advantage": 1, "accuracy": 0}] * 10)
    assert "`hard_prompts`, no method" in text

"""Adding seeds: Stein's numbers by hand, and simulated sweeps through the real decisions.

`python -m tests.analysis.test_added_seeds` prints the table of docs/comparisons.md.
"""

import numpy as np
import pytest
from scipy import stats

from grpox.analysis.added_seeds import SeedPlan, current_stage

GAIN = 0.02
# Each has a standard deviation of about one point, apart from the collapses.
NOISES = {
    "normal": lambda random, shape: random.normal(0, 0.01, shape),
    "skewed": lambda random, shape: -random.exponential(0.01, shape),
    "heavy tails": lambda random, shape: 0.01 * random.standard_t(3, shape) / np.sqrt(3),
    "coarse": lambda random, shape: random.binomial(50, 0.995, shape) / 50,
    "collapses": lambda random, shape: (
        random.normal(0, 0.01, shape) - 0.1 * (random.random(shape) < 0.05)
    ),
}


def sweep(random, noise, arms, gain, judged_arms, max_seeds=300):
    """The verdicts of a sweep whose first arm has this gain. Runs are revealed only on demand."""
    plan = SeedPlan(first=range(5), reserve=range(5, max_seeds), detect=GAIN)
    shared = random.normal(0, 0.05, max_seeds)
    scores = shared + NOISES[noise](random, (1 + judged_arms, max_seeds))
    scores[1] += gain
    verdicts = []
    for arm in scores[1:]:
        stage = current_stage(plan, {}, {}, arms)
        while stage.verdict is None:
            known = [{seed: side[seed] for seed in stage.seeds} for side in (scores[0], arm)]
            stage = current_stage(plan, *known, arms)
        verdicts.append(stage.verdict)
    return verdicts


def share_with_a_false_verdict(noise, arms, sweeps):
    random = np.random.default_rng(0)
    outcomes = (sweep(random, noise, arms, 0, judged_arms=arms) for _ in range(sweeps))
    return np.mean([any(v.verdict != "cannot tell" for v in verdicts) for verdicts in outcomes])


def share_found_and_seeds(noise, arms, sweeps, max_seeds=300):
    random = np.random.default_rng(1)
    verdicts = [sweep(random, noise, arms, GAIN, 1, max_seeds)[0] for _ in range(sweeps)]
    return np.mean([v.verdict == "better" for v in verdicts]), np.mean([v.seeds for v in verdicts])


@pytest.mark.parametrize(("arms", "sweeps"), [(1, 500), (4, 250)])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.slow
def test_simulated_sweeps_keep_both_promises(noise, arms, sweeps):
    assert share_with_a_false_verdict(noise, arms, sweeps) <= 1 / 20
    assert share_found_and_seeds(noise, arms, sweeps)[0] >= 4 / 5


def stage_of(differences, detect, reserve=100):
    plan = SeedPlan(range(5), range(5, 5 + reserve), detect)
    return current_stage(plan, dict.fromkeys(range(200), 0.0), dict(enumerate(differences)), 1)


FIRST = [-1, -1, 0, 1, 1]  # Their standard deviation is 1.


def test_the_number_of_seeds_and_the_interval_are_steins():
    # From a table of t with 4 degrees: (2.999 + 1.533)^2 = 20.5, at 2% and 10% in one tail.
    stage = stage_of(FIRST, detect=1)
    assert (stage.seeds, stage.verdict) == (tuple(range(21)), None)
    assert stage_of(FIRST + [1] * 15, detect=1).verdict is None
    verdict = stage_of(FIRST + [1] * 16 + [-50], detect=1).verdict
    assert (verdict.verdict, verdict.seeds) == ("better", 21)
    assert verdict.low == pytest.approx(16 / 21 - 2.999 / np.sqrt(21), abs=2e-4)


def test_the_number_of_seeds_does_not_depend_on_the_mean():
    assert len(stage_of(np.add(FIRST, 100.0), detect=1).seeds) == 21


def test_a_collapse_among_the_added_seeds_asks_for_more_and_widens_the_interval():
    differences = FIRST + [0] * 15 + [-20]
    assert len(stage_of(differences, detect=1).seeds) > 21
    stage = stage_of(differences, detect=1, reserve=16)
    expected = stats.ttest_1samp(differences, 0).confidence_interval(0.96)
    assert stage.is_capped
    assert (stage.verdict.low, stage.verdict.high) == pytest.approx(tuple(expected))


if __name__ == "__main__":
    for noise in NOISES:
        for arms in (1, 4):
            false = share_with_a_false_verdict(noise, arms, 2000)
            found, seeds = share_found_and_seeds(noise, arms, 2000)
            print(f"| {noise} | {arms} | {false:.1%} | {found:.1%} | {seeds:.0f} |")
    for arms in (1, 4):
        found, _ = share_found_and_seeds("collapses", arms, 2000, max_seeds=50)
        print(f"Collapses, {arms} arms, at most 50 seeds: found in {found:.1%}")

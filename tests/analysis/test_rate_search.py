import math

import pytest

from grpox.analysis.rate_search import choose_rate


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({1e-4: [0.60, 0.61, 0.59], 1e-3: [0.75, 0.76, 0.40]}, 1e-4),  # 0.59 against 0.43.
        ({1e-4: [0.50, 0.50, 0.50], 1e-3: [0.60, 0.70, 0.80]}, 1e-3),  # 0.50 against 0.60.
        ({1e-3: [0.5], 1e-4: [0.5], 1e-5: [0.4]}, 1e-4),
        ({1e-4: [-3.0, -2.0], 1e-3: [9.0, math.nan]}, 1e-4),
    ],
)
def test_a_stable_rate_is_preferred_and_the_lowest_in_a_tie(scores, expected):
    assert choose_rate(scores) == expected


@pytest.mark.parametrize("scores", [{}, {1e-4: []}, {1e-4: [0.5, -math.inf]}])
def test_no_rate_is_chosen_without_scores(scores):
    with pytest.raises(ValueError, match="no learning rate"):
        choose_rate(scores)

"""Tells how high an arm's score levels off from how fast it gets there.

The curve is ScaleRL's sigmoid, R = R0 + (A - R0) / (1 + (Cmid / C)^B), where C is what the run has
spent. A is the ceiling. Cmid, the midpoint, is the C at which half of the gain is reached.
"""

import dataclasses
import warnings
from collections.abc import Mapping

import numpy as np

from grpox.analysis.budgets import Curve
from grpox.core.estimates import ALPHA, mean_interval, t_margin

_FEWEST_SEEDS = 3
_FEWEST_EVALUATIONS = 8  # Twice the number of the curve's parameters.
# These three are shares of the fitted gain, A - R0.
_MOST_MISFIT = 0.1
_LEAST_REACHED = 0.8
_WIDEST_HALF_INTERVAL = 0.25


class Undetermined(Exception):
    """The scores do not determine the curve. The message says why."""


@dataclasses.dataclass(frozen=True)
class Ceiling:
    """The fit to an arm's mean curve, as jackknife pseudo-values by seed.

    One seed's curve is often too noisy for a fit of its own. Pseudo-values say what each seed adds
    to the fit of the mean, and give means, intervals and paired differences as scores do.
    """

    ceilings: Mapping[int, float]
    midpoints: Mapping[int, float]


def fit_ceiling(curves: Mapping[int, Curve], unit: str, is_share: bool) -> Ceiling:
    """Fits the sigmoid to the mean of the seeds' curves against what they spent in `unit`.

    Raises:
        Undetermined: if the curves are too short, too noisy or of another shape.
    """
    count = len(curves)
    if count < _FEWEST_SEEDS:
        raise Undetermined(f"it has fewer than {_FEWEST_SEEDS} seeds")
    spent = min(curves.values(), key=lambda curve: curve.reach(unit)).spent[unit]
    scores = np.array([[curve.at(unit, amount) for amount in spent] for curve in curves.values()])
    known = np.isfinite(scores).all(axis=0)
    spent, scores = spent[known], scores[:, known]
    if spent.size < _FEWEST_EVALUATIONS:
        raise Undetermined(f"it has fewer than {_FEWEST_EVALUATIONS} evaluations")

    whole = _fit(spent, scores.mean(axis=0))
    _check(whole, spent)
    without_each = [_fit(spent, np.delete(scores, i, axis=0).mean(axis=0)) for i in range(count)]
    estimates = np.array([[fit.ceiling, fit.midpoint] for fit in (whole, *without_each)])
    if is_share:
        estimates[:, 0] = estimates[:, 0].clip(0, 1)
    ceilings, midpoints = (count * estimates[0] - (count - 1) * estimates[1:]).T
    mean, _, high = mean_interval(ceilings)
    if high - mean > _WIDEST_HALF_INTERVAL * abs(whole.gain) or midpoints.mean() <= 0:
        raise Undetermined("its seeds differ too much")
    by_seed = (dict(zip(curves, values.tolist(), strict=True)) for values in (ceilings, midpoints))
    return Ceiling(*by_seed)


@dataclasses.dataclass(frozen=True)
class _Fit:
    """A least-squares fit.

    Attributes:
        gain: the ceiling less the score at the start.
        reached: the share of the gain that the fitted curve has made at its last evaluation.
        misfit: the root mean square of the residuals.
        ceiling_half_interval: half the ceiling's 95% interval, from the residuals.
    """

    ceiling: float
    midpoint: float
    gain: float
    reached: float
    misfit: float
    ceiling_half_interval: float


def _fit(spent: np.ndarray, scores: np.ndarray) -> _Fit:
    from scipy.optimize import OptimizeWarning, curve_fit
    from scipy.special import expit

    def sigmoid(
        log_spent: np.ndarray, start: float, ceiling: float, log_midpoint: float, exponent: float
    ) -> np.ndarray:
        return start + (ceiling - start) * expit(exponent * (log_spent - log_midpoint))

    if np.ptp(scores) == 0:
        raise Undetermined("its score does not change")
    log_spent = np.log(np.maximum(spent / spent[-1], 1e-30))
    halfway = 1 + np.abs(scores[1:] - (scores[0] + scores[-1]) / 2).argmin()
    guess = scores[0], scores[-1], log_spent[halfway], 2.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OptimizeWarning)  # The covariance is then infinite.
        try:
            values, covariance = curve_fit(sigmoid, log_spent, scores, guess)
        except RuntimeError:
            raise Undetermined("no sigmoid fits its curve") from None
    start, ceiling, log_midpoint, exponent = map(float, values)
    if exponent <= 0 or abs(log_midpoint) > 30:
        raise Undetermined("no sigmoid fits its curve")
    # The quantile of t, with as many degrees of freedom as the residuals have.
    count = spent.size - len(values) + 1
    quantile = t_margin(np.sqrt(count), count, ALPHA)
    return _Fit(
        ceiling=ceiling,
        midpoint=float(spent[-1] * np.exp(log_midpoint)),
        gain=ceiling - start,
        reached=float(expit(-exponent * log_midpoint)),
        misfit=float(np.sqrt(np.mean((sigmoid(log_spent, *values) - scores) ** 2))),
        ceiling_half_interval=quantile * float(np.sqrt(abs(covariance[1, 1]))),
    )


def _check(fit: _Fit, spent: np.ndarray) -> None:
    if fit.misfit > _MOST_MISFIT * abs(fit.gain):
        raise Undetermined("its curve is too noisy, or is no sigmoid")
    is_pinned = fit.ceiling_half_interval <= _WIDEST_HALF_INTERVAL * abs(fit.gain)
    if fit.reached < _LEAST_REACHED:
        raise Undetermined("its score has not levelled off")
    if fit.midpoint < spent[spent > 0][0]:
        raise Undetermined("half of its gain came before its first evaluation in training")
    if not is_pinned:
        raise Undetermined("its evaluations leave the ceiling open")

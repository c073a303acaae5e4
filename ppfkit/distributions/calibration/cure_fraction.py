"""Tests for a cure fraction, and removes the cured censored durations before the link is fitted.

For any cure fraction p > 0, the posterior probability of cure tends to 1 as time elapses. So one
is used only if a likelihood-ratio test supports it: added to a generalized Pareto tail, it must
improve the fit of the longest durations.
"""

import numpy as np

from ppfkit.distributions.clock import Clock

from .observations import Durations, Observations
from .periodic_rate import attach_periodic_rate, convert_to_operational_time, initialize_clock
from .tail import TailModel, fit_tails

_MIN_LOG_LIKELIHOOD_GAIN = 4.0  # nats; the nominal false positive rate is 1/400
# Over this range of its gain in nats, a shorter tail takes over the weight of the longer ones.
_GAIN_RANGE = (_MIN_LOG_LIKELIHOOD_GAIN, 12.0)


def _compute_survivals(durations: Durations, models: list[TailModel]) -> np.ndarray:
    """Return [model, time]: the survival at each censored duration, and last at infinity.

    It is the Kaplan-Meier estimate up to the model's threshold, and follows the model beyond.
    """
    gaps, censored = durations
    at_risk = np.arange(len(gaps), 0, -1) + len(censored) - np.searchsorted(censored, gaps)
    kaplan_meier = np.append(1, np.cumprod(1 - 1 / at_risk))
    times, survivals = np.append(censored, np.inf), []
    for model in models:
        body = kaplan_meier[np.searchsorted(gaps, times.clip(max=model.threshold), "right")]
        tail = np.exp(model.compute_log_survival((times - model.threshold).clip(0)))
        survivals.append(body * tail)
    return np.array(survivals)


def _remove_periodicity(observations: Observations) -> Observations:
    """Convert to operational time, so that an inactive weekend is not mistaken for a cure."""
    if observations.periodic_rate is None or not observations.is_periodic:
        return observations
    clock = Clock(observations.periodic_rate.period)
    initialize_clock(clock, observations)
    return convert_to_operational_time(observations, clock)


def fit_cure_fraction(
    observations: Observations, period: float | None = None
) -> tuple[float, Observations]:
    """Return the cure fraction, or 0, and `observations` without the cured censored durations.

    If there is no cure fraction, the observations keep any periodic rate that was fitted here.
    """
    if not len(observations.censored_durations):
        return 0.0, observations
    observations = attach_periodic_rate(observations, period)
    warped = _remove_periodicity(observations)
    durations = warped.sort_durations()
    fits, weights = fit_tails(durations, warped.grid.step, has_cure=True)
    gains = np.array([fit.gain for fit in fits])
    if weights @ gains < _MIN_LOG_LIKELIHOOD_GAIN:
        return 0.0, observations
    cure_fraction = weights @ _compute_survivals(durations, [fit.model for fit in fits])[:, -1]
    # Training cannot restore a tail that the link lacks. So only a lower bound of the cured is
    # removed: that of the heaviest plausible tail, above the highest threshold that shows a cure.
    cumulative_weights = np.maximum(weights.cumsum(), np.interp(gains, _GAIN_RANGE, (0, 1)))
    weights = np.diff(np.maximum.accumulate(cumulative_weights), prepend=0)
    survival = weights @ _compute_survivals(durations, [fit.heaviest_model for fit in fits])
    # Systematic sampling keeps each censored duration with its posterior uncured probability.
    uncured_posterior = 1 - survival[-1] / survival[:-1]
    order = np.argsort(warped.censored_durations)
    kept_indices = order[np.diff(np.rint(uncured_posterior.cumsum()), prepend=0) > 0]
    start_times = observations.censored_start_times
    return float(cure_fraction), observations._replace(
        censored_durations=observations.censored_durations[kept_indices],
        censored_start_times=None if start_times is None else start_times[kept_indices],
        periodic_rate=None,
    )

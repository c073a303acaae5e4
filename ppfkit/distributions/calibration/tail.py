"""Fits a smooth, decreasing hazard to the longest durations, with or without a cure fraction.

A low threshold gives a precise fit, but includes durations that are not yet in the tail. So the
tail is fitted above several thresholds, and a fit gradually loses its weight as the fits above
higher thresholds contradict it (Lepski's method). An estimate is a weighted mean over the fits.
"""

from typing import NamedTuple

import numpy as np

from .observations import Durations

_TAIL_GAP_COUNTS = 30 * 3 ** np.arange(6)  # the number of gaps above each threshold
# A fit's weight falls from 1 to 0 over this range of the nats that it loses on a shorter tail.
_LOSS_RANGE = (4.0, 8.0)
# The parameter grid. Decay rates are in units of one over the median excess of the gaps, and the
# first is effectively an exponential tail. The first exponent is the generalized Pareto tail.
_DECAY_RATES = np.append(1e-9, np.geomspace(0.01, 100, 40))
_EXPONENTS = 1 - np.linspace(0, 0.9, 10) ** 1.5
_MIN_POWER = 1e-9  # (x^power - 1) / power is then log(x)
_BIN_COUNT = 96  # Excesses are replaced by their means in this many log-spaced bins.
_MIN_RELATIVE_BIN_EDGE = 1e-2  # in median excesses
_EM_ITERATION_COUNT = 40
# The nats that define a profile likelihood interval. At 2, a true exponential tail with a cure
# fraction is often fitted as a heavy one, which overstates the probability of an event.
_CONFIDENCE_MARGIN = 1.0
# A larger shape hardly changes a forecast within the data's span, but its samples overflow.
_MAX_SHAPE = 2.0
# The weight of a heavy tail rises from 0 to 1 over this range of its gain in nats over an
# exponential tail, and up to this number of censored durations above its threshold.
_HEAVY_TAIL_GAIN_RANGE, _FULL_WEIGHT_CENSORED_COUNT = (5.0, 8.0), 5


class _Excesses(NamedTuple):
    """The amounts by which durations exceed `threshold`, as binned means with their counts."""

    threshold: float
    median: float  # of the gaps' excesses
    gaps: np.ndarray
    gap_counts: np.ndarray
    censored: np.ndarray
    censored_counts: np.ndarray

    @classmethod
    def from_durations(cls, durations: Durations, threshold: float) -> "_Excesses":
        gaps, censored = (
            d[np.searchsorted(d, threshold, "right") :] - threshold for d in durations
        )
        median, largest = gaps[len(gaps) // 2], censored.max(initial=gaps[-1])
        edges = np.geomspace(_MIN_RELATIVE_BIN_EDGE * median, largest, _BIN_COUNT)[:-1]

        def compute_bin_means(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            starts = np.unique(np.append(0, np.searchsorted(values, edges)))
            starts = starts[starts < len(values)]
            counts = np.diff(starts, append=len(values))
            return np.add.reduceat(values, starts) / counts, counts

        return cls(threshold, median, *compute_bin_means(gaps), *compute_bin_means(censored))


def _integrate_power_law(
    excess: np.ndarray | float, decay_rate: np.ndarray, exponent: np.ndarray
) -> np.ndarray:
    """Return the integral of (1 + decay_rate t)^-exponent from 0 to `excess`."""
    power = np.maximum(1 - exponent, _MIN_POWER)
    return np.expm1(power * np.log1p(decay_rate * excess)) / (power * decay_rate)


class TailModel(NamedTuple):
    """A mixture cure model of the excess t, with the hazard rate (1 + decay_rate t)^-exponent.

    An exponent of 1 gives the generalized Pareto distribution with shape decay_rate / rate. The
    parameters are scalars, or broadcast to [exponent, decay rate, 1].
    """

    threshold: float
    rate: np.ndarray
    decay_rate: np.ndarray
    exponent: np.ndarray
    cure_fraction: np.ndarray

    def compute_log_hazard(self, excess: np.ndarray | float) -> np.ndarray:
        """Return the log hazard of the uncured."""
        return np.log(self.rate) - self.exponent * np.log1p(self.decay_rate * excess)

    def compute_shape(self, excess: float) -> np.ndarray:
        """Return the derivative of 1 / hazard, which is the local generalized Pareto shape."""
        relative_slope = self.exponent * self.decay_rate / (1 + self.decay_rate * excess)
        return relative_slope * np.exp(-self.compute_log_hazard(excess))

    def _compute_log_uncured_survival(self, excess: np.ndarray | float) -> np.ndarray:
        integral = _integrate_power_law(excess, self.decay_rate, self.exponent)
        return np.log1p(-self.cure_fraction) - self.rate * integral

    def compute_log_survival(self, excess: np.ndarray | float) -> np.ndarray:
        log_uncured = self._compute_log_uncured_survival(excess)
        if not self.cure_fraction.any():
            return log_uncured
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log(self.cure_fraction), log_uncured)

    def compute_log_likelihood(self, excesses: _Excesses) -> np.ndarray:
        """Return the log-likelihood left-truncated at `excesses.threshold` >= `self.threshold`."""
        offset = excesses.threshold - self.threshold
        gaps, entry = excesses.gaps + offset, self.compute_log_survival(offset)
        gap_terms = self.compute_log_hazard(gaps) + self._compute_log_uncured_survival(gaps) - entry
        censored_terms = self.compute_log_survival(excesses.censored + offset) - entry
        return gap_terms @ excesses.gap_counts + censored_terms @ excesses.censored_counts


def _fit_candidates(excesses: _Excesses, exponents: np.ndarray, has_cure: bool) -> TailModel:
    """Fit the rate and, by expectation-maximization, any cure fraction at each grid point."""
    decay_rate, exponent = _DECAY_RATES[:, None] / excesses.median, exponents[:, None, None]
    # In these transformed times, the uncured durations are exponential.
    gaps, censored = (
        _integrate_power_law(values, decay_rate, exponent)
        for values in (excesses.gaps, excesses.censored)
    )
    gap_count, gap_exposure = excesses.gap_counts.sum(), gaps @ excesses.gap_counts
    counts = excesses.censored_counts
    cure_posterior = np.full_like(censored, has_cure)
    for _ in range(_EM_ITERATION_COUNT if has_cure and len(counts) else 1):
        rate = (gap_count / (gap_exposure + ((1 - cure_posterior) * censored) @ counts))[..., None]
        cure_fraction = (cure_posterior @ counts / (gap_count + counts.sum()))[..., None]
        survival = cure_fraction + (1 - cure_fraction) * np.exp(-rate * censored)
        cure_posterior = cure_fraction / survival.clip(np.finfo(float).tiny)
    return TailModel(excesses.threshold, rate, decay_rate, exponent, cure_fraction)


class TailFit(NamedTuple):
    """The maximum-likelihood fit above one threshold."""

    excesses: _Excesses
    model: TailModel
    log_likelihood: float
    heaviest_model: TailModel  # with a cure fraction, the upper confidence bound of the shape
    gain: float  # in nats over the nested model: without the cure fraction, or else exponential

    @classmethod
    def from_excesses(cls, excesses: _Excesses, has_cure: bool) -> "TailFit":
        # A cure fraction is added only to the generalized Pareto tail. It is the heaviest of the
        # family, so it attributes the fewest censored durations to a cure.
        exponents = _EXPONENTS[:1] if has_cure else _EXPONENTS
        candidates = _fit_candidates(excesses, exponents, has_cure)
        log_likelihoods = candidates.compute_log_likelihood(excesses).ravel()
        nested = log_likelihoods[0]
        if has_cure:
            uncured_candidates = _fit_candidates(excesses, exponents, has_cure=False)
            nested = uncured_candidates.compute_log_likelihood(excesses).max()
        best = log_likelihoods.max()
        plausible = np.flatnonzero(log_likelihoods >= best - _CONFIDENCE_MARGIN)
        parameters = np.broadcast_arrays(*candidates[1:])
        model, heaviest_model = (
            TailModel(excesses.threshold, *(values.flat[index] for values in parameters))
            for index in (log_likelihoods.argmax(), plausible[-1])
        )
        return cls(excesses, model, best, heaviest_model, best - nested)


def fit_tails(
    durations: Durations, step: float, has_cure: bool
) -> tuple[list[TailFit], np.ndarray]:
    """Return the fits above successively lower thresholds, and their weights, which sum to one.

    `step` is the resolution of the gaps. Each threshold is the upper edge of a cell, or zero.
    """
    gaps = durations.gaps
    thresholds = [gaps[-1 - n] + step / 2 if n < len(gaps) else 0.0 for n in _TAIL_GAP_COUNTS]
    # Tied gaps can leave none above a threshold. Zero is then the only one that remains.
    thresholds = sorted({t for t in thresholds if t < gaps[-1]} or {0.0}, reverse=True)
    fits, consistencies = list[TailFit](), [1.0]
    for threshold in thresholds:
        fit = TailFit.from_excesses(_Excesses.from_durations(durations, threshold), has_cure)
        losses = [f.log_likelihood - fit.model.compute_log_likelihood(f.excesses) for f in fits]
        consistency = consistencies[-1] * np.interp(max(losses, default=0), _LOSS_RANGE, (1, 0))
        if not consistency:
            break
        fits.append(fit)
        consistencies.append(consistency)
    return fits, -np.diff(consistencies[1:], append=0)


class HeavyTail(NamedTuple):
    """Tail models with their weights. The remaining weight is on an exponential tail.

    The mean is taken over the reciprocals of the hazards. For a generalized Pareto tail, that
    reciprocal is linear in the gap, so the mean of several such tails is another one.
    """

    components: list[tuple[float, TailModel]]

    @classmethod
    def from_durations(cls, durations: Durations, step: float) -> "HeavyTail":
        """Weight each fit by the evidence against an exponential tail, and by its censoring.

        Without censoring, about one gap in the sample size lies beyond the largest. A power law
        gains no likelihood there, and under a wide base component it gives enormous samples.
        """
        if not len(durations.censored):
            return cls([])
        fits, weights = fit_tails(durations, step, has_cure=False)
        censored_counts = np.array([fit.excesses.censored_counts.sum() for fit in fits])
        weights *= np.minimum(censored_counts / _FULL_WEIGHT_CENSORED_COUNT, 1)
        weights *= np.interp([fit.gain for fit in fits], _HEAVY_TAIL_GAIN_RANGE, (0, 1))
        return cls([(w, fit.model) for w, fit in zip(weights, fits, strict=True) if w])

    def blend_rates(self, gaps: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Move the hazards `rates` at `gaps` toward each model's, above that model's threshold."""
        total_weights, scales = np.zeros((2, *rates.shape))
        for weight, model in self.components:
            excess = gaps - model.threshold
            weights = weight * (excess >= 0)
            total_weights += weights
            scales += weights * np.exp(-model.compute_log_hazard(excess.clip(0)))
        return rates / ((1 - total_weights).clip(0) + rates * scales)

    def compute_shape(self, gap: float) -> float:
        """Return the shape of the generalized Pareto tail that is tangent to this one at `gap`."""
        shape = sum(w * model.compute_shape(gap - model.threshold) for w, model in self.components)
        return min(float(shape), _MAX_SHAPE)

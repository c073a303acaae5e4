"""Rates that depend only on time: a Poisson process's intensity, or a Hawkes process's baseline."""

import math
from collections.abc import Callable
from typing import Any, override

import numpy as np

from . import kernels


def require_finite(name: str, values: Any) -> np.ndarray:
    """Return the parameter `name` as a float64 array, or raise `ValueError` for NaN or inf."""
    array = np.asarray(values, dtype=np.float64)
    if (is_invalid := ~np.isfinite(array)).any():
        raise ValueError(f"{name} must be finite; got {array[is_invalid][0]}")
    return array


def require_non_negative(name: str, values: Any, allow_zero: bool = True) -> np.ndarray:
    """Return the parameter `name` as a float64 array, which must be finite and non-negative."""
    array = np.asarray(values, dtype=np.float64)
    if (is_invalid := ~np.isfinite(array) | (array < 0 if allow_zero else array <= 0)).any():
        requirement = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{name} must be finite and {requirement}; got {array[is_invalid][0]}")
    return array


class Rate:
    """A rate in events per unit time, with constant bounds between consecutive `edges`."""

    edges: np.ndarray = np.empty(0)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        """Return the rate at each time in `t`."""
        raise NotImplementedError

    def integrate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the integral of the rate from each `low` to each `high`."""
        raise NotImplementedError

    def compute_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper bounds on the rate, on intervals that contain no edge."""
        raise NotImplementedError


class Constant(Rate):
    """A rate that equals `level` at all times."""

    def __init__(self, level: float) -> None:
        self.level = float(require_non_negative("a rate", level))

    @override
    def __call__(self, t: np.ndarray) -> np.ndarray:
        return np.full(np.shape(t), self.level)

    @override
    def integrate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.level * (high - low)

    @override
    def compute_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self(low), self(low)


class Piecewise(Rate):
    """A piecewise-constant rate, for `Poisson` or as the baseline of `Hawkes`.

    The rate is `rates[i]` for `edges[i] <= t < edges[i + 1]`, and zero outside the edges.

    Args:
        edges: Strictly increasing times, shape [interval + 1]. Only the last may be infinite.
        rates: Non-negative rates in events per unit time, shape [interval].

    Raises:
        ValueError: If the shapes do not match, the edges do not increase, or a rate is negative or
            not finite.

    Examples:
        >>> import numpy as np, ppfkit
        >>> rate = ppfkit.Piecewise(edges=[0, 8, 24], rates=[0.1, 3.0])
        >>> rate(np.array([4, 8, 30])).tolist()
        [0.1, 3.0, 0.0]
    """

    def __init__(self, edges: Any, rates: Any) -> None:
        edges, rates = np.asarray(edges, dtype=np.float64), require_non_negative("rates", rates)
        if rates.ndim != 1 or not len(rates) or edges.shape != (len(rates) + 1,):
            raise ValueError(
                "edges and rates must have shapes (n + 1,) and (n,) with n >= 1; "
                f"got {edges.shape} and {rates.shape}"
            )
        if not (np.isfinite(edges[:-1]).all() and (np.diff(edges) > 0).all()):
            raise ValueError(f"edges must increase, and only the last may be infinite; got {edges}")
        self.edges = edges[np.isfinite(edges)]
        # For each interval, including the two outside the edges: its rate, and the integral of the
        # rate up to its start.
        self._levels = np.concatenate([[0], rates, [0]])
        self._masses = np.cumsum([0, 0, *(np.diff(self.edges) * rates[: len(self.edges) - 1])])

    @override
    def __call__(self, t: np.ndarray) -> np.ndarray:
        return self._levels[np.searchsorted(self.edges, t, side="right")]

    def _compute_antiderivative(self, t: np.ndarray) -> np.ndarray:
        intervals = np.searchsorted(self.edges, t, side="right")
        interval_starts = self.edges[np.maximum(intervals - 1, 0)]
        return self._masses[intervals] + self._levels[intervals] * (t - interval_starts)

    @override
    def integrate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self._compute_antiderivative(high) - self._compute_antiderivative(low)

    @override
    def compute_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self(low), self(low)


def _evaluate_bump(t: np.ndarray, weight: float, centre: float, width: float) -> np.ndarray:
    return weight / (width * math.sqrt(2 * math.pi)) * np.exp(-0.5 * ((t - centre) / width) ** 2)


class Bumps(Rate):
    """A Gaussian-mixture intensity, for `Poisson` or as the baseline of `Hawkes`.

    With `phi` the standard normal density, the rate is

        sum over k of weights[k] * phi((t - centres[k]) / widths[k]) / widths[k].

    The three arguments are numbers or arrays, and are broadcast together.

    Args:
        weights: The expected number of events of each bump, over all time.
        centres: The mean of each bump, in units of time.
        widths: The standard deviation of each bump, in units of time.

    Raises:
        ValueError: If a value is not finite, a weight is negative, or a width is not positive.

    Examples:
        >>> import ppfkit
        >>> rate = ppfkit.Bumps(weights=[14, 18], centres=[10, 20], widths=2)
        >>> events = ppfkit.Poisson(rate).sample(2000, t_end=30, seed=0)
        >>> round(float(events.lengths.mean()))  # 14 + 18
        32
    """

    # In standard deviations. The tails beyond hold 1e-19 of the weight, and are never sampled.
    _CUTOFF = 9

    def __init__(self, weights: Any, centres: Any, widths: Any) -> None:
        columns = np.broadcast_arrays(
            require_non_negative("weights", weights),
            require_finite("centres", centres),
            require_non_negative("widths", widths, allow_zero=False),
        )
        self.table = np.stack([column.ravel() for column in columns], 1)
        # The spacings are powers of two, so that overlapping bumps share their edges.
        spacings = 2.0 ** np.floor(np.log2(self.table[:, 2] / 8))
        offsets = np.arange(-16 * self._CUTOFF, 16 * self._CUTOFF + 1)
        multiples = np.rint(self.table[:, 1] / spacings)[:, None] + offsets
        self.edges = np.unique(multiples * spacings[:, None])

    @override
    def __call__(self, t: np.ndarray) -> np.ndarray:
        return sum(_evaluate_bump(t, *bump) for bump in self.table) + np.zeros(np.shape(t))

    @override
    def integrate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        low_tails = kernels.integrate_bump_tails(self.table, low)
        return low_tails - kernels.integrate_bump_tails(self.table, high)

    @override
    def compute_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.zeros((2, len(low)))
        for bump in self.table:
            _, centre, width = bump
            peak_times = np.clip(centre, low, high)
            is_within_cutoff = abs(peak_times - centre) < self._CUTOFF * width
            lower += np.minimum(_evaluate_bump(low, *bump), _evaluate_bump(high, *bump))
            upper += _evaluate_bump(peak_times, *bump) * is_within_cutoff
        return np.minimum(lower, upper), upper


class RateFunction(Rate):
    """An arbitrary bounded function of time, as the rate of `Poisson` or the baseline of `Hawkes`.

    It is sampled by thinning in NumPy, one sequence at a time, so it is slower than other rates.

    Args:
        function: Maps a NumPy array of times to an array of rates, in events per unit time. Calls
            raise `ValueError` if a rate lies outside [0, `bound`].
        bound: A positive upper bound on `function`. A tighter bound makes sampling faster.
        antiderivative: An antiderivative of `function`, for exact likelihoods. Without it they use
            Gauss-Legendre quadrature.

    Raises:
        ValueError: If `bound` is not finite and positive.

    Examples:
        >>> import numpy as np, ppfkit
        >>> rate = ppfkit.RateFunction(lambda t: 2 + np.sin(t), 3, lambda t: 2 * t - np.cos(t))
        >>> events = ppfkit.read_events([[np.pi]], start=0)
        >>> ppfkit.Poisson(rate).compensator(events).round(3).tolist()  # 2 pi + 2
        [8.283]
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        bound: float,
        antiderivative: Callable[[np.ndarray], Any] | None = None,
    ) -> None:
        self.function, self.antiderivative = function, antiderivative
        self.bound = float(require_non_negative("bound", bound, allow_zero=False))

    @override
    def __call__(self, t: np.ndarray) -> np.ndarray:
        try:
            rates = np.broadcast_to(np.asarray(self.function(t), dtype=np.float64), np.shape(t))
        except (TypeError, ValueError) as error:
            raise TypeError(
                "the rate function must map a NumPy array of times to an array of rates; wrap a "
                f"scalar function in np.vectorize ({error})"
            ) from error
        if len(invalid_indices := np.flatnonzero(~((rates >= 0) & (rates <= self.bound)))):
            index = invalid_indices[0]
            raise ValueError(
                f"the rate is {rates.flat[index]:g} at time {np.ravel(t)[index]:g}, which is not "
                f"between 0 and its bound of {self.bound:g}"
            )
        return rates

    @override
    def integrate(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        if self.antiderivative is not None:
            return self.antiderivative(high) - self.antiderivative(low)
        if not len(low):
            return np.zeros(0)
        # Composite Gauss-Legendre quadrature, with knots at every limit and on a fine uniform grid.
        knots = np.unique(np.concatenate([low, high, np.linspace(low.min(), high.max(), 1 << 16)]))
        nodes, weights = np.polynomial.legendre.leggauss(4)
        half_widths = np.diff(knots) / 2
        weighted_sums = sum(
            weight * self(knots[1:] + half_widths * (node - 1))
            for node, weight in zip(nodes, weights, strict=True)
        )
        integrals = np.concatenate([[0], np.cumsum(weighted_sums * half_widths)])
        return integrals[np.searchsorted(knots, high)] - integrals[np.searchsorted(knots, low)]

    @override
    def compute_bounds(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(low)), np.full(len(low), self.bound)


def make_rate(rate: Any, bound: float | None = None) -> Rate:
    """Convert a number, or a function with its `bound`, to a `Rate`. A `Rate` is unchanged."""
    if isinstance(rate, Rate):
        return rate
    if not callable(rate):
        return Constant(rate)
    if bound is None:
        raise ValueError(
            "a rate function needs a bound: pass bound=, or use RateFunction(f, bound)"
        )
    return RateFunction(rate, bound)

"""Baseline forecasts of each sequence's event count: its historical rate, and BG/NBD."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

import ppfkit

# On a log with no churn, the maximum likelihood is at a = 0 or b = infinity.
_LOG_PARAMETER_BOUNDS = (-10, 10)


def compute_historical_rates(events: ppfkit.Events) -> np.ndarray:
    """Divide each sequence's event count by its age, adding one mean gap for its first event."""
    now = np.fmax(events.ends, events.last_times)  # The end is NaN if there is no window.
    return events.lengths / (now - events.first_times + np.nanmean(events.gaps))


class BgNbd(NamedTuple):
    """The BG/NBD model of Fader, Hardie and Lee (2005).

    Each sequence is a Poisson process whose rate is Gamma(r, alpha). After each event but the
    first, it stops with a probability that is Beta(a, b). Every method takes `events` whose
    observation windows have an end.
    """

    r: float
    alpha: float
    a: float
    b: float

    @classmethod
    def fit(cls, events: ppfkit.Events) -> "BgNbd":
        def compute_loss(log_parameters: np.ndarray) -> float:
            model = cls(*np.exp(log_parameters))
            return -np.logaddexp(*model.compute_joint_log_likelihoods(events)).mean()

        initial = np.log([1, np.nanmean(events.gaps), 1, 2])
        result = optimize.minimize(
            compute_loss, initial, bounds=[_LOG_PARAMETER_BOUNDS] * 4, jac="3-point", tol=1e-12
        )
        return cls(*np.exp(result.x).tolist())

    def compute_joint_log_likelihoods(self, events: ppfkit.Events) -> np.ndarray:
        """Return [2, sequence]: log P(events, active at the end) and log P(events, stopped)."""
        (r, alpha, a, b), x = self, events.lengths - 1
        durations = np.array([events.ends, events.last_times]) - events.first_times
        log_rate_terms = special.gammaln(r + x) - special.gammaln(r) + r * np.log(alpha)
        log_churn_terms = np.array(
            [special.betaln(a, b + x), np.where(x, special.betaln(a + 1, b + (x - 1)), -np.inf)]
        ) - special.betaln(a, b)
        return log_rate_terms + log_churn_terms - (r + x) * np.log(alpha + durations)

    def forecast(self, events: ppfkit.Events, horizon: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each sequence's probability of an event within `horizon`, and expected count."""
        (r, alpha, a, b), x = self, events.lengths - 1
        active_probabilities = special.softmax(self.compute_joint_log_likelihoods(events), 0)[0]
        z = horizon / (alpha + events.ends - events.first_times + horizon)
        c = a + b + x - 1
        # Euler's transformation of (1 - z)^(r + x) 2F1(r + x, b + x; c; z), whose second factor
        # overflows for a large x.
        series = (1 - z) ** (a - 1) * special.hyp2f1(a + b - 1 - r, a - 1, c, z)
        return (
            active_probabilities * (1 - (1 - z) ** (r + x)),
            active_probabilities * c / (a - 1) * (1 - series),
        )

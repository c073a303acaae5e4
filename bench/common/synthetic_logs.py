"""Synthetic event logs whose true continuations can be sampled."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy import stats

from bench.common.synthetic_distributions import is_in_office_hours

Array = np.ndarray
Distribution = Any  # a frozen distribution of scipy.stats

START_DATE = np.datetime64("2024-01-01T00:00:00")  # a Monday
_SECONDS_PER_DAY = 86400
_HAWKES_BRANCHING_RATIO, _HAWKES_BACKGROUND_RATE, _HAWKES_DECAY = 0.8, 0.2, 0.2
_CHURN_PROBABILITY = 0.15  # that an event is a customer's last
_EVENTS_PER_TICKET = 5
_OFF_HOURS_RATE = 0.004  # relative to office hours, which then hold 98.7% of the events


class History(NamedTuple):
    """The state of each sequence, which determines its continuation in every process here."""

    first_times: Array
    last_times: Array
    event_counts: Array
    excitation: Array  # just after the last event; each event adds one, which then decays
    rates: Array  # latent draws from `Process.rate_distribution`, or ones

    @property
    def end_time(self) -> float:
        """The latest time in the log, at which a default forecast starts."""
        return float(self.last_times.max())

    def select(self, indices: Array) -> "History":
        return History(*(field[indices] for field in self))


# Maps (rng, history, now) to the time of each sequence's next event, or infinity, conditional on
# no event between the last one and `now`.
NextTimeSampler = Callable[[Generator, History, Array], Array]


def _sample_poisson(rng: Generator, history: History, now: Array) -> Array:
    return now + rng.exponential(size=len(now)) / history.rates


def _sample_hawkes(rng: Generator, history: History, now: Array) -> Array:
    """Return the earlier of the next immigrant and the next offspring."""
    decay = np.exp(-_HAWKES_DECAY * (now - history.last_times))
    expected_offspring = _HAWKES_BRANCHING_RATIO * history.excitation * decay
    immigrant, offspring = rng.exponential(size=(2, len(now)))
    with np.errstate(divide="ignore"):
        offspring_delay = -np.log((1 - offspring / expected_offspring).clip(0)) / _HAWKES_DECAY
    return now + np.minimum(immigrant / _HAWKES_BACKGROUND_RATE, offspring_delay)


def _build_renewal_sampler(gaps: Distribution) -> NextTimeSampler:
    def sample_renewal(rng: Generator, history: History, now: Array) -> Array:
        survival = gaps.sf(now - history.last_times) * np.exp(-rng.exponential(size=len(now)))
        return history.last_times + gaps.isf(survival)

    return sample_renewal


def _build_weibull_sampler(shape: float) -> NextTimeSampler:
    """Build a renewal process with a mean gap of one."""
    return _build_renewal_sampler(stats.weibull_min(shape, scale=1 / math.gamma(1 + 1 / shape)))


def _sample_churn(rng: Generator, history: History, now: Array) -> Array:
    survival = np.exp(history.last_times - now)
    posterior = _CHURN_PROBABILITY / (_CHURN_PROBABILITY + (1 - _CHURN_PROBABILITY) * survival)
    return np.where(rng.random(len(now)) < posterior, np.inf, _sample_poisson(rng, history, now))


def _sample_tickets(rng: Generator, history: History, now: Array) -> Array:
    is_open = history.event_counts < _EVENTS_PER_TICKET
    return np.where(is_open, _sample_poisson(rng, history, now), np.inf)


def build_inhomogeneous_sampler(rates: Array, period: float) -> NextTimeSampler:
    """Build a Poisson process whose rate is `rates[i]` in the ith equal part of each period."""
    edges = np.linspace(0, period, len(rates) + 1)
    compensators = np.append(0, (rates * np.diff(edges)).cumsum())

    def sample_inhomogeneous(rng: Generator, history: History, now: Array) -> Array:
        """Add an exponential gap in operational time, and map the sum back to calendar time."""
        arrival = _sample_poisson(rng, history, np.interp(now % period, edges, compensators))
        period_count, remainder = np.divmod(arrival, compensators[-1])
        return (now // period + period_count) * period + np.interp(remainder, compensators, edges)

    return sample_inhomogeneous


def _build_office_hours_sampler() -> NextTimeSampler:
    rates = np.where(is_in_office_hours((np.arange(7 * 24) + 0.5) / 24), 1, _OFF_HOURS_RATE)
    return build_inhomogeneous_sampler(rates / rates.mean(), period=7)


class Process(NamedTuple):
    sample_next_times: NextTimeSampler
    staggered: bool = False  # Sequences start at any time before the cutoff, not within [0, 1).
    fixed_count: bool = False  # The cutoff is each sequence's event count, not a time.
    dated: bool = False  # The log has datetimes, and a unit of time is a day from START_DATE.
    rate_distribution: Distribution | None = None  # of the Poisson rate across sequences
    has_initial_event: bool = True  # If false, the process runs from time 0 to its first event.

    def sample_continuation(
        self, rng: Generator, history: History, now: Array, end: Array, max_event_count: float
    ) -> tuple[Array, Array, History]:
        """Continue each sequence from `now`, until `end` or `max_event_count` events in total.

        Returns each new event's sequence index and time, and the updated history.
        """
        history, active = History(*map(np.copy, history)), np.arange(len(now))
        sequence_indices, times = [], []
        while len(active):
            now = self.sample_next_times(rng, history.select(active), now)
            is_accepted = (now <= end[active]) & (history.event_counts[active] < max_event_count)
            active, now = active[is_accepted], now[is_accepted]
            gaps = now - history.last_times[active]
            history.excitation[active] *= np.exp(-_HAWKES_DECAY * gaps)
            history.excitation[active] += 1
            history.event_counts[active] += 1
            history.last_times[active] = now
            sequence_indices.append(active)
            times.append(now)
        return np.concatenate(sequence_indices), np.concatenate(times), history

    def sample_log(
        self, sequence_count: int, cutoff: float, seed: int
    ) -> tuple[pl.DataFrame, History]:
        """Sample a log as it would be exported: ids and times, with no observation window.

        A sequence with no event by `cutoff` is omitted. The ids are indices into the history.
        """
        rng = np.random.default_rng(seed)
        zeros, ones = np.zeros(sequence_count), np.ones(sequence_count)
        rates = self.rate_distribution.rvs(sequence_count, rng) if self.rate_distribution else ones
        first_times = (
            rng.uniform(0, cutoff if self.staggered else 1, sequence_count)
            if self.has_initial_event
            else self.sample_next_times(rng, History(zeros, zeros, zeros, zeros, rates), zeros)
        )
        end, max_event_count = (math.inf, cutoff) if self.fixed_count else (cutoff, math.inf)
        history = History(first_times, first_times, ones, ones, rates).select(first_times <= end)
        first_times = history.first_times
        ids, times, history = self.sample_continuation(
            rng, history, first_times, np.full(len(first_times), end), max_event_count
        )
        ids, times = np.append(np.arange(len(first_times)), ids), np.append(first_times, times)
        seconds = (times * _SECONDS_PER_DAY).astype("timedelta64[s]")
        timestamps = (START_DATE + seconds).astype("datetime64[us]") if self.dated else times
        return pl.DataFrame({"id": ids, "time": timestamps}), history


def _build_mixed_poisson_process(rate_distribution: Distribution) -> Process:
    return Process(_sample_poisson, rate_distribution=rate_distribution)


# The gap distributions of renewal processes in which every sequence has a next event.
HEAVY_TAILED_GAPS = {
    "Lomax(0.8)": stats.lomax(0.8),
    "Lomax(1.5)": stats.lomax(1.5),
    "log-normal(2)": stats.lognorm(2),
    "Weibull(0.4)": stats.weibull_min(0.4),
}
# The general-purpose processes. Each mean gap is about one.
BASIC_PROCESSES = {
    "Poisson": Process(_sample_poisson),
    "Hawkes": Process(_sample_hawkes),
    "regular renewal": Process(_build_weibull_sampler(2.5)),
    "bursty renewal": Process(_build_weibull_sampler(0.6)),
    "mixed rates": _build_mixed_poisson_process(stats.gamma(3, scale=1 / 3)),
    "churn": Process(_sample_churn, staggered=True),
    "office hours": Process(_build_office_hours_sampler(), dated=True),
    "late joiners": Process(_sample_poisson, staggered=True),
    "fixed counts": Process(_sample_poisson, fixed_count=True),
    "five steps": Process(_sample_tickets, staggered=True),
}
PROCESSES = {
    **BASIC_PROCESSES,
    "Gamma(2) rates": _build_mixed_poisson_process(stats.gamma(2, scale=1 / 2)),
    "log-normal rates": _build_mixed_poisson_process(  # with a mean of one
        stats.lognorm(1.5, scale=math.exp(-(1.5**2) / 2))
    ),
    "rates from 5 to 15": _build_mixed_poisson_process(stats.uniform(5, 10)),
    **{name: Process(_build_renewal_sampler(gaps)) for name, gaps in HEAVY_TAILED_GAPS.items()},
}

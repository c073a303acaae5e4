"""Poisson sequences that share a rate in calendar time: intervals of the total, and trends."""

import itertools
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from scipy import special

from bench.accuracy.backtest.runner import compute_interval, fit_log, run_cases, sample_counts
from bench.common.reporting import format_number, format_table
from bench.common.synthetic_logs import Process, build_inhomogeneous_sampler

INITIAL_RATE, SPAN, HORIZON = 0.2, 100, 20  # per day, and in days
DRIFTS = {"stationary": 0.0, "random walk": 0.25}  # standard deviation of log(level) over a span
TREND_FACTORS = {"triples": 3.0, "falls to a third": 1 / 3}  # over a span
_TRAJECTORY_COUNT = 200  # per sequence
_STEP = 0.1  # The level is constant within steps of this many days.
_STEP_MIDPOINTS = np.arange(_STEP / 2, SPAN + HORIZON, _STEP)


class IntervalResult(NamedTuple):
    """The 90% interval of the total count within `HORIZON`, against one realized continuation."""

    is_covered: bool
    relative_width: float  # the width over the mean forecast
    relative_error: float  # of the mean forecast


class TrendResult(NamedTuple):
    """Expected counts per sequence within `HORIZON`."""

    forecast: float
    truth: float
    current_rate_held: float


def _build_process(levels: np.ndarray, staggered: bool) -> Process:
    sampler = build_inhomogeneous_sampler(INITIAL_RATE * levels, SPAN + HORIZON)
    return Process(sampler, staggered=staggered, has_initial_event=staggered)


def build_drifting_process(drift: float, seed: int) -> Process:
    """Sample a geometric random walk of the level, and build the process that follows it."""
    increments = np.random.default_rng([seed, 2]).normal(size=len(_STEP_MIDPOINTS))
    return _build_process(np.exp(drift * np.sqrt(_STEP / SPAN) * increments.cumsum()), False)


def build_trending_process(factor: float, staggered: bool) -> Process:
    return _build_process(factor ** (_STEP_MIDPOINTS / SPAN), staggered)


def compute_trend_counts(factor: float, now: float) -> tuple[float, float]:
    """Return the expected count within `HORIZON` after `now`, and that at the rate of `now`."""
    count_at_current_rate = HORIZON * INITIAL_RATE * factor ** (now / SPAN)
    mean_growth = special.exprel(np.log(factor) * HORIZON / SPAN)
    return float(count_at_current_rate * mean_growth), count_at_current_rate


def measure_interval(drift: float, sequence_count: int, seed: int) -> IntervalResult:
    process = build_drifting_process(drift, seed)
    log, history = process.sample_log(sequence_count, SPAN, seed)
    totals = sample_counts(*fit_log(log, seed), _TRAJECTORY_COUNT, HORIZON, seed).sum(0)
    now = np.full(len(history.last_times), history.end_time)
    rng = np.random.default_rng([seed, 1])
    outcome = len(process.sample_continuation(rng, history, now, now + HORIZON, np.inf)[0])
    (low, high), mean = compute_interval(totals), float(totals.mean())
    return IntervalResult(low <= outcome <= high, (high - low) / mean, mean / outcome - 1)


def measure_trend(factor: float, staggered: bool, sequence_count: int, seed: int) -> TrendResult:
    log, history = build_trending_process(factor, staggered).sample_log(sequence_count, SPAN, seed)
    counts = sample_counts(*fit_log(log, seed), _TRAJECTORY_COUNT, HORIZON, seed)
    return TrendResult(float(counts.mean()), *compute_trend_counts(factor, history.end_time))


def build_interval_section(
    executor: Executor, sequence_count: int = 300, log_count: int = 40
) -> list[str]:
    cases = [(drift, sequence_count) for drift in DRIFTS.values()]
    runs = run_cases(executor, measure_interval, cases, log_count)
    rows = []
    for name, (_, results) in zip(DRIFTS, runs, strict=True):
        is_covered, widths, errors = np.transpose(results)
        coverage = f"{is_covered.mean():.1%} ({is_covered.sum():.0f} of {log_count})"
        rows.append([name, coverage, f"{widths.mean():.1%}", f"{np.mean(errors**2) ** 0.5:.1%}"])
    return [
        "## The 90% interval of the total",
        f"Each log has {sequence_count:,} Poisson sequences over {SPAN} days, at a shared rate "
        f"that starts at {INITIAL_RATE} a day. The random walk of its logarithm has a standard "
        f"deviation of {DRIFTS['random walk']} over that span. The total of the next {HORIZON} "
        "days is compared with one realized continuation.",
        format_table(["Level", "Coverage", "Mean relative width", "RMS relative error"], rows),
    ]


def build_trend_section(
    executor: Executor, sequence_count: int = 300, log_count: int = 3
) -> list[str]:
    labels = itertools.product(TREND_FACTORS, ("simultaneous", "staggered"))
    cases = list(itertools.product(TREND_FACTORS.values(), (False, True), [sequence_count]))
    runs = run_cases(executor, measure_trend, cases, log_count)
    rows = []
    for label, (_, results) in zip(labels, runs, strict=True):
        forecasts, *references = np.transpose(results)
        means = (format_number(counts.mean()) for counts in references)
        rows.append([*label, *means, ", ".join(map(format_number, forecasts))])
    return [
        f"## Trends: the count per sequence in the next {HORIZON} days",
        f"Each log has {sequence_count:,} Poisson sequences, at a shared rate that starts at "
        f"{INITIAL_RATE} a day and changes exponentially over {SPAN} days.",
        format_table(
            ["Rate", "Starts", "Truth", "Current rate held", "Forecast in each log"], rows
        ),
    ]

"""Expected counts where each sequence is a Poisson process with a rate of its own."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from scipy import special

from bench.accuracy.backtest.baselines import BgNbd, compute_historical_rates
from bench.accuracy.backtest.runner import fit_log, run_cases, sample_counts
from bench.common.reporting import format_number, format_table
from bench.common.synthetic_logs import PROCESSES, Distribution, History

SPAN, LONG_SEQUENCE_SPAN = 20, 100
HORIZONS = {"Gamma(2) rates": 3 * SPAN, "log-normal rates": SPAN}
MAX_SHORT_SEQUENCE_LENGTH = 3
_TRAJECTORY_COUNT = 20  # per sequence
_QUADRATURE_NODE_COUNT, _QUADRATURE_TAIL_PROBABILITY = 2000, 1e-9


class MeanCounts(NamedTuple):
    """Expected counts per sequence within the horizon, averaged over a group of sequences."""

    truth: float
    forecast: float
    bg_nbd: float


class UnequalRatesResult(NamedTuple):
    all_sequences: MeanCounts
    short_sequences: MeanCounts  # with at most MAX_SHORT_SEQUENCE_LENGTH events


class LongSequenceResult(NamedTuple):
    """Each sequence's expected count one span ahead, against its latent rate times the span."""

    relative_error: float  # root mean square
    slope: float  # of the least-squares line of the forecast on the truth
    baseline_relative_error: float
    baseline_slope: float


def compute_posterior_mean_rates(prior: Distribution, history: History) -> np.ndarray:
    """Return E[rate | the sequence's events], by quadrature over the logarithm of the rate."""
    tail = _QUADRATURE_TAIL_PROBABILITY
    rates = np.geomspace(prior.ppf(tail), prior.isf(tail), _QUADRATURE_NODE_COUNT)
    # The first event has no likelihood term, and the Jacobian of log(rate) replaces it.
    log_weights = (
        prior.logpdf(rates)
        + np.outer(history.event_counts, np.log(rates))
        - np.outer(history.end_time - history.first_times, rates)
    )
    return special.softmax(log_weights, 1) @ rates


def measure_unequal_rates(name: str, sequence_count: int, seed: int) -> UnequalRatesResult:
    process, horizon = PROCESSES[name], HORIZONS[name]
    log, history = process.sample_log(sequence_count, SPAN, seed)
    model, events = fit_log(log, seed)
    expected_counts = np.array(
        [
            horizon * compute_posterior_mean_rates(process.rate_distribution, history)[events.ids],
            sample_counts(model, events, _TRAJECTORY_COUNT, horizon, seed).mean(1),
            BgNbd.fit(events).forecast(events, horizon)[1],
        ]
    )
    is_short = events.lengths <= MAX_SHORT_SEQUENCE_LENGTH
    return UnequalRatesResult(
        MeanCounts(*expected_counts.mean(1).tolist()),
        MeanCounts(*expected_counts[:, is_short].mean(1).tolist()),
    )


def measure_long_sequences(sequence_count: int, seed: int) -> LongSequenceResult:
    span = LONG_SEQUENCE_SPAN
    log, history = PROCESSES["rates from 5 to 15"].sample_log(sequence_count, span, seed)
    model, events = fit_log(log, seed)
    truth = span * history.rates[events.ids]

    def compute_error_and_slope(counts: np.ndarray) -> tuple[float, float]:
        relative_error = np.sqrt(np.mean((counts / truth - 1) ** 2))
        return float(relative_error), float(np.polyfit(truth, counts, 1)[0])

    forecast = sample_counts(model, events, _TRAJECTORY_COUNT, span, seed).mean(1)
    baseline = span * compute_historical_rates(events)
    return LongSequenceResult(
        *compute_error_and_slope(forecast), *compute_error_and_slope(baseline)
    )


def build_section(executor: Executor, sequence_count: int = 2000, log_count: int = 2) -> list[str]:
    cases = [(name, sequence_count) for name in HORIZONS]
    groups = "all", f"1 to {MAX_SHORT_SEQUENCE_LENGTH} events"
    rows = []
    for (name, _), results in run_cases(executor, measure_unequal_rates, cases, log_count):
        for group, counts in zip(groups, np.transpose(results, (1, 2, 0)), strict=True):
            errors = (f"{max(row / counts[0] - 1, key=abs):+.1%}" for row in counts[1:])
            rows.append([name, HORIZONS[name], group, *map(format_number, counts.mean(1)), *errors])
    header = [
        *("Process", "Horizon", "Sequences", "Truth", "Forecast", "BG/NBD"),
        *("Largest error", "BG/NBD's largest error"),
    ]
    return [
        "## Unequal rates: the expected count per sequence",
        f"Means over {log_count} logs of {sequence_count:,} sequences, with a span of {SPAN} and a "
        "mean rate of one. The truth is the posterior mean under the true distribution of rates.",
        format_table(header, rows),
    ]


def build_long_sequence_section(
    executor: Executor, sequence_count: int = 80, log_count: int = 2
) -> list[str]:
    [(_, results)] = run_cases(executor, measure_long_sequences, [(sequence_count,)], log_count)
    rows = [[seed, *map(format, result, (".1%", ".2f") * 2)] for seed, result in enumerate(results)]
    header = ["Seed", "Relative error", "Slope", "Baseline's relative error", "Baseline's slope"]
    return [
        "## Long sequences: each one's count a span ahead",
        f"Each log has {sequence_count:,} sequences with rates from 5 to 15, over a span of "
        f"{LONG_SEQUENCE_SPAN}. The error is a root mean square, and the slope is that of the "
        "forecast on the truth.",
        format_table(header, rows),
    ]

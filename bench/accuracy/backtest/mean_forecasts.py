"""The mean forecast over a synthetic log's sequences, against the true process's continuations."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

import ppfkit
from bench.accuracy.backtest.baselines import compute_historical_rates
from bench.accuracy.backtest.runner import fit_log, run_cases
from bench.common.reporting import format_table
from bench.common.synthetic_distributions import is_in_office_hours
from bench.common.synthetic_logs import BASIC_PROCESSES, PROCESSES, START_DATE, History
from ppfkit.data.io.write import build_event_table
from ppfkit.data.units import parse_duration

CUTOFFS = (20, 45)  # in mean gaps
MAX_PROBABILITY_ERROR, MAX_COUNT_ERROR = 0.05, 0.10  # relative
_MODEL_TRAJECTORY_COUNT, _TRUE_TRAJECTORY_COUNT = 10, 50  # per sequence


class ForecastSummary(NamedTuple):
    """Means over the sequences, each of shape [horizon]."""

    event_probability: np.ndarray  # of at least one event
    event_count: np.ndarray

    def compute_relative_errors(self, truth: "ForecastSummary") -> np.ndarray:
        """Return the signed errors of both fields, of shape [2, horizon]."""
        return np.array(self) / np.array(truth) - 1


class BacktestResult(NamedTuple):
    forecast: ForecastSummary
    baseline: ForecastSummary
    truth: ForecastSummary
    trajectories: ppfkit.Events


def _count_within_horizons(delays: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(delays), horizons, "right")


def _simulate_truth(
    name: str, history: History, horizons: np.ndarray, seed: int
) -> ForecastSummary:
    process, last_times = PROCESSES[name], history.last_times
    now = last_times if process.fixed_count else np.full(len(last_times), history.end_time)
    now = now.repeat(_TRUE_TRAJECTORY_COUNT)
    history = History(*(field.repeat(_TRUE_TRAJECTORY_COUNT) for field in history))
    sequence_indices, times, _ = process.sample_continuation(
        np.random.default_rng([seed, 1]), history, now, now + horizons.max(), np.inf
    )
    delays = times - now[sequence_indices]
    first_delays = delays[np.unique(sequence_indices, return_index=True)[1]]
    return ForecastSummary(
        _count_within_horizons(first_delays, horizons) / len(now),
        _count_within_horizons(delays, horizons) / len(now),
    )


def run_synthetic_backtest(
    name: str, sequence_count: int, cutoff: int, horizons: Sequence[float], seed: int
) -> BacktestResult:
    """Fit a log of `PROCESSES[name]` and forecast it. `cutoff` and `horizons` are in mean gaps."""
    process, durations = PROCESSES[name], np.array(horizons, float)
    log, history = process.sample_log(sequence_count, cutoff, seed)
    model, events = fit_log(log, seed)
    unit = parse_duration("1 day", events.time_unit) if process.dated else 1.0
    tables = (ppfkit.forecast(model, events, horizon=unit * duration) for duration in durations)
    probabilities = np.array([table["p_within_horizon"].to_numpy().mean() for table in tables])
    max_horizon = unit * durations.max()
    trajectories = ppfkit.sample_futures(
        model, events, _MODEL_TRAJECTORY_COUNT, horizon=max_horizon, seed=seed, progress=False
    )
    delays = (trajectories.times - trajectories.starts[trajectories.sequence_indices]) / unit
    counts = _count_within_horizons(delays, durations) / len(trajectories)

    baseline_counts = unit * compute_historical_rates(events) * durations[:, None]
    return BacktestResult(
        ForecastSummary(probabilities, counts),
        ForecastSummary(-np.expm1(-baseline_counts).mean(1), baseline_counts.mean(1)),
        _simulate_truth(name, history, durations, seed),
        trajectories,
    )


def compute_office_hours_fraction(trajectories: ppfkit.Events) -> float:
    timestamps = build_event_table(trajectories)["time"].to_numpy()
    return float(is_in_office_hours((timestamps - START_DATE) / np.timedelta64(1, "D")).mean())


def _format_largest_error(errors: np.ndarray, bound: float | None = None) -> str:
    error = errors.flat[np.abs(errors).argmax()]
    return f"**{error:+.1%}**" if bound and abs(error) > bound else f"{error:+.1%}"


def build_section(executor: Executor, sequence_count: int = 2000, log_count: int = 2) -> list[str]:
    cases = [
        (name, sequence_count, cutoff, (1, 5, cutoff, 3 * cutoff))
        for name, cutoff in itertools.product(BASIC_PROCESSES, CUTOFFS)
    ]
    rows, notes = [], []
    for (name, _, cutoff, _), results in run_cases(
        executor, run_synthetic_backtest, cases, log_count
    ):
        probability_errors, count_errors = np.stack(
            [result.forecast.compute_relative_errors(result.truth) for result in results], 2
        )
        baseline_errors = np.stack(
            [result.baseline.compute_relative_errors(result.truth) for result in results], 2
        )
        cells = (
            _format_largest_error(probability_errors, MAX_PROBABILITY_ERROR),
            *(_format_largest_error(errors, MAX_COUNT_ERROR) for errors in count_errors),
            *map(_format_largest_error, baseline_errors),
        )
        rows.append([name, cutoff, *cells])
        if PROCESSES[name].dated:
            fraction = min(compute_office_hours_fraction(result.trajectories) for result in results)
            notes.append(
                f"With a cutoff of {cutoff} days, {fraction:.1%} of sampled events are in office "
                "hours."
            )
    header = [
        *("Process", "Span", "Probability"),
        *(f"Count in {horizon}" for horizon in ("1 gap", "5 gaps", "1 span", "3 spans")),
        *("Baseline's probability", "Baseline's count"),
    ]
    return [
        "## Synthetic processes: relative error of the forecast",
        f"The largest error over {log_count} logs of {sequence_count:,} sequences and, for the "
        "probability of an event, over the four horizons. Bold marks an error above "
        f"{MAX_PROBABILITY_ERROR:.0%} for a probability or {MAX_COUNT_ERROR:.0%} for a count.",
        format_table(header, rows),
        " ".join(notes),
    ]

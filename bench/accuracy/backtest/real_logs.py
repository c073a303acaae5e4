"""Forecasts of the totals of real logs with marks, at several cutoffs."""

from concurrent.futures import Executor
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import ppfkit
from bench.accuracy.backtest.baselines import compute_historical_rates
from bench.accuracy.backtest.runner import (
    compute_interval,
    count_events_by_sequence,
    fit_log,
    run_cases,
    sample_counts,
)
from bench.common import datasets
from bench.common.reporting import format_number, format_table
from ppfkit.data.io.write import build_event_table
from ppfkit.data.units import parse_duration

REAL_LOGS = {  # the horizon and the cutoff dates of each
    "helpdesk": (timedelta(30), ("2011-03-01", "2011-09-01", "2012-03-01")),
    "usgs": (timedelta(3), ("2020-02-08", "2020-02-14", "2020-02-20")),
}
_TRAJECTORY_COUNT = 400  # per sequence


class Total(NamedTuple):
    outcome: int
    forecast: float
    interval: tuple[int, int]
    baseline: float


class RealLogResult(NamedTuple):
    sequence_count: int
    active_sequences: Total  # those with an event within the horizon
    events: Total
    brier_score: float
    baseline_brier_score: float


def _summarize_total(outcomes: np.ndarray, samples: np.ndarray, baseline: np.ndarray) -> Total:
    totals = samples.sum(0)
    return Total(
        int(outcomes.sum()), float(totals.mean()), compute_interval(totals), float(baseline.sum())
    )


def measure_real_log(name: str, cutoff: str, data_directory: Path, seed: int) -> RealLogResult:
    """Backtest a log of `REAL_LOGS` on its events before the ISO date `cutoff`."""
    log = build_event_table(datasets.read_dataset(name, data_directory))
    truncated = log.filter(pl.col("time").dt.date() < date.fromisoformat(cutoff))
    now, horizon = truncated.select(pl.max("time")).item(), REAL_LOGS[name][0]
    model, events = fit_log(truncated, seed)
    held_out = log.filter(pl.col("time").is_between(now, now + horizon, "right"))
    counts = count_events_by_sequence(held_out, events)
    probabilities = ppfkit.forecast(model, events, horizon=horizon)["p_within_horizon"].to_numpy()
    sampled_counts = sample_counts(model, events, _TRAJECTORY_COUNT, horizon, seed)
    rates = compute_historical_rates(events)
    baseline_counts = rates * parse_duration(horizon, events.time_unit)
    baseline_probabilities = -np.expm1(-baseline_counts)
    return RealLogResult(
        len(events),
        _summarize_total(counts > 0, sampled_counts > 0, baseline_probabilities),
        _summarize_total(counts, sampled_counts, baseline_counts),
        *(float(np.mean((p - (counts > 0)) ** 2)) for p in (probabilities, baseline_probabilities)),
    )


def _format_total(total: Total) -> list[str]:
    low, high = total.interval
    forecast = f"{format_number(total.forecast)} ({low:,} to {high:,})"
    return [f"{total.outcome:,}", forecast, format_number(total.baseline)]


def build_section(executor: Executor, data_directory: Path) -> list[str]:
    cases = [
        (name, cutoff, data_directory)
        for name, (_, cutoffs) in REAL_LOGS.items()
        for cutoff in cutoffs
    ]
    rows = [
        [
            *(name, cutoff, REAL_LOGS[name][0].days, f"{result.sequence_count:,}"),
            *_format_total(result.active_sequences),
            *_format_total(result.events),
            *(f"{result.brier_score:.4f}", f"{result.baseline_brier_score:.4f}"),
        ]
        for (name, cutoff, _), (result,) in run_cases(executor, measure_real_log, cases, 1)
    ]
    header = [
        *("Log", "Cutoff", "Horizon in days", "Sequences"),
        *("Active sequences", "Forecast", "Baseline"),
        *("Events", "Forecast", "Baseline"),
        *("Brier score", "Baseline's Brier score"),
    ]
    return [
        "## Real logs: the outcome, and the forecast with its 90% interval",
        format_table(header, rows),
    ]

"""Each customer's purchase count in two retail logs, beside BG/NBD."""

from concurrent.futures import Executor
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import ppfkit
from bench.accuracy.backtest.baselines import BgNbd
from bench.accuracy.backtest.runner import (
    count_events_by_sequence,
    fit_log,
    run_cases,
    sample_counts,
)
from bench.common import datasets
from bench.common.reporting import format_number, format_table
from ppfkit.data.io.write import build_event_table

CUTOFF = date(2006, 12, 31)  # inclusive
HORIZON_DAYS = {"grocery": 52 * 7, "apparel": 39 * 7}
_TRAJECTORY_COUNT = 400  # per customer


class PurchaseSummary(NamedTuple):
    count_rmse: float  # over the customers
    purchase_count: float
    returning_customer_count: float


class PurchaseResult(NamedTuple):
    forecast: PurchaseSummary
    bg_nbd: PurchaseSummary
    outcome: PurchaseSummary


def measure_purchases(name: str, data_directory: Path, seed: int) -> PurchaseResult:
    """Backtest a log of `HORIZON_DAYS`, counting at most one purchase per customer and day."""
    table = build_event_table(datasets.read_dataset(name, data_directory))
    log = table.select("id", pl.col("time").dt.date()).unique(maintain_order=True)
    horizon = HORIZON_DAYS[name]
    model, events = fit_log(log.filter(pl.col("time") <= CUTOFF), seed)
    is_held_out = pl.col("time").is_between(CUTOFF, CUTOFF + timedelta(horizon), "right")
    true_counts = count_events_by_sequence(log.filter(is_held_out), events)

    def summarize_forecast(probabilities: np.ndarray, counts: np.ndarray) -> PurchaseSummary:
        rmse = np.sqrt(np.mean((counts - true_counts) ** 2))
        return PurchaseSummary(float(rmse), float(counts.sum()), float(probabilities.sum()))

    return PurchaseResult(
        summarize_forecast(
            ppfkit.forecast(model, events, horizon=horizon)["p_within_horizon"].to_numpy(),
            sample_counts(model, events, _TRAJECTORY_COUNT, horizon, seed).mean(1),
        ),
        summarize_forecast(*BgNbd.fit(events).forecast(events, horizon)),
        summarize_forecast(true_counts > 0, true_counts),
    )


def build_section(executor: Executor, data_directory: Path, seed_count: int = 3) -> list[str]:
    cases = [(name, data_directory) for name in HORIZON_DAYS]
    rows = []
    for (name, _), results in run_cases(executor, measure_purchases, cases, seed_count):
        summaries = {
            "Outcome": results[0].outcome,
            "BG/NBD": results[0].bg_nbd,
            **{f"ppfkit, seed {seed}": result.forecast for seed, result in enumerate(results)},
        }
        rows += [
            [name, HORIZON_DAYS[name] // 7, source, *map(format_number, totals), f"{rmse:.3f}"]
            for source, (rmse, *totals) in summaries.items()
        ]
    header = ["Log", "Horizon in weeks", "Source", "Purchases", "Returning customers", "Count RMSE"]
    return [
        "## Purchase logs, beside BG/NBD",
        f"Each log is truncated after {CUTOFF}, and has at most one purchase per customer and day. "
        "The RMSE is over the customers.",
        format_table(header, rows),
    ]

"""Truncate event logs, fit with default options, and compare the forecasts with the truth.

Each module has the measurements of one topic, and the functions that tabulate them. A
measurement takes its seed last, and can be called on its own.
"""

from bench.accuracy.backtest.mean_forecasts import (
    MAX_COUNT_ERROR,
    MAX_PROBABILITY_ERROR,
    compute_office_hours_fraction,
    run_synthetic_backtest,
)

__all__ = [
    "MAX_COUNT_ERROR",
    "MAX_PROBABILITY_ERROR",
    "compute_office_hours_fraction",
    "run_synthetic_backtest",
]

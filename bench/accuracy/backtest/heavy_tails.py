"""Heavy-tailed gaps with no churn: forecasts after a long censored interval, and cure fractions."""

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

import ppfkit
from bench.accuracy.backtest.runner import fit_log, run_cases
from bench.common.reporting import format_table
from bench.common.synthetic_logs import HEAVY_TAILED_GAPS, PROCESSES

SPAN, MIN_ELAPSED_TIME = 100, 40


class TailForecast(NamedTuple):
    """Means of P(event within `SPAN`), over the sequences censored for over `MIN_ELAPSED_TIME`."""

    forecast: float
    truth: float
    sequence_count: int


def compute_true_probabilities(name: str, elapsed_times: np.ndarray) -> np.ndarray:
    gaps = HEAVY_TAILED_GAPS[name]
    return 1 - gaps.sf(elapsed_times + SPAN) / gaps.sf(elapsed_times)


def measure_tail_forecast(name: str, sequence_count: int, seed: int) -> TailForecast:
    log, history = PROCESSES[name].sample_log(sequence_count, SPAN, seed)
    model, events = fit_log(log, seed)
    table = ppfkit.forecast(model, events, horizon=SPAN)
    elapsed_times = history.end_time - history.last_times[table["id"].to_numpy()]
    is_selected = elapsed_times > MIN_ELAPSED_TIME
    return TailForecast(
        float(table["p_within_horizon"].to_numpy()[is_selected].mean()),
        float(compute_true_probabilities(name, elapsed_times[is_selected]).mean()),
        int(is_selected.sum()),
    )


def has_cure_fraction(name: str, sequence_count: int, seed: int) -> bool:
    """Test whether calibration on the training split, as in `fit`, adds a cure fraction."""
    log, _ = PROCESSES[name].sample_log(sequence_count, SPAN, seed)
    model = ppfkit.PPF()
    model.calibrate(ppfkit.read_events(log).split()[0])
    return model.never is not None


def build_section(executor: Executor, sequence_count: int = 400, log_count: int = 4) -> list[str]:
    cases = [(name, sequence_count) for name in HEAVY_TAILED_GAPS]
    rows = []
    for (name, _), results in run_cases(executor, measure_tail_forecast, cases, log_count):
        forecasts, truths, counts = np.transpose(results)
        rows.append(
            [
                name,
                f"{counts.mean():.0f}",
                f"{truths.mean():.2f}",
                ", ".join(f"{forecast:.2f}" for forecast in forecasts),
                f"{max(forecasts - truths, key=abs):+.2f}",
            ]
        )
    header = ["Gaps", "Sequences per log", "Truth", "Forecast in each log", "Largest error"]
    return [
        "## Heavy tails with no churn",
        f"The probability of an event within {SPAN}, for the sequences with no event in the last "
        f"{MIN_ELAPSED_TIME}. There are {log_count} logs of {sequence_count:,} sequences over a "
        f"span of {SPAN}, and each gap distribution has a scale of one.",
        format_table(header, rows),
    ]


def build_cure_fraction_section(
    executor: Executor, sequence_count: int = 400, log_count: int = 100
) -> list[str]:
    cases = [(name, sequence_count) for name in (*HEAVY_TAILED_GAPS, "churn")]
    rows = [
        [name, "no" if name in HEAVY_TAILED_GAPS else "yes", f"{sum(results)} of {log_count}"]
        for (name, _), results in run_cases(executor, has_cure_fraction, cases, log_count)
    ]
    return [
        "## Logs that get a cure fraction",
        f"The decision of `model.calibrate` on logs of {sequence_count:,} sequences over a span of "
        f"{SPAN}.",
        format_table(["Process", "Sequences stop", "Logs with a cure fraction"], rows),
    ]

"""Synthetic event logs, and a quick fit, for the tests of reading and windows."""

import numpy as np
import polars as pl

import ppfkit

START_DATE = np.datetime64("2024-01-01", "us")  # a Monday


def make_poisson_log(seed=0, sequence_count=300, rate=0.2, span=100):
    """Return ids and numeric times, sorted by time."""
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, span, rng.poisson(sequence_count * rate * span)))
    return pl.DataFrame({"id": rng.integers(sequence_count, size=len(times)), "time": times})


def convert_to_datetimes(log, unit="s"):
    """Read the times as days from `START_DATE`, and round them down to `unit`."""
    offsets = (log["time"].to_numpy() * 86400).astype("timedelta64[s]").astype(f"m8[{unit}]")
    return log.with_columns(time=START_DATE + offsets)


def append_rows(log, sequence_id, times):
    return pl.concat([log, pl.DataFrame({"id": sequence_id, "time": times}, log.schema)])


def fit_quickly(events, model="app-lstm", **options):
    return ppfkit.fit(events, model, **{"epochs": 1, "hidden": 4, "progress": False} | options)

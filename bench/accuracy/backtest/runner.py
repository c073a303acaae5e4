"""The default fit and forecast that every measurement uses, and its repetition over seeds."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import polars as pl

import ppfkit
from ppfkit.models.base import Model


def fit_log(log: pl.DataFrame, seed: int) -> tuple[Model, ppfkit.Events]:
    events = ppfkit.read_events(log)
    return ppfkit.fit(events, seed=seed, device="cpu", progress=False), events


def sample_counts(
    model: Model, events: ppfkit.Events, trajectory_count: int, horizon: Any, seed: int
) -> np.ndarray:
    """Sample the event counts within `horizon`, of shape [sequence, trajectory]."""
    trajectories = ppfkit.sample_futures(
        model, events, trajectory_count, horizon=horizon, seed=seed, progress=False
    )
    return trajectories.lengths.reshape(len(events), trajectory_count)


def count_events_by_sequence(log: pl.DataFrame, events: ppfkit.Events) -> np.ndarray:
    """Count the rows of `log` that have each id of `events`."""
    table = pl.DataFrame({"id": events.ids}).join(
        log.group_by("id").len(), "id", "left", maintain_order="left"
    )
    return table["len"].fill_null(0).cast(pl.Int64).to_numpy()


def compute_interval(totals: np.ndarray) -> tuple[int, int]:
    """Return the central 90% interval of sampled totals."""
    low, high = np.quantile(totals, [0.05, 0.95], method="inverted_cdf")
    return int(low), int(high)


def run_cases[Case: tuple[Any, ...], Result](
    executor: Executor, measure: Callable[..., Result], cases: Sequence[Case], seed_count: int
) -> Iterator[tuple[Case, tuple[Result, ...]]]:
    """Yield each case with the results of `measure(*case, seed)` for the seeds from zero."""
    calls = [(*case, seed) for case in cases for seed in range(seed_count)]
    results = executor.map(measure, *zip(*calls, strict=True))
    return zip(cases, itertools.batched(results, seed_count), strict=True)

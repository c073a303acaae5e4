"""Duplicate rows, which equal another row in every column.

Coarse times give some by chance, scattered through the data. An export that was appended twice, or
two that overlap, give a run of consecutive rows that are all repeated equally often.
"""

import math

import numpy as np
import polars as pl

DUPLICATE_POLICIES = ("keep", "drop")

# Larger data is tested on this many evenly spaced blocks of sorted rows.
_BLOCK_COUNT = 256
_BLOCK_SIZE = 256
_COPY_COUNTS = (2, 3)  # Their multiples are found too.
_MIN_RUN_FRACTION = 0.005  # Of the distinct rows. A shorter run changes no estimate.
_MIN_LOG_ODDS = 12.0  # Against a run of that length anywhere in the data by chance.


def _select_comparable_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.select(pl.exclude(pl.Object))


def find_first_copies(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows that equal no earlier row."""
    return _select_comparable_columns(frame).to_struct().is_first_distinct()


def _sample_tie_groups(times: np.ndarray) -> np.ndarray:
    """Return ascending indices of `times` that include all or none of each group of ties."""
    if len(times) <= 2 * _BLOCK_COUNT * _BLOCK_SIZE:
        return np.arange(len(times))
    starts = np.linspace(1, len(times) - _BLOCK_SIZE, _BLOCK_COUNT).astype(np.int64)
    indices = starts[:, None] + np.arange(_BLOCK_SIZE)
    groups = (times[indices] != times[indices - 1]).cumsum(1)
    return indices[(groups > 0) & (groups < groups[:, -1:])]


def _find_improbable_run(is_repeated: np.ndarray, copy_count: int) -> slice | None:
    """Return the longest run of True, if the fraction of True outside it makes it improbable."""
    edges = np.flatnonzero(np.diff(is_repeated, prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return None
    start, stop = edges[np.diff(edges).argmax()]
    length, row_count = stop - start, len(is_repeated)
    # Where rows often coincide, 1 in `copy_count` has a multiple of that count by chance.
    probability = max(1 / copy_count, (is_repeated.sum() - length + 1) / (row_count - length + 2))
    log_odds = -length * math.log(probability) - math.log(row_count - length + 1)
    is_improbable = log_odds > _MIN_LOG_ODDS and length >= _MIN_RUN_FRACTION * row_count
    return slice(start, stop) if is_improbable else None


def find_repeated_rows(
    frame: pl.DataFrame, times: np.ndarray, row_indices: np.ndarray | None
) -> np.ndarray | None:
    """Return two equal rows of `frame` from a run in which every row is repeated, or None.

    `times` is sorted by sequence and time, and `row_indices` has the row of each, or is None if
    `frame` is sorted too.
    """
    indices = _sample_tie_groups(times)
    if not (np.diff(times[indices]) == 0).any():
        return None
    rows = indices if row_indices is None else row_indices[indices]
    hashes = _select_comparable_columns(frame)[rows].hash_rows().to_numpy()
    _, positions, counts = np.unique(hashes, return_index=True, return_counts=True)
    # Exports overlap in a range of ids or in a range of times.
    for order in np.argsort(positions), np.argsort(times[indices[positions]], kind="stable"):
        for copy_count in _COPY_COUNTS:
            if run := _find_improbable_run(counts[order] % copy_count == 0, copy_count):
                return np.sort(rows[hashes == hashes[positions[order[run][0]]]])[:2]
    return None

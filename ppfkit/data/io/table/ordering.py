"""A stable sort of a table's rows, by sequence and then by time.

It sorts packed integer keys with NumPy, because Polars' `sort(maintain_order=True)` takes about
three times the CPU time on ten million shuffled rows (1.8 s against 0.6 s, with Polars 2.2).
"""

from typing import Any

import numpy as np
import polars as pl

from ppfkit.data.events import concatenate_ranges


def _find_descents(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return a mask of the adjacent pairs of rows, within one group, whose time decreases."""
    return (times[1:] < times[:-1]) & (groups[1:] == groups[:-1])


def sort_rows(sequence_indices: np.ndarray, times: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the index that sorts the rows (a slice if they are sorted), and the sorted times.

    A time may be NaN only in a sequence of one row.
    """
    is_grouped = not (sequence_indices[1:] < sequence_indices[:-1]).any()
    if is_grouped and not _find_descents(sequence_indices, times).any():
        return slice(None), times
    # Each int64 key packs the sequence index, the quantized time and the row index.
    row_bit_count = len(times).bit_length()
    time_bit_count = min(63 - row_bit_count - int(sequence_indices.max()).bit_length(), 50)
    keys = np.left_shift(sequence_indices, time_bit_count, dtype=np.int64)
    min_time, max_time = np.fmin.reduce(times), np.fmax.reduce(times)
    if max_time / 2 > min_time / 2:
        scaled_times = times / 2 - min_time / 2  # A difference of halves cannot overflow.
        scaled_times /= max_time / 2 - min_time / 2
        scaled_times *= 2.0**time_bit_count - 1
        np.fmax(scaled_times, 0, out=scaled_times)
        np.add(keys, scaled_times, out=keys, dtype=np.int64, casting="unsafe")
    keys <<= row_bit_count
    keys |= np.arange(len(times))
    keys.sort()
    order = keys & ((1 << row_bit_count) - 1)
    times = times.take(order)
    keys >>= row_bit_count
    # Rows with equal quantized times may still be out of order, and are sorted by exact time.
    if (is_descent := _find_descents(keys, times)).any():
        unsorted_keys = np.unique(keys[1:][is_descent])
        starts, ends = (np.searchsorted(keys, unsorted_keys, side) for side in ("left", "right"))
        indices = concatenate_ranges(starts, ends - starts)
        rows = pl.DataFrame({"key": keys[indices], "time": times[indices], "row": order[indices]})
        _, times[indices], order[indices] = rows.sort("key", "time", "row")
    return order, times

"""Detection of outlier rows: a few that lie beyond a long silence of all sequences together.

The default window ends at the latest time, so one mistyped or placeholder date would extend every
other sequence's censored interval. One at the start would give its own sequence a gap that
dominates the fitted tail.
"""

import math
from typing import NamedTuple

import numpy as np

from ppfkit.data.events import Events

# Smaller data is not tested: a long silence in it may be an ordinary gap of one sequence.
_MIN_SEQUENCE_COUNT = 20
_MIN_EVENT_COUNT = 100

# Larger data is pooled from a sample, and from all events beyond this rank of it at either end.
_SAMPLE_SIZE = 1 << 16
_TAIL_RANK = 64

# The bulk is the pooled times without this fraction at either end, where outliers may lie.
_TAIL_FRACTION = 0.05
_MIN_TAIL_SIZE = 3
# Outliers are few beside the sequences, and beside the events that their silence lacks. Otherwise
# they are the zero that all sequences share, or ordinary traffic after an outage.
_MAX_RELATIVE_OUTLIER_COUNT = 0.25

# Of a silence to the longest in the bulk. A weekend is 4 times as long as a night after 9 to 5.
_MIN_SILENCE_RATIO = 4.5
# With gaps of tail index 1, one of the last k of n is r times the longest other with probability
# k / (n r). The ratio is raised until that is this small.
_FALSE_ALARM_RATE = 1e-3
_MIN_DWINDLING_SLOWDOWN = 2.0  # A stationary log's is below 1.5.
_LOCAL_SPAN_SIZE = 16  # The number of consecutive pooled gaps that measure the local event rate.


class Outliers(NamedTuple):
    """The result of the test at one end of the data."""

    indices: np.ndarray  # Into `Events.times`, from the innermost outlier to the outermost.
    boundary: float  # The outermost time that is not an outlier's.
    max_silence: float  # The longest silence beyond `boundary` that the data makes plausible.


def _pool_times(times: np.ndarray) -> np.ndarray:
    """Return the sorted distinct times: all those near the ends, and a sample of the others."""
    if len(times) > 2 * _SAMPLE_SIZE:
        sample = np.sort(times[np.random.default_rng(0).integers(len(times), size=_SAMPLE_SIZE)])
        is_in_tail = (times < sample[_TAIL_RANK]) | (times > sample[-_TAIL_RANK])
        times = np.append(sample, times[is_in_tail])
    return np.unique(times)


def _compute_slowdowns(times: np.ndarray, tail_size: int) -> np.ndarray:
    """Return how much the rate has fallen before the last k `times`, for k up to `tail_size`.

    It is the larger of two: the last few gaps against the slowest such stretch in the later half of
    the bulk, and the last quarter of the times against the quarter before.
    """
    last_indices = len(times) - 1 - np.arange(tail_size + 1)
    size = min(_LOCAL_SPAN_SIZE, len(times) // 2 - tail_size)
    spans = times[size:] - times[:-size]
    max_bulk_span = spans[len(spans) // 2 - 1 : len(spans) - tail_size].max()
    middle, third_quartile = times[last_indices // 2], times[(3 * last_indices + 3) // 4]
    coarse_ratios = (times[last_indices] - third_quartile) / (third_quartile - middle)
    return np.maximum(spans[last_indices - size] / max_bulk_span, coarse_ratios).clip(1)


def _compute_max_silences(times: np.ndarray, slowdowns: np.ndarray, event_count: int) -> np.ndarray:
    """Return the longest plausible gap before the last k pooled `times`, for k from 0."""
    tail_size = len(slowdowns) - 1
    gaps, bulk = np.diff(times), times[tail_size:-tail_size]
    step = gaps.min()  # On a grid, a gap of one step has no empty cell.
    bulk_silence = max(
        np.diff(bulk).max() - step,
        (bulk[-1] - bulk[0]) * math.log(event_count) / event_count,  # As in a Poisson process.
        step / len(gaps),  # A few occupied cells say little about whether one may be empty.
    )
    outlier_counts = np.arange(tail_size + 1).clip(1)
    ratios = np.maximum(_MIN_SILENCE_RATIO, outlier_counts / len(gaps) / _FALSE_ALARM_RATE)
    # A log that dwindles has no abrupt end. The square allows for a decay by a power law.
    return step + ratios * slowdowns**2 * bulk_silence


def _find_longest_gap(events: Events, low: float, high: float) -> float:
    """Return the longest gap of one sequence that lies between the times `low` and `high`."""
    is_inside = (events.times <= high) & (events.times - events.gaps >= low)
    return float(events.gaps[is_inside].max(initial=0))


def _are_few(events: Events, indices: np.ndarray, missing_count: float) -> bool:
    """Return whether the events at `indices`, after a silence that lacks so many, are few."""
    sequence_count = len(np.unique(np.searchsorted(events.offsets, indices, "right")))
    return len(indices) <= _MIN_TAIL_SIZE or (
        len(indices) <= _MAX_RELATIVE_OUTLIER_COUNT * missing_count
        and len(indices) <= _TAIL_FRACTION * len(events.times)
        and sequence_count <= max(_MAX_RELATIVE_OUTLIER_COUNT * len(events), 1)
    )


@np.errstate(over="ignore", invalid="ignore")
def find_outliers(events: Events, role: str) -> Outliers:
    """Test the `role` ("start" or "end") of the data, which must have at least one event."""
    sign, event_count = (1 if role == "end" else -1), len(events.times)
    times = sign * _pool_times(events.times)[::sign]  # The tested end is last.
    no_indices = np.empty(0, np.int64)
    tail_size = min(max(_MIN_TAIL_SIZE, int(_TAIL_FRACTION * len(times))), len(times) // 4)
    if not tail_size or (len(events) < _MIN_SEQUENCE_COUNT and event_count < _MIN_EVENT_COUNT):
        return Outliers(no_indices, sign * times[-1], math.inf)
    slowdowns = _compute_slowdowns(times, tail_size)
    max_silences = _compute_max_silences(times, slowdowns, event_count)
    silences = np.diff(times[-tail_size - 1 :], append=times[-1])[::-1]
    event_rate = event_count / (times[-tail_size - 1] - times[tail_size])
    for k in np.flatnonzero(silences > max_silences)[::-1]:
        boundary = sign * times[-k - 1]
        # Once a log has dwindled, a pooled silence may be one gap of its last active sequence.
        if slowdowns[k] > _MIN_DWINDLING_SLOWDOWN:
            longest_gap = _find_longest_gap(events, *sorted([sign * times[tail_size], boundary]))
            if silences[k] < _MIN_SILENCE_RATIO * longest_gap:
                continue
        indices = np.flatnonzero(sign * events.times > sign * boundary)
        if _are_few(events, indices, event_rate * silences[k]):
            order = np.argsort(sign * events.times[indices], kind="stable")
            return Outliers(indices[order], boundary, max_silences[k])
    return Outliers(no_indices, sign * times[-1], max_silences[0])

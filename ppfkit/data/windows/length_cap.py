"""Detection of a length cap: an export that kept only each sequence's first events.

A capped sequence was not observed after its last event, so it has no censored interval. A process
that finishes after a fixed number of steps has the same lengths, but there the silence is data.
Marks separate the two if finished sequences end in a mark of their own. Nothing else does for
certain, so the other rules are priors, and where they disagree the data is ambiguous.
"""

import math
from typing import NamedTuple

import numpy as np

from ppfkit.data.events import Events, concatenate_ranges

# Rows that were added or deleted leave this many sequences above or below the cap.
_MAX_LONGER_COUNT = 2
_MAX_SHORTER_FRACTION = 0.02
_MIN_FULL_COUNT = 6  # With fewer sequences at one length, only exactly equal lengths are a cap.

# The excess of sequences at the cap over those at each of the lengths just below it.
_NEIGHBOR_COUNT = 5
_MIN_EXCESS_RATIO = 2
_MIN_LOG_ODDS = 9.0
# In mean gaps. Sequences that are silent for less were active until the latest time.
_MIN_MEAN_SILENCE = 1.5

_MIN_TERMINAL_FRACTION = (
    0.8  # Of a mark's events that are last, and of last events with such marks.
)
_MARK_SAMPLE_SIZE = 1 << 18  # In events.
_MIN_RECENT_COUNT = 2  # Of sequences that began too recently to reach the cap.
_MAX_RECENT_AGE = 2.0  # In median durations of the sequences that reached it.
MIN_TYPICAL_CAP = 10  # Processes tend to have fewer steps, and exports a multiple of this.


class LengthCap(NamedTuple):
    length: int
    is_universal: bool = False  # Whether it stopped every sequence, even the few that are shorter.
    is_ambiguous: bool = False  # Whether the sequences may equally have finished.


def _has_excess(length_counts: np.ndarray, length: int) -> bool:
    """Test the count at `length` against a distribution that is flat or falls towards it."""
    count, neighbors = length_counts[length], length_counts[1:length][-_NEIGHBOR_COUNT:]
    total, expected_fraction = count + neighbors.sum(), 1 / (len(neighbors) + 1)
    if count <= _MIN_EXCESS_RATIO * neighbors[-1] or count <= expected_fraction * total:
        return False
    pairs = (count, expected_fraction), (total - count, 1 - expected_fraction)
    return sum(n * math.log(n / (p * total)) for n, p in pairs if n) > _MIN_LOG_ODDS


def _has_terminal_marks(events: Events, is_full: np.ndarray) -> bool:
    """Return whether the full sequences end in marks that they rarely have earlier."""
    indices = np.flatnonzero(is_full)[:: len(events.times) // _MARK_SAMPLE_SIZE + 1]
    starts, lengths = events.offsets[indices], events.lengths[indices]
    last_marks = events.marks[starts + lengths - 1]
    mark_counts = np.bincount(events.marks[concatenate_ranges(starts, lengths)])
    last_counts = np.bincount(last_marks, minlength=len(mark_counts))
    is_terminal = last_counts > _MIN_TERMINAL_FRACTION * mark_counts
    return bool(is_terminal[last_marks].mean() > _MIN_TERMINAL_FRACTION)


def _classify_length(events: Events, length: int, latest_times: np.ndarray) -> LengthCap | None:
    is_full = events.lengths >= length
    last_times = np.minimum(events.last_times, latest_times)
    durations = (last_times - events.first_times)[is_full].clip(0)
    mean_silence = (latest_times - last_times)[is_full].mean()
    has_stopped = mean_silence > _MIN_MEAN_SILENCE * durations.mean() / (length - 1)
    if has_stopped and _has_terminal_marks(events, is_full):
        return None
    ages = latest_times - events.first_times
    # The second bound excludes the slow sequences of a cohort that began together.
    max_recent_age = min(_MAX_RECENT_AGE * np.median(durations), np.nanmax(ages) / 2)
    recent_count = (ages[~is_full] < max_recent_age).sum()
    has_arrivals = recent_count >= _MIN_RECENT_COUNT
    is_short = length < MIN_TYPICAL_CAP
    if not has_arrivals and (~is_full).sum() <= max(1, _MAX_SHORTER_FRACTION * len(events)):
        return LengthCap(length, True, is_ambiguous=bool(has_stopped and is_short and recent_count))
    if not has_stopped or (is_short and has_arrivals):
        return None
    is_round = length > MIN_TYPICAL_CAP and length % MIN_TYPICAL_CAP == 0
    return LengthCap(length, is_ambiguous=bool(is_short or (has_arrivals and not is_round)))


def find_length_cap(events: Events, latest_times: np.ndarray) -> LengthCap | None:
    """Return the cap, if there may be one. `latest_times` is by sequence, without outliers."""
    length_counts = np.bincount(events.lengths)
    lengths = np.flatnonzero(length_counts)
    longer_counts = len(events) - length_counts[lengths].cumsum()
    length = int(lengths[longer_counts <= _MAX_LONGER_COUNT][0])
    is_frequent = length > 1 and length_counts[length] >= _MIN_FULL_COUNT
    if is_frequent and (len(lengths) == 1 or _has_excess(length_counts, length)):
        return _classify_length(events, length, latest_times)
    return LengthCap(length, is_universal=True) if len(lengths) == 1 else None

"""The split of each sequence that `fit` saw, and the rule that recognizes it (see docs/data.md)."""

from typing import NamedTuple

import numpy as np

from ppfkit.data.events import Events, compute_offsets, concatenate_ranges
from ppfkit.data.splits import NO_POSITION, hash_ids

_EDGE_POSITIONS = np.array([0, 1, 3, 7])  # Of sampled events, counted from each end of a sequence.
_SAMPLE_STRIDE = 20  # Of the other sampled events.
_MISS_PENALTY = 3  # A hit scores 1. Also the limit of a sequence's vote on its file.
_TIE_COUNT_RTOL = 0.1  # On a dense grid every time occurs, and only the number of ties differs.
_TIME_RTOL = 1e-12  # Times from another file are rounded relative to another calendar offset.
_MAX_ROWS_PER_ID = 16  # Ids may repeat, and their hashes collide.
_MIN_UNIQUE_SPAN_CELLS = 1e4  # Times that span more grid cells identify a sequence without its id.
_CHUNK_SIZE = 1 << 14


def _search_segments(
    values: np.ndarray, offsets: np.ndarray, segments: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Count the `values` below each key in its segment, whose `values` are ascending."""
    counts = np.zeros(len(keys), np.int64)
    for start in range(0, len(keys), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        starts, stops = offsets[segments[chunk]], offsets[segments[chunk] + 1]
        for bit in reversed(range(int((stops - starts).max()).bit_length())):
            indices = starts + counts[chunk] + ((1 << bit) - 1)
            is_below = (values.take(indices, mode="clip") < keys[chunk]) & (indices < stops)
            counts[chunk] += is_below * (1 << bit)
    return counts


def _locate_times(events: Events, sequences: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
    """Return the number of events in `sequences` before the calendar `times`, and up to them."""
    tolerances, times = _TIME_RTOL * abs(times), times - events.calendar_offset
    limits = times - tolerances, np.nextafter(times + tolerances, np.inf)
    return [_search_segments(events.times, events.offsets, sequences, limit) for limit in limits]


class SplitRecord(NamedTuple):
    """A row for each sequence in each call of `fit`, with a sample of its distinct event times.

    Attributes:
        fit_offsets: The first row of each call, followed by the row count, shape [fit + 1].
        id_hashes: The hash of the sequence's id, ascending within a call, shape [row].
        split_bounds: The result of `Events.compute_split_bounds`, shape [row, 3].
        sample_offsets: The first sample of each row, followed by the sample count, shape [row + 1].
        times: The calendar time, shape [sample]. Each split's last event is sampled.
        positions: The number of earlier events in the sequence, shape [sample].
        tie_counts: The number of events at that time, shape [sample]. It is 0 in a record of
            format 2, which identifies events by position instead of by time.
    """

    fit_offsets: np.ndarray = np.zeros(1, np.int64)
    id_hashes: np.ndarray = np.empty(0, np.uint64)
    split_bounds: np.ndarray = np.empty((0, 3), np.int64)
    sample_offsets: np.ndarray = np.zeros(1, np.int64)
    times: np.ndarray = np.empty(0)
    positions: np.ndarray = np.empty(0, np.int32)
    tie_counts: np.ndarray = np.empty(0, np.int32)

    def add_sequences(self, events: Events, split_bounds: np.ndarray) -> "SplitRecord":
        """Return this record extended by the non-empty sequences of one call of `fit`."""
        id_hashes = hash_ids(events.ids)
        order = np.argsort(id_hashes, kind="stable")
        order = order[events.lengths[order] > 0]
        events, bounds, lengths = events[order], split_bounds[order], events.lengths[order, None]
        is_sampled = np.arange(len(events.times)) % _SAMPLE_STRIDE == 0
        for positions in _EDGE_POSITIONS, lengths - 1 - _EDGE_POSITIONS, bounds - 1:
            is_sampled[events.offsets[:-1, None] + np.clip(positions, 0, lengths - 1)] = True
        rows = events.sequence_indices[is_sampled]
        times = events.calendar_offset + events.times[is_sampled]
        lower, upper = _locate_times(events, rows, times)
        is_distinct = np.diff(events.offsets[rows] + lower, prepend=-1) > 0
        stops = len(self.times) + np.bincount(rows[is_distinct]).cumsum()
        samples = (column[is_distinct] for column in (times, lower, upper - lower))
        addition = self.fit_offsets[-1:] + len(events), id_hashes[order], bounds, stops, *samples
        columns = zip(self, addition, strict=True)
        return SplitRecord(*(np.concatenate([old, new], dtype=old.dtype) for old, new in columns))

    def _find_samples(self, rows: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the index of each row's last sample whose position is below `stops`."""
        counts = _search_segments(self.positions, self.sample_offsets, rows, stops)
        return self.sample_offsets[rows] + counts - 1

    def _score_pairs(
        self, events: Events, sequences: np.ndarray, rows: np.ndarray, fit_start: float
    ) -> np.ndarray:
        """Return the hits, minus the penalized misses, of each row's samples in its sequence."""
        counts = self.sample_offsets[rows + 1] - self.sample_offsets[rows]
        samples = concatenate_ranges(self.sample_offsets[rows], counts)
        firsts, owners = compute_offsets(counts)[:-1], np.repeat(sequences, counts)
        lower, upper = _locate_times(events, owners, self.times[samples])
        tie_counts, lengths = self.tie_counts[samples], events.lengths[owners]
        if not tie_counts.all():  # Format 2 requires each sample at its recorded position.
            positions = self.positions[samples]
            is_hit = (lower <= positions) & (positions < upper) | (positions >= lengths.clip(1))
            return np.where(np.logical_and.reduceat(is_hit, firsts), np.inf, -np.inf)
        # Rows may be missing, so fewer ties are neutral. A final tie may be truncated or extended.
        excess = (upper - lower) / tie_counts - 1
        is_hit = (upper > lower) & ((excess >= -_TIE_COUNT_RTOL) | (upper == lengths))
        is_miss = excess > _TIE_COUNT_RTOL
        is_miss[firsts + counts - 1] = False
        is_miss |= (lower == upper) & (lower > 0) & (lower < lengths)
        # `fit` would have seen a first event between `fit_start` and the first sample.
        starts_later = _locate_times(events, sequences, np.full(len(rows), fit_start))[1] == 0
        is_miss[firsts] |= starts_later & (lower[firsts] > 0)
        return np.add.reduceat(np.where(is_miss, -_MISS_PENALTY, is_hit), firsts)

    def _pair_by_time(self, events: Events, fit_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair sequences with rows by one time, since a list's ids are indices, which may shift."""
        position = _EDGE_POSITIONS[-1]
        rows = fit_rows[self.split_bounds[fit_rows, -1] > position + 1]
        sequences = np.flatnonzero((events.lengths > position) & (len(rows) > 0))
        firsts, times = (events.times[events.offsets[sequences] + i] for i in (0, position))
        is_unique = times - firsts > _MIN_UNIQUE_SPAN_CELLS * (events.resolution or 0)
        times = events.calendar_offset + times[is_unique]
        keys = self.times[self._find_samples(rows, np.full(len(rows), position + 1))]
        order = np.argsort(keys)
        indices = np.searchsorted(keys[order], times - _TIME_RTOL * abs(times))
        return sequences[is_unique], rows[order.take(indices, mode="clip")]

    def _match_sequences(self, events: Events, fit_rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the sequences that one call of `fit` saw, and the row of each in `fit_rows`."""
        best_rows, scores = np.zeros(len(events), np.int64), np.full(len(events), -np.inf)
        fit_start = self.times[self.sample_offsets[fit_rows]].min(initial=np.inf)

        def keep_best_rows(sequences: np.ndarray, rows: np.ndarray, min_score: float) -> None:
            pending = np.flatnonzero(scores[sequences] < _MISS_PENALTY)
            for chunk in np.array_split(pending, len(pending) // _CHUNK_SIZE + 1):
                new_scores = self._score_pairs(events, sequences[chunk], rows[chunk], fit_start)
                is_better = (new_scores > scores[sequences[chunk]]) & (new_scores >= min_score)
                scores[sequences[chunk[is_better]]] = new_scores[is_better]
                best_rows[sequences[chunk[is_better]]] = rows[chunk[is_better]]

        id_hashes, row_hashes = hash_ids(events.ids), self.id_hashes[fit_rows]
        starts, stops = (row_hashes.searchsorted(id_hashes, side) for side in ("left", "right"))
        for offset in range(min((stops - starts).max(initial=0), _MAX_ROWS_PER_ID)):
            sequences = np.flatnonzero(starts + offset < stops)
            keep_best_rows(sequences, fit_rows[starts[sequences] + offset], -np.inf)
        votes = scores[np.isfinite(scores)].clip(-_MISS_PENALTY, _MISS_PENALTY)
        has_splits = events.splits is not None or events.split_positions is not None
        is_same_data = votes.sum() >= 0 if votes.any() else not has_splits
        keep_best_rows(*self._pair_by_time(events, fit_rows), _MISS_PENALTY)
        sequences = np.flatnonzero(scores >= _MISS_PENALTY * (-2 if is_same_data else 1))
        return sequences, best_rows[sequences]

    def _translate_bounds(
        self, events: Events, sequences: np.ndarray, rows: np.ndarray, bounds: np.ndarray
    ) -> np.ndarray:
        """Convert `bounds`, which count the events of `rows`, to count the steps of `sequences`."""
        samples = self._find_samples(rows, bounds)
        lower, upper = _locate_times(events, sequences, self.times[samples])
        # If a sequence stops short of a boundary, its censored interval does too.
        upper += upper == events.lengths[sequences]
        translated = np.minimum(lower + bounds - self.positions[samples], upper)
        return np.where((bounds > 0) & (self.tie_counts[samples] > 0), translated, bounds)

    def count_seen_events(self, events: Events) -> int:
        """Return the number of scored events that were in a training or validation split."""
        is_seen = np.zeros(len(events.times), bool)
        for fit_rows in map(np.arange, self.fit_offsets, self.fit_offsets[1:]):
            sequences, rows = self._match_sequences(events, fit_rows)
            bounds = np.minimum(self.split_bounds[rows, 1], self.split_bounds[rows, 2] - 1)
            starts = _locate_times(events, sequences, self.times[self.sample_offsets[rows]])[0]
            stops = self._translate_bounds(events, sequences, rows, bounds)
            counts = (np.minimum(stops, events.lengths[sequences]) - starts).clip(0)
            is_seen[concatenate_ranges(events.offsets[sequences] + starts, counts)] = True
        return int(is_seen[events.scored].sum())

    def get_split_bounds(self, events: Events) -> np.ndarray:
        """Return each sequence's latest recorded bounds, or the default ones if it has none."""
        result = np.full((len(events), 3), -1)
        for fit_rows in map(np.arange, self.fit_offsets, self.fit_offsets[1:]):
            sequences, rows = self._match_sequences(events, fit_rows)
            bounds = self.split_bounds[rows]
            is_last = bounds == bounds[:, -1:]
            for column in bounds.T[:2]:
                column[:] = self._translate_bounds(events, sequences, rows, column)
            bounds[is_last] = NO_POSITION  # Appended events join the last split.
            result[sequences] = np.maximum(result[sequences], bounds)
        if (result < 0).any():
            result = np.where(result < 0, events.compute_split_bounds(), result)
        return np.minimum(result, events.lengths[:, None] + 1)

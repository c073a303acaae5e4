"""`Events`, the container that readers and simulators return and that models take.

Importing this module needs only NumPy.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppfkit import legacy_formats

from .resolution import MIN_COARSER_GRID_RATIO, find_resolution
from .splits import NO_POSITION, SPLIT_FRACTIONS, assign_splits, compute_split_keys
from .units import SECONDS_PER_UNIT

_CALENDAR_ORIGIN = datetime(1970, 1, 5)  # A Monday, so that weekly periods start on Mondays.
CALENDAR_ORIGIN_UNIX_TIME = _CALENDAR_ORIGIN.replace(tzinfo=UTC).timestamp()
_HASH_FREQUENCY = 1e3  # High, so that close times get unrelated hashes.
_MIN_SEQUENCES_FOR_ID_SPLIT = 10  # With fewer, each sequence is split in time.
_PER_SEQUENCE_FIELDS = ("ids", "starts", "ends", "splits", "split_positions", "conditioning_counts")


class BoundarySource(enum.StrEnum):
    """The source of an observation window's start or end. Reports show the values."""

    DATA = "the data's own"
    USER = "stated"
    LATEST_TIME = "the latest time"
    UNKNOWN = "none"
    DISABLED = "none, as asked"
    EQUAL_LENGTHS = "none, as the lengths are equal"
    LENGTH_CAP = "none where a length cap applies"
    EASYTPP = "none, as in EasyTPP"


class InferredEnd(NamedTuple):
    """What a whole file showed about its default end, for a model to revise. Subsets keep it.

    Attributes:
        bounds: The range in which each window's end may lie, shape [sequence, 2]: from the latest
            time in its file to the cutoff of `Events.until`, or infinity.
        has_equal_lengths: Whether all sequences of the file have one length.
        bulk_end: The latest time that is not an outlier's.
        max_silence: The longest plausible time without any event, after `bulk_end`.
        cap: The length at which a count seems to have stopped sequences, or None.
        is_cap_certain: Whether `cap` is too long and too frequent to be a coincidence.
        outlier_error: The message to raise if outlier rows make the end ambiguous, else None.
        cap_error: The same if sequences may either have been capped or have finished.
        is_revised: Whether a model has set the ends, and has kept the outliers from moving them.
    """

    bounds: np.ndarray
    has_equal_lengths: bool = False
    bulk_end: float = math.nan
    max_silence: float = math.inf
    cap: int | None = None
    is_cap_certain: bool = False
    outlier_error: str | None = None
    cap_error: str | None = None
    is_revised: bool = False

    @property
    def is_cut(self) -> bool:
        """Whether `Events.until` has cut the windows."""
        return bool(np.isfinite(self.bounds[:, 1]).any())

    def validate(self) -> None:
        """Raise `ValueError` if the end is ambiguous."""
        if error := self.outlier_error or self.cap_error:
            raise ValueError(error)


class ReadRecord(NamedTuple):
    """How `read_events` was called, so that a model can apply the options that were left out."""

    options: dict[str, Any]  # The arguments that were passed. An array is recorded as True.
    column_names: tuple[str, ...] = ()  # All that the source table has.
    duplicates_error: str | None = None  # The message to raise if rows seem to be duplicated.


# Reads a source again with more (option, value) pairs. It returns None if the source has changed.
Rereader = Callable[[tuple[tuple[str, Any], ...]], "Events | None"]


class Oracle(Protocol):
    """The process that generated simulated data."""

    def sequence_log_likelihoods(self, events: "Events") -> np.ndarray:
        """Return the true log-likelihood of each sequence, shape [sequence]."""


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` over all pairs."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def compute_offsets(lengths: Any) -> np.ndarray:
    """Return the `len(lengths) + 1` boundaries of consecutive segments with these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Events:
    """An immutable set of event sequences, with optional marks and observation windows.

    Get one from `ppfkit.read_events` or from a simulator. The sequences are stored end to end:
    sequence `i` is `times[offsets[i] : offsets[i + 1]]`. `len(events)` is the number of sequences,
    and `events[index]` selects sequences as NumPy indexing does.

    The observation window decides which terms a likelihood has. A first event is scored only if
    its window's start is known. If the end is known, the interval from the last event to the end
    is scored as a right-censored gap (inter-event time).

    Attributes:
        times: The float64 event times in `time_unit`, ascending within a sequence, shape [event].
        offsets: The index in `times` at which each sequence starts, followed by `len(times)`,
            shape [sequence + 1].
        marks: Each event's index into `mark_names`, shape [event]. All zero for unmarked events.
        ids: Each sequence's identifier, shape [sequence].
        starts: The start of each observation window, or NaN where unknown, shape [sequence].
        ends: The end of each observation window, or NaN where unknown, shape [sequence].
        splits: Each sequence's split (0 training, 1 validation, 2 test), shape [sequence], or None
            if the data specifies none or `split_positions` is set.
        conditioning_counts: After a split in time, the number of leading events that are only
            conditioned on and not scored, shape [sequence]. Otherwise None.
        mark_names: The label of each mark. Empty for unmarked events.
        start_source: The rule or option that set `starts`, or None if they are the data's.
        end_source: The same for `ends`. `window_end` gives it as text.
        time_unit: The unit of all times, such as "seconds", or None if it is unspecified.
        origin: The datetime at time zero if the times were read as datetimes, else None.
        epoch: The value that was subtracted from integer times too large for float64, such as
            nanosecond timestamps. Otherwise 0.
        whole_days: Whether the times were read as datetimes, at least 90% of them at midnight.
        day_first: Whether dates were read as day/month, or None if neither the caller nor a row
            determined the order.
        stated_resolution: An explicit `resolution`, 0 for continuous times, or None to detect it.
        oracle: The process that generated simulated events, else None. Its
            `sequence_log_likelihoods(events)` gives their true log-likelihoods.
        history: The events that a simulation continued (one sequence, or one for each), or None.
        columns: The source table's column name for each role, such as "time", or None.
        split_positions: If the data's split changes over time within a sequence, the position at
            which each sequence's validation and test events begin, shape [sequence, 2]. A position
            beyond the sequence's length means that they never do. Otherwise None.
        timezone: The IANA name of the zone in whose local time a clock reads the datetimes, or None
            if they have no zone or are in UTC.
        inferred_end: The evidence for `ends` if they are the default ones, else None.
        read_record: The options with which `read_events` built these events, else None.
        reread: A function that reads the same events with more options, or None. Only `until`
            passes it on, and it is not pickled.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.read_events([[0, 1.5, 4], [2, 3]], marks=["aba", "bb"])
        >>> events.times.tolist(), events.offsets.tolist()
        ([0.0, 1.5, 4.0, 2.0, 3.0], [0, 3, 5])
        >>> events.marks.tolist(), events.mark_names
        ([0, 1, 0, 1, 1], ('a', 'b'))
        >>> events[1].gaps.tolist()
        [nan, 1.0]
    """

    times: np.ndarray
    offsets: np.ndarray
    marks: np.ndarray

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    splits: np.ndarray | None = None
    conditioning_counts: np.ndarray | None = None

    mark_names: tuple[str, ...] = ()
    start_source: BoundarySource | None = None
    end_source: BoundarySource | None = None
    time_unit: str | None = None
    origin: datetime | None = None
    epoch: int = 0
    whole_days: bool = False
    day_first: bool | None = None
    stated_resolution: float | None = None
    oracle: Oracle | None = None
    history: "Events | None" = None
    columns: dict[str, str] | None = None
    split_positions: np.ndarray | None = None
    timezone: str | None = None
    inferred_end: InferredEnd | None = None
    read_record: ReadRecord | None = None
    reread: Rereader | None = None

    @classmethod
    def from_arrays(cls, times: np.ndarray, offsets: np.ndarray, **fields: Any) -> "Events":
        """Wrap sorted flat arrays without validation, with defaults for omitted or None fields."""
        sequence_count = len(offsets) - 1
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in "starts", "ends":
            boundaries = np.asarray(fields.get(name, np.nan), float)
            fields[name] = np.broadcast_to(boundaries, sequence_count)
        defaults: dict[str, Any] = {
            "marks": np.zeros(len(times), np.int32),
            "ids": np.arange(sequence_count),
        }
        return cls(times, offsets, **(defaults | fields))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"reread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(legacy_formats.upgrade_pickled_state(type(self), state))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"Events({len(self)} sequences, {len(self.times)} events, {self.n_marks} marks)"

    def __getitem__(self, index: Any) -> "Events":
        """Select sequences by an integer, a slice, a list of indices or a boolean mask."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        return self.take_prefixes(indices, self.lengths[indices])

    def take_prefixes(self, indices: np.ndarray, lengths: np.ndarray, **changes: Any) -> "Events":
        """Return the first `lengths[i]` events of sequence `indices[i]`, with `changes` applied."""
        event_indices = concatenate_ranges(self.offsets[indices], lengths)
        per_sequence = {
            name: values[indices]
            for name in _PER_SEQUENCE_FIELDS
            if (values := getattr(self, name)) is not None
        }
        if self.history is not None and len(self.history) > 1:
            changes["history"] = self.history[indices]
        if "stated_resolution" not in changes:  # A subset could suggest a coarser grid.
            changes["stated_resolution"] = self.resolution or 0.0
        if inferred := self.inferred_end:
            changes.setdefault("inferred_end", inferred._replace(bounds=inferred.bounds[indices]))
        return self.replace(
            times=self.times[event_indices],
            marks=self.marks[event_indices],
            offsets=compute_offsets(lengths),
            **(self.boundary_sources | per_sequence | changes),
        )

    def replace(self, **changes: Any) -> "Events":
        """Return a copy with `changes`. New `starts` or `ends` reset their source to None."""
        for boundary in "start", "end":
            if f"{boundary}s" in changes:
                changes.setdefault(f"{boundary}_source", None)
        if "ends" in changes:
            changes.setdefault("inferred_end", None)
        changes.setdefault("reread", None)
        return dataclasses.replace(self, **changes)

    def map_times(self, function: Callable[[np.ndarray], np.ndarray], **changes: Any) -> "Events":
        """Return a copy with the non-decreasing `function` applied to every time and boundary."""
        fields = {name: function(getattr(self, name)) for name in ("times", "starts", "ends")}
        if inferred := changes.get("inferred_end", self.inferred_end):
            changes["inferred_end"] = inferred._replace(
                bounds=function(inferred.bounds),
                bulk_end=function(np.array([inferred.bulk_end]))[0],
            )
        return self.replace(**fields | self.boundary_sources | changes)

    def get_end_times(self) -> np.ndarray:
        """Return each window's end or else its last time. Raise `ValueError` if it is ambiguous."""
        if self.inferred_end:
            self.inferred_end.validate()
        return np.fmax(self.ends, self.last_times)

    def get_passed_options(self) -> dict[str, Any]:
        """Return the options that were passed to `read_events`, if that built these events."""
        return self.read_record.options if self.read_record else {}

    @property
    def boundary_sources(self) -> dict[str, Any]:
        """`start_source` and `end_source`, as keyword arguments that `replace` takes."""
        return {"start_source": self.start_source, "end_source": self.end_source}

    @property
    def window_end(self) -> str:
        """The source of `ends` as reports show it, such as "the latest time"."""
        return str(
            self.end_source
            or (BoundarySource.UNKNOWN if np.isnan(self.ends).all() else BoundarySource.DATA)
        )

    @property
    def calendar_offset(self) -> float:
        """The value to add to a time so that it is comparable between files, in `time_unit`.

        Datetimes are then measured from Monday 1970-01-05, in UTC if they have a time zone.
        """
        if self.origin is None:
            return float(self.epoch)
        offset = self.origin - _CALENDAR_ORIGIN.replace(tzinfo=self.origin.tzinfo and UTC)
        return offset.total_seconds() / SECONDS_PER_UNIT[self.time_unit or ""]

    def sequences(self) -> list[np.ndarray]:
        """Split `times` by sequence.

        Returns:
            A list with one view of `times` for each sequence.

        Examples:
            >>> import ppfkit
            >>> ppfkit.read_events([[4, 0, 1.5], [2, 3]]).sequences()
            [array([0. , 1.5, 4. ]), array([2., 3.])]
        """
        return np.split(self.times, self.offsets[1:-1]) if len(self) else []

    @property
    def n_marks(self) -> int:
        """The number of mark types, or 0 for unmarked events."""
        return len(self.mark_names)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of events in each sequence, shape [sequence]."""
        return np.diff(self.offsets)

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """The inter-event time before each event, shape [event].

        A sequence's first gap is measured from its window's start, and is NaN if that is unknown.
        """
        gaps = np.diff(self.times, prepend=np.nan)
        is_nonempty = self.lengths > 0
        first_indices = self.offsets[:-1][is_nonempty]
        gaps[first_indices] = self.times[first_indices] - self.starts[is_nonempty]
        return gaps

    @functools.cached_property
    def first_times(self) -> np.ndarray:
        """Each window's start or, if that is unknown, the first event's time, shape [sequence]."""
        first_times = np.full(len(self), np.nan)
        first_times[self.lengths > 0] = self.times[self.offsets[:-1][self.lengths > 0]]
        return np.fmin(self.starts, first_times)

    @functools.cached_property
    def last_times(self) -> np.ndarray:
        """Each last event's time or, for an empty sequence, its start, shape [sequence]."""
        last_times = self.starts.copy()
        last_times[self.lengths > 0] = self.times[self.offsets[1:][self.lengths > 0] - 1]
        return last_times

    @functools.cached_property
    def first_scored_positions(self) -> np.ndarray:
        """The position, within its sequence, of each first scored event, shape [sequence]."""
        unscored_counts = np.isnan(self.starts).astype(np.int64)
        if self.conditioning_counts is not None:
            unscored_counts = np.maximum(unscored_counts, self.conditioning_counts)
        return np.minimum(unscored_counts, self.lengths)

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """The indices in `times` of the scored events: those that enter the likelihood."""
        positions = self.first_scored_positions
        return concatenate_ranges(self.offsets[:-1] + positions, self.lengths - positions)

    @functools.cached_property
    def sequence_indices(self) -> np.ndarray:
        """The index of each event's sequence, shape [event]."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def content_hashes(self) -> np.ndarray:
        """A float hash of each sequence's times and marks, to find duplicates, shape [sequence]."""
        # The sine keeps the sum nonlinear in the times, and the 1 keeps time 0 from hashing to 0.
        event_hashes = np.sin(self.times * _HASH_FREQUENCY + self.marks + 1)
        return np.bincount(self.sequence_indices, event_hashes, len(self))

    @functools.cached_property
    def resolution(self) -> float | None:
        """The step to which times are rounded, in `time_unit`, or None for continuous times.

        Unless it was specified, it is the step of the grid on which the gaps lie or, with ties but
        no grid, the smallest positive gap. With `whole_days` it is at least one day. If there is a
        resolution, gaps are scored as interval-censored.
        """
        if self.stated_resolution is not None:
            return self.stated_resolution or None
        interior_gaps = self.gaps.copy()
        # A window's start need not lie on the grid.
        interior_gaps[self.offsets[:-1][self.lengths > 0]] = np.nan
        step = find_resolution(self.times, interior_gaps, all_gaps=self.gaps)
        if step and step > MIN_COARSER_GRID_RATIO * self.day_resolution:
            return step
        return self.day_resolution or step

    @property
    def day_resolution(self) -> float:
        """One day in `time_unit` if `whole_days` is set, else 0."""
        if not self.whole_days:
            return 0.0
        return SECONDS_PER_UNIT["days"] / SECONDS_PER_UNIT[self.time_unit or ""]

    def summary(self) -> dict[str, Any]:
        """Summarize the events, as `ppfkit inspect` does.

        Returns:
            A dict with the counts `n_sequences`, `n_events`, `n_marks` and `n_ties` (zero gaps
            between events); `mean_gap` between events, or None if there is no such gap;
            `time_unit`; `resolution`; `starts_known` and `ends_known`, the numbers of sequences
            with that window boundary; and `window_end`, the source of the ends.

        Examples:
            >>> import ppfkit
            >>> summary = ppfkit.read_events([[0, 1, 1, 6], [2, 4]]).summary()
            >>> summary["n_ties"], summary["mean_gap"], summary["window_end"]
            (1, 2.0, 'the latest time')
        """
        interior_gaps = np.delete(self.gaps, self.offsets[:-1][self.lengths > 0])
        return {
            "n_sequences": len(self),
            "n_events": len(self.times),
            "n_marks": self.n_marks,
            "n_ties": int((interior_gaps == 0).sum()),
            "mean_gap": float(interior_gaps.mean()) if len(interior_gaps) else None,
            "time_unit": self.time_unit,
            "resolution": self.resolution,
            "starts_known": int((~np.isnan(self.starts)).sum()),
            "ends_known": int((~np.isnan(self.ends)).sum()),
            "window_end": self.window_end,
        }

    @property
    def specifies_test_split(self) -> bool:
        """Whether the data itself assigns any sequence or event to the test split."""
        if self.split_positions is not None:
            return bool((self.split_positions[:, 1] < self.lengths).any())
        return self.splits is not None and 2 in self.splits

    def split(self) -> tuple["Events", "Events", "Events"]:
        """Split into training, validation and test data, about 70/10/20.

        Splits that the data specifies are kept. A missing validation split is taken from the
        training split, and so is a test split if there is neither. Sequences are assigned by a
        hash of their ids, so adding or removing others does not move them, unless there are only a
        few dozen. Duplicate sequences stay together. With fewer than ten sequences to assign, each
        is split in time, and the later splits keep the earlier events as unscored history. They
        also do if the data's split changes over time, and then no test split is added.

        Returns:
            The training, validation and test events.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[i, i + 0.5] for i in range(100)])
            >>> [len(split) for split in events.split()]
            [69, 11, 20]
            >>> stream = ppfkit.read_events([list(range(1, 101))], start=0)
            >>> [(len(split.times), len(split.scored)) for split in stream.split()]
            [(70, 70), (80, 10), (100, 20)]
        """
        return self.apply_split_bounds(self.compute_split_bounds())

    def compute_split_bounds(self) -> np.ndarray:
        """Compute where each split ends within each sequence.

        A sequence has `length + 1` steps: its events, and then the final censored interval.

        Returns:
            The number of steps up to the end of each split, shape [sequence, 3].
        """
        if self.split_positions is not None:
            bounds = np.pad(self.split_positions, ((0, 0), (0, 1)), constant_values=NO_POSITION)
            return np.minimum(bounds, self.lengths[:, None] + 1)
        splits = np.zeros(len(self), np.int8) if self.splits is None else self.splits.copy()
        missing_splits = [split for split in (1, 2) if 1 not in splits and split not in splits]
        train_indices = np.flatnonzero(splits == 0)
        fractions = np.array(SPLIT_FRACTIONS) * [True, 1 in missing_splits, 2 in missing_splits]
        fractions /= fractions.sum()
        is_split_in_time = len(train_indices) < _MIN_SEQUENCES_FOR_ID_SPLIT
        if missing_splits and not is_split_in_time:
            keys = compute_split_keys(self.ids, self.lengths, self.content_hashes)
            splits[train_indices] = assign_splits(keys[train_indices], fractions)
        bounds = (self.lengths + 1)[:, None] * (splits[:, None] <= np.arange(3))
        if missing_splits and is_split_in_time:
            cutoffs = np.round(np.outer(self.lengths[train_indices], fractions.cumsum()))
            bounds[train_indices, : missing_splits[-1]] = cutoffs[:, : missing_splits[-1]]
        return bounds

    def apply_split_bounds(self, bounds: np.ndarray) -> tuple["Events", "Events", "Events"]:
        """Build the three splits from `bounds`, in the form that `compute_split_bounds` returns.

        Returns:
            The training, validation and test events. A split that starts inside a sequence keeps
            the earlier events as unscored history.
        """
        splits = []
        for start_steps, end_steps in itertools.pairwise(np.pad(bounds.T, ((1, 0), (0, 0)))):
            indices = np.flatnonzero(end_steps > start_steps)
            start_steps, end_steps = start_steps[indices], end_steps[indices]
            lengths = self.lengths[indices]
            split = self.take_prefixes(indices, np.minimum(end_steps, lengths))
            if (is_truncated := end_steps <= lengths).any():
                split = split.replace(ends=np.where(is_truncated, np.nan, split.ends))
            if is_truncated.any() or start_steps.any():
                split = split.replace(conditioning_counts=start_steps)
            splits.append(split)
        return splits[0], splits[1], splits[2]

    def first(self, count: Any) -> "Events":
        """Truncate each sequence to its first `count` events.

        Args:
            count: An integer, or one for each sequence. A negative value removes that many events
                from the end, as in a slice.

        Returns:
            The truncated sequences. Their window ends are unknown, so forecasts and sampled
            trajectories start at the last remaining event.

        Raises:
            ValueError: If `count` is not an integer or an integer array of shape [sequence].

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[0, 1, 4], [2, 3]])
            >>> events.first(1).sequences()
            [array([0.]), array([2.])]
            >>> events.first(-1).sequences()
            [array([0., 1.]), array([2.])]
        """
        counts = np.asarray(count)
        if counts.dtype.kind not in "iu" or counts.shape not in ((), (len(self),)):
            raise ValueError(
                f"count must be an integer, or one for each of the {len(self)} sequences; "
                f"got {counts.dtype} of shape {counts.shape}"
            )
        lengths = np.where(counts < 0, self.lengths + counts, counts).clip(0, self.lengths)
        ends = np.full(len(self), np.nan)
        changes = {"ends": ends, "end_source": BoundarySource.DISABLED, "inferred_end": None}
        return self.take_prefixes(np.arange(len(self)), lengths, **changes)

    def until(self, moment: Any) -> "Events":
        """Right-censor the sequences at `moment`, keeping only what had been observed by then.

        Args:
            moment: The inclusive cutoff, or one for each sequence. If the times were read as
                datetimes it is a datetime or a date string, and otherwise a number.

        Returns:
            The sequences that had started by `moment`, with their events up to it. Each window
            ends at `moment`, and forecasts and sampled trajectories start there, unless it ended
            earlier or a length cap had stopped its sequence.

        Raises:
            ValueError: If `moment` cannot be parsed, is not finite, has the wrong length, or is a
                number while the times are datetimes or the reverse.

        Examples:
            >>> import ppfkit
            >>> observed = ppfkit.read_events([[0, 1, 4], [2, 3], [5]]).until(2.5)
            >>> observed.sequences(), observed.ends.tolist()
            ([array([0., 1.]), array([2.])], [2.5, 2.5])
        """
        from .time_conversion import encode_times  # Deferred, because it imports Polars.

        cutoffs = np.broadcast_to(encode_times(moment, self, "the cutoff"), len(self))
        indices = np.flatnonzero(self.first_times <= cutoffs)
        is_observed = self.times <= cutoffs[self.sequence_indices]
        lengths = np.bincount(self.sequence_indices[is_observed], minlength=len(self))[indices]
        ends = np.fmin(cutoffs, self.ends)[indices]
        changes: dict[str, Any] = {"ends": ends, "end_source": BoundarySource.DATA}
        if inferred := self.inferred_end:
            latest_times, max_ends = inferred.bounds.T
            if inferred.outlier_error and (cutoffs <= latest_times).all():
                inferred = inferred._replace(outlier_error=None)
                changes["stated_resolution"] = self.stated_resolution  # Outliers can hide a grid.
            bounds = np.stack([ends, np.minimum(cutoffs, max_ends)[indices]], 1)
            changes["inferred_end"] = inferred._replace(bounds=bounds)
            if inferred.is_cap_certain:
                ends[np.isnan(self.ends[indices]) & (lengths == self.lengths[indices])] = np.nan
        if reread := self.reread:
            changes["reread"] = lambda options: (
                None if (events := reread(options)) is None else events.until(moment)
            )
        return self.take_prefixes(indices, lengths, **changes)


def require_events(events: Any) -> Events:
    """Return `events`, or raise `TypeError` if it is not an `Events`."""
    if not isinstance(events, Events):
        raise TypeError(f"expected Events, not {type(events).__name__}; see ppfkit.read_events")
    return events


legacy_formats.install_moved_classes(__name__)

"""The boundaries that the user specifies, the default end, and the errors for ambiguous data.

In an exported log, the interval from each sequence's last event to the export is a right-censored
gap. Omitting it would bias a model towards short gaps near the export, where forecasts start.

Reading only records an ambiguity. Its first use raises it, since `Events.until` or a trained model
may settle it before then.
"""

from typing import Any

import numpy as np

from ppfkit.data.events import BoundarySource, Events, InferredEnd, compute_offsets
from ppfkit.data.reader_options import validate_duplicates
from ppfkit.data.time_conversion import encode_times, format_time

from .length_cap import MIN_TYPICAL_CAP, find_length_cap
from .outliers import Outliers, find_outliers

_MAX_LISTED_ROWS = 3
_MIN_CERTAIN_CAP_COUNT = 10  # Fewer sequences may have been selected for their length.


def _drop_early_outliers(events: Events, starts: np.ndarray) -> Events:
    """Drop the events before `starts` if all are outliers, and the sequences that this empties."""
    is_kept = events.times >= starts[events.sequence_indices]
    if is_kept.all() or starts.max() > find_outliers(events, "start").boundary:
        return events
    lengths = np.bincount(events.sequence_indices[is_kept], minlength=len(events))
    kept = events.replace(
        times=events.times[is_kept],
        marks=events.marks[is_kept],
        offsets=compute_offsets(lengths),
        split_positions=None
        if events.split_positions is None
        else (events.split_positions - (events.lengths - lengths)[:, None]).clip(0),
    )
    return kept[(lengths > 0) | (events.lengths == 0)]


def apply_window_boundary(events: Events, role: str, boundary: Any) -> Events:
    """Set the windows' `role` ("start" or "end") to one time, or to one for each sequence."""
    times, is_common = encode_times(boundary, events, role), np.ndim(boundary) == 0
    if role == "start" and is_common:
        events = _drop_early_outliers(events, np.broadcast_to(times, len(events)))
    boundaries = np.broadcast_to(times, len(events))
    compare = np.less if role == "start" else np.greater
    if (is_outside := compare(events.times, boundaries[events.sequence_indices])).any():
        sequence_id = events.ids[events.sequence_indices[is_outside.argmax()]]
        remedy = ". To drop the later events, use --until (events.until)." * (role == "end")
        raise ValueError(
            f"sequence {sequence_id} has an event outside the window's {role} at {boundary}{remedy}"
        )
    source = BoundarySource.USER if is_common else BoundarySource.DATA
    return events.replace(**{f"{role}s": boundaries, f"{role}_source": source})


def _describe_outliers(events: Events, outliers: Outliers, direction: str) -> str:
    count, indices = len(outliers.indices), outliers.indices[:_MAX_LISTED_ROWS]
    ids = events.ids[np.searchsorted(events.offsets, indices, "right") - 1]
    rows = [
        f"sequence {sequence_id!s:.40} at {format_time(time, events)}"
        for sequence_id, time in zip(ids, events.times[indices], strict=True)
    ] + ["..."] * (count > len(indices))
    subject = "1 row lies" if count == 1 else f"{count:,} rows lie"
    return f"the window is ambiguous: {subject} long {direction} all others ({'; '.join(rows)})."


def _are_harmful(outliers: Outliers, events: Events, ends: np.ndarray) -> bool:
    """Without any end, outliers lengthen only their own gaps, so they must double the span."""
    if not len(outliers.indices):
        return False
    distance = abs(events.times[outliers.indices[-1]] - outliers.boundary)
    return not np.isnan(ends).all() or 2 * distance > np.ptp(events.times)


def _describe_late_outliers(events: Events, outliers: Outliers) -> str:
    cutoff = format_time(outliers.boundary, events, rounding=1)
    end = format_time(events.times[outliers.indices[-1]], events, rounding=1)
    return (
        f"{_describe_outliers(events, outliers, 'after')} To drop such rows, pass --until {cutoff} "
        f"(events.until). If every sequence was observed until then, pass --end {end} (end=)."
    )


def _describe_ambiguous_cap(events: Events, length: int) -> str:
    end = format_time(np.nanmax(events.last_times), events, rounding=1)
    return (
        f"the window is ambiguous: {(events.lengths == length).sum():,} of {len(events):,} "
        f"sequences stop at exactly {length} events. If they finished there, pass --end {end} "
        '(end=). If the export capped them, pass --end none (end="none").'
    )


def apply_default_end(events: Events, file_indices: np.ndarray | None = None) -> Events:
    """If no end is known, end each window at the latest time in its sequence's file.

    Sequences that a length cap stopped get no end.
    """
    if events.end_source or not np.isnan(events.ends).all() or not len(events.times):
        return events
    file_indices = np.zeros(len(events), int) if file_indices is None else file_indices
    latest_times = np.full(file_indices.max() + 1, np.nan)
    np.fmax.at(latest_times, file_indices, events.last_times)
    ends, source = latest_times[file_indices], BoundarySource.LATEST_TIME
    outliers, is_equal = find_outliers(events, "end"), not np.ptp(events.lengths)
    inferred = InferredEnd(
        bounds=np.stack([ends, np.full(len(events), np.inf)], 1),
        has_equal_lengths=is_equal,
        bulk_end=outliers.boundary,
        max_silence=outliers.max_silence,
    )
    cap = find_length_cap(events, ends.clip(max=outliers.boundary))
    if cap and cap.is_ambiguous:
        inferred = inferred._replace(cap_error=_describe_ambiguous_cap(events, cap.length))
    elif cap:
        is_capped = (events.lengths >= cap.length) | cap.is_universal
        is_certain = cap.length >= MIN_TYPICAL_CAP and is_capped.sum() >= _MIN_CERTAIN_CAP_COUNT
        inferred = inferred._replace(cap=cap.length, is_cap_certain=bool(is_certain))
        ends = np.where(is_capped, np.nan, ends)
        source = BoundarySource.EQUAL_LENGTHS if is_equal else BoundarySource.LENGTH_CAP
    if _are_harmful(outliers, events, ends):
        inferred = inferred._replace(outlier_error=_describe_late_outliers(events, outliers))
    return events.replace(ends=ends, end_source=source, inferred_end=inferred)


def _validate_start(events: Events) -> None:
    """Raise `ValueError` if outlier rows precede the others, and no option gave a start."""
    if events.start_source or not np.isnan(events.starts).all() or not len(events.times):
        return
    if events.end_source == BoundarySource.EASYTPP:  # Its sequences share no time axis.
        return
    if _are_harmful(outliers := find_outliers(events, "start"), events, events.ends):
        start = format_time(outliers.boundary, events, rounding=-1)
        raise ValueError(
            f"{_describe_outliers(events, outliers, 'before')} To drop such rows and start every "
            f"window after them, pass --start {start} (start=). To keep them, pass --start none "
            '(start="none").'
        )


def validate_events(events: Events) -> None:
    """Raise `ValueError` if `events` is ambiguous without a trained model."""
    validate_duplicates(events)
    if events.inferred_end:
        events.inferred_end.validate()
    _validate_start(events)

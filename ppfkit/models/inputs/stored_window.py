"""`Model.window`: the observation window of the training data, and its application to other data.

Its values are calendar times (`Events.calendar_offset` plus a time), except for "cap". Each key is
absent where it does not apply.

- "start", "end": The boundary that the user specified, or None if the user disabled it.
- "first_event_quantile": With a start, the time by which most sequences had their first event.
- "first_time": The earliest time. A model that is untrained or from an earlier release lacks it.
- "min_end": The end that the training windows shared, which no default end precedes.
- "cap": The length at which a count stopped the training sequences.
- "latest": Present if the windows ended at the latest time.
"""

import math
from typing import Any

import numpy as np

from ppfkit.data.events import BoundarySource, Events, InferredEnd
from ppfkit.models.split_record import SplitRecord

_BOUNDARIES = ("start", "end")
_FIRST_EVENT_QUANTILE = 0.9
# Of scored events. Sequences on a grid may match a few recorded ones by coincidence.
_MIN_SEEN_FRACTION = 0.25
_ROUNDING_ULP_COUNT = 4  # The error of a time that was converted to the calendar and back.


def describe_window(events: Events) -> dict[str, Any]:
    """Return the value of `Model.window` for a model that is trained on `events`."""
    window: dict[str, Any] = {}
    offset, inferred = events.calendar_offset, events.inferred_end
    for boundary in _BOUNDARIES:
        source = getattr(events, f"{boundary}_source")
        if source == BoundarySource.USER:
            window[boundary] = offset + float(getattr(events, f"{boundary}s")[0])
        elif source == BoundarySource.DISABLED:
            window[boundary] = None
        elif source == BoundarySource.LATEST_TIME:
            window["latest"] = 1
    if not len(events.times):
        return window
    window["first_time"] = offset + float(np.nanmin(events.first_times))
    if window.get("start") is not None:
        first_event_times = events.times[events.offsets[:-1][events.lengths > 0]]
        quantile = float(np.quantile(first_event_times, _FIRST_EVENT_QUANTILE))
        window["first_event_quantile"] = offset + quantile
    has_end = ~np.isnan(events.ends)
    if has_end.any() and (inferred or (events.ends == events.ends[0]).all()):
        window["min_end"] = offset + float(events.ends[has_end].min())
    if inferred and inferred.cap and not has_end.all():
        window["cap"] = inferred.cap
    return window


def has_time_range(window: dict[str, Any]) -> bool:
    """Return whether `window` tells which times the training data covered."""
    return "first_time" in window


def is_training_subset(events: Events, split_record: SplitRecord) -> bool:
    """Return whether `events` consists largely of sequences that the model was fitted on."""
    return split_record.count_seen_events(events) > _MIN_SEEN_FRACTION * len(events.scored)


def _apply_stored_start(events: Events, window: dict[str, Any]) -> Events:
    if window.get("start") is None or events.start_source or not np.isnan(events.starts).all():
        return events
    start, max_first_time = (
        window[key] - events.calendar_offset for key in ("start", "first_event_quantile")
    )
    # Data that begin after most training sequences had begun are from another observation window.
    if not start <= events.times.min() <= max_first_time:
        return events
    return events.replace(starts=np.full(len(events), start), start_source=BoundarySource.USER)


def _replace_ends(events: Events, ends: Any, source: BoundarySource | None) -> Events:
    return events.replace(ends=np.broadcast_to(ends, len(events)).copy(), end_source=source)


def _apply_stated_end(events: Events, window: dict[str, Any], latest_time: float) -> Events | None:
    """Apply the end that the user specified for training, unless `latest_time` is after it."""
    if window.get("end") is None or (end := window["end"] - events.calendar_offset) < latest_time:
        return None
    return _replace_ends(events, end, BoundarySource.USER)


def _apply_latest_time(events: Events, inferred: InferredEnd, window: dict[str, Any]) -> Events:
    """End the windows for a model that has no time range against which to judge the data."""
    latest_times = inferred.bounds[:, 0]
    if inferred.has_equal_lengths:
        latest_times = events.times.max(keepdims=True)
    if stated := _apply_stated_end(events, window, latest_times.max()):
        return stated
    if inferred.has_equal_lengths and "latest" not in window:
        return _replace_ends(events, np.nan, BoundarySource.EQUAL_LENGTHS)
    return _replace_ends(events, latest_times, BoundarySource.LATEST_TIME)


def _get_min_end(
    events: Events, inferred: InferredEnd, window: dict[str, Any], split_record: SplitRecord
) -> float:
    """Return "min_end" on the time axis of `events`, or -inf if that axis has another origin."""
    offset, latest_time = events.calendar_offset, inferred.bounds[:, 0].max()
    min_end = window["min_end"] - offset
    if abs(min_end - latest_time) <= _ROUNDING_ULP_COUNT * math.ulp(window["min_end"]):
        return latest_time
    # Dates have one origin. Numbers have another if they precede all training times, or if new
    # sequences stop too abruptly to have been observed until the stored end.
    has_other_origin = events.origin is None and (
        latest_time < window["first_time"] - offset
        or (
            min_end - latest_time > inferred.max_silence
            and not is_training_subset(events, split_record)
        )
    )
    return -math.inf if has_other_origin else min_end


def _apply_min_end(
    events: Events, inferred: InferredEnd, window: dict[str, Any], min_end: float
) -> Events:
    """End the windows as the training windows ended, whatever the lengths in `events` suggest."""
    latest_times, cutoffs = inferred.bounds.T
    overrun = latest_times.max() - min_end
    has_outliers = inferred.outlier_error is not None and overrun > inferred.max_silence
    if has_outliers:  # They extend only their own windows, so that `score` can rank them.
        latest_times = np.fmax(latest_times.clip(max=inferred.bulk_end), events.last_times)
    cap = window.get("cap", math.inf)
    if cap not in (inferred.cap, math.inf) and events.lengths.max() > cap + 1:
        cap = math.inf
    if cap == math.inf and inferred.is_cap_certain and overrun > 0:  # Another export's own cap.
        cap = inferred.cap
    is_capped, source = events.lengths >= cap, BoundarySource.LATEST_TIME
    if inferred.is_cut:
        source = BoundarySource.DATA
    elif cap != math.inf:
        source = BoundarySource.LENGTH_CAP
    elif overrun <= 0 and window.get("end") is not None:
        source = BoundarySource.USER
    ends = np.where(is_capped, np.nan, np.clip(min_end, latest_times, cutoffs))
    revised = inferred._replace(is_revised=True) if has_outliers else None
    return events.replace(ends=ends, end_source=source, inferred_end=revised)


def apply_stored_window(
    events: Events, window: dict[str, Any], has_datetimes: bool, split_record: SplitRecord
) -> Events:
    """Apply `Model.window` to each boundary that neither the data nor the user specified.

    Raises:
        ValueError: If the default end of `events` is ambiguous, and `window` does not settle it.
    """
    if not len(events.times):
        return events
    # Datetimes and numeric times are not comparable, so then no stored time applies.
    is_comparable = has_datetimes == (events.origin is not None)
    stored_times = window if is_comparable else {}
    events = _apply_stored_start(events, stored_times)
    if events.end_source == BoundarySource.EASYTPP:
        return _apply_stated_end(events, stored_times, events.times.max()) or events
    if (inferred := events.inferred_end) is None or inferred.is_revised:
        return events
    is_end_disabled = window.get("end", math.inf) is None
    if inferred.is_cut and (is_end_disabled or not has_time_range(window)):
        return _replace_ends(events, inferred.bounds[:, 0], events.end_source)
    if is_end_disabled:
        if inferred.has_equal_lengths and np.isnan(events.ends).all():
            return events
        return _replace_ends(events, np.nan, BoundarySource.DISABLED)
    if not has_time_range(window):
        return _apply_latest_time(events, inferred, stored_times)
    if "min_end" in stored_times:
        return _apply_min_end(
            events, inferred, window, _get_min_end(events, inferred, window, split_record)
        )
    # The training windows shared no end.
    if np.isnan(events.ends).all():
        return events
    if not inferred.is_cut and (abs(events.lengths - window.get("cap", math.inf)) <= 1).all():
        return _replace_ends(events, np.nan, BoundarySource.LENGTH_CAP)
    inferred.validate()
    return events

"""Conversion of events to a model's time unit, marks, resolution and observation window."""

import copy
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events, require_events
from ppfkit.data.reader_options import (
    apply_reader_options,
    describe_reader_options,
    validate_duplicates,
)
from ppfkit.data.resolution import CELL_BOUNDARY_TOLERANCE, MIN_COARSER_GRID_RATIO
from ppfkit.data.units import SECONDS_PER_UNIT
from ppfkit.distributions.calibration.observations import Observations, build_observations
from ppfkit.distributions.clock import Clock
from ppfkit.models.split_record import SplitRecord
from ppfkit.utils.warnings import warn

from .stored_window import apply_stored_window, describe_window, has_time_range, is_training_subset

# The evidence that is required to accept a grid coarser than the model's.
_GRID_TOLERANCE = 0.01  # In grid steps.
_MIN_DISTINCT_GAPS = 8  # Fewer could have a common factor by coincidence.
_MIN_LOG_ODDS = 20.0  # Against gaps on the model's grid all falling on the coarser one.
_MIN_MIDNIGHT_LOG_ODDS = 10.0  # Against its times all falling on midnight. One second's is 11.

# Calibration holds out whole sequences or, if there are too few, blocks of consecutive events.
_MIN_SEQUENCES_FOR_HOLDOUT = 50
_HOLDOUT_BLOCK_SIZE = 32


class DataMetadata(Protocol):
    """The attributes of a `Model` that describe its training data."""

    mark_names: tuple[str, ...]
    resolution: float | None
    time_unit: str | None
    has_datetimes: bool
    reading: dict[str, Any]
    window: dict[str, Any]
    split_record: SplitRecord

    @property
    def clock(self) -> Clock | None: ...

    @property
    def device(self) -> torch.device: ...


def copy_time_metadata(model: DataMetadata, events: Events) -> None:
    """Record on `model` the resolution, the time unit and the type of the times of `events`."""
    model.resolution, model.time_unit = events.resolution, events.time_unit
    model.has_datetimes = events.origin is not None


def copy_reader_metadata(model: DataMetadata, events: Events) -> None:
    """Record on `model` the reader options and the window of `events`, or reject them."""
    from ppfkit.data.windows.boundaries import validate_events  # It imports Polars.

    validate_events(events)
    model.reading, model.window = describe_reader_options(events), describe_window(events)


def apply_stored_options(model: DataMetadata, events: Events) -> Events:
    """Return `events` as the reader options of the model would have read them."""
    events = apply_reader_options(require_events(events), model.reading)
    if events.origin and not events.origin.tzinfo and (timezone := model.reading.get("timezone")):
        from ppfkit.data.local_datetimes import assign_timezone  # It imports Polars.

        events = assign_timezone(events, timezone)
    return events


def align_time_axis(model: DataMetadata, events: Events) -> Events:
    """Return `events` with the model's reader options and time unit."""
    events = apply_stored_options(model, events)
    return convert_time_unit(events, model.time_unit, model.has_datetimes)


def preprocess_events(model: DataMetadata, events: Events) -> Events:
    """Return `events` with the model's reader options, unit, window, marks and resolution."""
    events = align_time_axis(model, events)
    if has_time_range(model.window) and "duplicates" not in model.reading:
        validate_duplicates(events)
    events = apply_stored_window(events, model.window, model.has_datetimes, model.split_record)
    events = _reindex_marks(events, model.mark_names)
    if model.clock is not None and len(events.times) and model.has_datetimes != bool(events.origin):
        expected = "datetimes" if model.has_datetimes else "numeric times"
        actual = "numeric times" if model.has_datetimes else "datetimes"
        raise ValueError(
            f"the model has a periodic component (period={model.clock.period:g}) fitted on "
            f"{expected}, but events has {actual}. Pass {expected}, or train again with "
            '--period none (period="none").'
        )
    return events.replace(stated_resolution=model.resolution or 0.0)


def convert_time_unit(events: Events, time_unit: str | None, has_datetimes: bool) -> Events:
    """Return `events` in a model's `time_unit`. Only datetimes can be converted."""
    if events.origin and not time_unit:
        raise ValueError(
            "events has datetimes, but the model was trained on numeric times with no time_unit. "
            "Pass numeric times, or train again with a time unit (--time-unit)."
        )
    if has_datetimes and not events.time_unit and len(events.times):
        raise ValueError(
            "events has numeric times, but the model was trained on datetimes. If they are in "
            f"{time_unit}, specify --time-unit (time_unit=)."
        )
    if not events.time_unit or not time_unit or events.time_unit == time_unit:
        return events
    if events.origin is None or time_unit not in SECONDS_PER_UNIT:
        raise ValueError(f"the times are in {events.time_unit}, but the model's are in {time_unit}")
    factor = SECONDS_PER_UNIT[events.time_unit] / SECONDS_PER_UNIT[time_unit]
    inferred = events.inferred_end
    return events.map_times(
        lambda times: times * factor,
        time_unit=time_unit,
        stated_resolution=events.stated_resolution and events.stated_resolution * factor,
        inferred_end=inferred and inferred._replace(max_silence=inferred.max_silence * factor),
    )


def match_resolution[ModelT: DataMetadata](model: ModelT, events: Events) -> ModelT:
    """Return `model`, or a shallow copy with the resolution of `events` if that is coarser."""
    events = align_time_axis(model, events)
    if not (resolution := _find_coarser_resolution(events, model.resolution)):
        return model
    if has_time_range(model.window) and _is_coarser_by_chance(model, events, resolution):
        return model
    model = copy.copy(model)
    model.resolution = resolution
    return model


def _is_coarser_by_chance(model: DataMetadata, events: Events, resolution: float) -> bool:
    """Return whether `events` is a subset of the training data, or a few times at midnight."""
    if "resolution" in events.get_passed_options():
        return False
    log_odds = (
        len(events.times) * np.log(resolution / model.resolution) if model.resolution else np.inf
    )
    return log_odds < _MIN_MIDNIGHT_LOG_ODDS or is_training_subset(events, model.split_record)


def _find_coarser_resolution(events: Events, model_resolution: float | None) -> float | None:
    """Return the resolution of `events`, if enough distinct gaps show it to be the coarser one."""
    resolution, min_resolution = events.resolution, MIN_COARSER_GRID_RATIO * (model_resolution or 0)
    if not resolution or resolution < min_resolution:
        return None
    cell_counts = events.gaps[events.gaps > 0] / resolution
    is_on_grid = np.abs(cell_counts - np.rint(cell_counts)) < _GRID_TOLERANCE
    distinct_count = len(np.unique(np.rint(cell_counts[is_on_grid])))
    if (
        model_resolution
        and distinct_count >= _MIN_DISTINCT_GAPS
        and distinct_count * np.log(resolution / model_resolution) > _MIN_LOG_ODDS
        and is_on_grid.mean() > 0.5
    ):
        return resolution
    day = events.day_resolution
    return day if day and day >= min_resolution else None


def find_new_marks(events: Events, mark_names: tuple[str, ...]) -> list[str]:
    """Return the names of the marks that occur in `events` and are not in `mark_names`."""
    counts, model_marks = np.bincount(events.marks), set(mark_names)
    pairs = zip(events.mark_names, counts, strict=False)
    return [name for name, count in pairs if count and name not in model_marks]


def _reindex_marks(events: Events, mark_names: tuple[str, ...]) -> Events:
    """Number the marks in the order of `mark_names`. New marks get the indices after those."""
    if not mark_names or events.mark_names == mark_names or not len(events.times):
        return events
    if not events.n_marks:
        raise ValueError(
            f"the model was trained with {len(mark_names)} marks, but these events have none"
        )
    if new_marks := find_new_marks(events, mark_names):
        warn(
            f"the marks {new_marks[:10]} were not seen in training. Their events get the mean mark "
            "embedding, and only their times count in the log-likelihood."
        )
    index_by_name = {name: i for i, name in enumerate((*mark_names, *new_marks))}
    marks = np.array([index_by_name.get(name, -1) for name in events.mark_names])[events.marks]
    return events.replace(marks=marks, mark_names=tuple(index_by_name))


def is_new_mark(model: DataMetadata, events: Events) -> np.ndarray:
    """Return whether each of the preprocessed `events` has a mark that the model lacks."""
    return (events.marks >= len(model.mark_names)) & bool(model.mark_names)


def count_new_marks(model: DataMetadata, events: Events) -> np.ndarray:
    """Return, for each preprocessed sequence, the number of events with a mark the model lacks."""
    return np.bincount(events.sequence_indices[is_new_mark(model, events)], minlength=len(events))


def get_censoring_time(durations: Tensor, resolution: float | None) -> Tensor:
    """Return the time that a gap is known to exceed, after `durations` without an event.

    On a grid the cell at the end of the duration was empty too, which adds half a step.
    """
    return durations + (resolution or 0) / 2


def compute_gap_lower_bounds(
    model: DataMetadata, last_times: np.ndarray, times: np.ndarray
) -> Tensor:
    """Return the next gap's lower bound, given no event up to `times`. It is 0 for a NaN time."""
    elapsed = torch.from_numpy(times - last_times).to(model.device)
    if resolution := model.resolution:  # Only whole cells are known to contain no event.
        elapsed = (elapsed / resolution + CELL_BOUNDARY_TOLERANCE).floor() * resolution
    return get_censoring_time(elapsed, resolution).nan_to_num(0)


def _assign_holdout_groups(events: Events) -> np.ndarray:
    """Return a label for each scored event. A sequence and its duplicates have the same label."""
    if len(events) < _MIN_SEQUENCES_FOR_HOLDOUT:
        return np.arange(len(events.scored)) // _HOLDOUT_BLOCK_SIZE
    _, first_indices, inverse = np.unique(
        events.content_hashes, return_index=True, return_inverse=True
    )
    return first_indices[inverse][events.sequence_indices[events.scored]]


def extract_observations(events: Events) -> Observations:
    """Return the gaps and the right-censored durations on which a head is calibrated."""
    gaps, durations = events.gaps[events.scored], events.ends - events.last_times
    is_censored, resolution = ~np.isnan(durations), events.resolution or 0
    return build_observations(
        gaps,
        resolution,
        get_censoring_time(torch.from_numpy(durations[is_censored]), resolution),
        _assign_holdout_groups(events),
        events.calendar_offset + (events.times[events.scored] - gaps),
        events.calendar_offset + events.last_times[is_censored],
    )

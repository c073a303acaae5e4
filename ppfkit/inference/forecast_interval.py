"""The start and length of the interval that `forecast` and `sample_futures` predict over."""

from typing import Any

import numpy as np
from torch import Tensor

from ppfkit.data.events import Events
from ppfkit.data.resolution import CELL_BOUNDARY_TOLERANCE
from ppfkit.data.time_conversion import decode_times, encode_times
from ppfkit.data.units import convert_duration, parse_duration
from ppfkit.models.base import Model
from ppfkit.models.inputs.preprocessing import preprocess_events


def preprocess_events_and_horizon(
    model: Model, events: Events, horizon: Any
) -> tuple[Events, float]:
    """Convert both to the model's unit.

    A horizon without a unit is in the unit of `events`. But the default unit of datetimes depends
    on which rows a file has, so one that the model stores takes its place.
    """
    preprocessed, unit = preprocess_events(model, events), events.time_unit
    if events.origin and events.read_record and "time_unit" not in events.read_record.options:
        unit = model.reading.get("time_unit") or unit
    duration = parse_duration(horizon or 0, unit or model.time_unit)
    return preprocessed, convert_duration(duration, unit, preprocessed.time_unit)


def get_start_times(events: Events, now: Any) -> np.ndarray:
    """Return the time [sequence] up to which no further event occurred, or NaN if it is unknown.

    It is `now`, or by default the end of the observation window, unless outliers leave that open.
    """
    if now is None and events.inferred_end and events.inferred_end.is_revised:
        events.inferred_end.validate()
    start_times = (
        events.ends
        if now is None
        else np.broadcast_to(encode_times(now, events, "now"), len(events))
    )
    if len(invalid_indices := np.flatnonzero(start_times < events.last_times)):
        last_time = decode_times(events.last_times[invalid_indices[:1]], events)[0]
        raise ValueError(
            f"now is before the last event of sequence {events.ids[invalid_indices[0]]}, at "
            f"{last_time}. Pass a later now, or remove the later events with --until "
            "(events.until)."
        )
    return start_times


def round_to_resolution(gaps: Tensor, resolution: float | None) -> Tensor:
    """Round to the nearest multiple of `resolution`, if there is one, in float64."""
    if not resolution:
        return gaps.double()
    return (gaps.double() / resolution + 0.5 + CELL_BOUNDARY_TOLERANCE).floor() * resolution

"""Assignment of a time zone to events that were read as datetimes."""

from datetime import UTC

import numpy as np
import polars as pl

from .events import Events
from .time_conversion import decode_times
from .timezones import load_timezone
from .units import SECONDS_PER_UNIT


def _compute_utc_offsets(times: np.ndarray, events: Events, name: str) -> np.ndarray:
    """Return the zone's offset at each naive time, in the unit of `events`, or 0 if not finite."""
    is_finite, offsets = np.isfinite(times), np.zeros(times.shape)
    naive = decode_times(times[is_finite], events)
    zoned = naive.dt.replace_time_zone(name, ambiguous="earliest", non_existent="null")
    if zoned.has_nulls():
        raise ValueError(
            f"{naive.filter(zoned.is_null())[0]} does not exist in {name}, whose clocks skipped "
            "it. Pass the zone in which the times were written to --timezone (timezone=)."
        )
    microseconds = (naive.dt.epoch("us") - zoned.dt.epoch("us")).cast(pl.Float64).to_numpy()
    offsets[is_finite] = microseconds / (1e6 * SECONDS_PER_UNIT[events.time_unit or ""])
    return offsets


def assign_timezone(events: Events, name: str) -> Events:
    """Return `events` in the zone `name`. Naive datetimes are taken as local to it.

    A naive time in an hour that is repeated is taken as its first occurrence.
    """
    zone, timezone = load_timezone(name), None if name == "UTC" else name
    if events.origin is None:
        raise ValueError(
            "--timezone (timezone=) requires dates, but the times are numbers. To read Unix "
            "seconds as dates, pass --time-format %s."
        )
    is_unix_time = "%s" in events.get_passed_options().get("time_format", "")
    if events.origin.tzinfo or is_unix_time:
        origin = events.origin.replace(tzinfo=events.origin.tzinfo or UTC)
        return events.replace(origin=origin.astimezone(zone), timezone=timezone)
    origin_offset = _compute_utc_offsets(np.zeros(1), events, name)
    return events.map_times(
        lambda times: times - (_compute_utc_offsets(times, events, name) - origin_offset),
        origin=events.origin.replace(tzinfo=zone),
        timezone=timezone,
    )

"""Conversion between the user's numbers or datetimes and the float64 times that `Events` holds."""

from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

import numpy as np
import polars as pl

from .time_parsing import parse_times
from .units import SECONDS_PER_UNIT


class TimeAxis(Protocol):
    """The members of `Events` that define its time axis, and its number of sequences."""

    @property
    def origin(self) -> datetime | None: ...
    @property
    def time_unit(self) -> str | None: ...
    @property
    def epoch(self) -> int: ...
    @property
    def day_first(self) -> bool | None: ...
    def __len__(self) -> int: ...


def subtract_origin(datetimes: pl.Series, origin: datetime, unit: str) -> np.ndarray:
    """Return the time from `origin` to each datetime, in `unit`."""
    if (getattr(datetimes.dtype, "time_zone", None) is None) != (origin.tzinfo is None):
        raise ValueError(
            f"{datetimes.name or 'the date'} and the event times must both have a time zone, "
            "or neither"
        )
    microseconds = datetimes.dt.epoch("us") - pl.Series([origin]).dt.epoch("us")[0]
    microseconds = microseconds.cast(pl.Float64)
    if getattr(datetimes.dtype, "time_unit", None) == "ns":
        microseconds += datetimes.dt.nanosecond() % 1000 / 1000
    return microseconds.to_numpy() / (1e6 * SECONDS_PER_UNIT[unit])


def subtract_epoch(numbers: pl.Series, epoch: int) -> np.ndarray:
    """Subtract `epoch` before the cast to float64, so that large integers stay distinct."""
    return (numbers - epoch if epoch else numbers).cast(pl.Float64).to_numpy()


def encode_times(values: Any, events: TimeAxis, name: str) -> np.ndarray:
    """Convert numbers, datetimes or strings to the time axis of `events`.

    `values` is one time, or one for each sequence. `name` is the parameter that errors name.
    """
    array = np.atleast_1d(values)
    if array.dtype.kind == "M" and array.dtype != "datetime64[ns]":
        array = array.astype("datetime64[us]")
    column = pl.Series(name, array.tolist() if array.dtype == object else array)
    if len(column) not in (1, len(events)):
        raise ValueError(
            f"{name} must be one time, or one for each of the {len(events)} sequences; "
            f"got {len(column)}"
        )

    def make_error(index: int, reason: str) -> ValueError:
        return ValueError(f"{name}: {column[index]!r} {reason}")

    parsed = parse_times(column, make_error, events.day_first).values
    if (parsed.dtype == pl.Datetime) != (events.origin is not None):
        expected_type = "date" if events.origin else "number"
        raise ValueError(
            f"{name} must be a {expected_type}, as the event times are; got {values!r:.60}"
        )
    if events.origin is None or events.time_unit is None:
        times = subtract_epoch(parsed, events.epoch)
    else:
        if events.origin.tzinfo and not getattr(parsed.dtype, "time_zone", None):
            parsed = parsed.dt.replace_time_zone(str(events.origin.tzinfo))
        times = subtract_origin(parsed, events.origin, events.time_unit)
    if not np.isfinite(times).all():
        raise ValueError(f"{name} must be finite; got {times[~np.isfinite(times)][0]}")
    return times


def format_time(time: float, events: TimeAxis, rounding: int = 0) -> str:
    """Format one time as an option accepts it. `rounding` 1 or -1 rounds it up or down."""
    value = decode_times(np.array([time]), events)[0]
    if not isinstance(value, datetime):
        error = rounding and rounding * (encode_times(value, events, "time")[0] - time)
        return str(value + rounding * (error < 0)).removesuffix(".0")
    if rounding and rounding * (encode_times(value, events, "time")[0] - time) < 0:
        value += rounding * timedelta(microseconds=1)
    return value.isoformat().removesuffix("T00:00:00")


def decode_times(times: np.ndarray, events: TimeAxis) -> pl.Series:
    """Convert `times` back to the numbers or datetimes from which `events` was read.

    NaN becomes null. Datetimes are clamped to 9999-12-31, and integers to the range of int64.
    """
    if events.epoch:
        max_time = np.nextafter(np.iinfo(np.int64).max - events.epoch, 0)
        integer_times = pl.Series(np.minimum(np.rint(times), max_time), nan_to_null=True)
        return integer_times.cast(pl.Int64) + events.epoch
    if events.origin is None or events.time_unit is None:
        return pl.Series(times, nan_to_null=True)
    origin = pl.Series([events.origin])
    origin_us = origin.dt.epoch("us")[0]
    max_us = datetime(9999, 12, 31, tzinfo=UTC).timestamp() * 1e6
    offsets_us = np.rint(times * (1e6 * SECONDS_PER_UNIT[events.time_unit]))
    offsets_us = np.minimum(offsets_us, max_us - origin_us)
    return (pl.Series(offsets_us, nan_to_null=True).cast(pl.Int64) + origin_us).cast(origin.dtype)

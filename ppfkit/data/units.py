"""Time units, and the parsing and conversion of durations."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np

SECONDS_PER_UNIT = {
    "microseconds": 1e-6,
    "milliseconds": 1e-3,
    "seconds": 1.0,
    "minutes": 60.0,
    "hours": 3600.0,
    "days": 86400.0,
    "weeks": 7 * 86400.0,
    "years": 365.25 * 86400,
}
_ABBREVIATIONS = {"us": "microseconds", "ms": "milliseconds", "sec": "seconds", "min": "minutes"}
_ABBREVIATIONS |= {name[0]: name for name in ("seconds", "hours", "days", "weeks", "years")}
_DURATION_PATTERN = re.compile(r"\s*([\d.]+(?:[eE][+-]?\d+|/0*[1-9]\d*)?)\s*([A-Za-z]*)\s*")


def normalize_unit(name: str) -> str:
    """Return the full name of a supported unit. Any other name is a label, and is unchanged."""
    lowercase = name.lower()
    full_names = (unit for unit in SECONDS_PER_UNIT if unit in (lowercase, lowercase + "s"))
    return _ABBREVIATIONS.get(lowercase) or next(full_names, name)


def _get_total_seconds(duration: np.timedelta64 | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return duration / np.timedelta64(1, "s")


def format_duration(duration: Any) -> str:
    """Return `duration` as a string that JSON can store and `parse_duration` accepts."""
    if isinstance(duration, np.timedelta64 | timedelta):
        return f"{_get_total_seconds(duration)}s"
    return str(duration)


def convert_duration(duration: float, source_unit: str | None, target_unit: str | None) -> float:
    """Convert between units. Without a `source_unit`, `duration` is already in `target_unit`."""
    if not source_unit or source_unit == target_unit:
        return duration
    if source_unit not in SECONDS_PER_UNIT or target_unit not in SECONDS_PER_UNIT:
        raise ValueError(
            f"cannot convert {duration:g} {source_unit} to the data's unit "
            f"({target_unit or 'not stated'}); the units are {', '.join(SECONDS_PER_UNIT)}"
        )
    return duration * (SECONDS_PER_UNIT[source_unit] / SECONDS_PER_UNIT[target_unit])


def parse_duration(duration: Any, unit: str | None) -> float:
    """Convert a number, a timedelta, or a string such as "1/12", "36h" or "7 days", to `unit`."""
    if isinstance(duration, np.timedelta64 | timedelta):
        duration = convert_duration(_get_total_seconds(duration), "seconds", unit)
    elif isinstance(duration, str):
        match = _DURATION_PATTERN.fullmatch(duration)
        if match is None:
            raise ValueError(f"{duration!r} is not a duration such as 2.5, 1/12 or 7d")
        duration = convert_duration(float(Fraction(match[1])), normalize_unit(match[2]), unit)
    if not 0 <= duration < math.inf:
        raise ValueError(f"a duration must be finite and non-negative; got {duration}")
    return float(duration)

"""Time zones: their UTC offsets over time, and the zone that a file's own offsets imply.

A zone is named as in the IANA database. Importing this module needs only NumPy.
"""

import bisect
import functools
import itertools
import zoneinfo
from collections.abc import Iterator
from datetime import datetime

import numpy as np

_WEEK = 7 * 86400  # In seconds. No zone's offset changes and changes back within less.
_TRANSITION_RANGE = range(0, 130 * 53 * _WEEK, _WEEK)  # Unix times, from 1970 to beyond 2100.

# Of the zones that match a file's offsets, the first is taken: a fixed offset, or one of these.
_POPULOUS_ZONES = (
    "Europe/Berlin", "Europe/London", "Europe/Athens", "America/New_York", "America/Chicago",
    "America/Denver", "America/Los_Angeles", "Australia/Sydney", "Asia/Kolkata",
)  # fmt: skip
_MIN_MATCHING_FRACTION = 0.9  # Of rows. With fewer, the offsets come from several zones.


def load_timezone(name: str) -> zoneinfo.ZoneInfo:
    """Return the zone, or raise `ValueError` if the database lacks it."""
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
        raise ValueError(
            f"--timezone (timezone=) must be an IANA name such as Europe/Berlin; got {name!r:.60}"
        ) from None


def _get_offset(zone: zoneinfo.ZoneInfo, unix_time: int) -> int:
    offset = datetime.fromtimestamp(unix_time, zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


@functools.cache
def find_transitions(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the n Unix times at which the offset changes, and the n + 1 offsets in seconds."""
    get_offset = functools.partial(_get_offset, load_timezone(name))
    times, offsets = [], [get_offset(_TRANSITION_RANGE[0])]
    for start, end in itertools.pairwise(_TRANSITION_RANGE):
        if (offset := get_offset(end)) != offsets[-1]:
            seconds = range(start, end + 1)
            index = bisect.bisect_left(
                seconds, True, key=lambda time: get_offset(time) != offsets[-1]
            )
            times.append(seconds[index])
            offsets.append(offset)
    return np.array(times, float), np.array(offsets, float)


def _iterate_candidate_zones() -> Iterator[str]:
    yield "UTC"
    yield from (f"Etc/GMT{hours:+d}" for hours in range(-14, 13) if hours)
    yield from _POPULOUS_ZONES
    yield from sorted(name for name in zoneinfo.available_timezones() if "/" in name)


def infer_timezone(unix_times: list[int], offsets: list[int]) -> str:
    """Return the zone that best matches these `offsets` in seconds, or UTC if none is close."""
    best_name, min_mismatch_count = "UTC", int((1 - _MIN_MATCHING_FRACTION) * len(offsets)) + 1
    for name in _iterate_candidate_zones():
        zone, pairs = load_timezone(name), zip(unix_times, offsets, strict=True)
        mismatches = (time for time, offset in pairs if _get_offset(zone, time) != offset)
        mismatch_count = len(list(itertools.islice(mismatches, min_mismatch_count)))
        if not mismatch_count:
            return name
        if mismatch_count < min_mismatch_count:
            best_name, min_mismatch_count = name, mismatch_count
    return best_name

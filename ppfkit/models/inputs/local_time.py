"""The local time of a zone, in which the clock of a `PPF` reads calendar times.

Times and gaps stay in UTC, so durations are elapsed time. Only the clock sees local time. To keep
the map between the two invertible, a change of offset by an hour is spread over the hour on either
side of it. Outside those two hours of the night the map is exact, also for a gap that spans them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit.data.events import CALENDAR_ORIGIN_UNIX_TIME, Events
from ppfkit.data.timezones import find_transitions
from ppfkit.data.units import SECONDS_PER_UNIT
from ppfkit.distributions.clock import Clock, ClockTransform
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.distributions.transforms import ComposeTransform, Interval

_STATE_SIZE = 96  # In bytes, for the names of the zone and of the unit.


class _TimeMap(NamedTuple):
    """The map t -> t + offset(t). The offset is linear between `knots`, and constant outside."""

    knots: Tensor
    offsets: Tensor

    def invert(self) -> "_TimeMap":
        return _TimeMap(self.knots + self.offsets, -self.offsets)

    def compute_offsets(self, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the offset at each time, its slope, and the index of its linear segment."""
        times = times.nan_to_num().clamp(self.knots[0], self.knots[-1])
        segments = torch.searchsorted(self.knots[1:-1], times.detach().contiguous(), right=True)
        slopes = (self.offsets.diff() / self.knots.diff())[segments]
        return self.offsets[segments] + slopes * (times - self.knots[segments]), slopes, segments

    def map_times(self, times: Tensor) -> Tensor:
        return times + self.compute_offsets(times)[0]

    def map_durations(self, starts: Tensor, durations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the length of each interval's image, and the log slope at its end."""
        start_offsets, start_slopes, start_segments = self.compute_offsets(starts)
        end_offsets, end_slopes, end_segments = self.compute_offsets(starts + durations)
        # Within one segment, a difference of offsets would cancel for a short duration.
        lengths = torch.where(
            start_segments == end_segments,
            durations * (1 + start_slopes),
            durations + (end_offsets - start_offsets),
        )
        return lengths, end_slopes.log1p()


@functools.cache
def _tabulate_offsets(timezone: str, time_unit: str) -> np.ndarray:
    """Return [2, knot]: the calendar times and the offsets of the map from UTC to local time."""
    times, offsets = find_transitions(timezone)
    half_widths = np.abs(np.diff(offsets))
    knots = np.stack([times - half_widths, times + half_widths], 1).ravel()
    # A constant segment at each end, so that the table is never empty.
    margin = SECONDS_PER_UNIT["weeks"]
    knots = np.concatenate([[-margin], knots, [knots.max(initial=0) + margin]])
    table = np.stack([knots - CALENDAR_ORIGIN_UNIX_TIME, offsets.repeat(2)])
    return table / SECONDS_PER_UNIT[time_unit]


@dataclasses.dataclass(frozen=True)
class _LocalClockTransform(ClockTransform):
    """Maps an elapsed time to a local duration, and that to operational time."""

    to_local: _TimeMap
    utc_start: Tensor  # [*batch, 1], the calendar time at which the gap begins

    def _localize(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        return self.to_local.map_durations(self.utc_start[..., 0], gaps.double())

    def _convert_to_elapsed(self, durations: Tensor) -> Tensor:
        local_start = self.to_local.map_times(self.utc_start[..., 0])
        return self.to_local.invert().map_durations(local_start, durations.double())[0]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        durations, log_slope = self._localize(x)
        operational_time, log_rate = super().forward(durations)
        return operational_time, log_rate + log_slope.to(self.dtype)

    def inverse(self, y: Tensor) -> Tensor:
        return self._convert_to_elapsed(super().inverse(y.double())).to(y.dtype)

    def transform_interval(self, interval: Interval) -> Interval:
        low, starts = self._localize(interval.low)[0], self.utc_start[..., 0] + interval.low
        width = self.to_local.map_durations(starts, interval.log_width.double().exp())[0]
        return super().transform_interval(Interval(low, low + width, width.log()))

    def get_breakpoints(self) -> Tensor:
        return self._convert_to_elapsed(super().get_breakpoints())

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return dataclasses.replace(
            self, start=function(self.start), utc_start=function(self.utc_start)
        )


class LocalTime(nn.Module):
    """A time zone, for calendar times in one unit. Both names are in its `state_dict`."""

    def __init__(self, timezone: str = "UTC", time_unit: str = "seconds") -> None:
        super().__init__()
        self.timezone, self.time_unit = timezone, time_unit

    @classmethod
    def from_events(cls, events: Events) -> Self | None:
        """Return the local time of `events`, or None if their times need no conversion."""
        return (
            cls(events.timezone, events.time_unit) if events.timezone and events.time_unit else None
        )

    def _get_map(self, device: torch.device | str) -> _TimeMap:
        table = _tabulate_offsets(self.timezone, self.time_unit)
        return _TimeMap(*torch.from_numpy(table).to(device))

    def forward(self, times: Tensor) -> Tensor:
        """Convert calendar times from UTC to local time, in float64."""
        return self._get_map(times.device).map_times(times.double())

    def localize_events(self, events: Events) -> Events:
        """Return `events` with the same `calendar_offset`, and with local times and durations."""

        def localize_times(times: np.ndarray) -> np.ndarray:
            calendar_times = torch.from_numpy(events.calendar_offset + times)
            return times + self._get_map("cpu").compute_offsets(calendar_times)[0].numpy()

        return events.map_times(localize_times, stated_resolution=events.resolution or 0.0)

    def encode_times(self, times: Tensor, clock: Clock) -> Tensor:
        """Return [..., 2], the index of the local period and the time in it, which fit float32."""
        # `Clock` adds this half step again: a recorded time stands for the middle of its cell.
        local_times = self(times + clock.step / 2) - clock.step / 2
        phases = local_times.remainder(clock.period)
        return torch.stack([((local_times - phases) / clock.period).round(), phases], -1)

    def localize_clock(
        self, distribution: GapDistribution, encoded_times: Tensor, clock: Clock
    ) -> GapDistribution:
        """Make `distribution` follow any change of offset after the result of `encode_times`."""
        transform, *other_parts = distribution.transform.parts
        assert isinstance(transform, ClockTransform)
        period_indices, phases = encoded_times.detach().double().split(1, -1)
        to_local = self._get_map(phases.device)
        local_start = period_indices * clock.period + phases + clock.step / 2
        utc_start = to_local.invert().map_times(local_start)
        local_clock = _LocalClockTransform(
            **vars(transform), to_local=to_local, utc_start=utc_start
        )
        return distribution.rebuild(
            distribution.base, ComposeTransform((local_clock, *other_parts))
        )

    def get_extra_state(self) -> Tensor:
        names = f"{self.timezone} {self.time_unit}".encode().ljust(_STATE_SIZE)
        return torch.tensor(list(names), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.timezone, self.time_unit = bytes(state.to(torch.uint8).tolist()).decode().split()
        find_transitions(self.timezone)  # It raises if this machine's database lacks the zone.

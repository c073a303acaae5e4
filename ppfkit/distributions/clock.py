"""The clock, a periodic time warp. Operational time is the integral of its rate, of mean 1."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .kernels import dispatch
from .kernels.cpp import ClockInverseKernel, ClockKernel
from .transforms import Interval, Transform, gather_entries

DAYS_PER_PERIOD, BINS_PER_DAY = 7, 48  # The names suit a week, but every period is divided so.
BIN_COUNT = DAYS_PER_PERIOD * BINS_PER_DAY
_MIN_LOG_RATE = -16.0  # relative to the mean, so that float64 resolves each bin's operational time
# The trainable log rate is a sum of terms for the time of day, the day, each 24th of the period and
# each hour of the week. The first two have the most data per parameter, so they learn the fastest.
_TERM_WEIGHTS = (3.0, 3.0, 1.0, 0.3)
_TERM_SIZES = (BINS_PER_DAY, DAYS_PER_PERIOD, 24, BIN_COUNT // 2)


def _accumulate_rates(rates: Tensor) -> Tensor:
    """Return the operational time at each bin edge of two consecutive periods."""
    return pad(rates.repeat(2).cumsum(0), (1, 0))


def _locate_bin(start: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the bin that contains `start`, and the distance to that bin's end."""
    edge = start.detach().floor()
    return edge.nan_to_num().long() % BIN_COUNT, edge + 1 - start


@dataclasses.dataclass(frozen=True)
class ClockTransform(Transform):
    """Maps a gap that begins at `start` to its operational time. It computes in float64 bins."""

    rates: Tensor
    bin_width: float
    start: Tensor  # [*batch, 1], in bins from the start of the period
    dtype: torch.dtype  # of the log slope

    def _forward_reference(
        self, rates: Tensor, start: Tensor, gap: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The partial bins at both ends are added separately, so short gaps have no cancellation.
        (first, first_length), cumulative = _locate_bin(start), _accumulate_rates(rates)
        length = gap / self.bin_width
        excess = (length - first_length).clamp(min=0)
        full_bins = excess.detach().floor()
        wrapped_bins = full_bins.remainder(BIN_COUNT)
        last = first + 1 + wrapped_bins.nan_to_num().long()
        first_rate = gather_entries(rates, first)
        last_rate = gather_entries(rates, last % BIN_COUNT)
        interior = (
            gather_entries(cumulative, last)
            - gather_entries(cumulative, first + 1)
            + (full_bins - wrapped_bins)
        )
        integral = (
            first_rate * length.minimum(first_length) + interior + last_rate * (excess - full_bins)
        )
        operational_time = integral * self.bin_width
        return operational_time, torch.where(length < first_length, first_rate, last_rate).log()

    def _inverse_reference(self, rates: Tensor, start: Tensor, y: Tensor) -> Tensor:
        (first, first_length), cumulative = _locate_bin(start), _accumulate_rates(rates)
        integral, first_rate = y / self.bin_width, gather_entries(rates, first)
        excess = integral - first_rate * first_length
        wrapped_excess = excess.nan_to_num().remainder(BIN_COUNT)
        target = gather_entries(cumulative, first + 1) + wrapped_excess
        edges = cumulative[1:-1].detach()
        last = torch.searchsorted(edges, target.detach().contiguous(), right=True)
        last_integral = target - gather_entries(cumulative, last)
        last_length = last_integral / gather_entries(rates, last % BIN_COUNT)
        length = first_length + (excess - wrapped_excess) + (last - first - 1) + last_length
        return torch.where(excess < 0, integral / first_rate, length) * self.bin_width

    def _compute_operational_time(self, start: Tensor, gap: Tensor) -> tuple[Tensor, ...]:
        """Return the operational time of `gap`, and the log rate at its end."""
        inputs = self.rates, start, gap.double()
        if dispatch.can_use_cpp(*inputs):
            kernel = ClockKernel(self.bin_width)
            return dispatch.run_kernel(kernel, self._forward_reference, *inputs)
        return self._forward_reference(*inputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        operational_time, log_rate = self._compute_operational_time(self.start[..., 0], x)
        return operational_time, log_rate.to(self.dtype)

    def inverse(self, y: Tensor) -> Tensor:
        inputs = self.rates, self.start[..., 0], y.double()
        if dispatch.can_use_cpp(*inputs):
            kernel = ClockInverseKernel(ClockKernel(self.bin_width))
            return dispatch.run_kernel(kernel, self._inverse_reference, *inputs)[0].to(y.dtype)
        return self._inverse_reference(*inputs).to(y.dtype)

    def transform_interval(self, interval: Interval) -> Interval:
        low, log_width = interval.low.double(), interval.log_width.double()
        interval_start = (self.start[..., 0] + low / self.bin_width).remainder(BIN_COUNT)
        y_width = self._compute_operational_time(interval_start, log_width.exp())[0]
        y_low = self._compute_operational_time(self.start[..., 0], low)[0]
        return Interval(y_low, y_low + y_width, y_width.log())

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> "ClockTransform":
        return dataclasses.replace(self, dtype=torch.float64)

    def get_breakpoints(self) -> Tensor:
        """Return the bin edges within one period after `start`."""
        first_length = _locate_bin(self.start[..., 0])[1]
        offsets = torch.arange(BIN_COUNT, device=first_length.device)[:, None]
        return (offsets + first_length) * self.bin_width

    @property
    def is_shared(self) -> bool:
        return False

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ClockTransform":
        return dataclasses.replace(self, start=function(self.start))


class Clock(nn.Module):
    """The periodic rate. Its log is the sum of the calibrated `fitted` and the trained `terms`."""

    fitted: Tensor

    def __init__(self, period: float) -> None:
        super().__init__()
        if not 0 < period < math.inf:
            raise ValueError(f"period must be positive and finite, got {period}")
        self.period = float(period)
        self.step = 0.0  # The grid step. A recorded time denotes the start of its cell.
        self.register_buffer("fitted", torch.zeros(BIN_COUNT))
        self.terms = nn.Parameter(torch.zeros(sum(_TERM_SIZES)))

    @property
    def rates(self) -> Tensor:
        """The rate in each of the period's equal bins, in float64 and with mean 1."""
        terms = self.terms.split(_TERM_SIZES)
        daily, *others = (weight * term for weight, term in zip(_TERM_WEIGHTS, terms, strict=True))
        learned = daily.repeat(DAYS_PER_PERIOD) + sum(
            term.repeat_interleave(BIN_COUNT // len(term)) for term in others
        )
        log_fractions = (self.fitted + learned).double().log_softmax(0)
        return BIN_COUNT * log_fractions.clamp(min=_MIN_LOG_RATE - math.log(BIN_COUNT)).softmax(0)

    def set_log_rates(self, log_rates: np.ndarray | None) -> None:
        """Set the initial log rates. All zeros freeze the clock, and None leaves it to training."""
        initial = np.zeros(BIN_COUNT) if log_rates is None else log_rates
        self.fitted.copy_(torch.from_numpy(initial))
        nn.init.zeros_(self.terms).requires_grad_(log_rates is None or bool(log_rates.any()))

    def forward(self, start_times: Tensor) -> ClockTransform:
        bin_width = self.period / BIN_COUNT
        start = (start_times.double() + self.step / 2).remainder(self.period) / bin_width
        return ClockTransform(self.rates, bin_width, start[..., None], self.fitted.dtype)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.period, self.step], dtype=torch.float64, device=self.terms.device)

    def set_extra_state(self, state: Tensor) -> None:
        self.period, self.step = state.tolist()

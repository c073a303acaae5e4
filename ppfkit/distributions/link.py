"""The hazard link, a Gaussianizing transform: x = ndtri(1 - exp(-H(gap))).

H is the marginal cumulative hazard of the gaps, so x is marginally standard normal. H is linear
on each piece but the last, which is a generalized Pareto tail of shape xi >= 0:

    H(gap) = H(knot) + log(1 + xi rate (gap - knot)) / xi.

At xi = 0 that piece is linear too. The first piece gives a power-law left tail.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit.utils import torch_compat

from .grid import Grid
from .kernels import dispatch
from .kernels.cpp import TransformKernel, TransformOp
from .kernels.dispatch import Reference
from .latent.families import Normal
from .transforms import ComposeTransform, Interval, Transform, gather_entries

PIECE_COUNT = 1024
# These bounds keep x, and its square in float32, finite.
MIN_CUMULATIVE_HAZARD, MAX_CUMULATIVE_HAZARD = 1e-300, 1e30
# Before calibration, the link approximates log(gap) wherever |log(gap)| is below this.
_MAX_UNFITTED_LOG_GAP = 24.0
# For an interval in x of smaller relative width, high - low loses too many digits.
_MIN_RELATIVE_WIDTH = 1e-6
# These bounds on the tail's 1 + xi rate (gap - knot) keep it and its derivatives finite.
MAX_TAIL_GROWTH, _MAX_LOG_TAIL_GROWTH = 1e300, 500.0


def _find_piece(piece_starts: Tensor, values: Tensor) -> Tensor:
    return torch.searchsorted(piece_starts[1:], values.detach().contiguous(), right=True)


class CumulativeHazard(NamedTuple):
    """H, the integral of a piecewise-constant hazard with a generalized Pareto tail.

    It is in float64, because a range without gaps adds less to H than float32 resolves.
    """

    knots: Tensor  # the start of each piece
    rates: Tensor  # the hazard at each knot
    knot_values: Tensor  # H at each knot
    tail_shape: Tensor

    @classmethod
    def from_rates(cls, knots: Tensor, rates: Tensor, tail_shape: Tensor) -> "CumulativeHazard":
        knot_values = nn.functional.pad((rates[:-1] * knots.diff()).cumsum(0), (1, 0))
        return cls(knots, rates, knot_values, tail_shape)

    def _gather_piece(self, piece: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the knot, the rate, H at the knot, and the shape, which is 0 before the tail."""
        knot, rate, knot_value = (gather_entries(table, piece) for table in self[:3])
        return knot, rate, knot_value, self.tail_shape * (piece == len(self.knots) - 1)

    @staticmethod
    def _integrate_piece(linear_increment: Tensor, shape: Tensor) -> tuple[Tensor, Tensor]:
        """Return the increment of H, and the log of the factor by which the hazard falls."""
        is_curved = shape > 0
        growth = (shape * linear_increment.where(is_curved, 0)).clamp(max=MAX_TAIL_GROWTH)
        log_decay = growth.log1p()
        increment = torch.where(is_curved, log_decay / shape.where(is_curved, 1), linear_increment)
        return increment, log_decay

    def evaluate(self, gap: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return H(gap), the log hazard, and the index of the piece that contains `gap`."""
        piece = _find_piece(self.knots, gap)
        knot, rate, knot_value, shape = self._gather_piece(piece)
        increment, log_decay = self._integrate_piece(rate * (gap - knot), shape)
        return knot_value + increment, rate.log() - log_decay, piece

    def invert(self, value: Tensor) -> Tensor:
        knot, rate, knot_value, shape = self._gather_piece(_find_piece(self.knot_values, value))
        increment, is_curved = value - knot_value, (shape > 0) & (value < math.inf)
        growth = (shape * increment.where(is_curved, 0)).clamp(max=_MAX_LOG_TAIL_GROWTH).expm1()
        return knot + torch.where(is_curved, growth / shape.where(is_curved, 1), increment) / rate

    def compute_log_increment(
        self, ends: Tensor, log_hazards: Tensor, pieces: Tensor, log_width: Tensor
    ) -> Tensor:
        """Return log(H(ends[1]) - H(ends[0])), summed by piece to avoid cancellation."""
        first, last = pieces
        second = (first + 1).minimum(last)
        knot, rate, knot_value, shape = self._gather_piece(last)
        increment = (
            gather_entries(self.rates, first) * (gather_entries(self.knots, second) - ends[0])
            + (knot_value - gather_entries(self.knot_values, second))
            + self._integrate_piece(rate * (ends[1] - knot), shape)[0]
        )
        # The ends' geometric mean hazard is exact before the tail, and for a narrow interval in it.
        is_one_piece = first == last
        return torch.where(
            is_one_piece,
            log_hazards.mean(0) + log_width,
            increment.masked_fill(is_one_piece, 1).log(),
        )


@dataclasses.dataclass(frozen=True)
class _HazardReference(Transform):
    """The PyTorch reference of the link's kernels."""

    hazard: CumulativeHazard
    dtype: torch.dtype  # of the link's output

    def _gaussianize(self, gap: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return x, log dx/dH, the log hazard and the piece index, for a float64 `gap`."""
        value, log_hazard, piece = self.hazard.evaluate(gap)
        value = value.clamp(MIN_CUMULATIVE_HAZARD, MAX_CUMULATIVE_HAZARD)
        return *Normal.invert_cumulative_hazard(value), log_hazard, piece

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, log_slope, log_hazard, _ = self._gaussianize(x.double())
        return y.to(self.dtype), (log_slope + log_hazard).to(self.dtype)

    def inverse(self, y: Tensor) -> Tensor:
        gap = self.hazard.invert(Normal.cumulative_hazard(y.double()))
        # A heavy tail can overflow, but an infinite gap would mean that no event occurs.
        bounds = torch.finfo(y.dtype)
        return gap.clamp(bounds.tiny, bounds.max).masked_fill(y == math.inf, math.inf).to(y.dtype)

    def transform_interval(self, interval: Interval) -> Interval:
        ends = torch.stack([interval.low, interval.high]).double()
        (low, high), log_slopes, log_hazards, pieces = self._gaussianize(ends)
        log_increment = self.hazard.compute_log_increment(
            ends, log_hazards, pieces, interval.log_width
        )
        is_wide = high - low > _MIN_RELATIVE_WIDTH * (1 + high.abs())
        log_width = torch.where(
            is_wide, (high - low).where(is_wide, 1).log(), log_increment + log_slopes.mean(0)
        )
        return Interval(low.to(self.dtype), high.to(self.dtype), log_width.to(self.dtype))


@dataclasses.dataclass(frozen=True)
class HazardTransform(Transform):
    """The link. It runs the C++ kernels where they apply, and otherwise the reference.

    The fields are the buffers of `HazardLink`, which describes their layout.
    """

    knots: Tensor
    log_rates: Tensor

    @property
    def tail_shape(self) -> Tensor:
        return -self.knots[0]

    @property
    def point_forecast_limit(self) -> Tensor:
        """The gap at which to cap a point forecast: the start of a heavy tail, and otherwise inf.

        A heavy tail is an extrapolation beyond every training gap, yet it can dominate a mean.
        """
        return torch.where(self.tail_shape > 0, self.knots[-1].double(), math.inf)

    def _get_piece_starts(self) -> Tensor:
        return self.knots.double().clamp(min=0)

    def build_reference(self) -> Transform:
        hazard = CumulativeHazard.from_rates(
            self._get_piece_starts(), self.log_rates.double().exp(), self.tail_shape.double()
        )
        return _HazardReference(hazard, self.knots.dtype)

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> "HazardTransform":
        return HazardTransform(self.knots.double(), self.log_rates.double())

    def _run_op(
        self, op: TransformOp, output_count: int, reference: Reference, *inputs: Tensor
    ) -> Any:
        tables = self.knots, self.log_rates
        if any(t.requires_grad for t in tables) or not dispatch.can_use_cpp(*tables, *inputs):
            return reference(*inputs)
        dtype = inputs[0].dtype if op is TransformOp.LINK_INVERSE else self.knots.dtype
        kernel = TransformKernel(op, dtype, output_count, tables)
        return dispatch.run_kernel(kernel, reference, *inputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def run_reference(x: Tensor) -> tuple[Tensor, Tensor]:
            return self.build_reference().forward(x)

        return self._run_op(TransformOp.LINK_FORWARD, 2, run_reference, x)

    def inverse(self, y: Tensor) -> Tensor:
        def run_reference(y: Tensor) -> list[Tensor]:
            return [self.build_reference().inverse(y)]

        return self._run_op(TransformOp.LINK_INVERSE, 1, run_reference, y)[0]

    def transform_interval(self, interval: Interval) -> Interval:
        def run_reference(*fields: Tensor) -> Interval:
            return self.build_reference().transform_interval(Interval(*fields))

        return Interval(*self._run_op(TransformOp.LINK_INTERVAL, 3, run_reference, *interval))

    def get_breakpoints(self) -> Tensor:
        knots = self._get_piece_starts()
        if torch_compat.is_eager_on_cpu(knots):  # On a GPU, `unique` would synchronize.
            knots = knots.unique()
        return knots[1:, None]


def find_link(transform: ComposeTransform) -> HazardTransform | None:
    """Return the hazard link among the parts of `transform`, if there is one."""
    return next((part for part in transform.parts if isinstance(part, HazardTransform)), None)


class HazardLink(nn.Module):
    """The link's buffers. Their size is fixed, so that any state dict loads into any head.

    The link has no trainable parameters. The base distribution models the effect of the history,
    so the pooled gaps determine the link, and cross-validation regularizes it better than
    gradient descent would.

    Attributes:
        knots: The start of each piece. The first piece always starts at zero, so its entry holds
            minus the tail's shape instead. The table stays sorted, and a checkpoint of a link with
            an exponential tail has the same keys and shapes as any other.
        log_rates: The log hazard at the start of each piece.
    """

    knots: Tensor
    log_rates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.grid = Grid()
        self.register_buffer("knots", torch.empty(PIECE_COUNT))
        self.register_buffer("log_rates", torch.empty(PIECE_COUNT))
        bound = _MAX_UNFITTED_LOG_GAP
        x = torch.linspace(-bound, bound, PIECE_COUNT, dtype=torch.float64, device="cpu")
        knots, knot_values = (np.append(0, t) for t in (x.exp(), Normal.cumulative_hazard(x)))
        self.set_hazard(knots[:-1], np.diff(knot_values) / np.diff(knots))

    def set_hazard(self, knots: np.ndarray, rates: np.ndarray, tail_shape: float = 0.0) -> None:
        """Store a hazard, padded with copies of its last piece, which is the tail."""
        knots = np.append(0 - tail_shape, knots[1:])
        for buffer, values in (self.knots, knots), (self.log_rates, np.log(rates)):
            buffer.copy_(torch.from_numpy(np.pad(values, (0, PIECE_COUNT - len(values)), "edge")))

    def forward(self) -> HazardTransform:
        return HazardTransform(self.knots, self.log_rates)

    # The grid holds Python floats, so branching on it causes no GPU synchronization or graph break.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.grid, dtype=torch.float64, device=self.knots.device)

    def set_extra_state(self, state: Tensor) -> None:
        self.grid = Grid(*state.tolist())

"""The increasing transforms from a gap to the latent variable z, and their composition."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.flow.cnf import CNF

from .kernels import dispatch
from .kernels.cpp import FlowIntervalKernel, TransformKernel, TransformOp

# The error of Simpson's rule is width^4 f''''/2880. This smaller divisor adds a margin, because
# the fourth derivative is estimated from three slopes.
_SIMPSON_ERROR_DIVISOR = 200
_SOLVER_ERROR_PER_TOLERANCE = 0.2  # the typical error of a solve, relative to its tolerance
# Within this distance of an anchor, relative to 1 + |anchor|, the trapezoid rule on a flow's slope
# is more precise than a difference of two solves.
_ANCHOR_RADIUS = 3e-3


class Interval(NamedTuple):
    low: Tensor
    high: Tensor
    log_width: Tensor  # accurate even where high - low suffers from cancellation


def gather_entries(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`. vmap supports neither `take` nor indexing with a 0-d tensor."""
    return table.index_select(0, index.reshape(-1)).view(index.shape)


class Transform:
    """A strictly increasing function. Callers pass only values inside its domain."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return y and log dy/dx."""
        raise NotImplementedError

    def inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def transform_interval(self, interval: Interval) -> Interval:
        raise NotImplementedError

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> "Transform":
        """Return this function in float64, with increments that are precise near x = `anchor`."""
        raise NotImplementedError

    def get_breakpoints(self) -> Tensor | None:
        """Return the x at which the slope jumps, as [breakpoint, row or 1] for a flat batch."""
        return None

    @property
    def is_shared(self) -> bool:
        """Whether the transform is the same for every element of the batch."""
        return True

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Transform":
        """Return the transform with `function` applied to each of its [*batch, width] tensors."""
        return self


@dataclasses.dataclass(frozen=True)
class ComposeTransform(Transform):
    """Applies `parts` from first to last."""

    parts: tuple[Transform, ...]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, total_log_slope = self.parts[0].forward(x)
        for transform in self.parts[1:]:
            x, log_slope = transform.forward(x)
            total_log_slope = total_log_slope + log_slope
        return x, total_log_slope

    def inverse(self, y: Tensor) -> Tensor:
        for transform in reversed(self.parts):
            y = transform.inverse(y)
        return y

    def transform_interval(self, interval: Interval) -> Interval:
        for transform in self.parts:
            interval = transform.transform_interval(interval)
        return interval

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> "ComposeTransform":
        parts = [self.parts[0].to_float64(anchor, weight_dtype)]
        for transform in self.parts[1:]:
            anchor = parts[-1].forward(anchor)[0]
            parts.append(transform.to_float64(anchor, weight_dtype))
        return ComposeTransform(tuple(parts))

    def get_breakpoints(self) -> Tensor | None:
        input_breakpoints = [
            ComposeTransform(self.parts[:index]).inverse(breakpoints)
            for index, transform in enumerate(self.parts)
            if (breakpoints := transform.get_breakpoints()) is not None
        ]
        return torch.cat(input_breakpoints) if input_breakpoints else None

    @property
    def is_shared(self) -> bool:
        return all(transform.is_shared for transform in self.parts)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ComposeTransform":
        return ComposeTransform(tuple(transform.map_tensors(function) for transform in self.parts))


@dataclasses.dataclass(frozen=True)
class LogTransform(Transform):
    """y = (log x - shift) / scale."""

    shift: Tensor
    scale: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        log_x = x.log().to(self.scale.dtype)
        return (log_x - self.shift) / self.scale, -(log_x + self.scale.log())

    def inverse(self, y: Tensor) -> Tensor:
        return torch.addcmul(self.shift, y, self.scale).exp_()

    def transform_interval(self, interval: Interval) -> Interval:
        low, high, log_width = interval
        log_ratio = torch.logaddexp(log_width - low.log(), torch.zeros_like(low))  # log(high / low)
        log_ratio = log_ratio.to(self.scale.dtype)
        return Interval(self.forward(low)[0], self.forward(high)[0], (log_ratio / self.scale).log())

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> "LogTransform":
        return LogTransform(self.shift.double(), self.scale.double())


@dataclasses.dataclass(frozen=True)
class FlowTransform(Transform):
    """A CNF bound to its context."""

    flow: CNF
    context: Tensor | None = None  # [*batch, width], or [mark, width] if `marks` is set
    marks: Tensor | None = None  # [*batch, 1]

    @property
    def _context_index(self) -> Tensor | None:
        return None if self.marks is None else self.marks[..., 0]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.flow(x, self.context, index=self._context_index)

    def solve_inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return x and log dx/dy."""
        return self.flow.inverse(y, self.context, index=self._context_index)

    def inverse(self, y: Tensor) -> Tensor:
        return self.solve_inverse(y)[0]

    def transform_interval(self, interval: Interval) -> Interval:
        low, high, log_width = interval
        points = torch.stack([low, high, low.lerp(high, 0.5)])
        if (condition := self.context if self.marks is None else self.marks) is not None:
            # Keep the dimension of the three points to the left of the batch dimensions.
            points = points.view(3, *[1] * (condition.dim() - points.dim()), *points.shape[1:])
        inputs = *self.forward(points), log_width
        if not dispatch.can_use_cpp(*inputs):
            return self._compute_interval(*inputs)
        constants = (
            _SOLVER_ERROR_PER_TOLERANCE * self.flow.atol,
            _SOLVER_ERROR_PER_TOLERANCE * self.flow.rtol,
            _SIMPSON_ERROR_DIVISOR,
        )
        kernel = FlowIntervalKernel(
            TransformKernel(TransformOp.FLOW_INTERVAL, points.dtype, 3, flow_constants=constants)
        )
        return Interval(*dispatch.run_kernel(kernel, self._compute_interval, *inputs))

    def _compute_interval(self, z: Tensor, logdet: Tensor, log_width: Tensor) -> Interval:
        """Return the interval in z, from z and logdet stacked at its low end, high end and middle.

        The width is z_high - z_low or Simpson's rule on dz/dx, whichever has the smaller error.
        """
        (z_low, z_high, _), (logdet_low, logdet_high, logdet_middle) = z, logdet
        slope_ratio_sum = (logdet_low - logdet_middle).exp() + (logdet_high - logdet_middle).exp()
        simpson_log_width = log_width + logdet_middle + torch.log((slope_ratio_sum + 4) / 6)
        with torch.no_grad():
            fourth_order_term = (
                (slope_ratio_sum - 2).square()
                + ((logdet_high - logdet_low) / 2) ** 4
                + log_width.exp() ** 4
            )
            simpson_error = fourth_order_term / _SIMPSON_ERROR_DIVISOR * (z_high - z_low)
            tolerance = self.flow.atol + self.flow.rtol * z_high.abs()
            use_difference = simpson_error > _SOLVER_ERROR_PER_TOLERANCE * tolerance
        log_difference = (z_high - z_low).where(use_difference, 1).log()
        return Interval(z_low, z_high, log_difference.where(use_difference, simpson_log_width))

    def to_float64(self, anchor: Tensor, weight_dtype: torch.dtype) -> Transform:
        z, log_slope = self.forward(anchor.to(weight_dtype))
        return _AnchoredFlowTransform(self, weight_dtype, anchor, z.double(), log_slope.double())

    @property
    def is_shared(self) -> bool:
        return self.context is None

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "FlowTransform":
        if self.marks is not None:
            return dataclasses.replace(self, marks=function(self.marks))
        if self.context is None:
            return self
        return dataclasses.replace(self, context=function(self.context))


@dataclasses.dataclass(frozen=True)
class _AnchoredFlowTransform(Transform):
    """A flow of any precision, extended to float64 by integrating its slope from an anchor."""

    flow: FlowTransform
    dtype: torch.dtype  # of the flow's weights
    anchor_x: Tensor
    anchor_z: Tensor
    anchor_log_slope: Tensor

    def _is_near_anchor(self, x: Tensor) -> Tensor:
        return (x - self.anchor_x).abs() < _ANCHOR_RADIUS * (1 + self.anchor_x.abs())

    def _compute_mean_slope(self, log_slope: Tensor) -> Tensor:
        return ((self.anchor_log_slope + log_slope) / 2).exp()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z, log_slope = self.flow.forward(x.to(self.dtype))
        near_z = self.anchor_z + (x - self.anchor_x) * self._compute_mean_slope(log_slope)
        return torch.where(self._is_near_anchor(x), near_z, z), log_slope.double()

    def inverse(self, y: Tensor) -> Tensor:
        x, inverse_log_slope = self.flow.solve_inverse(y.to(self.dtype))
        near_x = self.anchor_x + (y - self.anchor_z) / self._compute_mean_slope(-inverse_log_slope)
        return torch.where(self._is_near_anchor(near_x), near_x, x)

    def transform_interval(self, interval: Interval) -> Interval:
        rounded = Interval(*(field.to(self.dtype) for field in interval))
        log_width = self.flow.transform_interval(rounded).log_width.double()
        return Interval(self.forward(interval.low)[0], self.forward(interval.high)[0], log_width)

"""Wrappers that lay out tensors for the head's C++ kernels in csrc/head/, and launch them."""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from ppfkit.flow.types import get_address

from . import dispatch
from .dispatch import Tensors

# The mixture kernel divides rows among its lanes and threads. So a few rows with many points each
# are replicated, up to this many rows or this many components in total.
_MAX_REPLICATED_ROWS, _MAX_REPLICATED_COMPONENTS = 256, 1 << 15


class Quantity(IntEnum):
    """Mirrors `MixtureQuantity` in csrc/head/kernels.h, which lists the inputs of each."""

    DENSITY = 0
    SURVIVAL = 1
    CDF = 2
    HAZARD = 3
    INTERVAL = 4
    QUANTILE = 5
    DRAW = 6
    MERGE = 7


class TransformOp(IntEnum):
    """Mirrors `TransformOp` in csrc/head/kernels.h, which lists the inputs and outputs of each."""

    LINK_FORWARD = 0
    LINK_INVERSE = 1
    LINK_INTERVAL = 2
    FLOW_INTERVAL = 3


def get_native_module() -> Any:
    return dispatch.load_extension().native  # type: ignore[union-attr]


def compute_mills_coefficients(center: float, term_count: int) -> list[float]:
    """Fit the polynomial P of `MillsSeries` in csrc/head/kernels.h; lowest degree first."""

    def compute_scaled_ratio(t: np.ndarray) -> Any:
        u = center * (1 + t) / (1 - t)
        ratio = 0.5 * torch.special.erfcx(torch.from_numpy(u * math.sqrt(0.5))).numpy()
        return ratio * (u + center)

    series = chebyshev.chebinterpolate(compute_scaled_ratio, term_count - 1)
    return chebyshev.cheb2poly(series).tolist()


@functools.cache
def _build_launcher(instruction_set: str) -> Any:
    native = get_native_module()
    center, *term_counts = native.MILLS_SETTINGS
    coefficients = (compute_mills_coefficients(center, count) for count in term_counts)
    return native.HeadLauncher(instruction_set, *coefficients)


def _get_launcher() -> Any:
    return _build_launcher(dispatch.load_extension().instruction_set)  # type: ignore[union-attr]


def broadcast_shapes(*shapes: torch.Size) -> torch.Size:
    """Replace `torch.broadcast_shapes`, which takes longer than a small kernel."""
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return torch.Size(np.broadcast_shapes(*shapes))
    except ValueError as error:
        raise RuntimeError(f"the shapes {[*map(tuple, shapes)]} do not broadcast") from error


class _Layout:
    """A memory order for points of `shape` in which point i uses row i % batch_shape.numel()."""

    def __init__(self, batch_shape: torch.Size, shape: torch.Size) -> None:
        self.shape, self.order = shape, None
        if shape[len(shape) - len(batch_shape) :] != batch_shape:
            padded = (1,) * (len(shape) - len(batch_shape)) + batch_shape
            self.order = sorted(range(len(shape)), key=lambda axis: padded[axis] == shape[axis])

    def arrange(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.shape != self.shape:
            tensor = tensor.expand(self.shape)
        if tensor.dtype is not dtype:
            tensor = tensor.to(dtype)
        return (tensor if self.order is None else tensor.permute(self.order)).contiguous()

    def new_empty(self, like: Tensor) -> Tensor:
        if self.order is None:
            return like.new_empty(self.shape)
        return torch.empty_permuted(self.shape, self.order, dtype=like.dtype, device=like.device)


class MixtureKernel(NamedTuple):
    """One quantity of a normal mixture. Takes the packed parameters, then the quantity's inputs."""

    quantity: Quantity
    component_count: int
    max_log_scale: float

    def _replicate_rows(self, packed: Tensor, point_count: int) -> tuple[Tensor, int]:
        """Return contiguous parameter rows, and the number of copies of `packed` in them."""
        row_count = packed.numel() // packed.shape[-1]
        limit = min(
            _MAX_REPLICATED_ROWS, max(2, _MAX_REPLICATED_COMPONENTS // self.component_count)
        )
        if row_count == 0 or (copy_count := min(point_count, limit) // row_count) < 2:
            return packed.contiguous(), 1
        return packed.reshape(row_count, -1).repeat(copy_count, 1), copy_count

    def _launch(
        self,
        rows: Tensor,
        point_count: int,
        inputs: Sequence[Tensor],
        output: Tensor,
        gradients: Sequence[Tensor | None] = (),
        seed: int = 0,
        branch_count: int = 1,
    ) -> None:
        """Write `output`, or read it as the cotangent and write `gradients` if there are any."""
        launcher = _get_launcher()
        (launcher.launch_mixture32 if rows.dtype is torch.float32 else launcher.launch_mixture64)(
            self.quantity,
            rows.data_ptr(),
            rows.numel() // rows.shape[-1],
            self.component_count,
            point_count,
            self.max_log_scale,
            seed,
            branch_count,
            list(map(Tensor.data_ptr, inputs)),
            output.data_ptr(),
            list(map(get_address, gradients)),
            torch.get_num_threads(),
        )

    @staticmethod
    def _arrange_inputs(packed: Tensor, inputs: Sequence[Tensor]) -> tuple[_Layout, list[Tensor]]:
        batch_shape = packed.shape[:-1]
        shape = broadcast_shapes(batch_shape, *[tensor.shape for tensor in inputs])
        layout = _Layout(batch_shape, shape)
        return layout, [layout.arrange(tensor, packed.dtype) for tensor in inputs]

    def forward(self, *tensors: Tensor) -> Tensors:
        packed = tensors[0]
        layout, inputs = self._arrange_inputs(packed, tensors[1:])
        point_count, output = layout.shape.numel(), layout.new_empty(packed)
        self._launch(self._replicate_rows(packed, point_count)[0], point_count, inputs, output)
        return (output,)

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        packed = tensors[0]
        layout, inputs = self._arrange_inputs(packed, tensors[1:])
        point_count = layout.shape.numel()
        rows, copy_count = self._replicate_rows(packed, point_count)
        grad_rows = rows.new_empty(rows.shape) if needs_grad[0] else None
        grad_inputs = [layout.new_empty(packed) if needed else None for needed in needs_grad[1:]]
        cotangent = layout.arrange(cotangents[0], packed.dtype)
        self._launch(rows, point_count, inputs, cotangent, [grad_rows, *grad_inputs])
        if grad_rows is not None and copy_count > 1:
            grad_rows = grad_rows.view(copy_count, *packed.shape).sum(0)
        return [grad_rows, *grad_inputs]

    def sample(self, packed: Tensor, shape: torch.Size, lower_bound: Tensor | None) -> Tensor:
        """Draw samples. `shape` ends with the batch shape, which is also that of `lower_bound`."""
        rows, copy_count = self._replicate_rows(packed, shape.numel())
        output, inputs = packed.new_empty(shape), []
        if lower_bound is not None:
            inputs = [lower_bound.to(packed.dtype).reshape(-1).repeat(copy_count)]
        seed = int(torch.randint(1 << 62, (), device=packed.device))
        self._launch(rows, shape.numel(), inputs, output, seed=seed)
        return output


class ImplicitQuantileKernel(NamedTuple):
    """Attaches the implicit gradient to a quantile. Takes the parameters, quantile and log odds."""

    kernel: MixtureKernel

    def forward(self, *tensors: Tensor) -> Tensors:
        return (tensors[1].clone(),)

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        grad_packed, grad_log_odds = self.kernel.backward(tensors[:2], cotangents, needs_grad[::2])
        return [grad_packed, None, grad_log_odds]


class MergeKernel(NamedTuple):
    """Merges parameters [*batch, branch, width] and branch log weights into one mixture each."""

    kernel: MixtureKernel

    def _launch(self, tensors: Tensors, output: Tensor, gradients: Sequence[Tensor] = ()) -> None:
        packed = tensors[0].contiguous()
        _, inputs = self.kernel._arrange_inputs(tensors[0], tensors[1:])
        self.kernel._launch(
            packed, inputs[0].numel(), inputs, output, gradients, branch_count=packed.shape[-2]
        )

    def forward(self, *tensors: Tensor) -> Tensors:
        *batch_shape, branch_count, _ = tensors[0].shape
        output = tensors[0].new_empty(*batch_shape, 3 * self.kernel.component_count * branch_count)
        self._launch(tensors, output)
        return (output,)

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        packed = tensors[0]
        gradients = packed.new_empty(packed.shape), packed.new_empty(packed.shape[:-1])
        self._launch(tensors, cotangents[0], gradients)
        return [*gradients]


def _to_column(tensor: Tensor | None) -> tuple[int, bool]:
    """Return the fields of `Column` in csrc/head/kernels.h."""
    return get_address(tensor), tensor is not None and tensor.dtype is torch.float64


class TransformKernel(NamedTuple):
    """An elementwise transform of tensors that broadcast against each other."""

    op: TransformOp
    dtype: torch.dtype  # of the outputs
    output_count: int
    link_tables: tuple[Tensor, ...] = ()  # knots, log_rates
    # noise_atol, noise_rtol, simpson_divisor
    flow_constants: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def _launch(
        self, inputs: list[Tensor], outputs: Tensors, grad_inputs: list[Tensor | None]
    ) -> None:
        """Write `outputs`, or read them as cotangents and write `grad_inputs` if there are any."""
        link_tables = [table.contiguous() for table in self.link_tables]
        _get_launcher().launch_transform(
            self.op,
            list(map(_to_column, link_tables)),
            min(map(len, link_tables), default=0),
            self.flow_constants,
            self.dtype is torch.float32,
            inputs[0].numel(),
            *(list(map(_to_column, tensors)) for tensors in (inputs, outputs, grad_inputs)),
            torch.get_num_threads(),
        )

    @staticmethod
    def _broadcast_inputs(tensors: Tensors) -> list[Tensor]:
        shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
        return [(t if t.shape == shape else t.expand(shape)).contiguous() for t in tensors]

    def forward(self, *tensors: Tensor) -> Tensors:
        inputs = self._broadcast_inputs(tensors)
        outputs = tuple(
            torch.empty_like(inputs[0], dtype=self.dtype) for _ in range(self.output_count)
        )
        self._launch(inputs, outputs, [])
        return outputs

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        inputs = self._broadcast_inputs(tensors)
        pairs = zip(inputs, needs_grad, strict=True)
        gradients = [torch.empty_like(tensor) if needed else None for tensor, needed in pairs]
        self._launch(inputs, cotangents, gradients)
        return gradients


class FlowIntervalKernel(NamedTuple):
    """Maps an interval through the flow.

    Takes z and logdet, each stacked as [low end, high end, midpoint], and the log width.
    """

    kernel: TransformKernel

    @staticmethod
    def _unstack(tensors: Sequence[Tensor]) -> list[Tensor]:
        z, logdet, log_width = tensors
        return [*z.unbind(), *logdet.unbind(), log_width]

    def forward(self, *tensors: Tensor) -> Tensors:
        return self.kernel.forward(*self._unstack(tensors))

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        z = tensors[0]
        gradients = z.new_empty(z.shape), z.new_empty(z.shape), z.new_empty(z.shape[1:])
        inputs = self.kernel._broadcast_inputs(tuple(self._unstack(tensors)))
        self.kernel._launch(inputs, cotangents, [*self._unstack(gradients)])
        return [*gradients]


class ClockKernel(NamedTuple):
    """Maps rates, start times and gaps to operational times and the log rate at each gap's end."""

    bin_width: float

    def _prepare_call(self, tensors: Tensors) -> tuple[Any, _Layout, Tensor, list[Tensor]]:
        """Return the call, the layout, the arranged last input, and buffers to keep alive."""
        rates, starts = (tensor.double().contiguous() for tensor in tensors[:2])
        layout = _Layout(starts.shape, broadcast_shapes(starts.shape, tensors[2].shape))
        counts = starts.numel(), layout.shape.numel(), torch.get_num_threads()
        call = get_native_module().ClockCall(
            rates.data_ptr(), len(rates), self.bin_width, starts.data_ptr(), *counts
        )
        return call, layout, layout.arrange(tensors[2], torch.float64), [rates, starts]

    def forward(self, *tensors: Tensor) -> Tensors:
        call, layout, gaps, _buffers = self._prepare_call(tensors)
        outputs = layout.new_empty(gaps), layout.new_empty(gaps)
        call.forward(*map(Tensor.data_ptr, (gaps, *outputs)))
        return outputs

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        call, layout, gaps, (rates, _starts) = self._prepare_call(tensors)
        grad_outputs = [layout.arrange(cotangent, torch.float64) for cotangent in cotangents]
        gradients = torch.empty_like(rates), layout.new_empty(gaps), layout.new_empty(gaps)
        call.backward(*map(Tensor.data_ptr, (gaps, *grad_outputs, *gradients)))
        return list(gradients)


class ClockInverseKernel(NamedTuple):
    """Maps rates, start times and operational times to gaps."""

    clock: ClockKernel

    def forward(self, *tensors: Tensor) -> Tensors:
        call, layout, operational_times, _buffers = self.clock._prepare_call(tensors)
        gaps = layout.new_empty(operational_times)
        call.inverse(operational_times.data_ptr(), gaps.data_ptr())
        return (gaps,)

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        """Differentiate implicitly, holding the operational time of each gap fixed."""
        clock_inputs = *tensors[:2], *self.forward(*tensors)
        grad_times = cotangents[0] * (-self.clock.forward(*clock_inputs)[1]).exp()
        clock_cotangents = -grad_times, torch.zeros_like(grad_times)
        gradients = self.clock.backward(clock_inputs, clock_cotangents, needs_grad)
        return [*gradients[:2], grad_times]


class StepFunctionKernel(NamedTuple):
    """The integrals behind the mean in gap/statistics.py, in float64 and without gradients."""

    breakpoints: Tensor  # the z at which each level starts
    levels: Tensor  # gaps, or operational times if there is a clock
    grid: tuple[float, float]
    max_gap: float
    quadrature_rule: Tensors  # nodes, weights

    def integrate(self, clock: Any, loc: Tensor, scale: Tensor, limit: Tensor | None) -> Tensor:
        """Return [row, component] integrals. `clock` is the rows' ClockTransform, or None."""
        tensors = self.breakpoints, self.levels, loc, scale, limit
        breakpoints, levels, *row_inputs = (None if t is None else t.contiguous() for t in tensors)
        clock_call, output = None, loc.new_empty(loc.shape)
        if clock is not None:
            clock_inputs = clock.rates, clock.start, clock.start
            clock_call, *_buffers = ClockKernel(clock.bin_width)._prepare_call(clock_inputs)
        get_native_module().integrate_step_function(
            get_address(breakpoints),
            get_address(levels),
            len(self.levels),
            clock_call,
            self.grid,
            self.max_gap,
            *(tensor.tolist() for tensor in self.quadrature_rule),
            *map(get_address, row_inputs),
            *loc.shape,
            get_address(output),
            torch.get_num_threads(),
        )
        return output

"""Allocation of the kernels' buffers, and their launches."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppfkit.flow.backends import cuda_graphs
from ppfkit.flow.method.chebyshev import CELLS_PER_ROOT, NODE_COUNT
from ppfkit.flow.types import SolverConfig, Status
from ppfkit.utils import torch_compat

from . import layout
from .adjoint import adjoint_kernel
from .mlp import INTERPRETED, pack_kernel
from .panel_fit import CELL_COUNT, fit_kernel
from .panel_nodes import JOB_SIZE, WINDOW_SIZE, node_cotangent_kernel, node_total_kernel
from .panel_series import evaluate_kernel, input_gradient_kernel
from .runge_kutta import direct_kernel

# Small tiles spread a small batch across the GPU and spill few registers. Large tiles fill the 64
# rows of a tensor core instruction.
SMALL_TILE_SIZE, LARGE_TILE_SIZE = 16, 64
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 disables it by default.
_WARP_COUNTS = {SMALL_TILE_SIZE: 8, LARGE_TILE_SIZE: 4}
# Each program of the adjoint keeps a partial gradient: two per multiprocessor of an H100. The
# interpreter runs programs sequentially.
_PROGRAM_COUNT = 3 if INTERPRETED else 264
_SERIES_BLOCK_SIZE = 1024  # points at which one program evaluates the panels
_PACK_BLOCK_SIZE = 4096  # parameter values that one program packs
_NODE_BLOCK_SIZE = 64  # points that one matrix product sums onto the nodes
_MIN_TAPE_POINT_STEPS = 1 << 19  # This takes only 16 MB, and makes a second solve rare.
_EXPECTED_STEPS_PER_TILE = 16
_GRAPH_TAPE_FACTOR = 2  # A CUDA graph cannot solve again after an overflow, so its tape is longer.


class StepTape(NamedTuple):
    """The recorded steps of one launch, as a linked list of records for each tile."""

    records: Tensor
    previous_records: Tensor  # for each record, the index of its predecessor, or -1
    last_records: Tensor  # for each tile, the index of its last record, or -1
    tile_size: int


class PanelFit(NamedTuple):
    lookup: tuple[Tensor, Tensor, Tensor]  # the table, each root's leaf count and each cell's leaf
    counters: Tensor
    step_tape: StepTape


def get_launch_context(device: torch.device) -> AbstractContextManager[Any]:
    # The interpreter computes with NumPy, which warns about overflows that the kernels rely on.
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device)


def _compute_tape_capacity(tile_size: int, expected_record_count: int) -> int:
    return max(expected_record_count, _MIN_TAPE_POINT_STEPS // tile_size)


def _get_bias_arguments(bias: Tensor | None) -> tuple[Tensor | None, int, int]:
    return (None, 1, 1) if bias is None else (bias, len(bias), bias.shape[1])


class Launcher:
    """Packs the parameters, and launches the kernels of one solve and of its backward pass.

    Each solve synchronizes to copy `counters` to `host_counters`. During CUDA graph capture it
    instead appends its failure code, as a device tensor, to `replay_failures`.
    """

    def __init__(self, config: SolverConfig, parameters: list[Tensor], record_tape: bool) -> None:
        self.config, self.record_tape = config, record_tape
        self.is_capturing = cuda_graphs.is_capturing(parameters[0].device)
        self.host_counters = [0] * layout.COUNTERS_SIZE.value
        self.replay_failures: list[Tensor] = []
        self.layout = layout.get_layout(config, parameters[0].device)
        flat = torch_compat.flatten_dense_tensors([*parameters, self.layout.aux_projection])
        packed_size = len(self.layout.pack_indices)
        self.packed = flat.new_empty(packed_size)
        self.counters = flat.new_empty(layout.COUNTERS_SIZE.value, dtype=torch.int64)
        pack_kernel[(packed_size // _PACK_BLOCK_SIZE + 2,)](
            flat, len(flat), self.layout.pack_indices, self.packed, packed_size, self.counters,
            _PACK_BLOCK_SIZE, num_warps=8, **LAUNCH_OPTIONS,
        )  # fmt: skip

    def _allocate_int32(self, size: int) -> Tensor:
        return self.layout.pack_indices.new_empty(size)

    def _get_field_arguments(self, is_backward: bool) -> tuple[int, int, bool, str]:
        """Return the kernels' DEPTH, WIDTH, SOFTPLUS and PRECISION."""
        is_softplus = self.config.activation == "softplus"
        forward_precision = "tf32x3" if is_softplus else "float16"  # Softplus can overflow float16.
        precision = "bfloat16" if is_backward else forward_precision
        return len(self.config.widths), layout.get_padded_width(self.config), is_softplus, precision

    def _compute_replay_failure(self, step_tape: StepTape, capacity: int) -> Tensor:
        """Return the failure code of the last launch, without synchronizing."""
        failure = self.counters[layout.COUNTER_FAILURE.value]
        if self.config.return_status:  # The other failures are reported in each point's status.
            failure = failure * (failure == Status.NONFINITE_WEIGHTS)
        has_overflowed = self.counters[layout.COUNTER_RECORDS.value] > capacity
        # The adjoint must not follow indices of records that were not stored.
        step_tape.last_records.masked_fill_(has_overflowed, -1)
        return failure.masked_fill(has_overflowed & (failure == 0), cuda_graphs.TAPE_OVERFLOW)

    def _launch_with_tape(
        self,
        launch: Callable[..., None],
        tile_size: int,
        tile_count: int,
        expected_record_count: int,
    ) -> StepTape:
        """Call `launch` with a new tape, and again with a longer one if that overflows."""
        capacity = 0
        if self.record_tape:
            capacity = _compute_tape_capacity(tile_size, expected_record_count)
        capacity *= _GRAPH_TAPE_FACTOR if self.is_capturing else 1
        while True:
            step_tape = StepTape(
                self.packed.new_empty((capacity + 1) * layout.RECORD_ROW_COUNT.value * tile_size),
                self._allocate_int32(capacity + 1),
                self._allocate_int32(tile_count),
                tile_size,
            )
            launch(
                self.packed, self.layout.constants, self.counters, step_tape.records,
                step_tape.previous_records, capacity, step_tape.last_records,
            )  # fmt: skip
            if self.is_capturing:
                self.replay_failures.append(self._compute_replay_failure(step_tape, capacity))
                return step_tape
            self.host_counters = self.counters.tolist()
            failure = self.host_counters[layout.COUNTER_FAILURE.value]
            record_count = self.host_counters[layout.COUNTER_RECORDS.value]
            if record_count <= capacity or (failure and not self.config.return_status):
                return step_tape
            capacity = record_count
            self.counters[layout.COUNTER_RECORDS.value].zero_()

    def launch_direct(
        self, x: Tensor, bias: Tensor | None, tile_size: int, is_mostly_nan: bool = False
    ) -> tuple[list[Tensor], StepTape]:
        """Solve every point. Return [z, logdet, status, step counts] and the tape."""
        tile_count = -(-x.numel() // tile_size)
        dtypes = x.dtype, x.dtype, torch.int8, torch.int32
        outputs = [torch.empty_like(x, dtype=dtype) for dtype in dtypes]
        stop_on_failure = not (self.config.return_status or self.is_capturing)

        def launch(*common_arguments: Any) -> None:
            direct_kernel[(tile_count,)](
                *common_arguments, x, x.numel(), *_get_bias_arguments(bias), *outputs,
                int(stop_on_failure), tile_size, *self._get_field_arguments(is_backward=False),
                num_warps=_WARP_COUNTS[tile_size], **LAUNCH_OPTIONS,
            )  # fmt: skip

        expected_record_count = 0 if is_mostly_nan else _EXPECTED_STEPS_PER_TILE * tile_count
        return outputs, self._launch_with_tape(launch, tile_size, tile_count, expected_record_count)

    def launch_panels(self, x: Tensor) -> tuple[list[Tensor], PanelFit]:
        """Fit panels and evaluate them at `x`. Points that they do not cover get a NaN logdet."""
        cell_count, point_count = CELL_COUNT.value, x.numel()
        root_count = cell_count // CELLS_PER_ROOT
        table = x.new_empty((NODE_COUNT + 1) * cell_count * 2)
        lookup = table, self._allocate_int32(root_count), self._allocate_int32(cell_count)
        slot_step_counts = self._allocate_int32(cell_count)
        outputs = [torch.empty_like(x), torch.empty_like(x)]
        if self.config.return_status:
            outputs += torch.zeros_like(x, dtype=torch.int8), torch.empty_like(x, dtype=torch.int32)

        def launch(*common_arguments: Any) -> None:
            fit_kernel[(root_count,)](
                *common_arguments, x, point_count, *lookup, slot_step_counts, CELLS_PER_ROOT,
                *self._get_field_arguments(is_backward=False), num_warps=_WARP_COUNTS[NODE_COUNT],
                **LAUNCH_OPTIONS,
            )  # fmt: skip
            evaluate_kernel[(-(-point_count // _SERIES_BLOCK_SIZE),)](
                x, point_count, *lookup, self.counters, *outputs[:2], slot_step_counts,
                outputs[3] if self.config.return_status else None, CELLS_PER_ROOT,
                _SERIES_BLOCK_SIZE, **LAUNCH_OPTIONS,
            )  # fmt: skip

        step_tape = self._launch_with_tape(launch, NODE_COUNT, cell_count, 0)
        return outputs, PanelFit(lookup, self.counters, step_tape)

    def launch_adjoint(
        self,
        step_tape: StepTape,
        status: Tensor | None,
        bias: Tensor | None,
        grad_z: Tensor,
        grad_logdet: Tensor,
        counters: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the gradients of the initial points, their biases and the packed parameters."""
        point_count, tile_size = grad_z.numel(), step_tape.tile_size
        program_count = min(-(-point_count // tile_size), _PROGRAM_COUNT)
        grad_x = torch.empty_like(grad_z)
        grad_bias = None if bias is None else bias.new_empty(point_count, bias.shape[1])
        partial_grads = grad_z.new_zeros(program_count, len(self.packed))
        adjoint_kernel[(program_count,)](
            self.packed, self.layout.constants, *step_tape[:3], status, counters, point_count,
            *_get_bias_arguments(bias), grad_z, grad_logdet, grad_x, grad_bias, partial_grads,
            tile_size, *self._get_field_arguments(is_backward=True),
            num_warps=_WARP_COUNTS[tile_size], **LAUNCH_OPTIONS,
        )  # fmt: skip
        return grad_x, grad_bias, partial_grads.sum(0)

    def launch_input_gradient(
        self, fit: PanelFit, x: Tensor, grad_z: Tensor, grad_logdet: Tensor
    ) -> Tensor:
        """Return the gradient of `x`, which is valid at the points that panels cover."""
        grad_x = torch.empty_like(x)
        input_gradient_kernel[(-(-x.numel() // _SERIES_BLOCK_SIZE),)](
            x, x.numel(), *fit.lookup, fit.counters, grad_z, grad_logdet, grad_x, CELLS_PER_ROOT,
            _SERIES_BLOCK_SIZE, **LAUNCH_OPTIONS,
        )  # fmt: skip
        return grad_x

    def launch_node_adjoint(
        self, fit: PanelFit, x: Tensor, grad_z: Tensor, grad_logdet: Tensor
    ) -> Tensor:
        """Return the gradient of the packed parameters from the points that panels cover."""
        cell_count = CELL_COUNT.value
        program_count = min(-(-x.numel() // _NODE_BLOCK_SIZE), 2 * _PROGRAM_COUNT)
        max_job_count = max(program_count, cell_count // WINDOW_SIZE.value)
        partial_sums = x.new_empty(max_job_count * JOB_SIZE.value)
        node_cotangent_kernel[(program_count,)](
            x, x.numel(), *fit.lookup, fit.counters, self.layout.constants, grad_z, grad_logdet,
            partial_sums, CELLS_PER_ROOT, _NODE_BLOCK_SIZE, **LAUNCH_OPTIONS,
        )  # fmt: skip
        step_tape = fit.step_tape._replace(last_records=self._allocate_int32(cell_count))
        grad_nodes = x.new_empty(2, cell_count * NODE_COUNT)
        node_total_kernel[(_PROGRAM_COUNT,)](
            partial_sums, program_count, fit.counters, fit.step_tape.last_records,
            step_tape.last_records, grad_nodes, CELLS_PER_ROOT, _NODE_BLOCK_SIZE, **LAUNCH_OPTIONS,
        )  # fmt: skip
        _, _, grad_packed = self.launch_adjoint(
            step_tape, None, None, grad_nodes[0], grad_nodes[1], fit.counters
        )
        return grad_packed

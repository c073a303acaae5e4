"""Solves each call on the fastest kernel path that has passed its self-check on the device.

A call synchronizes with the GPU once, to read its failure code. It synchronizes again only in two
rare cases: when the tape overflowed, and when points that no panel covers must be solved directly.
In a CUDA graph it never synchronizes.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppfkit.flow.backends import cuda_graphs, self_check
from ppfkit.flow.backends.pytorch import backend as pytorch_backend
from ppfkit.flow.method import chebyshev
from ppfkit.flow.types import (
    Backend,
    Context,
    ForwardResult,
    Gradients,
    NeedsGrad,
    SolverConfig,
    Status,
)
from ppfkit.utils import torch_compat
from ppfkit.utils.warnings import warn_once

from . import layout
from .launches import (
    LARGE_TILE_SIZE,
    SMALL_TILE_SIZE,
    Launcher,
    PanelFit,
    StepTape,
    get_launch_context,
)
from .mlp import INTERPRETED

MAX_DEPTH = {16: 5, 32: 5, 64: 5, 128: 3}  # by padded width, so that the matrices stay on chip
MAX_POINTS = 2**31 - 1  # The kernels are compiled, and self-checked, for 32-bit counts.
MIN_CAPABILITY = (8, 0)  # for bfloat16 and tf32 matrix products
LARGE_BATCH_SIZE = 8192
# With more weights in the square matrices, a large tile can exceed the GPU's shared memory.
MAX_LARGE_TILE_WEIGHTS = 2 * 64 * 64
# The self-check repeats its points so that each program processes several tiles. It uses two
# counts, because Triton compiles a separate specialization for counts that are divisible by 16.
SELF_CHECK_REPEAT_COUNTS = (1, 2) if INTERPRETED else (1023, 1024)
_ALIGNMENT_BYTES = 16


class Tape(NamedTuple):
    """What `KernelPath.backward` needs from the forward pass."""

    launcher: Launcher
    fit: PanelFit | None
    # The points that `fit` does not cover: their flat indices or, in a CUDA graph, a mask.
    uncovered: Tensor | None
    direct: tuple[StepTape, Tensor] | None  # the direct solve's steps, and each point's status
    nan_if_failed: Tensor | None = None  # in a CUDA graph: NaN if the replay failed, else zero


def _ensure_aligned(tensor: Tensor) -> Tensor:
    """Copy an unaligned tensor, for which Triton would compile an unchecked specialization."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def _get_cyclic_rows(bias: Context | None) -> Tensor | None:
    """Return rows such that point i uses row i % len(rows), the only indexing the kernels have."""
    if bias is None:
        return None
    return bias.rows if bias.row_indices is None else bias.rows[bias.row_indices]


def _gather_uncovered(values: Tensor, uncovered: Tensor) -> Tensor:
    """Select the uncovered points. For a mask return all points, as a graph has static shapes."""
    return values if uncovered.dtype is torch.bool else values.view(-1)[uncovered]


def _scatter_uncovered(destination: Tensor, uncovered: Tensor, source: Tensor) -> None:
    if uncovered.dtype is torch.bool:
        torch.where(uncovered, source, destination, out=destination)
    else:
        destination.view(-1)[uncovered] = source


def _propagate_replay_failure(launcher: Launcher, outputs: list[Tensor]) -> Tensor:
    """Make `outputs` NaN in place if the replay fails. Return NaN in that case, else zero."""
    failure = functools.reduce(torch.maximum, launcher.replay_failures)
    nan_if_failed = cuda_graphs.record_failure(
        launcher.layout.replay_failure_flag, failure, launcher.layout
    )
    for output in outputs[:2]:
        output += nan_if_failed
    if launcher.config.return_status:
        outputs[2].masked_fill_(failure == cuda_graphs.TAPE_OVERFLOW, Status.STEP_LIMIT)
        outputs[2].masked_fill_(failure == Status.NONFINITE_WEIGHTS, Status.NONFINITE_WEIGHTS)
    return nan_if_failed


class KernelPath(NamedTuple):
    """A `Backend` that launches one combination of the kernels."""

    use_panels: bool
    tile_size: int  # for the points that are solved directly

    def __str__(self) -> str:
        return "panels" if self.use_panels else f"direct tiles of {self.tile_size}"

    def _solve_with_panels(self, launcher: Launcher, x: Tensor) -> tuple[list[Tensor], Tape]:
        outputs, fit = launcher.launch_panels(x)
        counters = launcher.host_counters
        if launcher.is_capturing:
            uncovered = outputs[1].isnan()
            direct_x = x.masked_fill(~uncovered, math.nan)
        elif (
            counters[layout.COUNTER_UNCOVERED.value] and not counters[layout.COUNTER_FAILURE.value]
        ):
            uncovered = outputs[1].view(-1).isnan().nonzero()[:, 0]
            direct_x = _gather_uncovered(x, uncovered)
        else:
            return outputs, Tape(launcher, fit, None, None)
        launcher.counters = torch.zeros_like(launcher.counters)
        direct_outputs, step_tape = launcher.launch_direct(
            direct_x, None, self.tile_size, is_mostly_nan=launcher.is_capturing
        )
        for output, direct_output in zip(outputs, direct_outputs, strict=False):
            _scatter_uncovered(output, uncovered, direct_output)
        return outputs, Tape(launcher, fit, uncovered, (step_tape, direct_outputs[2]))

    def forward(
        self,
        config: SolverConfig,
        x: Tensor,
        bias: Context | None,
        parameters: list[Tensor],
        record_tape: bool,
    ) -> ForwardResult:
        with get_launch_context(x.device):
            launcher, x = Launcher(config, parameters, record_tape), _ensure_aligned(x)
            if self.use_panels:
                outputs, tape = self._solve_with_panels(launcher, x)
            else:
                bias_rows = _get_cyclic_rows(bias)
                outputs, step_tape = launcher.launch_direct(x, bias_rows, self.tile_size)
                tape = Tape(launcher, None, None, (step_tape, outputs[2]))
            if launcher.is_capturing:
                tape = tape._replace(nan_if_failed=_propagate_replay_failure(launcher, outputs))
        failure = launcher.host_counters[layout.COUNTER_FAILURE.value]
        return tuple(outputs[: 4 if config.return_status else 2]), failure, tape

    def backward(
        self,
        tape: Tape,
        x: Tensor,
        bias: Context | None,
        parameters: list[Tensor],
        grad_z: Tensor,
        grad_logdet: Tensor,
        needs_grad: NeedsGrad,
    ) -> Gradients:
        launcher, fit, uncovered, direct, nan_if_failed = tape
        x, grad_z, grad_logdet = map(_ensure_aligned, (x, grad_z, grad_logdet))
        grad_x = grad_bias = grad_packed = None
        with get_launch_context(x.device):
            if fit and needs_grad.x:
                grad_x = launcher.launch_input_gradient(fit, x, grad_z, grad_logdet)
            if fit and needs_grad.parameters:
                grad_packed = launcher.launch_node_adjoint(fit, x, grad_z, grad_logdet)
            if direct and uncovered is None:
                grad_x, grad_bias, grad_packed = launcher.launch_adjoint(
                    *direct, _get_cyclic_rows(bias), grad_z, grad_logdet
                )
                if bias is not None and grad_bias is not None:
                    grad_bias = bias.sum_by_row(grad_bias)
            elif direct and uncovered is not None:
                direct_grad_x, _, direct_grad_packed = launcher.launch_adjoint(
                    *direct,
                    None,
                    _gather_uncovered(grad_z, uncovered),
                    _gather_uncovered(grad_logdet, uncovered),
                )
                grad_packed = (
                    direct_grad_packed if grad_packed is None else grad_packed + direct_grad_packed
                )
                if grad_x is not None:
                    _scatter_uncovered(grad_x, uncovered, direct_grad_x)
        for gradient in grad_x, grad_bias, grad_packed:
            if nan_if_failed is not None and gradient is not None:
                gradient += nan_if_failed
        if grad_packed is None:
            return grad_x, grad_bias, None
        grad_flat = grad_packed.index_select(0, launcher.layout.unpack_indices)
        return grad_x, grad_bias, list(torch_compat.unflatten_dense_tensors(grad_flat, parameters))


PANELS = KernelPath(use_panels=True, tile_size=SMALL_TILE_SIZE)
LARGE_TILES = KernelPath(use_panels=False, tile_size=LARGE_TILE_SIZE)
SMALL_TILES = KernelPath(use_panels=False, tile_size=SMALL_TILE_SIZE)


def get_unsupported_reason(
    config: SolverConfig, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Return why the kernels do not support this combination, or None if they do."""
    if device.type == "cuda" and torch.version.hip:
        return "the Triton kernels support NVIDIA GPUs, not ROCm"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        return f"the Triton kernels support Ampere and newer GPUs, not the {name}"
    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f'backend="triton" needs CUDA tensors, not {device}. To run it slowly on the CPU, set '
            "TRITON_INTERPRET=1 before starting Python."
        )
    if dtype is not torch.float32:
        return f"the Triton kernels support float32, not {dtype}"
    if len(config.widths) > MAX_DEPTH.get(layout.get_padded_width(config), 0):
        return (
            "the Triton kernels support up to 3 hidden layers of width 128 or 5 of width 64, not "
            f"hidden={config.widths}"
        )
    return None


def get_candidate_paths(config: SolverConfig, point_count: int) -> list[KernelPath]:
    """Return the paths that can solve `point_count` points, fastest first."""
    thresholds = {"auto": chebyshev.GPU_MIN_POINTS_FOR_PANELS, "panels": 1, "direct": point_count}
    weight_count = (len(config.widths) - 1) * layout.get_padded_width(config) ** 2
    paths = []
    if point_count > thresholds[config.method] and not config.context_width:
        paths.append(PANELS)
    if point_count > LARGE_BATCH_SIZE and weight_count <= MAX_LARGE_TILE_WEIGHTS:
        paths.append(LARGE_TILES)
    return [*paths, SMALL_TILES]


@functools.cache
def _run_self_check_once(
    path: KernelPath, config: SolverConfig, device: torch.device
) -> str | None:
    cuda_graphs.require_not_capturing(device)
    return self_check.run_self_check(path, config, device, *SELF_CHECK_REPEAT_COUNTS)


@functools.lru_cache(maxsize=256)
def get_self_check_error(
    path: KernelPath, config: SolverConfig, device: torch.device
) -> str | None:
    """Return why `path` fails its self-check on `device`, or None if it passes.

    Tolerances and the step limit are run-time data to the kernels, so one check covers all values.
    """
    canonical_config = config._replace(
        rtol=self_check.TOLERANCE,
        atol=self_check.TOLERANCE,
        max_steps=self_check.MAX_STEPS,
        method="auto",
        backend="triton",
    )
    return _run_self_check_once(path, canonical_config, device)


def _select_verified_path(config: SolverConfig, x: Tensor) -> Backend:
    """Return the fastest path that passes its self-check, or else the PyTorch backend."""
    for path in get_candidate_paths(config, x.numel()):
        if not (error := get_self_check_error(path, config, x.device)):
            return path
        warn_once(
            f"on {x.device}, ppfkit's Triton path with {path} failed its self-check, so it falls "
            "back to a slower path.",
            error,
        )
    return pytorch_backend


def forward(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> ForwardResult:
    if x.numel() > MAX_POINTS:
        raise ValueError(
            f"the Triton kernels take at most {MAX_POINTS:,} points in a call, not {x.numel():,}"
        )
    path = _select_verified_path(config, x)
    outputs, failure, tape = path.forward(config, x, bias, parameters, record_tape)
    # A tangent above 65,504 overflows the float16 operands, which is reported as a step underflow.
    if failure == Status.STEP_UNDERFLOW and path is not pytorch_backend:
        path = pytorch_backend
        outputs, failure, tape = path.forward(config, x, bias, parameters, record_tape)
    return outputs, failure, (path, tape)


def backward(tape: tuple[Backend, Any], *args: Any) -> Gradients:
    path, path_tape = tape
    return path.backward(path_tape, *args)

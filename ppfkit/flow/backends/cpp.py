"""The C++ backend. It allocates every array and passes their addresses to csrc/flow/."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow.method import chebyshev, tsit5
from ppfkit.flow.types import (
    Context,
    ForwardResult,
    Gradients,
    NeedsGrad,
    SolverConfig,
    get_address,
)

try:
    native = importlib.import_module("ppfkit.flow._native")
except ImportError as error:
    raise ImportError(
        f"ppfkit's C++ extension did not load ({error}). Build it with `pip install -e .` in the "
        'checkout, or pass backend="torch" for the slower PyTorch backend.'
    ) from error

INSTRUCTION_SETS: list[str] = native.get_instruction_sets()  # fastest first
instruction_set = os.environ.get("PPFKIT_ISA", INSTRUCTION_SETS[0])
if instruction_set not in INSTRUCTION_SETS:
    raise ValueError(
        f"PPFKIT_ISA must be one of {INSTRUCTION_SETS} on this processor, got {instruction_set!r}"
    )


def get_thread_count() -> int:
    """Return torch's thread count, or 1 in a forked child or a build without OpenMP."""
    return native.get_usable_thread_count(torch.get_num_threads())


@functools.lru_cache(maxsize=256)
def _get_solver(config: SolverConfig, dtype: torch.dtype, instruction_set_name: str) -> Any:
    """Return the native forward function, bound to the constants of csrc/flow/method.h."""
    constants = tsit5.build_step_control(config, dtype)._asdict() | {
        "a": tsit5.A,
        "c": tsit5.C,
        "error_weights": tsit5.ERROR_WEIGHTS,
        "safety": tsit5.SAFETY,
        "min_factor": tsit5.MIN_FACTOR,
        "max_factor": tsit5.MAX_FACTOR,
        "aux_projection": tsit5.build_aux_projection(config.widths[-1]),
        "nodes": chebyshev.NODES,
        "to_series": chebyshev.TO_SERIES,
        "core_radius": chebyshev.CORE_RADIUS,
        "octave_count": (
            chebyshev.CONTEXT_OCTAVE_COUNT if config.context_width else chebyshev.OCTAVE_COUNT
        ),
        "tail_term_count": chebyshev.TAIL_TERM_COUNT,
        "tail_slack": chebyshev.TAIL_SLACK,
        "initial_span": chebyshev.INITIAL_SPAN,
        "abort_tail_ratio": chebyshev.ABORT_TAIL_RATIO,
        "min_radius_fraction": chebyshev.MIN_RADIUS_FRACTION,
        "large_batch_size": chebyshev.LARGE_BATCH_SIZE,
        "min_points_per_panel": chebyshev.MIN_POINTS_PER_PANEL[config.method],
        "shared_step_group_size": config.shared_step_group_size,
        "widths": config.widths,
        "context_width": config.context_width,
        "softplus": config.activation == "softplus",
        "reverse": config.reverse,
    }
    solve = native.forward32 if dtype is torch.float32 else native.forward64
    return functools.partial(solve, native.Solver(instruction_set_name, constants))


def _get_point_arguments(x: Tensor, bias: Context | None) -> tuple[int, int, int, int, int]:
    """Return the fields of `Points` in csrc/flow/points.h."""
    if bias is None:
        return x.data_ptr(), x.numel(), 0, 0, 0
    rows = bias.rows
    return x.data_ptr(), x.numel(), rows.data_ptr(), len(rows), get_address(bias.row_indices)


def forward(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> ForwardResult:
    outputs = [torch.empty_like(x), torch.empty_like(x)]
    if config.return_status:
        outputs += torch.empty_like(x, dtype=torch.int8), torch.empty_like(x, dtype=torch.int32)
        if config.shared_step_group_size > 1:
            outputs += torch.empty_like(x), torch.empty_like(x)
    failure, tape = _get_solver(config, x.dtype, instruction_set)(
        list(map(Tensor.data_ptr, parameters)),
        *_get_point_arguments(x, bias),
        list(map(Tensor.data_ptr, outputs)),
        record_tape,
        torch.get_num_threads(),
    )
    return tuple(outputs), failure, tape


def backward(
    tape: Any,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    grad_z: Tensor,
    grad_logdet: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    grad_x = torch.empty_like(x) if needs_grad.x else None
    grad_bias = torch.empty_like(bias.rows) if bias and needs_grad.bias else None
    grad_parameters = list(map(torch.empty_like, parameters)) if needs_grad.parameters else None
    tape.backward(
        *_get_point_arguments(x, bias),
        *map(get_address, (grad_z, grad_logdet, grad_x, grad_bias)),
        list(map(Tensor.data_ptr, grad_parameters or ())),
        torch.get_num_threads(),
    )
    return grad_x, grad_bias, grad_parameters

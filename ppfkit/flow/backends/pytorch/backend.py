"""The PyTorch backend: panels where enough points share them, and the direct method elsewhere."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.flow import precision
from ppfkit.flow.backends import cuda_graphs
from ppfkit.flow.method import chebyshev, tsit5
from ppfkit.flow.types import Context, ForwardResult, Gradients, NeedsGrad, SolverConfig, Status

from . import runge_kutta
from .panels import (
    Z_ORDER,
    FieldGradients,
    PanelRound,
    add_gradients,
    build_initial_panels,
    fit_panels,
)
from .partition import Partition

_MAX_PANEL_ABS_X = chebyshev.CORE_RADIUS * (2**chebyshev.OCTAVE_COUNT - 1)


class Tape(NamedTuple):
    rounds: list[PanelRound]
    direct_indices: Tensor | None  # The points that no panel covers, or None without `rounds`.
    direct_tape: runge_kutta.Tape | None
    dtype: torch.dtype  # Of the solve, which may be wider than that of the input.


def forward(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> ForwardResult:
    if cuda_graphs.is_capturing(x.device):
        raise RuntimeError(
            "a CUDA graph cannot capture this flow: it runs on ppfkit's PyTorch backend, whose "
            "steps depend on the data. Only a float32 MLP that the Triton kernels support can be "
            "captured."
        )
    field, rows = config.custom_field, None if bias is None else bias.rows
    if field is None and not _are_all_finite(parameters):
        return (), Status.NONFINITE_WEIGHTS, None
    with precision.isolate_modes(x.device):
        use_float64 = precision.is_tf32_enabled(x) and (
            field is None or field.supports_float64(x, rows, parameters)
        )
        solver_x, solver_bias, solver_parameters = _convert_inputs(
            torch.float64 if use_float64 else x.dtype, x, bias, parameters
        )
        if field is not None:
            solver_rows = None if solver_bias is None else solver_bias.rows
            field.validate_pointwise(solver_x, solver_rows, solver_parameters)
        outputs, failure, tape = _solve_points(
            config, solver_x, solver_bias, solver_parameters, record_tape
        )
    # A custom field may hold an infinity on purpose, so its weights are checked only on failure.
    names = field.parameter_names if field else []
    if failure and names and not _are_all_finite(parameters[: len(names)]):
        return (), Status.NONFINITE_WEIGHTS, None
    if use_float64:
        outputs = tuple(
            output.to(x.dtype) if output.is_floating_point() else output for output in outputs
        )
        if (has_overflowed := outputs[0].isinf() & x.isfinite()).any():
            failure = Status.STEP_UNDERFLOW
            for output, value in zip(outputs, (math.nan, math.nan, failure), strict=False):
                output[has_overflowed] = value
    # Detached, because autograd forbids in-place changes to a Function's output that is a view.
    return tuple(map(Tensor.detach, outputs)), failure, tape


def backward(
    tape: Tape,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    grad_z: Tensor,
    grad_logdet: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    with precision.isolate_modes(x.device):
        inputs = _convert_inputs(tape.dtype, x, bias, parameters)
        cotangents = grad_z.to(tape.dtype), grad_logdet.to(tape.dtype)
        grad_x, grad_bias, grad_parameters = _compute_vjp(tape, *inputs, *cotangents, needs_grad)
    grad_x, grad_bias = (None if grad is None else grad.to(x.dtype) for grad in (grad_x, grad_bias))
    return grad_x, grad_bias, grad_parameters and list(map(Tensor.to, grad_parameters, parameters))


def get_kink_mask(tape: Tape) -> Tensor:
    """Return whether each node and each directly solved point crossed a discontinuity in dh/dz."""
    tapes = [panel_round.tape for panel_round in tape.rounds]
    tapes += [] if tape.direct_tape is None else [tape.direct_tape]
    return torch.cat([solver_tape.crossed_kink for solver_tape in tapes])


def _are_all_finite(parameters: list[Tensor]) -> bool:
    return bool(torch.cat([parameter.flatten() for parameter in parameters]).isfinite().all())


def _convert_inputs(
    dtype: torch.dtype, x: Tensor, bias: Context | None, parameters: list[Tensor]
) -> tuple[Tensor, Context | None, list[Tensor]]:
    """Upcast to `dtype`, and clone inference tensors, which autograd cannot use."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        tensor = tensor.clone() if tensor.is_inference() else tensor
        return tensor if dtype is x.dtype else precision.to_float64(tensor)

    if bias is not None:
        row_indices = None if bias.row_indices is None else convert_tensor(bias.row_indices)
        bias = Context(convert_tensor(bias.rows), row_indices)
    return convert_tensor(x), bias, list(map(convert_tensor, parameters))


def _prune_sparse_panels(pending: Partition, method: str) -> Partition | None:
    """Keep the panels that are cheaper than a direct solve of their points, if there are any."""
    is_sparse = pending.point_counts < chebyshev.NODE_COUNT
    if int(is_sparse.sum()) * chebyshev.NODE_COUNT > chebyshev.MIN_POINTS_FOR_PANELS:
        pending = pending.select_panels(~is_sparse)
    min_point_count = chebyshev.NODE_COUNT * (len(pending.centers) if method == "auto" else 1)
    return pending if len(pending.point_indices) >= min_point_count else None


def _fit_dense_panels(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> list[PanelRound]:
    min_count = chebyshev.MIN_POINTS_FOR_PANELS if config.method == "auto" else chebyshev.NODE_COUNT
    has_row_per_point = bias is not None and bias.row_indices is None and len(bias.rows) == len(x)
    if config.method == "direct" or len(x) < min_count or has_row_per_point:
        return []
    control = tsit5.build_step_control(config, x.dtype)
    rule = chebyshev.build_solve_rule(control.atol, control.rtol)
    rounds, _ = fit_panels(
        runge_kutta,
        config,
        build_initial_panels(x, bias, x.abs() < _MAX_PANEL_ABS_X, rule),
        bias,
        parameters,
        rule,
        record_tape=record_tape,
        retry_failed=False,  # The direct method solves their points, and reports any failure.
        prune=functools.partial(_prune_sparse_panels, method=config.method),
    )
    return rounds


def _select_bias(bias: Context | None, point_count: int, point_indices: Tensor) -> Context | None:
    if bias is None:
        return None
    return Context(bias.rows, bias.get_row_indices(point_count)[point_indices])


def _solve_points(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> ForwardResult:
    flat_x = x.flatten()
    if not (rounds := _fit_dense_panels(config, flat_x, bias, parameters, record_tape)):
        outputs, failure, tape = runge_kutta.forward(config, x, bias, parameters, record_tape)
        return outputs, failure, Tape([], None, tape, x.dtype)
    dtypes = x.dtype, x.dtype, torch.int8, torch.int32
    z, logdet, status, step_counts = (torch.zeros_like(flat_x, dtype=dtype) for dtype in dtypes)
    for panel_round in rounds:
        indices = panel_round.panels.point_indices
        z[indices], logdet[indices] = panel_round.evaluate_orders([Z_ORDER, 0]).unbind(1)
        step_counts[indices] = panel_round.step_counts[panel_round.panels.panel_indices]
    outputs = (z, logdet, status, step_counts)[: 4 if config.return_status else 2]
    failure, direct_tape = 0, None
    if len(direct_indices := (step_counts == 0).nonzero()[:, 0]):
        direct_bias = _select_bias(bias, len(flat_x), direct_indices)
        direct_outputs, failure, direct_tape = runge_kutta.forward(
            config, flat_x[direct_indices], direct_bias, parameters, record_tape
        )
        for output, direct_output in zip(outputs, direct_outputs, strict=True):
            output[direct_indices] = direct_output
    outputs = tuple(output.view(x.shape) for output in outputs)
    return outputs, failure, Tape(rounds, direct_indices, direct_tape, x.dtype)


def _compute_vjp(
    tape: Tape,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    grad_z: Tensor,
    grad_logdet: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    if tape.direct_indices is None and tape.direct_tape is not None:
        return runge_kutta.backward(
            tape.direct_tape, x, bias, parameters, grad_z, grad_logdet, needs_grad
        )
    grad_z, grad_logdet, grad_x = grad_z.flatten(), grad_logdet.flatten(), x.new_zeros(x.numel())
    total: FieldGradients = None, None
    for panel_round in tape.rounds:
        if needs_grad.x:
            crossed_kink = panel_round.tape.crossed_kink.view(panel_round.nodes.shape)
            runge_kutta.require_no_kinks(crossed_kink[panel_round.is_accepted])
            indices = panel_round.panels.point_indices
            logdet, dlogdet_dx = panel_round.evaluate_orders([0, 1]).unbind(1)
            # dz/dx is computed as exp(logdet), which stays accurate where the flow contracts.
            grad_x[indices] = grad_z[indices] * logdet.exp() + grad_logdet[indices] * dlogdet_dx
        if needs_grad.bias or needs_grad.parameters:
            cotangents = {Z_ORDER: grad_z, 0: grad_logdet}
            gradients = panel_round.compute_vjp(runge_kutta, parameters, cotangents, needs_grad)
            total = add_gradients(total, gradients)
    if tape.direct_tape is not None and tape.direct_indices is not None:
        indices = tape.direct_indices
        inputs = x.flatten()[indices], _select_bias(bias, x.numel(), indices), parameters
        direct_grad_x, grad_bias, grad_parameters = runge_kutta.backward(
            tape.direct_tape, *inputs, grad_z[indices], grad_logdet[indices], needs_grad
        )
        assert direct_grad_x is not None
        grad_x[indices] = direct_grad_x
        total = add_gradients(total, (grad_bias, grad_parameters))
    return grad_x.view(x.shape), *total

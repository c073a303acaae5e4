"""Runs one solve, or its adjoint, on the selected backend.

It does what all backends have in common: memory layout, empty input, the conversion of the context
to a first-layer bias, and error messages.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow import input_validation
from ppfkit.flow.method import tsit5
from ppfkit.flow.precision import matmul_full_precision
from ppfkit.flow.types import Context, NeedsGrad, SolverConfig, SolverError, Status
from ppfkit.utils import torch_compat

from . import registry


def prepare_inputs(
    config: SolverConfig, inputs: Sequence[Any]
) -> tuple[Tensor, Context | None, list[Tensor]]:
    """Convert validated `[x, rows, index, *parameters]` to the contiguous layout of the kernels."""
    x, rows, index, *parameters = inputs
    context = None
    if rows is not None:
        context = Context(rows, None if index is None else index.contiguous().view(-1))
    if config.custom_field is None:
        parameters = [parameter.contiguous() for parameter in parameters]
    return x.contiguous(), context, parameters


def forward(
    config: SolverConfig,
    x: Tensor,
    context: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> tuple[tuple[Tensor, ...], Any]:
    """Return the solve's outputs and its tape, which is None if nothing could be solved."""
    if context is not None and context.row_indices is not None:
        input_validation.validate_index_range(context.row_indices, len(context.rows))
    backend = registry.select_backend(config, x)
    if not x.numel():
        return build_unsolved_outputs(config, x), None
    outputs, failure, tape = backend.forward(
        config, x, compute_bias(config, context, parameters), parameters, record_tape
    )
    if failure and not config.return_status:
        raise SolverError(_describe_failure(failure, config, x, parameters))
    if failure == Status.NONFINITE_WEIGHTS:
        return build_unsolved_outputs(config, x), None
    return outputs, tape


def backward(
    config: SolverConfig,
    tape: Any,
    x: Tensor,
    context: Context | None,
    parameters: list[Tensor],
    cotangents: Sequence[Tensor],
    needs_input_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of `[x, rows, *parameters]`, from the cotangents of z and logdet.

    `needs_input_grad` has the same order. A gradient that it does not request may be None.
    """
    if tape is None:
        inputs = x, None if context is None else context.rows, *parameters
        return [None if tensor is None else torch.zeros_like(tensor) for tensor in inputs]
    grad_z, grad_logdet = map(torch_compat.materialize_gradient, cotangents[:2])
    grad_x, grad_bias, grad_parameters = registry.select_backend(config, x).backward(
        tape,
        x,
        compute_bias(config, context, parameters),
        parameters,
        grad_z,
        grad_logdet,
        get_needs_grad(config, context, needs_input_grad),
    )
    return [
        grad_x,
        *backpropagate_bias(
            config, context, parameters, grad_bias, grad_parameters, needs_input_grad
        ),
    ]


def compute_bias(
    config: SolverConfig, context: Context | None, parameters: list[Tensor]
) -> Context | None:
    """Multiply the context by its columns of the first weight. A custom field takes it as it is."""
    if context is None or config.custom_field is not None:
        return context
    rows = matmul_full_precision(context.rows, parameters[0][:, 1:-1].T)
    return Context(rows, context.row_indices)


def get_needs_grad(
    config: SolverConfig, context: Context | None, needs_input_grad: Sequence[bool]
) -> NeedsGrad:
    """Convert flags for `[x, rows, *parameters]` to a backend's flags."""
    # The MLP's bias depends on both the context and the first weight.
    needs_bias_grad = context is not None and (
        needs_input_grad[1] or (config.custom_field is None and needs_input_grad[2])
    )
    return NeedsGrad(needs_input_grad[0], needs_bias_grad, any(needs_input_grad[2:]))


def backpropagate_bias(
    config: SolverConfig,
    context: Context | None,
    parameters: list[Tensor],
    grad_bias: Tensor | None,
    grad_parameters: list[Tensor] | None,
    needs_input_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Apply the chain rule to `compute_bias`, and return the gradients of `[rows, *parameters]`."""
    grad_rows, no_gradients = grad_bias, [None] * len(parameters)
    if context is not None and grad_bias is not None and config.custom_field is None:
        if grad_parameters:
            # A non-finite row has a zero cotangent, but 0 * NaN would put NaN in every weight.
            finite_rows = context.rows.nan_to_num(0, 0, 0)
            grad_parameters[0][:, 1:-1] = matmul_full_precision(grad_bias.T, finite_rows)
            del finite_rows  # It is as large as the gradient of the rows, which is allocated next.
        grad_rows = None
        if needs_input_grad[1]:
            grad_rows = matmul_full_precision(grad_bias, parameters[0][:, 1:-1])
    return [grad_rows, *(grad_parameters or no_gradients)]


def build_unsolved_outputs(config: SolverConfig, x: Tensor) -> tuple[Tensor, ...]:
    """Return the outputs for an empty input or for non-finite weights."""
    outputs = torch.full_like(x, math.nan), torch.full_like(x, math.nan)
    if not config.return_status:
        return outputs
    status = torch.full_like(x, Status.NONFINITE_WEIGHTS, dtype=torch.int8)
    return *outputs, status, torch.zeros_like(x, dtype=torch.int32)


def _describe_failure(
    failure: int, config: SolverConfig, x: Tensor, parameters: list[Tensor]
) -> str:
    custom_field = config.custom_field
    if failure == Status.NONFINITE_WEIGHTS:
        i = next(i for i, parameter in enumerate(parameters) if not parameter.isfinite().all())
        if custom_field:
            name = custom_field.parameter_names[i]
        else:
            name = f"layers.{i // 2}.{'bias' if i % 2 else 'weight'}"
        return (
            f"the flow's {name} holds NaN or infinite values. Training has probably diverged: "
            "lower the learning rate or clip the gradients."
        )
    if failure == Status.STEP_LIMIT:
        max_steps = tsit5.build_step_control(config, x.dtype).max_steps
        cause, remedy = f"reached its step limit of {max_steps}", "raise max_steps"
    else:
        cause = f"needed a step too small for {x.dtype}, or its values overflowed"
        remedy = "use float64"
    tolerances = f"rtol={config.rtol:g} and atol={config.atol:g}"
    if custom_field:
        return (
            f"the flow's solver {cause}. The field returns NaN, diverges before t = 1, or is too "
            f"stiff or varies too sharply for {tolerances}. If the field is correct, loosen the "
            f"tolerances or {remedy}. CNF.solve shows which points fail."
        )
    max_weight = max(float(parameter.detach().abs().max()) for parameter in parameters)
    return (
        f"the flow's solver {cause}. The field is too stiff or varies too sharply for {tolerances} "
        f"(its largest weight is {max_weight:.3g}). Keep the weights smaller with a lower learning "
        f"rate or weight decay, loosen the tolerances, or {remedy}. CNF.solve shows which points "
        "fail."
    )

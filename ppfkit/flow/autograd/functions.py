"""The autograd Functions of the solve, which support any order of derivative and torch.func.

First derivatives come from the backend's adjoint. Higher derivatives in x, and their gradients in
the weights and the context, come from input_derivatives.py. All others come from higher_order.py.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow.method.chebyshev import HIGH_ORDER, LOW_ORDER
from ppfkit.utils import torch_compat

from .higher_order import (
    DerivativeTransform,
    Outputs,
    SolveDerivative,
    get_required_grad_indices,
    scatter_gradients,
    select_non_none,
    unpack_primals,
    vmap_by_loop,
)
from .input_derivatives import supports_derivative_table
from .solve_state import (
    INDEX_POSITION,
    PARAMETERS_POSITION,
    ROWS_POSITION,
    X_POSITION,
    Inputs,
    SolveState,
)


class EagerSolve(torch.autograd.Function):
    """`TransformableSolve` of order 0, with far less overhead but no support for transforms."""

    @staticmethod
    def forward(ctx: Any, state: SolveState, order: int, *inputs: Any) -> Outputs:
        ctx.state, ctx.order, ctx.input_count, ctx.is_eager = state, order, len(inputs), True
        ctx.save_for_backward(*inputs)
        return state.compute_outputs(0, inputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if (
            torch.is_grad_enabled()
            or torch_compat.are_transforms_active()
            or torch_compat.is_forward_ad_active()
        ):
            return _compute_differentiable_vjp(ctx, grad_outputs)
        if any(map(torch_compat.is_legacy_batched, grad_outputs)):
            raise RuntimeError(
                "the flow does not support is_grads_batched or vectorize; use torch.func.jacrev"
            )
        inputs = ctx.saved_tensors
        needs_x, needs_rows, _, *needs_parameters = ctx.needs_input_grad[2:]
        if needs_x and get_required_grad_indices(ctx, inputs) == [X_POSITION]:
            needs_rows, needs_parameters = False, [False] * len(needs_parameters)
        cotangents = {0: grad_outputs[0], 1: grad_outputs[1]}
        grad_x, grad_rows, *grad_parameters = ctx.state.compute_vjp(
            0, inputs, cotangents, [needs_x, needs_rows, *needs_parameters]
        )
        return None, None, grad_x, grad_rows, None, *grad_parameters


class TransformableSolve(torch.autograd.Function):
    """The solve's outputs or, for a positive `order`, logdet and its derivatives in x up to it."""

    @staticmethod
    def forward(state: SolveState, order: int, *inputs: Any) -> Outputs:
        return state.compute_outputs(order, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
        ctx.state, ctx.order, *tensors = inputs
        ctx.input_count, ctx.is_eager = len(tensors), False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *(output if ctx.order else ()))
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return _compute_differentiable_vjp(ctx, grad_outputs)

    @staticmethod
    def jvp(ctx: Any, *input_tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch_compat.set_forward_ad_enabled(True):
            inputs, x_tangent = unpack_primals(ctx.saved_tensors), input_tangents[2]
            output_count = ctx.order + 1 if ctx.order else 2
            output_tangents = [torch.zeros_like(inputs[X_POSITION]) for _ in range(output_count)]
            input_indices, tangents = select_non_none([None, *input_tangents[3:]])  # Without x.
            if input_indices:
                transform = _build_transform(ctx.order, inputs)
                transform = transform.compose_jvp(len(inputs), input_indices)
                output_tangents = SolveDerivative.apply(ctx.state, transform, *inputs, *tangents)
            if x_tangent is not None:
                derivatives, is_solved = _differentiate_outputs(ctx, inputs, (), output_count - 1)
                output_tangents = [
                    tangent + x_tangent.where(is_solved, 0) * derivative
                    for tangent, derivative in zip(output_tangents, derivatives, strict=False)
                ]
        has_status_and_steps = ctx.state.config.return_status and not ctx.order
        return *output_tangents, *[None, None] * has_status_and_steps

    @staticmethod
    def vmap(info: Any, in_dims: Any, state: SolveState, order: int, *inputs: Any) -> Any:
        batch_dims, batch_size = in_dims[2:], info.batch_size

        def solve(*unbatched_inputs: Any) -> Outputs:
            new_state = SolveState(state.config, state.record_tape)
            return TransformableSolve.apply(new_state, order, *unbatched_inputs)

        if any(dim is not None for dim in batch_dims[PARAMETERS_POSITION:]):
            return vmap_by_loop(solve, batch_size, batch_dims, inputs)

        def move_batch_to_front(position: int) -> Tensor:
            tensor, dim = inputs[position], batch_dims[position]
            if dim is None:
                return tensor.expand(batch_size, *tensor.shape)
            return tensor.movedim(dim, 0)

        # With shared weights, the batch is one solve with more points and possibly more rows.
        x, rows = move_batch_to_front(X_POSITION), inputs[ROWS_POSITION]
        index = None if inputs[INDEX_POSITION] is None else move_batch_to_front(INDEX_POSITION)
        if batch_dims[ROWS_POSITION] is not None:
            rows = move_batch_to_front(ROWS_POSITION)
            row_count = rows.shape[1]
            if index is None:
                index = torch.arange(x.numel(), device=x.device).view(x.shape) % row_count
            else:  # An out-of-range index must stay out of range after the offset is added.
                index = index.where((index >= 0) & (index < row_count), -batch_size * row_count)
            row_offsets = row_count * torch.arange(batch_size, device=x.device)
            rows, index = rows.flatten(0, 1), index + row_offsets.view(-1, *[1] * (x.dim() - 1))
        return solve(x, rows, index, *inputs[PARAMETERS_POSITION:]), 0


def _build_transform(order: int, inputs: Inputs) -> DerivativeTransform:
    """Return the transform that reproduces the outputs of `TransformableSolve` at `order`."""
    identity = DerivativeTransform(len(inputs))
    return identity.differentiate_logdet(order) if order else identity


def _compute_logdet_derivatives(state: SolveState, inputs: Inputs, order: int) -> Outputs:
    """Return logdet, which is -inf if unsolved, and its derivatives in x to at least `order`."""
    x, rows, _, *parameters = inputs
    if order > HIGH_ORDER or not supports_derivative_table(state.config, x, rows, parameters):
        logdet, *derivatives = SolveDerivative.apply(
            state, _build_transform(order, inputs), *inputs
        )
        return logdet.nan_to_num(-math.inf), *derivatives
    return TransformableSolve.apply(state, LOW_ORDER if order <= LOW_ORDER else HIGH_ORDER, *inputs)


def _differentiate_outputs(
    ctx: Any, inputs: Inputs, saved_outputs: Outputs, last_output_index: int
) -> tuple[Outputs, Tensor]:
    """Return the outputs' derivatives in x, up to `last_output_index`, and the solved mask."""
    if ctx.order:  # The derivative of each output is the next output.
        values = saved_outputs
        if last_output_index >= ctx.order:
            values = _compute_logdet_derivatives(ctx.state, inputs, last_output_index + 1)
        return values[1:], values[0] > -math.inf
    # Backward passes through one node reuse its derivatives, so the panels' adjoint runs only once.
    values = () if ctx.state.is_derivative_graph_freed else getattr(ctx, "logdet_derivatives", ())
    if not values:
        values = _compute_logdet_derivatives(ctx.state, inputs, 1)
        if ctx.is_eager and torch.is_grad_enabled() and not torch_compat.are_transforms_active():
            ctx.logdet_derivatives, ctx.state.is_derivative_graph_freed = values, False
    return (values[0].exp(), values[1]), values[0] > -math.inf


def _compute_differentiable_vjp(
    ctx: Any, grad_outputs: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """Run the backward pass in operations that can themselves be differentiated."""
    saved_tensors = ctx.saved_tensors  # Activation checkpointing allows only one access.
    inputs, saved_outputs = saved_tensors[: ctx.input_count], saved_tensors[ctx.input_count :]
    order = ctx.order
    output_indices, cotangents = select_non_none(grad_outputs if order else grad_outputs[:2])
    required_indices = get_required_grad_indices(ctx, inputs) if output_indices else []
    ctx.state.is_derivative_graph_freed |= bool(order) and not torch.is_grad_enabled()
    # The adjoint provides every gradient except that of x.
    adjoint_indices = [i for i in required_indices if i != X_POSITION]
    needs_input_grad = [i in adjoint_indices for i in range(len(inputs)) if i != INDEX_POSITION]

    def run_adjoint(state: SolveState, tensors: Inputs) -> Outputs:
        cotangents_by_output = dict(zip(output_indices, tensors[ctx.input_count :], strict=True))
        gradients = state.compute_vjp(
            order, tensors[: ctx.input_count], cotangents_by_output, needs_input_grad
        )
        gradients.insert(INDEX_POSITION, None)
        return tuple(
            torch.zeros_like(tensor) if gradient is None else gradient.to(tensor.dtype)
            for gradient, tensor in ((gradients[i], tensors[i]) for i in adjoint_indices)
        )

    grad_inputs: list[Tensor | None] = [None] * len(inputs)
    if adjoint_indices:
        transform = _build_transform(order, inputs).select_outputs(output_indices)
        transform = transform.compose_vjp(len(inputs), adjoint_indices)
        transform = dataclasses.replace(transform, fast_path=run_adjoint)
        gradients = SolveDerivative.apply(ctx.state, transform, *inputs, *cotangents)
        grad_inputs = scatter_gradients(len(inputs), adjoint_indices, gradients)
    if X_POSITION in required_indices:
        derivatives, is_solved = _differentiate_outputs(
            ctx, inputs, saved_outputs, output_indices[-1]
        )
        terms = [
            cotangent.where(is_solved, 0) * derivatives[i]
            for i, cotangent in zip(output_indices, cotangents, strict=True)
        ]
        grad_inputs[X_POSITION] = sum(terms[1:], terms[0])
    return None, None, *grad_inputs

"""Any derivative of the unrolled solve as one autograd Function, closed under differentiation.

The Function runs on plain tensors, so the solver can branch on their values under any transform.
It keeps no graph between passes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppfkit.utils import torch_compat

from .solve_state import PARAMETERS_POSITION, X_POSITION, Inputs, SolveState

Outputs = tuple[Tensor, ...]
# Takes the solve's inputs, followed by the cotangents or tangents of any derivatives taken so far.
TensorFunction = Callable[..., Outputs]
# Each cotangent or tangent in a vmap batch holds a copy of the unrolled solve's activations.
_VMAP_CHUNK_SIZE = 16


@dataclasses.dataclass(frozen=True)
class DerivativeTransform:
    """A composition of derivative operators, to apply to the function that returns (z, logdet)."""

    solve_input_count: int
    apply: Callable[[TensorFunction], TensorFunction] = lambda function: function
    x_order: int = 0  # The highest order of differentiation in x.
    # Computes the same outputs without unrolling the solve.
    fast_path: Callable[[SolveState, Inputs], Outputs] | None = None

    def compose(
        self, operator: Callable[[TensorFunction], TensorFunction], differentiates_x: bool = False
    ) -> "DerivativeTransform":
        return DerivativeTransform(
            self.solve_input_count,
            lambda function: operator(self.apply(function)),
            self.x_order + differentiates_x,
        )

    def select_outputs(self, output_indices: list[int]) -> "DerivativeTransform":
        def select(function: TensorFunction) -> TensorFunction:
            return lambda *inputs: tuple(map(function(*inputs).__getitem__, output_indices))

        return self.compose(select)

    def differentiate_logdet(self, order: int) -> "DerivativeTransform":
        """Replace the outputs by logdet and its derivatives in x up to `order`."""

        def append_derivative(function: TensorFunction) -> TensorFunction:
            def compute_outputs(x: Tensor, *other_inputs: Any) -> Outputs:
                def compute_last_output(x: Tensor) -> tuple[Tensor, Outputs]:
                    outputs = function(x, *other_inputs)
                    return outputs[-1], outputs

                _, vjp, outputs = torch.func.vjp(compute_last_output, x, has_aux=True)  # type: ignore[misc]
                return *outputs, *vjp(torch.ones_like(x))

            return compute_outputs

        transform = self.select_outputs([1])
        for _ in range(order):
            transform = transform.compose(append_derivative, differentiates_x=True)
        return transform

    def compose_vjp(self, primal_count: int, input_indices: list[int]) -> "DerivativeTransform":
        """Map (primals, output cotangents) to the gradients of the primals at `input_indices`."""

        def build_vjp(function: TensorFunction) -> TensorFunction:
            def compute_vjp(*inputs: Any) -> Outputs:
                _, vjp = _linearize(function, inputs[:primal_count], input_indices)
                return vjp(inputs[primal_count:])

            return compute_vjp

        return self.compose(build_vjp, differentiates_x=X_POSITION in input_indices)

    def compose_jvp(self, primal_count: int, input_indices: list[int]) -> "DerivativeTransform":
        """Map (primals, tangents of the primals at `input_indices`) to the outputs' tangents."""

        def build_jvp(function: TensorFunction) -> TensorFunction:
            def compute_jvp(*inputs: Any) -> Outputs:
                # Transpose the VJP, because forward-mode AD cannot be nested here.
                outputs, vjp = _linearize(function, inputs[:primal_count], input_indices)
                zeros = tuple(map(torch.zeros_like, outputs))
                return torch.func.vjp(vjp, zeros)[1](inputs[primal_count:])[0]

            return compute_jvp

        return self.compose(build_jvp, differentiates_x=X_POSITION in input_indices)


def _linearize(function: TensorFunction, inputs: Inputs, input_indices: list[int]) -> Any:
    """Return the outputs of `function`, and its VJP in the inputs at `input_indices`."""

    def call_with_selected(*selected_inputs: Tensor) -> Outputs:
        replacements = dict(zip(input_indices, selected_inputs, strict=True))
        return function(*(replacements.get(i, tensor) for i, tensor in enumerate(inputs)))

    return torch.func.vjp(call_with_selected, *(inputs[i] for i in input_indices))


class SolveDerivative(torch.autograd.Function):
    """Evaluates a `DerivativeTransform` of the solve. Its derivatives are `SolveDerivative`s."""

    @staticmethod
    def forward(state: SolveState, transform: DerivativeTransform, *inputs: Any) -> Outputs:
        if transform.fast_path is not None:
            return transform.fast_path(state, inputs)
        input_count = transform.solve_input_count
        unrolled_solve = state.build_unrolled_solve(transform.x_order, inputs[:input_count])

        def solve(*inputs: Any) -> Outputs:
            x, rows = inputs[:2]
            return unrolled_solve(x, rows, list(inputs[PARAMETERS_POSITION:input_count]))

        return tuple(output.clone() for output in transform.apply(solve)(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.state, ctx.transform, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, (output_indices, cotangents) = ctx.saved_tensors, select_non_none(grad_outputs)
        input_indices = get_required_grad_indices(ctx, inputs)
        if not input_indices or not output_indices:
            return (None,) * (2 + len(inputs))
        transform = ctx.transform.select_outputs(output_indices)
        transform = transform.compose_vjp(len(inputs), input_indices)
        gradients = SolveDerivative.apply(ctx.state, transform, *inputs, *cotangents)
        return None, None, *scatter_gradients(len(inputs), input_indices, gradients)

    @staticmethod
    def jvp(ctx: Any, *input_tangents: Tensor | None) -> Outputs:
        with torch_compat.set_forward_ad_enabled(True):
            inputs = unpack_primals(ctx.saved_tensors)
            input_indices, tangents = select_non_none(input_tangents[2:])
            transform = ctx.transform.compose_jvp(len(inputs), input_indices)
            return SolveDerivative.apply(ctx.state, transform, *inputs, *tangents)

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, state: SolveState, transform: DerivativeTransform, *inputs: Any
    ) -> Any:
        batch_dims = in_dims[2:]
        shares_solve = all(dim is None for dim in batch_dims[: transform.solve_input_count])
        if shares_solve and transform.fast_path is None:
            batched_transform = transform.compose(
                lambda function: torch.vmap(function, batch_dims, chunk_size=_VMAP_CHUNK_SIZE)
            )
            return SolveDerivative.apply(state, batched_transform, *inputs), 0

        def apply_to_sample(*sample_inputs: Any) -> Outputs:
            sample_state = state if shares_solve else SolveState(state.config)
            return SolveDerivative.apply(sample_state, transform, *sample_inputs)

        return vmap_by_loop(apply_to_sample, info.batch_size, batch_dims, inputs)


def select_non_none(tensors: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor]]:
    """Return the indices and the values of the entries that are not None."""
    selected = {i: tensor for i, tensor in enumerate(tensors) if tensor is not None}
    return list(selected), list(selected.values())


def scatter_gradients(
    input_count: int, indices: list[int], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return a list with `gradients` at `indices`, and None elsewhere."""
    gradients_by_index = dict(zip(indices, gradients, strict=True))
    return [gradients_by_index.get(i) for i in range(input_count)]


def get_required_grad_indices(ctx: Any, inputs: Inputs) -> list[int]:
    """Return the indices of the inputs whose gradients the running backward pass will use."""
    edges = zip(select_non_none(inputs)[0], ctx.next_functions, strict=True)
    return [i for i, (node, _) in edges if torch_compat.will_execute_node(node)]


def unpack_primals(inputs: Inputs) -> list[Any]:
    """Strip the tangents of the current forward-mode AD level."""
    unpack_dual = torch.autograd.forward_ad.unpack_dual
    return [None if tensor is None else unpack_dual(tensor).primal for tensor in inputs]


def vmap_by_loop(
    function: TensorFunction, batch_size: int, batch_dims: Sequence[int | None], inputs: Inputs
) -> tuple[Outputs, int]:
    """Implement a vmap rule by calling `function` once for each sample."""
    pairs = list(zip(inputs, batch_dims, strict=True))
    sample_outputs = [
        function(*(tensor if dim is None else tensor.select(dim, i) for tensor, dim in pairs))
        for i in range(batch_size)
    ]
    return tuple(map(torch.stack, zip(*sample_outputs, strict=True))), 0

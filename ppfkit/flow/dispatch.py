"""Routes a solve according to PyTorch's execution mode. Every route ends in backends/runner.py."""

import torch
from torch import Tensor, nn

from ppfkit.utils import torch_compat

from . import input_validation, precision
from .autograd import custom_ops, unrolled_solve
from .autograd.functions import EagerSolve, TransformableSolve
from .autograd.solve_state import SolveState
from .backends import runner
from .fields.custom import CustomField
from .types import SolverConfig


def solve(
    config: SolverConfig,
    x: Tensor,
    rows: Tensor | None,
    index: Tensor | None,
    field: list[Tensor] | nn.Module,
) -> tuple[Tensor, ...]:
    """Return z and logdet, followed by status and steps if `config.return_status` is set.

    `x`, `rows` and `index` come from `input_validation.broadcast_arguments`. `field` is the list
    of the field's parameters, or a module.
    """
    if isinstance(field, nn.Module):
        return _solve_with_snapshot(config, x, rows, index, field)
    parameters, custom_field = field, config.custom_field
    tensors = [x, *parameters] if rows is None else [x, rows, *parameters]

    # torch.compile, torch.export and tensor subclasses: the op validates when it is executed.
    if custom_field is None and (
        torch_compat.is_tracing() or not torch_compat.are_plain_tensors(tensors)
    ):
        return custom_ops.call_solve_op(config, x, rows, index, parameters)

    input_validation.validate_tensors(config, x, rows, index, parameters)
    inputs = [x, rows, index, *parameters]

    # The adjoint cannot send a gradient to a tensor that is not among its inputs.
    if custom_field is not None and x.numel() and custom_field.uses_external_tensors(x, rows):
        return unrolled_solve.solve_with_plain_autograd(config, inputs)

    # torch.func transforms and forward-mode AD.
    if torch_compat.are_transforms_active() or torch_compat.is_forward_ad_active():
        return TransformableSolve.apply(SolveState(config, torch.is_grad_enabled()), 0, *inputs)

    # Reverse-mode autograd. Under create_graph=True, its backward pass is differentiable too.
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
        return EagerSolve.apply(SolveState(config), 0, *inputs)

    # No derivative is required.
    return runner.forward(config, *runner.prepare_inputs(config, inputs), record_tape=False)[0]


def _solve_with_snapshot(
    config: SolverConfig, x: Tensor, rows: Tensor | None, index: Tensor | None, module: nn.Module
) -> tuple[Tensor, ...]:
    """Call `solve` with the tensors of `module` as the parameters, outside any compiled graph."""
    if torch.compiler.is_compiling():  # The steps depend on the data, so they cannot be a graph.
        return torch.compiler.disable(_solve_with_snapshot)(config, x, rows, index, module)
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace does not support a custom field: the solver's steps depend on the "
            "input, so a trace would be wrong"
        )
    field = CustomField(module)
    try:
        with precision.disable_autocast(x.device):
            return solve(config._replace(custom_field=field), x, rows, index, field.weights)
    finally:
        field.live_module = None

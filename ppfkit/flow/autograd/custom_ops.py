"""The solve as two `torch.library` ops, for torch.compile, torch.export and other tracers.

A traced graph cannot hold the tape, whose size depends on the data. So the ops are stateless, and
the backward op repeats the solve.
"""

from typing import Any

import torch
from torch import Tensor

from ppfkit.flow import input_validation
from ppfkit.flow.backends import runner
from ppfkit.flow.types import SolverConfig

from .solve_state import SolveState

# Exported programs refer to the ops by name and schema, so neither may change, including the
# argument names `report` (return_status) and `of` (the cotangents). Loading such a program also
# relies on `ppfkit.CNF` importing this module, which registers the ops.
_INPUT_SCHEMA = "Tensor x, Tensor? context, Tensor[] parameters"
_SETTINGS_SCHEMA = (
    "int[] widths, int context_width, str activation, float rtol, float atol, int max_steps, "
    "str method, str backend, bool reverse, bool report, Tensor? index=None"
)
_CONFIG_FIELD_COUNT = 10  # The settings are the leading fields of SolverConfig, and then `index`.
# torch.compile can capture CUDA graphs implicitly, and then nothing would check for failed solves.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def call_solve_op(
    config: SolverConfig,
    x: Tensor,
    rows: Tensor | None,
    index: Tensor | None,
    parameters: list[Tensor],
) -> tuple[Tensor, ...]:
    settings = list(config.widths), *config[1:_CONFIG_FIELD_COUNT], index
    return tuple(solve_op(x, rows, parameters, *settings))


def _parse_settings(settings: tuple[Any, ...]) -> tuple[SolverConfig, Tensor | None]:
    """Return the config and the index, which PyTorch omits when it has its default value."""
    config = SolverConfig(tuple(settings[0]), *settings[1:_CONFIG_FIELD_COUNT])
    return config, settings[_CONFIG_FIELD_COUNT] if len(settings) > _CONFIG_FIELD_COUNT else None


@torch.library.custom_op(
    "ppfkit::solve",
    mutates_args=(),
    tags=_TAGS,
    schema=f"({_INPUT_SCHEMA}, {_SETTINGS_SCHEMA}) -> Tensor[]",
)
def solve_op(
    x: Tensor, context: Tensor | None, parameters: list[Tensor], *settings: Any
) -> list[Tensor]:
    config, index = _parse_settings(settings)
    input_validation.validate_tensors(config, x, context, index, parameters)
    inputs = runner.prepare_inputs(config, [x, context, index, *parameters])
    return list(runner.forward(config, *inputs, record_tape=False)[0])


@torch.library.custom_op(
    "ppfkit::solve_backward",
    mutates_args=(),
    tags=_TAGS,
    schema=f"({_INPUT_SCHEMA}, Tensor[] of, {_SETTINGS_SCHEMA}) -> Tensor[]",
)
def solve_backward_op(
    x: Tensor,
    context: Tensor | None,
    parameters: list[Tensor],
    cotangents: list[Tensor],
    *settings: Any,
) -> list[Tensor]:
    config, index = _parse_settings(settings)
    gradients = SolveState(config).compute_vjp(
        0,
        [x, context, index, *parameters],
        {i: cotangent.to(x).expand_as(x) for i, cotangent in enumerate(cotangents)},
        needs_input_grad=[True] * (2 + len(parameters)),
    )
    # An op's outputs must not share memory, and Triton's gradients are views of one buffer.
    return [
        gradient.clone(memory_format=torch.contiguous_format)
        for gradient in gradients
        if gradient is not None
    ]


@solve_op.register_fake
def _(x: Tensor, context: Any, parameters: Any, *settings: Any) -> list[Tensor]:
    config, _ = _parse_settings(settings)
    return list(runner.build_unsolved_outputs(config, x.contiguous()))


@solve_backward_op.register_fake
def _(x: Tensor, context: Tensor | None, parameters: list[Tensor], *unused: Any) -> list[Tensor]:
    inputs = x, context, *parameters
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, context, parameters, *ctx.settings, index = inputs
    ctx.save_for_backward(x, context, index, *parameters)


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a compiled or traced flow has first derivatives only. For create_graph=True, call it "
            "outside torch.compile."
        )
    x, context, index, *parameters = ctx.saved_tensors
    gradients = list(
        solve_backward_op(x, context, parameters, cotangents[:2], *ctx.settings, index)
    )
    grad_context = None if context is None else gradients.pop(1)
    grad_x, *grad_parameters = gradients
    return grad_x, grad_context, grad_parameters, *[None] * (len(ctx.needs_input_grad) - 3)


solve_op.register_autograd(_backward, setup_context=_setup_context)

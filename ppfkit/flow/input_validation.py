"""Validates the flow's settings and tensors. The kernels take raw addresses and check nothing."""

import functools
import math
from numbers import Integral

import torch
from torch import Tensor

from ppfkit.utils import torch_compat

from .backends import registry
from .types import MAX_WIDTH, SolverConfig

_SETTING_CHOICES = {
    "activation": ("tanh", "softplus"),
    "method": ("auto", "direct", "panels"),
    "backend": registry.BACKEND_NAMES,
}
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def broadcast_arguments(
    context_width: int, x: Tensor, context: Tensor | None, index: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Validate the types and shapes of a call's arguments, and convert them to one form.

    Returns `x` at the broadcast shape, the context as [rows, width], and each point's row index in
    the shape of `x`. The index is None if flattened point i takes row i % len(rows).
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"the flow's input must be a torch.Tensor, not {type(x).__name__}")
    if not context_width:
        if context is None and index is None:
            return x, None, None
        raise ValueError("a context was passed to a flow built without one; set CNF(context=...)")
    if not isinstance(context, Tensor) or context.shape[-1:] != (context_width,):
        actual = f"shape {tuple(context.shape)}" if isinstance(context, Tensor) else context
        raise ValueError(
            f"this flow needs a context tensor of shape [..., {context_width}], but got {actual}"
        )
    if index is not None:
        if not isinstance(index, Tensor) or index.dtype not in _INDEX_DTYPES:
            actual = str(getattr(index, "dtype", type(index).__name__))
            raise TypeError(f"index must be a tensor of integers, not {actual}")
        if context.dim() != 2:
            raise ValueError(
                f"index requires a context of shape [rows, {context_width}], not "
                f"{tuple(context.shape)}"
            )
        x = _broadcast_input(x, index, f"an index of shape {tuple(index.shape)}")
        return x, context, index.to(x.device, torch.int64).expand(x.shape)
    if x.shape != context.shape[:-1]:
        x = _broadcast_input(x, context[..., 0], f"a context of shape {tuple(context.shape)}")
    if torch_compat.is_eager() and 0 in context.stride()[:-1] and not context.requires_grad:
        # Drop the duplicate rows of an expanded context, unless each needs a separate gradient.
        context = context[tuple(slice(None if stride else 1) for stride in context.stride()[:-1])]
    batch_shape = context.shape[:-1]
    rows = context.reshape(math.prod(batch_shape), context_width)
    while batch_shape and batch_shape[0] == 1:
        batch_shape = batch_shape[1:]
    if x.shape[x.dim() - len(batch_shape) :] == batch_shape:
        return x, rows, None
    return x, rows, torch.arange(len(rows), device=x.device).view(batch_shape).expand(x.shape)


def _broadcast_input(x: Tensor, other: Tensor, description: str) -> Tensor:
    if any(1 != m != n != 1 for m, n in zip(x.shape[::-1], other.shape[::-1], strict=False)):
        raise ValueError(f"input of shape {tuple(x.shape)} does not broadcast with {description}")
    return torch.broadcast_tensors(x, other)[0]


@functools.lru_cache(maxsize=256)
def get_parameter_shapes(config: SolverConfig) -> list[tuple[int, ...]]:
    """Validate `config`, and return the shapes of each MLP layer's weight and bias in turn."""
    for name, choices in _SETTING_CHOICES.items():
        if getattr(config, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {getattr(config, name)!r}")
    if not all(isinstance(width, Integral) and 1 <= width <= MAX_WIDTH for width in config.widths):
        raise ValueError(f"hidden widths must be from 1 to {MAX_WIDTH}, not {config.widths}")
    if not isinstance(config.context_width, Integral) or config.context_width < 0:
        raise ValueError(f"context must be a width of 0 or more, not {config.context_width!r}")
    rtol, atol = config.rtol, config.atol
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf and rtol + atol > 0):
        raise ValueError(
            f"rtol and atol must be finite, non-negative and not both zero; got {rtol} and {atol}"
        )
    if not isinstance(config.max_steps, Integral) or not 0 <= config.max_steps < 2**31:
        raise ValueError(f"max_steps must be a positive integer, not {config.max_steps!r}")
    input_widths, output_widths = (1 + config.context_width, *config.widths), (*config.widths, 1)
    return [
        shape
        for input_width, output_width in zip(input_widths, output_widths, strict=True)
        for shape in ((output_width, input_width + 1), (output_width,))  # The extra input is t.
    ]


def validate_tensors(
    config: SolverConfig,
    x: Tensor,
    rows: Tensor | None,
    index: Tensor | None,
    parameters: list[Tensor],
) -> None:
    """Validate `config` and the tensors' shapes, dtypes and devices, without reading values."""
    if config.custom_field:
        get_parameter_shapes(config._replace(custom_field=None))
        without_buffers = parameters[: len(config.custom_field.parameter_names)]
        parameters = [parameter for parameter in without_buffers if parameter.is_floating_point()]
    elif [parameter.shape for parameter in parameters] != (shapes := get_parameter_shapes(config)):
        actual_shapes = [tuple(parameter.shape) for parameter in parameters]
        raise ValueError(f"the flow's parameters must have shapes {shapes}, not {actual_shapes}")
    dtype, device = x.dtype, x.device
    if dtype is not torch.float32 and dtype is not torch.float64:
        raise TypeError(f"the flow needs float32 or float64 input, not {dtype}")
    for tensor in parameters if rows is None else (*parameters, rows):
        if tensor.dtype is not dtype or tensor.device != device:
            subject = "the context is" if tensor is rows else "the flow's weights are"
            raise (TypeError if tensor.dtype is not dtype else ValueError)(
                f"the input has dtype {dtype} on device {device}, but {subject} {tensor.dtype} on "
                f"{tensor.device}; convert one of them with .to()"
            )
    if rows is not None and x.numel():
        if rows.dim() != 2 or not len(rows) or (index is None and x.numel() % len(rows)):
            raise ValueError(f"{x.numel()} points cannot take a context of shape {rows.shape}")
        if index is not None and (
            index.shape != x.shape or index.dtype != torch.long or index.device != device
        ):
            raise ValueError(
                f"index must be torch.int64 of shape {tuple(x.shape)} on {device}, not "
                f"{index.dtype} of shape {tuple(index.shape)} on {index.device}"
            )


def validate_index_range(index: Tensor, row_count: int) -> None:
    """Check the bounds of a CPU index. A GPU checks as it indexes, without synchronizing.

    This reads values, which under `vmap` are available only inside the autograd Function. So it is
    called just before the kernels, rather than by `validate_tensors`.
    """
    if index.is_cpu and index.numel():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= row_count:
            raise IndexError(
                f"index {low if low < 0 else high} is outside the context's rows, 0 to "
                f"{row_count - 1}"
            )

"""Decides when a kernel can replace its PyTorch reference, and connects it to autograd."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from ppfkit.utils import torch_compat

Tensors = tuple[Tensor, ...]
# A kernel's PyTorch equivalent. It takes the same tensors and returns one tensor or several.
Reference = Callable[..., Any]


class Kernel(Protocol):
    """A fused operation with its own first derivative. Its tensors may have any strides."""

    def forward(self, *tensors: Tensor) -> Tensors: ...

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Return each tensor's gradient, in its shape or the shape to which it was broadcast."""


@functools.cache
def load_extension() -> ModuleType | None:
    """Import the C++ backend, or return None if the extension does not load.

    Without the extension a default flow raises ImportError, but a head with no flow still works.
    """
    try:
        return importlib.import_module("ppfkit.flow.backends.cpp")
    except ImportError:
        return None


def are_eager_tensors(*tensors: Tensor) -> bool:
    """Return False under tracing or torch.func, which need the reference's PyTorch operations."""
    return torch_compat.is_eager() and torch_compat.are_plain_tensors(list(tensors))


def can_use_cpp(*tensors: Tensor) -> bool:
    """Return whether the extension loads and all tensors are eager CPU float32 or float64."""
    if not are_eager_tensors(*tensors):
        return False
    for tensor in tensors:
        if not tensor.is_cpu or tensor.element_size() < 4 or not tensor.is_floating_point():
            return False
    return load_extension() is not None


def is_known_all_true(mask: Tensor) -> bool:
    """Return `mask.all()` in eager mode on the CPU; otherwise False, without reading it."""
    return torch_compat.is_eager_on_cpu(mask) and bool(mask.all())


def is_known_positive_finite(values: Tensor) -> bool:
    """Return whether all values are in (0, inf) in eager mode on the CPU; otherwise False."""
    if not (torch_compat.is_eager_on_cpu(values) and values.numel()):
        return False
    minimum, maximum = values.detach().aminmax()
    return minimum.item() > 0 and maximum.item() < math.inf


def is_grad_required(*tensors: Tensor) -> bool:
    """Return whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, reference: Reference, *tensors: Tensor) -> Tensors:
        ctx.kernel, ctx.reference = kernel, reference
        ctx.save_for_backward(*tensors)
        return kernel.forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[2:]
        is_eager = are_eager_tensors(*cotangents) and not any(
            map(torch_compat.is_legacy_batched, cotangents)
        )
        if is_eager and not torch.is_grad_enabled():
            materialized = tuple(map(torch_compat.materialize_gradient, cotangents))
            return None, None, *ctx.kernel.backward(tensors, materialized, needs_grad)
        # The gradient will be differentiated or transformed, which only the reference supports.
        create_graph = torch.is_grad_enabled()
        requested = [torch_compat.will_execute_node(node) for node, _ in ctx.next_functions]
        with torch.enable_grad():
            # Views give partial derivatives even if one tensor was computed from another.
            views = [
                tensor.view_as(tensor) if is_requested else tensor
                for tensor, is_requested in zip(tensors, requested, strict=True)
            ]
            outputs = ctx.reference(*views)
        pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, cotangents, strict=True)
        outputs, grad_outputs = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        inputs = [view for view, is_requested in zip(views, requested, strict=True) if is_requested]
        gradients = iter(
            torch.autograd.grad(
                outputs, inputs, grad_outputs, create_graph=create_graph, allow_unused=True
            )
        )
        return (
            None,
            None,
            *(next(gradients) if is_requested else None for is_requested in requested),
        )


def run_kernel(kernel: Kernel, reference: Reference, *tensors: Tensor) -> Tensors:
    """Run `kernel` under autograd. `reference` supplies higher-order and batched gradients."""
    if is_grad_required(*tensors):
        return _KernelFunction.apply(kernel, reference, *tensors)
    return kernel.forward(*tensors)

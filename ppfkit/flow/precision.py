"""Isolates the solver's arithmetic from the caller's autocast, tf32 and autograd modes."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ppfkit.utils import torch_compat
from ppfkit.utils.devices import has_float64

_FULL_PRECISION_MODES = ("ieee", "none")
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def undo_autocast(tensor: Tensor, weight: Tensor | None) -> Tensor:
    """Cast autocast's 16-bit values to the dtype of `weight`: step control fails in 16 bits."""
    if tensor.dtype not in _HALF_DTYPES or not torch.is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.float32 if weight is None else weight.dtype)


@contextlib.contextmanager
def isolate_modes(device: torch.device) -> Iterator[None]:
    """Let the solver use autograd internally, without the caller forbidding or recording it."""
    saved_tensor_hooks: AbstractContextManager[Any] = contextlib.nullcontext()
    if torch_compat.has_saved_tensor_hooks():  # As under activation checkpointing.
        saved_tensor_hooks = torch.autograd.graph.saved_tensors_hooks(
            Tensor.detach, lambda tensor: tensor
        )
    with (
        torch.inference_mode(False),  # This also enables reverse-mode and forward-mode AD.
        torch.no_grad(),
        torch_compat.set_forward_ad_enabled(False),
        disable_autocast(device),
        saved_tensor_hooks,
    ):
        yield


def is_tf32_enabled(tensor: Tensor) -> bool:
    """Return whether matrix products of `tensor` have reduced precision that float64 would avoid.

    That is so after `set_float32_matmul_precision("high")`. The setting is process-wide, so the
    solver computes in float64 instead of changing it.
    """
    if tensor.dtype is not torch.float32 or not has_float64(tensor.device):
        return False
    backend = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in _FULL_PRECISION_MODES


def matmul_full_precision(left: Tensor, right: Tensor) -> Tensor:
    if is_tf32_enabled(left):
        return (left.double() @ right.double()).float()
    with disable_autocast(left.device):
        return left @ right


def to_float64(tensor: Tensor) -> Tensor:
    """Convert a floating-point tensor to float64, and return any other unchanged."""
    return tensor.double() if tensor.is_floating_point() else tensor

"""Every private PyTorch API that ppfkit uses, so that a new version can break only this file."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN_TENSOR_TYPES = {Tensor, nn.Parameter}

# Whether grad, vmap or another torch.func transform is running.
are_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
foreach_lerp_ = torch._foreach_lerp_
flatten_dense_tensors = torch._utils._flatten_dense_tensors
unflatten_dense_tensors = torch._utils._unflatten_dense_tensors


def is_tracing() -> bool:
    """Return whether a compiler or tracer is recording, so that tensor values are unavailable."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()


def are_plain_tensors(tensors: list[Tensor]) -> bool:
    """Return whether none of `tensors` is a tensor subclass other than `nn.Parameter`."""
    return _PLAIN_TENSOR_TYPES.issuperset(map(type, tensors))


def is_legacy_batched(gradient: Tensor) -> bool:
    """Return whether `gradient` comes from `autograd.grad(is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_forward_ad_active() -> bool:
    """Return whether a `forward_ad.dual_level` is open."""
    return forward_ad._current_level >= 0


def is_eager() -> bool:
    """Return whether no tracer, torch.func transform or forward-mode AD is active."""
    return not (is_tracing() or are_transforms_active() or is_forward_ad_active())


def is_eager_on_cpu(tensor: Tensor) -> bool:
    """Return whether reading `tensor`'s values needs no GPU synchronization or graph break."""
    return tensor.is_cpu and is_eager()


def set_forward_ad_enabled(enabled: bool) -> AbstractContextManager[Any]:
    """Switch forward-mode AD. `Function.jvp` runs with it off, which would zero a nested jvp."""
    return forward_ad._set_fwd_grad_enabled(enabled)


def has_saved_tensor_hooks() -> bool:
    """Return whether `saved_tensors_hooks` are active, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def materialize_gradient(gradient: Tensor) -> Tensor:
    """Return `gradient` in contiguous memory. Autograd can pass a zero tensor with no storage."""
    return gradient.clone() if gradient._is_zerotensor() else gradient.contiguous()


def is_differentiated(tensor: Tensor) -> bool:
    """Return whether autograd or an active transform tracks `tensor`, in either AD mode."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None


def will_execute_node(node: torch.autograd.graph.Node | None) -> bool:
    """Return whether the running backward pass will use a gradient that is sent to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for a leaf among the inputs of autograd.grad.
        return True


def get_plain_linear_parameters(layers: nn.ModuleList) -> list[Tensor] | None:
    """Return each layer's weight and bias, or None unless all are unmodified `nn.Linear`s."""
    parameters: list[Any] = []
    for layer in layers._modules.values():
        if type(layer) is not nn.Linear or layer._forward_pre_hooks or has_hooks_or_override(layer):
            return None
        parameters += layer._parameters.get("weight"), layer._parameters.get("bias")
        if parameters[-1] is None or parameters[-2] is None:
            return None
    return parameters


def has_hooks_or_override(layer: nn.Module) -> bool:
    """Return whether anything except its forward pre-hooks can change what `layer` computes."""
    return bool(
        layer._forward_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def get_forward_pre_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward pre-hooks of `layer`, in their order of execution."""
    return list(layer._forward_pre_hooks.values())


def map_module_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return a shallow copy of `module` in which each tensor is replaced by `function(tensor)`.

    Unlike `functional_call`, it does not mutate `module`, which another thread may be using.
    """
    if isinstance(module, torch.jit.ScriptModule):  # Its state is not in Python.
        raise TypeError("a flow's field cannot hold a TorchScript module; use the plain one")

    def copy_attribute(value: Any) -> Any:
        if isinstance(value, dict):
            return value.copy()
        return function(value) if isinstance(value, Tensor) else value

    result = object.__new__(type(module))
    result.__dict__.update({name: copy_attribute(value) for name, value in vars(module).items()})
    for tensors in result._parameters, result._buffers:
        tensors.update({name: copy_attribute(value) for name, value in tensors.items()})
    for name, child in module._modules.items():
        result._modules[name] = None if child is None else map_module_tensors(child, function)
    return result

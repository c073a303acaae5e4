"""Recovers the weights of MLP layers that are wrapped, hooked, pruned or parametrized."""

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ppfkit.flow import precision
from ppfkit.utils import torch_compat

# Unit vectors are scaled up, so that adding the bias does not round away the measured weights.
_BASIS_SCALE = 1024.0
# The measured affine map must reproduce the layer, within this tolerance, at these input scales.
_CHECK_SCALES, _CHECK_RTOL = (1e-2, 1.0, -1.0, 1e2, -1e6, 1e6), 1e-4
# Autograd nodes that are linear in all inputs together, and those that multiply two inputs.
_LINEAR_OPS = {"Add", "Sub", "Neg", "T", "Transpose", "View", "UnsafeView", "Clone", "Alias"}
_LINEAR_OPS |= {"Slice", "Cat", "Split", "SplitWithSizes", "Squeeze", "Unsqueeze", "Permute"}
_LINEAR_OPS |= {"Expand"}
_PRODUCT_OPS = {"Mul", "Mm", "Addmm"}


class LayersField(nn.Module):
    """The MLP as a custom field, for layers that cannot be reduced to a weight and a bias."""

    def __init__(self, layers: nn.ModuleList, activation: str) -> None:
        super().__init__()
        self.layers, self.use_softplus = layers, activation == "softplus"

    def forward(self, z: Tensor, t: Tensor, context: Tensor | None) -> Tensor:
        hidden = z[:, None] if context is None else torch.cat([z[:, None], context], 1)
        for depth, layer in enumerate(self.layers):
            if depth and self.use_softplus:
                hidden = nn.functional.softplus(hidden, threshold=40)
            elif depth:
                hidden = hidden.tanh()
            hidden = layer(torch.cat([hidden, t[:, None]], 1))
        return hidden.squeeze(1)


def compute_effective_weights(
    layers: nn.ModuleList, input_widths: list[int], like: Tensor
) -> list[Tensor] | None:
    """Return each layer's differentiable weight and bias, or None unless all layers are affine.

    `like` has the dtype and device of the layers.
    """
    weights: list[Tensor] = []
    with precision.disable_autocast(like.device):
        for layer, width in zip(layers, input_widths, strict=True):
            weight_and_bias = _read_linear_weights(layer) or _measure_weights(layer, width, like)
            if weight_and_bias is None:
                return None
            weights += weight_and_bias
    return weights


def _read_linear_weights(layer: nn.Module) -> list[Tensor] | None:
    """Read an `nn.Linear` that `torch.nn.utils` has parametrized, pruned or normalized."""
    hooks = torch_compat.get_forward_pre_hooks(layer)
    if type(layer).forward is not nn.Linear.forward or torch_compat.has_hooks_or_override(layer):
        return None
    if not all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks):
        return None
    for hook in hooks:
        hook(layer, ())
    weight, bias = layer.weight, layer.bias
    assert isinstance(weight, Tensor)
    return [weight, bias if isinstance(bias, Tensor) else weight.new_zeros(len(weight))]


def _measure_weights(layer: nn.Module, width: int, like: Tensor) -> list[Tensor] | None:
    """Evaluate any other layer, such as a LoRA wrapper, at zero and at each unit vector.

    The autograd graph must show that the layer is affine, because a nonlinear branch with zero
    weights has a gradient but changes no value. The values must show it too, because the graph
    omits detached computations.
    """
    if (
        torch_compat.is_tracing()
        or torch_compat.are_transforms_active()
        or precision.is_tf32_enabled(like)
    ):
        return None
    with torch.inference_mode(False), torch.enable_grad():
        identity = torch.eye(width, dtype=like.dtype, device=like.device)
        chirp = torch.arange(1, width + 1, device=like.device).to(identity).square().cos()
        check_inputs = torch.stack([scale * chirp for scale in _CHECK_SCALES])
        inputs = torch.cat([torch.zeros_like(identity[:1]), _BASIS_SCALE * identity, check_inputs])
        outputs = layer(inputs.requires_grad_().clone())
    if outputs.dim() != 2 or len(outputs) != len(inputs) or not _is_affine(outputs.grad_fn, inputs):
        return None
    bias, basis_outputs, check_outputs = outputs.split([1, width, len(check_inputs)])
    transposed_weight = (basis_outputs - bias) / _BASIS_SCALE
    with torch.no_grad():
        tolerance = _CHECK_RTOL * (check_inputs.abs() @ transposed_weight.abs() + bias.abs())
        if not ((check_inputs @ transposed_weight + bias - check_outputs).abs() <= tolerance).all():
            return None
    return [transposed_weight.T, bias[0]]


def _is_affine(output_node: Node | None, leaf: Tensor) -> bool:
    """Return whether an autograd graph is a polynomial of degree 1 in `leaf`."""
    degrees: dict[Node | None, int] = {None: 0}  # 2 or more stands for any nonlinear function.

    def compute_degree(node: Node | None) -> int:
        if node is not None and node not in degrees:
            input_degrees = [compute_degree(input_node) for input_node, _ in node.next_functions]
            name = node.name().partition("Backward")[0]
            if getattr(node, "variable", None) is leaf:
                degrees[node] = 1
            elif name in _PRODUCT_OPS:  # The last two inputs are multiplied. Addmm adds its first.
                degrees[node] = max(sum(input_degrees[-2:]), input_degrees[0])
            elif name in _LINEAR_OPS or (name == "Div" and not input_degrees[-1]):
                degrees[node] = max(input_degrees)
            else:
                degrees[node] = 2 * any(input_degrees)
        return degrees[node]

    return compute_degree(output_node) == 1

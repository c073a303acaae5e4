"""Layers that are wrapped, hooked, pruned or normalised."""

import pytest
import torch
from flows import (
    assert_same_flow,
    compute_value_error,
    concat_flattened,
    get_field_function,
    make_flow,
    solve_rk4,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

from ppfkit.flow.backends.pytorch import backend

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


class LowRankAdapter(nn.Module):
    def __init__(self, base, activation, initial_weight):
        super().__init__()
        self.base, self.activation = base.requires_grad_(False), activation
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)
        nn.init.constant_(self.up.weight, initial_weight)

    weight = property(lambda self: self.base.weight)  # As in PEFT's wrappers.
    bias = property(lambda self: self.base.bias)

    def forward(self, value):
        return self.base(value) + 0.5 * self.up(self.activation(self.down(value)))


class DoubledLinear(nn.Linear):
    def forward(self, value):
        return 2 * super().forward(value)


def make_hook_installer(hook, is_pre_hook=False):
    def install_hook(layer):
        (layer.register_forward_pre_hook if is_pre_hook else layer.register_forward_hook)(hook)
        return layer

    return install_hook


def patch_forward(layer):
    layer.forward = lambda value: nn.Linear.forward(layer, value) / 3
    return layer


AFFINE_MODIFIERS = {
    "spectral_norm": nn.utils.spectral_norm,
    "weight_norm": nn.utils.weight_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
    "parametrised weight_norm": parametrizations.weight_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "no bias": lambda layer: nn.Linear(9, 8, bias=False),
    "LoRA": lambda layer: LowRankAdapter(layer, nn.Identity(), 0.5),
    "zero-initialized LoRA": lambda layer: LowRankAdapter(layer, nn.Identity(), 0.0),
    "subclass": lambda layer: DoubledLinear(9, 8),
    "patched": patch_forward,
    "scaling hook": make_hook_installer(lambda layer, inputs, output: 2 * output + 0.1),
    "scaling pre-hook": make_hook_installer(lambda layer, inputs: -inputs[0], is_pre_hook=True),
}
NONLINEAR_MODIFIERS = {
    "zero-initialized adapter": lambda layer: LowRankAdapter(layer, nn.Tanh(), 0.0),
    "layer norm": lambda layer: nn.Sequential(layer, nn.LayerNorm(8)),
    "sine hook": make_hook_installer(lambda layer, inputs, output: output.sin()),
    "squaring hook": make_hook_installer(lambda layer, inputs, output: output * output),
    "wide clamp": make_hook_installer(lambda layer, inputs, output: output.clamp(-1e3, 1e3)),
}


def make_modified_flow(name):
    flow = make_flow(2, hidden=(8, 8))
    flow.layers[1] = (AFFINE_MODIFIERS | NONLINEAR_MODIFIERS)[name](flow.layers[1])
    get_field_function(flow)(torch.zeros(1), torch.zeros(1), None)
    for parameter in flow.layers[1].parameters():  # A stale cached weight would now be wrong.
        parameter.data *= 1.3
    return flow.eval()


@pytest.mark.parametrize("name", AFFINE_MODIFIERS | NONLINEAR_MODIFIERS)
def test_modified_layers_match_the_rk4_reference(name, monkeypatch):
    flow = make_modified_flow(name)
    reference = make_modified_flow(name).double()
    x = 1.5 * torch.randn(300)
    reference.forward = lambda x: solve_rk4(get_field_function(reference), x, steps=24)
    if name in AFFINE_MODIFIERS:
        monkeypatch.setattr(backend, "forward", None)  # Forbid the PyTorch backend.
    assert_same_flow(flow, reference, x)
    with torch.inference_mode():
        actual = concat_flattened(flow(x))
    assert torch.equal(actual, concat_flattened(flow(x)))


def test_a_global_forward_hook_is_applied():
    flow, x = make_flow(2, hidden=(8,)), torch.randn(20)

    def halve_output(module, inputs, output):
        return output / 2 if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(halve_output):
        assert (
            compute_value_error(
                concat_flattened(flow(x)), concat_flattened(solve_rk4(get_field_function(flow), x))
            )
            < 1e-4
        )


def test_dropout_in_a_wrapper_raises_in_training():
    flow = make_flow(2, hidden=(8, 8))
    flow.layers[1] = LowRankAdapter(flow.layers[1], nn.Dropout(0.5), 0.5)
    with pytest.raises(ValueError, match="dropout"):
        flow(torch.randn(5))


@pytest.mark.parametrize("name", ["prune", "parametrised weight_norm", "LoRA"])
def test_modified_layers_support_compile_and_func_grad(name):
    torch.compiler.reset()
    flow, x = make_modified_flow(name), torch.randn(20)
    compiled = torch.compile(flow, backend="eager", fullgraph=name != "LoRA")
    assert compute_value_error(concat_flattened(compiled(x)), concat_flattened(flow(x))) < 1e-5
    slopes = torch.func.grad(lambda x: flow(x)[0].sum())(x)
    assert compute_value_error(slopes, flow(x)[1].exp()) < 1e-4

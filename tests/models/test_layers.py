"""The CPU-optimized layers match their PyTorch equivalents."""

import pytest
import torch

from ppfkit.models.layers import ConvLinear, Dropout


def test_dropout_zeroes_a_fraction_p_and_preserves_the_mean():
    output = Dropout(0.1)(torch.ones(50_001, 4)[:, :3])
    assert (output == 0).float().mean(0).tolist() == pytest.approx([0.1] * 3, abs=0.005)
    assert output.mean().item() == pytest.approx(1, abs=0.005)
    assert torch.equal(Dropout(0.1).eval()(output), output)


def test_conv_linear_matches_linear():
    layer, inputs = ConvLinear(9, 5), torch.randn(3, 400, 9)
    expected = layer(inputs)  # With gradients enabled, this runs `nn.Linear.forward`.
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), expected)

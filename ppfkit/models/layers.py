"""Equivalents of two PyTorch operations that run several times faster on a CPU."""

import torch
from torch import Tensor, nn

from ppfkit import legacy_formats
from ppfkit.utils import torch_compat

_DROPOUT_LEVEL_COUNT = 1 << 16  # Each random 64-bit word supplies four 16-bit random numbers.
_MIN_ROWS_FOR_CONVOLUTION = 512  # With fewer rows, the convolution's setup cost dominates.


class Dropout(nn.Dropout):
    """Dropout that draws 16 random bits per element on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        dropped_level_count = round(self.p * _DROPOUT_LEVEL_COUNT)
        is_active = self.training and 0 < dropped_level_count < _DROPOUT_LEVEL_COUNT
        if not (is_active and torch_compat.is_eager_on_cpu(input)):
            return super().forward(input)
        words = input.new_empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        levels = words.view(torch.int16)[: input.numel()].view(input.shape)
        mask = (levels >= dropped_level_count - _DROPOUT_LEVEL_COUNT // 2).to(input.dtype)
        scale = _DROPOUT_LEVEL_COUNT / (_DROPOUT_LEVEL_COUNT - dropped_level_count)
        return input * mask.mul_(scale)


class ConvLinear(nn.Linear):
    """A linear layer that evaluates a large CPU batch as a 1x1 convolution, outside autograd.

    A convolution runs in oneDNN, which on AMD CPUs is twice as fast as MKL's matrix product.
    """

    def forward(self, input: Tensor) -> Tensor:
        row_count = input.numel() // self.in_features
        if (
            row_count < _MIN_ROWS_FOR_CONVOLUTION
            or torch.is_grad_enabled()
            or not torch_compat.is_eager_on_cpu(input)
        ):
            return super().forward(input)
        image = input.reshape(1, row_count, 1, -1).permute(0, 3, 1, 2)
        output = nn.functional.conv2d(image, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


legacy_formats.install_moved_classes(__name__)

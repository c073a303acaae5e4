"""The vector field interface of the PyTorch backend, and its implementation for the MLP."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from ppfkit.flow.method import tsit5
from ppfkit.flow.types import SolverConfig


class Field(Protocol):
    """A vector field h. `z` and `t` are [points] or [stages, points]; `bias` is [points, width]."""

    def compute_velocity(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        """Return h."""

    def compute_rates(self, z: Tensor, t: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return h and dh/dz, the rates of z and logdet. Both are differentiable."""

    def compute_rates_with_aux(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        """Stack h, dh/dz and the auxiliary state's two rates, if any. It is not differentiable."""


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _get_aux_projection(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(tsit5.build_aux_projection(width), dtype=dtype, device=device)


class MlpField:
    """The MLP as a `Field`. It computes dh/dz by carrying a tangent through the layers."""

    def __init__(self, config: SolverConfig, parameters: list[Tensor]) -> None:
        self.use_softplus = config.activation == "softplus"
        # For each layer: the transposed weights of its inputs, the weights of t, and its bias.
        self.layers = [
            (weight[:, :input_width].T.contiguous(), weight[:, -1].contiguous(), layer_bias)
            for input_width, weight, layer_bias in zip(
                (1, *config.widths), parameters[::2], parameters[1::2], strict=True
            )
        ]
        self.aux_projection = _get_aux_projection(
            config.widths[-1], parameters[0].dtype, parameters[0].device
        )

    def _compute_last_hidden(
        self, z: Tensor, t: Tensor, bias: Tensor | None, with_tangent: bool
    ) -> tuple[Tensor, Tensor]:
        hidden, tangent = z[..., None], z.new_ones(1)
        for depth, (matrix, time_weight, layer_bias) in enumerate(self.layers[:-1]):
            preactivation = hidden @ matrix + torch.addcmul(layer_bias, t[..., None], time_weight)
            if depth == 0 and bias is not None:
                preactivation = preactivation + bias
            if self.use_softplus:
                hidden = torch.nn.functional.softplus(preactivation, threshold=40)
            else:
                hidden = preactivation.tanh()
            if with_tangent:
                derivative = preactivation.sigmoid() if self.use_softplus else 1 - hidden * hidden
                tangent = derivative * (tangent @ matrix)
        return hidden, tangent

    def _apply_output_layer(self, hidden: Tensor, t: Tensor) -> Tensor:
        matrix, time_weight, layer_bias = self.layers[-1]
        return hidden @ matrix[:, 0] + torch.addcmul(layer_bias, t, time_weight)

    def compute_velocity(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        hidden, _ = self._compute_last_hidden(z, t, bias, with_tangent=False)
        return self._apply_output_layer(hidden, t)

    def compute_rates(self, z: Tensor, t: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        hidden, tangent = self._compute_last_hidden(z, t, bias, with_tangent=True)
        return self._apply_output_layer(hidden, t), tangent @ self.layers[-1][0][:, 0]

    def compute_rates_with_aux(self, z: Tensor, t: Tensor, bias: Tensor | None) -> Tensor:
        hidden, tangent = self._compute_last_hidden(z, t, bias, with_tangent=True)
        velocity, slope = self._apply_output_layer(hidden, t), tangent @ self.layers[-1][0][:, 0]
        return torch.stack(
            [velocity, slope, hidden @ self.aux_projection, tangent @ self.aux_projection]
        )


def build_field(config: SolverConfig, parameters: list[Tensor]) -> Field:
    if config.custom_field is None:
        return MlpField(config, parameters)
    return config.custom_field.bind_weights(parameters)

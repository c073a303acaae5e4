"""The flow as a `torch.distributions.Transform`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

# Maps (points, context) to (transformed points, logdet).
FlowFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


class FlowTransform(Transform):
    """The bijection from x to z that `CNF.transform` returns, with a fixed context."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(
        self, forward: FlowFunction, inverse: FlowFunction, context: Tensor | None
    ) -> None:
        super().__init__()
        self._maps, self._context = (forward, inverse), context
        # The x, z and logdet of the last solve, since the caller usually requests logdet next.
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def _call(self, x: Tensor) -> Tensor:
        z, logdet = self._maps[0](x, self._context)
        self._last = x, z, logdet
        return z

    def _inverse(self, z: Tensor) -> Tensor:
        x, logdet = self._maps[1](z, self._context)
        self._last = x, z, -logdet
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        last, self._last = self._last, None
        if last is not None:
            last_x, last_z, logdet = last
            if last_x is x and last_z is y and logdet.requires_grad == torch.is_grad_enabled():
                return logdet
        return self._maps[0](x, self._context)[1]

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(
            shape, () if self._context is None else self._context.shape[:-1]
        )

    inverse_shape = forward_shape

"""The continuous normalizing flow as a PyTorch module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppfkit.utils import torch_compat
from ppfkit.utils.constructor_config import Configurable, encode_arguments

from . import dispatch, input_validation, precision
from .fields import effective_weights
from .transform import FlowTransform
from .types import Solution, SolverConfig

_DEFAULT_WIDTHS = (64, 64, 64)


class CNF(Configurable):
    """A continuous normalizing flow: a learned, strictly increasing map of the real line.

    It maps x to z(1), and integrates the log-determinant with the exact derivative of the vector
    field h:

        dz/dt = h(z, t, context),  z(0) = x
        logdet = log(dz(1)/dx) = integral of dh/dz over t from 0 to 1

    With a base density p, the density of x is therefore p(z(1)) * exp(logdet). The solver is the
    adaptive Tsitouras 5(4) Runge-Kutta method, and gradients are its discrete adjoint.

    By default h is an MLP. Its first layer takes [z, *context, t], and each later one takes
    [hidden units, t].

    Args:
        hidden: Widths of the MLP's hidden layers, each from 1 to 1024.
        context: Width of the vector that conditions each point, or 0 for an unconditional flow.
        activation: The MLP's activation: "tanh" or "softplus".
        rtol: Relative tolerance of each solver step. It is raised to the dtype's machine epsilon.
        atol: Absolute tolerance of each solver step, with the same lower limit.
        method: "direct" solves the ODE for every point. "panels" solves it at the Chebyshev nodes
            of a few intervals, and interpolates the points that have the same context. "auto"
            uses panels where enough points share them.
        backend: "cpp", "triton", or the slower "torch". "auto" selects by device and field.
        max_steps: Step limit for one point. By default 800, and more at tighter tolerances.
        field: A custom vector field in place of the MLP. `field(z, t, context)` returns dz/dt of
            shape [n], for z and t of shape [n] and a context of shape [n, width] or None. It must
            be smooth and deterministic, and evaluate each point independently of the others.

    Attributes:
        layers: The MLP's linear layers. It is empty with a custom `field`.

    Raises:
        TypeError: If `hidden` is not a sequence, or `field` is not a module.
        ValueError: If a setting is out of range, or applies only to the MLP and `field` is set.

    Examples:
        The standard normal density, pulled back through a flow, still integrates to one:

        >>> import torch, ppfkit
        >>> flow = ppfkit.CNF(hidden=(16, 16))
        >>> x = torch.linspace(-10, 10, 1001)
        >>> z, logdet = flow(x)
        >>> density = (torch.distributions.Normal(0, 1).log_prob(z) + logdet).exp()
        >>> round(torch.trapezoid(density, x).item(), 3)
        1.0
    """

    def __init__(
        self,
        hidden: Sequence[int] = _DEFAULT_WIDTHS,
        context: int = 0,
        activation: str = "tanh",
        rtol: float = 1e-5,
        atol: float = 1e-5,
        method: str = "auto",
        backend: str = "auto",
        max_steps: int | None = None,
        *,
        field: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence):
            raise TypeError(f"hidden must be a sequence of widths like (64, 64), not {hidden!r}")
        if field is not None:
            if not isinstance(field, nn.Module):
                raise TypeError(f"field must be a torch.nn.Module, not {type(field).__name__}")
            if (tuple(hidden), activation) != (_DEFAULT_WIDTHS, "tanh"):
                raise ValueError(
                    "hidden and activation configure the MLP, which field= replaces; got "
                    f"hidden={hidden!r} and activation={activation!r}"
                )
            if backend in ("cpp", "triton"):
                raise ValueError(
                    f'backend="{backend}" supports only the MLP; with field=, use "auto" or "torch"'
                )
            hidden = ()
        self.hidden, self.context, self.activation = tuple(hidden), context, activation
        self.rtol, self.atol, self.max_steps = rtol, atol, max_steps
        self.method, self.backend = method, backend
        shapes = self._get_parameter_shapes()  # This also validates the settings.
        weight_shapes = shapes[::2] if field is None else []
        self.layers = nn.ModuleList(
            nn.Linear(in_features, out_features) for out_features, in_features in weight_shapes
        )
        self.field = field

    def forward(
        self, x: Tensor, context: Tensor | None = None, *, index: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map data `x` to the latent `z`, by integrating from t = 0 to t = 1.

        A non-finite point or context row gives a NaN `logdet` for its own points only.

        Args:
            x: Points of any shape, float32 or float64, with the flow's dtype and device.
            context: Shape [..., width], where `...` broadcasts with `x.shape`. With `index`, shape
                [rows, width]. It is required if and only if the flow was built with `context > 0`.
            index: For each point, the integer index of its row of `context`. It broadcasts with
                `x`.

        Returns:
            `z` and `logdet = log(dz/dx)`, both of the broadcast shape.

        Raises:
            SolverError: If a weight is not finite, or the ODE cannot be solved at a finite point.
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If shapes or devices do not match, or a custom field is invalid.
            IndexError: If a CPU `index` is out of range.

        Examples:
            >>> import torch, ppfkit
            >>> flow = ppfkit.CNF(hidden=(16,), context=4)
            >>> x = torch.linspace(-1, 1, 3, requires_grad=True)
            >>> z, logdet = flow(x, torch.ones(2, 4), index=torch.tensor([0, 1, 1]))
            >>> (dz_dx,) = torch.autograd.grad(z.sum(), x)
            >>> torch.allclose(dz_dx.log(), logdet, atol=1e-4)
            True
        """
        z, logdet = self._solve(x, context, index, reverse=False, return_status=False)
        return z, logdet

    def inverse(
        self, z: Tensor, context: Tensor | None = None, *, index: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map the latent `z` back to data `x`, by integrating from t = 1 to t = 0.

        Args:
            z: Points of any shape, float32 or float64, with the flow's dtype and device.
            context: Shape [..., width], where `...` broadcasts with `z.shape`. With `index`, shape
                [rows, width]. It is required if and only if the flow was built with `context > 0`.
            index: For each point, the integer index of its row of `context`. It broadcasts with
                `z`.

        Returns:
            `x` and `logdet = log(dx/dz)`, both of the broadcast shape.

        Raises:
            SolverError: If a weight is not finite, or the ODE cannot be solved at a finite point.
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If shapes or devices do not match, or a custom field is invalid.
            IndexError: If a CPU `index` is out of range.

        Examples:
            >>> import torch, ppfkit
            >>> flow = ppfkit.CNF(hidden=(16,))
            >>> z, logdet = flow(torch.tensor(1.5))
            >>> x, inverse_logdet = flow.inverse(z)
            >>> round(x.item(), 3), abs(logdet + inverse_logdet).item() < 1e-4
            (1.5, True)
        """
        x, logdet = self._solve(z, context, index, reverse=True, return_status=False)
        return x, logdet

    def solve(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        inverse: bool = False,
        index: Tensor | None = None,
    ) -> Solution:
        """Apply the flow, and report a status for each point instead of raising `SolverError`.

        A point that fails has a NaN `logdet` and a zero gradient. Its `z` is NaN too, except that
        an infinite input stays infinite.

        Args:
            x: Points of any shape, float32 or float64, with the flow's dtype and device.
            context: Shape [..., width], where `...` broadcasts with `x.shape`. With `index`, shape
                [rows, width]. It is required if and only if the flow was built with `context > 0`.
            inverse: Whether to apply the inverse map, from t = 1 to t = 0.
            index: For each point, the integer index of its row of `context`. It broadcasts with
                `x`.

        Returns:
            The named tuple `(z, logdet, status, steps)`, each of the broadcast shape. `status`
            holds int8 values of `ppfkit.Status`, and `steps` the int32 number of attempted steps.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If shapes or devices do not match, or a custom field is invalid.
            IndexError: If a CPU `index` is out of range.

        Examples:
            >>> import torch, ppfkit
            >>> solution = ppfkit.CNF(hidden=(16,)).solve(torch.tensor([0.5, torch.nan]))
            >>> [ppfkit.Status(code).name for code in solution.status.tolist()]
            ['SOLVED', 'NONFINITE_INPUT']
        """
        return Solution(*self._solve(x, context, index, reverse=inverse, return_status=True))

    def transform(self, context: Tensor | None = None) -> FlowTransform:
        """Wrap the map from x to z as a `torch.distributions.Transform`.

        Args:
            context: Shape [..., width], where `...` broadcasts with the transform's input. It is
                required if and only if the flow was built with `context > 0`.

        Returns:
            A bijection of the real line. Its `inv` maps a base distribution to that of the data.

        Examples:
            >>> import torch, ppfkit
            >>> flow, base = ppfkit.CNF(hidden=(16,)), torch.distributions.Normal(0.0, 1.0)
            >>> density = torch.distributions.TransformedDistribution(base, flow.transform().inv)
            >>> x = torch.tensor([-1.0, 2.0])
            >>> z, logdet = flow(x)
            >>> torch.allclose(density.log_prob(x), base.log_prob(z) + logdet)
            True
        """
        return FlowTransform(self, self.inverse, context)

    def resize_(self, hidden: tuple[int, ...]) -> None:
        """Change the hidden widths, but not the depth, and zero all parameters.

        The parameter objects are kept, so an existing optimizer still refers to them.
        """
        self.hidden = hidden
        shapes = self._get_parameter_shapes()
        for parameter, shape in zip(self.parameters(), shapes, strict=True):
            parameter.data, parameter.grad = parameter.new_zeros(shape), None
        for layer, shape in zip(self.layers, shapes[::2], strict=True):
            layer.out_features, layer.in_features = shape  # type: ignore[assignment]

    def get_constructor_config(self) -> dict[str, Any]:
        """Return the constructor config with the current settings, which are mutable."""
        if type(self) is not CNF:
            return super().get_constructor_config()
        names = "context", "activation", "rtol", "atol", "method", "max_steps"
        architecture = {"hidden": self.hidden} if self.field is None else {"field": self.field}
        return super().get_constructor_config() | encode_arguments(
            (), architecture | {name: getattr(self, name) for name in names}
        )

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        names: tuple[str, ...] = "context", "activation", "rtol", "atol", "method", "backend"
        names = tuple(name for name in names if self.field is None or name != "activation")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _build_solver_config(self, reverse: bool, return_status: bool) -> SolverConfig:
        return SolverConfig(
            self.hidden,
            self.context,
            self.activation,
            self.rtol,
            self.atol,
            self.max_steps or 0,
            self.method,
            self.backend,
            reverse,
            return_status,
        )

    def _get_parameter_shapes(self) -> list[tuple[int, ...]]:
        config = self._build_solver_config(reverse=False, return_status=False)
        return input_validation.get_parameter_shapes(config)

    def _solve(
        self,
        x: Tensor,
        context: Tensor | None,
        index: Tensor | None,
        reverse: bool,
        return_status: bool,
    ) -> tuple[Tensor, ...]:
        """Validate the arguments, collect the vector field, and dispatch the solve."""
        x, rows, index = input_validation.broadcast_arguments(self.context, x, context, index)
        config = self._build_solver_config(reverse, return_status)

        # The field is the MLP's weights and biases if the kernels can evaluate it, else a module.
        field = self.field
        weights = torch_compat.get_plain_linear_parameters(self.layers) if field is None else None
        first_weight = weights[0] if weights else next(self.parameters(), None)
        x = precision.undo_autocast(x, first_weight)
        rows = None if rows is None else precision.undo_autocast(rows, first_weight)
        if field is None and weights is None:  # A layer is wrapped, hooked or parametrized.
            input_widths = [width + 1 for width in (1 + self.context, *self.hidden)]
            weights = effective_weights.compute_effective_weights(
                self.layers, input_widths, x if first_weight is None else first_weight
            )
        if weights is None:
            if field is None:
                field = effective_weights.LayersField(self.layers, self.activation)
            return dispatch.solve(config, x, rows, index, field)
        if not self.hidden:
            config = config._replace(widths=(2,), activation="softplus")
            weights = _express_linear_as_softplus(*weights)
        return dispatch.solve(config, x, rows, index, weights)


def _express_linear_as_softplus(weight: Tensor, bias: Tensor) -> list[Tensor]:
    """Add the hidden layer that the kernels require, using y = softplus(y) - softplus(-y)."""
    identity = torch.eye(3, dtype=weight.dtype, device=weight.device)
    output_weight, output_bias = identity[:1] - identity[1:2], torch.zeros_like(bias)
    return [torch.cat([weight, -weight]), torch.cat([bias, -bias]), output_weight, output_bias]

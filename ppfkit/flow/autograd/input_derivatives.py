"""Derivatives of logdet in x, computed by differentiating its Chebyshev series on panels.

Their gradients then need only the adjoint of the nodes. Differentiation amplifies a series' error,
so these panels are solved in float64 under a tighter rule. They also extend past their points,
because a series is least accurate at its ends. Every point gets a panel, even an isolated one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ppfkit.flow import precision
from ppfkit.flow.backends import registry, runner
from ppfkit.flow.backends.pytorch import runge_kutta
from ppfkit.flow.backends.pytorch.panels import (
    FieldGradients,
    PanelRound,
    add_gradients,
    build_initial_panels,
    fit_panels,
)
from ppfkit.flow.backends.pytorch.partition import Partition
from ppfkit.flow.method import chebyshev
from ppfkit.flow.types import Backend, Context, SolverConfig, SolverError
from ppfkit.utils.devices import has_float64


def supports_derivative_table(
    config: SolverConfig, x: Tensor, rows: Tensor | None, parameters: list[Tensor]
) -> bool:
    """Return whether both the device and the field can compute in float64."""
    if x.dtype is torch.float64:
        return True
    if not has_float64(x.device):
        return False
    return config.custom_field is None or config.custom_field.supports_float64(x, rows, parameters)


class DerivativeTable:
    """Panels for logdet and its derivatives in x up to `order`, at the points where `is_solved`.

    `order` is `chebyshev.LOW_ORDER` or `chebyshev.HIGH_ORDER`.
    """

    def __init__(
        self,
        config: SolverConfig,
        order: int,
        x: Tensor,
        context: Context | None,
        parameters: list[Tensor],
        is_solved: Tensor,
    ) -> None:
        factor = chebyshev.DERIVATIVE_TOLERANCE_FACTORS[order]
        self.config = config._replace(rtol=factor * config.rtol, atol=factor * config.atol)
        rule = chebyshev.DERIVATIVE_RULES[order]
        atol = max(rule.atol * config.atol, chebyshev.MIN_DERIVATIVE_ATOL)
        rule = rule._replace(atol=atol, rtol=rule.rtol * config.rtol)
        self.order, self.x = order, x
        self.parameters = list(map(precision.to_float64, parameters))
        self.context = None if context is None else context._replace(rows=context.rows.double())
        self.backend: Backend = runge_kutta
        if registry.resolve_backend_name(config, x.dtype, x.device) == "cpp":
            self.backend = registry.select_backend(config, x)
        with precision.isolate_modes(x.device):
            self.rounds = self._fit_rounds(x.flatten().double(), is_solved.flatten(), rule)

    def _fit_rounds(
        self, x: Tensor, is_solved: Tensor, rule: chebyshev.PanelRule
    ) -> list[PanelRound]:
        bias = runner.compute_bias(self.config, self.context, self.parameters)
        panels: Partition | None
        if (
            self.order == chebyshev.LOW_ORDER
            and bias is not None
            and len(x) < chebyshev.CUBIC_RULE.node_count * len(bias.rows)
        ):
            rule, point_indices = chebyshev.CUBIC_RULE, is_solved.nonzero()[:, 0]
            row_indices = bias.get_row_indices(len(x))[point_indices]
            panels = Partition.build_per_point(point_indices, x[point_indices], row_indices, rule)
        else:
            panels = build_initial_panels(x, bias, is_solved, rule)
        if panels is None or not len(panels.point_indices):
            return []
        rounds, unconverged = fit_panels(
            self.backend,
            self.config,
            panels,
            bias,
            self.parameters,
            rule,
            record_tape=True,
            retry_failed=True,
        )
        if unconverged is not None:
            raise SolverError(
                f"the flow varies too sharply near x = {float(unconverged.x[0]):g} for its "
                "derivatives in x to converge. Keep the weights smaller with a lower learning rate "
                "or weight decay."
            )
        return rounds

    def compute_values(self) -> tuple[Tensor, ...]:
        """Return logdet and each derivative. An unsolved point has -inf and zeros: no gradient."""
        orders = list(range(self.order + 1))
        values = self.x.new_zeros(len(orders), self.x.numel())
        values[0] = -math.inf
        for panel_round in self.rounds:
            point_indices = panel_round.panels.point_indices
            values[:, point_indices] = panel_round.evaluate_orders(orders).T.to(self.x.dtype)
        return tuple(row.view(self.x.shape).clone() for row in values)

    def compute_vjp(
        self, cotangents: dict[int, Tensor], needs_input_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradients of `[rows, *parameters]`. `cotangents` is keyed by order."""
        cotangents = {order: tensor.flatten().double() for order, tensor in cotangents.items()}
        needs_grad = runner.get_needs_grad(self.config, self.context, needs_input_grad)
        total: FieldGradients = None, None
        with precision.isolate_modes(self.x.device):
            for panel_round in self.rounds:
                gradients = panel_round.compute_vjp(
                    self.backend, self.parameters, cotangents, needs_grad
                )
                total = add_gradients(total, gradients)
        return runner.backpropagate_bias(
            self.config, self.context, self.parameters, *total, needs_input_grad
        )

"""Fits Chebyshev panels in plain PyTorch, using any backend's direct method for the nodes.

method/chebyshev.py describes the acceptance rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppfkit.flow.method import chebyshev, tsit5
from ppfkit.flow.method.chebyshev import PanelRule
from ppfkit.flow.types import Backend, Context, NeedsGrad, SolverConfig

from .partition import Basis, Partition, get_basis

# An order k >= 0 denotes the k-th derivative of logdet in x. This value denotes z itself.
Z_ORDER = -1

# With respect to the bias and the parameters. None counts as zero.
FieldGradients = tuple[Tensor | None, list[Tensor] | None]


class PanelRound(NamedTuple):
    """One solve of the nodes of some panels, and the series of those that were accepted."""

    config: SolverConfig
    # For all attempted panels:
    nodes: Tensor  # [panels, nodes]
    bias: Context | None
    tape: Any
    is_accepted: Tensor
    # For the accepted panels:
    panels: Partition
    series: Tensor  # [panels, 2 (z and logdet), terms]
    step_counts: Tensor

    @property
    def _basis(self) -> Basis:
        return get_basis(self.config.shared_step_group_size, self.nodes.dtype, self.nodes.device)

    def _build_derivative_operator(self, order: int) -> tuple[Tensor, Tensor]:
        """Return the matrix, and the factor for each panel, that differentiate a series in x."""
        matrix = torch.linalg.matrix_power(self._basis.to_derivative, order)
        return matrix, self.panels.radii[:, None] ** -order

    def evaluate_orders(self, orders: list[int]) -> Tensor:
        """Return z or derivatives of logdet at the covered points, as [points, orders]."""
        z_series, logdet_series = self.series.unbind(1)
        series = []
        for order in orders:
            if order > 0:
                matrix, factor = self._build_derivative_operator(order)
                series.append(logdet_series @ matrix * factor)
            else:
                series.append(z_series if order == Z_ORDER else logdet_series)
        return self.panels.evaluate_series(torch.stack(series, 1))

    def compute_vjp(
        self,
        backend: Backend,
        parameters: list[Tensor],
        cotangents: dict[int, Tensor],
        needs_grad: NeedsGrad,
    ) -> FieldGradients:
        """Run the nodes' adjoint. `cotangents` maps orders to tensors over the flattened input."""
        point_cotangents = [tensor[self.panels.point_indices] for tensor in cotangents.values()]
        moments = self.panels.compute_moments(
            torch.stack(point_cotangents, 1), self.config.shared_step_group_size
        )
        grad_series = torch.zeros_like(self.series)
        for order, order_moments in zip(cotangents, moments.unbind(1), strict=True):
            if order > 0:
                matrix, factor = self._build_derivative_operator(order)
                order_moments = order_moments * factor @ matrix.T
            grad_series[:, int(order != Z_ORDER)] += order_moments
        grad_nodes = self.nodes.new_zeros(2, *self.nodes.shape)
        grad_nodes[:, self.is_accepted] = (grad_series @ self._basis.to_series.T).transpose(0, 1)
        return backend.backward(
            self.tape,
            self.nodes,
            self.bias,
            parameters,
            grad_nodes[0],
            grad_nodes[1],
            needs_grad._replace(x=False),
        )[1:]


def build_initial_panels(
    x: Tensor, bias: Context | None, is_eligible: Tensor, rule: PanelRule
) -> Partition | None:
    """Cover the eligible points of the flat `x` that have a finite context, if there are any."""
    if bias is not None:
        is_eligible = is_eligible & bias.get_finite_mask(len(x))
    if not len(point_indices := is_eligible.nonzero()[:, 0]):
        return None
    if bias is None:
        row_indices = torch.zeros_like(point_indices)
    else:
        row_indices = bias.get_row_indices(len(x))[point_indices]
    return Partition.build_uniform(point_indices, x[point_indices], row_indices, rule)


def fit_panels(
    backend: Backend,
    config: SolverConfig,
    pending: Partition | None,
    bias: Context | None,
    parameters: list[Tensor],
    rule: PanelRule,
    *,
    record_tape: bool,
    retry_failed: bool,
    prune: Callable[[Partition], Partition | None] = lambda panels: panels,
) -> tuple[list[PanelRound], Partition | None]:
    """Solve the `pending` panels and split the rejected ones, for up to `rule.max_rounds` rounds.

    `prune` selects the panels to attempt in each round, or returns None to stop. A panel whose
    nodes cannot be solved is split if `retry_failed` is set, and otherwise dropped.

    Returns the rounds that accepted a panel, and any panels still pending after the last round.
    """
    rounds = []
    for _ in range(rule.max_rounds):
        if pending is None or (pending := prune(pending)) is None:
            break
        if refined := _refine_unresolved_panels(config, pending, bias, parameters, rule):
            pending = refined
            continue
        panel_round, tail_ratio = _solve_round(
            backend, config, pending, bias, parameters, rule, record_tape
        )
        if len(panel_round.series):
            rounds.append(panel_round)
        needs_split = ~panel_round.is_accepted if retry_failed else tail_ratio > 1
        if not needs_split.any():
            return rounds, None
        split_counts = _choose_split_counts(tail_ratio[needs_split], rule)
        pending = pending.select_panels(needs_split).split_panels(split_counts, rule)
    return rounds, pending


def _solve_round(
    backend: Backend,
    config: SolverConfig,
    pending: Partition,
    bias: Context | None,
    parameters: list[Tensor],
    rule: PanelRule,
    record_tape: bool,
) -> tuple[PanelRound, Tensor]:
    """Return the round and each panel's tail ratio, which is NaN if its nodes were not solved."""
    node_count = rule.node_count
    config = config._replace(method="direct", return_status=True, shared_step_group_size=node_count)
    nodes, node_bias = pending.compute_nodes(node_count), None
    if bias is not None:
        node_bias = Context(bias.rows, pending.row_indices.repeat_interleave(node_count))
    (z, logdet, _, step_counts, *aux), _, tape = backend.forward(
        config, nodes, node_bias, parameters, record_tape
    )
    series, tail_ratio = _fit_series(torch.stack([z, logdet, *aux], 1), rule)
    is_accepted = tail_ratio <= 1
    panel_round = PanelRound(
        config,
        nodes,
        node_bias,
        tape,
        is_accepted,
        pending.select_panels(is_accepted),
        series[is_accepted, :2],
        step_counts[is_accepted, 0],
    )
    return panel_round, tail_ratio


def _fit_series(values: Tensor, rule: PanelRule) -> tuple[Tensor, Tensor]:
    """Return the series of `values` [panels, quantities, nodes], and each panel's tail ratio."""
    series = values @ get_basis(rule.node_count, values.dtype, values.device).to_series
    min_magnitude, max_magnitude = values.abs().aminmax(dim=2)
    rounding_error = tsit5.ROUNDING_ULPS * torch.finfo(values.dtype).eps * max_magnitude
    tail = series[..., -rule.tail_term_count :].abs().amax(2)
    return series, (tail / (rule.atol + rule.rtol * min_magnitude + rounding_error)).amax(1)


def _choose_split_counts(tail_ratio: Tensor, rule: PanelRule) -> Tensor:
    """Return enough subpanels for each panel that the next round is likely to accept them all."""
    counts = (tail_ratio ** (1 / rule.tail_power)).nan_to_num(chebyshev.MAX_SPLIT_COUNT)
    return counts.ceil().clamp(2, chebyshev.MAX_SPLIT_COUNT).long()


def _refine_unresolved_panels(
    config: SolverConfig,
    pending: Partition,
    bias: Context | None,
    parameters: list[Tensor],
    rule: PanelRule,
) -> Partition | None:
    """Split the panels where a custom field has a feature between the nodes, if there are any.

    The MLP cannot have such a feature.
    """
    if config.custom_field is None:
        return None
    node_count = rule.node_count
    validation = pending.subsample_points(chebyshev.MAX_VALIDATION_POINTS)
    nodes, panel_rows = pending.compute_nodes(node_count), pending.row_indices
    z = torch.cat([nodes.flatten(), validation.x])
    row_indices = torch.cat(
        [panel_rows.repeat_interleave(node_count), panel_rows[validation.panel_indices]]
    )
    velocity = config.custom_field.bind_weights(parameters).compute_velocity(
        z,
        torch.full_like(z, chebyshev.VALIDATION_TIME),
        None if bias is None else bias.rows[row_indices],
    )
    node_velocity, expected = velocity.split([nodes.numel(), len(validation.x)])
    to_series = get_basis(node_count, z.dtype, z.device).to_series
    series = node_velocity.view(-1, 1, node_count) @ to_series
    error = (validation.evaluate_series(series)[:, 0] - expected).abs()
    # An error that the tail already predicts is left to the acceptance rule.
    tail = series[:, 0, -rule.tail_term_count :].abs().amax(1)[validation.panel_indices]
    tolerance = rule.atol + rule.rtol * expected.abs() + chebyshev.VALIDATION_TAIL_SLACK * tail
    failed_panel_indices = validation.panel_indices[~(error <= tolerance)]
    is_unresolved = torch.bincount(failed_panel_indices, minlength=len(pending.centers)) > 0
    if not is_unresolved.any():
        return None
    split_counts = torch.where(is_unresolved, chebyshev.UNRESOLVED_SPLIT_COUNT, 1)
    return pending.split_panels(split_counts, rule)


def add_gradients(total: FieldGradients, increment: FieldGradients) -> FieldGradients:
    (total_bias, total_parameters), (grad_bias, grad_parameters) = total, increment
    if total_bias is not None and grad_bias is not None:
        grad_bias = total_bias + grad_bias
    if total_parameters and grad_parameters:
        grad_parameters = list(map(torch.add, total_parameters, grad_parameters))
    return grad_bias, grad_parameters

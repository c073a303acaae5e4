"""Repeats a solve's accepted steps in plain operations, which PyTorch differentiates to any order.

This is slow, and is used only for what the adjoint cannot provide: second derivatives and forward
mode in the weights or the context, gradients of tensors outside a custom field's module, and
derivatives in x that input_derivatives.py does not support.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow import precision
from ppfkit.flow.backends import runner
from ppfkit.flow.backends.pytorch import runge_kutta
from ppfkit.flow.backends.pytorch.partition import get_basis
from ppfkit.flow.fields.mlp import build_field
from ppfkit.flow.types import Context, SolverConfig

from .input_derivatives import DerivativeTable

# Maps (x, rows, parameters) to (z, logdet).
UnrolledSolve = Callable[[Tensor, Tensor | None, list[Tensor]], tuple[Tensor, Tensor]]


def solve_with_plain_autograd(config: SolverConfig, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    """Solve `[x, rows, index, *parameters]`, and record every step in the autograd graph."""
    x, context, parameters = runner.prepare_inputs(config, inputs)
    outputs, solve, crossed_kink = unroll_points(config, x, context, parameters)
    runge_kutta.require_no_kinks(crossed_kink)
    return *solve(x, None if context is None else context.rows, parameters), *outputs[2:]


def unroll_points(
    config: SolverConfig, x: Tensor, context: Context | None, parameters: list[Tensor]
) -> tuple[tuple[Tensor, ...], UnrolledSolve, Tensor]:
    """Solve directly, and return the outputs, the unrolled solve and the mask of kink crossings."""
    outputs, tape = runner.forward(
        config._replace(backend="torch", method="direct", shared_step_group_size=1),
        x.detach(),
        None if context is None else context._replace(rows=context.rows.detach()),
        [parameter.detach() for parameter in parameters],
        record_tape=True,
    )
    direct_tape = None if tape is None else tape.direct_tape
    crossed_kink = x.new_zeros(0) if direct_tape is None else direct_tape.crossed_kink
    return outputs, _unroll_tape(config, direct_tape, outputs, context), crossed_kink


def _unroll_tape(
    config: SolverConfig,
    tape: runge_kutta.Tape | None,
    outputs: tuple[Tensor, ...],
    context: Context | None,
) -> UnrolledSolve:
    def solve(x: Tensor, rows: Tensor | None, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
        if tape is None:
            return outputs[0] + 0 * x, outputs[1] + 0 * x
        z, bias = x.flatten(), None
        if tape.steps and tape.steps[0].dt.dtype != x.dtype:
            z, parameters = z.double(), list(map(precision.to_float64, parameters))
        if context is not None and rows is not None:
            finite_context = Context(rows.to(z.dtype).nan_to_num(0, 0, 0), context.row_indices)
            bias = runner.compute_bias(config, finite_context, parameters)
            row_indices = context.get_row_indices(len(z))
        field, logdet = build_field(config, parameters), torch.zeros_like(z)
        stage_weights = runge_kutta.get_tableau(z.dtype, z.device).rows[-1]
        with precision.disable_autocast(x.device):
            for point_indices, _, t, dt in tape.steps:
                if not len(point_indices):
                    continue
                point_bias = None if bias is None else bias.rows[row_indices[point_indices]]
                stages = runge_kutta.compute_stages(field, z[point_indices], t, dt, point_bias)
                _, slopes = field.compute_rates(stages[:-1], t, point_bias)
                z = z.index_put((point_indices,), stages[-1])
                logdet = logdet.index_add(0, point_indices, dt * (stage_weights @ slopes))
        is_solved = tape.is_solved.view(x.shape)
        z, logdet = (tensor.view(x.shape).to(x.dtype) for tensor in (z, logdet))
        return z.where(is_solved, outputs[0]), logdet.where(is_solved, outputs[1])

    return solve


def unroll_panels(table: DerivativeTable) -> UnrolledSolve:
    """Unroll only the nodes of `table`, so that the cost barely grows with the batch size."""
    unrolled_rounds = []
    for panel_round in table.rounds:
        config, panels = panel_round.config, panel_round.panels
        nodes, context = panel_round.nodes[panel_round.is_accepted], None
        if table.context is not None:
            row_indices = panels.row_indices.repeat_interleave(nodes.shape[1])
            context = Context(table.context.rows, row_indices)
        bias = runner.compute_bias(config, context, table.parameters)
        outputs, _, tape = runge_kutta.forward(
            config, nodes, bias, table.parameters, record_tape=True
        )
        unrolled_rounds.append((panels, nodes, _unroll_tape(config, tape, outputs, context)))

    def solve(x: Tensor, rows: Tensor | None, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
        flat_x, parameters = x.flatten().double(), list(map(precision.to_float64, parameters))
        values = flat_x.new_zeros(len(flat_x), 2)
        for panels, nodes, solve_nodes in unrolled_rounds:
            to_series = get_basis(nodes.shape[1], nodes.dtype, nodes.device).to_series
            series = torch.stack(solve_nodes(nodes, rows, parameters), 1) @ to_series
            point_values = panels._replace(x=flat_x[panels.point_indices]).evaluate_series(series)
            values = values.index_put((panels.point_indices,), point_values)
        z, logdet = (column.view(x.shape).to(x.dtype) for column in values.unbind(1))
        return z, logdet

    return solve

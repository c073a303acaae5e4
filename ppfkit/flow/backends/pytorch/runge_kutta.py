"""The direct method and its discrete adjoint in plain PyTorch, for any field and device.

This module implements `types.Backend`.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.flow.fields.custom import compute_gradients
from ppfkit.flow.fields.mlp import Field, build_field
from ppfkit.flow.method import tsit5
from ppfkit.flow.types import (
    Context,
    ForwardResult,
    Gradients,
    NeedsGrad,
    SolverConfig,
    SolverError,
    Status,
)

# Points whose stages are evaluated in one call of the field. This bounds the activations' memory.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2048, 1 << 16


class Tableau(NamedTuple):
    """The Butcher tableau as tensors."""

    rows: list[Tensor]  # The rows of A, up to the diagonal.
    columns: list[Tensor]  # The columns of A, below the diagonal.
    c: Tensor  # [stages, 1]
    output_weights: Tensor  # [2, stages]: for the solution and for its error estimate.


@functools.cache
@torch.inference_mode(False)
def get_tableau(dtype: torch.dtype, device: torch.device) -> Tableau:
    a, c, error_weights = (
        torch.tensor(values, dtype=dtype, device=device)
        for values in (tsit5.A, tsit5.C, tsit5.ERROR_WEIGHTS)
    )
    stages = range(tsit5.STAGE_COUNT)
    rows, columns = [a[i, :i].clone() for i in stages], [a[i + 1 :, i].clone() for i in stages]
    return Tableau(rows, columns, c[:, None], torch.stack([a[-1], error_weights]))


class AcceptedStep(NamedTuple):
    """One iteration of the solver, for the points whose step it accepted."""

    point_indices: Tensor
    z: Tensor  # [stages, points], without the last stage.
    t: Tensor
    dt: Tensor

    def select_points(self, mask: Tensor) -> "AcceptedStep":
        return AcceptedStep(*(tensor[..., mask] for tensor in self))


class Tape(NamedTuple):
    config: SolverConfig
    is_solved: Tensor
    steps: list[AcceptedStep]
    crossed_kink: Tensor  # For each point, whether it crossed a discontinuity in dh/dz.


def compute_stages(field: Field, z: Tensor, t: Tensor, dt: Tensor, bias: Tensor | None) -> Tensor:
    """Return z at each stage of one step, as [stages, points]. The last is the step's result."""
    stages, velocities = [z], []
    for row, time in zip(get_tableau(z.dtype, z.device).rows[1:], t.unbind(), strict=False):
        velocities.append(field.compute_velocity(stages[-1], time, bias))
        stages.append(torch.addcmul(z, dt, row @ torch.stack(velocities)))
    return torch.stack(stages)


def _compute_error_ratios(
    control: tsit5.StepControl, scale: Tensor, rates: Tensor, error: Tensor, step_size: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the rules in method/tsit5.py, each as a ratio that is at most 1 if it is met.

    Returns the worst ratio, and that of the slope rule before its relaxation for short steps.
    """
    max_velocity, max_slope = rates[:2].abs().amax(1)
    slope_ratio = error[1] / (control.slope_tol + control.slope_noise * (1 + max_slope))
    jump_bound = control.jump_tol * (1 + max_velocity) + control.noise * (1 + scale[0]) * max_slope
    ratios = [
        (error / (control.atol + control.rtol * scale)).amax(0) * step_size,
        (step_size * max_slope / control.max_growth) ** tsit5.ORDER,
        error[0] / jump_bound,
        (step_size / control.short_step).clamp(max=1) * slope_ratio,
        0 * scale.amax(0),  # NaN after an overflow, which rejects the step.
    ]
    return torch.stack(ratios).amax(0).nan_to_num(math.inf), slope_ratio


class _Solver:
    """Integrates chunks of points, and stores each point's results when it finishes."""

    def __init__(
        self, config: SolverConfig, x: Tensor, parameters: list[Tensor], record_tape: bool
    ) -> None:
        self.config, self.record_tape = config, record_tape
        self.field = build_field(config, parameters)
        self.control = tsit5.build_step_control(config, x.dtype)
        # [4, points]: z, logdet and the two components of the auxiliary state.
        self.state = torch.nn.functional.pad(x[None], (0, 0, 0, 3))
        self.status = torch.zeros_like(x, dtype=torch.int8)
        self.step_counts = torch.zeros_like(x, dtype=torch.int32)
        self.crossed_kink = torch.zeros_like(x, dtype=torch.bool)
        self.accepted_steps: list[AcceptedStep] = []

    def _attempt_step(
        self,
        point_indices: Tensor,
        state: Tensor,
        remaining_time: Tensor,
        step_size: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the new state, which is unchanged where rejected, and the error ratio."""
        config, tableau = self.config, get_tableau(state.dtype, state.device)
        # Counting the remaining time, rather than the elapsed time, keeps every stage in [0, 1].
        t, dt = torch.addcmul(remaining_time, tableau.c, step_size, value=-1), -step_size
        if not config.reverse:
            t, dt = 1 - t, step_size
        z = compute_stages(self.field, state[0], t, dt, bias)
        rates = self.field.compute_rates_with_aux(z, t, bias)
        mean_rates, error = (tableau.output_weights @ rates).unbind(1)
        state = state[: len(rates)]
        proposed_state = torch.addcmul(state, dt, mean_rates)
        scale = torch.maximum(state.abs(), proposed_state.abs())
        error_ratio, slope_ratio = _compute_error_ratios(
            self.control, scale, rates, error.abs(), step_size
        )
        if (group_size := config.shared_step_group_size) > 1:
            error_ratio = error_ratio.view(-1, group_size).amax(1).repeat_interleave(group_size)
        is_accepted = error_ratio <= 1
        if self.record_tape and is_accepted.any():
            step = AcceptedStep(point_indices, z[:-1], t[:-1], dt)
            step = step if is_accepted.all() else step.select_points(is_accepted)
            self.accepted_steps.append(step)
            if config.custom_field is not None:
                has_kink = slope_ratio > tsit5.KINK_SLOPE_RATIO
                self.crossed_kink[point_indices] |= is_accepted & has_kink
        return proposed_state.where(is_accepted, state), error_ratio

    def solve_chunk(self, point_indices: Tensor, bias: Tensor | None) -> bool:
        """Return whether all points succeeded. Without `return_status`, stop at a failure."""
        control, state, has_failed = self.control, self.state[:, point_indices], False
        remaining_time = torch.ones_like(state[0])
        proposed_step_size = remaining_time * control.first_step
        for step_count in range(1, control.max_steps + 1):
            # Shorten the step so that it divides the remaining time evenly.
            step_size = remaining_time / (remaining_time / proposed_step_size).ceil()
            state, error_ratio = self._attempt_step(
                point_indices, state, remaining_time, step_size, bias
            )
            remaining_time = remaining_time - step_size * (error_ratio <= 1)
            factor = tsit5.SAFETY * error_ratio ** (-1 / tsit5.ORDER)
            proposed_step_size = step_size * factor.clamp(tsit5.MIN_FACTOR, tsit5.MAX_FACTOR)
            is_active = (remaining_time > 0) & (proposed_step_size >= control.min_step)
            if step_count < control.max_steps and is_active.all():
                continue
            # An active point keeps STEP_LIMIT only if no later iteration overwrites its status.
            status = torch.where(is_active, Status.STEP_LIMIT, Status.STEP_UNDERFLOW)
            status = status * (remaining_time > 0)
            self.state[: len(state), point_indices] = state
            self.step_counts[point_indices] = step_count
            self.status[point_indices] = status.to(torch.int8)
            has_failed = has_failed or bool((status == Status.STEP_UNDERFLOW).any())
            if not is_active.any() or (has_failed and not self.config.return_status):
                return not has_failed
            point_indices, state, remaining_time, proposed_step_size = (
                tensor[..., is_active]
                for tensor in (point_indices, state, remaining_time, proposed_step_size)
            )
            bias = None if bias is None else bias[is_active]
        return False


def _get_chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK_SIZE if device.type == "cpu" else _ACCELERATOR_CHUNK_SIZE


def forward(
    config: SolverConfig,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    record_tape: bool,
) -> ForwardResult:
    solver = _Solver(config, x.flatten(), parameters, record_tape)
    is_finite = x.flatten().isfinite()
    if bias is not None:
        row_indices = bias.get_row_indices(x.numel())
        has_finite_row = bias.get_finite_mask(x.numel())
        solver.state[0].masked_fill_(~has_finite_row, math.nan)
        is_finite &= has_finite_row
    solver.status.masked_fill_(~is_finite, Status.NONFINITE_INPUT)
    for chunk in is_finite.nonzero()[:, 0].split(_get_chunk_size(x.device)):
        chunk_bias = None if bias is None else bias.rows[row_indices[chunk]]
        if len(chunk) and not solver.solve_chunk(chunk, chunk_bias) and not config.return_status:
            break
    (z, logdet, *aux), status = solver.state, solver.status
    is_solved, has_failed = status == Status.SOLVED, status > Status.NONFINITE_INPUT
    outputs = [z.masked_fill(has_failed, math.nan), logdet.where(is_solved, math.nan)]
    if config.return_status:
        outputs += status, solver.step_counts, *(aux if config.shared_step_group_size > 1 else ())
    steps = solver.accepted_steps
    if has_failed.any():
        steps = [step.select_points(is_solved[step.point_indices]) for step in steps]
    tape = Tape(config, is_solved, steps, solver.crossed_kink & is_solved)
    failure = int((status * has_failed).max())
    return tuple(output.view(x.shape) for output in outputs), failure, tape


def require_no_kinks(crossed_kink: Tensor) -> None:
    if crossed_kink.any():
        raise SolverError(
            "the field's dh/dz is discontinuous along the flow, as with ReLU, abs or clamp. The "
            "derivatives of logdet then depend on the location of the discontinuity, which "
            "autograd does not track. Use a smooth activation such as SiLU, GELU, softplus or tanh."
        )


def _iterate_reversed_batches(
    steps: list[AcceptedStep], max_point_count: int
) -> Iterator[list[AcceptedStep]]:
    """Yield the steps from last to first, in batches for one evaluation of the field."""
    batch: list[AcceptedStep] = []
    point_count = 0
    for step in reversed(steps):
        if batch and point_count + len(step.point_indices) > max_point_count:
            yield batch
            batch, point_count = [], 0
        if len(step.point_indices):
            batch.append(step)
            point_count += len(step.point_indices)
    if batch:
        yield batch


def _backpropagate_step(
    dt: Tensor, grad_end: Tensor, slopes: Tensor, logdet_grad_stages: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cotangents of a step's initial z, and of its velocities as [stages, points].

    With z_i = z + dt sum_j a_ij h_j, the cotangent of h_j is dt sum_i a_ij (cotangent of z_i).
    `logdet_grad_stages` is the part of each z_i's cotangent that comes directly from logdet.
    """
    columns = get_tableau(dt.dtype, dt.device).columns
    grad_stages, grad_velocities = [grad_end], []
    stages = list(zip(columns, slopes, logdet_grad_stages, strict=False))
    for column, slope, logdet_grad_stage in reversed(stages):
        grad_velocities.append(dt * (column @ torch.stack(grad_stages[::-1])))
        grad_stages.append(torch.addcmul(logdet_grad_stage, grad_velocities[-1], slope))
    return torch.stack(grad_stages).sum(0), torch.stack(grad_velocities[::-1])


def backward(
    tape: Tape,
    x: Tensor,
    bias: Context | None,
    parameters: list[Tensor],
    grad_z: Tensor,
    grad_logdet: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    """Run the discrete adjoint. The tape holds the stages, so many steps share one field call."""
    grad_z, grad_logdet = (
        cotangent.flatten().where(tape.is_solved, 0) for cotangent in (grad_z, grad_logdet)
    )
    require_no_kinks(tape.crossed_kink & (grad_logdet != 0))
    inputs = [tensor.detach() for tensor in (*parameters, *(() if bias is None else (bias.rows,)))]
    is_leaf = [needs_grad.parameters and tensor.is_floating_point() for tensor in parameters]
    is_leaf.append(needs_grad.bias)
    if tape.config.custom_field is not None:
        is_leaf = tape.config.custom_field.exclude_constant_buffers(is_leaf)
    leaf_indices = [i for i in range(len(inputs)) if is_leaf[i]]
    leaves = [inputs[i].requires_grad_() for i in leaf_indices]
    grad_inputs = list(map(torch.zeros_like, inputs))
    row_indices = None if bias is None else bias.get_row_indices(x.numel())
    stage_weights = get_tableau(x.dtype, x.device).rows[-1][:, None]
    for batch in _iterate_reversed_batches(tape.steps, _get_chunk_size(x.device)):
        point_indices, z, t, dt = (torch.cat(tensors, -1) for tensors in zip(*batch, strict=True))
        with torch.enable_grad():
            field, point_bias = build_field(tape.config, inputs[: len(parameters)]), None
            if row_indices is not None:
                point_bias = inputs[-1].index_select(0, row_indices[point_indices])
            velocity, slope = field.compute_rates(z.requires_grad_(), t, point_bias)
        grad_slope = stage_weights * (dt * grad_logdet[point_indices])
        logdet_grad_z, *slope_terms = compute_gradients(
            slope, [z, *leaves], grad_slope, retain_graph=True
        )
        point_counts, grad_velocities = [len(step.point_indices) for step in batch], []
        step_slopes = slope.split(point_counts, 1)
        for step, step_slope, step_logdet_grad in zip(
            batch, step_slopes, logdet_grad_z.split(point_counts, 1), strict=True
        ):
            grad_z[step.point_indices], grad_velocity = _backpropagate_step(
                step.dt, grad_z[step.point_indices], step_slope, step_logdet_grad
            )
            grad_velocities.append(grad_velocity)
        velocity_terms = compute_gradients(velocity, leaves, torch.cat(grad_velocities, 1))
        for i, slope_term, velocity_term in zip(
            leaf_indices, slope_terms, velocity_terms, strict=True
        ):
            grad_inputs[i] += slope_term + velocity_term
        # Free this batch's autograd graph before the next one is built.
        del velocity, slope, step_slopes, step_slope
    grad_bias = None if bias is None else grad_inputs[-1]
    return grad_z.view(x.shape), grad_bias, grad_inputs[: len(parameters)]

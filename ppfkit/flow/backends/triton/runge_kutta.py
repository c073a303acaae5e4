"""The adaptive Runge-Kutta solve of a tile, and the direct method's kernel.

flow/method/tsit5.py defines the tableau and the step-size control. A state is the tuple
(z, logdet, auxiliary state, its slope), and `rates` are its time derivatives.
"""

import triton
import triton.language as tl

from ppfkit.flow.method import tsit5
from ppfkit.flow.types import Status

from .layout import (
    ATOL,
    COUNTER_FAILURE,
    COUNTER_RECORDS,
    DIRECTION,
    EARLIER_WEIGHTS,
    ERROR_WEIGHT,
    FIRST_STEP,
    JUMP_TOL,
    MAX_GROWTH,
    MAX_STEPS,
    MIN_STEP,
    NOISE,
    RECORD_REMAINING_ROW,
    RECORD_ROW_COUNT,
    RECORD_STEP_SIZE_ROW,
    RTOL,
    SHORT_STEP,
    SLOPE_NOISE,
    SLOPE_TOL,
    SOLUTION_WEIGHT,
    STAGE_COUNT,
    STAGE_TIME,
)
from .mlp import evaluate_field, is_finite, load_matrices

SAFETY = tl.constexpr(tsit5.SAFETY)
MIN_FACTOR = tl.constexpr(tsit5.MIN_FACTOR)
MAX_FACTOR = tl.constexpr(tsit5.MAX_FACTOR)
NONFINITE_INPUT = tl.constexpr(int(Status.NONFINITE_INPUT))
STEP_LIMIT = tl.constexpr(int(Status.STEP_LIMIT))
STEP_UNDERFLOW = tl.constexpr(int(Status.STEP_UNDERFLOW))


@triton.jit
def compute_time(remaining: tl.tensor, direction: tl.tensor) -> tl.tensor:
    """Convert the time that remains to be integrated to t in [0, 1]."""
    return tl.where(direction < 0, remaining, 1 - remaining)


@triton.jit
def compute_weighted_sum(weights_ptr: tl.tensor, terms: tl.tuple) -> tl.tensor:
    total = tl.load(weights_ptr) * terms[0]
    for i in tl.static_range(1, len(terms)):
        total += tl.load(weights_ptr + i) * terms[i]
    return total


@triton.jit
def push_stage(newest: tl.tensor, stages: tl.tuple) -> tl.tuple:
    """Shift the queue of stage values by one, since registers cannot be indexed at run time."""
    return newest, stages[0], stages[1], stages[2], stages[3], stages[4]


@triton.jit
def add_scaled(sums: tl.tuple, factor: tl.tensor, terms: tl.tuple) -> tl.tuple:
    return (
        sums[0] + factor * terms[0],
        sums[1] + factor * terms[1],
        sums[2] + factor * terms[2],
        sums[3] + factor * terms[3],
    )


@triton.jit
def select_state(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return (
        tl.where(condition, a[0], b[0]),
        tl.where(condition, a[1], b[1]),
        tl.where(condition, a[2], b[2]),
        tl.where(condition, a[3], b[3]),
    )


@triton.jit
def compute_error_ratio(
    constants_ptr: tl.tensor,
    state: tl.tuple,
    next_state: tl.tuple,
    error: tl.tuple,
    max_velocity: tl.tensor,
    max_slope: tl.tensor,
    step_size: tl.tensor,
) -> tl.tensor:
    """Return the largest ratio of an error estimate to its tolerance. At most 1 accepts a step."""
    growth = step_size * max_slope / tl.load(constants_ptr + MAX_GROWTH)
    max_abs_z = tl.maximum(tl.abs(state[0]), tl.abs(next_state[0]))
    rounding_error = tl.load(constants_ptr + NOISE) * (1 + max_abs_z) * max_slope
    jump_ratio = tl.abs(error[0]) / (
        tl.load(constants_ptr + JUMP_TOL) * (1 + max_velocity) + rounding_error
    )
    short_step_factor = tl.minimum(step_size / tl.load(constants_ptr + SHORT_STEP), 1.0)
    slope_error = short_step_factor * tl.abs(error[1])
    slope_ratio = slope_error / (
        tl.load(constants_ptr + SLOPE_TOL) + tl.load(constants_ptr + SLOPE_NOISE) * (1 + max_slope)
    )
    ratio = tl.maximum(
        growth * growth * growth * growth * growth, tl.maximum(jump_ratio, slope_ratio)
    )
    for i in tl.static_range(4):
        scale = tl.maximum(tl.abs(state[i]), tl.abs(next_state[i]))
        tolerance = tl.load(constants_ptr + ATOL) + tl.load(constants_ptr + RTOL) * scale
        ratio = tl.maximum(ratio, step_size * tl.abs(error[i]) / tolerance)
        ratio = tl.where(is_finite(next_state[i]), ratio, float("inf"))
    return ratio


@triton.jit
def solve_tile(
    packed_ptr: tl.tensor,
    matrices: tl.tuple,
    constants_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    records_ptr: tl.tensor,
    previous_records_ptr: tl.tensor,
    tape_capacity: int,
    bias: tl.tensor,
    x: tl.tensor,
    status: tl.tensor,
    SHARED_STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Integrate the lanes whose `status` is 0. Return state, status, step count and last record.

    The tile's tape records form a linked list, newest first. Records beyond `tape_capacity` are
    counted but not stored. With `SHARED_STEPS`, all lanes take the same sequence of steps.
    """
    TILE_SIZE: tl.constexpr = x.shape[0]
    direction = tl.load(constants_ptr + DIRECTION)
    zero = tl.zeros_like(x)
    zeros = (zero, zero, zero, zero)
    state = (x, zero, zero, zero)
    remaining = zero + 1
    proposed_step_size = zero + tl.load(constants_ptr + FIRST_STEP)
    step_count = tl.zeros_like(status)
    active = status == 0
    record = tl.full([], -1, tl.int32)
    t = compute_time(remaining, direction)
    first_rates = evaluate_field(packed_ptr, matrices, bias, x, t, WIDTH, SOFTPLUS, PRECISION)
    while tl.max(active.to(tl.int32)) > 0:
        previous_record = record
        record = tl.zeros_like(record)
        if tape_capacity > 0:
            record_count = tl.atomic_add(counters_ptr + COUNTER_RECORDS, 1, sem="relaxed")
            record = tl.minimum(record_count, tape_capacity).to(tl.int32)
            tl.store(previous_records_ptr + record, previous_record, record < tape_capacity)
        record_ptrs = records_ptr + record.to(tl.int64) * (RECORD_ROW_COUNT * TILE_SIZE)
        record_ptrs += tl.arange(0, TILE_SIZE)
        record_mask = tl.broadcast_to(record, [TILE_SIZE]) < tape_capacity
        # The last step takes exactly `remaining`: a rounded division could fall short of the end.
        steps_left = tl.ceil(remaining / proposed_step_size)
        step_size = tl.where(
            active, tl.where(steps_left > 1, remaining / steps_left, remaining), 0.0
        )
        mean_rates = add_scaled(zeros, tl.load(constants_ptr + SOLUTION_WEIGHT), first_rates)
        error = add_scaled(zeros, tl.load(constants_ptr + ERROR_WEIGHT), first_rates)
        max_velocity, max_slope = tl.abs(first_rates[0]), tl.abs(first_rates[1])
        velocities = (first_rates[0], zero, zero, zero, zero, zero)
        rates = first_rates
        z = state[0]
        stage = 1
        while stage < STAGE_COUNT:
            tl.store(record_ptrs + (stage - 1) * TILE_SIZE, z, record_mask)
            stage_ptr = constants_ptr + 16 * stage
            z = state[0] + direction * step_size * compute_weighted_sum(
                stage_ptr + EARLIER_WEIGHTS, velocities
            )
            t = compute_time(remaining - tl.load(stage_ptr + STAGE_TIME) * step_size, direction)
            rates = evaluate_field(packed_ptr, matrices, bias, z, t, WIDTH, SOFTPLUS, PRECISION)
            velocities = push_stage(rates[0], velocities)
            mean_rates = add_scaled(mean_rates, tl.load(stage_ptr + SOLUTION_WEIGHT), rates)
            error = add_scaled(error, tl.load(stage_ptr + ERROR_WEIGHT), rates)
            max_velocity = tl.maximum(max_velocity, tl.abs(rates[0]))
            max_slope = tl.maximum(max_slope, tl.abs(rates[1]))
            stage += 1
        next_state = add_scaled(state, direction * step_size, mean_rates)
        error_ratio = compute_error_ratio(
            constants_ptr, state, next_state, error, max_velocity, max_slope, step_size
        )
        if SHARED_STEPS:
            error_ratio = zero + tl.max(error_ratio)
        accepted = active & (error_ratio <= 1)
        accepted_step_size = tl.where(accepted, step_size, 0.0)
        tl.store(record_ptrs + RECORD_REMAINING_ROW * TILE_SIZE, remaining, record_mask)
        tl.store(record_ptrs + RECORD_STEP_SIZE_ROW * TILE_SIZE, accepted_step_size, record_mask)
        state = select_state(accepted, next_state, state)
        first_rates = select_state(accepted, rates, first_rates)
        remaining -= accepted_step_size
        factor = SAFETY * tl.exp2(-0.2 * tl.log2(tl.maximum(error_ratio, 1e-20)))
        proposed_step_size = tl.where(
            active, step_size * tl.minimum(tl.maximum(factor, MIN_FACTOR), MAX_FACTOR), 1.0
        )
        step_count += active.to(tl.int32)
        active &= remaining > 0
        is_at_step_limit = active & (step_count >= tl.load(constants_ptr + MAX_STEPS))
        status = tl.where(is_at_step_limit, STEP_LIMIT, status)
        has_underflowed = active & (proposed_step_size < tl.load(constants_ptr + MIN_STEP))
        status = tl.where(has_underflowed, STEP_UNDERFLOW, status)
        active &= status == 0
    return state, status, step_count, record


@triton.jit
def load_bias(
    bias_ptr: tl.tensor,
    bias_row_count: int,
    bias_width: int,
    offsets: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load each point's context bias, padded to `WIDTH`. Point i has row i % `bias_row_count`."""
    units = tl.arange(0, WIDTH)[None, :]
    return tl.load(
        bias_ptr + (offsets % bias_row_count * bias_width)[:, None] + units, units < bias_width, 0.0
    )


@triton.jit(do_not_specialize=["point_count", "bias_row_count", "tape_capacity", "stop_on_failure"])
def direct_kernel(
    packed_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    records_ptr: tl.tensor,
    previous_records_ptr: tl.tensor,
    tape_capacity: int,
    last_records_ptr: tl.tensor,
    x_ptr: tl.tensor,
    point_count: int,
    bias_ptr: tl.tensor,
    bias_row_count: int,
    bias_width: int,
    z_ptr: tl.tensor,
    logdet_ptr: tl.tensor,
    status_ptr: tl.tensor,
    step_counts_ptr: tl.tensor,
    stop_on_failure: int,
    TILE_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Solve one tile per program. With `stop_on_failure`, no tile starts once any has failed."""
    if stop_on_failure * tl.atomic_add(counters_ptr + COUNTER_FAILURE, 0, sem="relaxed") > 0:
        return
    offsets = tl.program_id(0).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    mask = offsets < point_count
    x = tl.load(x_ptr + offsets, mask, float("nan"))
    bias = 0.0
    if bias_ptr is not None:
        bias = load_bias(bias_ptr, bias_row_count, bias_width, offsets, WIDTH)
        x = tl.where(tl.min(is_finite(bias).to(tl.int32), 1) > 0, x, float("nan"))
    status = tl.where(is_finite(x), 0, NONFINITE_INPUT)
    z, logdet = x, tl.zeros_like(x)
    step_count, record = tl.zeros_like(status), tl.full([], -1, tl.int32)
    # In a CUDA graph this kernel always runs after the panels, and most tiles then hold only NaN.
    if tl.min(status) == 0:
        matrices = load_matrices(packed_ptr, DEPTH, WIDTH, PRECISION)
        state, status, step_count, record = solve_tile(
            packed_ptr, matrices, constants_ptr, counters_ptr, records_ptr, previous_records_ptr,
            tape_capacity, bias, x, status, False, WIDTH, SOFTPLUS, PRECISION,
        )  # fmt: skip
        z, logdet = state[0], state[1]
    tl.store(z_ptr + offsets, tl.where(status > NONFINITE_INPUT, float("nan"), z), mask)
    tl.store(logdet_ptr + offsets, tl.where(status == 0, logdet, float("nan")), mask)
    tl.store(status_ptr + offsets, status, mask)
    tl.store(step_counts_ptr + offsets, step_count, mask)
    tl.store(last_records_ptr + tl.program_id(0), record)
    max_status = tl.max(status)
    tl.atomic_max(
        counters_ptr + COUNTER_FAILURE, max_status, max_status > NONFINITE_INPUT, sem="relaxed"
    )

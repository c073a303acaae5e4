"""The discrete adjoint of the steps on the tape. csrc/flow/adjoint.h gives the formula."""

import triton
import triton.language as tl

from .layout import (
    COUNTER_ACTIVE_NODES,
    DIRECTION,
    LATER_WEIGHTS,
    LAYER_ROW_OFFSET,
    OUTPUT_SCALARS_ROW,
    RECORD_REMAINING_ROW,
    RECORD_ROW_COUNT,
    RECORD_STEP_SIZE_ROW,
    SOLUTION_WEIGHT,
    STAGE_COUNT,
    STAGE_TIME,
)
from .mlp import compute_field_vjp, get_matrix_offsets, load_matrices
from .runge_kutta import compute_time, compute_weighted_sum, load_bias, push_stage


@triton.jit(do_not_specialize=["point_count", "bias_row_count"])
def adjoint_kernel(
    packed_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    records_ptr: tl.tensor,
    previous_records_ptr: tl.tensor,
    last_records_ptr: tl.tensor,
    status_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    point_count: int,
    bias_ptr: tl.tensor,
    bias_row_count: int,
    bias_width: int,
    grad_z_ptr: tl.tensor,
    grad_logdet_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    partial_grads_ptr: tl.tensor,
    TILE_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Backpropagate through the recorded steps, in a grid-stride loop over the tiles.

    Each program accumulates the packed parameters' gradient in its row of `partial_grads_ptr`,
    which must start at zero. For points that were solved directly, pass `status_ptr`. For the nodes
    of panels, pass `counters_ptr` instead: it holds their number, which overrides `point_count`.
    """
    if counters_ptr is not None:
        point_count = tl.load(counters_ptr + COUNTER_ACTIVE_NODES).to(tl.int32)
    if tl.program_id(0) * TILE_SIZE >= point_count:
        return
    PACKED_ROW_COUNT: tl.constexpr = LAYER_ROW_OFFSET + 2 * DEPTH + (DEPTH - 1) * WIDTH
    grad_packed_ptr = partial_grads_ptr + tl.program_id(0) * PACKED_ROW_COUNT * WIDTH
    direction = tl.load(constants_ptr + DIRECTION)
    matrices = load_matrices(packed_ptr, DEPTH, WIDTH, PRECISION)
    grad_matrices = ()
    for _ in tl.static_range(1, DEPTH):
        grad_matrices = grad_matrices + (tl.zeros([WIDTH, WIDTH], tl.float32),)
    zero = tl.zeros([TILE_SIZE], tl.float32)
    grad_output_time_weight, grad_output_bias = zero, zero
    tile = tl.program_id(0).to(tl.int64)
    while tile * TILE_SIZE < point_count:
        offsets = tile * TILE_SIZE + tl.arange(0, TILE_SIZE)
        mask = offsets < point_count
        solved = mask
        if status_ptr is not None:
            solved = tl.load(status_ptr + offsets, mask, 1) == 0
        grad_z = tl.load(grad_z_ptr + offsets, solved, 0.0)
        grad_logdet = tl.load(grad_logdet_ptr + offsets, solved, 0.0)
        bias = 0.0
        if bias_ptr is not None:
            bias = tl.where(
                solved[:, None],
                load_bias(bias_ptr, bias_row_count, bias_width, offsets, WIDTH),
                0.0,
            )
        grad_bias = tl.zeros([TILE_SIZE, WIDTH], tl.float32)
        record = tl.load(last_records_ptr + tile)
        while record >= 0:
            record_ptrs = records_ptr + record.to(tl.int64) * (RECORD_ROW_COUNT * TILE_SIZE)
            record_ptrs += tl.arange(0, TILE_SIZE)
            record = tl.load(previous_records_ptr + record)
            remaining = tl.load(record_ptrs + RECORD_REMAINING_ROW * TILE_SIZE)
            step_size = tl.load(record_ptrs + RECORD_STEP_SIZE_ROW * TILE_SIZE, solved, 0.0)
            grad_stages = (grad_z, zero, zero, zero, zero, zero)
            stage = STAGE_COUNT - 2
            while stage >= 0:
                stage_ptr = constants_ptr + 16 * stage
                # A rejected step has size zero, and its stages may hold NaN.
                z = tl.load(record_ptrs + stage * TILE_SIZE, step_size > 0, 0.0)
                t = compute_time(remaining - tl.load(stage_ptr + STAGE_TIME) * step_size, direction)
                grad_velocity = (
                    direction
                    * step_size
                    * compute_weighted_sum(stage_ptr + LATER_WEIGHTS, grad_stages)
                )
                grad_slope = (
                    direction * step_size * tl.load(stage_ptr + SOLUTION_WEIGHT) * grad_logdet
                )
                grad_stage, grad_stage_bias, grad_matrices = compute_field_vjp(
                    packed_ptr, matrices, bias, z, t, grad_velocity, grad_slope, grad_packed_ptr,
                    grad_matrices, WIDTH, SOFTPLUS, PRECISION,
                )  # fmt: skip
                grad_stages = push_stage(grad_stage, grad_stages)
                grad_z += grad_stage
                grad_bias += grad_stage_bias
                grad_output_time_weight += grad_velocity * t
                grad_output_bias += grad_velocity
                stage -= 1
        tl.store(grad_x_ptr + offsets, grad_z, mask)
        if bias_ptr is not None:
            units = tl.arange(0, WIDTH)[None, :]
            grad_bias_ptrs = grad_bias_ptr + offsets[:, None] * bias_width + units
            tl.store(grad_bias_ptrs, grad_bias, mask[:, None] & (units < bias_width))
        tile += tl.num_programs(0)
    tl.store(grad_packed_ptr + OUTPUT_SCALARS_ROW * WIDTH, tl.sum(grad_output_time_weight))
    tl.store(grad_packed_ptr + OUTPUT_SCALARS_ROW * WIDTH + 1, tl.sum(grad_output_bias))
    for layer in tl.static_range(1, DEPTH):
        tl.store(
            grad_packed_ptr + get_matrix_offsets(layer, DEPTH, WIDTH), grad_matrices[layer - 1]
        )

"""Kernels that evaluate the fitted panels' Chebyshev series, and their gradient in x."""

import triton
import triton.language as tl

from .layout import COUNTER_MAX_TERMS, COUNTER_UNCOVERED
from .panel_fit import CELL_COUNT, INTERVAL_ROW, NODE_COUNT, get_cell_index


@triton.jit
def load_pair(table_ptr: tl.tensor, row: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """Load both floats of table[row, slot] in one 64-bit access."""
    bits = tl.load(table_ptr.to(tl.pointer_type(tl.int64)) + row * CELL_COUNT + slot)
    return (
        bits.to(tl.int32).to(tl.float32, bitcast=True),
        (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True),
    )


@triton.jit
def locate_points(
    x: tl.tensor,
    table_ptr: tl.tensor,
    leaf_counts_ptr: tl.tensor,
    cell_to_leaf_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
) -> tl.tuple:
    """Return each point's slot, its coordinate in [-1, 1] there, and whether the slot is valid."""
    cell = get_cell_index(x)
    in_range = (cell >= 0) & (cell < CELL_COUNT)
    root = tl.where(in_range, cell, 0) // CELLS_PER_ROOT
    leaf_count = tl.load(leaf_counts_ptr + root, in_range, 0)
    leaf = tl.load(cell_to_leaf_ptr + cell, leaf_count > 1, 0)
    slot = leaf * (CELL_COUNT // CELLS_PER_ROOT) + root
    center, inverse_radius = load_pair(table_ptr, INTERVAL_ROW, slot)
    return slot, (x - center) * inverse_radius, leaf_count > 0


@triton.jit
def initialize_clenshaw(u: tl.tensor) -> tl.tuple:
    """Return two distinct zero tensors to start Clenshaw's recurrence.

    If both variables start from the same tensor, the compiler treats `previous = current` as a
    no-op and does not carry `previous` across iterations. The interpreter does not show that bug.
    """
    return tl.zeros_like(u), tl.zeros_like(u)


@triton.jit
def evaluate_kernel(
    x_ptr: tl.tensor,
    point_count: int,
    table_ptr: tl.tensor,
    leaf_counts_ptr: tl.tensor,
    cell_to_leaf_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    z_ptr: tl.tensor,
    logdet_ptr: tl.tensor,
    slot_step_counts_ptr: tl.tensor,
    step_counts_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Evaluate z and logdet by Clenshaw's recurrence.

    A point that no panel covers gets a NaN logdet and sets `COUNTER_UNCOVERED`.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < point_count
    x = tl.load(x_ptr + offsets, mask, 0.0, eviction_policy="evict_first")
    slot, u, has_slot = locate_points(
        x, table_ptr, leaf_counts_ptr, cell_to_leaf_ptr, CELLS_PER_ROOT
    )
    z, previous_z = initialize_clenshaw(u)
    logdet, previous_logdet = initialize_clenshaw(u)
    k = tl.load(counters_ptr + COUNTER_MAX_TERMS).to(tl.int32) - 1
    while k >= 0:
        z_term, logdet_term = load_pair(table_ptr, k, slot)
        factor = tl.where(k > 0, 2.0, 1.0) * u
        z, previous_z = factor * z + (z_term - previous_z), z
        logdet, previous_logdet = factor * logdet + (logdet_term - previous_logdet), logdet
        k -= 1
    logdet = tl.where(has_slot, logdet, float("nan"))
    tl.store(z_ptr + offsets, z, mask)
    tl.store(logdet_ptr + offsets, logdet, mask)
    if step_counts_ptr is not None:
        tl.store(step_counts_ptr + offsets, tl.load(slot_step_counts_ptr + slot), mask)
    uncovered = mask & (logdet != logdet)
    tl.store(counters_ptr + COUNTER_UNCOVERED + tl.zeros_like(slot), 1, uncovered)


@triton.jit
def input_gradient_kernel(
    x_ptr: tl.tensor,
    point_count: int,
    table_ptr: tl.tensor,
    leaf_counts_ptr: tl.tensor,
    cell_to_leaf_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_logdet_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write grad_x = grad_z * dz/dx + grad_logdet * dlogdet/dx.

    dz/dx is exp(logdet), and dlogdet/dx comes from differentiating Clenshaw's recurrence.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < point_count
    x = tl.load(x_ptr + offsets, mask, 0.0)
    slot, u, _ = locate_points(x, table_ptr, leaf_counts_ptr, cell_to_leaf_ptr, CELLS_PER_ROOT)
    logdet, previous_logdet = initialize_clenshaw(u)
    slope, previous_slope = initialize_clenshaw(u)
    # A derivative needs more terms than a value, but the highest would only add rounding noise.
    k = tl.minimum(tl.load(counters_ptr + COUNTER_MAX_TERMS).to(tl.int32) + 2, NODE_COUNT - 1)
    while k >= 0:
        factor = tl.where(k > 0, 2.0, 1.0)
        slope, previous_slope = factor * (u * slope + logdet) - previous_slope, slope
        logdet, previous_logdet = (
            factor * u * logdet + (load_pair(table_ptr, k, slot)[1] - previous_logdet),
            logdet,
        )
        k -= 1
    grad_x = tl.load(grad_z_ptr + offsets, mask, 0.0) * tl.exp(logdet)
    grad_u = tl.load(grad_logdet_ptr + offsets, mask, 0.0) * slope
    grad_x += grad_u * load_pair(table_ptr, INTERVAL_ROW, slot)[1]
    tl.store(grad_x_ptr + offsets, grad_x, mask)

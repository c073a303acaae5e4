"""The kernel that fits all panels in one launch. flow/method/chebyshev.py defines the rules.

The real line is divided into roots, which are runs of cells: narrow enough that most need no
splitting, and numerous enough to fill a GPU. Each program bisects one root, depth first, into
panels called leaves. Leaf i of root r is stored in slot i * ROOT_COUNT + r of the table.
"""

import triton
import triton.language as tl

from ppfkit.flow.method import chebyshev

from .layout import (
    ATOL,
    COUNTER_END_ROOT,
    COUNTER_FIRST_ROOT,
    COUNTER_MAX_LEAVES,
    COUNTER_MAX_TERMS,
    NODES,
    NOISE,
    RTOL,
    TO_SERIES,
)
from .mlp import load_matrices
from .runge_kutta import solve_tile

NODE_COUNT = tl.constexpr(chebyshev.NODE_COUNT)
TAIL_TERM_COUNT = tl.constexpr(chebyshev.TAIL_TERM_COUNT)
TAIL_SLACK = tl.constexpr(chebyshev.TAIL_SLACK)
CORE_RADIUS = tl.constexpr(chebyshev.CORE_RADIUS)
CELL_SHIFT = tl.constexpr(23 - chebyshev.CELL_BITS)  # float32 has 23 mantissa bits
CELL_COUNT = tl.constexpr(2 * chebyshev.OCTAVE_COUNT << chebyshev.CELL_BITS)
SAMPLE_COUNT = tl.constexpr(chebyshev.RANGE_SAMPLE_COUNT)
# The table has shape [NODE_COUNT + 1, slot, 2]. Row k holds the k-th Chebyshev coefficients of z
# and logdet, and the last row holds the panel's center and inverse radius.
INTERVAL_ROW = tl.constexpr(chebyshev.NODE_COUNT)


@triton.jit
def get_core_radius_bits() -> tl.tensor:
    return tl.full([], CORE_RADIUS, tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def get_cell_index(x: tl.tensor) -> tl.tensor:
    """Return x's cell, which is outside [0, CELL_COUNT) for NaN and beyond the last octave."""
    bits = (tl.abs(x) + CORE_RADIUS).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    unsigned_index = (bits - get_core_radius_bits()) >> CELL_SHIFT
    signed_index = unsigned_index ^ (x.to(tl.int32, bitcast=True) >> 31)
    return signed_index + CELL_COUNT // 2  # Triton 3.7's interpreter needs the tensor on the left.


@triton.jit
def get_lower_edge(cell: tl.tensor) -> tl.tensor:
    signed_index = cell - CELL_COUNT // 2
    bits = get_core_radius_bits() + (tl.abs(signed_index) << CELL_SHIFT)
    edge = bits.to(tl.float32, bitcast=True) - CORE_RADIUS
    return tl.where(signed_index < 0, -edge, edge)


@triton.jit
def estimate_cell_range(x_ptr: tl.tensor, point_count: int) -> tl.tuple:
    """Return the first and last cell to fit, from a sample of x. Outliers are solved directly."""
    indices = tl.arange(0, SAMPLE_COUNT).to(tl.int64)
    indices = tl.where(
        point_count > SAMPLE_COUNT, indices * 2654435761 + indices * indices, indices
    )
    sample = tl.load(x_ptr + indices % point_count)
    cells = get_cell_index(sample)
    in_range = (cells >= 0) & (cells < CELL_COUNT)
    low = tl.min(tl.where(in_range, sample, get_lower_edge(tl.full([], CELL_COUNT, tl.int32))))
    high = tl.max(tl.where(in_range, sample, low))
    margin = tl.where(point_count > SAMPLE_COUNT, (high - low) / 2, 0.0)
    return (
        tl.maximum(get_cell_index(low - margin), 0),
        tl.minimum(get_cell_index(high + margin), CELL_COUNT - 1),
    )


@triton.jit
def fit_series(constants_ptr: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Return the node values' Chebyshev coefficients, and their ratios to the tail's tolerance."""
    k = tl.arange(0, NODE_COUNT)
    to_series = tl.load(constants_ptr + TO_SERIES + k[:, None] * NODE_COUNT + k[None, :])
    # With the mean subtracted, the product's rounding error scales only with the values' variation.
    mean = tl.sum(values) / NODE_COUNT
    series = tl.sum(to_series * (values - mean)[None, :], 1) + tl.where(k == 0, mean, 0.0)
    tolerance = tl.load(constants_ptr + ATOL)
    tolerance += tl.load(constants_ptr + RTOL) * tl.min(tl.abs(values))
    tolerance = TAIL_SLACK * tolerance + tl.load(constants_ptr + NOISE) * tl.max(tl.abs(values))
    return series, tl.abs(series) / tolerance


@triton.jit(do_not_specialize=["point_count", "tape_capacity"])
def fit_kernel(
    packed_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    records_ptr: tl.tensor,
    previous_records_ptr: tl.tensor,
    tape_capacity: int,
    last_records_ptr: tl.tensor,
    x_ptr: tl.tensor,
    point_count: int,
    table_ptr: tl.tensor,
    leaf_counts_ptr: tl.tensor,
    cell_to_leaf_ptr: tl.tensor,
    slot_step_counts_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fit the leaves of one root per program.

    A leaf whose solve fails, or whose series does not converge on a single cell, gets NaN
    coefficients. They mark its points as uncovered.
    """
    ROOT_COUNT: tl.constexpr = CELL_COUNT // CELLS_PER_ROOT
    root = tl.program_id(0)
    cells = tl.arange(0, CELLS_PER_ROOT)
    first_cell, last_cell = estimate_cell_range(x_ptr, point_count)
    if root == 0:
        tl.store(counters_ptr + COUNTER_FIRST_ROOT, first_cell // CELLS_PER_ROOT)
        tl.store(counters_ptr + COUNTER_END_ROOT, last_cell // CELLS_PER_ROOT + 1)
    leaf_count = 0
    if (root >= first_cell // CELLS_PER_ROOT) & (root <= last_cell // CELLS_PER_ROOT):
        matrices = load_matrices(packed_ptr, DEPTH, WIDTH, PRECISION)
        k = tl.arange(0, NODE_COUNT)
        # The candidate leaf covers the root's cells [start, start + span).
        start = tl.full([], 0, tl.int32)
        span = tl.full([], CELLS_PER_ROOT, tl.int32)
        while start < CELLS_PER_ROOT:
            edge = get_lower_edge(root * CELLS_PER_ROOT + start)
            radius = (get_lower_edge(root * CELLS_PER_ROOT + start + span) - edge) / 2
            nodes = edge + radius + radius * tl.load(constants_ptr + NODES + k)
            state, status, step_count, record = solve_tile(
                packed_ptr, matrices, constants_ptr, counters_ptr, records_ptr,
                previous_records_ptr, tape_capacity, 0.0, nodes, tl.zeros_like(k), True, WIDTH,
                SOFTPLUS, PRECISION,
            )  # fmt: skip
            z_series, z_ratios = fit_series(constants_ptr, state[0])
            logdet_series, logdet_ratios = fit_series(constants_ptr, state[1])
            ratios = tl.maximum(z_ratios, logdet_ratios)
            aux_ratios = tl.maximum(
                fit_series(constants_ptr, state[2])[1], fit_series(constants_ptr, state[3])[1]
            )
            tail_ratio = tl.max(
                tl.where(k >= NODE_COUNT - TAIL_TERM_COUNT, tl.maximum(ratios, aux_ratios), 0.0)
            )
            solved = tl.max(status) == 0
            if solved & (tail_ratio > 1) & (span > 1):
                span //= 2
            else:
                accepted = solved & (tail_ratio <= 1)
                slot = leaf_count * ROOT_COUNT + root
                series_ptrs = table_ptr + (k * CELL_COUNT + slot) * 2
                tl.store(series_ptrs, tl.where(accepted, z_series, float("nan")))
                tl.store(series_ptrs + 1, tl.where(accepted, logdet_series, float("nan")))
                tl.store(table_ptr + (INTERVAL_ROW * CELL_COUNT + slot) * 2, edge + radius)
                tl.store(table_ptr + (INTERVAL_ROW * CELL_COUNT + slot) * 2 + 1, 1 / radius)
                tl.store(last_records_ptr + slot, tl.where(accepted, record, -1))
                tl.store(slot_step_counts_ptr + slot, tl.max(step_count))
                in_leaf = (cells >= start) & (cells < start + span)
                tl.store(cell_to_leaf_ptr + root * CELLS_PER_ROOT + cells, leaf_count, in_leaf)
                # Evaluation is limited by its loads, so it skips terms far below the tolerance.
                term_count = tl.max(tl.where(accepted & (ratios > 0.1), k + 1, 1))
                tl.atomic_max(counters_ptr + COUNTER_MAX_TERMS, term_count, sem="relaxed")
                leaf_count += 1
                start += span
                span = start & -start
        tl.store(last_records_ptr + cells * ROOT_COUNT + root, -1, cells >= leaf_count)
        tl.atomic_max(counters_ptr + COUNTER_MAX_LEAVES, leaf_count, sem="relaxed")
    tl.store(leaf_counts_ptr + root, leaf_count)

"""Kernels that sum the points' cotangents onto the nodes of their panels.

The slots in use are numbered consecutively as tiles, and a window is a run of `WINDOW_SIZE` tiles.
Their number is known only on the device, so the kernels partition the work themselves: a job is one
window and one shard of the points.
"""

import triton
import triton.language as tl

from .layout import (
    COUNTER_ACTIVE_NODES,
    COUNTER_END_ROOT,
    COUNTER_FIRST_ROOT,
    COUNTER_MAX_LEAVES,
    TO_SERIES,
)
from .mlp import add_matmul, split_operand
from .panel_fit import CELL_COUNT, NODE_COUNT
from .panel_series import load_pair, locate_points

WINDOW_SIZE = tl.constexpr(64)
# A job's partial sums have shape [tile, z or logdet, node].
JOB_SIZE = tl.constexpr(2 * WINDOW_SIZE * NODE_COUNT)


@triton.jit
def compute_chebyshev_basis(u: tl.tensor) -> tl.tensor:
    """Return T_k(u) as [point, k], by doubling n in the pair (T_n, T_n+1) along the bits of k."""
    k = tl.arange(0, NODE_COUNT)[None, :]
    u = u[:, None]
    low, high = tl.where(k >= 8, u, 1.0), tl.where(k >= 8, 2 * u * u - 1, u)
    for bit in tl.static_range(2, -1, -1):
        is_bit_set = (k >> bit) % 2 == 1
        odd = 2 * low * high - u
        half = tl.where(is_bit_set, high, low)
        even = 2 * half * half - 1
        low, high = tl.where(is_bit_set, odd, even), tl.where(is_bit_set, even, odd)
    return low


@triton.jit
def load_tile_range(counters_ptr: tl.tensor) -> tl.tuple:
    """Return the first root in use, and the numbers of roots, tiles and windows."""
    first_root = tl.load(counters_ptr + COUNTER_FIRST_ROOT).to(tl.int32)
    root_count = tl.load(counters_ptr + COUNTER_END_ROOT).to(tl.int32) - first_root
    tile_count = root_count * tl.load(counters_ptr + COUNTER_MAX_LEAVES).to(tl.int32)
    window_count = tl.maximum((tile_count + WINDOW_SIZE - 1) // WINDOW_SIZE, 1)
    return first_root, root_count, tile_count, window_count


@triton.jit(do_not_specialize=["point_count"])
def node_cotangent_kernel(
    x_ptr: tl.tensor,
    point_count: int,
    table_ptr: tl.tensor,
    leaf_counts_ptr: tl.tensor,
    cell_to_leaf_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_logdet_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write each job's partial sums. There are at most max(programs, windows) jobs.

    It multiplies by a one-hot matrix instead of using atomic additions, which would contend and
    make the result nondeterministic.
    """
    ROOT_COUNT: tl.constexpr = CELL_COUNT // CELLS_PER_ROOT
    first_root, root_count, _, window_count = load_tile_range(counters_ptr)
    shard_count = tl.maximum(tl.num_programs(0) // window_count, 1)
    job = tl.program_id(0)
    while job < window_count * shard_count:
        window = job % window_count * WINDOW_SIZE + tl.arange(0, WINDOW_SIZE)
        z_moments = tl.zeros([WINDOW_SIZE, NODE_COUNT], tl.float32)
        logdet_moments = tl.zeros([WINDOW_SIZE, NODE_COUNT], tl.float32)
        start = (job // window_count).to(tl.int64) * BLOCK_SIZE
        while start < point_count:
            offsets = start + tl.arange(0, BLOCK_SIZE)
            x = tl.load(x_ptr + offsets, offsets < point_count, float("nan"))
            slot, u, covered = locate_points(
                x, table_ptr, leaf_counts_ptr, cell_to_leaf_ptr, CELLS_PER_ROOT
            )
            constant_term = load_pair(table_ptr, 0, slot)[1]
            covered &= constant_term == constant_term
            tile = slot // ROOT_COUNT * root_count + slot % ROOT_COUNT - first_root
            one_hot = split_operand((window[:, None] == tile[None, :]).to(tl.float32), "tf32x3")
            basis = compute_chebyshev_basis(tl.where(covered, u, 0.0))
            z_terms = basis * tl.load(grad_z_ptr + offsets, covered, 0.0)[:, None]
            logdet_terms = basis * tl.load(grad_logdet_ptr + offsets, covered, 0.0)[:, None]
            z_moments += add_matmul(
                tl.zeros_like(z_moments), one_hot, split_operand(z_terms, "tf32x3"), "tf32x3"
            )
            logdet_moments += add_matmul(
                tl.zeros_like(logdet_moments),
                one_hot,
                split_operand(logdet_terms, "tf32x3"),
                "tf32x3",
            )
            start += shard_count * BLOCK_SIZE
        k = tl.arange(0, NODE_COUNT)
        to_series = tl.load(constants_ptr + TO_SERIES + k[:, None] * NODE_COUNT + k[None, :])
        job_ptr = partial_sums_ptr + job * JOB_SIZE
        sum_ptrs = job_ptr + tl.arange(0, WINDOW_SIZE)[:, None] * 2 * NODE_COUNT + k[None, :]
        tl.store(sum_ptrs, tl.dot(z_moments, to_series, input_precision="ieee"))
        tl.store(sum_ptrs + NODE_COUNT, tl.dot(logdet_moments, to_series, input_precision="ieee"))
        job += tl.num_programs(0)


@triton.jit(do_not_specialize=["cotangent_program_count"])
def node_total_kernel(
    partial_sums_ptr: tl.tensor,
    cotangent_program_count: int,
    counters_ptr: tl.tensor,
    slot_last_records_ptr: tl.tensor,
    tile_last_records_ptr: tl.tensor,
    grad_nodes_ptr: tl.tensor,
    CELLS_PER_ROOT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Sum the shards into grad_nodes[z or logdet, tile, node], and gather each tile's last record.

    `cotangent_program_count` is the grid size with which `node_cotangent_kernel` was launched.
    """
    ROOT_COUNT: tl.constexpr = CELL_COUNT // CELLS_PER_ROOT
    first_root, root_count, tile_count, window_count = load_tile_range(counters_ptr)
    shard_count = tl.maximum(cotangent_program_count // window_count, 1)
    tile, columns = tl.program_id(0), tl.arange(0, 2 * NODE_COUNT)
    tl.store(counters_ptr + COUNTER_ACTIVE_NODES, tile_count * NODE_COUNT, tile == 0)
    while tile < tile_count:
        sum_ptrs = partial_sums_ptr + tile * 2 * NODE_COUNT + columns[None, :]
        total = tl.zeros([BLOCK_SIZE, 2 * NODE_COUNT], tl.float32)
        start = 0
        while start < shard_count:
            shards = start + tl.arange(0, BLOCK_SIZE)[:, None]
            total += tl.load(sum_ptrs + shards * window_count * JOB_SIZE, shards < shard_count, 0.0)
            start += BLOCK_SIZE
        offsets = (columns // NODE_COUNT * CELL_COUNT + tile) * NODE_COUNT + columns % NODE_COUNT
        tl.store(grad_nodes_ptr + offsets, tl.sum(total, 0))
        slot = tile // root_count * ROOT_COUNT + tile % root_count + first_root
        tl.store(tile_last_records_ptr + tile, tl.load(slot_last_records_ptr + slot))
        tile += tl.num_programs(0)

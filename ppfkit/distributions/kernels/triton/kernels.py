"""Kernels for the link and for the normal mixture's log density.

Their PyTorch references are in distributions/link.py and distributions/latent/mixture.py.
"""

import math

import triton
import triton.language as tl

from ppfkit.distributions import link
from ppfkit.distributions.kernels.cpp import compute_mills_coefficients
from ppfkit.flow.backends.triton.mlp import apply_activation, is_finite

PIECE_COUNT = tl.constexpr(link.PIECE_COUNT)
BISECTION_COUNT = tl.constexpr(link.PIECE_COUNT.bit_length() - 1)
MIN_CUMULATIVE_HAZARD = tl.constexpr(link.MIN_CUMULATIVE_HAZARD)
MAX_CUMULATIVE_HAZARD = tl.constexpr(link.MAX_CUMULATIVE_HAZARD)
MAX_TAIL_GROWTH = tl.constexpr(link.MAX_TAIL_GROWTH)
LOG_2, LOG_SQRT_2PI = tl.constexpr(math.log(2)), tl.constexpr(0.5 * math.log(2 * math.pi))
# Below this H, log(1 - exp(-H)) suffers cancellation, and is computed as log(H) - H / 2.
SMALL_CUMULATIVE_HAZARD = tl.constexpr(1e-6)
# The same series as csrc/head/kernels.h uses for float32.
MILLS_CENTER, MILLS_TERM_COUNT = tl.constexpr(4.0), tl.constexpr(10)
MILLS_COEFFICIENTS = tl.constexpr(
    tuple(compute_mills_coefficients(MILLS_CENTER.value, MILLS_TERM_COUNT.value))
)


@triton.jit
def compute_log_mills_ratio(u: tl.tensor) -> tl.tensor:
    """Return log(survival(u) / density(u)) of the standard normal, for u >= 0."""
    inverse = 1 / (u + MILLS_CENTER)
    t, total = 1 - inverse * (2 * MILLS_CENTER), tl.zeros_like(u)
    for k in tl.static_range(MILLS_TERM_COUNT - 1, -1, -1):
        total = total * t + MILLS_COEFFICIENTS[k]
    return tl.log(total * inverse) + LOG_SQRT_2PI


@triton.jit
def compute_log1p(x: tl.tensor) -> tl.tensor:
    """Return log(1 + x). The second term corrects for the rounding error of the sum."""
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) / total


@triton.jit
def invert_normal_log_survival(log_survival: tl.tensor) -> tl.tensor:
    """Return the u >= 0 at which the standard normal has this log survival probability."""
    s = tl.sqrt(-2 * log_survival)
    # Hastings' approximation is within 3e-3, and two Newton steps refine it.
    u = s - (2.30753 + 0.27061 * s) / (1 + s * (0.99229 + 0.04481 * s))
    for _ in tl.static_range(2):
        log_ratio = compute_log_mills_ratio(u)
        u += (log_ratio - 0.5 * u * u - LOG_SQRT_2PI - log_survival) * tl.exp(log_ratio)
    return u


@triton.jit(do_not_specialize=["gaps_ptr", "point_count", "knots_ptr", "log_rates_ptr"])
def link_kernel(
    gaps_ptr: tl.tensor,
    point_count: int,
    knots_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    x_ptr: tl.tensor,
    log_slope_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write x = Phi^-1(1 - exp(-H(gap))) and log(dx/dgap), where H is the cumulative hazard.

    A gap outside (0, inf) gets the x of a gap of 1. Its log slope is replaced by its log density,
    which is -inf, or NaN for a NaN gap.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    raw_gap = tl.load(gaps_ptr + offsets, offsets < point_count, 1.0).to(tl.float64)
    in_support = (raw_gap > 0) & is_finite(raw_gap)
    gap = tl.where(in_support, raw_gap, 1.0)
    piece = tl.zeros([BLOCK_SIZE], tl.int32)
    for level in tl.static_range(BISECTION_COUNT):
        middle = piece + (PIECE_COUNT >> (level + 1))
        piece = tl.where(tl.load(knots_ptr + middle).to(tl.float64) <= gap, middle, piece)
    pieces = tl.arange(0, PIECE_COUNT)
    previous_pieces = tl.maximum(pieces - 1, 0)
    # The first knot is zero, and its entry holds minus the tail's shape.
    knots = tl.load(knots_ptr + pieces, pieces > 0, 0.0).to(tl.float64)
    lengths = knots - tl.load(knots_ptr + previous_pieces, pieces > 1, 0.0).to(tl.float64)
    rates = tl.exp(tl.load(log_rates_ptr + previous_pieces).to(tl.float64))
    cumulative_hazard_at_knots = tl.cumsum(rates * lengths, 0)
    log_rate = tl.load(log_rates_ptr + piece).to(tl.float64)
    increment = tl.exp(log_rate) * (gap - tl.load(knots_ptr + piece, piece > 0, 0.0))
    tail_shape = -tl.load(knots_ptr).to(tl.float64)
    if tail_shape > 0:
        is_in_tail = piece == PIECE_COUNT - 1
        growth = tl.where(is_in_tail, tail_shape * increment, 0.0)
        log_decay = compute_log1p(tl.minimum(growth, tl.full([], MAX_TAIL_GROWTH, tl.float64)))
        increment = tl.where(is_in_tail, log_decay / tail_shape, increment)
        log_rate -= log_decay
    cumulative_hazard = tl.gather(cumulative_hazard_at_knots, piece, 0) + increment
    lower_bound = tl.full([], MIN_CUMULATIVE_HAZARD, tl.float64)
    upper_bound = tl.full([], MAX_CUMULATIVE_HAZARD, tl.float64)
    cumulative_hazard = tl.minimum(tl.maximum(cumulative_hazard, lower_bound), upper_bound)
    is_above_median = cumulative_hazard > LOG_2
    is_small = cumulative_hazard < SMALL_CUMULATIVE_HAZARD
    log_cdf = tl.log(tl.where(is_small, cumulative_hazard, 1 - tl.exp(-cumulative_hazard)))
    log_cdf -= tl.where(is_small, cumulative_hazard / 2, 0.0)
    log_tail = tl.where(is_above_median, -cumulative_hazard, log_cdf).to(tl.float32)
    abs_x = invert_normal_log_survival(log_tail)
    log_slope = log_rate + compute_log_mills_ratio(abs_x)
    log_slope -= tl.where(is_above_median, 0.0, cumulative_hazard + log_cdf)
    outside_log_density = tl.where(raw_gap == raw_gap, -float("inf"), float("nan"))
    tl.store(x_ptr + offsets, tl.where(is_above_median, abs_x, -abs_x), offsets < point_count)
    tl.store(
        log_slope_ptr + offsets,
        tl.where(in_support, log_slope, outside_log_density),
        offsets < point_count,
    )


@triton.jit
def compute_softmax(logits: tl.tensor) -> tl.tuple:
    """Return the softmax and the logsumexp of each row."""
    row_max = tl.max(logits, 1)
    row_max = tl.where(is_finite(row_max), row_max, 0.0)
    numerators = tl.exp(logits - row_max[:, None])
    denominator = tl.sum(numerators, 1)
    return numerators / denominator[:, None], row_max + tl.log(denominator)


@triton.jit(
    do_not_specialize=[
        "packed_ptr",
        "z_ptr",
        "logdet_ptr",
        "link_log_slope_ptr",
        "point_count",
        "output_ptr",
    ]
)
def density_kernel(
    packed_ptr: tl.tensor,
    z_ptr: tl.tensor,
    logdet_ptr: tl.tensor,
    link_log_slope_ptr: tl.tensor,
    point_count: int,
    output_ptr: tl.tensor,
    grad_packed_ptr: tl.tensor,
    grad_z_ptr: tl.tensor,
    grad_logdet_ptr: tl.tensor,
    MAX_LOG_SCALE: tl.constexpr,
    COMPONENT_COUNT: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Run the forward pass if `grad_packed_ptr` is None, and otherwise the backward pass.

    The forward pass writes each gap's log density to `output_ptr`. The backward pass reads that
    log density's cotangent from `output_ptr`, and writes the three gradients.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, lanes = offsets < point_count, tl.arange(0, LANE_COUNT)[None, :]
    lane_mask = mask[:, None] & (lanes < COMPONENT_COUNT)
    loc_offsets = offsets[:, None] * (3 * COMPONENT_COUNT if COMPONENT_COUNT > 1 else 2) + lanes
    raw_scale = tl.load(packed_ptr + loc_offsets + COMPONENT_COUNT, lane_mask, 0.0)
    tanh, tanh_slope = apply_activation(raw_scale / MAX_LOG_SCALE, False)
    log_scale = tl.where(raw_scale > 0, tanh * MAX_LOG_SCALE, raw_scale)
    inverse_scale = tl.exp(-log_scale)
    z = tl.load(z_ptr + offsets, mask, 0.0)
    u = z[:, None] - tl.load(packed_ptr + loc_offsets, lane_mask, 0.0)
    u *= inverse_scale
    logits = tl.zeros_like(u)
    if COMPONENT_COUNT > 1:
        logits = tl.load(packed_ptr + loc_offsets + 2 * COMPONENT_COUNT, lane_mask, 0.0)
        logits = tl.where(lanes < COMPONENT_COUNT, logits, -float("inf"))
    weights, log_weight_sum = compute_softmax(logits)
    responsibilities, log_term_sum = compute_softmax(
        logits - log_weight_sum[:, None] - log_scale - 0.5 * u * u
    )
    log_slope = tl.load(link_log_slope_ptr + offsets, mask, 0.0)
    if grad_packed_ptr is None:
        log_density = log_term_sum - LOG_SQRT_2PI
        log_density += tl.load(logdet_ptr + offsets, mask, 0.0) + log_slope
        tl.store(output_ptr + offsets, tl.where(is_finite(log_slope), log_density, log_slope), mask)
    else:
        grad_output = tl.load(output_ptr + offsets, mask & is_finite(log_slope), 0.0)
        # A zero cotangent must give zero gradients, even if the row's terms have overflowed.
        row_has_grad = tl.broadcast_to(grad_output[:, None], u.shape) != 0
        grad_terms = tl.where(row_has_grad, grad_output[:, None] * responsibilities, 0.0)
        term_has_grad = grad_terms != 0
        grad_loc = tl.where(term_has_grad, grad_terms * u * inverse_scale, 0.0)
        grad_raw_scale = grad_terms * (u * u - 1) * tl.where(raw_scale > 0, tanh_slope, 1.0)
        tl.store(grad_packed_ptr + loc_offsets, grad_loc, lane_mask)
        tl.store(
            grad_packed_ptr + loc_offsets + COMPONENT_COUNT,
            tl.where(term_has_grad, grad_raw_scale, 0.0),
            lane_mask,
        )
        if COMPONENT_COUNT > 1:
            grad_logits = tl.where(row_has_grad, grad_terms - grad_output[:, None] * weights, 0.0)
            tl.store(grad_packed_ptr + loc_offsets + 2 * COMPONENT_COUNT, grad_logits, lane_mask)
        tl.store(grad_z_ptr + offsets, -tl.sum(grad_loc, 1), mask)
        tl.store(grad_logdet_ptr + offsets, grad_output, mask)

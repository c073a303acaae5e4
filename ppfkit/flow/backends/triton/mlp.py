"""The MLP vector field h(z, t) and its VJP on a tile: rows are points, columns hidden units.

A tangent is the derivative of a layer's activations with respect to z.
"""

import triton
import triton.language as tl

from ppfkit.flow.types import Status

from .layout import (
    AUX_WEIGHT_ROW,
    COUNTER_FAILURE,
    COUNTERS_SIZE,
    INPUT_WEIGHT_ROW,
    LAYER_ROW_OFFSET,
    OUTPUT_SCALARS_ROW,
    OUTPUT_WEIGHT_ROW,
)

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NONFINITE_WEIGHTS = tl.constexpr(int(Status.NONFINITE_WEIGHTS))


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def pack_kernel(
    flat_ptr: tl.tensor,
    flat_size: int,
    pack_indices_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    packed_size: int,
    counters_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Gather the flattened parameters into the packed layout, one block per program.

    The last program instead initializes the counters, with a failure if any weight is not finite.
    """
    lanes = tl.arange(0, BLOCK_SIZE)
    offsets = tl.program_id(0) * BLOCK_SIZE + lanes
    indices = tl.load(pack_indices_ptr + offsets, offsets < packed_size, -1)
    tl.store(
        packed_ptr + offsets, tl.load(flat_ptr + indices, indices >= 0, 0.0), offsets < packed_size
    )
    if tl.program_id(0) == tl.num_programs(0) - 1:
        has_nonfinite = tl.zeros([BLOCK_SIZE], tl.int32)
        start = 0
        while start < flat_size:
            has_nonfinite |= ~is_finite(
                tl.load(flat_ptr + start + lanes, start + lanes < flat_size, 0.0)
            )
            start += BLOCK_SIZE
        counter_indices = tl.arange(0, COUNTERS_SIZE)
        tl.store(
            counters_ptr + counter_indices,
            (counter_indices == COUNTER_FAILURE) * tl.max(has_nonfinite) * NONFINITE_WEIGHTS,
        )


@triton.jit
def round_mantissa(x: tl.tensor, BIT_COUNT: tl.constexpr) -> tl.tensor:
    """Round float32's 23 mantissa bits to `BIT_COUNT`."""
    DROPPED_BIT_COUNT: tl.constexpr = 23 - BIT_COUNT
    bits = x.to(tl.int32, bitcast=True) + (1 << (DROPPED_BIT_COUNT - 1))
    return (bits >> DROPPED_BIT_COUNT << DROPPED_BIT_COUNT).to(tl.float32, bitcast=True)


@triton.jit
def split_operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """Split float32 `x` into a high and a low part, in a format that tensor cores multiply."""
    if PRECISION == "float16":  # 22 bits in total. The low part is scaled to avoid underflow.
        high = x.to(tl.float16)
        low = ((x - high.to(tl.float32)) * 2048).to(tl.float16)
    elif INTERPRETED:  # The interpreter lacks bfloat16 and tf32, so their rounding is emulated.
        high = round_mantissa(x, 7 if PRECISION == "bfloat16" else 10)
        low = round_mantissa(x - high, 7 if PRECISION == "bfloat16" else 10)
    elif PRECISION == "bfloat16":  # 16 bits in total, with float32's range
        high = x.to(tl.bfloat16)
        low = (x - high.to(tl.float32)).to(tl.bfloat16)
    else:  # For "tf32x3", tl.dot splits its operands itself.
        high = x
        low = x
    return high, low


@triton.jit
def transpose_operand(operand: tl.tuple) -> tl.tuple:
    return tl.trans(operand[0]), tl.trans(operand[1])


@triton.jit
def add_matmul(acc: tl.tensor, a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b` for split operands, omitting the product of their low parts."""
    if PRECISION == "float16":
        acc += tl.dot(a[0], b[1], tl.dot(a[1], b[0])) * (1 / 2048)
        acc = tl.dot(a[0], b[0], acc)
    elif PRECISION == "bfloat16" or INTERPRETED:
        acc = tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], acc)))
    else:
        acc = tl.dot(a[0], b[0], acc, input_precision=PRECISION)
    return acc


@triton.jit
def get_matrix_offsets(layer: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    units = tl.arange(0, WIDTH)
    first_row = LAYER_ROW_OFFSET + 2 * DEPTH + (layer - 1) * WIDTH
    return (first_row + units[:, None]) * WIDTH + units[None, :]


@triton.jit
def load_matrices(
    packed_ptr: tl.tensor, DEPTH: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """Load and split the square weight matrices, once for the whole solve.

    The weight vectors are reloaded at each stage, since keeping them would take too many registers.
    """
    matrices = ()
    for layer in tl.static_range(1, DEPTH):
        matrix = tl.load(packed_ptr + get_matrix_offsets(layer, DEPTH, WIDTH))
        matrices = matrices + (split_operand(matrix, PRECISION),)
    return matrices


@triton.jit
def load_row(packed_ptr: tl.tensor, row: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(packed_ptr + row * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def apply_activation(x: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tuple:
    """Return softplus(x) or tanh(x), and its derivative."""
    if SOFTPLUS:
        e = tl.exp(-tl.abs(x))
        value = tl.maximum(x, 0.0) + tl.log(1 + e)
        slope = tl.where(x > 0, 1.0, e) / (1 + e)
    else:
        # Near zero the Taylor series avoids the cancellation in the exponential form.
        square = x * x
        series = x + x * square * (square * (2 / 15) - 1 / 3)
        value = tl.where(square < 0.01, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))
        slope = 1 - value * value
    return value, slope


@triton.jit
def compute_hidden_layers(
    packed_ptr: tl.tensor,
    matrices: tl.tuple,
    bias: tl.tensor,
    z: tl.tensor,
    t: tl.tensor,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Return each layer's (value, tangent, activation slope). The compiler drops unused ones."""
    layers = ()
    for layer in tl.static_range(len(matrices) + 1):
        preactivation = t[:, None] * load_row(packed_ptr, LAYER_ROW_OFFSET + 2 * layer, WIDTH)
        preactivation += load_row(packed_ptr, LAYER_ROW_OFFSET + 2 * layer + 1, WIDTH)
        if layer == 0:
            weight = load_row(packed_ptr, INPUT_WEIGHT_ROW, WIDTH)
            preactivation += z[:, None] * weight + bias
            tangent = tl.broadcast_to(weight, preactivation.shape)
        else:
            matrix = transpose_operand(matrices[layer - 1])
            inputs = layers[layer - 1]
            tangent = add_matmul(
                tl.zeros_like(preactivation), split_operand(inputs[1], PRECISION), matrix, PRECISION
            )
            preactivation = add_matmul(
                preactivation, split_operand(inputs[0], PRECISION), matrix, PRECISION
            )
        value, slope = apply_activation(preactivation, SOFTPLUS)
        layers = layers + ((value, slope * tangent, slope),)
    return layers


@triton.jit
def evaluate_field(
    packed_ptr: tl.tensor,
    matrices: tl.tuple,
    bias: tl.tensor,
    z: tl.tensor,
    t: tl.tensor,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Return the velocity h, its slope dh/dz, and the same two for the auxiliary state."""
    layers = compute_hidden_layers(packed_ptr, matrices, bias, z, t, WIDTH, SOFTPLUS, PRECISION)
    value, tangent, _ = layers[len(matrices)]
    output_weight = load_row(packed_ptr, OUTPUT_WEIGHT_ROW, WIDTH)
    aux_weight = load_row(packed_ptr, AUX_WEIGHT_ROW, WIDTH)
    scalars_ptr = packed_ptr + OUTPUT_SCALARS_ROW * WIDTH
    # A single reduction of all four products needs only one exchange between warps.
    products = tl.join(
        tl.join(value * output_weight, value * aux_weight),
        tl.join(tangent * output_weight, tangent * aux_weight),
    )
    values, tangents = tl.split(tl.sum(products, 1))
    velocity, aux = tl.split(values)
    slope, aux_slope = tl.split(tangents)
    return velocity + (t * tl.load(scalars_ptr) + tl.load(scalars_ptr + 1)), slope, aux, aux_slope


@triton.jit
def accumulate_row(grad_packed_ptr: tl.tensor, row: tl.constexpr, terms: tl.tensor) -> None:
    # No other program writes to this row, so the atomic additions have a deterministic order.
    row_ptrs = grad_packed_ptr + row * terms.shape[1] + tl.arange(0, terms.shape[1])
    tl.atomic_add(row_ptrs, tl.sum(terms, 0), sem="relaxed")


@triton.jit
def compute_field_vjp(
    packed_ptr: tl.tensor,
    matrices: tl.tuple,
    bias: tl.tensor,
    z: tl.tensor,
    t: tl.tensor,
    grad_velocity: tl.tensor,
    grad_slope: tl.tensor,
    grad_packed_ptr: tl.tensor,
    grad_matrices: tl.tuple,
    WIDTH: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Return the gradients of `z` and `bias`, and `grad_matrices` plus this stage's terms.

    The gradients of the weight vectors are accumulated directly into `grad_packed_ptr`.
    """
    layers = compute_hidden_layers(packed_ptr, matrices, bias, z, t, WIDTH, SOFTPLUS, PRECISION)
    last_layer = layers[len(matrices)]
    accumulate_row(
        grad_packed_ptr,
        OUTPUT_WEIGHT_ROW,
        grad_velocity[:, None] * last_layer[0] + grad_slope[:, None] * last_layer[1],
    )
    output_weight = load_row(packed_ptr, OUTPUT_WEIGHT_ROW, WIDTH)
    grad_value = grad_velocity[:, None] * output_weight
    grad_tangent = grad_slope[:, None] * output_weight
    new_grad_matrices = ()
    for layer in tl.static_range(len(matrices), -1, -1):
        value, tangent, slope = layers[layer]
        if SOFTPLUS:
            curvature_ratio = 1 - slope  # the activation's second derivative divided by its first
        else:
            curvature_ratio = -2 * value
            slope = 1 - value * value  # Recomputing it is cheaper than keeping it in registers.
        grad_value = grad_value * slope + grad_tangent * (curvature_ratio * tangent)
        grad_tangent *= slope
        accumulate_row(grad_packed_ptr, LAYER_ROW_OFFSET + 2 * layer, grad_value * t[:, None])
        accumulate_row(grad_packed_ptr, LAYER_ROW_OFFSET + 2 * layer + 1, grad_value)
        if layer > 0:
            grad_value_operand = split_operand(grad_value, PRECISION)
            grad_tangent_operand = split_operand(grad_tangent, PRECISION)
            inputs = layers[layer - 1]
            grad_matrix = grad_matrices[layer - 1]
            grad_matrix = add_matmul(
                grad_matrix,
                transpose_operand(grad_value_operand),
                split_operand(inputs[0], PRECISION),
                PRECISION,
            )
            grad_matrix = add_matmul(
                grad_matrix,
                transpose_operand(grad_tangent_operand),
                split_operand(inputs[1], PRECISION),
                PRECISION,
            )
            new_grad_matrices = (grad_matrix,) + new_grad_matrices
            grad_value = add_matmul(
                tl.zeros_like(value), grad_value_operand, matrices[layer - 1], PRECISION
            )
            grad_tangent = add_matmul(
                tl.zeros_like(value), grad_tangent_operand, matrices[layer - 1], PRECISION
            )
    accumulate_row(grad_packed_ptr, INPUT_WEIGHT_ROW, grad_value * z[:, None] + grad_tangent)
    grad_z = tl.sum(grad_value * load_row(packed_ptr, INPUT_WEIGHT_ROW, WIDTH), 1)
    return grad_z, grad_value, new_grad_matrices

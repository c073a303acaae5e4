"""Memory layout of the kernels' buffers: packed parameters, counters, constants and tape."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppfkit.flow import input_validation
from ppfkit.flow.backends import cuda_graphs
from ppfkit.flow.method import chebyshev, tsit5
from ppfkit.flow.types import SolverConfig

# The packed parameters are rows of the padded width. The four rows below come first, then a
# time-weight row and a bias row for each hidden layer, then the square weight matrix
# [output, input] of each hidden layer except the first.
INPUT_WEIGHT_ROW = tl.constexpr(0)  # the first layer's weights for z
OUTPUT_WEIGHT_ROW = tl.constexpr(1)
AUX_WEIGHT_ROW = tl.constexpr(2)  # the projection that defines the auxiliary state; see tsit5.py
OUTPUT_SCALARS_ROW = tl.constexpr(3)  # the output layer's time weight, then its bias
LAYER_ROW_OFFSET = tl.constexpr(4)

# Indices into the counters, which the host reads in its one synchronization. They are int64 because
# the records that overflow the tape are still counted.
COUNTER_FAILURE = tl.constexpr(0)  # the highest failing Status, or 0
COUNTER_RECORDS = tl.constexpr(1)
COUNTER_UNCOVERED = tl.constexpr(2)  # 1 if any point lies in no accepted panel
COUNTER_FIRST_ROOT = tl.constexpr(3)
COUNTER_END_ROOT = tl.constexpr(4)  # one past the last root that was solved
COUNTER_MAX_LEAVES = tl.constexpr(5)  # in any root
COUNTER_MAX_TERMS = tl.constexpr(6)  # significant Chebyshev terms in any leaf
COUNTER_ACTIVE_NODES = tl.constexpr(7)
COUNTERS_SIZE = tl.constexpr(8)

# The constants are rows of 16 floats: one for each Runge-Kutta stage, one for tsit5.StepControl
# and the direction, one for the Chebyshev nodes, then the matrix chebyshev.TO_SERIES.
# Offsets within a stage's row. It starts with the tableau's weights of the earlier stages in this
# one, then of this stage in the later ones, each nearest first.
EARLIER_WEIGHTS = tl.constexpr(0)
LATER_WEIGHTS = tl.constexpr(6)
STAGE_TIME = tl.constexpr(12)
SOLUTION_WEIGHT = tl.constexpr(13)
ERROR_WEIGHT = tl.constexpr(14)
STAGE_COUNT = tl.constexpr(tsit5.STAGE_COUNT)


def _get_control_offsets(*field_names: str) -> list[tl.constexpr]:
    indices = map(tsit5.StepControl._fields.index, field_names)
    return [tl.constexpr(16 * tsit5.STAGE_COUNT + index) for index in indices]


# Offsets from the start of the constants.
RTOL, ATOL, JUMP_TOL, SLOPE_TOL = _get_control_offsets("rtol", "atol", "jump_tol", "slope_tol")
NOISE, SLOPE_NOISE, MAX_GROWTH = _get_control_offsets("noise", "slope_noise", "max_growth")
FIRST_STEP, SHORT_STEP, MIN_STEP = _get_control_offsets("first_step", "short_step", "min_step")
(MAX_STEPS,) = _get_control_offsets("max_steps")
DIRECTION = tl.constexpr(16 * tsit5.STAGE_COUNT + 15)
NODES = tl.constexpr(16 * tsit5.STAGE_COUNT + 16)
TO_SERIES = tl.constexpr(16 * tsit5.STAGE_COUNT + 32)

# A tape record is one step of one tile. It has a row of z for each stage except the last, then the
# time that remained before the step and the step size, which is zero if the step was rejected.
RECORD_REMAINING_ROW = tl.constexpr(6)
RECORD_STEP_SIZE_ROW = tl.constexpr(7)
RECORD_ROW_COUNT = tl.constexpr(8)


def get_padded_width(config: SolverConfig) -> int:
    return max(16, triton.next_power_of_2(max(config.widths)))


class Layout(NamedTuple):
    """The device tensors that all solves with one `SolverConfig` share."""

    constants: Tensor
    aux_projection: Tensor
    # For each packed value, its index in the flattened parameters followed by `aux_projection`, or
    # -1 for zero padding.
    pack_indices: Tensor
    # For each parameter value, its packed index. The context's columns are not packed, and get 0.
    unpack_indices: Tensor
    replay_failure_flag: Tensor  # the highest failure in any CUDA graph since `check_replays`


def _build_constants(config: SolverConfig) -> Tensor:
    a, stage_count = torch.tensor(tsit5.A), tsit5.STAGE_COUNT
    table = torch.zeros(stage_count + 1, 16)
    for j in range(stage_count):
        table[j, :j] = a[j, :j].flip(0)
        table[j, LATER_WEIGHTS.value : LATER_WEIGHTS.value + stage_count - 1 - j] = a[j + 1 :, j]
        table[j, STAGE_TIME.value :][:3] = torch.tensor(
            [tsit5.C[j], a[-1, j], tsit5.ERROR_WEIGHTS[j]]
        )
    step_control = tsit5.build_step_control(config, torch.float32)
    table[stage_count, : len(step_control)] = torch.tensor(step_control)
    table[stage_count, -1] = -1 if config.reverse else 1
    return torch.cat(
        [table, torch.tensor(chebyshev.NODES)[None], torch.tensor(chebyshev.TO_SERIES)]
    )


@functools.lru_cache(maxsize=64)
def get_layout(config: SolverConfig, device: torch.device) -> Layout:
    cuda_graphs.require_not_capturing(device)
    with torch.device("cpu"), torch.inference_mode(False):
        depth, width = len(config.widths), get_padded_width(config)
        shapes = [*input_validation.get_parameter_shapes(config), (config.widths[-1],)]
        sizes = [torch.Size(shape).numel() for shape in shapes]
        # These have the parameters' shapes, and hold flat indices instead of values.
        *hidden, output_weight, output_bias, aux_weight = (
            indices.view(shape)
            for indices, shape in zip(torch.arange(sum(sizes)).split(sizes), shapes, strict=True)
        )
        output_scalars = torch.cat([output_weight[0, -1:], output_bias])
        vectors = [hidden[0][:, 0], output_weight[0, :-1], aux_weight, output_scalars]
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            vectors += weight[:, -1], bias
        pack_indices = torch.full((len(vectors) + (depth - 1) * width, width), -1)
        for row, vector in zip(pack_indices, vectors, strict=False):
            row[: len(vector)] = vector
        matrices = pack_indices[len(vectors) :].view(depth - 1, width, width)
        for matrix, weight in zip(matrices, hidden[2::2], strict=True):
            matrix[: len(weight), : weight.shape[1] - 1] = weight[:, :-1]
        pack_indices = pack_indices.flatten()
        unpack_indices = torch.zeros(sum(sizes), dtype=torch.int64)
        unpack_indices[pack_indices[pack_indices >= 0]] = (pack_indices >= 0).nonzero()[:, 0]
        aux_projection = tsit5.build_aux_projection(len(aux_weight))
        return Layout(
            _build_constants(config).to(device, torch.float32),
            torch.tensor(aux_projection, dtype=torch.float32, device=device),
            pack_indices.to(device, torch.int32),
            unpack_indices[: -len(aux_weight)].to(device),
            torch.zeros((), dtype=torch.int64, device=device),
        )

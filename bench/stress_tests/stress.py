"""Test random flows on every CPU method and instruction set, and memory in a long training run."""

import copy
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import ppfkit
from bench.common import cli
from bench.common.processes import create_worker_pool
from bench.common.reporting import format_number, format_table, publish_page
from ppfkit.flow.backends import cpp
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.training.trainer import accumulate_gradients

# At the default tolerance of 1e-5, this is the documented bound of 1e-3 on large-weight fields.
MAX_ERROR_IN_TOLERANCES = 100
ERROR_HEADER = ("Flows", "`SolverError`", "Value error", "Gradient error")


def sample_case(seed: int) -> tuple[ppfkit.CNF, list[Tensor], bool, float]:
    """Return a random flow, its inputs, whether to run its inverse, and its weight scale."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dtype = (torch.float32, torch.float64)[rng.integers(2)]
    tolerance = 10 ** rng.uniform(-5.5 if dtype is torch.float32 else -8, -4)
    widths = np.rint(2 ** rng.uniform(0, 6.3, rng.integers(1, 6))).astype(int).tolist()
    context_width = int(rng.choice([0, 0, 0, 1, 7]))
    activation = str(rng.choice(["tanh", "softplus"]))
    flow = ppfkit.CNF(widths, context_width, activation, tolerance, tolerance).to(dtype)
    weight_scale = 2 ** rng.uniform(-2, 2.6)
    for weight in list(flow.parameters())[::2]:
        weight.data *= weight_scale
    point_count = int(2 ** rng.uniform(0, 8))
    x = torch.empty(point_count).cauchy_() if rng.random() < 0.2 else torch.randn(point_count)
    x = x * 10 ** rng.uniform(-3, 1.5) + rng.normal()
    context = torch.randn(point_count, context_width)
    inputs = [tensor.to(dtype) for tensor in ((x, context) if context_width else (x,))]
    return flow, inputs, bool(rng.integers(2)), weight_scale


def compute_outputs(flow: ppfkit.CNF, inputs: list[Tensor], inverse: bool) -> list[Tensor]:
    """Return three float64 vectors: z and logdet, the input gradients, the parameter gradients."""
    parameter = next(flow.parameters())
    inputs = [tensor.detach().to(parameter).requires_grad_() for tensor in inputs]
    z, logdet = (flow.inverse if inverse else flow)(*inputs)
    gradients = torch.autograd.grad(
        (z.double().asinh() - 0.7 * logdet).sum(), [*inputs, *flow.parameters()]
    )
    groups = (z, logdet), gradients[: len(inputs)], gradients[len(inputs) :]
    return [torch.cat([tensor.detach().flatten() for tensor in group]).double() for group in groups]


def compare_outputs(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    """Return the value error and the gradient error between two results of `compute_outputs`."""
    value_error = ((actual[0] - expected[0]).abs() / expected[0].abs().clamp(min=1)).max()
    gradient_errors = [
        (gradient - reference).norm() / reference.norm()
        for gradient, reference in zip(actual[1:], expected[1:], strict=True)
    ]
    return torch.stack([value_error, torch.stack(gradient_errors).max()]).nan_to_num(torch.inf)


def measure_errors(seed: int, reference_backend: str = "torch") -> tuple[float, np.ndarray | None]:
    """Return a random flow's weight scale, and its largest value and gradient errors.

    The errors are in multiples of the tolerance, or None after a SolverError.
    """
    flow, inputs, inverse, weight_scale = sample_case(seed)
    reference = copy.deepcopy(flow).double()
    reference.backend, reference.method = reference_backend, "direct"
    reference.rtol = reference.atol = flow.rtol / 100
    methods = ("direct",) if flow.context else ("direct", "panels")
    errors, default_instruction_set = [], cpp.instruction_set
    try:
        expected = compute_outputs(reference, inputs, inverse)
        for instruction_set, method in itertools.product(cpp.INSTRUCTION_SETS, methods):
            cpp.instruction_set, flow.method = instruction_set, method
            errors.append(compare_outputs(compute_outputs(flow, inputs, inverse), expected))
    except ppfkit.SolverError:
        return weight_scale, None
    finally:
        cpp.instruction_set = default_instruction_set
    return weight_scale, torch.stack(errors).amax(0).numpy() / flow.rtol


def summarize_errors(
    label: str, results: list[np.ndarray | None], max_error: float = MAX_ERROR_IN_TOLERANCES
) -> list[Any]:
    """Return `label`, the cells of `ERROR_HEADER`, and the counts of errors over `max_error`."""
    errors = np.array([result for result in results if result is not None])
    quantiles = [
        " / ".join(map(format_number, np.quantile(column, [0.5, 0.99, 1]))) for column in errors.T
    ]
    failure_count = len(results) - len(errors)
    return [label, f"{len(results):,}", failure_count, *quantiles, *(errors > max_error).sum(0)]


def measure_training_memory(step_count: int) -> list[list[Any]]:
    events, rng = ppfkit.Hawkes().sample(2000, t_end=4, seed=0), np.random.default_rng(0)
    model, chunks, rows = ppfkit.PPFD(hidden=16), SequenceChunks(events), []
    model.calibrate(events)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        accumulate_gradients(model, chunks, rng.integers(len(chunks), size=16), 100)
        optimizer.step()
        if step % (step_count // 4) == 0:
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            rows.append([f"{step:,}", f"{page_count * 4096 / 1e6:.0f} MB"])
    return rows


def main(quick: bool) -> None:
    seeds = range(100 if quick else 10_000)
    with create_worker_pool() as pool:
        results = list(tqdm(pool.map(measure_errors, seeds), total=len(seeds)))
    scale_ranges = {"x0.25 to x3": (0, 3), "x3 to x6": (3, 7)}
    rows = [
        summarize_errors(label, [errors for scale, errors in results if low < scale <= high])
        for label, (low, high) in scale_ranges.items()
    ]
    count_header = (f"{name} over {MAX_ERROR_IN_TOLERANCES}" for name in ("Values", "Gradients"))
    sections = [
        "## Random flows",
        "Each flow's largest error over the methods and instruction sets, in multiples of its "
        "tolerance: median / 99% / maximum. The reference is the PyTorch backend in float64, at a "
        "hundredth of the tolerance. A `SolverError` from the kernels or the reference counts "
        "once.",
        format_table(["Weight scale", *ERROR_HEADER, *count_header], rows),
        "## Memory while training",
        format_table(
            ["Step", "Resident memory"], measure_training_memory(400 if quick else 20_000)
        ),
    ]
    publish_page("stress", "Stress test: random flows", sections, [], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

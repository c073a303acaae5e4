"""Test random flows on PyTorch panels, custom fields, repeated contexts and higher derivatives."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import ppfkit
from bench.common import cli
from bench.common.processes import create_worker_pool
from bench.common.reporting import format_table, publish_page
from bench.stress_tests import stress
from ppfkit.flow.fields.effective_weights import LayersField

# At the default tolerance of 1e-5, this is the documented bound of 1e-2.
MAX_DERIVATIVE_ERROR_IN_TOLERANCES = 1000
_CONTEXT_ROW_COUNT, _REPEAT_COUNT, _MAX_DERIVATIVE_ORDER = 3, 4, 3
_DERIVATIVES_PATH = f"Derivatives in x up to order {_MAX_DERIVATIVE_ORDER}"
_MAX_DERIVATIVE_POINTS = 24  # The reference differentiates every operation of every step.


def _build_reference_flow(flow: ppfkit.CNF) -> ppfkit.CNF:
    reference = copy.deepcopy(flow).double()
    reference.method, reference.rtol, reference.atol = "direct", flow.rtol / 100, flow.atol / 100
    return reference


def _use_torch_backend(flow: ppfkit.CNF) -> ppfkit.CNF:
    flow.backend = "torch"
    return flow


def _wrap_as_custom_field(flow: ppfkit.CNF) -> ppfkit.CNF:
    field = LayersField(flow.layers, flow.activation)
    return ppfkit.CNF(context=flow.context, rtol=flow.rtol, atol=flow.atol, field=field)


def _expand_inputs(inputs: list[Tensor]) -> list[Tensor]:
    """Return more points, which share `_CONTEXT_ROW_COUNT` rows of context by broadcasting."""
    x = inputs[0].repeat(_REPEAT_COUNT) * torch.linspace(0.7, 1.3, _REPEAT_COUNT * len(inputs[0]))
    return [
        x[:, None].repeat(1, _CONTEXT_ROW_COUNT),
        *(context[torch.arange(_CONTEXT_ROW_COUNT) % len(context)] for context in inputs[1:]),
    ]


def _compute_panel_errors(
    convert_flow: Callable[[ppfkit.CNF], ppfkit.CNF],
    flow: ppfkit.CNF,
    inputs: list[Tensor],
    inverse: bool,
) -> Tensor:
    inputs, panel_flow = _expand_inputs(inputs), convert_flow(copy.deepcopy(flow))
    panel_flow.method = "panels"
    actual = stress.compute_outputs(panel_flow, inputs, inverse)
    expected = stress.compute_outputs(_build_reference_flow(flow), inputs, inverse)
    return stress.compare_outputs(actual, expected)


def _compute_derivatives(flow: ppfkit.CNF, inputs: list[Tensor], inverse: bool) -> list[Tensor]:
    """Return two float64 vectors: logdet's derivatives in x, and a loss's gradient through them."""
    parameter = next(flow.parameters())
    x, *context = (
        tensor[:_MAX_DERIVATIVE_POINTS].detach().to(parameter).requires_grad_() for tensor in inputs
    )
    derivatives = [(flow.inverse if inverse else flow)(x, *context)[1]]
    for _ in range(_MAX_DERIVATIVE_ORDER):
        derivatives += torch.autograd.grad(derivatives[-1].sum(), x, create_graph=True)
    loss = torch.stack(derivatives[1:]).double().asinh().sum()
    gradients = torch.autograd.grad(loss, [*context, *flow.parameters()])
    groups = derivatives[1:], gradients
    return [torch.cat([tensor.detach().flatten() for tensor in group]).double() for group in groups]


def _compute_derivative_errors(flow: ppfkit.CNF, inputs: list[Tensor], inverse: bool) -> Tensor:
    """Compare with the unrolled solve, in which autograd differentiates every step."""
    reference = _wrap_as_custom_field(_build_reference_flow(flow))
    reference.rtol = reference.atol = max(reference.rtol, 1e-8)
    # A field takes the unrolled solve if it uses an outside tensor that requires a gradient.
    factor = torch.ones((), dtype=torch.float64, requires_grad=True)
    field = reference.get_submodule("field")
    field.register_forward_hook(lambda _, __, velocity: velocity * factor)
    pairs = zip(
        _compute_derivatives(flow, inputs, inverse),
        _compute_derivatives(reference, inputs, inverse),
        strict=True,
    )
    return torch.stack(
        [(actual - expected).norm() / expected.norm().clamp(min=1) for actual, expected in pairs]
    )


PATHS: dict[str, Callable[[ppfkit.CNF, list[Tensor], bool], Tensor]] = {
    "C++ panels, with repeated contexts": partial(_compute_panel_errors, lambda flow: flow),
    "PyTorch panels": partial(_compute_panel_errors, _use_torch_backend),
    "A custom field": partial(_compute_panel_errors, _wrap_as_custom_field),
    _DERIVATIVES_PATH: _compute_derivative_errors,
}


def measure_errors(path: str, seed: int) -> np.ndarray | None:
    """Return a random flow's value and gradient errors on one of `PATHS`.

    The errors are in multiples of the tolerance, or None after a SolverError.
    """
    flow, inputs, inverse, _ = stress.sample_case(seed)
    if path == _DERIVATIVES_PATH:
        flow.rtol = flow.atol = 1e-5
    try:
        return PATHS[path](flow, inputs, inverse).numpy() / flow.rtol
    except ppfkit.SolverError:
        return None


def main(quick: bool) -> None:
    rows = []
    with create_worker_pool() as pool:
        for path in PATHS:
            flow_count, max_error = 20 if quick else 2000, stress.MAX_ERROR_IN_TOLERANCES
            if path == _DERIVATIVES_PATH:
                flow_count, max_error = flow_count // 10, MAX_DERIVATIVE_ERROR_IN_TOLERANCES
            pending = pool.map(partial(measure_errors, path), range(flow_count))
            results = list(tqdm(pending, path, flow_count))
            rows.append([*stress.summarize_errors(path, results, max_error), f"{max_error:,}"])
    count_header = "Values over the bound", "Gradients over the bound"
    sections = [
        "The flows of [the stress test](stress.md), with weight scales from x0.25 to x6. Errors "
        "are in multiples of the tolerance: median / 99% / maximum. The reference is the direct "
        "method in float64, at a hundredth of the tolerance. Derivatives use the default "
        "tolerance, and are compared in one norm with autograd through every step.",
        format_table(["Path", *stress.ERROR_HEADER, *count_header, "Bound"], rows),
    ]
    publish_page("stress_paths", "Stress test: the other code paths", sections, [], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

"""Time custom fields against the PyTorch solvers, and score matching against a spline flow."""

import copy
import functools
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import ppfkit
from bench.common import cli, custom_fields
from bench.common.reporting import format_speedup, format_table, publish_page
from bench.common.solver_comparison import MAX_MEMORY_BYTES, compute_errors, is_within_bounds
from bench.common.timing import measure_timings
from bench.solvers import TOLERANCES, Workload
from bench.solvers.torch_solvers import make_workload, solve_with_baseline

BASELINES = ("torchdiffeq", "torchdiffeq-adjoint", "torchode", "zuko")
TARGET_SPEEDUPS = {64: 1, 3840: 10, 61_440: 100}  # by point count
_SCORE_MATCHING_POINT_COUNT, _FEATURE_COUNT, _MAX_DERIVATIVE_ERROR = 3840, 64, 1e-2


def _build_solver_workload(field: nn.Module, x: Tensor, solver: str, tolerance: float) -> Workload:
    parameters: list[Tensor] = list(field.parameters())

    def evaluate_dynamics(t: Tensor, state: Tensor) -> Tensor:
        is_grad_enabled = torch.is_grad_enabled()
        with torch.enable_grad():
            z = (
                state[:, 0]
                if state.requires_grad and is_grad_enabled
                else state[:, 0].detach().requires_grad_()
            )
            velocity = field(z, t.to(z.dtype).expand_as(z), None)
            (slope,) = torch.autograd.grad(velocity.sum(), z, create_graph=is_grad_enabled)
        return torch.stack([velocity, slope], 1)

    solve: Callable[[], Any] = functools.partial(
        solve_with_baseline, solver, evaluate_dynamics, parameters, x, tolerance
    )
    if solver == "ppfkit":
        solve = functools.partial(ppfkit.CNF(field=field, rtol=tolerance, atol=tolerance), x)
    return make_workload(solve, parameters, with_gradient=True)


def _find_loosest_tolerance(
    field: nn.Module, x: Tensor, solver: str, reference: list[Any], max_tolerance: float
) -> float | None:
    """Return None if no tolerance meets the error bounds, or if the solver runs out of memory."""
    for tolerance in TOLERANCES[TOLERANCES.index(max_tolerance) :]:
        try:
            workload = _build_solver_workload(field, x, solver, tolerance)
            errors = compute_errors(workload(), reference, with_context=False)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            break
        if is_within_bounds(*errors):
            return tolerance
    return None


def measure_custom_field(name: str, point_counts: list[int]) -> Iterator[list[str]]:
    field = custom_fields.load_trained_field(name)
    tolerances = dict.fromkeys(("ppfkit", *BASELINES), TOLERANCES[0])
    for point_count in point_counts:
        x = custom_fields.sample_target_density(point_count)
        double_field = copy.deepcopy(field).double()
        outputs = _build_solver_workload(double_field, x.double(), "ppfkit", 1e-9)()
        reference = [tensor.detach().numpy() for tensor in outputs]
        # The search resumes from the previous size, as a larger batch allows no looser tolerance.
        tolerances = {
            solver: tolerance
            for solver, previous in tolerances.items()
            if (tolerance := _find_loosest_tolerance(field, x, solver, reference, previous))
        }
        workloads = {
            solver: _build_solver_workload(field, x, solver, tolerance)
            for solver, tolerance in tolerances.items()
        }
        workloads["default"] = _build_solver_workload(field, x, "ppfkit", 1e-5)
        timings = measure_timings(workloads, 3 if point_count > 10_000 else 7)
        best_seconds = min(timings[solver].median for solver in BASELINES if solver in timings)
        row = [
            name,
            f"{point_count:,}",
            format_speedup(best_seconds / timings["ppfkit"].median),
            f"{TARGET_SPEEDUPS[point_count]}x",
            *(str(timings.get(solver, "not run")) for solver in ("ppfkit", "default", *BASELINES)),
        ]
        print(row, tolerances, file=sys.stderr, flush=True)
        yield row
        if point_count > 1000:  # Drop the slow solvers before the next size.
            tolerances = {
                solver: tolerance
                for solver, tolerance in tolerances.items()
                if timings[solver].median <= 1.5 * best_seconds or solver == "zuko"
            }


def _build_score_matching_workload(
    log_density: Callable[[Tensor], Tensor], x: Tensor, model: nn.Module
) -> Workload:
    def run_step() -> tuple[Tensor, ...]:
        points = x.clone().requires_grad_()
        (score,) = torch.autograd.grad(log_density(points).sum(), points, create_graph=True)
        (score_derivative,) = torch.autograd.grad(score.sum(), points, create_graph=True)
        loss = (score_derivative + score**2 / 2).mean()
        return score, score_derivative, *torch.autograd.grad(loss, list(model.parameters()))

    return run_step


def _build_flow_workload(flow: ppfkit.CNF, x: Tensor, tolerance: float) -> Workload:
    flow = copy.deepcopy(flow).to(x.dtype)
    flow.rtol = flow.atol = tolerance

    def compute_log_density(x: Tensor) -> Tensor:
        z, logdet = flow(x)
        return logdet - z * z / 2

    return _build_score_matching_workload(compute_log_density, x, flow)


def _build_head_workload(
    head: ppfkit.FlowHead, history: Tensor, gaps: Tensor, tolerance: float
) -> Workload:
    head = copy.deepcopy(head)
    assert head.flow is not None
    head.flow.rtol = head.flow.atol = tolerance
    return _build_score_matching_workload(lambda gaps: head(history).log_prob(gaps), gaps, head)


def _find_score_matching_tolerance(flow: ppfkit.CNF, x: Tensor) -> float:
    outputs = _build_flow_workload(flow, x.double(), 1e-9)()
    reference = [tensor.detach().numpy() for tensor in outputs]

    def is_accurate(tolerance: float) -> bool:
        workload = _build_flow_workload(flow, x, tolerance)
        errors = compute_errors(workload(), reference, with_context=False)
        return max(errors) < _MAX_DERIVATIVE_ERROR

    return next(filter(is_accurate, TOLERANCES))


def measure_score_matching() -> Iterator[list[str]]:
    import zuko

    torch.manual_seed(0)
    x = custom_fields.sample_target_density(_SCORE_MATCHING_POINT_COUNT)
    history = torch.randn(_SCORE_MATCHING_POINT_COUNT, _FEATURE_COUNT)
    spline, conditional_spline = zuko.flows.NSF(1), zuko.flows.NSF(1, _FEATURE_COUNT)
    for widths in (16, 16, 16), (64, 64, 64):
        flow = custom_fields.train_flow(ppfkit.CNF(widths))
        tolerance = _find_score_matching_tolerance(flow, x)
        head = ppfkit.FlowHead(_FEATURE_COUNT, 8, link="log", flow=flow)
        head.calibrate(x.exp())
        flow_workloads = {
            "ppfkit": _build_flow_workload(flow, x, tolerance),
            "default": _build_flow_workload(flow, x, 1e-5),
            "spline": _build_score_matching_workload(
                lambda x: spline().log_prob(x[:, None]), x, spline
            ),
        }
        head_workloads = {
            "ppfkit": _build_head_workload(head, history, x.exp(), tolerance),
            "default": _build_head_workload(head, history, x.exp(), 1e-5),
            "spline": _build_score_matching_workload(
                lambda gaps: conditional_spline(history).log_prob(gaps.log()[:, None]) - gaps.log(),
                x.exp(),
                conditional_spline,
            ),
        }
        for label, workloads in ("The flow", flow_workloads), ("A head", head_workloads):
            timings = measure_timings(workloads, 7, 0.1)
            speedup = format_speedup(timings["spline"].median / timings["ppfkit"].median)
            yield [label, f"3 x {widths[0]}", speedup, "2x", *map(str, timings.values())]


def main(quick: bool) -> None:
    packages = "torchdiffeq", "torchode", "zuko"
    cli.require_packages(*packages)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    point_counts = list(TARGET_SPEEDUPS)[: 2 if quick else 3]
    ppfkit_header = "Speedup", "Target", "ppfkit", "At its default tolerance"
    field_rows = (
        row
        for name in custom_fields.CUSTOM_FIELDS
        for row in measure_custom_field(name, point_counts)
    )
    sections = [
        "Each time is a median, ± half the range of the rounds.",
        "## Custom fields, with gradient",
        "Every solver calls the same module, and computes dh/dz by autograd. The largest size is "
        "run by zuko, and by the other baselines that were within 1.5 times the fastest at the "
        "previous size and fit in 12 GB.",
        format_table(["Field", "Points", *ppfkit_header, *BASELINES], field_rows),
        f"## A step of score matching on {_SCORE_MATCHING_POINT_COUNT:,} points",
        "The baseline is zuko's `NSF` at its defaults: three splines of eight bins. The heads "
        f"take a history of {_FEATURE_COUNT} features. ppfkit uses the loosest tolerance at which "
        "both derivatives, at every point, and the gradient are within "
        f"{_MAX_DERIVATIVE_ERROR:g}.",
        format_table(
            ["Model", "Trained field", *ppfkit_header, "Splines"], measure_score_matching()
        ),
    ]
    publish_page("any_field", "Custom fields and higher derivatives", sections, packages, quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

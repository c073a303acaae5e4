"""Time the flow and the head on a GPU. Each row is printed when measured, the cheapest first."""

import copy
import importlib.util
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bench.common import cli
from bench.common.fields import FIELD_NAMES, Case, build_task
from bench.common.reporting import format_duration, format_speedup, format_table, publish_page
from bench.common.solver_comparison import SolverComparison
from bench.common.timing import measure_medians
from bench.solvers import PPFKIT_GRAPH
from bench.solvers.torch_solvers import (
    add_synchronization,
    build_flow,
    build_workload_factory,
    capture_cuda_graph,
)
from bench.speed import flow, head_speed

Row = list[Any]
SMALL_POINT_COUNT = 3840
_HEAD_WORKLOAD_COUNT = 2  # The first of head_speed's workloads are log_prob and log_cell_density.


def _measure_synchronized(workloads: dict[str, Callable[[], Any]], device: str) -> list[float]:
    synchronized = {
        name: add_synchronization(workload, device) for name, workload in workloads.items()
    }
    return list(measure_medians(synchronized, 5).values())


def measure_bandwidth(point_count: int, device: str) -> Iterator[Row]:
    z = torch.randn(point_count, device=device)
    for field in FIELD_NAMES:
        cnf = build_flow(build_task(Case(field, 1, device=device))).requires_grad_(False)
        inverse_seconds, copy_seconds = _measure_synchronized(
            {"inverse": partial(cnf.inverse, z), "copy": partial(z.clone().copy_, z)}, device
        )
        # The inverse reads one array and writes two. The copy reads one and writes one.
        bandwidth, copy_bandwidth = 3 * z.nbytes / inverse_seconds, 2 * z.nbytes / copy_seconds
        yield [
            field,
            f"{point_count:,}",
            format_duration(inverse_seconds),
            f"{bandwidth / 1e12:.2f}",
            f"{copy_bandwidth / 1e12:.2f}",
            f"**{bandwidth / copy_bandwidth:.0%}**",
        ]


def _set_sync_debug_mode(mode: str, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_sync_debug_mode(mode)


def profile_launches(cases: list[Case]) -> Iterator[Row]:
    for case in cases:
        workload = build_workload_factory(build_task(case), "ppfkit")(1e-5)
        workload()
        activity = ProfilerActivity.CUDA if case.device == "cuda" else ProfilerActivity.CPU
        with (
            warnings.catch_warnings(record=True) as caught,
            profile(activities=[activity]) as trace,
        ):
            warnings.simplefilter("always")
            _set_sync_debug_mode("warn", case.device)
            workload()
            _set_sync_debug_mode("default", case.device)
        sync_count = sum("called a synchronizing" in str(warning.message) for warning in caught)
        kernels = [event for event in trace.key_averages() if event.device_time_total]
        # Triton kernels have the names of Python functions, and PyTorch's have C++ signatures.
        triton_kernels = [kernel for kernel in kernels if kernel.key.isidentifier()]
        kernel_times = ", ".join(
            f"{event.key.removesuffix('_kernel')} {format_duration(event.device_time_total / 1e6)}"
            for event in triton_kernels
        )
        counts = [sum(kernel.count for kernel in group) for group in (triton_kernels, kernels)]
        yield [*flow.format_case(case), *counts, sync_count, kernel_times]


def measure_head(gap_counts: Iterable[int], device: str) -> Iterator[Row]:
    head = copy.deepcopy(head_speed.load_trained_head()).to(device)
    mixture = head_speed.LogNormalMixture(64).to(device)
    for gap_count in gap_counts:
        history, gaps = (t.detach().to(device) for t in head_speed.sample_inputs(gap_count))
        head_workloads = head_speed.build_head_workloads(head, history.requires_grad_(), gaps)
        baseline = head_speed.add_backward(partial(mixture, history, gaps), mixture, history)
        for label, workload in itertools.islice(head_workloads.items(), _HEAD_WORKLOAD_COUNT):
            workloads = {
                "ppfkit": workload,
                "baseline": baseline,
                "ppfkit graph": capture_cuda_graph(workload, device),
                "baseline graph": capture_cuda_graph(baseline, device),
            }
            medians = _measure_synchronized(workloads, device)
            row: Row = [label, f"{gap_count:,}"]
            for seconds, baseline_seconds in medians[:2], medians[2:]:
                speedup = format_speedup(baseline_seconds / seconds)
                row += format_duration(seconds), format_duration(baseline_seconds), speedup
            yield row


def build_speedup_rows(results: flow.Results) -> Iterator[Row]:
    for case, by_solver in results.items():
        baseline = by_solver["diffrax"]
        row: Row = [*flow.format_case(case), flow.format_result(baseline)]
        for result in by_solver["ppfkit"], by_solver[PPFKIT_GRAPH]:
            row += flow.format_result(result), format_speedup(baseline.seconds / result.seconds)
        shared_target = "10x" if case.point_count <= SMALL_POINT_COUNT else "100x"
        yield [*row, "3x" if case.with_context else shared_target]


def _build_section(title: str, header: list[str], rows: Iterable[Row]) -> str:
    """Print each row as it is produced, so that a run that times out still reports it."""
    print(title, header, flush=True)
    printed_rows = []
    for row in rows:
        print(row, flush=True)
        printed_rows.append(row)
    return f"## {title}\n\n{format_table(header, printed_rows)}"


def main(quick: bool, rehearse: bool) -> None:
    if not (rehearse or torch.cuda.is_available()):
        sys.exit("This benchmark needs a GPU, and PyTorch detects none. --rehearse uses the CPU.")
    device = "cpu" if rehearse else "cuda"
    baselines = ["diffrax"] if importlib.util.find_spec("diffrax") else []
    point_counts = [64 if rehearse else SMALL_POINT_COUNT]
    if not (quick or rehearse):
        point_counts.append(1_000_000)
    cases = [
        Case(field, point_count, with_context, device=device)
        for point_count in point_counts
        for with_context in (False, True)
        for field in FIELD_NAMES
    ]
    launch_header = "Triton launches", "All launches", "Synchronizations", "Kernel times"
    eager_header = "ppfkit", "Mixture", "Speedup"
    graph_header = "ppfkit in a graph", "Mixture in a graph", "Speedup"
    sections = [
        _build_section(
            "One call at the default tolerance",
            [*flow.CASE_HEADER, *launch_header],
            profile_launches(cases),
        ),
        _build_section(
            "The inverse against the GPU's memory bandwidth",
            ["Field", "Points", "Time", "TB/s", "Copy, TB/s", "Fraction of the roofline"],
            measure_bandwidth(100 * point_counts[-1], device),
        ),
        _build_section(
            "The default head against the density of 64 log-normals",
            ["Call", "Gaps", *eager_header, *graph_header],
            measure_head(point_counts, device),
        ),
    ]
    if baselines:
        comparison = SolverComparison(["ppfkit", PPFKIT_GRAPH, *baselines], round_count=3)
        results = flow.measure_cases(cases, comparison)
        comparison.close()
        header = [*flow.CASE_HEADER, "diffrax", "ppfkit", "Speedup", "In a graph", "Speedup"]
        rows = build_speedup_rows(results)
        sections.insert(0, _build_section("Against diffrax", [*header, "Target"], rows))
        sections += flow.build_error_sections(results)
    publish_page("gpu", "The flow on a GPU", sections, ["triton", *baselines], quick or rehearse)


if __name__ == "__main__":
    parser = cli.build_parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="test this script on the CPU")
    main(**vars(parser.parse_args()))

"""Measure the CPU kernels against the machine's roofline: overhead, FLOP/s, threads and memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from bench.common import cli
from bench.common.fields import FIELD_NAMES, Case, build_task, make_scaled_flow
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_duration, format_number, format_table, publish_page
from bench.common.timing import RATIO_HEADER, measure_medians, measure_ratio_row, measure_timings
from bench.solvers import Workload
from bench.solvers.torch_solvers import build_flow, build_workload_factory, make_workload
from ppfkit.flow.backends import cpp

Row = list[Any]
_BEST_INSTRUCTION_SET = cpp.INSTRUCTION_SETS[0]
_MATMUL_SCRIPT = """
import numpy, torch
from bench.common.timing import measure_round
a = torch.randn({row_count}, {width}, dtype={dtype})
b = torch.randn({width}, {width}, dtype={dtype})
c = a @ b
matmuls = lambda: torch.mm(a, b, out=c), lambda: numpy.matmul(a.numpy(), b.numpy(), out=c.numpy())
seconds = min(measure_round(matmul, 0.3) for matmul in matmuls for _ in range(2))
print(2 * {row_count} * {width} ** 2 / seconds)
"""
_MEMORY_SCRIPT = """
import torch
from bench.common.fields import make_scaled_flow
from bench.common.processes import get_peak_memory_mb
flow, x = make_scaled_flow(3, context={width}), 1.5 * torch.randn(1_000_000)
context = torch.randn(len(x), {width}, requires_grad=True) if {width} else None
sum(flow(x[:99], None if context is None else context[:99].detach())).sum().backward()
initial_peak = get_peak_memory_mb()
z, logdet = flow(x, context)
(0.5 * z * z - logdet).sum().backward()
print(get_peak_memory_mb() - initial_peak - (context.nbytes / 1e6 if {width} else 0))
"""


@torch.library.custom_op("ppfkit_bench::empty", mutates_args=())
def run_empty_op(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


@functools.cache
def measure_matmul_flops(width: int, dtype: torch.dtype, limit_to_avx2: bool) -> float:
    """Return the FLOP/s of the faster of PyTorch's and NumPy's matrix multiplications."""
    avx2_variables = {
        "OPENBLAS_CORETYPE": "Haswell",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENBLAS_L2_SIZE": None,
    }
    variables = avx2_variables if limit_to_avx2 else dict.fromkeys(avx2_variables)
    code = _MATMUL_SCRIPT.format(row_count=2048, width=width, dtype=dtype)
    return run_in_subprocess(code, **variables)


def measure_overheads() -> Iterator[Row]:
    flow = build_flow(build_task(Case("trained", 1)))
    point, batch = torch.randn(1), torch.randn(4_000_000)
    with torch.no_grad():
        label = "One point, against an empty custom op"
        yield measure_ratio_row(label, lambda: flow(point), lambda: run_empty_op(point), "4")
        for field in FIELD_NAMES:
            inverse = functools.partial(build_flow(build_task(Case(field, 1))).inverse, batch)
            label = f"Inverse of 4 million points, {field}, against `randn`"
            yield measure_ratio_row(label, inverse, lambda: torch.randn(len(batch)), "2")


class DirectForward:
    """A forward call of the direct kernel on 3,840 points. `options` are passed to `CNF`."""

    def __init__(
        self,
        instruction_set: str = _BEST_INSTRUCTION_SET,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        self.instruction_set = instruction_set
        self.flow = make_scaled_flow(3, method="direct", **options).to(dtype)
        self.context = torch.randn(3840, self.flow.context) if self.flow.context else None
        self.x = 1.5 * torch.randn(3840, dtype=dtype)

    @torch.no_grad()
    def __call__(self) -> None:
        cpp.instruction_set = self.instruction_set
        self.flow(self.x, self.context)
        cpp.instruction_set = _BEST_INSTRUCTION_SET

    @torch.no_grad()
    def count_useful_flops(self) -> int:
        """Count only the layers' matrix products, for the value and the tangent."""
        layer_shapes = itertools.pairwise((1, *self.flow.hidden, 1))
        evaluation_count = int((6 * self.flow.solve(self.x, self.context).steps + 1).sum())
        return 4 * sum(inputs * outputs for inputs, outputs in layer_shapes) * evaluation_count


def measure_throughput(quick: bool) -> Iterator[Row]:
    option_sets: list[dict[str, Any]] = [
        {"context": 64},
        *[{"instruction_set": "avx2"}] * ("avx2" in cpp.INSTRUCTION_SETS[1:]),
        {"dtype": torch.float64},
        {"activation": "softplus"},
        *({"hidden": (width,) * 3} for width in (32, 50, 128)),
    ]
    variants = {"default": DirectForward()}
    for options in [] if quick else option_sets:
        label = ", ".join(f"{key} {value}" for key, value in options.items())
        variants[label] = DirectForward(**options)
    for label, timing in measure_timings(variants, 5 if quick else 25, round_seconds=0.2).items():
        variant = variants[label]
        flops = variant.count_useful_flops() / timing.median
        limit_to_avx2 = variant.instruction_set != _BEST_INSTRUCTION_SET
        rooflines = [
            measure_matmul_flops(width, variant.x.dtype, limit_to_avx2)
            for width in (2048, variant.flow.hidden[0])
        ]
        cells = (f"{format_number(peak / 1e9)} (**{flops / peak:.0%}**)" for peak in rooflines)
        yield [label, str(timing), format_number(flops / 1e9), *cells]


def _run_with_threads(thread_count: int, workload: Workload) -> None:
    torch.set_num_threads(thread_count)
    workload()


def measure_thread_scaling() -> Iterator[Row]:
    initial_thread_count = torch.get_num_threads()
    for with_gradient in False, True:
        task = build_task(Case("rough", 3840, with_gradient=with_gradient))
        workload = build_workload_factory(task, "ppfkit", method="direct")(1e-5)
        serial, parallel = measure_medians(
            {str(count): functools.partial(_run_with_threads, count, workload) for count in (1, 2)}
        ).values()
        yield [
            "with gradient" if with_gradient else "forward",
            format_duration(serial),
            format_duration(parallel),
            f"**{serial / parallel:.2f}x**",
        ]
    torch.set_num_threads(initial_thread_count)


def _measure_auto_ratio(weight_scale: float, x: torch.Tensor, with_gradient: bool) -> float:
    """Return the time of method="auto" divided by that of the faster explicit method."""
    workloads = {}
    for method in "auto", "direct", "panels":
        flow = make_scaled_flow(weight_scale, method=method)
        solve = functools.partial(flow, x)
        workloads[method] = make_workload(solve, list(flow.parameters()), with_gradient)
    medians = measure_medians(workloads, 3, 0.01)
    return medians["auto"] / min(medians["direct"], medians["panels"])


def measure_method_selection(quick: bool) -> Iterator[Row]:
    samplers = {
        "normal": lambda count: 1.5 * torch.randn(count),
        "Cauchy": lambda count: torch.empty(count).cauchy_(),
        "one tight cluster": lambda count: 0.3 + 1e-4 * torch.randn(count),
        "uniform on ±100": lambda count: 200 * torch.rand(count) - 100,
    }
    for weight_scale in (5,) if quick else (1, 3, 5):
        for label, sample_points in samplers.items():
            row: Row = [f"x{weight_scale}", label]
            for point_count in (64, 512) if quick else (20, 32, 64, 128, 512, 3840):
                x = sample_points(point_count)
                ratios = (
                    _measure_auto_ratio(weight_scale, x, with_gradient)
                    for with_gradient in (False, True)
                )
                row.append(f"{max(ratios):.2f}")
            yield row


def measure_memory() -> Iterator[Row]:
    for width, label in (0, "Shared"), (64, "With context, excluding it and its gradient"):
        megabytes = run_in_subprocess(_MEMORY_SCRIPT.format(width=width))
        yield [label, f"**{format_number(megabytes)} MB**"]


def main(quick: bool) -> None:
    size_header = ["64", "512"] if quick else ["20 points", "32", "64", "128", "512", "3,840"]
    roofline_header = "Roofline: large matmul, GFLOP/s", "Roofline: matmul of its width, GFLOP/s"
    sections = [
        "## Overheads, at the default tolerance",
        format_table(RATIO_HEADER, measure_overheads()),
        "## The direct kernel: forward, 3,840 points, rough field",
        format_table(
            ["Variant", "Time", "Useful GFLOP/s", *roofline_header], measure_throughput(quick)
        ),
        "## Threads: direct method, 3,840 points",
        format_table(
            ["Workload", "One thread", "Two threads", "Speedup"], measure_thread_scaling()
        ),
        "## `auto` relative to the faster method: the worse of forward and with gradient",
        format_table(["Weight scale", "Input", *size_header], measure_method_selection(quick)),
    ]
    if not quick:
        sections += [
            "## Peak extra memory: gradient on a million points, rough field",
            format_table(["Flow", "Memory"], measure_memory()),
        ]
    publish_page("kernel", "The CPU kernels against the roofline", sections, ["numpy"], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

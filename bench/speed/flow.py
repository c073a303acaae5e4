"""Time the flow on a CPU against every baseline solver, at equal achieved error."""

import math
import sys
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from bench.common import RESULTS_DIRECTORY, cli
from bench.common.fields import FIELD_NAMES, Case
from bench.common.reporting import format_duration, format_speedup, format_table, publish_page
from bench.common.solver_comparison import SolverComparison, SolverResult
from bench.solvers import PPFKIT_DEFAULT, PPFKIT_GRAPH, RK4_TABLE, SOLVERS

Results = dict[Case, dict[str, SolverResult]]
BASELINE_PACKAGES = ("jax", "diffrax", "torchdiffeq", "torchode", "zuko")
CPU_SOLVERS = [name for name in SOLVERS if name != PPFKIT_GRAPH]
CASE_HEADER = ("Workload", "Field", "Points")


def format_case(case: Case) -> list[str]:
    """Return the cells of `CASE_HEADER`."""
    conditioning = "context" if case.with_context else "shared"
    direction = "with gradient" if case.with_gradient else "forward"
    return [f"{conditioning}, {direction}", case.field, f"{case.point_count:,}"]


def format_result(result: SolverResult) -> str:
    return result.skip_reason or format_duration(result.seconds)


def measure_cases(cases: Iterable[Case], comparison: SolverComparison) -> Results:
    results = {}
    for case in cases:
        results[case] = comparison.measure_case(case)
        cells = {name: format_result(result) for name, result in results[case].items()}
        print(case, cells, file=sys.stderr, flush=True)
    return results


def _build_summary_table(results: Results, solver_names: Sequence[str]) -> str:
    baselines = [name for name in solver_names if SOLVERS[name].is_baseline]
    columns, rows = ["ppfkit", *baselines], []
    for case, by_solver in results.items():
        speedup = min(by_solver[name].seconds for name in baselines) / by_solver["ppfkit"].seconds
        speedup_cell = format_speedup(speedup) if speedup < math.inf else ""
        times = (format_result(by_solver[name]) for name in columns)
        rows.append([*format_case(case), speedup_cell, *times])
    return format_table([*CASE_HEADER, "Speedup over the fastest baseline", *columns], rows)


def build_error_sections(results: Results) -> list[str]:
    rows = [
        [
            *format_case(case),
            name + f" {result.variant}" * (len(SOLVERS[name].variants) > 1),
            f"{result.setting:g}",
            f"{result.value_error:.1e}",
            f"{result.gradient_error:.1e}" if case.with_gradient else "",
            format_duration(result.first_call_seconds),
        ]
        for case, by_solver in results.items()
        for name, result in by_solver.items()
        if not result.skip_reason
    ]
    header = ["Solver", "Tolerance or steps", "Value error", "Gradient error", "First call"]
    return ["## Settings and achieved errors", format_table([*CASE_HEADER, *header], rows)]


def _build_default_and_table_sections(results: Results) -> list[str]:
    def format_cell(by_solver: dict[str, SolverResult], name: str) -> str:
        if name not in by_solver:
            return ""
        result = by_solver[name]
        if result.skip_reason:
            return result.skip_reason
        speedup = format_speedup(result.seconds / by_solver["ppfkit"].seconds)
        return f"{format_duration(result.seconds)} ({speedup})"

    rows = [
        [
            *format_case(case),
            format_duration(by_solver["ppfkit"].seconds),
            format_cell(by_solver, PPFKIT_DEFAULT),
            format_cell(by_solver, RK4_TABLE),
        ]
        for case, by_solver in results.items()
    ]
    return [
        "## The default tolerance, and an interpolation table in JAX",
        "The default of 1e-5 is more accurate than the error bounds require. The table uses "
        "ppfkit's approach: it solves a grid in JAX and interpolates. Its size and step count are "
        "tuned beforehand.",
        format_table([*CASE_HEADER, "ppfkit", PPFKIT_DEFAULT, RK4_TABLE], rows),
    ]


def _save_plot(
    name: str, x_label: str, y_label: str, subplots: dict[str, dict[str, list[tuple[float, float]]]]
) -> str:
    """Save a log-log plot of each solver's curve under each title, and return its Markdown."""
    figure = Figure(figsize=(5 * len(subplots), 3.8), dpi=100, layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(subplots), sharey=True), subplots.items(), strict=True
    ):
        for solver, points in curves.items():
            width = 2.5 if solver == "ppfkit" else 1
            color = f"C{CPU_SOLVERS.index(solver)}"
            axes.loglog(*zip(*points, strict=True), ".-", c=color, label=solver, linewidth=width)
        axes.set(title=title, xlabel=x_label)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel(y_label)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(RESULTS_DIRECTORY / f"{name}.png")
    return f"![{y_label} against {x_label}]({name}.png)"


def _build_plot_sections(results: Results, comparison: SolverComparison) -> list[str]:
    size_subplots, error_subplots = {}, {}
    for field in FIELD_NAMES:
        title = f"Shared flow with gradient, {field} field"
        results_by_size = {
            case.point_count: by_solver
            for case, by_solver in results.items()
            if case == Case(field, case.point_count)
        }
        size_subplots[title] = {
            name: [
                (float(point_count), by_solver[name].seconds)
                for point_count, by_solver in results_by_size.items()
                if name in by_solver and not by_solver[name].skip_reason
            ]
            for name in CPU_SOLVERS
            if len(SOLVERS[name].settings) > 1
        }
        error_subplots[title] = {
            name: [(result.seconds, result.value_error) for result in curve]
            for name, curve in comparison.sweep_settings(Case(field, 3840)).items()
        }
    return [
        _save_plot("time_against_size", "points", "seconds", size_subplots),
        _save_plot(
            "error_against_time", "seconds for 3,840 points", "largest error", error_subplots
        ),
    ]


def main(quick: bool) -> None:
    cli.require_packages(*BASELINE_PACKAGES)
    solver_names = ["ppfkit", "RK4 (jit)", "torchdiffeq"] if quick else CPU_SOLVERS
    point_counts = (3840,) if quick else (1, 64, 3840, 61_440, 4_000_000)
    cases = [Case(field, point_count) for field in FIELD_NAMES for point_count in point_counts]
    if not quick:
        cases += [
            Case(field, 3840, with_context=True, with_gradient=with_gradient)
            for with_gradient in (False, True)
            for field in FIELD_NAMES
        ]
    comparison = SolverComparison(solver_names, round_count=3 if quick else 5)
    results = measure_cases(cases, comparison)
    sections = [_build_summary_table(results, solver_names)]
    if not quick:
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        sections += _build_plot_sections(results, comparison)
        sections += _build_default_and_table_sections(results)
    comparison.close()
    sections += build_error_sections(results)
    publish_page("flow", "The flow on a CPU", sections, BASELINE_PACKAGES, quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

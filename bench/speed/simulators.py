"""Time the simulators against tick, hawkesbook and HawkesPyLib, on the same processes."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ppfkit
from bench.common import cli
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_duration, format_speedup, format_table, publish_page

with cli.exit_on_missing_package():
    import hawkesbook
    from HawkesPyLib.simulation import ExpHawkesProcessSimulation
    from tick.base import TimeFunction
    from tick.hawkes import SimuHawkesExpKernels, SimuInhomogeneousPoisson

Workloads = dict[str, Callable[[], int]]  # Each returns the number of events that it sampled.
HAWKES_PARAMETERS = np.array([1.0, 0.8, 1.0])  # mu, alpha, beta
POISSON_RATE = ppfkit.Bumps([14, 18, 13, 17, 10, 13], [3, 6, 9, 12, 15, 18], 5)
_STARTUP_SCRIPT = """
import time; start = time.perf_counter()
import ppfkit; ppfkit.Hawkes().sample(1, 60); print(time.perf_counter() - start)
"""
_MEMORY_SCRIPT = """
import ppfkit
from bench.common.processes import get_peak_memory_mb
process = ppfkit.Hawkes([1, 1], [[0.4, 0.4], [0.4, 0.4]])
process.sample(1, 9)
initial_peak, events = get_peak_memory_mb(), process.sample(200, t_end=10_000)
print((get_peak_memory_mb() - initial_peak) * 1e6 / (events.times.nbytes + events.marks.nbytes))
"""


def _build_ppfkit_workloads(process: ppfkit.Hawkes, *counts: int, **options: Any) -> Workloads:
    return {
        "ppfkit": lambda: len(process.sample(*counts, **options).times),
        "ppfkit on one thread": lambda: len(process.sample(*counts, threads=1, **options).times),
    }


def _sample_with_tick(simulation: Any, sequence_count: int) -> list[list[np.ndarray]]:
    """Return the event times of each sequence and dimension."""
    sequences = []
    for _ in range(sequence_count):
        simulation.reset()
        simulation.simulate()
        sequences.append(simulation.timestamps)
    return sequences


def _build_tick_workload(simulation: Any, sequence_count: int = 1) -> Callable[[], int]:
    return lambda: sum(
        len(times)
        for sequence in _sample_with_tick(simulation, sequence_count)
        for times in sequence
    )


def _build_tick_hawkes(mu: Any, alpha: Any, beta: float, **options: float) -> Any:
    return SimuHawkesExpKernels(
        np.atleast_2d(alpha) / beta, beta, np.atleast_1d(mu), verbose=False, **options
    )


def build_univariate_workloads(sequence_count: int, length: int) -> Workloads:
    end_time = length / 5 + 4  # The expected event count by this time is about `length`.
    process = ppfkit.Hawkes(*HAWKES_PARAMETERS)
    pylib_simulation = ExpHawkesProcessSimulation(1.0, 0.8, 1.0)
    tick_simulation = _build_tick_hawkes(*HAWKES_PARAMETERS, max_jumps=length)
    seeds = itertools.count(1)  # HawkesPyLib 0.3 fails without a seed.

    def build_workload(sample_sequence: Callable[[], np.ndarray]) -> Callable[[], int]:
        return lambda: sum(len(sample_sequence()) for _ in range(sequence_count))

    return {
        **_build_ppfkit_workloads(process, sequence_count, length),
        "tick": _build_tick_workload(tick_simulation, sequence_count),
        "hawkesbook thinning": build_workload(
            lambda: hawkesbook.exp_simulate_by_thinning(HAWKES_PARAMETERS, end_time)
        ),
        "hawkesbook composition": build_workload(
            lambda: hawkesbook.exp_simulate_by_composition(HAWKES_PARAMETERS, length)
        ),
        "HawkesPyLib": build_workload(lambda: pylib_simulation.simulate(end_time, next(seeds))),
    }


def build_multivariate_workloads() -> Workloads:
    mu, alpha = np.full(16, 0.1), np.random.default_rng(0).uniform(0, 0.2, (16, 16))
    process = ppfkit.Hawkes(mu, alpha, 2.0)
    return {
        **_build_ppfkit_workloads(process, 1, t_end=10_000),
        "tick": _build_tick_workload(_build_tick_hawkes(mu, alpha, 2.0, end_time=10_000)),
        "hawkesbook thinning": lambda: len(
            hawkesbook.mutual_exp_simulate_by_thinning((mu, alpha.T, np.full(16, 2.0)), 1000)
        ),
    }


def build_poisson_workloads(sequence_count: int) -> Workloads:
    grid, process = np.linspace(0, 30, 301), ppfkit.Poisson(POISSON_RATE)
    intensity = TimeFunction((grid, POISSON_RATE(grid)))
    tick_simulation = SimuInhomogeneousPoisson([intensity], end_time=30, verbose=False)
    return {
        **_build_ppfkit_workloads(process, sequence_count, t_end=30),
        "tick": _build_tick_workload(tick_simulation, sequence_count),
    }


def _measure_row(label: str, workloads: Workloads, round_count: int) -> list[str]:
    """Compare the median seconds per event, after one warm-up round."""
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count + 1):
        for name, workload in workloads.items():
            start, event_count = time.perf_counter(), workload()
            durations[name].append((time.perf_counter() - start) / event_count)
    medians = {name: float(np.median(seconds[1:])) for name, seconds in durations.items()}
    parallel, serial = medians.pop("ppfkit"), medians.pop("ppfkit on one thread")
    speedups = (format_speedup(min(medians.values()) / seconds) for seconds in (parallel, serial))
    baselines = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in medians.items())
    return [label, format_duration(parallel), *speedups, baselines]


def compare_mean_counts() -> list[list[Any]]:
    mu, alpha, sequence_count = [0.5, 0.1], [[0.2, 1.1], [0.9, 0.0]], 5000
    events = ppfkit.Hawkes(mu, alpha, 2.5).sample(sequence_count, t_end=20, seed=0)
    bins = 2 * events.sequence_indices + events.marks
    ppfkit_counts = np.bincount(bins, minlength=2 * sequence_count).reshape(-1, 2)
    simulation = _build_tick_hawkes(mu, alpha, 2.5, end_time=20, seed=1)
    sequences = _sample_with_tick(simulation, sequence_count)
    tick_counts = np.array([list(map(len, sequence)) for sequence in sequences])

    def format_mean(counts: np.ndarray) -> str:
        return f"{counts.mean():.2f} ± {counts.std() / sequence_count**0.5:.2f}"

    return [[i, format_mean(ppfkit_counts[:, i]), format_mean(tick_counts[:, i])] for i in (0, 1)]


def main(quick: bool) -> None:
    length, sequence_count, round_count = (100_000, 2000, 2) if quick else (1_000_000, 20_000, 7)
    poisson_label = f"The paper's inhomogeneous Poisson process, {sequence_count:,} sequences"
    cases = {
        f"One sequence of {length:,} events": build_univariate_workloads(1, length),
        f"{sequence_count:,} sequences of 60 events": build_univariate_workloads(
            sequence_count, 60
        ),
        "16 dimensions, one shared decay": build_multivariate_workloads(),
        poisson_label: build_poisson_workloads(sequence_count),
    }
    sections = [
        "The baselines sample one sequence at a time on one thread. ppfkit samples sequences in "
        "parallel.",
        format_table(
            ["Workload", "ppfkit, per event", "Speedup", "Speedup on one thread", "Baselines"],
            [_measure_row(*case, round_count) for case in cases.items()],
        ),
        "In a new process, importing ppfkit and sampling once takes "
        f"{format_duration(run_in_subprocess(_STARTUP_SCRIPT))}. Peak memory on 20 million events "
        f"is {run_in_subprocess(_MEMORY_SCRIPT):.2f} times the result's size.",
        "## Mean counts of an asymmetric process with decay 2.5",
        format_table(["Dimension", "ppfkit", "tick"], compare_mean_counts()),
    ]
    packages = "numba", "tick", "hawkesbook", "HawkesPyLib"
    publish_page("simulators", "The simulators", sections, packages, quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

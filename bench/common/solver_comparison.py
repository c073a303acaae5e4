"""Timing of ODE solvers at equal achieved error, each in a separate worker process."""

import importlib
import math
import os
import resource
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from bench.common.fields import Case, build_task, compute_reference
from bench.common.processes import create_worker
from bench.common.timing import measure_round
from bench.solvers import SOLVERS, Solver, Workload

MAX_VALUE_ERROR, MAX_GRADIENT_ERROR = 1e-4, 1e-3
MAX_MEMORY_BYTES = 12 << 30
TIMEOUT_SECONDS = 5.0  # A baseline is skipped if one call is predicted to take longer.
MAX_CONCURRENT_POINTS = 10_000  # Larger cases prepare one solver at a time, to limit memory.
_prepared_workload: list[Workload] = []  # In a worker process, holds the one workload to time.


class SolverResult(NamedTuple):
    seconds: float = math.inf
    variant: str = ""
    setting: float = math.nan  # a tolerance or a step count
    value_error: float = math.nan
    gradient_error: float = math.nan
    first_call_seconds: float = math.nan  # includes compilation
    skip_reason: str = ""


def compute_errors(
    actual: Sequence[Any], reference: list[np.ndarray], with_context: bool
) -> tuple[float, float]:
    """Return the value error and the gradient error of a workload's outputs.

    The value error is the maximum over z and logdet, and is relative where they exceed 1. The
    gradient error is relative in one norm over all parameters. With context, it is the larger of
    that and the relative error of the context's gradient, which is the last output.
    """
    arrays = [
        output.detach()[: len(expected)].cpu().numpy()
        if isinstance(output, torch.Tensor)
        else np.asarray(output)[: len(expected)]
        for output, expected in zip(actual, reference, strict=True)
    ]
    value_error = np.max(
        [np.abs(arrays[i] - reference[i]) / np.maximum(np.abs(reference[i]), 1) for i in (0, 1)]
    )
    groups = [slice(2, -1), slice(-1, None)] if with_context else [slice(2, None)]
    gradient_errors = [0.0]
    for group in groups if len(reference) > 2 else ():
        gradient, expected = (
            np.concatenate([array.ravel() for array in outputs[group]])
            for outputs in (arrays, reference)
        )
        error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
        gradient_errors.append(float(error))
    return float(value_error), float(np.max(gradient_errors))


def is_within_bounds(value_error: float, gradient_error: float) -> bool:
    return value_error < MAX_VALUE_ERROR and gradient_error < MAX_GRADIENT_ERROR


def _prepare_workload(
    solver: Solver, variant: str, case: Case, reference: list[np.ndarray], settings: Sequence[float]
) -> SolverResult:
    """In a worker, prepare the first of `settings` that meets the error bounds.

    A single setting is accepted whatever its error.
    """
    if case.device == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    _prepared_workload.clear()
    module = importlib.import_module(f"bench.solvers.{solver.module}")
    build_workload = module.build_workload_factory(build_task(case), variant)
    first_call_seconds = 0.0
    for setting in settings:
        start, workload = time.perf_counter(), build_workload(setting)
        try:
            errors = compute_errors(workload(), reference, case.with_context)
        except (MemoryError, RuntimeError) as error:
            if "memory" not in repr(error).lower():
                raise
            errors = None
        torch.cuda.empty_cache()
        if errors is None:
            return SolverResult(skip_reason="out of memory")
        seconds = time.perf_counter() - start
        first_call_seconds = first_call_seconds or seconds
        if len(settings) == 1 or is_within_bounds(*errors):
            _prepared_workload.append(workload)
            return SolverResult(seconds, variant, setting, *errors, first_call_seconds)
        # Two durations are inflated, so they never time out: the first call's, which compiles,
        # and a small case's, which all solvers prepare concurrently.
        is_representative = setting != settings[0] and case.point_count > MAX_CONCURRENT_POINTS
        if is_representative and seconds > 4 * TIMEOUT_SECONDS:
            return SolverResult(skip_reason="too slow to run")
    return SolverResult(skip_reason="error bounds not met")


def _measure_prepared_workload() -> float:
    seconds = measure_round(_prepared_workload[0])
    torch.cuda.empty_cache()  # The other workers share the GPU.
    time.sleep(0.02)  # Let this process's threads stop spin-waiting before the next worker runs.
    return seconds


def _start_worker(name: str, variant: str) -> ProcessPoolExecutor:
    variables = {}
    if SOLVERS[name].module == "jax_solvers" and "plain" not in variant:
        # Make malloc retain freed memory. That avoids page faults in XLA, but can slow small calls.
        variables = {
            "MALLOC_MMAP_THRESHOLD_": str(1 << 31),
            "MALLOC_TRIM_THRESHOLD_": str(1 << 31),
            "MALLOC_ARENA_MAX": "1",
        }
    with mock.patch.dict(os.environ, variables):
        worker = create_worker()
        worker.submit(int)  # Start the process while the variables are set.
    return worker


class SolverComparison:
    """A worker process for each variant of each solver.

    Run cases that differ only in `point_count` in increasing order: the search for a solver's
    setting resumes from its setting at the previous size.
    """

    def __init__(self, solver_names: Sequence[str], round_count: int) -> None:
        self.round_count = round_count
        self.workers = {
            (name, variant): _start_worker(name, variant)
            for name in solver_names
            for variant in SOLVERS[name].variants
        }
        # Maps (the case with point_count=0, solver name, variant) to (point count, result).
        self.previous_results: dict[tuple[Case, str, str], tuple[int, SolverResult]] = {}

    def _select_settings(self, case: Case, name: str, variant: str) -> Sequence[float]:
        """Return the settings to search, or none if the solver is to be skipped."""
        solver, series = SOLVERS[name], case._replace(point_count=0)
        previous_count, previous = self.previous_results.get((series, name, variant), (0, None))
        if previous is None or previous_count < 1000:
            return solver.settings
        # A GPU is mostly idle at the previous size, so its time grows more slowly than the size.
        growth = case.point_count / previous_count / (100 if case.device == "cuda" else 1)
        best_baseline_seconds = min(
            result.seconds
            for (other_series, other_name, _), (_, result) in self.previous_results.items()
            if other_series == series and SOLVERS[other_name].is_baseline
        )
        timeout = TIMEOUT_SECONDS if previous.seconds < 3 * best_baseline_seconds else 1
        if previous.skip_reason or (solver.is_baseline and previous.seconds * growth > timeout):
            return ()
        return solver.settings[solver.settings.index(previous.setting) :]

    def _prepare_solvers(self, case: Case) -> dict[tuple[str, str], SolverResult]:
        reference, jobs, results = compute_reference(case), {}, {}
        for (name, variant), worker in self.workers.items():
            solver = SOLVERS[name]
            if solver.needs_shared_flow and (case.with_context or case.point_count < 1000):
                continue
            settings = self._select_settings(case, name, variant)
            job = jobs[name, variant] = (
                worker.submit(_prepare_workload, solver, variant, case, reference, settings)
                if settings
                else None
            )
            if job and case.point_count > MAX_CONCURRENT_POINTS:
                job.exception()  # Wait for the job without raising its error.
        for key, job in jobs.items():
            try:
                results[key] = job.result() if job else SolverResult(skip_reason="too slow to run")
            except BrokenProcessPool:  # Some allocators abort at the memory limit.
                results[key] = SolverResult(skip_reason="out of memory")
                self.workers[key] = _start_worker(*key)
        return results

    def measure_case(self, case: Case) -> dict[str, SolverResult]:
        """Return the result of each solver's fastest variant."""
        results = self._prepare_solvers(case)
        durations: dict[tuple[str, str], list[float]] = {
            key: [] for key, result in results.items() if not result.skip_reason
        }
        for round_index in range(self.round_count):
            for key, seconds in durations.items():
                if round_index < 3 or seconds[0] < 0.3:  # Slow solvers get three rounds.
                    seconds.append(self.workers[key].submit(_measure_prepared_workload).result())
        series = case._replace(point_count=0)
        fastest: dict[str, SolverResult] = {}
        for (name, variant), result in results.items():
            if (name, variant) in durations:
                result = result._replace(seconds=statistics.median(durations[name, variant]))
            self.previous_results[series, name, variant] = case.point_count, result
            if name not in fastest or result.seconds < fastest[name].seconds:
                fastest[name] = result
        if case.point_count > MAX_CONCURRENT_POINTS and case.device == "cpu":
            # Restart the workers to release the memory that their allocators retain.
            self.close()
            self.workers = {key: _start_worker(*key) for key in self.workers}
        return fastest

    def sweep_settings(self, case: Case) -> dict[str, list[SolverResult]]:
        """Measure error and time at every second setting of each solver's first variant."""
        reference = compute_reference(case)
        curves: dict[str, list[SolverResult]] = {}
        for (name, variant), worker in self.workers.items():
            solver = SOLVERS[name]
            if name in curves or solver.needs_shared_flow or len(solver.settings) == 1:
                continue
            curves[name] = []
            for setting in solver.settings[::2]:
                result = worker.submit(
                    _prepare_workload, solver, variant, case, reference, [setting]
                ).result()
                seconds = worker.submit(_measure_prepared_workload).result()
                curves[name].append(result._replace(seconds=seconds))
                if result.value_error < 5e-6 or seconds > 1:
                    break
        return curves

    def close(self) -> None:
        for worker in self.workers.values():
            worker.shutdown()

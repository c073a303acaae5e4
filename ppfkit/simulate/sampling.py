"""Runs the sampling kernels on chunks of sequences, in a thread pool."""

import itertools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ppfkit.data.events import compute_offsets

from . import kernels
from .kernels import Arrivals, Envelope, Excitation, SamplingTask
from .rates import Bumps, Constant, Rate, RateFunction

_NO_ARRIVALS = Arrivals(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64))
# With no end time, a rate function that rejects this many candidates is assumed to have vanished.
_MAX_CONSECUTIVE_REJECTIONS = 1 << 22
_MIN_EVENTS_FOR_THREADS = 50_000


def _build_envelope(rates: Sequence[Rate]) -> Envelope:
    edges = np.unique(np.concatenate([[-math.inf, math.inf], *(rate.edges for rate in rates)]))
    lower, upper = np.stack([rate.compute_bounds(edges[:-1], edges[1:]) for rate in rates], 2)
    tables = [rate.table if isinstance(rate, Bumps) else np.empty((0, 3)) for rate in rates]
    bump_offsets = compute_offsets([len(table) for table in tables])
    return Envelope(edges[1:], upper.cumsum(1), lower.copy(), np.concatenate(tables), bump_offsets)


def _thin_baseline_in_numpy(
    rates: Sequence[Rate], bounds: np.ndarray, seed: int, t: float, task: SamplingTask
) -> tuple[np.ndarray, np.ndarray]:
    """Sample one sequence's baseline times and marks from `t`, for rates that Numba cannot call."""
    rng, cumulative_bounds = np.random.default_rng(seed), np.cumsum(bounds)
    times, marks = [np.empty(0)], [np.empty(0, np.int32)]
    chunk_size, event_count, rejection_count = 256, 0, 0
    while t < task.end_time and event_count < min(task.max_length, task.max_events + 1):
        candidates = t + np.cumsum(rng.exponential(1 / cumulative_bounds[-1], chunk_size))
        heights = rng.random(chunk_size) * cumulative_bounds[-1]
        dimensions = np.searchsorted(cumulative_bounds[:-1], heights, side="right").astype(np.int32)
        is_accepted = np.zeros(chunk_size, bool)
        for d, rate in enumerate(rates):
            mask = (dimensions == d) & (candidates < task.end_time)
            dimension_heights = heights[mask] - (cumulative_bounds[d] - bounds[d])
            is_accepted[mask] = dimension_heights < rate(candidates[mask])
        times.append(candidates[is_accepted])
        marks.append(dimensions[is_accepted])
        t, event_count = candidates[-1], event_count + len(times[-1])
        rejection_count = 0 if is_accepted.any() else rejection_count + chunk_size
        if rejection_count > _MAX_CONSECUTIVE_REJECTIONS and task.end_time == math.inf:
            raise ValueError(
                f"the rate function rejected {rejection_count:,} consecutive candidates up to time "
                f"{t:g}, so it may never reach n_events: it has decayed to zero, or its bound is "
                "far too loose. Pass t_end."
            )
        chunk_size = min(2 * chunk_size, 1 << 16)
    return np.concatenate(times)[: task.max_length], np.concatenate(marks)[: task.max_length]


def _make_slices(boundaries: np.ndarray) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


class Sampler:
    """Selects the kernel for a process, and manages its threads and output buffers."""

    def __init__(self, rates: Sequence[Rate], excitation: Excitation) -> None:
        self.rates, self.excitation, self.envelope = rates, excitation, _build_envelope(rates)
        self.in_numpy = any(isinstance(rate, RateFunction) for rate in rates)

    def estimate_candidate_count(self, task: SamplingTask) -> float:
        """Return the expected number of baseline candidates, summed over all sequences."""
        edges = np.clip([-math.inf, *self.envelope.edges], task.start_times.mean(), task.end_time)
        bounds = self.envelope.cumulative_upper_bounds[:, -1]
        return len(task.seeds) * float(np.diff(edges)[bounds > 0] @ bounds[bounds > 0])

    def _presample_arrivals(self, task: SamplingTask) -> Arrivals:
        if not self.in_numpy:
            return _NO_ARRIVALS
        bounds = np.diff(self.envelope.cumulative_upper_bounds, axis=1, prepend=0).max(0)
        sequences = [
            _thin_baseline_in_numpy(self.rates, bounds, int(seed), start_time, task)
            for seed, start_time in zip(task.seeds, task.start_times, strict=True)
        ]
        times, marks = zip(*sequences, strict=True)
        offsets = compute_offsets(list(map(len, times)))
        return Arrivals(np.concatenate(times), np.concatenate(marks), offsets)

    def _run_kernel(
        self,
        task: SamplingTask,
        arrivals: Arrivals,
        times: np.ndarray,
        marks: np.ndarray,
        lengths: np.ndarray,
    ) -> int:
        rate, (decays, _, jumps) = self.rates[0], self.excitation
        if len(self.rates) == 1 and len(decays) and isinstance(rate, Constant):
            mu, alpha, beta = rate.level, jumps[0, 0], decays[0]
            return kernels.sample_by_inversion(mu, alpha, beta, task, times, lengths)
        return kernels.sample_by_thinning(
            self.envelope, arrivals, self.excitation, task, times, marks, lengths
        )

    def sample(
        self, task: SamplingTask, expected_event_count: float, max_threads: int | None
    ) -> tuple[np.ndarray, ...] | None:
        """Return the times, marks and lengths, or None if `task.max_events` is exceeded."""
        sequence_count, thread_count = len(task.seeds), 1
        if not self.in_numpy and expected_event_count >= _MIN_EVENTS_FOR_THREADS:
            thread_count = min(max_threads or os.cpu_count() or 1, sequence_count)
        chunk_boundaries = np.linspace(0, sequence_count, thread_count + 1).astype(int)
        chunks = _make_slices(chunk_boundaries)
        chunk_tasks = [
            task._replace(
                seeds=task.seeds[chunk],
                start_times=task.start_times[chunk],
                initial_terms=task.initial_terms[chunk],
            )
            for chunk in chunks
        ]
        arrivals = [self._presample_arrivals(chunk_task) for chunk_task in chunk_tasks]
        lengths = np.zeros(sequence_count, np.int64)
        length_estimate = math.ceil(1.1 * expected_event_count / sequence_count)
        capacities = np.diff(chunk_boundaries) * min(task.max_length, length_estimate)
        capacities += 0 if task.end_time == math.inf else 1000
        # A chunk that overflows its buffer keeps counting, so a second pass has exact capacities.
        for _ in range(2):
            offsets = compute_offsets(capacities)
            times, marks = np.empty(offsets[-1]), np.zeros(offsets[-1], np.int32)
            buffer_slices = _make_slices(offsets)
            outputs = (
                [times[buffer_slice] for buffer_slice in buffer_slices],
                [marks[buffer_slice] for buffer_slice in buffer_slices],
                [lengths[chunk] for chunk in chunks],
            )
            with ThreadPoolExecutor(thread_count) as pool:
                map_chunks = pool.map if thread_count > 1 else map
                sizes = np.array(
                    list(map_chunks(self._run_kernel, chunk_tasks, arrivals, *outputs))
                )
            if sizes.sum() > task.max_events:
                return None
            if (sizes <= capacities).all():
                break
            capacities = sizes
        # Make the chunks contiguous. In one dimension the marks are all zero, and need no move.
        for source, size, target in zip(offsets, sizes, compute_offsets(sizes), strict=False):
            if source != target:
                for array in (times, marks) if len(self.rates) > 1 else (times,):
                    array[target : target + size] = array[source : source + size]
        event_count = sizes.sum()
        if event_count < 0.8 * len(times):  # A view would keep the unused capacity allocated.
            return times[:event_count].copy(), marks[:event_count].copy(), lengths
        return times[:event_count], marks[:event_count], lengths

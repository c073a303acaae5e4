"""Wall-clock timing of workloads, interleaved so that their ratios are comparable."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bench.common.reporting import format_duration

RATIO_HEADER = ("Workload", "ppfkit", "Baseline", "Ratio", "Target, at most")


class Timing(NamedTuple):
    """The median and half the range of the rounds, in seconds per call."""

    median: float
    half_range: float

    def __str__(self) -> str:
        return f"{format_duration(self.median)} ±{self.half_range / self.median:.0%}"


def measure_round(workload: Callable[[], Any], round_seconds: float = 0.05) -> float:
    """Return the median seconds per call over `round_seconds` of calls, making at least one."""
    durations: list[float] = []
    deadline = time.perf_counter() + round_seconds
    while not durations or time.perf_counter() < deadline:
        start = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_timings(
    workloads: Mapping[str, Callable[[], Any]], round_count: int = 7, round_seconds: float = 0.05
) -> dict[str, Timing]:
    """Time each workload over `round_count` rounds, after one warm-up round.

    The workloads are interleaved, so that drift in the machine's speed affects them equally.
    """
    rounds = [
        {name: measure_round(workload, round_seconds) for name, workload in workloads.items()}
        for _ in range(round_count + 1)
    ]
    durations = {name: [medians[name] for medians in rounds[1:]] for name in workloads}
    return {
        name: Timing(statistics.median(seconds), (max(seconds) - min(seconds)) / 2)
        for name, seconds in durations.items()
    }


def measure_medians(
    workloads: Mapping[str, Callable[[], Any]], round_count: int = 7, round_seconds: float = 0.05
) -> dict[str, float]:
    """Return only the medians of `measure_timings`."""
    timings = measure_timings(workloads, round_count, round_seconds)
    return {name: timing.median for name, timing in timings.items()}


def measure_ratio_row(
    label: str,
    workload: Callable[[], Any],
    baseline: Callable[[], Any],
    target: str,
    round_count: int = 7,
) -> list[str]:
    """Time `workload` against `baseline`, and return a table row for `RATIO_HEADER`."""
    medians = measure_medians({"ppfkit": workload, "baseline": baseline}, round_count)
    ratio = medians["ppfkit"] / medians["baseline"]
    return [label, *map(format_duration, medians.values()), f"**{ratio:.2f}**", target]

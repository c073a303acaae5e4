"""Timing, reporting, data and baselines that several benchmarks share."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
RESULTS_DIRECTORY = REPOSITORY_ROOT / "bench" / "results"
CACHE_DIRECTORY = REPOSITORY_ROOT / "bench" / ".cache"

"""Benchmarks. Each entry of speed/, accuracy/ and stress_tests/ writes one page of results/."""

from pathlib import Path

# `python -m bench.NAME` finds a benchmark in whichever group holds it. The module's package is
# then `bench`, not its group, so benchmarks must use absolute imports.
__path__ += [str(Path(__file__).with_name(name)) for name in ("speed", "accuracy", "stress_tests")]

"""Run the CPU speed benchmarks that need no data set, one after another."""

import subprocess
import sys

from bench.common import cli

QUICK_BENCHMARKS = ("flow", "kernel")
BENCHMARKS = (
    *QUICK_BENCHMARKS,
    "head_speed",
    "any_field",
    "models",
    "simulators",
    "reading",
    "scaling",
)

if __name__ == "__main__":
    quick = cli.build_parser(__doc__).parse_args().quick
    for name in QUICK_BENCHMARKS if quick else BENCHMARKS:
        if exit_status := subprocess.call([sys.executable, "-m", f"bench.{name}", *sys.argv[1:]]):
            sys.exit(exit_status)

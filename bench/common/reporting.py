"""Formatting of results, and the Markdown pages in bench/results/."""

import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bench.common import RESULTS_DIRECTORY

_SECONDS_PER_UNIT = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def format_number(value: float) -> str:
    """Format with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, size in _SECONDS_PER_UNIT.items() if seconds >= size), "ns")
    return f"{format_number(seconds / _SECONDS_PER_UNIT[unit])} {unit}"


def format_speedup(speedup: float) -> str:
    return f"**{format_number(speedup)}x**"


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def describe_machine(packages: Sequence[str]) -> str:
    """Describe the hardware, the thread count and the versions of Python, torch and `packages`."""
    import torch

    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu_fields = dict(re.findall(r"(model name|cpu family)\s*: (.*)", cpuinfo))
    cpu = (
        f"{cpu_fields['model name']} (family {cpu_fields['cpu family']})"
        if len(cpu_fields) == 2
        else platform.machine()
    )
    gpu = f"{torch.cuda.get_device_name()}; " if torch.cuda.is_available() else ""
    versions = ", ".join(
        f"{package} {importlib.metadata.version(package)}" for package in ("torch", *packages)
    )
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{gpu}{cpu}, {threads}; Python {platform.python_version()}, {versions}."


def publish_page(
    name: str, title: str, sections: Sequence[str], packages: Sequence[str], print_only: bool
) -> None:
    """Print a benchmark's page and, unless `print_only`, write it to results/`name`.md."""
    provenance = f"Written by `python -m bench.{name}` on {describe_machine(packages)}"
    text = "\n\n".join([f"# {title}", provenance, *sections]) + "\n"
    print(text)
    if not print_only:
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        (RESULTS_DIRECTORY / f"{name}.md").write_text(text)

"""Subprocesses and worker pools, and a process's memory use."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.common import REPOSITORY_ROOT


def run_in_subprocess(code: str, **variables: str | None) -> float:
    """Run `code` in a new interpreter, and return the number that it prints.

    `variables` override the environment, and a value of None unsets a variable.
    """
    environment = {
        name: value for name, value in (os.environ | variables).items() if value is not None
    }
    command = [sys.executable, "-c", code]
    return float(subprocess.check_output(command, env=environment, cwd=REPOSITORY_ROOT))


def create_worker() -> ProcessPoolExecutor:
    """Create an executor with one spawned process, which inherits no memory or threads."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def create_worker_pool(process_count: int | None = None) -> ProcessPoolExecutor:
    """Create an executor of spawned processes with one PyTorch thread, by default one per core."""
    import torch  # Imported here, so that measuring a process's memory does not load it.

    spawn_context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(process_count, spawn_context, torch.set_num_threads, (1,))


def get_peak_memory_mb() -> float:
    """Return this process's peak resident set size, in MB. Linux only."""
    kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return float(kibibytes) * 1024 / 1e6

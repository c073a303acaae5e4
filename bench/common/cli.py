"""Command-line arguments of the benchmarks, and checks of their prerequisites."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.common import CACHE_DIRECTORY


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Build a parser with the `--quick` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="run fewer cases, and write no page")
    return parser


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the data directory described in docs/data.md")


def build_resumable_parser(description: str | None, benchmark: str) -> argparse.ArgumentParser:
    """Build a parser with the data directory and `--runs`, the cache of finished runs."""
    parser = argparse.ArgumentParser(description=description)
    add_data_argument(parser)
    parser.add_argument(
        "--runs",
        type=Path,
        default=CACHE_DIRECTORY / benchmark,
        help="the directory that caches finished runs",
    )
    return parser


def require_packages(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        sys.exit(f"This benchmark needs {', '.join(missing)}: pip install -e '.[bench]'")


@contextlib.contextmanager
def exit_on_missing_package() -> Iterator[None]:
    """Turn a failed import of a package from the bench extra into installation instructions."""
    try:
        yield
    except ModuleNotFoundError as error:
        require_packages(str(error.name).partition(".")[0])
        raise


def require_files(directory: Path, *names: str) -> None:
    if missing := [name for name in names if not (directory / name).exists()]:
        sys.exit(
            f"{directory} does not contain {', '.join(missing)}. "
            "docs/data.md lists the expected files."
        )

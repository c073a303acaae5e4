"""Transparent decompression of input files."""

from pathlib import Path
from typing import Any

from xopen import xopen

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def normalize_filename(path: Path) -> Path:
    """Return the file's name in lower case, without any compression suffix."""
    return Path((path.stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.name).lower())


def open_file(path: Path, encoding: str | None = None, mode: Any = "rt") -> Any:
    """Open a file that may be compressed. By default it is UTF-8, with an optional BOM."""
    return xopen(path, mode, threads=0, encoding=encoding or "utf-8-sig")

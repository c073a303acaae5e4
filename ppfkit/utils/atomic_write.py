"""Atomic file replacement: a reader sees the old content or the new, never a partial write."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def open_atomically(path: Path, mode_source: Path | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path`, or the target of that symlink, on success.

    The new file has the permissions of `mode_source`, or by default those of the replaced file.
    """
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(mode_source or path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode_source: Path | None = None) -> None:
    """Replace the file at `path` with `content`, through `open_atomically`."""
    with open_atomically(path, mode_source) as file:
        file.write(content)


@contextlib.contextmanager
def lock_directory(directory: Path, exclusive: bool) -> Iterator[None]:
    """Hold a reader-writer lock on `directory`, across threads and processes."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)

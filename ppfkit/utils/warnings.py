"""Warnings that are attributed to the caller's line, however deep in ppfkit they are issued."""

import contextlib
import os
import warnings
from pathlib import Path

_LIBRARY_PREFIXES = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__
_issued_messages: set[str] = set()


def warn(message: str) -> None:
    """Issue a `UserWarning` at the first stack frame outside ppfkit."""
    warnings.warn(message, stacklevel=2, skip_file_prefixes=_LIBRARY_PREFIXES)


def warn_once(message: str, cause: str = "") -> None:
    """Issue `message` once in a process, whatever the warning filters and `cause` are."""
    if message not in _issued_messages:
        _issued_messages.add(message)
        warn(f"{message} ({cause})" if cause else message)

"""The command-line interface: a thin layer over the library."""

import sys
import warnings
from collections.abc import Sequence

from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code: 0, 1 after an error, or 130 after an interrupt."""
    options = build_parser().parse_args(argv)
    from . import commands  # imported after parsing, so that help and usage errors are immediate

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"ppfkit: {message}", file=sys.stderr
        )
        try:
            getattr(commands, f"run_{options.command}")(options)
        except BrokenPipeError:
            sys.stdout = None  # The pipe is closed, so the flush at exit would fail again.
        except (ValueError, OSError, ImportError, FloatingPointError, RuntimeError) as error:
            print(f"ppfkit: error: {error}", file=sys.stderr)
            return 1
        except MemoryError:
            print("ppfkit: error: out of memory", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0

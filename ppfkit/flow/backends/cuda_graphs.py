"""Error reporting for solves in CUDA graphs, which cannot synchronize to check for failure.

A failed replay returns NaN in all its values and gradients, and leaves a failure code on the device
for `check_replays` to read.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow.types import SolverError, Status

TAPE_OVERFLOW = max(Status) + 1
_FAILURE_DESCRIPTIONS = {
    Status.STEP_LIMIT: "reached its step limit",
    Status.STEP_UNDERFLOW: "needed a step too small for float32, or its values overflowed",
    Status.NONFINITE_WEIGHTS: "encountered NaN or infinite weights",
    TAPE_OVERFLOW: "exceeded the adjoint tape preallocated for CUDA graph capture",
}
# Maps the address of each failure flag that a graph writes to that flag and the constants that the
# graph reads. The references keep both allocated, since a graph holds only their addresses.
_captured_buffers: dict[int, tuple[Tensor, Any]] = {}


def is_capturing(device: torch.device) -> bool:
    """Return whether `device` is a GPU and the current stream is capturing a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def require_not_capturing(device: torch.device) -> None:
    """Raise RuntimeError during graph capture, which cannot record the kernels' one-time setup."""
    if is_capturing(device):
        raise RuntimeError(
            "ppfkit sets up and self-checks its kernels on first use, which a CUDA graph cannot "
            "capture. Make the same call once before the capture."
        )


def record_failure(flag: Tensor, failure: Tensor, constants: Any) -> Tensor:
    """Store max(`flag`, `failure`) in `flag`. Return NaN if `failure` is nonzero, else zero."""
    _captured_buffers[flag.data_ptr()] = flag, constants
    torch.maximum(flag, failure, out=flag)
    return torch.zeros_like(failure, dtype=torch.float32).masked_fill_(failure > 0, math.nan)


def check_replays() -> None:
    """Raise an error if a flow's solve has failed in any CUDA graph since the last check.

    A CUDA graph replay cannot raise. If its solve fails, all its values and gradients are NaN, and
    the cause is recorded on the GPU. This function reads and clears those records, so each failure
    is reported once, even if later replays succeeded.

    It synchronizes with each GPU on which a solve has been captured, so call it periodically, such
    as once per epoch, rather than after every replay. If none has been captured, it does nothing.

    Raises:
        SolverError: If a replay reached the step limit, needed a step too small for float32, had
            NaN or infinite weights, or took more steps than the tape that was preallocated for its
            gradient. The first two are not raised for `CNF.solve`, which reports them in `status`.

    Examples:
        >>> import torch
        >>> import ppfkit
        >>> flow, x = ppfkit.CNF(), torch.linspace(-1, 1, 8)
        >>> if torch.cuda.is_available():
        ...     flow, x = flow.cuda().requires_grad_(False), x.cuda()
        ...     z, logdet = flow(x)  # The first call sets up the kernels, outside the capture.
        ...     graph = torch.cuda.CUDAGraph()
        ...     with torch.cuda.graph(graph):
        ...         z, logdet = flow(x)
        ...     graph.replay()
        >>> ppfkit.check_replays()  # No replay has failed, so nothing is raised.
    """
    failure = 0
    for flag, _ in list(_captured_buffers.values()):
        if flag.is_cuda:
            torch.cuda.synchronize(flag.device)
        failure = max(failure, int(flag))
        flag.zero_()
    if failure:
        raise SolverError(
            f"in a CUDA graph, the flow's solver {_FAILURE_DESCRIPTIONS[failure]}, so that replay "
            "returned NaN. Repeat the call outside the graph, where it either succeeds or raises "
            "an error that names the remedy."
        )

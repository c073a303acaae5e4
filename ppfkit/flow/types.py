"""The solver's configuration, results and errors, and the interface of its backends."""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .fields.custom import CustomField

MAX_WIDTH = 1024


class SolverError(RuntimeError):
    """The flow's ODE could not be solved, or differentiated, at a finite input.

    The usual causes are a non-finite weight, a step too small for the dtype, and the step limit.
    The message names the cause and a remedy. `CNF.solve` reports these three for each point instead
    of raising.

    Examples:
        >>> import torch, ppfkit
        >>> try:
        ...     ppfkit.CNF(max_steps=1)(torch.zeros(3))
        ... except ppfkit.SolverError as error:
        ...     print(str(error).partition(".")[0])
        the flow's solver reached its step limit of 1
    """


class Status(IntEnum):
    """How the solve of one point ended, as reported by `CNF.solve`.

    Attributes:
        SOLVED: The point reached the end of the integration interval.
        NONFINITE_INPUT: The point, or its row of context, is NaN or infinite.
        STEP_LIMIT: The point needed more than `max_steps` steps.
        STEP_UNDERFLOW: The point needed a step too small for the dtype, or its values overflowed.
        NONFINITE_WEIGHTS: A weight of the field is NaN or infinite. Every point has this status.

    Examples:
        >>> import torch, ppfkit
        >>> status = ppfkit.CNF().solve(torch.tensor([0.0, torch.inf])).status
        >>> (status == ppfkit.Status.SOLVED).tolist()
        [True, False]
    """

    SOLVED = 0
    NONFINITE_INPUT = 1
    STEP_LIMIT = 2
    STEP_UNDERFLOW = 3
    NONFINITE_WEIGHTS = 4


class Solution(NamedTuple):
    """The result of `CNF.solve`. Every tensor has the broadcast shape of the input.

    Attributes:
        z: The transformed points. It is NaN where the solve failed, but an infinite input is kept.
        logdet: The log of the map's derivative. It is NaN unless the status is `Status.SOLVED`.
        status: The `ppfkit.Status` of each point, as int8.
        steps: The number of steps, including rejected ones, as int32. An interpolated point has
            that of its panel.

    Examples:
        >>> import torch, ppfkit
        >>> z, logdet, status, steps = ppfkit.CNF(max_steps=2).solve(torch.tensor(0.5))
        >>> z.item(), ppfkit.Status(status.item()).name, steps.item()
        (nan, 'STEP_LIMIT', 2)
    """

    z: Tensor
    logdet: Tensor
    status: Tensor
    steps: Tensor


class SolverConfig(NamedTuple):
    """Everything that defines a solve, apart from its tensors. It is hashable, as a cache key."""

    widths: tuple[int, ...]  # Of the hidden layers.
    context_width: int
    activation: str
    rtol: float
    atol: float
    max_steps: int  # 0 derives the limit from the tolerance.
    method: str
    backend: str
    reverse: bool
    return_status: bool  # Return each point's status instead of stopping at the first failure.
    # This many consecutive points share one step sequence, as the nodes of a panel do. Above 1, it
    # requires `return_status` and the direct method, and the outputs end with the auxiliary state.
    shared_step_group_size: int = 1
    custom_field: CustomField | None = None  # In place of the MLP.


class Context(NamedTuple):
    """Rows of context, and the assignment of the flattened points to them."""

    rows: Tensor  # [rows, width]
    row_indices: Tensor | None = None  # [points]. If None, point i takes row i % len(rows).

    def get_row_indices(self, point_count: int) -> Tensor:
        """Return the index of each point's row."""
        if self.row_indices is not None:
            return self.row_indices
        return torch.arange(point_count, device=self.rows.device) % len(self.rows)

    def get_finite_mask(self, point_count: int) -> Tensor:
        """Return, for each point, whether all of its row is finite."""
        return self.rows.isfinite().all(1)[self.get_row_indices(point_count)]

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Sum `values` [points, width] over the points of each row, giving [rows, width]."""
        if self.row_indices is not None:
            return torch.zeros_like(self.rows).index_add_(0, self.row_indices, values)
        if len(values) == len(self.rows):
            return values
        return values.unflatten(0, (-1, len(self.rows))).sum(0)


def get_address(tensor: Tensor | None) -> int:
    """Return the data pointer for a C++ kernel, or 0 (null) for None."""
    return 0 if tensor is None else tensor.data_ptr()


class NeedsGrad(NamedTuple):
    """Which gradients a backend must compute."""

    x: bool
    bias: bool
    parameters: bool


# The outputs (z and logdet, then status and steps if requested), the Status of a failure or 0, and
# the tape.
ForwardResult = tuple[tuple[Tensor, ...], int, Any]
# With respect to x, the bias and the parameters.
Gradients = tuple[Tensor | None, Tensor | None, list[Tensor] | None]


class Backend(Protocol):
    """An implementation of the solve and of its adjoint, usually a Python module.

    All tensors are contiguous and share one dtype and device. For the MLP, `parameters` holds each
    layer's weight and bias in turn, and `bias` is the context multiplied by its columns of the
    first weight. For a custom field, they are the module's tensors and the unchanged context.
    """

    def forward(
        self,
        config: SolverConfig,
        x: Tensor,
        bias: Context | None,
        parameters: list[Tensor],
        record_tape: bool,
    ) -> ForwardResult:
        """Solve every point. The tape supports `backward` only if `record_tape` is set."""

    def backward(
        self,
        tape: Any,
        x: Tensor,
        bias: Context | None,
        parameters: list[Tensor],
        grad_z: Tensor,
        grad_logdet: Tensor,
        needs_grad: NeedsGrad,
    ) -> Gradients:
        """Run the adjoint. The caller fills the context columns of the first weight's gradient."""

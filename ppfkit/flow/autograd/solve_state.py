"""The state that one call of the flow keeps for its derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppfkit.flow import input_validation
from ppfkit.flow.backends import runner
from ppfkit.flow.backends.pytorch import backend as pytorch_backend
from ppfkit.flow.backends.pytorch import runge_kutta
from ppfkit.flow.method.chebyshev import LOW_ORDER
from ppfkit.flow.types import Context, SolverConfig, Status

from . import unrolled_solve
from .input_derivatives import DerivativeTable, supports_derivative_table

# The inputs of the autograd Functions: [x, rows, index, *parameters]. rows and index may be None.
Inputs = Sequence[Any]
X_POSITION, ROWS_POSITION, INDEX_POSITION, PARAMETERS_POSITION = range(4)
# Up to this many points for each row of context, panels would have as many nodes as points.
_MAX_DIRECTLY_UNROLLED_POINTS = 256


class SolveState:
    """Caches the tape and the derivative tables of one call.

    Every method takes the same `inputs`, as plain tensors, and keeps no autograd graph. An `order`
    of 0 selects the solve's outputs. A positive one selects logdet and its derivatives in x up to
    that order.
    """

    def __init__(self, config: SolverConfig, record_tape: bool = True) -> None:
        self.config, self.record_tape = config, record_tape
        self._tape_and_status: tuple[Any, Tensor | None] | None = None
        self._tables: dict[int, DerivativeTable] = {}
        # Set when a final backward pass has freed the graph of the cached derivatives in x.
        self.is_derivative_graph_freed = False

    def compute_outputs(self, order: int, inputs: Inputs) -> tuple[Tensor, ...]:
        if order:
            return self._get_table(order, inputs).compute_values()
        outputs, tape = runner.forward(
            self.config, *runner.prepare_inputs(self.config, inputs), self.record_tape
        )
        self._tape_and_status = tape, outputs[2].clone() if self.config.return_status else None
        return outputs

    def compute_vjp(
        self,
        order: int,
        inputs: Inputs,
        cotangents: dict[int, Tensor],
        needs_input_grad: Sequence[bool],
    ) -> list[Tensor | None]:
        """Return the gradients of `[x, rows, *parameters]`. `cotangents` is keyed by output."""
        if order:
            return [None, *self._get_table(order, inputs).compute_vjp(cotangents, needs_input_grad)]
        tape, _ = self._get_tape_and_status(inputs)
        x, context, parameters = runner.prepare_inputs(self.config, inputs)
        grad_outputs = [cotangents[i] if i in cotangents else torch.zeros_like(x) for i in (0, 1)]
        return runner.backward(
            self.config, tape, x, context, parameters, grad_outputs, needs_input_grad
        )

    def build_unrolled_solve(self, order: int, inputs: Inputs) -> unrolled_solve.UnrolledSolve:
        """Return a differentiable solve that is accurate for derivatives in x up to `order`."""
        self._require_no_kinks(inputs)
        x, context, parameters = self._validate_inputs(inputs)
        rows = None if context is None else context.rows
        is_dense = x.numel() > _MAX_DIRECTLY_UNROLLED_POINTS * (1 if rows is None else len(rows))
        if (
            is_dense
            and order <= LOW_ORDER
            and supports_derivative_table(self.config, x, rows, parameters)
        ):
            return unrolled_solve.unroll_panels(self._get_table(LOW_ORDER, inputs))
        return unrolled_solve.unroll_points(self.config, x, context, parameters)[1]

    def _validate_inputs(self, inputs: Inputs) -> tuple[Tensor, Context | None, list[Tensor]]:
        """Validate and prepare the inputs of a solve that does not come from `dispatch.solve`."""
        x, rows, index, *parameters = inputs
        input_validation.validate_tensors(self.config, x, rows, index, parameters)
        if rows is not None and index is not None:
            input_validation.validate_index_range(index, len(rows))
        return runner.prepare_inputs(self.config, inputs)

    def _get_tape_and_status(self, inputs: Inputs) -> tuple[Any, Tensor | None]:
        """Return the cached tape and status, and solve first if no tape was recorded."""
        if self._tape_and_status is None or not self.record_tape:
            x, rows, index, *parameters = inputs
            input_validation.validate_tensors(self.config, x, rows, index, parameters)
            self.record_tape = True
            self.compute_outputs(0, inputs)
        assert self._tape_and_status is not None
        return self._tape_and_status

    def _require_no_kinks(self, inputs: Inputs) -> None:
        if self.config.custom_field is not None and (tape := self._get_tape_and_status(inputs)[0]):
            runge_kutta.require_no_kinks(pytorch_backend.get_kink_mask(tape))

    def _get_table(self, order: int, inputs: Inputs) -> DerivativeTable:
        if order not in self._tables:
            self._require_no_kinks(inputs)
            x, context, parameters = self._validate_inputs(inputs)
            is_solved = x.isfinite()
            if self.config.return_status:
                _, status = self._get_tape_and_status(inputs)
                assert status is not None
                is_solved = status == Status.SOLVED
            elif context is not None and x.numel():
                is_solved &= context.get_finite_mask(x.numel()).view(x.shape)
            self._tables[order] = DerivativeTable(
                self.config, order, x, context, parameters, is_solved
            )
        return self._tables[order]

"""One ODE problem, implemented for each solver in its fastest form.

Each module defines `build_workload_factory(task, variant)`. The factory maps a setting, which is a
tolerance or a step count, to a workload. The workload solves the task, synchronizes with the device
and returns z, logdet and the gradients of sum(z^2 / 2 - logdet) in the parameters and the context.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Workload = Callable[[], Sequence[Any]]
WorkloadFactory = Callable[[float], Workload]


class Task(NamedTuple):
    parameters: list[np.ndarray]  # the weight and bias of each layer, in ppfkit.CNF's layout
    x: np.ndarray
    context: np.ndarray | None
    with_gradient: bool
    device: str


class Solver(NamedTuple):
    name: str
    module: str
    variants: tuple[str, ...]  # The fastest is reported.
    settings: tuple[float, ...]  # cheapest first
    is_baseline: bool = True  # a general-purpose solver, called as its users would call it
    needs_shared_flow: bool = False  # It applies only to large batches with no context.


TOLERANCES = tuple(float(f"{m}e-{e}") for e in range(2, 9) for m in (1, 0.5, 0.2))
STEP_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64)

PPFKIT_DEFAULT = "ppfkit at its default tolerance"
PPFKIT_GRAPH = "ppfkit in a CUDA graph"
RK4_TABLE = "RK4 and a table (jit)"
SOLVERS = {
    solver.name: solver
    for solver in (
        Solver("ppfkit", "torch_solvers", ("ppfkit",), TOLERANCES, is_baseline=False),
        Solver(PPFKIT_DEFAULT, "torch_solvers", ("ppfkit",), (1e-5,), is_baseline=False),
        Solver(PPFKIT_GRAPH, "torch_solvers", ("ppfkit graph",), TOLERANCES, is_baseline=False),
        Solver(
            RK4_TABLE,
            "jax_solvers",
            ("rk4 table",),
            STEP_COUNTS,
            is_baseline=False,
            needs_shared_flow=True,
        ),
        Solver("RK4 (jit)", "jax_solvers", ("rk4", "rk4, plain malloc"), STEP_COUNTS),
        Solver("diffrax", "jax_solvers", ("Tsit5", "Dopri5"), TOLERANCES),
        Solver("torchdiffeq", "torch_solvers", ("torchdiffeq",), TOLERANCES),
        Solver("torchdiffeq adjoint", "torch_solvers", ("torchdiffeq-adjoint",), TOLERANCES),
        Solver("torchode", "torch_solvers", ("torchode",), TOLERANCES),
        Solver("zuko", "torch_solvers", ("zuko",), TOLERANCES),
    )
}


def compute_first_bias(parameters: Sequence[Any], context: Any) -> Any:
    """Return the first layer's bias plus the context's contribution, which is constant in t."""
    return parameters[1] if context is None else context @ parameters[0][:, 1:-1].T + parameters[1]


def evaluate_field(
    tanh: Callable[[Any], Any], parameters: Sequence[Any], first_bias: Any, z: Any, t: Any
) -> Any:
    """Return the velocity h and the analytic dh/dz, in the array library that `tanh` is from."""
    weight = parameters[0]
    hidden = tanh(z[:, None] * weight[:, 0] + (t * weight[:, -1] + first_bias))
    tangent = (1 - hidden * hidden) * weight[:, 0]
    for weight, bias in zip(parameters[2:-2:2], parameters[3:-2:2], strict=True):
        matrix = weight[:, :-1].T
        hidden = tanh(hidden @ matrix + (t * weight[:, -1] + bias))
        tangent = (1 - hidden * hidden) * (tangent @ matrix)
    weight = parameters[-2][0]
    velocity = hidden @ weight[:-1] + (t * weight[-1] + parameters[-1]).reshape(-1)
    return velocity, tangent @ weight[:-1]

"""diffrax and a fixed-step RK4, each compiled as one function by `jax.jit`."""

import functools
import os
from typing import Any

from bench.solvers import Task, WorkloadFactory, compute_first_bias, evaluate_field

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The other solvers share the GPU.

import diffrax
import jax
import jax.numpy as jnp

jax.config.update("jax_default_matmul_precision", "highest")  # TF32 cannot meet the error bounds.


def _build_dynamics(parameters: Any, context: Any) -> Any:
    """Return the ODE's right-hand side. Its state is z and logdet, of shape [2, point]."""
    first_bias = compute_first_bias(parameters, context)
    return lambda t, state: jnp.stack(evaluate_field(jnp.tanh, parameters, first_bias, state[0], t))


def _build_initial_state(x: Any) -> Any:
    return jnp.stack([x, jnp.zeros_like(x)])


def _solve_rk4(dynamics: Any, initial_state: Any, step_count: int) -> Any:
    def take_step(state: Any, t: Any) -> tuple[Any, None]:
        k1 = dynamics(t, state)
        k2 = dynamics(t + 0.5 / step_count, state + 0.5 / step_count * k1)
        k3 = dynamics(t + 0.5 / step_count, state + 0.5 / step_count * k2)
        k4 = dynamics(t + 1 / step_count, state + k3 / step_count)
        return state + (k1 + 2 * (k2 + k3) + k4) / (6 * step_count), None

    # Recomputing a step is faster than storing its activations, at every size.
    times = jnp.arange(step_count) / step_count
    return jax.lax.scan(jax.checkpoint(take_step), initial_state, times)[0]


def _solve_adaptive(method: str, dynamics: Any, initial_state: Any, tolerance: Any) -> Any:
    controller = diffrax.PIDController(
        tolerance, tolerance, norm=lambda error: jnp.abs(error).max()
    )
    term = diffrax.ODETerm(lambda t, state, _: dynamics(t, state))
    # With a checkpoint for each step, no step is computed more than twice.
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=32)
    return diffrax.diffeqsolve(
        term, getattr(diffrax, method)(), 0.0, 1.0, 0.25, initial_state,
        stepsize_controller=controller, adjoint=adjoint, max_steps=256, throw=False,
    ).ys[0]  # fmt: skip


def _solve_by_table(node_count: int, dynamics: Any, initial_state: Any, step_count: int) -> Any:
    """Run RK4 on a uniform grid, and interpolate each point by a cubic through four nodes."""
    x = initial_state[0]
    spacing = (x.max() - x.min()) / (node_count - 4)
    nodes = x.min() + spacing * (jnp.arange(node_count) - 1)
    node_values = _solve_rk4(dynamics, _build_initial_state(nodes), step_count).T
    a, b, c, d = (node_values[k : node_count - 3 + k] for k in range(4))
    coefficients = jnp.stack(
        [b, c - b / 2 - a / 3 - d / 6, (a + c) / 2 - b, (d - a) / 6 + (b - c) / 2], 1
    )
    interval_indices, u = jnp.divmod((x - x.min()) / spacing, 1)
    cubic, u = coefficients[interval_indices.astype(int)], u[:, None]
    return (cubic[:, 0] + u * (cubic[:, 1] + u * (cubic[:, 2] + u * cubic[:, 3]))).T


def _select_node_count(task: Task) -> int:
    """Find the smallest table whose error leaves 30% of the bound of 1e-4 for the RK4 steps.

    This search is not timed.
    """
    dynamics = _build_dynamics(jax.device_put(task.parameters), None)
    initial_state = _build_initial_state(task.x)
    solve = jax.jit(
        lambda node_count, state: _solve_by_table(node_count, dynamics, state, 16), static_argnums=0
    )
    reference = solve(8192, initial_state)
    for node_count in (round(128 * 2 ** (k / 2)) for k in range(12)):
        errors = abs(solve(node_count, initial_state) - reference) / jnp.maximum(abs(reference), 1)
        if errors.max() < 7e-5:
            return node_count
    return 8192


def build_workload_factory(task: Task, variant: str) -> WorkloadFactory:
    solve: Any = _solve_rk4 if "rk4" in variant else functools.partial(_solve_adaptive, variant)
    if "table" in variant:
        solve = functools.partial(_solve_by_table, _select_node_count(task))

    def compute_loss(inputs: Any, x: Any, setting: Any) -> tuple[Any, Any]:
        z, logdet = solve(_build_dynamics(*inputs), _build_initial_state(x), setting)
        return (0.5 * z * z - logdet).sum(), (z, logdet)

    @functools.partial(jax.jit, static_argnums=(2,) if "rk4" in variant else ())
    def compute_outputs(*arguments: Any) -> list[Any]:
        if not task.with_gradient:
            return list(compute_loss(*arguments)[1])
        gradients, values = jax.grad(compute_loss, has_aux=True)(*arguments)
        return [*values, *jax.tree.leaves(gradients)]

    device = jax.devices("gpu" if task.device == "cuda" else "cpu")[0]
    inputs, x = jax.device_put(((task.parameters, task.context), task.x), device)
    return lambda setting: lambda: jax.block_until_ready(compute_outputs(inputs, x, setting))

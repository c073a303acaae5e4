"""ppfkit, through its public API, and the baseline solvers that run on PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import ppfkit
from bench.solvers import Task, Workload, WorkloadFactory, compute_first_bias, evaluate_field


def build_flow(task: Task, **options: Any) -> ppfkit.CNF:
    """Build a `CNF(**options)` with the parameters, dtype and device of `task`."""
    widths = [len(bias) for bias in task.parameters[1:-1:2]]
    flow = ppfkit.CNF(widths, task.parameters[0].shape[1] - 2, **options)
    flow.to(task.device, torch.from_numpy(task.x).dtype)
    with torch.no_grad():
        for parameter, values in zip(flow.parameters(), task.parameters, strict=True):
            parameter.copy_(torch.from_numpy(values))
    return flow


def solve_with_baseline(
    variant: str,
    dynamics: Callable[[Tensor, Tensor], Tensor],
    parameters: list[Tensor],
    x: Tensor,
    tolerance: float,
) -> tuple[Tensor, ...]:
    """Return z and logdet. `dynamics` takes the time, and the state of shape [point, 2]."""
    initial_state = torch.stack([x, torch.zeros_like(x)], 1)
    if variant == "zuko":
        from zuko.utils import odeint

        return odeint(dynamics, initial_state, 0.0, 1.0, parameters, tolerance, tolerance).unbind(1)
    if variant == "torchode":
        import torchode

        term = torchode.ODETerm(dynamics, with_stats=False)
        controller = torchode.IntegralController(tolerance, tolerance, term=term)
        solver = torchode.AutoDiffAdjoint(
            torchode.Tsit5(term), controller, backprop_through_step_size_control=False
        )
        problem = torchode.InitialValueProblem(
            initial_state, torch.zeros_like(x), torch.ones_like(x)
        )
        return solver.solve(problem, dt0=torch.full_like(x, 0.25)).ys[:, -1].unbind(1)
    import torchdiffeq

    times = x.new_tensor([0, 1])
    options = {"norm": lambda error: error.abs().max(), "first_step": 0.25, "step_t": times[1:]}
    arguments = {"rtol": tolerance, "atol": tolerance, "options": options}
    if variant == "torchdiffeq":
        return torchdiffeq.odeint(dynamics, initial_state, times, **arguments)[-1].unbind(1)
    arguments |= {"adjoint_params": parameters, "adjoint_options": {"norm": "seminorm"}}
    return torchdiffeq.odeint_adjoint(dynamics, initial_state, times, **arguments)[-1].unbind(1)


def _solve_mlp_with_baseline(
    variant: str, parameters: list[Tensor], x: Tensor, context: Tensor | None, tolerance: float
) -> tuple[Tensor, ...]:
    first_bias = compute_first_bias(parameters, context)
    # The adjoint solvers require that no parameter is computed from another. first_bias depends
    # on the first weight, so that weight is cloned.
    parameters = [parameters[0].clone(), first_bias, *parameters[2:]]

    def evaluate_dynamics(t: Tensor, state: Tensor) -> Tensor:
        t = t[:, None] if t.dim() else t
        return torch.stack(evaluate_field(torch.tanh, parameters, first_bias, state[:, 0], t), 1)

    return solve_with_baseline(variant, evaluate_dynamics, parameters, x, tolerance)


def add_synchronization(workload: Workload, device: str) -> Workload:
    def run_and_synchronize() -> Sequence[Any]:
        outputs = workload()
        torch.cuda.synchronize()
        return outputs

    return run_and_synchronize if device == "cuda" else workload


def capture_cuda_graph(workload: Workload, device: str) -> Workload:
    """Return a workload that replays a CUDA graph of `workload`. On the CPU, return `workload`."""
    if device != "cuda":
        return workload
    workload()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = [output.detach() for output in workload()]

    # The default argument keeps the workload's input tensors alive for as long as the graph.
    def replay_graph(keep_alive: Workload = workload) -> Sequence[Any]:
        graph.replay()
        return outputs

    return replay_graph


def make_workload(solve: Callable[[], Any], leaves: list[Tensor], with_gradient: bool) -> Workload:
    """Extend `solve`, which returns z and logdet, with the loss's gradients in `leaves`."""

    def run_workload() -> list[Tensor]:
        with torch.set_grad_enabled(with_gradient):
            z, logdet = solve()
        if not with_gradient:
            return [z, logdet]
        return [z, logdet, *torch.autograd.grad((0.5 * z * z - logdet).sum(), leaves)]

    return run_workload


def build_workload_factory(task: Task, variant: str, **options: Any) -> WorkloadFactory:
    x = torch.from_numpy(task.x).to(task.device)
    context = None
    if task.context is not None:
        context = torch.from_numpy(task.context).to(task.device).requires_grad_()

    def build_workload(tolerance: float) -> Workload:
        flow = build_flow(task, rtol=tolerance, atol=tolerance, **options)
        parameters: list[Tensor] = list(flow.parameters())
        leaves = parameters if context is None else [*parameters, context]

        def solve() -> tuple[Tensor, ...]:
            if variant.startswith("ppfkit"):
                return flow(x, context)
            return _solve_mlp_with_baseline(variant, parameters, x, context, tolerance)

        workload = make_workload(solve, leaves, task.with_gradient)
        if "graph" in variant:
            workload = capture_cuda_graph(workload, task.device)
        return add_synchronization(workload, task.device)

    return build_workload

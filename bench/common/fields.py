"""The MLP vector fields that are timed, their inputs, and the reference solutions."""

import functools
import sys
from typing import NamedTuple

import numpy as np
import torch

import ppfkit
from bench.common import CACHE_DIRECTORY
from bench.solvers import Task
from bench.solvers.torch_solvers import build_workload_factory
from ppfkit.models.inputs.batching import SequenceChunks

# "trained" is PPF-D's field on the paper's Hawkes data. "rough" is the default initialisation
# with its weights scaled by 3, which gives a high-curvature field.
FIELD_NAMES = ("trained", "rough")
CONTEXT_WIDTH = 64
# Larger batches repeat these contexts, which bounds the cost of the reference solution.
_MAX_DISTINCT_CONTEXTS = 15_625


class Case(NamedTuple):
    field: str  # one of FIELD_NAMES
    point_count: int
    with_context: bool = False
    with_gradient: bool = True
    device: str = "cpu"


def make_scaled_flow(scale: float, **options: object) -> ppfkit.CNF:
    """Build a seeded `CNF(**options)`, and multiply its weight matrices by `scale`."""
    torch.manual_seed(0)
    flow = ppfkit.CNF(**options)  # type: ignore[arg-type]
    for weight in list(flow.parameters())[::2]:
        weight.data *= scale
    return flow


def _train_field(with_context: bool) -> list[np.ndarray]:
    """Train PPF-D on the paper's Hawkes data. Return its flow's parameters, then test states."""
    torch.manual_seed(0)
    events = ppfkit.paper_dataset("se")
    model = ppfkit.PPFD(hidden=CONTEXT_WIDTH if with_context else 128)
    # The log link follows the paper. After a hazard link, the flow would stay near the identity.
    model.head = ppfkit.FlowHead(model.hidden, link="log", conditional=with_context)
    ppfkit.fit(events, model, epochs=2 if with_context else 4, device="cpu", progress=False)
    batch = SequenceChunks(events.split()[2]).build_batch(np.arange(300), model.device)
    tensors = *model.head.get_submodule("flow").parameters(), model.states(batch)
    return [tensor.detach().numpy() for tensor in tensors]


@functools.cache
def load_field(name: str, with_context: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a field's parameters, and contexts of shape [row, CONTEXT_WIDTH]."""
    if name == "rough":
        flow = make_scaled_flow(3, context=CONTEXT_WIDTH * with_context)
        contexts = torch.randn(_MAX_DISTINCT_CONTEXTS, CONTEXT_WIDTH).numpy()
        return [parameter.detach().numpy() for parameter in flow.parameters()], contexts
    path = CACHE_DIRECTORY / f"trained{'-context' * with_context}.npz"
    if not path.exists():
        print(f"Training the benchmark's field, and caching it in {path}", file=sys.stderr)
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.savez(path, *_train_field(with_context))
    *parameters, states = np.load(path).values()
    return parameters, states[:_MAX_DISTINCT_CONTEXTS, :CONTEXT_WIDTH]


def build_task(case: Case) -> Task:
    parameters, contexts = load_field(case.field, case.with_context)
    x = 1.5 * np.random.default_rng(0).standard_normal(case.point_count, np.float32)
    if not case.with_context:
        return Task(parameters, x, None, case.with_gradient, case.device)
    indices = np.arange(case.point_count) % _MAX_DISTINCT_CONTEXTS
    return Task(parameters, x[indices], contexts[indices], case.with_gradient, case.device)


def compute_reference(case: Case) -> list[np.ndarray]:
    """Solve in float64 at a tolerance of 1e-9. With context, solve only the distinct points."""
    repeat_count = max(case.point_count // _MAX_DISTINCT_CONTEXTS, 1) if case.with_context else 1
    task = build_task(case._replace(point_count=case.point_count // repeat_count, device="cpu"))
    context = None if task.context is None else task.context.astype(float)
    task = task._replace(x=task.x.astype(float), context=context)
    workload = build_workload_factory(task, "ppfkit")(1e-9)
    reference = [tensor.detach().numpy() for tensor in workload()]
    for gradient in reference[2 : 2 + len(task.parameters)]:
        gradient *= repeat_count
    return reference

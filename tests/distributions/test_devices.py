"""The head's device requirements: no CPU tensors, no synchronization and no graph breaks."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ppfkit import FlowHead
from ppfkit.flow.backends import runner
from ppfkit.utils import torch_compat

# Without a GPU, meta tensors are used. They have no values, so any synchronizing read raises.
DEVICE = "cuda" if torch.cuda.is_available() else "meta"
HEAD_OPTIONS = {
    "default": {},
    "log": {"link": "log"},
    "conditional": {"conditional": True},
    "cure_clock_marks": {"never": True, "period": 7.0, "marks": 3},
}
LIKELIHOOD_METHODS = {
    "log_prob": lambda distribution, gaps: distribution.log_prob(gaps),
    "survival": lambda distribution, gaps: distribution.log_survival_function(gaps),
    "cell": lambda distribution, gaps: distribution.log_cell_density(gaps, 0.25),
    "interval": lambda distribution, gaps: distribution.log_interval_prob(gaps, 5.0),
}
OTHER_METHODS = {
    "cdf": lambda distribution, gaps: distribution.cdf(1.5),
    "hazard": lambda distribution, gaps: distribution.log_hazard(gaps),
    "icdf": lambda distribution, gaps: distribution.icdf(0.5, after=gaps),
    "sample": lambda distribution, gaps: distribution.sample((2,)) + distribution.sample(after=2.0),
    "rsample": lambda distribution, gaps: distribution.rsample(),
    "means": lambda distribution, gaps: (
        distribution.finite.mean + distribution.restricted_mean(2.0)
    ),
    "mode": lambda distribution, gaps: distribution.mode,
}


def make_head_and_caller(head_name, is_discretized, device):
    """Return a calibrated head, and a function that applies one of the methods above to it."""
    head, gaps = FlowHead(4, 3, **HEAD_OPTIONS[head_name]), torch.rand(200) * 3 + 0.2
    head.calibrate((gaps * 4).round() / 4 if is_discretized else gaps)
    history, gaps = torch.randn(6, 4, device=device), gaps[:6].to(device)
    kwargs = {"at": gaps.double(), "mark": 1} if head_name == "cure_clock_marks" else {}
    return head.to(device), lambda method: method(head(history, **kwargs), gaps)


class CpuOperationRecorder(TorchDispatchMode):
    """Records the operations that read or return a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if any(getattr(leaf, "is_cpu", False) for leaf in tree_leaves((args, result))):
            self.operations.append(str(operation))
        return result


@contextlib.contextmanager
def forbid_synchronization():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("head_name", "is_discretized"), list(itertools.product(HEAD_OPTIONS, [False, True]))
)
def test_head_stays_on_the_device_and_synchronizes_only_in_solves(
    monkeypatch, head_name, is_discretized
):
    solve_shapes = []

    def solve_identity(config, x, *_, **__):
        solve_shapes.append(x.shape)
        return (x.clone(), torch.zeros_like(x)), None

    monkeypatch.setattr(runner, "forward", solve_identity)
    # The recorder's dispatch mode must not be mistaken for a tracer.
    monkeypatch.setattr(torch_compat, "is_tracing", lambda: False)
    _, call_method = make_head_and_caller(head_name, is_discretized, DEVICE)
    call_method(LIKELIHOOD_METHODS["log_prob"])  # The first call runs a self-check on the CPU.
    for name, method in (LIKELIHOOD_METHODS | OTHER_METHODS).items():
        solve_shapes.clear()
        with CpuOperationRecorder() as recorder, forbid_synchronization():
            if (result := call_method(method)).requires_grad:
                result.sum().backward()
        assert not recorder.operations, name
        if name in LIKELIHOOD_METHODS and not (name == "interval" and is_discretized):
            assert len(solve_shapes) == 1, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head_name", "is_discretized"), [("default", False), ("cure_clock_marks", True)]
)
def test_log_likelihoods_compile_as_one_graph(head_name, is_discretized):
    torch.compiler.reset()
    device = "cuda" if DEVICE == "cuda" else "cpu"
    head, call_method = make_head_and_caller(head_name, is_discretized, device)

    def compute_log_likelihoods():
        names = "log_prob", "survival", "cell"
        return torch.stack([call_method(LIKELIHOOD_METHODS[name]) for name in names])

    compiled = torch.compile(compute_log_likelihoods, fullgraph=True, backend="aot_eager")
    actual, expected = (
        (values := function(), torch.autograd.grad(values.sum(), list(head.parameters())))
        for function in (compiled, compute_log_likelihoods)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_default_link_raises_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr("ppfkit.distributions.heads.has_float64", lambda _: False)
    with pytest.raises(TypeError, match=r"require float64.*history.cpu"):
        FlowHead(4)(torch.zeros(4))
    assert FlowHead(4, link="log")(torch.zeros(4)).log_prob(1.0).isfinite()

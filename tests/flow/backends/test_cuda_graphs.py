"""Solves in CUDA graphs.

Without a GPU, the same launches run in Triton's interpreter, with reads to the host disabled.
"""

import math

import pytest
import torch
from flows import assert_contract, make_flow, make_reference_flow

pytest.importorskip("triton")

import ppfkit
from ppfkit.flow.backends import cuda_graphs
from ppfkit.flow.backends.triton import backend, launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
parametrize_method = pytest.mark.parametrize("method", ["direct", "panels"])


@pytest.fixture
def capture_graph(monkeypatch, unchecked_kernels):
    """Map a function to one that replays its graph and returns the graph's output tensors."""
    monkeypatch.setattr(cuda_graphs, "_captured_buffers", {})

    def simulate_replay(function):
        with monkeypatch.context() as patch:
            patch.setattr(cuda_graphs, "is_capturing", lambda _: True)
            patch.setattr(torch.Tensor, "tolist", None)
            patch.setattr(torch.Tensor, "nonzero", None)
            return function()

    def capture(function):
        function()
        if DEVICE == "cpu":
            return lambda: simulate_replay(function)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = function()
        return lambda: graph.replay() or outputs

    return capture


def run_forward_backward(flow, x):
    x = x.detach().requires_grad_()
    z, logdet = flow(x)
    gradients = torch.autograd.grad((z.sin() - logdet).sum(), [x, *flow.parameters()])
    grad_parameters = torch.cat([gradient.flatten() for gradient in gradients[1:]])
    return z.detach(), logdet.detach(), [gradients[0], grad_parameters]


def make_flow_and_points(method):
    flow = make_flow(2, hidden=(8,), backend="triton", method=method)
    return flow.to(DEVICE), torch.linspace(-0.5, 0.5, 70, device=DEVICE)


def assert_replay_fails(replay, expected_cause):
    """Assert that all outputs are NaN, and that `check_replays` raises exactly once."""
    z, logdet, gradients = replay()
    assert all(values.isnan().all() for values in (z, logdet, *gradients))
    with pytest.raises(ppfkit.SolverError, match=expected_cause):
        ppfkit.check_replays()
    ppfkit.check_replays()


@parametrize_method
def test_replay_uses_updated_points_and_weights(capture_graph, method):
    flow, x = make_flow_and_points(method)
    replay = capture_graph(lambda: run_forward_backward(flow, x))
    with torch.no_grad():
        x.mul_(3)
        flow.layers[0].weight.mul_(1.5)
    z, logdet, gradients = replay()
    expected = run_forward_backward(make_reference_flow(flow, "cpp"), x.cpu().double())
    assert_contract((z, logdet, [gradient.cpu() for gradient in gradients]), expected)
    ppfkit.check_replays()


def test_replay_solves_points_that_no_panel_covers(capture_graph):
    flow, x = make_flow_and_points("panels")
    replay = capture_graph(lambda: run_forward_backward(flow, x))
    x[:3] = torch.tensor([1e6, math.inf, math.nan])
    x[3:] = 5e5  # The points span few roots, which keeps the interpreter fast.
    x[-1] = 6e5  # beyond the last panel
    torch.testing.assert_close(replay(), run_forward_backward(flow, x), equal_nan=True)
    ppfkit.check_replays()


@parametrize_method
def test_failed_replay_returns_nan_and_is_reported_once(capture_graph, method):
    flow, x = make_flow_and_points(method)
    replay = capture_graph(lambda: run_forward_backward(flow, x))
    original_bias = flow.layers[0].bias.detach().clone()
    flow.layers[0].bias.data[0] = math.inf  # tanh saturates, so the field itself stays finite.
    assert_replay_fails(replay, "infinite weights")
    flow.layers[0].bias.data.copy_(original_bias)
    assert replay()[1].isfinite().all()


def test_failure_is_reported_after_later_successful_replays(capture_graph):
    flow, x = make_flow_and_points("direct")
    flow.max_steps = 6
    replay = capture_graph(lambda: run_forward_backward(flow, x))
    flow.layers[1].weight.data *= 100
    assert replay()[0].isnan().all()
    flow.layers[1].weight.data /= 100
    assert replay()[0].isfinite().all()
    with pytest.raises(ppfkit.SolverError, match="step limit"):
        ppfkit.check_replays()


@parametrize_method
def test_tape_overflow_fails_the_replay(capture_graph, monkeypatch, method):
    monkeypatch.setattr(launches, "_compute_tape_capacity", lambda *_: 1)
    flow, x = make_flow_and_points(method)
    replay = capture_graph(lambda: run_forward_backward(flow, x))
    assert_replay_fails(replay, "exceeded the adjoint tape preallocated")


def test_replay_of_solve_returns_each_points_status(capture_graph):
    flow, x = make_flow_and_points("direct")
    flow.max_steps, x[0] = 1, math.nan
    replay = capture_graph(torch.no_grad()(lambda: flow.solve(x)))
    expected_statuses = [ppfkit.Status.NONFINITE_INPUT, ppfkit.Status.STEP_LIMIT]
    assert replay().status[:2].cpu().numpy().tolist() == expected_statuses
    ppfkit.check_replays()
    flow.layers[0].bias.data[0] = math.nan
    assert (replay().status == ppfkit.Status.NONFINITE_WEIGHTS).all()
    with pytest.raises(ppfkit.SolverError):
        ppfkit.check_replays()


@pytest.mark.parametrize(
    ("backend_name", "expected_cause"),
    [("triton", "once before the capture"), ("torch", "PyTorch backend")],
)
def test_uncapturable_call_raises_with_its_cause(monkeypatch, backend_name, expected_cause):
    flow = make_flow(hidden=(3, 2), backend=backend_name).to(DEVICE)
    cached_check_count = backend._run_self_check_once.cache_info().currsize
    monkeypatch.setattr(cuda_graphs, "is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match=expected_cause):
        flow(torch.zeros(3, device=DEVICE))
    assert backend._run_self_check_once.cache_info().currsize == cached_check_count


@needs_gpu
@pytest.mark.parametrize("is_discretized", [False, True])
@pytest.mark.parametrize("capture_mode", ["graphed", "compiled"])
def test_captured_head_matches_eager(capture_mode, is_discretized):
    class LogProbHead(ppfkit.FlowHead):
        def forward(self, history, gaps):
            return super().forward(history).log_prob(gaps)

    head, gaps = LogProbHead(4, 3).cuda(), 3 * torch.rand(2, 5000, device="cuda") + 0.2
    gaps = (4 * gaps).round() / 4 if is_discretized else gaps
    head.calibrate(gaps)
    head.flow.layers[-1].weight.data.normal_(0, 0.2)
    history = torch.randn(2, 5000, 4, device="cuda")

    def compute_log_prob_and_gradients(function):
        log_prob = function(history[1], gaps[1])
        return log_prob.detach().clone(), torch.autograd.grad(log_prob.mean(), [*head.parameters()])

    expected = compute_log_prob_and_gradients(head)
    if capture_mode == "graphed":
        captured_head = torch.cuda.make_graphed_callables(head, (history[0], gaps[0]))
    else:
        captured_head = torch.compile(head, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # torch.compile captures the graph only after its warm-up calls.
        actual = compute_log_prob_and_gradients(captured_head)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    ppfkit.check_replays()

"""The head's Triton kernels, on a GPU or in the interpreter, against float64 on the CPU."""

import copy
import math

import pytest
import torch
from flows import compute_relative_error, compute_value_error

pytest.importorskip("triton")

from ppfkit import FlowHead
from ppfkit.distributions.kernels.triton import density, launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_perturbed_head(component_count):
    """Return a head with a non-identity flow, and the gaps on which it was calibrated.

    The gaps have a spike at a timeout, which follows an interval that contains none.
    """
    head, gaps = FlowHead(4, component_count), torch.empty(3000).exponential_()
    gaps = torch.cat([gaps, 20 + 0.01 * torch.rand(1000)])
    head.calibrate(gaps)
    with torch.no_grad():
        head.link.knots[0] = -0.5  # a heavy tail
        head.linear.weight *= 4
        head.flow.layers[-1].weight.normal_(0, 0.2)
    return head, gaps


def compute_triton_log_prob(head, history, gaps):
    distribution = head.to(DEVICE)(history.to(DEVICE))
    return density.compute_log_prob(distribution.base, distribution.transform, gaps.to(DEVICE))


def backpropagate(log_prob, head, history):
    """Return `log_prob`, and the gradients of `history` and the parameters, on the CPU."""
    cotangent = torch.arange(log_prob.numel()).cos().view(log_prob.shape).to(log_prob)
    gradients = torch.autograd.grad(log_prob, [history, *head.parameters()], cotangent)
    return log_prob.cpu(), [gradient.cpu().double() for gradient in gradients]


def run_triton_and_reference(head, history, gaps):
    reference_head, history = copy.deepcopy(head).double(), history.requires_grad_()
    reference_log_prob = reference_head(history.double()).log_prob(gaps.double())
    expected = backpropagate(reference_log_prob, reference_head, history)
    return backpropagate(compute_triton_log_prob(head, history, gaps), head, history), expected


@pytest.mark.parametrize(
    ("component_count", "dtype", "batch_shape"),
    [(1, torch.float32, ()), (8, torch.float32, ()), (5, torch.float64, (2,)), (64, None, ())],
)
def test_log_prob_and_gradients_match_the_reference(component_count, dtype, batch_shape):
    head, gaps = make_perturbed_head(component_count)
    gaps = torch.cat([gaps[::10], torch.logspace(-6, 2, 50), head.link.knots[1:9]]).to(dtype)
    actual, expected = run_triton_and_reference(head, torch.randn(*batch_shape, len(gaps), 4), gaps)
    assert compute_value_error(actual[0], expected[0]) < 1e-4
    assert max(map(compute_relative_error, actual[1], expected[1])) < 1e-3


@pytest.mark.parametrize("tail_shape", [0, 1e-12, 0.4, 2])
def test_link_is_accurate_over_the_float64_range(tail_shape):
    link = make_perturbed_head(1)[0].link
    link.knots[0] = -tail_shape
    gaps = torch.logspace(-307, 307, 4000, dtype=torch.float64)
    expected = copy.deepcopy(link).double()().build_reference().forward(gaps)
    actual = launches.launch_link(link.to(DEVICE)(), gaps.to(DEVICE))
    assert max(map(compute_value_error, actual, expected)) < 2e-6


def test_gaps_outside_the_support_match_the_reference_and_have_zero_gradient():
    head = make_perturbed_head(3)[0]
    gaps = torch.tensor([1, 0, -1, math.inf, -math.inf, math.nan])
    actual, expected = run_triton_and_reference(head, torch.randn(6, 4), gaps)
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=1e-4, atol=0, equal_nan=True)
    grad_history = actual[1][0]
    assert not grad_history[1:].any()
    assert max(map(compute_relative_error, actual[1], expected[1])) < 1e-3


def test_second_derivative_matches_the_reference():
    head = make_perturbed_head(3)[0]
    history, gaps = torch.randn(6, 4).requires_grad_(), torch.rand(6)
    reference_log_prob = copy.deepcopy(head).double()(history.double()).log_prob(gaps)
    second_derivatives = []
    for log_prob in compute_triton_log_prob(head, history, gaps), reference_log_prob:
        (grad_history,) = torch.autograd.grad(log_prob.sum(), history, create_graph=True)
        second_derivatives += torch.autograd.grad(grad_history.square().sum(), history)
    assert compute_relative_error(*second_derivatives) < 1e-3


def test_unsupported_inputs_fall_back_to_pytorch():
    head, history = make_perturbed_head(2)[0], torch.randn(3, 4)
    assert compute_triton_log_prob(head, history, torch.ones(3, requires_grad=True)) is None
    assert compute_triton_log_prob(head, history, torch.ones(2, 3)) is None
    assert compute_triton_log_prob(head, history[:0], torch.ones(0)) is None
    assert compute_triton_log_prob(head.double(), history.double(), torch.ones(3)) is None
    assert compute_triton_log_prob(FlowHead(4, link="log"), history, torch.ones(3)) is None


@pytest.mark.parametrize(
    ("gradient_index", "expected_cause"),
    [(0, "of the base parameters differs"), (1, "of z differs"), (2, "of logdet differs")],
)
def test_self_check_detects_a_faulty_kernel_before_it_is_used(
    monkeypatch, reset_warnings, gradient_index, expected_cause
):
    original_backward = launches.DensityKernel.backward

    def compute_faulty_gradients(*args):
        gradients = original_backward(*args)
        gradients[gradient_index] *= 1.01
        return gradients

    monkeypatch.setattr(launches.DensityKernel, "backward", compute_faulty_gradients)
    monkeypatch.setattr(launches, "get_self_check_error", launches.get_self_check_error.__wrapped__)
    with pytest.warns(UserWarning, match=f"failed their self-check.*{expected_cause}"):
        assert compute_triton_log_prob(FlowHead(4, 2), torch.randn(3, 4), torch.ones(3)) is None

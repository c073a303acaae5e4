"""Checks conditional probabilities, quantiles and samples after up to 1e11 mean gaps."""

import math

import numpy as np
import pytest
import torch
from flows import make_flow
from scipy import stats

from ppfkit import FlowHead
from ppfkit.distributions.cure import compute_event_probability
from ppfkit.distributions.gap.branch_mixture import BranchMixture
from ppfkit.distributions.heads import ExponentialHead

pytestmark = pytest.mark.usefixtures("head_implementation")
ELAPSED = torch.tensor([0, 1e3, 1e6, 1e9, 1e11], dtype=torch.float64)


def make_unit_link_head(step=0.0, **options):
    head = FlowHead(3, **options).requires_grad_(False)
    head.calibrate([1.0], step)
    return head


def make_distribution(name):
    history = torch.randn(3)
    if name == "exponential":
        return ExponentialHead(3).requires_grad_(False)(history)
    options = {"components": 3, "period": 0.9 if "clock" in name else None}
    head = make_unit_link_head(0.25 * ("rounded" in name), **options)
    head.flow = make_flow(2, hidden=(8,), context=3 * (name == "branches")).requires_grad_(False)
    if head.clock is not None:
        head.clock.set_log_rates(np.repeat([0, -1, 0.5, 0, -2, 1, 0], 48))
        head.requires_grad_(False)
    if name == "branches":
        return BranchMixture(torch.randn(2).log_softmax(0), head(torch.randn(2, 3))).marginalize()
    return head(history, at=0.3)


def compute_conditional_cdf(distribution, gaps):
    start = ELAPSED.expand_as(gaps)
    bounds = torch.stack([start, gaps])
    return compute_event_probability(distribution, bounds, distribution.p_never_after(start))[0]


@pytest.fixture(params=["mixture", "rounded", "clock", "rounded clock", "branches", "exponential"])
def distribution(request):
    return make_distribution(request.param)


def test_exponential_gaps_are_memoryless():
    distribution = make_unit_link_head()(torch.zeros(3))
    probabilities = compute_conditional_cdf(distribution, ELAPSED + 1)
    np.testing.assert_allclose(probabilities, 1 - math.exp(-1), atol=1e-3)
    np.testing.assert_allclose(distribution.icdf(0.5, ELAPSED) - ELAPSED, math.log(2), atol=2e-3)


@pytest.mark.parametrize("name", ["mixture", "branches", "exponential"])
def test_event_probability_matches_the_hazard(name):
    distribution = make_distribution(name)
    expected = -torch.expm1(-distribution.log_hazard(ELAPSED + 0.5).exp())
    actual = compute_conditional_cdf(distribution, ELAPSED + 1)
    np.testing.assert_allclose(actual[1:], expected[1:], atol=2e-3)


def test_quantiles_invert_the_conditional_cdf(distribution):
    levels = torch.tensor([0.05, 0.5, 0.95], dtype=torch.float64)[:, None]
    actual = compute_conditional_cdf(distribution, distribution.icdf(levels, ELAPSED))
    np.testing.assert_allclose(actual, levels.expand_as(actual), atol=2e-3)


def test_samples_follow_the_conditional_cdf(distribution):
    samples = distribution.sample((1000,), after=ELAPSED)
    assert (samples > ELAPSED).all()
    levels = compute_conditional_cdf(distribution, samples)
    assert stats.kstest(levels, "uniform").pvalue.min() > 1e-3


def test_equal_branches_keep_their_weights():
    weights = torch.tensor([0.1, 0.9])
    mixture = BranchMixture(weights.log(), make_unit_link_head()(torch.zeros(2, 3)))
    expected = weights.expand(len(ELAPSED), 2)
    torch.testing.assert_close(mixture.compute_branch_probabilities(ELAPSED), expected)
    intensities = mixture.compute_log_intensities(ELAPSED[1:])[0].exp()
    torch.testing.assert_close(intensities, expected[1:], rtol=1e-4, atol=0)


@pytest.mark.parametrize("never", [False, True])
@pytest.mark.parametrize(
    ("after", "expected_dtype"),
    [(2.0, torch.float32), (torch.ones(1), torch.float32), (ELAPSED, torch.float64)],
)
def test_result_is_float64_only_for_a_float64_tensor(never, after, expected_dtype):
    distribution = make_unit_link_head(never=never)(torch.zeros(3))
    assert distribution.icdf(0.5, after).dtype == expected_dtype
    assert distribution.sample(after=after).dtype == expected_dtype

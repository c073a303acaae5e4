"""Checks the mixture cure model's distribution, and the calibration of its cure fraction."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from ppfkit import FlowHead
from ppfkit.distributions.calibration.cure_fraction import fit_cure_fraction
from ppfkit.distributions.calibration.observations import build_observations


@pytest.fixture(params=[(0, None), (0.25, None), (0, 3.0)], ids=["continuous", "rounded", "clock"])
def head(request):
    step, period = request.param
    head = FlowHead(3, 4, never=True, period=period)
    head.calibrate(np.random.default_rng(0).exponential(size=500), step)
    head.never.initialize_bias(0.3)
    if period:
        torch.nn.init.normal_(head.clock.terms, std=0.2)
    return head


def make_distribution(head, *shape):
    return head(torch.randn(*shape, 3), at=10 * torch.rand(shape))


@torch.no_grad()
def test_density_and_cure_fraction_sum_to_one(head):
    distribution = make_distribution(head, 2)
    edges = torch.linspace(0, 40, 100_001).double()[:, None]
    mass = distribution.log_prob(edges[1:] - 2e-4).exp().sum(0) * 4e-4
    assert distribution.p_never.min() > 0.1
    np.testing.assert_allclose(mass + distribution.p_never, 1, atol=1e-3)
    np.testing.assert_allclose(distribution.log_interval_prob(0, math.inf).exp(), mass, atol=1e-3)
    gaps = torch.tensor([-1, 0.01, 1, 5, 1e4, math.inf])[:, None]
    log_survival = distribution.log_survival_function(gaps)
    np.testing.assert_allclose(distribution.cdf(gaps) + log_survival.exp(), 1, atol=1e-6)
    np.testing.assert_allclose(log_survival[-1].exp(), distribution.p_never, 1e-5)
    log_quotient = distribution.log_prob(gaps) - log_survival
    np.testing.assert_allclose(distribution.log_hazard(gaps)[1:-1], log_quotient[1:-1], 1e-3, 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("after", [None, 1.3])
def test_samples_and_quantiles_follow_the_cdf(head, after):
    distribution = make_distribution(head)
    survival = distribution.log_survival_function(after or 0.0).exp()
    cure_posterior = (distribution.p_never / survival).item()
    assert distribution.p_never_after(after).item() == pytest.approx(cure_posterior, 1e-4)

    def compute_cdf(gaps):
        return (
            1 - distribution.log_survival_function(torch.as_tensor(gaps)).exp() / survival
        ).numpy()

    samples = distribution.sample((20_000,), after=after)
    assert samples.isinf().float().mean() == pytest.approx(cure_posterior, abs=0.015)
    assert (
        stats.kstest(
            samples[samples.isfinite()], lambda g: compute_cdf(g) / (1 - cure_posterior)
        ).pvalue
        > 1e-3
    )
    levels = (1 - cure_posterior) * torch.tensor([0.01, 0.5, 0.99], dtype=torch.float64)
    np.testing.assert_allclose(compute_cdf(distribution.icdf(levels, after)), levels, atol=1e-4)
    quantiles = distribution.icdf(torch.tensor([1.001 - cure_posterior, 1, 1.5, math.nan]), after)
    assert quantiles[:2].isinf().all() and quantiles[2:].isnan().all()


@torch.no_grad()
def test_means_match_samples_and_indexing_preserves_the_cure_fraction(head):
    distribution = make_distribution(head, 2, 3)
    assert distribution.mean.isinf().all() and distribution.restricted_mean(math.inf).isinf().all()
    samples = distribution.sample((40_000,))
    np.testing.assert_allclose(
        distribution.restricted_mean(2.0), samples.clamp(max=2).mean(0), 0.02
    )
    means = samples.masked_fill(samples.isinf(), math.nan).nanmean(0)
    np.testing.assert_allclose(distribution.finite.mean, means, 0.03)
    # torch.sigmoid rounds differently on a strided tensor, so only the logits are exactly equal.
    assert torch.equal(distribution[:, 1].cure.logits, distribution.cure.logits[:, 1])
    np.testing.assert_array_max_ulp(
        distribution[:, 1].p_never.numpy(), distribution.p_never[:, 1].numpy(), 2
    )
    np.testing.assert_allclose(distribution[1].log_prob(0.7), distribution.log_prob(0.7)[1], 1e-5)
    assert distribution.mode.isfinite().all() and distribution.rsample((50,)).isinf().any()


@pytest.mark.parametrize("method", ["log_prob", "cdf", "log_survival_function", "log_hazard"])
def test_padding_has_no_gradient(head, method):
    results = getattr(make_distribution(head, 4), method)(torch.tensor([0, -1, math.inf, math.nan]))
    results.backward(torch.ones(4))
    assert results[3].isnan()
    assert all(p.grad is None or not p.grad.any() for p in head.parameters())


def test_p_never_is_zero_without_a_cure_layer():
    distribution = FlowHead(3)(torch.randn(2, 3))
    assert distribution.p_never.tolist() == [0, 0] and distribution.finite is distribution


def sample_durations(sample_gaps, cure_fraction, seed):
    """Return gaps and censored durations, with uniform censoring times of up to 10 mean gaps."""
    rng = np.random.default_rng(seed)
    gaps = np.where(rng.random(5000) < cure_fraction, np.inf, sample_gaps(rng))
    censoring_times = rng.uniform(0, 10, 5000)
    return gaps[gaps < censoring_times], censoring_times[gaps >= censoring_times]


GAP_SAMPLERS = {
    "exponential": lambda rng: rng.exponential(size=5000),
    "regular": lambda rng: rng.gamma(20, 1 / 20, 5000),
    "two rates": lambda rng: rng.exponential(rng.choice([0.1, 1.5], 5000)),
}


@pytest.mark.parametrize("name", GAP_SAMPLERS)
@pytest.mark.parametrize("cure_fraction", [0, 0.03, 0.6])
def test_calibration_recovers_the_cure_fraction_without_false_positives(name, cure_fraction):
    for seed in range(5):
        gaps, censored = sample_durations(GAP_SAMPLERS[name], cure_fraction, seed)
        estimate = fit_cure_fraction(build_observations(gaps, None, censored, None))[0]
        assert estimate == pytest.approx(cure_fraction, abs=0.025 if cure_fraction else 0)
        assert bool(estimate) == bool(cure_fraction)


@torch.no_grad()
def test_cured_durations_do_not_bias_the_link():
    head = FlowHead(1, never=True)
    gaps, censored = sample_durations(GAP_SAMPLERS["exponential"], 0.4, 0)
    head.calibrate(gaps, waits=censored)
    distribution = head(torch.zeros(1))
    assert distribution.p_never == pytest.approx(0.4, abs=0.03)
    assert distribution.finite.mean == pytest.approx(1, abs=0.07)
    assert distribution.finite.log_hazard(50.0).exp() == pytest.approx(1, abs=0.25)

"""Checks the link that `calibrate` fits, and the resulting distributions."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.random import default_rng
from scipy import special, stats

from bench.common.synthetic_distributions import DISTRIBUTIONS
from ppfkit import FlowHead
from ppfkit.distributions.latent.families import Normal


def fit_marginal(gaps, link="hazard", **options):
    """Return the link's marginal fit: a standard normal base and no flow."""
    head = FlowHead(1, link=link, flow=False).requires_grad_(False)
    head.calibrate(gaps, **options)
    return head(torch.zeros(1))


def compute_mean_log_prob(distribution, gaps):
    return distribution.log_prob(torch.from_numpy(gaps)).mean().item()


def train_head(gaps, step_count=200):
    """Train as a host library would: build the optimizer first, and pass no resolution."""
    head, history = FlowHead(1, 8), torch.ones(1)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    head.calibrate(gaps)
    for _ in range(step_count):
        optimizer.zero_grad()
        head(history).log_prob(torch.from_numpy(gaps)).mean().neg().backward()
        optimizer.step()
    return head.requires_grad_(False)(history)


def test_invert_cumulative_hazard_matches_scipy():
    cumulative_hazard = torch.logspace(-290, 25, 400, dtype=torch.float64)
    cumulative_hazard = torch.cat([cumulative_hazard, torch.linspace(150, 250, 50)])
    expected = -special.ndtri_exp(-cumulative_hazard.numpy())
    x, log_slope = Normal.invert_cumulative_hazard(cumulative_hazard)
    np.testing.assert_allclose(x, expected, 1e-8)
    np.testing.assert_allclose(
        log_slope, -Normal.log_hazard(torch.from_numpy(expected)), 1e-6, 1e-6
    )


def test_exponential_gaps_give_constant_hazard_in_both_tails():
    gaps = default_rng(0).exponential(3, 5000)
    distribution, times = fit_marginal(gaps), torch.logspace(-30, 20, 51).double()
    np.testing.assert_allclose(distribution.log_hazard(times).exp(), 1 / gaps.mean(), 1e-4)
    np.testing.assert_allclose(
        distribution.log_survival_function(times), -times / gaps.mean(), 1e-4
    )
    assert distribution.mean.item() == pytest.approx(gaps.mean(), rel=1e-3)


def test_training_on_exponential_gaps_preserves_hazard_and_mean():
    distribution = train_head(default_rng(0).exponential(1, 20_000), step_count=100)
    assert (distribution.log_hazard(torch.logspace(-4, 2, 13)).abs() < math.log(2)).all()
    assert distribution.mean.item() == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("name", "max_divergence"), [("smooth", 0.003), *((n, 0.03) for n in list(DISTRIBUTIONS)[1:])]
)
def test_marginal_fit_has_small_kl_divergence(name, max_divergence):
    reference, after_long_gap = DISTRIBUTIONS[name], np.zeros(20_000, bool)
    train, test = (reference.sample_gaps(default_rng(seed), after_long_gap) for seed in (0, 1))
    oracle_log_likelihood = np.log(reference.density(test, after_long_gap)).mean()
    divergence = oracle_log_likelihood - compute_mean_log_prob(fit_marginal(np.sort(train)), test)
    assert -1e-3 < divergence < max_divergence


def test_smooth_link_does_not_resolve_narrow_peaks():
    gaps = DISTRIBUTIONS["comb"].sample_gaps(default_rng(0), np.ones(10_000, bool))
    assert (
        compute_mean_log_prob(fit_marginal(gaps, "smooth"), gaps)
        < compute_mean_log_prob(fit_marginal(gaps), gaps) - 0.5
    )


def test_grouping_duplicates_prevents_overfitting():
    gaps, test = default_rng(0).exponential(1, (2, 1000))
    duplicates, groups = np.tile(gaps, 5), np.tile(np.arange(1000), 5)
    grouped, ungrouped = (
        compute_mean_log_prob(fit_marginal(duplicates, groups=g), test) for g in (groups, None)
    )
    assert 0 < -test.mean() - grouped < (-test.mean() - ungrouped) / 10


def test_waits_are_treated_as_right_censored():
    gaps, censoring_times = default_rng(0).exponential(1, (2, 10_000))
    distribution = fit_marginal(
        gaps[gaps < censoring_times], waits=censoring_times[gaps >= censoring_times]
    )
    assert distribution.mean.item() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize("rounded", [False, True])
def test_scaling_gaps_shifts_log_likelihood_by_log_factor(factor, rounded):
    gaps = DISTRIBUTIONS["two boxes"].sample_gaps(default_rng(0), np.ones(3000, bool))
    gaps = gaps.round(1) if rounded else gaps
    unscaled, scaled = (
        compute_mean_log_prob(fit_marginal(gaps * c), gaps * c) for c in (1, factor)
    )
    assert scaled == pytest.approx(unscaled - math.log(factor), abs=1e-4)


def test_gap_beyond_training_support_has_moderate_log_prob():
    distribution = fit_marginal(default_rng(0).uniform(1, 2, 5000))
    assert -20 < distribution.log_prob(4.0) < -5 and distribution.cdf(2.01) > 0.999


def test_timeout_point_mass_is_recovered():
    distribution = fit_marginal(default_rng(0).exponential(1, 5000).clip(max=1.5))
    probability = distribution.log_interval_prob(1.4999, 1.5001).exp().item()
    assert (
        probability == pytest.approx(math.exp(-1.5), abs=0.015) and distribution.cdf(1.51) > 0.999
    )


@pytest.mark.parametrize("storage", ["exact", "float32 times", "outliers"])
def test_rounded_log_likelihood_does_not_exceed_the_oracle(storage):
    step, reference = 0.1, stats.geom(0.4)
    train, test = reference.rvs((2, 4000), random_state=0)
    gaps = train * step
    if storage == "float32 times":
        gaps = np.diff(np.append(0, gaps).cumsum().astype(np.float32))
    if storage == "outliers":
        gaps[::50] += default_rng(0).uniform(-step / 2, step / 2, 80)
    excess = (
        compute_mean_log_prob(train_head(gaps, step_count=60), test * step)
        - reference.logpmf(test).mean()
        + math.log(step)
    )
    assert -0.01 < excess < 0.003


@pytest.mark.parametrize("offset", [0.5, 0.01, 0.25, 1e-5])
def test_shifted_grid_is_detected(offset):
    reference = stats.geom(0.2)
    train, test = reference.rvs((2, 4000), random_state=0)
    distribution = fit_marginal(train + offset)
    assert (
        -0.01
        < compute_mean_log_prob(distribution, test + offset) - reference.logpmf(test).mean()
        < 0.003
    )
    assert stats.kstest(distribution.cdf(distribution.sample((3000,))), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("tie_value", [1e-10, 0.01, 0.25, 0.5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_grid_is_detected_when_ties_are_replaced_by_a_constant(tie_value, dtype):
    counts = default_rng(0).poisson(2, 4000)
    distribution = fit_marginal((np.maximum(counts, tie_value) * 0.1).astype(dtype))
    probabilities = distribution.log_prob(torch.tensor([0.1, 0.2, 0.3])).exp() * 0.1
    np.testing.assert_allclose(probabilities, stats.poisson.pmf([1, 2, 3], 2), atol=0.02)


def test_discretized_hazard_is_stable_in_the_far_tail():
    distribution = fit_marginal(default_rng(0).geometric(0.1, 5000) - 1.0)
    hazards = distribution.log_hazard(torch.logspace(2, 12, 11, dtype=torch.float64).round())
    torch.testing.assert_close(hazards, hazards[:1].expand(11), rtol=0, atol=1e-3)


def test_first_cell_has_the_probability_of_ties():
    distribution = fit_marginal(default_rng(0).geometric(0.8, 10_000) - 1.0)
    assert distribution.cdf(torch.tensor([0.5, 1.5])).tolist() == pytest.approx(
        [0.8, 0.96], abs=0.01
    )


def test_scale_bound_prevents_extreme_samples():
    head, gaps = FlowHead(4, 2), default_rng(0).lognormal(0, 3, 3000)
    head.calibrate(gaps)
    head.linear.bias.data[2:4] = 10  # the log scales
    assert head(torch.randn(100, 4)).sample((1000,)).max() < 20 * gaps.max()


def test_uncalibrated_head_is_approximately_log_normal():
    head, gaps = FlowHead(1), torch.logspace(-9, 9, 200).double()
    distribution = head.requires_grad_(False)(torch.zeros(1))
    np.testing.assert_allclose(distribution.cdf(gaps), stats.lognorm.cdf(gaps, 1), atol=1e-3)
    assert distribution.log_prob(gaps).isfinite().all()


@pytest.mark.parametrize(
    "gaps", [[3.0], [3.0] * 5, [3.0] * 500, [0, 6.0], [0] * 99 + [3.0]], ids=len
)
def test_few_or_equal_gaps_give_a_valid_distribution(gaps):
    distribution = fit_marginal(gaps)
    assert distribution.log_prob(torch.tensor([1e-3, 3.0, 100.0])).isfinite().all()
    assert (
        0 < distribution.mean < 6
        and 0 < distribution.mode < 6
        and (distribution.sample((100,)) > 0).all()
    )


def test_log_link_standardizes_log_gaps():
    head = FlowHead(3, link="log")
    head.calibrate(np.array([0.0, 4.0]), resolution=1.0)
    assert (head.shift.item(), head.scale.item()) == pytest.approx((0, math.log(4)))


@pytest.mark.parametrize(
    ("gaps", "options", "message"),
    [
        ([1.0, -1.0], {}, r"`gaps` must be in \[0, .*got -1.0 at index 1"),
        ([1.0, math.nan], {}, "nan at index 1"),
        ([1e38], {}, r"must be in \[0, 1e\+30\], got 1e\+38"),
        ([0.0], {}, "at least one positive gap"),
        ([], {}, "at least one positive gap"),
        ([[1.0], [1.0, 2.0]], {}, "one array of numbers"),
        ([1.0], {"waits": [math.inf]}, "`waits` must be in .*got inf"),
        ([1.0], {"resolution": -1}, "resolution"),
        ([1.0], {"groups": [0, 1]}, "1 gaps but 2 labels"),
    ],
)
def test_invalid_calibration_arguments_are_named_in_errors(gaps, options, message):
    with pytest.raises(ValueError, match=message):
        FlowHead(3).calibrate(gaps, **options)


def test_calibrate_accepts_series_and_reversed_views():
    gaps = default_rng(0).exponential(1, 100)
    means = [
        fit_marginal(values).mean for values in (gaps, gaps[::-1], pd.Series(gaps, range(5, 105)))
    ]
    torch.testing.assert_close(means[1:], means[:1] * 2)


def test_unknown_link_raises():
    with pytest.raises(ValueError, match="link must be one of"):
        FlowHead(3, link="spline")

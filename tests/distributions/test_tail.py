"""Checks the link's generalized Pareto tail: its formulas, its calibration and its checkpoints."""

import io
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from scipy import stats

from ppfkit import FlowHead
from ppfkit.distributions.calibration.cure_fraction import fit_cure_fraction
from ppfkit.distributions.calibration.observations import build_observations
from ppfkit.distributions.gap.branch_mixture import BranchMixture

SPAN = 100
RENEWAL_GAPS = {
    "Lomax 0.8": stats.lomax(0.8),
    "Lomax 1.5": stats.lomax(1.5),
    "Lomax 3": stats.lomax(3, scale=2),
    "log-normal 1": stats.lognorm(1),
    "log-normal 2": stats.lognorm(2),
    "Weibull 0.4": stats.weibull_min(0.4),
    "Weibull 0.6": stats.weibull_min(0.6),
    "Weibull 2.5": stats.weibull_min(2.5, scale=3),
}


def sample_renewal_durations(distribution, sequence_count, seed, span=SPAN, cure_fraction=0):
    """Return the gaps and the censored durations of sequences that start in the first unit."""
    rng, gaps, censored = np.random.default_rng(seed), [], []
    times = rng.random(sequence_count)
    while len(times):
        is_cured = rng.random(len(times)) < cure_fraction
        next_gaps = np.where(is_cured, np.inf, distribution.rvs(len(times), random_state=rng))
        is_observed = times + next_gaps < span
        gaps.append(next_gaps[is_observed])
        censored.append(span - times[~is_observed])
        times = (times + next_gaps)[is_observed]
    return np.concatenate(gaps), np.concatenate(censored)


def calibrate_head(gaps, censored=(), **options):
    head = FlowHead(1).requires_grad_(False)
    head.calibrate(gaps, waits=censored, **options)
    return head


def make_pareto_head(shape, components=1, **options):
    """Return a head whose marginal fit is the generalized Pareto distribution of scale 1."""
    head = FlowHead(1, components, **options).requires_grad_(False)
    head.link.set_hazard(np.zeros(1), np.ones(1), shape)
    return head


@pytest.mark.usefixtures("head_implementation")
class TestFormulas:
    @pytest.mark.parametrize("shape", [1e-12, 0.3, 2.0])
    def test_methods_match_scipy(self, shape):
        distribution, expected = make_pareto_head(shape)(torch.zeros(1)), stats.genpareto(shape)
        gaps = torch.logspace(-8, 12, 41, dtype=torch.float64)
        log_density, log_survival = expected.logpdf(gaps), expected.logsf(gaps)
        np.testing.assert_allclose(distribution.log_prob(gaps), log_density, 1e-5, 1e-5)
        np.testing.assert_allclose(distribution.log_survival_function(gaps), log_survival, 1e-5)
        np.testing.assert_allclose(
            distribution.log_hazard(gaps), -torch.log1p(shape * gaps), 0, 1e-4
        )
        levels = torch.tensor([1e-9, 0.5, 1 - 1e-9], dtype=torch.float64)
        np.testing.assert_allclose(distribution.icdf(levels), expected.ppf(levels), 1e-4)

    @pytest.mark.parametrize("shape", [0.3, 2.0])
    def test_interval_probability_is_accurate_at_any_width(self, shape):
        low = torch.logspace(-2, 12, 15, dtype=torch.float64)[:, None]
        high = low * (1 + torch.logspace(-12, 0, 37, dtype=torch.float64))
        increment = torch.log1p(shape * (high - low) / (1 + shape * low)) / shape
        expected = torch.log(-torch.expm1(-increment)) - torch.log1p(shape * low) / shape
        actual = make_pareto_head(shape)(torch.zeros(1)).log_interval_prob(low, high)
        assert (actual - expected).abs().max() < 1e-3

    @pytest.mark.parametrize("shape", [0.1, 0.5, 0.9, 1.0, 2.0])
    def test_mean_is_infinite_from_a_shape_of_one(self, shape):
        distribution = make_pareto_head(shape)(torch.zeros(1))
        expected = 1 / (1 - shape) if shape < 1 else math.inf
        assert distribution.mean.item() == pytest.approx(expected, rel=1e-2)
        power = 1 - 1 / shape + 1e-12
        expected_restricted = math.expm1(power * math.log1p(50 * shape)) / (power * shape)
        assert distribution.restricted_mean(torch.tensor([50, math.inf])).tolist() == pytest.approx(
            [expected_restricted, distribution.mean.item()], rel=1e-3
        )

    @pytest.mark.parametrize("options", [{}, {"conditional": True}, {"never": True}], ids=str)
    def test_wide_component_makes_only_its_own_row_infinite(self, options):
        head = make_pareto_head(0.5, components=2, **options).requires_grad_()
        head.linear.weight.data[:, 0] = torch.tensor([0, 0, 5, 0, -20, 0])  # wide, but improbable
        distribution = head(torch.tensor([[0.0], [1.0]]))
        means = distribution.finite.mean
        assert means.isinf().tolist() == [False, True]
        restricted = distribution.restricted_mean(torch.tensor([3, math.inf]))
        (means[0] + restricted[0]).backward()
        assert all(p.grad is None or p.grad.isfinite().all() for p in head.parameters())

    def test_improbable_branch_with_infinite_mean_gives_infinite_mean(self):
        branches = make_pareto_head(1.5, conditional=True)(torch.zeros(2, 1))
        assert BranchMixture(torch.tensor([0, -200.0]), branches).marginalize().mean == math.inf

    @pytest.mark.parametrize("step", [0.0, 0.01])
    @pytest.mark.parametrize("period", [None, 7.0])
    def test_overflowing_samples_stay_finite(self, step, period):
        head = make_pareto_head(2.0, period=period)
        head.link.grid = head.link.grid._replace(step=step)
        head.linear.bias[0] = 10
        distribution = head(torch.zeros(1), at=0.0)
        for gaps in distribution.sample((99,)), distribution.sample((99,), after=1.0):
            assert gaps.isfinite().all() and gaps.max() > 1e36
        assert distribution.icdf(0.99).isfinite() and distribution.mode.isfinite()


@pytest.mark.parametrize("name", RENEWAL_GAPS)
def test_renewal_gaps_give_an_accurate_forecast_and_no_cure_fraction(name):
    truth, elapsed = RENEWAL_GAPS[name], np.array([[45.0, 80.0], [45 + SPAN, 80 + SPAN]])
    expected = -np.expm1(np.diff(truth.logsf(elapsed), axis=0))
    for seed in range(3):
        gaps, censored = sample_renewal_durations(truth, 280, seed)
        assert not fit_cure_fraction(build_observations(gaps, None, censored, None))[0]
        distribution = calibrate_head(gaps, censored)(torch.zeros(1))
        actual = -distribution.log_survival_function(torch.tensor(elapsed)).diff(dim=0).expm1()
        np.testing.assert_allclose(actual, expected, atol=0.12)


def test_cure_fraction_is_found_on_top_of_a_heavy_tail():
    gaps, censored = sample_renewal_durations(stats.lomax(2), 2000, 0, span=20, cure_fraction=0.1)
    head = FlowHead(1, never=True)
    head.calibrate(gaps, waits=censored)
    assert head(torch.zeros(1)).p_never.item() == pytest.approx(0.1, abs=0.01)
    assert 0.5 < head.link().tail_shape < 1.5  # an upper confidence bound of the true 0.5


@pytest.mark.parametrize("resolution", [0, 1])
def test_poisson_process_keeps_an_exponential_tail(resolution):
    for seed in range(10):
        gaps, censored = sample_renewal_durations(stats.expon(scale=3), 100, seed)
        if resolution:
            gaps, censored = gaps.round(), np.floor(censored - 0.5).clip(0) + 0.5
        assert calibrate_head(gaps, censored, resolution=resolution).link().tail_shape == 0


def test_uncensored_gaps_keep_an_exponential_tail():
    gaps = stats.lomax(0.8).rvs(5000, random_state=0)
    assert calibrate_head(gaps).link().tail_shape == 0


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_heavy_tail_is_equivariant_under_scaling(factor):
    gaps, censored = sample_renewal_durations(stats.lomax(0.8), 200, 0)
    test_gaps = torch.logspace(-2, 5, 30, dtype=torch.float64)
    unscaled, scaled = (
        calibrate_head(c * gaps, c * censored)(torch.zeros(1)).log_prob(c * test_gaps)
        for c in (1, factor)
    )
    np.testing.assert_allclose(scaled, unscaled - math.log(factor), atol=1e-4)


def test_deleting_the_largest_gap_barely_moves_the_tail():
    gaps, censored = sample_renewal_durations(stats.lomax(0.8), 280, 0)
    first, second = (
        calibrate_head(g, censored)(torch.zeros(1)).icdf(0.5, after=60.0).item()
        for g in (gaps, np.delete(gaps, gaps.argmax()))
    )
    assert first == pytest.approx(second, rel=0.05)


def test_timeout_within_a_heavy_tail_is_resolved():
    gaps, censored = sample_renewal_durations(stats.lomax(0.8), 1000, 0)
    gaps = np.append(gaps, np.random.default_rng(0).uniform(5, 5.05, 1000))
    head = calibrate_head(gaps, censored)
    probability = head(torch.zeros(1)).log_interval_prob(5.0, 5.05).exp().item()
    assert head.link().tail_shape > 0.8
    assert probability == pytest.approx(((gaps > 5) & (gaps < 5.05)).mean(), rel=0.25)


@pytest.mark.parametrize(
    "gaps", [[3.0], [3.0] * 500, [0, 6.0], [0] * 99 + [3.0], [1e-20, 1e20] * 20], ids=len
)
@pytest.mark.parametrize(
    "censored", [[0.0], [3.0] * 50, [1e4] * 50, [1e30] * 5], ids=lambda c: c[0]
)
@pytest.mark.parametrize("never", [False, True])
def test_degenerate_durations_give_a_valid_link(gaps, censored, never):
    head = FlowHead(1, never=never)
    head.calibrate(gaps, waits=censored)
    assert head(torch.zeros(1)).log_prob(torch.tensor([1e-3, 3.0, 1e5])).isfinite().all()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_tail_survives_each_kind_of_checkpoint(tmp_path):
    head, history, gaps = make_pareto_head(0.7), torch.ones(1), torch.tensor([0.5, 1e4])
    loaded, sharded, buffer = FlowHead(1), FlowHead(1), io.BytesIO()
    loaded.load_state_dict(head.state_dict())
    dcp.save(head.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(sharded.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    torch.save(head, buffer)
    unpickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    for restored in loaded, sharded, unpickled:
        assert torch.equal(restored(history).log_prob(gaps), head(history).log_prob(gaps))

"""Checks the gap distribution against SciPy, closed forms and integrals of its density."""

import copy
import math

import numpy as np
import pytest
import torch
from flows import make_flow
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppfkit import FlowHead
from ppfkit.distributions.heads import ExponentialHead

pytestmark = pytest.mark.usefixtures("head_implementation")
STEP = 0.3


class ClockedHead(FlowHead):
    """A head with a nonuniform clock, which derives `at` from each history."""

    def forward(self, history):
        return super().forward(history, at=3.77 * history.detach().double().sum(-1).round())

    def fit_observations(self, observations):
        super().fit_observations(observations)
        self.clock.set_log_rates(np.repeat([0, -1, 0.5, 0, -2, 1, 0], 48))


class MarkedHead(FlowHead):
    """A head that derives `mark` from each history."""

    def forward(self, history):
        return super().forward(history, mark=(history[..., 0] > 0).long())


HEAD_FACTORIES = {
    "log link": lambda: FlowHead(3, link="log"),
    "mixture": lambda: FlowHead(3, 4),
    "rounded": lambda: FlowHead(3, 4),
    "clock": lambda: ClockedHead(3, 4, period=2.1),
    "rounded clock": lambda: ClockedHead(3, 4, period=2.1),
    "heavy tail": lambda: FlowHead(3, 4),
    "rounded clock, heavy tail": lambda: ClockedHead(3, 4, period=2.1),
    "conditional": lambda: FlowHead(3, 2, conditional=True),
    "marks": lambda: MarkedHead(3, 2, marks=2),
    "no flow": lambda: FlowHead(3, 4, flow=False),
    "exponential": lambda: ExponentialHead(3),
}


@pytest.fixture(params=HEAD_FACTORIES)
def head(request):
    head = HEAD_FACTORIES[request.param]()
    rng = np.random.default_rng(0)
    gaps = np.append(rng.exponential(1, 1000), rng.uniform(2, 2.5, 500))
    head.calibrate(gaps, STEP if "rounded" in request.param else None)
    if getattr(head, "link", None):
        torch.nn.init.uniform_(head.linear.weight, -0.5, 0.5)
    if "heavy tail" in request.param:
        knots, rates = head.link.knots.double().numpy(), head.link.log_rates.double().exp().numpy()
        head.link.set_hazard(knots[knots < 2.1], rates[knots < 2.1], tail_shape=0.15)
    if getattr(head, "flow", None):
        head.flow = make_flow(2.5, context=head.flow.context)
    return head


def copy_as_float64(head, tolerance=1e-11):
    head = copy.deepcopy(head).double()
    if getattr(head, "flow", None):
        head.flow.rtol = head.flow.atol = tolerance
    return head


def test_log_link_is_initially_log_normal_to_40_standard_deviations():
    head, history = FlowHead(3, link="log"), torch.randn(3)
    head.calibrate([0.5, 2.0])
    loc, log_scale = head.linear(history).tolist()
    reference = stats.lognorm(math.exp(log_scale) * math.log(2), scale=2**loc)
    gaps = torch.tensor(2.0 ** (loc + math.exp(log_scale) * np.linspace(-40, 40, 33)))
    with torch.no_grad():
        distribution = head(history)
        np.testing.assert_allclose(distribution.log_prob(gaps), reference.logpdf(gaps), 2e-5, 1e-5)
        np.testing.assert_allclose(
            distribution.log_survival_function(gaps), reference.logsf(gaps), 2e-4, 1e-30
        )
        np.testing.assert_allclose(distribution.cdf(gaps), reference.cdf(gaps), 2e-4, 1e-30)
        np.testing.assert_allclose(
            distribution.log_hazard(gaps),
            reference.logpdf(gaps) - reference.logsf(gaps),
            2e-5,
            1e-5,
        )
        levels = torch.tensor([1e-200, 1e-9, 0.3, 1 - 1e-12], dtype=torch.float64)
        np.testing.assert_allclose(distribution.icdf(levels), reference.ppf(levels), 1e-4)


def test_exponential_head_has_constant_hazard():
    with torch.no_grad():
        distribution = ExponentialHead(3).double()(torch.ones(3).double())
        gaps = torch.logspace(-20, 3, 24).double()
        rate = distribution.log_hazard(1.0).exp().item()
        np.testing.assert_allclose(
            distribution.log_prob(gaps), stats.expon.logpdf(gaps, scale=1 / rate)
        )
        np.testing.assert_allclose(distribution.cdf(gaps), stats.expon.cdf(gaps, scale=1 / rate))


def test_density_cdf_survival_and_hazard_agree(head):
    distribution = copy_as_float64(head)(torch.randn(2, 3).double())
    gaps = torch.logspace(-2, 1, 9).double()[:, None].repeat(1, 2).requires_grad_()
    cdf = distribution.cdf(gaps)
    log_density = distribution.log_prob(gaps)
    log_survival = distribution.log_survival_function(gaps)
    # A low clock rate narrows a cell, whose probability then comes from a series accurate to 1e-5.
    uses_series = isinstance(head, ClockedHead) and head.link.grid.step
    tolerances = {"rtol": 1e-5, "atol": 0} if uses_series else {}
    torch.testing.assert_close(
        torch.autograd.grad(cdf.sum(), gaps)[0], log_density.exp(), **tolerances
    )
    torch.testing.assert_close(log_survival.exp(), 1 - cdf)
    torch.testing.assert_close(distribution.log_hazard(gaps), log_density - log_survival)


@pytest.mark.parametrize("after", [None, 0.7, 30.0])
def test_quantiles_invert_the_cdf(head, after):
    distribution = head(torch.randn(5, 3))
    levels = torch.tensor([1e-3, 0.05, 0.5, 0.95, 0.99999])[:, None]
    log_survival = distribution.log_survival_function(
        distribution.icdf(levels, after)
    ) - distribution.log_survival_function(after or 0)
    torch.testing.assert_close(
        log_survival, torch.log1p(-levels).expand(5, 5), rtol=1e-3, atol=3e-4
    )
    assert distribution.icdf(torch.tensor([[0.0], [1.0]]), after)[:, 0].tolist() == pytest.approx(
        [after or 0, math.inf]
    )


@given(seed=st.integers(0, 1000), spread=st.floats(0.1, 30))
def test_quantiles_invert_the_cdf_for_separated_components(seed, spread):
    torch.manual_seed(seed)
    head, levels = FlowHead(3, 5, flow=False).double(), torch.rand(40, 1).double()
    head.linear.weight.data[:5] *= spread
    distribution = head(torch.randn(8, 3).double())
    torch.testing.assert_close(distribution.cdf(distribution.icdf(levels)), levels.expand(40, 8))


@pytest.mark.parametrize("level", [1e-3, 1e-17, 1e-18, 1e-30])
def test_extreme_mixture_quantiles_match_float64(level):
    head, history = FlowHead(3, 5, flow=False), torch.randn(20, 3)
    quantiles = head(history).icdf(level).double()
    cdf = head.double()(history.double()).cdf(quantiles)
    torch.testing.assert_close(cdf, torch.full_like(cdf, level), rtol=1e-3, atol=0)


def test_quantiles_are_differentiable(head):
    head, history = copy_as_float64(head), torch.randn(2, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda h: head(h).icdf(0.3), history, eps=1e-4, rtol=1e-4)


@pytest.mark.parametrize("after", [None, 0.0, 1.5, 1e3])
def test_samples_follow_the_cdf(head, after):
    with torch.no_grad():
        distribution = head(torch.randn(2, 3))
        samples = distribution.sample((3000,), after=after)
        log_survival = distribution.log_survival_function(
            samples
        ) - distribution.log_survival_function(after or 0)
    assert (samples > (after or 0)).all()
    assert min(stats.kstest(-column, "expon").pvalue for column in log_survival.T) > 1e-3


def test_rsample_gradient_equals_quantile_gradient(head):
    head, history = copy_as_float64(head), torch.randn(5, 3).double().requires_grad_()
    samples = head(history).rsample((4,))
    quantile = head(history).icdf(head(history).cdf(samples).detach())
    inputs = history, *head.parameters()
    gradients = [torch.autograd.grad(value.sum(), inputs) for value in (samples, quantile)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    assert head(history).has_rsample and gradients[0][0].abs().min() > 0


def get_breakpoints(head, history):
    """Return the gaps at which the density is discontinuous."""
    if getattr(head, "link", None) is None:
        return torch.zeros(0).double()
    if head.link.grid.step:
        return torch.arange(0.5, 400).double() * STEP
    if head.clock is None:
        return head.link.knots.double()
    clock = head(history[None]).transform.parts[0]
    edges = clock.get_breakpoints()[:, 0] + head.clock.period * torch.arange(30)[:, None]
    return torch.cat([clock.inverse(head.link.knots.double()), edges.flatten()]).detach()


def compute_log_integral(head, history, low, high, log_weight=lambda gap: 0):
    """Integrate the density in float64, by Gauss-Legendre quadrature between its breakpoints."""
    breakpoints = get_breakpoints(head, history).unique()
    interior_edges = (
        low * (high / low) ** torch.linspace(0, 1, 3 + int(8 * math.log(high / low)))[1:-1].double()
    )
    edges = torch.cat(
        [
            torch.stack([low, high]),
            interior_edges,
            breakpoints[(breakpoints > low) & (breakpoints < high)],
        ]
    )
    edges = edges.unique()[:, None]
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(4))
    radius = edges.diff(dim=0) / 2
    points = edges[:-1] + radius * (nodes + 1)
    terms = head(history).log_prob(points) + (radius * weights).log() + log_weight(points)
    return terms.flatten().logsumexp(0)


def test_log_interval_prob_matches_quadrature_at_any_width(head):
    history, reference_head = torch.randn(3), copy_as_float64(head, 1e-7)
    gaps = torch.cat([torch.logspace(-3, 1.7, 14).double(), get_breakpoints(head, history)[5:6]])[
        :, None
    ]
    widths = gaps * torch.cat([torch.logspace(-12, -3, 4), torch.logspace(-2.7, 0.25, 8)])
    low, high = (gaps - widths / 2).flatten(), (gaps + widths / 2).flatten()
    with torch.no_grad():
        actual = head(history).log_interval_prob(low, high)
        expected = [
            compute_log_integral(reference_head, history.double(), *ends)
            for ends in zip(low, high, strict=True)
        ]
    assert (actual - torch.stack(expected)).abs().max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0.01, 1.0, 2.2, math.inf])
def test_density_is_normalized_and_means_match_quadrature(head, limit):
    history, reference_head = torch.randn(3), copy_as_float64(head, 1e-7)
    ends = torch.tensor([1e-14, 1e30]).double()
    with torch.no_grad():
        distribution = head(history)
        total = compute_log_integral(reference_head, history.double(), *ends)
        expected = compute_log_integral(
            reference_head, history.double(), *ends, lambda gap: gap.clamp(max=limit).log()
        )
        assert total.item() == pytest.approx(0, abs=1e-3)
        is_heavy_tailed = expected > math.log(1e4)  # The far log-normal tail dominates the mean.
        mean = distribution.restricted_mean(limit).item()
        assert mean == pytest.approx(expected.exp().item(), rel=1e-2 if is_heavy_tailed else 1e-3)
        assert limit < math.inf or distribution.mean == distribution.restricted_mean(limit)


def test_restricted_mean_gradient_matches_survival_integral(head):
    head, history = copy_as_float64(head, 1e-6), torch.randn(3).double().requires_grad_()
    gaps, limit = torch.linspace(0, 3, 3001).double(), torch.tensor(3.0, requires_grad=True)
    survival, distribution = head(history).log_survival_function(gaps).exp(), head(history)
    inputs = history, *head.parameters()
    expected = torch.autograd.grad(torch.trapezoid(survival, gaps), inputs)
    *gradients, grad_limit = torch.autograd.grad(
        distribution.restricted_mean(limit), (*inputs, limit)
    )
    torch.testing.assert_close(tuple(gradients), expected, rtol=1e-2, atol=2e-3)
    assert grad_limit.item() == pytest.approx(survival[-1].item(), abs=2e-3)


def test_mean_and_mode_resolve_a_narrow_component():
    head = FlowHead(1, 2)
    head.calibrate(np.random.default_rng(0).lognormal(0, 2, 2000))
    head.linear.bias.data[:] = torch.tensor([1.234, 0, -6, 0, 20, 0])
    distribution = head(torch.zeros(1))
    median = distribution.icdf(0.5).item()
    assert (distribution.mean.item(), distribution.mode.item()) == pytest.approx(
        (median, median), rel=2e-3
    )


def test_mode_maximizes_the_density(head):
    distribution, gaps = head(torch.randn(3, 3)), torch.logspace(-5, 2, 3000)[:, None]
    with torch.no_grad():
        densities = distribution.log_prob(gaps).masked_fill(
            distribution.cdf(gaps) < 1e-4, -math.inf
        )
        assert (distribution.log_prob(distribution.mode) > densities.amax(0) - 1e-3).all()


def test_means_handle_nonpositive_limits_and_nan_histories(head):
    history = torch.randn(3, 3)
    means = head(history).restricted_mean(torch.tensor([0, -1, math.nan]))
    assert means[:2].tolist() == [0, -1] and means[2].isnan()
    expected = head(history).mean
    history[0] = math.nan
    assert head(history).mean[0].isnan()
    torch.testing.assert_close(head(history).mean[1:], expected[1:])


@pytest.mark.parametrize(
    "index",
    [1, (0, 2), (..., -1), (slice(None), None), torch.tensor([[True, False, True]] * 2), [1, 1]],
    ids=str,
)
def test_batch_indexing_matches_tensor_indexing(head, index):
    distribution, gaps = head(torch.randn(2, 1, 3)).expand((2, 3)), torch.rand(2, 3)
    assert distribution[index].batch_shape == gaps[index].shape
    torch.testing.assert_close(
        distribution[index].log_prob(gaps[index]), distribution.log_prob(gaps)[index]
    )
    with pytest.raises(IndexError):
        distribution[0, 0, 0]


def test_log_interval_prob_handles_unbounded_and_empty_intervals(head):
    distribution, gaps = head(torch.randn(3)), torch.logspace(-3, 3, 7)
    torch.testing.assert_close(
        distribution.log_interval_prob(-1, gaps).exp(),
        distribution.cdf(gaps),
        rtol=1e-4,
        atol=1e-30,
    )
    survival = distribution.log_survival_function(gaps)
    torch.testing.assert_close(
        distribution.log_interval_prob(gaps, math.inf), survival, rtol=1e-4, atol=1e-5
    )
    assert distribution.log_interval_prob(0, math.inf).item() == pytest.approx(0, abs=1e-6)
    assert (
        distribution.log_interval_prob(2.0, 2.0)
        == distribution.log_interval_prob(-2, -1)
        == -math.inf
    )


@pytest.mark.parametrize("padding", [0.0, -1.0, math.inf, math.nan, 1e-30, 1e30])
def test_masked_padding_does_not_affect_gradients(head, padding):
    history = torch.randn(4, 3)

    def compute_gradient(last_gap):
        distribution, gaps = head(history), torch.tensor([0.5, 1.0, 2.0, last_gap])
        values = (
            distribution.log_prob(gaps)
            + distribution.cdf(gaps)
            + distribution.log_survival_function(gaps)
            + distribution.log_hazard(gaps)
        )
        values = values + distribution.log_interval_prob(gaps - 0.1, gaps + 0.1)
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(values[:3].sum(), list(head.parameters()))]
        )

    torch.testing.assert_close(compute_gradient(padding), compute_gradient(1.0), rtol=0, atol=0)


def test_shapes_broadcast_and_expand(head):
    distribution = head(torch.randn(2, 1, 3))
    assert (distribution.batch_shape, distribution.event_shape) == ((2, 1), ())
    expanded, gaps = distribution.expand((4, 2, 5)), torch.rand(5)
    assert distribution.sample((7,)).shape == (7, 2, 1) and expanded.sample((1, 3)).shape == (
        1,
        3,
        4,
        2,
        5,
    )
    assert distribution.sample((7,), after=gaps).shape == (7, 2, 5)
    assert distribution.support.check(expanded.sample()).all()
    for method in "log_prob", "cdf", "icdf", "log_survival_function", "log_hazard":
        assert getattr(distribution, method)(0.5).shape == (2, 1)
        torch.testing.assert_close(
            getattr(expanded, method)(gaps), getattr(distribution, method)(gaps).expand(4, 2, 5)
        )
    assert (
        distribution.log_interval_prob(gaps, 2).shape
        == distribution.restricted_mean(gaps).shape
        == (2, 5)
    )
    assert distribution.mean.shape == distribution.mode.shape == (2, 1) and distribution.rsample(
        (3,)
    ).shape == (3, 2, 1)
    assert head(torch.randn(0, 3)).mean.shape == head(torch.randn(0, 3)).mode.shape == (0,)
    assert head(torch.randn(0, 3)).icdf(0.5).shape == head(torch.randn(0, 3)).sample().shape == (0,)


def test_ifl_tpp_calling_pattern_gives_finite_gradients():
    head, gaps = FlowHead(3, 2), torch.rand(4, 6)
    mask = (torch.arange(6) < torch.tensor([[0], [2], [5], [3]])).float()
    gaps[mask == 0] = 1e-10
    distribution = head(torch.randn(4, 6, 3))
    log_p = distribution.log_prob(gaps)
    log_p += torch.randn(4, 6)
    log_p *= mask
    survival = distribution.log_survival_function(gaps).gather(1, mask.sum(1, keepdim=True).long())
    (log_p.sum() + survival.sum()).backward()
    assert log_p.isfinite().all() and all(p.grad.isfinite().all() for p in head.parameters())
    assert distribution.sample().shape == (4, 6)


@pytest.mark.parametrize("width", [0, 2])
def test_flow_works_in_transformed_distribution(width):
    flow = make_flow(2, context=width)
    context = torch.randn(4, 2) if width else None
    x = torch.randn(4)
    base = torch.distributions.Normal(0.0, 1.0)
    distribution = torch.distributions.TransformedDistribution(base, flow.transform(context).inv)
    z, logdet = flow(x, context)
    torch.testing.assert_close(distribution.log_prob(x), base.log_prob(z) + logdet)
    torch.testing.assert_close(distribution.icdf(distribution.cdf(x)), x, rtol=1e-3, atol=1e-3)
    assert distribution.rsample((3,)).shape == (3, 4)[: 1 + bool(width)]
    distribution.sample()
    copy.deepcopy(flow.transform())


@pytest.mark.slow
def test_each_mark_learns_a_separate_flow():
    marks, head = torch.randint(2, (2000,)), FlowHead(1, link="log", marks=2)
    gaps = torch.empty(2000).exponential_() ** (1 - 2 * marks)  # The marks have opposite skews.
    head.calibrate(gaps)
    optimizer, history = torch.optim.Adam(head.parameters(), 2e-2), torch.zeros(2000, 1)
    for _ in range(150):
        loss = -head(history, mark=marks).log_prob(gaps).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    medians = head(history[:2], mark=torch.arange(2)).icdf(0.5).tolist()
    assert medians == pytest.approx([math.log(2), 1 / math.log(2)], rel=0.1)
    with pytest.raises(ValueError, match="`mark` is required because this FlowHead has marks=2"):
        head(history)


def test_cell_width_must_be_positive():
    with pytest.raises(ValueError, match="width must be positive, not 0"):
        FlowHead(2)(torch.zeros(2)).log_cell_density(1.0, 0)

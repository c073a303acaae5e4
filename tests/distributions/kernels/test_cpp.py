"""Tests the head's C++ kernels against the float64 PyTorch reference on every instruction set."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from flows import compute_relative_error, compute_value_error, concat_flattened, make_flow
from scipy import stats

from bench.common.synthetic_distributions import DISTRIBUTIONS
from ppfkit import FlowHead
from ppfkit.distributions.clock import BIN_COUNT, ClockTransform
from ppfkit.distributions.kernels import dispatch
from ppfkit.distributions.latent.families import Normal
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.link import HazardTransform
from ppfkit.distributions.transforms import FlowTransform, Interval
from ppfkit.flow.backends import cpp

ERROR_BOUNDS = {torch.float32: 2e-4, torch.float64: 1e-9}


@pytest.fixture(params=cpp.INSTRUCTION_SETS, autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpp, "instruction_set", request.param)


@pytest.fixture(params=ERROR_BOUNDS, ids=str)
def dtype(request):
    return request.param


def compute_values_and_gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    values = function(*leaves)
    values = torch.cat([t.flatten() for t in ([values] if torch.is_tensor(values) else values)])
    weights = 1 + 0.5 * torch.arange(len(values)).cos()
    return values, torch.autograd.grad(values @ weights.to(values), leaves, materialize_grads=True)


def assert_matches_reference(function, tensors, bound):
    """Compare values and gradients with the reference, run on the same inputs in float64."""
    values, gradients = compute_values_and_gradients(function, tensors)
    with mock.patch.object(dispatch, "load_extension", lambda: None):
        expected_values, expected_gradients = compute_values_and_gradients(
            function, [tensor.double() for tensor in tensors]
        )
    assert compute_value_error(values, expected_values) < bound
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= 10 * bound * expected.norm().clamp(min=1)


def make_packed_parameters(batch_shape, component_count, dtype):
    return torch.randn(*batch_shape, 3 * component_count if component_count > 1 else 2).to(dtype)


def compute_log_interval_prob(base, z):
    log_width = (7 * z.detach().float().sin().round(decimals=1) - 5).to(z)
    return base.log_interval_prob(z, z + log_width.exp(), log_width)


QUANTITIES = {
    "density": BaseDistribution.log_density,
    "survival": BaseDistribution.log_survival,
    "cdf": BaseDistribution.cdf,
    "hazard": BaseDistribution.log_hazard,
    "interval": compute_log_interval_prob,
    "interval from -inf": lambda base, z: base.log_interval_prob(
        0 * z - math.inf, z, 0 * z + math.inf
    ),
    "interval to inf": lambda base, z: base.log_interval_prob(
        z, 0 * z + math.inf, 0 * z + math.inf
    ),
    "quantile": BaseDistribution.icdf_from_logit,
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_mixture_matches_reference_across_component_counts_and_tails(name, dtype):
    for component_count in 1, 2, 5, 8, 11, 63, 64, 83:
        for z_scale, max_log_scale in (1, 0.0), (30, 0.7):
            row_count = 37 - component_count % 17
            assert_matches_reference(
                lambda p, z, max_log_scale=max_log_scale: QUANTITIES[name](
                    BaseDistribution(Normal, p, max_log_scale), z
                ),
                [
                    make_packed_parameters([row_count], component_count, dtype),
                    z_scale * torch.randn(row_count).to(dtype),
                ],
                # The reference's series for a narrow interval is accurate only to 1e-5.
                max(ERROR_BOUNDS[dtype], 1e-7 * (name == "interval")),
            )


@pytest.mark.parametrize(
    ("batch_shape", "point_shape"),
    [
        ((), (1003,)),
        ((3,), (205, 3)),
        ((70,), (3, 70)),
        ((5, 1), (5, 9)),
        ((4, 6), (4, 1)),
        ((2, 1, 3), (4, 1)),
        ((9,), ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("component_count", [3, 70])
def test_mixture_broadcasts_like_the_reference(batch_shape, point_shape, component_count):
    tensors = [
        make_packed_parameters(batch_shape, component_count, torch.float64),
        torch.randn(point_shape).double(),
    ]
    for name in "density", "quantile":
        assert_matches_reference(
            lambda p, z, name=name: QUANTITIES[name](BaseDistribution(Normal, p), z), tensors, 1e-9
        )


def test_survival_near_one_keeps_relative_accuracy(dtype):
    base = BaseDistribution(Normal, 0.1 * make_packed_parameters([], 4, dtype))
    z = torch.linspace(-9, -3, 7).to(dtype)
    torch.testing.assert_close(-base.log_survival(z).expm1(), base.cdf(z), rtol=1e-4, atol=0)


def test_far_tail_hazard_equals_that_of_the_widest_component(dtype):
    base = BaseDistribution(Normal, make_packed_parameters([], 4, dtype))
    z = torch.logspace(4, 15, 12).to(dtype)
    _, loc, log_scale, _ = base.unpack()
    expected = (z - loc[log_scale.argmax()]).log() - 2 * log_scale.max()
    torch.testing.assert_close(base.log_hazard(z), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("component_count", [1, 4, 64])
def test_merged_branches_match_reference(component_count, dtype):
    def compute_log_density(parameters, branch_logits, z):
        branches = BaseDistribution(Normal, parameters, 0.7)
        return branches.merge_branches(branch_logits.log_softmax(-1)).log_density(z)

    tensors = [
        make_packed_parameters([5, 21], component_count, dtype),
        torch.randn(5, 21),
        torch.randn(5),
    ]
    assert_matches_reference(
        compute_log_density, [tensor.to(dtype) for tensor in tensors], ERROR_BOUNDS[dtype]
    )


@pytest.mark.slow
@pytest.mark.parametrize("component_count", [1, 5, 70])
@pytest.mark.parametrize("lower_bound", [None, -math.inf, 0.5, 40.0])
def test_samples_follow_the_distribution_and_are_uncorrelated(component_count, lower_bound, dtype):
    base = BaseDistribution(Normal, 0.5 * make_packed_parameters([3], component_count, dtype))
    shape = torch.Size([20_000, 3])
    if lower_bound is None:
        samples, log_survival_at_bound = base.sample(shape), 0
    else:
        samples = base.sample_above(shape, torch.tensor(lower_bound, dtype=dtype))
        log_survival_at_bound = base.unpack().log_survival(
            torch.tensor(max(lower_bound, -1e3)).double()
        )
    uniform = (base.unpack().log_survival(samples.double()) - log_survival_at_bound).exp()
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 1e-4
    adjacent_samples = torch.stack([*uniform[1:].T, *uniform[:-1].T])
    assert (torch.corrcoef(adjacent_samples) - torch.eye(6)).abs().max() < 0.03


def test_samples_are_determined_by_the_seed():
    base = BaseDistribution(Normal, make_packed_parameters([7], 3, torch.float32))
    shape = torch.Size([50, 7])
    first, second = (torch.manual_seed(1) and base.sample(shape) for _ in range(2))
    assert torch.equal(first, second) and not (first == base.sample(shape)).any()


@pytest.mark.parametrize("component_count", [3, 64])
def test_nan_row_affects_only_its_own_output(component_count):
    parameters = make_packed_parameters([20], component_count, torch.float32)
    parameters[4] = math.nan
    base = BaseDistribution(Normal, parameters.requires_grad_(), 0.7)
    is_finite_row = torch.arange(20) != 4
    for values in (
        *(compute_quantity(base, torch.randn(20)) for compute_quantity in QUANTITIES.values()),
        base.sample(is_finite_row.shape),
    ):
        assert torch.equal(values.isfinite(), is_finite_row)
        (gradient,) = torch.autograd.grad(values[is_finite_row].sum(), parameters)
        assert gradient[is_finite_row].isfinite().all()


@pytest.fixture(scope="module", params=[0, 0.7], ids=["exponential tail", "heavy tail"])
def comb_link(request):
    head = FlowHead(1)
    head.calibrate(DISTRIBUTIONS["comb"].sample_gaps(np.random.default_rng(0), np.ones(5000, bool)))
    head.link.knots[0] = -request.param
    return head.link


def test_link_matches_reference(comb_link, dtype):
    def build_link(like):
        return HazardTransform(comb_link.knots.to(like), comb_link.log_rates.to(like))

    def transform_interval(gaps, like):
        widths = gaps.detach() * torch.logspace(-13, 0, len(gaps), dtype=torch.float64)
        return build_link(like).transform_interval(Interval(gaps, gaps + widths, widths.log()))

    bound = 1e-6  # the accuracy of float32, and of the reference's far-tail series
    like = torch.zeros((), dtype=dtype)
    for gaps in 10 * torch.rand(301).double(), torch.logspace(-200, 25, 90, dtype=torch.float64):
        assert_matches_reference(
            lambda g, like: build_link(like).forward(g.exp()), [gaps.log(), like], bound
        )
        assert_matches_reference(
            lambda g, like: transform_interval(g.exp(), like), [gaps.log(), like], 100 * bound
        )


def test_link_inverse_is_within_the_rounding_error_of_x(comb_link, dtype):
    link = HazardTransform(comb_link.knots, comb_link.log_rates)
    rounding = max(2 * torch.finfo(dtype).eps, 1e-13)
    x = torch.cat([torch.tensor([math.nan, math.inf, -12, 1e4]), 2 * torch.randn(20_000)]).to(dtype)
    actual, reference_inverse = link.inverse(x), link.build_reference().inverse
    low, high = (
        reference_inverse(x.double() + s * rounding * (1 + x.abs())) * (1 + s * rounding)
        for s in (-1, 1)
    )
    assert actual[0].isnan() and actual[1] == math.inf
    low = low.clamp(max=torch.finfo(dtype).max)  # A heavy tail saturates there.
    assert ((low <= actual) & (actual <= high))[2:].all()
    assert_matches_reference(lambda x: link.inverse(x).log(), [x[2:200].double()], 1e-9)


def test_flow_interval_matches_reference():
    flow = make_flow(2, hidden=(8,)).double()

    def transform_interval(x, log_width):
        return FlowTransform(flow).transform_interval(Interval(x, x + log_width.exp(), log_width))

    assert_matches_reference(
        transform_interval, [torch.randn(101).double(), torch.linspace(-20, 1, 101).double()], 1e-9
    )


@pytest.mark.parametrize(
    ("batch_shape", "point_shape"), [((3000,), (3000,)), ((5, 1), (7,)), ((), (9,))]
)
def test_clock_matches_reference(batch_shape, point_shape):
    def build_clock(log_rates, start):
        return ClockTransform(
            BIN_COUNT * log_rates.softmax(0), 0.3, start[..., None], torch.float64
        )

    gaps = (3 * torch.randn(point_shape)).double()
    tensors = [
        2 * torch.randn(BIN_COUNT).double(),
        BIN_COUNT * torch.rand(batch_shape).double(),
        gaps,
    ]
    assert_matches_reference(
        lambda r, start, g: (lambda y, slope: (y.log(), slope))(
            *build_clock(r, start).forward(g.exp())
        ),
        tensors,
        1e-9,
    )
    assert_matches_reference(
        lambda r, start, y: build_clock(r, start).inverse(y.exp()).log(), tensors, 1e-9
    )
    extreme_values = torch.tensor([math.nan, math.inf, 1e300, 0]).double()
    extreme_clock = build_clock(tensors[0], extreme_values[:, None])
    assert extreme_clock.forward(extreme_values)[0][0].isnan().all()
    assert extreme_clock.inverse(extreme_values)[0].isnan().all()


def compute_head_outputs(head, history, gaps):
    torch.manual_seed(0)
    gap = head(history, at=1000 * gaps.double())
    log_values = (
        gap.log_prob(gaps),
        gap.log_cell_density(gaps, 0.1),
        gap.log_survival_function(gaps),
    )
    return torch.stack([*log_values, gap.icdf(0.5), gap.rsample(), gap.sample(after=gaps)])


@pytest.fixture
def head():
    head = FlowHead(3, 5, period=7.0, flow=make_flow(2, hidden=(8,)))
    head.calibrate(torch.empty(500).exponential_())
    head.clock.terms.data.normal_(0, 0.1)
    return head


def test_results_are_bit_identical_at_any_thread_count(head, set_thread_count):
    history, gaps, results = torch.randn(9000, 3).requires_grad_(), torch.rand(9000) + 0.01, []
    for thread_count in 1, 2, 3:
        set_thread_count(thread_count)
        values = compute_head_outputs(head, history, gaps)
        leaves = history, head.clock.terms, *head.flow.parameters()
        results.append(concat_flattened([values, *torch.autograd.grad(values.sum(), leaves)]))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_second_derivatives_come_from_the_reference(head):
    history, gaps = torch.randn(6, 3).double(), torch.rand(6).double() + 0.1

    def compute_second_derivatives():
        leaves = history.clone().requires_grad_(), head.double().clock.terms
        first = torch.autograd.grad(
            compute_head_outputs(head, leaves[0], gaps)[:4].sum(), leaves, create_graph=True
        )
        return concat_flattened(torch.autograd.grad(sum(t.square().sum() for t in first), leaves))

    actual = compute_second_derivatives()
    with mock.patch.object(dispatch, "load_extension", lambda: None):
        assert compute_relative_error(actual, compute_second_derivatives()) < 1e-6


def test_batched_cotangents_come_from_the_reference():
    head, history = FlowHead(3, 4, flow=False), torch.randn(5, 3)
    jacobians = [
        torch.autograd.functional.jacobian(
            lambda h: head(h).log_prob(0.7), history, vectorize=vectorize
        )
        for vectorize in (True, False)
    ]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize(("link", "tail_shape"), [("hazard", 0), ("hazard", 0.2), ("log", 0)])
@pytest.mark.parametrize("step", [None, 0.25])
@pytest.mark.parametrize("period", [None, 7.0, 0.01])
@torch.no_grad()
def test_mean_matches_reference(period, step, link, tail_shape):
    head = FlowHead(3, 5, link=link, period=period, flow=make_flow(2, hidden=(8,)))
    head.calibrate(torch.empty(500).exponential_(), step)
    if period:
        head.clock.terms.normal_(0, 0.5)
    if tail_shape:
        head.link.knots[0] = -tail_shape
    history, at = 4 * torch.randn(9, 3), 9 * torch.rand(9)
    history[0], at[1] = math.nan, math.nan
    gap, limits = head(history, at=at), torch.tensor([1e-9, 0.01, 0.5, 3, 1e30, math.inf])[:, None]
    actual = gap.restricted_mean(limits), gap.mean
    with mock.patch.object(dispatch, "load_extension", lambda: None):
        expected = gap.restricted_mean(limits), gap.mean
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0, equal_nan=True)
    assert actual[0][:, 2:].isfinite().all()

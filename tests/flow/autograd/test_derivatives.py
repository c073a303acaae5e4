"""Higher derivatives and torch.func transforms, compared with fixed RK4 steps in float64."""

import math

import pytest
import torch
from flows import (
    compute_relative_error,
    compute_value_error,
    concat_flattened,
    make_flow,
    make_reference_flow,
    make_rk4_flow,
)
from torch import func, nn
from torch.autograd import forward_ad

from ppfkit import CNF, FlowHead
from ppfkit.flow.autograd import unrolled_solve

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is ")
MAX_DERIVATIVE_ERROR = 1e-2  # The accuracy contract for second and third derivatives.


class SineField(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([0.6, 1.7]))

    def forward(self, z, t, context):
        return self.weights[0] * torch.sin(self.weights[1] * z + t)


class Float32OnlyField(SineField):
    def forward(self, z, t, context):
        return super().forward(z, t, context).float()


FLOW_FACTORIES = {
    "cpp": lambda: make_flow(3, hidden=(6,)),
    "torch": lambda: make_flow(3, hidden=(6,), backend="torch"),
    "context": lambda: make_flow(3, hidden=(6,), context=2),
    "field": lambda: CNF(field=SineField()),
}


@pytest.fixture(params=FLOW_FACTORIES)
def flow(request):
    return FLOW_FACTORIES[request.param]()


def make_inputs(flow, count):
    return [torch.randn(count), torch.randn(count, 2)][: 1 + bool(flow.context)]


def compute_log_density(flow, *inputs):
    z, logdet = flow(*inputs)
    return logdet - z * z / 2


def compute_derivatives(flow, inputs, order):
    """Return the log density's derivatives in x, and their gradients in the context and weights."""
    x, *context_args = (t.to(next(flow.parameters())).clone().requires_grad_() for t in inputs)
    values = [compute_log_density(flow, x, *context_args)]
    for _ in range(order):
        values += torch.autograd.grad(values[-1].sum(), x, create_graph=True)
    leaves = [*context_args, *flow.parameters()]
    gradients = [
        torch.autograd.grad(t.square().sum(), leaves, retain_graph=True) for t in values[1:]
    ]
    return [concat_flattened([t]) for t in values[1:]] + list(map(concat_flattened, gradients))


def assert_close(actual, expected, bound):
    assert max(map(compute_relative_error, actual, expected)) < bound


def test_three_derivatives_in_x_and_their_gradients(flow, monkeypatch):
    monkeypatch.setattr(unrolled_solve, "_unroll_tape", None)  # Forbid the slow path.
    inputs = make_inputs(flow, 40)
    assert_close(
        compute_derivatives(flow, inputs, 3),
        compute_derivatives(make_rk4_flow(flow, 16), inputs, 3),
        MAX_DERIVATIVE_ERROR / 10,
    )


def compute_finite_differences(logdet, x, step):
    """Return each derivative of a polynomial through values that are exact up to rounding."""
    offsets = torch.arange(-6, 7).double()
    values = torch.stack([logdet(x.detach().double() + step * offset) for offset in offsets])
    coefficients = torch.linalg.solve(offsets[:, None] ** torch.arange(13), values.detach())
    return [term * math.factorial(order) / step**order for order, term in enumerate(coefficients)]


@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize("activation", ["tanh", "softplus"])
def test_derivatives_with_large_weights_and_heavy_tailed_inputs(activation, context):
    flow = make_flow(3, hidden=(16, 16, 16), activation=activation, context=context)
    x, *context_args = make_inputs(flow, 100)
    x, reference = (x**3).requires_grad_(), make_reference_flow(flow, "cpp", 1e-13)
    actual = flow(x, *context_args)[1]
    for expected in compute_finite_differences(
        lambda x: reference(x, *(t.double() for t in context_args))[1], x, 0.01
    )[1:4]:
        (actual,) = torch.autograd.grad(actual.sum(), x, create_graph=True)
        assert compute_relative_error(actual.detach(), expected) < MAX_DERIVATIVE_ERROR


def test_six_derivatives_match_finite_differences():
    flow, x = CNF(field=SineField(), rtol=1e-4, atol=1e-4), torch.randn(5, requires_grad=True)
    reference, actual = make_rk4_flow(flow, 20), flow(x)[1]
    for expected in compute_finite_differences(lambda x: reference(x)[1], x, 0.03)[1:7]:
        (actual,) = torch.autograd.grad(actual.sum(), x, create_graph=True)
        assert compute_relative_error(actual.detach(), expected) < MAX_DERIVATIVE_ERROR


def test_derivatives_of_a_field_without_float64_support():
    inputs = [torch.randn(20)]
    expected = compute_derivatives(make_rk4_flow(CNF(field=SineField()), 8), inputs, 2)
    assert_close(
        compute_derivatives(CNF(field=Float32OnlyField()), inputs, 2),
        expected,
        MAX_DERIVATIVE_ERROR / 10,
    )


def test_gradient_is_resolved_where_a_weight_is_zero():
    flow, inputs = make_flow(5, hidden=(6,)), [torch.randn(200)]
    nn.init.zeros_(flow.layers[-1].weight)
    assert_close(
        compute_derivatives(flow, inputs, 2),
        compute_derivatives(make_rk4_flow(flow, 8), inputs, 2),
        MAX_DERIVATIVE_ERROR / 10,
    )


@pytest.mark.parametrize("return_status", [False, True])
def test_non_finite_points_have_no_derivatives(flow, return_status):
    x, *context_args = make_inputs(flow, 20)
    x[:2] = torch.tensor([math.nan, math.inf])
    z, logdet, *_ = (flow.solve if return_status else flow)(x.requires_grad_(), *context_args)
    (slope,) = torch.autograd.grad((z + logdet)[2:].sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    gradients = torch.autograd.grad(curvature.sum(), list(flow.parameters()))
    assert not slope[:2].any() and concat_flattened([slope, curvature, *gradients]).isfinite().all()


def test_in_place_output_change_and_graph_reuse():
    flow, x = FLOW_FACTORIES["cpp"](), torch.randn(20, requires_grad=True)
    logdet, gradients = flow(x)[1].add_(1), []
    for _ in range(2):
        (slope,) = torch.autograd.grad(logdet.sum(), x, create_graph=True)
        gradients += torch.autograd.grad(slope.sum(), flow.layers[0].weight)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("count", [5, 400])
def test_second_derivatives_in_the_weights_and_the_context(flow, count):
    inputs, results = make_inputs(flow, count), []
    for module in flow, make_rk4_flow(flow, 12):
        leaves = [
            *(t.to(next(module.parameters())).requires_grad_() for t in inputs),
            *module.parameters(),
        ]
        loss = compute_log_density(module, *leaves[: len(inputs)]).sum()
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        second_gradients = torch.autograd.grad(sum(t.square().sum() for t in gradients), leaves)
        results.append([t.double() for t in second_gradients])
    assert_close(*results, 1e-3)


def test_second_weight_derivatives_of_the_derivative_in_x():
    flow, x, results = FLOW_FACTORIES["cpp"](), torch.randn(300), []
    for module in flow, make_rk4_flow(flow, 8):
        leaf_x, weight = x.to(module.layers[0].weight).requires_grad_(), module.layers[0].weight
        (value,) = torch.autograd.grad(
            compute_log_density(module, leaf_x).sum(), leaf_x, create_graph=True
        )
        for _ in range(2):
            (value,) = torch.autograd.grad(value.square().sum(), weight, create_graph=True)
        results.append(value.detach())
    assert compute_relative_error(*results) < 1e-3


def make_ones_like(tree):
    return torch.utils._pytree.tree_map(torch.ones_like, tree)


def sum_output(f):
    return lambda *inputs: f(*inputs).sum()


def transform_in_x(transform):
    return lambda f, weights, x, *context_args: transform(lambda x: f(weights, x, *context_args), x)


def transform_in_weights(transform):
    return lambda f, weights, *inputs: transform(lambda weights: f(weights, *inputs), weights)


def unbatch_function(f):
    return lambda weights, *inputs: f(weights, *(t[None] for t in inputs))[0]


def compute_per_sample_gradients(f, weights, *inputs):
    gradient = func.grad(unbatch_function(f), tuple(range(1 + len(inputs))))
    return func.vmap(gradient, (None, *[0] * len(inputs)))(weights, *inputs)


def compute_ensemble_gradients(f, weights, *inputs):
    stacked_weights = {
        name: torch.stack([weight, 0.8 * weight]) for name, weight in weights.items()
    }
    return func.vmap(func.grad_and_value(sum_output(f)), (0, *[None] * len(inputs)))(
        stacked_weights, *inputs
    )


def compute_dual_tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


TRANSFORMS = {
    "grad": lambda f, *inputs: func.grad(sum_output(f), tuple(range(len(inputs))))(*inputs),
    "vjp": transform_in_weights(lambda f, w: (lambda y, vjp: vjp(y))(*func.vjp(f, w))),
    "vmap": lambda f, w, *inputs: func.vmap(unbatch_function(f), (None, *[0] * len(inputs)))(
        w, *inputs
    ),
    "vmap of x": transform_in_x(lambda f, x: func.vmap(f, 1)(torch.stack([x, -x], 1))),
    "grad of vmap": transform_in_x(
        lambda f, x: func.grad(sum_output(func.vmap(f)))(torch.stack([x, -x]))
    ),
    "per sample": compute_per_sample_gradients,
    "ensemble": compute_ensemble_gradients,
    "jvp": lambda f, *inputs: func.jvp(f, inputs, make_ones_like(inputs)),
    "dual numbers": transform_in_x(compute_dual_tangent),
    "jacrev": lambda f, *inputs: func.jacrev(f, (0, 1))(*inputs),
    "jacfwd": transform_in_weights(lambda f, w: func.jacfwd(f)(w)),
    "hessian in x": transform_in_x(lambda f, x: func.hessian(sum_output(f))(x)),
    "forward over forward": transform_in_x(lambda f, x: func.jacfwd(func.jacfwd(sum_output(f)))(x)),
    "reverse over forward": transform_in_x(lambda f, x: func.jacrev(func.jacfwd(sum_output(f)))(x)),
    "hessian in the weights": transform_in_weights(lambda f, w: func.hessian(sum_output(f))(w)),
    "forward twice in the weights": transform_in_weights(
        lambda f, w: func.jvp(
            lambda w: func.jvp(f, (w,), (make_ones_like(w),))[1], (w,), (make_ones_like(w),)
        )
    ),
}


def apply_transform(transform, module, compute_output, inputs):
    def call_with_weights(weights, *inputs):
        return compute_output(lambda *args: func.functional_call(module, weights, args), *inputs)

    parameter = next(module.parameters())
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    result = transform(call_with_weights, weights, *(t.to(parameter) for t in inputs))
    return concat_flattened(torch.utils._pytree.tree_leaves(result))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("flow_name", ["cpp", "context", "field"])
def test_transforms_match_the_rk4_reference(flow_name, name):
    flow = FLOW_FACTORIES[flow_name]()
    inputs = make_inputs(flow, 3)
    actual, expected = (
        apply_transform(TRANSFORMS[name], module, compute_log_density, inputs)
        for module in (flow, make_rk4_flow(flow, 8))
    )
    assert compute_relative_error(actual, expected) < 1e-3


def test_vmap_over_an_index_and_over_rows():
    flow, x, rows = FLOW_FACTORIES["context"](), torch.randn(4, 5), torch.randn(4, 3, 2)
    index = torch.randint(3, (4, 5))
    actual = func.vmap(lambda x, rows, index: flow(x, rows, index=index)[1])(x, rows, index)
    assert compute_value_error(actual, flow(x, rows[torch.arange(4)[:, None], index])[1]) < 1e-5
    with pytest.raises(IndexError):
        func.vmap(lambda rows: flow(x[0], rows, index=torch.tensor([0, 1, 2, 3, 0]))[1])(rows)


class HeadLikelihood(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.head = FlowHead(3, 2, flow=make_flow(2, hidden=(6,)), **options)
        gaps = torch.empty(500).exponential_()
        self.head.calibrate((gaps * 8).ceil() / 8 if options.get("never") else gaps)

    def forward(self, history, gaps):
        gap = self.head(history, at=5.0)
        interval_log_prob = gap.log_interval_prob(gaps, gaps + 0.5)
        return (
            gap.log_prob(gaps) + gap.log_survival_function(gaps) + interval_log_prob + gap.icdf(0.3)
        )


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("options", [{}, {"link": "log"}, {"never": True, "period": 7.0}], ids=str)
def test_transforms_through_a_head(options):
    model, history, gaps = HeadLikelihood(**options), torch.randn(4, 3), torch.rand(4) + 0.2
    log_likelihoods, leaves = model(history, gaps), list(model.parameters())
    rows = [
        torch.autograd.grad(log_likelihood, leaves, retain_graph=True)
        for log_likelihood in log_likelihoods
    ]
    expected = list(map(torch.stack, zip(*rows, strict=True)))
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def call_with_weights(weights, history=history, gaps=gaps):
        return func.functional_call(model, weights, (history, gaps))

    for jacobian in (
        func.vmap(func.grad(call_with_weights), (None, 0, 0))(weights, history, gaps),
        func.jacrev(call_with_weights)(weights),
    ):
        actual = concat_flattened(jacobian.values())
        assert compute_relative_error(actual, concat_flattened(expected)) < 1e-3
    values, tangents = func.jvp(call_with_weights, (weights,), (make_ones_like(weights),))
    assert compute_value_error(values, log_likelihoods) < 1e-4
    assert compute_value_error(tangents, sum(t.flatten(1).sum(1) for t in expected)) < 1e-3


@pytest.mark.parametrize("rounded", [False, True])
def test_second_derivatives_of_quantiles_and_samples(rounded):
    head = FlowHead(2, 3, flow=make_reference_flow(make_flow(2, hidden=(4,)), "cpp"))
    gaps = torch.rand(500)
    head.double().calibrate((gaps * 4).ceil() if rounded else gaps)

    def compute_quantile_and_sample(history):
        gap = head(history)
        sample = gap.rsample()
        return (gap.icdf(0.4), sample), sample

    history = torch.randn(2).double().requires_grad_()
    (quantile_hessian, sample_hessian), sample = func.jacrev(
        func.jacrev(compute_quantile_and_sample, has_aux=True), has_aux=True
    )(history)
    sample_probability = head(history).cdf(sample).item()
    for actual, probability in (quantile_hessian, 0.4), (sample_hessian, sample_probability):
        slope = func.grad(lambda history, p=probability: head(history).icdf(p))
        expected = [(slope(history + d) - slope(history - d)) / 2e-5 for d in 1e-5 * torch.eye(2)]
        assert compute_relative_error(actual.detach(), torch.stack(expected).detach()) < 1e-3

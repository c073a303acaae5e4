"""Custom vector fields."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from flows import (
    assert_same_flow,
    compute_relative_error,
    compute_value_error,
    concat_flattened,
    make_rk4_flow,
    solve_rk4,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.common.custom_fields import CUSTOM_FIELDS
from ppfkit import CNF, FlowHead, SolverError, Status


class FunctionField(nn.Module):
    """A field defined by `function(weights, z, t, context)`. It counts the evaluated points."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.Parameter(torch.tensor(weights))
        self.evaluation_count = 0

    def forward(self, z, t, context):
        self.evaluation_count += len(z)
        return self.function(self.weights, z, t, context)


class NetworkField(nn.Module):
    def __init__(self, *hidden_modules, context=0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2 + context, 8), *hidden_modules, nn.Linear(8, 1))

    def forward(self, z, t, context):
        inputs = [z[:, None], t[:, None]] + ([] if context is None else [context])
        return 2 * self.net(torch.cat(inputs, 1))[:, 0]


def compute_sine_velocity(w, z, t, context):
    return w[0] * torch.sin(w[1] * z + t)


@pytest.mark.parametrize("field_name", CUSTOM_FIELDS)
@pytest.mark.parametrize("method", ["direct", "panels"])
def test_diverse_fields_meet_the_contract(field_name, method):
    flow = CNF(field=CUSTOM_FIELDS[field_name](16), method=method)
    for parameter in flow.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x = 1.5 * torch.randn(300)
    assert_same_flow(flow, make_rk4_flow(flow, 30), x)
    z, logdet = flow(x)
    assert compute_value_error(torch.stack(flow.inverse(z)), torch.stack([x, -logdet])) < 1e-4


@pytest.mark.parametrize("row_count", [300, 1])
def test_a_field_with_context(row_count):
    flow = CNF(field=NetworkField(nn.GELU(), context=3), context=3)
    reference = make_rk4_flow(flow)
    solve = reference.forward
    reference.forward = lambda x, context: solve(x, context.expand(len(x), 3))
    assert_same_flow(flow, reference, torch.randn(300), torch.randn(row_count, 3))


def test_closed_forms_with_no_weights():
    class Decay(nn.Module):
        def forward(self, z, t, context):
            return -2 * t * z

    class Drift(nn.Module):
        def forward(self, z, t, context):
            return t.cos()

    x = torch.randn(500, dtype=torch.float64, requires_grad=True)
    z, logdet = CNF(field=Decay(), rtol=1e-9, atol=1e-9)(x)
    assert compute_value_error(z, x / math.e) < 1e-8 and compute_value_error(logdet, -(x**0)) < 1e-8
    z, logdet = CNF(field=Drift())(x)
    assert compute_value_error(z, x + math.sin(1)) < 1e-6 and not logdet.any()
    assert compute_value_error(torch.autograd.grad((z + logdet).sum(), x)[0], x**0) < 1e-6


def test_the_cost_of_the_ode_does_not_grow_with_the_batch():
    field = FunctionField(compute_sine_velocity, 0.5, 2.0)
    CNF(field=field)(torch.randn(200_000))
    assert 0 < field.evaluation_count < 50_000


@pytest.mark.parametrize("count", [50, 600])
def test_gradient_is_resolved_where_a_weight_is_zero(count):
    flow = CNF(field=FunctionField(lambda w, z, t, _: w[0] * torch.sin(9 * z + 14 * t), 0.0))
    assert_same_flow(flow, make_rk4_flow(flow, 100), torch.randn(count))


def test_a_narrow_feature_between_the_nodes_is_resolved():
    flow = CNF(
        field=FunctionField(
            lambda w, z, t, _: w[0] * torch.exp(-(((z - 0.33) / 0.004) ** 2)), 0.004
        )
    )
    x = torch.linspace(-1, 1, 1000).requires_grad_()
    actual, expected = flow(x)[1], make_rk4_flow(flow)(x.double())[1]
    assert compute_value_error(actual, expected) < 1e-4
    slopes = (torch.autograd.grad(t.sum(), x, create_graph=True)[0] for t in (actual, expected))
    assert compute_relative_error(*map(torch.Tensor.detach, slopes)) < 1e-3


def test_a_field_with_a_restricted_domain():
    flow = CNF(field=FunctionField(lambda w, z, t, _: w[0] * z * z.log(), 0.5))
    x = torch.rand(600) + 1e-3
    assert compute_value_error(flow(x)[0], x ** math.exp(0.5)) < 1e-4


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (FunctionField(lambda w, z, t, _: z - z.mean()), "mixes points"),
        (FunctionField(lambda w, z, t, _: z + 1e-4 * z.mean()), "mixes points"),
        (FunctionField(lambda w, z, t, _: z * t[0]), "mixes points"),
        (FunctionField(lambda w, z, t, _: z / len(z)), "mixes points"),
        (NetworkField(nn.BatchNorm1d(8), nn.Tanh()), "mixes points"),
        (NetworkField(nn.Tanh(), nn.Dropout(0.5)), "not deterministic.*dropout"),
        (FunctionField(lambda w, z, t, _: z[:, None]), r"shape of z.*\(8, 1\)"),
        (FunctionField(lambda w, z, t, _: z.sum()), "shape of z"),
        (FunctionField(lambda w, z, t, _: (z, z)), "a tensor, not tuple"),
        (FunctionField(lambda w, z, t, _: z.double()), "dtype of z"),
        (FunctionField(lambda w, z, t, _: z.detach().sin()), "autograd"),
    ],
)
def test_an_invalid_field_raises(field, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CNF(field=field)(torch.ones(1))


def test_mlp_settings_with_a_custom_field_raise():
    field = FunctionField(compute_sine_velocity, 0.5, 2.0)
    for settings in {"hidden": (4,)}, {"activation": "softplus"}, {"backend": "cpp"}:
        with pytest.raises(ValueError, match="field="):
            CNF(field=field, **settings)
    with pytest.raises(TypeError, match=r"nn\.Module, not function"):
        CNF(field=compute_sine_velocity)


@pytest.mark.parametrize(
    "function", [lambda w, z, t, _: z * z, lambda w, z, t, _: (1 - z).sqrt() + 9]
)
def test_a_field_that_diverges_or_returns_nan_fails_early(function):
    field, x = FunctionField(function), 3 * torch.rand(100_000)
    with pytest.raises(SolverError, match="NaN, diverges"):
        CNF(field=field)(x)
    assert field.evaluation_count < 100 * len(x)  # A full solve would take thousands per point.


def test_solve_reports_the_points_that_diverge():
    x = torch.cat([torch.linspace(-2, 0.8, 300), torch.linspace(1.1, 2, 30)])
    z, _, status, _ = CNF(field=FunctionField(lambda w, z, t, _: z * z)).solve(x)
    assert torch.equal(status == Status.SOLVED, x < 1) and z[300:].isnan().all()
    assert compute_value_error(z[:300], (x / (1 - x))[:300]) < 1e-4


def test_the_error_names_a_nan_weight():
    with pytest.raises(SolverError, match="weights holds NaN"):
        CNF(field=FunctionField(compute_sine_velocity, math.nan, 2.0))(torch.randn(5))


def test_a_kink_gives_correct_values_and_raises_for_the_logdet_gradient():
    flow = CNF(field=FunctionField(lambda w, z, t, _: 1 + w[0] * z.relu(), 0.7))
    x = torch.linspace(-0.9, -0.1, 5)
    z, logdet = flow(x)
    assert compute_value_error(logdet, 0.7 * (1 + x)) < 1e-4
    assert torch.autograd.grad(z.sum(), flow.field.weights, retain_graph=True)[0] > 0
    with pytest.raises(SolverError, match=r"ReLU.*smooth activation"):
        logdet.sum().backward()


def test_a_tensor_from_outside_the_module_gets_its_gradient():
    source, x = torch.tensor(0.4, requires_grad=True), torch.randn(30)
    gradients = []
    for solve in lambda field: CNF(field=field)(x), lambda field: solve_rk4(field, x):
        rate = 2 * source
        field = FunctionField(lambda w, z, t, _, rate=rate: rate * torch.sin(w[0] * z), 1.5)
        gradients.append(
            concat_flattened(torch.autograd.grad(sum(solve(field)).sum(), [source, field.weights]))
        )
    assert compute_relative_error(*gradients) < 1e-4


def test_backward_uses_the_module_as_it_was_at_the_forward_call():
    flow, x = CNF(field=FunctionField(compute_sine_velocity, 0.5, 2.0)), torch.randn(30)
    expected = torch.autograd.grad(sum(flow(x)).sum(), flow.field.weights)
    loss, flow.field.function = sum(flow(x)).sum(), None
    assert torch.equal(*torch.autograd.grad(loss, flow.field.weights), *expected)


def test_a_stateful_module_advances_once_per_call():
    flow = CNF(field=NetworkField(nn.Tanh(), nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Tanh()))
    reference = copy.deepcopy(flow)
    reference.field(torch.zeros(1), torch.zeros(1), None)
    reference.field.net[2].weight = None  # A non-leaf tensor, which deepcopy rejects.
    assert_same_flow(flow, make_rk4_flow(reference.eval()), torch.randn(40))
    assert torch.equal(flow.field.net[2].weight_u, reference.field.net[2].weight_u)


@pytest.mark.parametrize("count", [20, 600])
def test_grad_modes_checkpointing_compile_pickling_and_threads(count):
    flow, x = CNF(field=CUSTOM_FIELDS["residual net"](8)), torch.randn(count)
    flow.field.output_layer.weight.data[0, :4] = 0.3

    def compute_results(function=flow, module=flow):
        values = torch.stack(function(x))
        return concat_flattened(
            [values, *torch.autograd.grad(values.sum(), list(module.parameters()))]
        )

    expected = compute_results()
    for mode in torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        with mode:
            assert torch.equal(concat_flattened(flow(x.clone())), expected[: 2 * count])
    assert torch.equal(
        compute_results(lambda x: checkpoint(flow, x, use_reentrant=False)), expected
    )
    assert torch.equal(compute_results(torch.compile(flow, backend="eager")), expected)
    unpickled = pickle.loads(pickle.dumps(flow))
    assert torch.equal(compute_results(unpickled, unpickled), expected)
    with ThreadPoolExecutor(3) as pool:
        assert all(
            torch.equal(result, expected)
            for result in pool.map(lambda _: compute_results(), range(3))
        )
    assert flow(x[:0])[0].shape == (0,)
    with torch.inference_mode():
        assert torch.equal(concat_flattened(copy.deepcopy(flow)(x)), expected[: 2 * count])


@pytest.mark.parametrize("variant", ["field", "flow", "conditional"])
def test_a_head_accepts_a_custom_field(variant):
    field = NetworkField(nn.Tanh(), context=4 * (variant == "conditional"))
    options = {"flow": CNF(field=field)} if variant == "flow" else {"field": field}
    head = FlowHead(4, 2, conditional=variant == "conditional", **options)
    head.calibrate(torch.empty(300).exponential_())
    assert head.flow.field is field
    head.load_state_dict(head.state_dict())
    gap, gaps = head(torch.randn(4)), torch.linspace(1e-4, 1, 2000) ** 3 * 80
    density = gap.log_prob(gaps).exp()
    assert torch.trapezoid(density, gaps).item() == pytest.approx(gap.cdf(80.0).item(), abs=2e-3)
    assert gap.cdf(gap.icdf(0.3)).item() == pytest.approx(0.3, abs=1e-4)
    density.sum().backward()
    assert all(parameter.grad.any() for parameter in field.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 4}, "conditional=True"),
        ({"flow": CNF(context=3)}, "requires context=4"),
        ({"flow": CNF(), "conditional": True}, "requires context=4"),
        ({"flow": CNF(), "rtol": 1e-3}, "already constructed"),
        ({"flow": NetworkField()}, "pass field="),
    ],
)
def test_a_head_rejects_an_incompatible_flow(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FlowHead(4, **options)

"""For each rule of step control and of panels, a flow that is inaccurate without that rule."""

import functools
import math

import pytest
import torch
from flows import (
    compute_relative_error,
    compute_value_error,
    compute_values_and_gradients,
    make_flow,
    make_reference_flow,
)

from ppfkit import CNF, SolverError
from ppfkit.flow.backends import cpp
from ppfkit.flow.backends.pytorch import panels
from ppfkit.flow.fields import mlp
from ppfkit.flow.method import chebyshev, tsit5

MAX_ERROR = 1e-3
GRID_POINTS = torch.linspace(-2, 2, 64)
CLUSTERED_POINTS = 0.3 + 1e-6 * torch.linspace(-1, 1, 3000)


def make_jump_flow(steepness, height=0.3):
    """The velocity jumps from 1 - height to 1 + height at z = 0, so dh/dz is a narrow spike."""
    flow = CNF((1,))
    for parameter in flow.parameters():
        parameter.data.zero_()
    flow.layers[0].weight.data[0, 0], flow.layers[1].weight.data[0, 0] = steepness, height
    flow.layers[1].bias.data[0] = 1
    return flow


def make_identity_flow():
    """The last layer is zero, but its gradient is not."""
    flow = make_flow(8, hidden=(16, 16))
    for parameter in flow.layers[-1].parameters():
        parameter.data.zero_()
    return flow


def make_control_patch(**overrides):
    original = tsit5.build_step_control
    return tsit5, "build_step_control", lambda *args: original(*args)._replace(**overrides)


def make_flow_factory(scale, seed, *hidden):
    return functools.partial(make_flow, scale, seed, hidden=hidden)


NO_AUX_PATCH = tsit5, "build_aux_projection", lambda width: [0.0] * width
# The method, the flow factory, and the `setattr` arguments that disable the rule.
RULES = {
    "error estimates": (
        "direct",
        make_flow_factory(10, 47, 2, 2),
        make_control_patch(atol=math.inf),
    ),
    "auxiliary state": ("direct", make_identity_flow, NO_AUX_PATCH),
    "growth": ("direct", make_flow_factory(100, 1, 2), make_control_patch(max_growth=math.inf)),
    "slope": ("direct", make_flow_factory(100, 102, 2), make_control_patch(slope_tol=math.inf)),
    "jump rounding allowance": (
        "direct",
        make_flow_factory(100, 14, 2),
        make_control_patch(noise=0),
    ),
    "slope rounding allowance": (
        "direct",
        make_flow_factory(30, 0, 2),
        make_control_patch(slope_noise=0),
    ),
    "slope relaxation": (
        "direct",
        make_flow_factory(100, 1, 2),
        make_control_patch(short_step=1e-30),
    ),
    "tail": ("panels", make_flow_factory(6, 0, 16, 16), (chebyshev, "TAIL_SLACK", math.inf)),
    "several tail terms": (
        "panels",
        make_flow_factory(1000, 3, 1),
        (chebyshev, "TAIL_TERM_COUNT", 1),
    ),
    "auxiliary state tail": ("panels", make_identity_flow, NO_AUX_PATCH),
}


@pytest.fixture
def disable_rule(monkeypatch):
    def clear_caches():
        cpp._get_solver.cache_clear()
        mlp._get_aux_projection.cache_clear()

    def apply_patch(*patch):
        monkeypatch.setattr(*patch)
        clear_caches()

    yield apply_patch
    clear_caches()


def compute_max_error(flow, x, expected):
    try:
        actual = compute_values_and_gradients(flow, x)
    except SolverError:
        return math.inf
    value_errors = map(compute_value_error, actual[:2], expected[:2])
    return max(*value_errors, *map(compute_relative_error, actual[2], expected[2]))


@pytest.mark.parametrize("name", RULES)
def test_accuracy_contract_fails_without_the_rule(name, disable_rule):
    (method, flow_factory, patch), x = RULES[name], GRID_POINTS
    flow = flow_factory()
    expected = compute_values_and_gradients(make_reference_flow(flow_factory(), "cpp", 1e-10), x)
    flow.method = method
    for flow.backend in "torch", "cpp":
        assert compute_max_error(flow, x, expected) < MAX_ERROR
    disable_rule(*patch)
    assert compute_max_error(flow, x, expected) > MAX_ERROR


@pytest.mark.parametrize("backend", ["torch", "cpp"])
@pytest.mark.parametrize("height", [0.3, 0.02])
def test_a_jump_in_the_velocity_is_not_stepped_over(backend, height, disable_rule):
    flow, x = make_jump_flow(1e6, height), torch.linspace(-0.6, -0.1, 64)
    flow.backend, flow.method, exact = backend, "direct", torch.full_like(x, 2 * math.atanh(height))
    assert compute_value_error(flow(x)[1], exact) < MAX_ERROR
    disable_rule(*make_control_patch(jump_tol=math.inf))
    assert compute_value_error(flow(x)[1], exact) > height


def test_a_panel_around_a_cluster_is_wide_enough_to_differentiate(disable_rule):
    flow, x = make_flow(2, hidden=(16, 16), method="panels"), CLUSTERED_POINTS.repeat(100)
    expected = compute_values_and_gradients(make_reference_flow(flow, "cpp"), x[:3000])[2][0]
    assert (
        compute_relative_error(compute_values_and_gradients(flow, x)[2][0][:3000], expected) < 1e-4
    )
    disable_rule(chebyshev, "MIN_RADIUS_FRACTION", 0.0)
    assert (
        compute_relative_error(compute_values_and_gradients(flow, x)[2][0][:3000], expected) > 1e-4
    )


def test_a_tail_that_is_rounding_noise_needs_no_finer_panels(monkeypatch):
    panel_counts, fit_series = [], panels._fit_series

    def count_and_fit(values, rule):
        panel_counts.append(len(values))
        return fit_series(values, rule)

    monkeypatch.setattr(panels, "_fit_series", count_and_fit)
    flow, x = make_flow(hidden=(), backend="torch", rtol=0, atol=1e-7), torch.linspace(-1, 1, 5000)
    flow.layers[0].weight.data[0, 0] = 10  # z then ranges from thousands through zero.
    flow.solve(x)
    default_count = sum(panel_counts)
    monkeypatch.setattr(tsit5, "ROUNDING_ULPS", 0)
    flow.solve(x)
    assert sum(panel_counts) - default_count > 2 * default_count

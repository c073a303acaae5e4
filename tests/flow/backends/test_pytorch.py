"""The PyTorch backend against independent results. It is the reference for the other backends."""

import math
import sys

import numpy as np
import pytest
import torch
from flows import (
    assert_contract,
    compute_relative_error,
    compute_values_and_gradients,
    make_flow,
    make_reference_flow,
)
from scipy.integrate import solve_ivp

from bench.common.processes import run_in_subprocess
from ppfkit.flow.backends.pytorch import runge_kutta
from ppfkit.flow.fields.mlp import MlpField
from ppfkit.flow.method import tsit5


def test_tableau_meets_the_order_conditions():
    a, c, error = np.array(tsit5.A), np.array(tsit5.C), np.array(tsit5.ERROR_WEIGHTS)
    np.testing.assert_allclose(a.sum(1), c, atol=1e-14)
    ac, ac2 = a @ c, a @ c**2
    up_to_fourth_order = {
        1: [c**0],
        2: [c],
        3: [c**2],
        6: [ac],
        4: [c**3],
        8: [c * ac],
        12: [ac2],
        24: [a @ ac],
    }
    fifth_order = {
        5: [c**4],
        10: [c**2 * ac],
        15: [c * ac2],
        30: [c * (a @ ac)],
        20: [ac**2, a @ c**3],
    }
    fifth_order |= {40: [a @ (c * ac)], 60: [a @ ac2], 120: [a @ a @ ac]}
    for density, trees in (up_to_fourth_order | fifth_order).items():
        for tree in trees:
            assert a[-1] @ tree == pytest.approx(1 / density, abs=1e-13)
            assert (abs(error @ tree) < 1e-13) == (density in up_to_fourth_order)


@pytest.mark.parametrize("activation", ["tanh", "softplus"])
@pytest.mark.parametrize("inverse", [False, True])
def test_agrees_with_scipy_on_the_documented_field(activation, inverse):
    flow = make_reference_flow(
        make_flow(3, hidden=(9, 7), context=2, activation=activation), tolerance=1e-11
    )
    activation_function = getattr(torch.nn.functional, activation)
    context = torch.tensor([0.3, -1.2]).double()

    def compute_rates(t, state):
        z, t = torch.tensor(state[:1], requires_grad=True), torch.tensor([t], dtype=torch.float64)
        value = torch.cat([z, context])
        for i, layer in enumerate(flow.layers):
            value = layer(torch.cat([activation_function(value) if i else value, t]))
        return [value.item(), torch.autograd.grad(value, z)[0].item()]

    for x in -2.0, 0.7:
        span = (1, 0) if inverse else (0, 1)
        expected = solve_ivp(compute_rates, span, [x, 0], "DOP853", rtol=1e-12, atol=1e-12).y[:, -1]
        actual = (flow.inverse if inverse else flow)(torch.tensor(x).double().fill_(x), context)
        np.testing.assert_allclose([value.item() for value in actual], expected, atol=1e-9)


def test_solution_has_order_five_and_error_estimate_order_four():
    flow = make_reference_flow(make_flow(2), "cpp", 1e-13)
    x = torch.linspace(-2, 2, 9).double()
    field = MlpField(
        flow._build_solver_config(reverse=False, return_status=False), list(flow.parameters())
    )
    tableau, errors, estimates = runge_kutta.get_tableau(x.dtype, x.device), [], []
    with torch.no_grad():
        for count in 8, 16:
            state, dt = torch.stack([x, 0 * x]), torch.full_like(x, 1 / count)
            for i in range(count):
                t = (i + tableau.c) * dt
                stages = runge_kutta.compute_stages(field, state[0], t, dt, None)
                rates = field.compute_rates_with_aux(stages, t, None)
                mean, estimate = (tableau.output_weights @ rates).unbind(1)
                state = state + dt * mean[:2]
            errors.append((state - torch.stack(flow(x))).norm())
            estimates.append(estimate.norm())
    assert 4.7 < math.log2(errors[0] / errors[1]) < 6
    assert 3.6 < math.log2(estimates[0] / estimates[1]) < 4.4


@pytest.mark.parametrize("inverse", [False, True])
def test_every_stage_time_is_inside_the_interval(monkeypatch, inverse):
    times, original = [], MlpField.compute_rates_with_aux
    monkeypatch.setattr(
        MlpField,
        "compute_rates_with_aux",
        lambda *args: times.append(args[2].flatten()) or original(*args),
    )
    make_flow(3, backend="torch").solve(torch.randn(200), inverse=inverse)
    assert (torch.cat(times).min(), torch.cat(times).max()) == (0, 1)


def test_first_and_second_derivatives_match_finite_differences():
    flow = make_reference_flow(make_flow(2, hidden=(3,), context=2), tolerance=1e-10)
    inputs = torch.randn(2).double().requires_grad_(), torch.randn(2, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(flow, inputs, eps=1e-4, fast_mode=True)
    assert torch.autograd.gradgradcheck(flow, inputs, eps=1e-4, fast_mode=True)
    z, logdet = flow(*inputs)
    assert (
        compute_relative_error(torch.autograd.grad(z.sum(), inputs[0])[0], logdet.detach().exp())
        < 1e-8
    )


def test_second_derivatives_in_the_weights():
    flow = make_reference_flow(make_flow(2, hidden=(3,)), tolerance=1e-10)
    x = torch.randn(2).double()

    def solve(weight):
        return torch.func.functional_call(flow, {"layers.0.weight": weight}, (x,))

    assert torch.autograd.gradgradcheck(solve, flow.layers[0].weight, eps=1e-4, fast_mode=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_backward_does_not_hold_the_activations_of_all_steps():
    code = """
import torch
from bench.common.fields import make_scaled_flow
from bench.common.processes import get_peak_memory_mb
flow = make_scaled_flow(3, backend="torch", rtol=1e-7, atol=1e-7)
flow(torch.randn(2))[0].sum().backward()
baseline_mb = get_peak_memory_mb()
flow(torch.randn(1000))[0].sum().backward()
print(get_peak_memory_mb() - baseline_mb)
"""
    # With this threshold, freed tensors return to the OS, so the peak counts only live ones.
    assert run_in_subprocess(code, MALLOC_MMAP_THRESHOLD_="65536") < 70  # MB. One batch takes 54.


def test_panels_keep_the_cost_of_the_ode_from_growing_with_the_batch(monkeypatch):
    point_counts, original = [], MlpField.compute_velocity
    monkeypatch.setattr(
        MlpField,
        "compute_velocity",
        lambda *args: point_counts.append(len(args[1])) or original(*args),
    )
    make_flow(backend="torch")(1.5 * torch.randn(50_000))
    make_flow(backend="torch", context=2)(torch.randn(2, 20_000), torch.randn(2, 1, 2))
    assert sum(point_counts) < 20_000


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("count", [40, 600])
def test_autocast_does_not_change_results(backend, count):
    flow, x, context = make_flow(3, backend=backend, context=2), torch.randn(count), torch.randn(2)
    expected = compute_values_and_gradients(flow, x, context)
    with torch.autocast("cpu", torch.bfloat16):
        assert_contract(compute_values_and_gradients(flow, x, context), expected, 0, 0)


def to_tf32(tensor):
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
        return tensor
    rounded = ((tensor.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return tensor + (rounded - tensor.detach())


class EmulateTf32(torch.overrides.TorchFunctionMode):
    """Round the operands of float32 matrix products, as a GPU's tensor cores do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("matmul", "__matmul__", "mm", "linear"):
            args = (*map(to_tf32, args[:2]), *args[2:])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("variant", ["torch", "cpp", "hooked"])
def test_tf32_matmuls_meet_the_contract(variant):
    flow = make_flow(3, hidden=(16, 16), context=16, backend="cpp" if variant == "cpp" else "torch")
    x, context = torch.randn(60), 3 * torch.randn(60, 16)
    expected = compute_values_and_gradients(make_reference_flow(flow, "cpp"), x, context)
    if variant == "hooked":
        flow.layers[1].register_forward_hook(lambda layer, inputs, output: 1 * output)
    torch.set_float32_matmul_precision("high")
    try:
        with EmulateTf32():
            actual = compute_values_and_gradients(flow, x, context)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_contract(actual, expected, 1e-4)

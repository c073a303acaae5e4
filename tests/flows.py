"""Flows to test on, reference solvers, and the error measures of the accuracy contract."""

import copy

import torch

from ppfkit import CNF


def make_flow(scale=1.0, seed=0, **settings):
    """Scale the default initial weights. A scale of 3 is the contract's large-weight field."""
    torch.manual_seed(seed)
    flow = CNF(**settings)
    with torch.no_grad():
        for layer in flow.layers:
            layer.weight *= scale
    return flow


def make_linear_flow(rate, **settings):
    """Return a tanh network whose field is close to rate * z."""
    flow = CNF(hidden=(1,), **settings)
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter.zero_()
        flow.layers[0].weight[0, 0], flow.layers[1].weight[0, 0] = 0.01, 100 * rate
    return flow


def make_reference_flow(flow, backend="torch", tolerance=1e-9):
    """Return a float64 CPU copy that uses the direct method at a tight tolerance."""
    reference = copy.deepcopy(flow).to("cpu", torch.float64)
    reference.backend, reference.method = backend, "direct"
    reference.rtol = reference.atol = tolerance
    return reference


def compute_values_and_gradients(flow, x, context=None, inverse=False, index=None):
    """Return z, logdet and the gradients of a weighted negative log-likelihood, as CPU float64."""
    parameter = next(flow.parameters())
    inputs = [t.detach().to(parameter).requires_grad_() for t in (x, context) if t is not None]
    z, logdet = (flow.inverse if inverse else flow)(*inputs, index=index)
    weights = 1 + 0.5 * torch.arange(z.numel()).cos().view(z.shape).to(z)
    leaves = [*inputs, *flow.parameters()]
    gradients = torch.autograd.grad((weights * (0.5 * z * z + z - logdet)).sum(), leaves)
    z, logdet, *gradients = (t.detach().to("cpu", torch.float64) for t in (z, logdet, *gradients))
    grad_inputs, grad_parameters = gradients[: len(inputs)], gradients[len(inputs) :]
    # Each layer is one gradient vector, since cancellation can dominate that of a scalar bias.
    grad_layers = [
        torch.cat([grad_weight.flatten(), grad_bias])
        for grad_weight, grad_bias in zip(grad_parameters[::2], grad_parameters[1::2], strict=True)
    ]
    return z, logdet, grad_inputs + grad_layers


def compute_value_error(actual, expected):
    """Return the largest error, which is relative where |expected| > 1 and absolute elsewhere."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float(((actual - expected).abs() / expected.abs().clamp(min=1)).max())


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_contract(actual, expected, value_bound=1e-3, gradient_bound=1e-3):
    """Compare two results of `compute_values_and_gradients`."""
    assert compute_value_error(actual[0], expected[0]) <= value_bound
    assert compute_value_error(actual[1], expected[1]) <= value_bound
    for actual_gradient, expected_gradient in zip(actual[2], expected[2], strict=True):
        assert compute_relative_error(actual_gradient, expected_gradient) <= gradient_bound


def solve_rk4(field, x, context=None, steps=40):
    """Return z and logdet by fixed RK4 steps in plain autograd, independently of the solver."""

    def compute_rates(state, t):
        times = torch.full_like(x, t)
        velocity, vjp = torch.func.vjp(lambda z: field(z, times, context), state[0])
        return torch.stack([velocity, *vjp(torch.ones_like(x))])

    state, dt = torch.stack([x, torch.zeros_like(x)]), 1 / steps
    for t in (i * dt for i in range(steps)):
        k1 = compute_rates(state, t)
        k2 = compute_rates(state + dt / 2 * k1, t + dt / 2)
        k3 = compute_rates(state + dt / 2 * k2, t + dt / 2)
        k4 = compute_rates(state + dt * k3, t + dt)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state.unbind()


def get_field_function(flow):
    """Return the vector field that the flow's modules compute, as the docs define it."""
    if flow.field is not None:
        return flow.field

    def compute_velocity(z, t, context):
        hidden = z[:, None] if context is None else torch.cat([z[:, None], context], 1)
        for depth, layer in enumerate(flow.layers):
            hidden = getattr(torch.nn.functional, flow.activation)(hidden) if depth else hidden
            hidden = layer(torch.cat([hidden, t[:, None]], 1))
        return hidden[:, 0]

    return compute_velocity


def make_rk4_flow(flow, steps=40):
    """Return a float64 copy of the flow that is solved by `solve_rk4`."""
    reference = copy.deepcopy(flow).double()
    reference.forward = lambda x, context=None: solve_rk4(
        get_field_function(reference), x, context, steps
    )
    return reference


def concat_flattened(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def assert_same_flow(flow, reference, x, context=None, value_bound=1e-4, gradient_bound=1e-3):
    """Compare the values, and the gradients of the inputs and of every trainable parameter."""
    results = []
    for module, dtype in (flow, x.dtype), (reference, torch.float64):
        inputs = [t.detach().to(dtype).requires_grad_() for t in (x, context) if t is not None]
        z, logdet = module(*inputs)
        leaves = [*inputs, *(p for p in module.parameters() if p.requires_grad)]
        loss = ((1 + 0.5 * torch.arange(len(z)).cos()) * (0.5 * z * z + z - logdet)).sum()
        results.append((z, logdet, torch.autograd.grad(loss, leaves, materialize_grads=True)))
    assert_contract(*results, value_bound, gradient_bound)

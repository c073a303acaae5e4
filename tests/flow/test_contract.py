"""The contract that every backend, instruction set and method must meet."""

import functools
import math

import pytest
import torch
from flows import (
    assert_contract,
    compute_relative_error,
    compute_value_error,
    compute_values_and_gradients,
    make_flow,
    make_linear_flow,
    make_reference_flow,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfkit import SolverError, Status

SMALL = {"hidden": (16, 16)}
# The reference's error is then below 1% of the bounds that it checks.
REFERENCE_TOLERANCE = 1e-7
_reference_results = {}


def compute_reference(flow, x, context=None, inverse=False, backend="torch"):
    """Return float64 values and gradients, cached across the backend configs."""
    tensors = [t.detach().cpu() for t in (x, context, *flow.parameters()) if t is not None]
    key = (*((t.shape, t.numpy().tobytes()) for t in tensors), flow.activation, inverse, backend)
    if key not in _reference_results:
        reference = make_reference_flow(flow, backend, REFERENCE_TOLERANCE)
        _reference_results[key] = compute_values_and_gradients(reference, x, context, inverse)
    z, logdet, gradients = _reference_results[key]
    return z, logdet, list(gradients)


def assert_matches_reference(flow, x, context=None, inverse=False, **bounds):
    actual = compute_values_and_gradients(flow, x, context, inverse)
    assert_contract(actual, compute_reference(flow, x, context, inverse), **bounds)


@functools.cache
def get_trained_state_dict():
    flow = make_flow()
    x = torch.empty(2000).exponential_().log() + 2 * torch.randint(2, (2000,))
    optimizer = torch.optim.Adam(flow.parameters(), 5e-3)
    for _ in range(150):
        z, logdet = flow((x - x.mean()) / x.std())
        optimizer.zero_grad()
        (0.5 * z * z - logdet).mean().backward()
        optimizer.step()
    return flow.state_dict()


@pytest.mark.parametrize("inverse", [False, True])
def test_accuracy_on_a_trained_flow(backend_config, inverse):
    flow = backend_config.make_flow()
    flow.load_state_dict(get_trained_state_dict())
    assert_matches_reference(flow, backend_config.make_points(), inverse=inverse, value_bound=1e-4)


@pytest.mark.parametrize("activation", ["tanh", "softplus"])
@pytest.mark.parametrize("context", [0, 5])
def test_accuracy_with_large_weights(backend_config, activation, context):
    if context and backend_config.method != "direct":
        pytest.skip("points with one context row each are always solved directly")
    flow = backend_config.make_flow(3, activation=activation, context=context)
    x = backend_config.make_points()
    assert_matches_reference(flow, x, torch.randn(len(x), context) if context else None)


def test_step_counts_match_the_pytorch_backend(backend_config):
    if backend_config.method != "direct" or backend_config.backend == "torch":
        pytest.skip("a panel's nodes share their steps, and PyTorch is the reference")
    # The weights are so large that the slope rule limits many of the steps.
    flow = backend_config.make_flow(7, hidden=(16, 16), rtol=1e-4, atol=1e-4)
    x = backend_config.make_points(40)
    with torch.no_grad():
        actual = flow.solve(x).steps.float().mean().item()
        flow.backend = "torch"
        assert actual == pytest.approx(flow.solve(x).steps.float().mean().item(), rel=0.03)


def test_a_trained_density_integrates_to_one(backend_config):
    if backend_config.is_interpreted:
        pytest.skip("too many points for the interpreter")
    flow, x = backend_config.make_flow(), torch.linspace(-12, 8, 2001, device=backend_config.device)
    flow.load_state_dict(get_trained_state_dict())
    z, logdet = flow(x)
    density = (logdet - 0.5 * z * z).exp() / math.sqrt(2 * math.pi)
    assert torch.trapezoid(density, x).item() == pytest.approx(1, abs=1e-3)


def test_random_shapes(backend_config):
    @settings(
        max_examples=2
        if backend_config.is_interpreted
        else 4
        if backend_config.backend == "triton"
        else 12
    )
    @given(
        hidden=st.lists(
            st.integers(1, 70), min_size=1, max_size=3 if backend_config.backend == "triton" else 5
        ),
        context=st.sampled_from([0, 0, 1, 19]),
        activation=st.sampled_from(["tanh", "softplus"]),
        dtype=st.sampled_from(backend_config.dtypes),
        count=st.integers(1, 90),
        inverse=st.booleans(),
    )
    def check_shape(hidden, context, activation, dtype, count, inverse):
        flow = backend_config.make_flow(
            2, hidden=hidden, context=context, activation=activation
        ).to(dtype)
        x = backend_config.make_points(count)
        assert_matches_reference(
            flow, x, torch.randn(len(x), context) if context else None, inverse
        )

    check_shape()


@pytest.mark.slow
def test_tighter_tolerances_give_smaller_errors(backend_config):
    flow = backend_config.make_flow(3, **SMALL).to(backend_config.dtypes[-1])
    x = backend_config.make_clustered_points().to(backend_config.dtypes[-1])
    with torch.no_grad():
        expected = torch.stack(make_reference_flow(flow, tolerance=1e-13)(x.cpu().double()))
        errors = []
        for flow.rtol in (1e-3, 1e-6, 1e-10)[: len(backend_config.dtypes) + 1]:
            flow.atol = flow.rtol
            errors.append(compute_value_error(torch.stack(flow(x)), expected))
            assert errors[-1] < 10 * flow.rtol
    assert errors == sorted(errors, reverse=True)


def test_a_linear_field_matches_its_closed_form(backend_config):
    flow, x = backend_config.make_flow(hidden=()), backend_config.make_points()
    (a, b), c = flow.layers[0].weight[0].tolist(), flow.layers[0].bias.item()
    z, logdet = flow(x)
    drift = c * math.expm1(a) / a + b * (math.expm1(a) - a) / a**2
    assert compute_value_error(z, x * math.exp(a) + drift) < 1e-5
    assert compute_value_error(logdet, torch.full_like(x, a)) < 1e-5


def test_inverse_round_trip(backend_config):
    flow, x = backend_config.make_flow(2, **SMALL), backend_config.make_points()
    z, logdet = flow(x)
    recovered_x, inverse_logdet = flow.inverse(z)
    assert (
        compute_value_error(recovered_x, x) < 1e-4
        and compute_value_error(-inverse_logdet, logdet) < 1e-4
    )


def test_gradient_is_resolved_where_the_last_layer_is_zero(backend_config):
    flow = backend_config.make_flow(3)
    for parameter in flow.layers[-1].parameters():
        torch.nn.init.zeros_(parameter)
    assert_matches_reference(flow, backend_config.make_clustered_points(), value_bound=1e-6)


def test_gradient_in_a_tight_cluster(backend_config):
    assert_matches_reference(
        backend_config.make_flow(2, **SMALL), 0.3 + 1e-5 * backend_config.make_points(3000)[:3000]
    )


@pytest.mark.slow
def test_a_contracting_field_matches_finite_differences(backend_config):
    """A reverse-time solve would diverge here, and so would long steps at the fixed point."""
    flow = backend_config.configure_flow(make_linear_flow(-20))
    x = torch.cat([backend_config.make_points(), torch.zeros(1, device=backend_config.device)])
    x.requires_grad_()
    (slope,) = torch.autograd.grad(flow(x)[0].sum(), x)
    expected = make_reference_flow(flow, "cpp", 1e-13)(x.detach().cpu().double())[1].exp()
    assert (slope.cpu() / expected - 1).abs().max() < 1e-3
    gradients = compute_values_and_gradients(flow, x)[2][1:]
    reference = make_reference_flow(flow, "cpp", 1e-13)
    weights = 1 + 0.5 * torch.arange(len(x)).cos().double()

    def compute_loss(parameter, index, offset):
        with torch.no_grad():
            parameter.view(-1)[index] += offset
            z, logdet = reference(x.cpu().double())
            parameter.view(-1)[index] -= offset
        return (weights * (0.5 * z * z + z - logdet)).sum()

    for layer, actual in zip(reference.layers, gradients, strict=True):
        entries = [(p, i) for p in layer.parameters() for i in range(p.numel())]
        differences = [compute_loss(p, i, 1e-6) - compute_loss(p, i, -1e-6) for p, i in entries]
        expected = torch.stack(differences) / 2e-6
        assert compute_relative_error(actual, expected) < 1e-3


def test_a_point_does_not_depend_on_its_batch(backend_config):
    flow, x = backend_config.make_flow(3, **SMALL), backend_config.make_clustered_points()
    with torch.no_grad():
        expected = torch.stack(flow(x))
        order = torch.randperm(len(x))
        larger_batch = torch.cat([x[order], x.new_tensor([1e30, math.nan, -1e30])])
        assert (
            compute_value_error(torch.stack(flow(larger_batch))[:, :-3], expected[:, order]) < 1e-4
        )
        assert compute_value_error(torch.stack(flow(x[0])), expected[:, 0]) < 1e-4


def test_values_are_the_same_in_every_gradient_mode(backend_config):
    flow, x = backend_config.make_flow(**SMALL).eval(), backend_config.make_points()
    z, logdet = flow(x)
    assert z.requires_grad
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert torch.equal(torch.stack(flow(x)), torch.stack([z, logdet]))


@pytest.mark.parametrize("context", [0, 3])
def test_non_finite_input_affects_only_its_own_output(backend_config, context):
    flow, x = backend_config.make_flow(2, context=context, **SMALL), backend_config.make_points()
    rows = torch.randn(len(x), context, device=backend_config.device) if context else None
    is_finite = torch.arange(len(x), device=backend_config.device) >= 4
    finite_outputs = flow(x[is_finite], rows[is_finite] if context else None)
    expected = torch.autograd.grad(sum(finite_outputs).sum(), list(flow.parameters()))
    x[:4] = x.new_tensor([math.nan, math.inf, -math.inf, 0 if context else math.nan])
    if context:
        rows[3, 1] = math.nan
    inputs = [t.requires_grad_() for t in (x, rows) if t is not None]
    z, logdet, status, _ = flow.solve(*inputs)
    assert torch.equal(status == Status.NONFINITE_INPUT, ~is_finite)
    assert torch.equal(logdet.isfinite(), is_finite)
    assert (
        z[1:3].tolist() == [math.inf, -math.inf]
        and compute_value_error(z[is_finite], finite_outputs[0]) < 1e-5
    )
    # The square's gradient is 0 * NaN at the masked points.
    loss = (z + logdet + 0 * z**2).where(is_finite, 0).sum()
    gradients = torch.autograd.grad(loss, [*flow.parameters(), *inputs])
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (
        max(compute_relative_error(*pair) for pair in zip(gradients, expected, strict=False)) < 1e-3
    )


def test_very_large_weights_match_the_reference(backend_config):
    if backend_config.is_interpreted:
        pytest.skip("too many steps for the interpreter")
    flow, x = backend_config.make_flow(30, **SMALL), backend_config.make_points(40)
    with torch.no_grad():
        actual, expected = flow.solve(x), make_reference_flow(flow, "cpp").solve(x.cpu().double())
    solved_by_both = (actual.status.cpu() == Status.SOLVED) & (expected.status == Status.SOLVED)
    assert solved_by_both.sum() >= len(x) / 2
    # The contract's 1e-3 is for a weight scale of 3, and errors grow with the weights.
    assert (
        compute_value_error(
            torch.stack(actual[:2])[:, solved_by_both], torch.stack(expected[:2])[:, solved_by_both]
        )
        < 1e-2
    )


def test_unsolvable_weights_give_nan_or_an_error(backend_config):
    flow = backend_config.make_flow(
        1000, max_steps=10 if backend_config.is_interpreted else None, **SMALL
    )
    x = backend_config.make_points(40)
    actual = flow.solve(x)
    is_solved = actual.status == Status.SOLVED
    assert not is_solved.all() and torch.equal(actual.z.isfinite(), is_solved)
    with pytest.raises(SolverError, match=r"too stiff.*learning rate"):
        flow(x)


def test_the_step_limit_raises_and_solve_reports_it(backend_config):
    flow, x = backend_config.make_flow(3, max_steps=2, **SMALL), backend_config.make_points()
    with pytest.raises(SolverError, match=r"step limit of 2.*max_steps"):
        flow(x)
    z, logdet, status, steps = flow.solve(x)
    assert (status == Status.STEP_LIMIT).all() and (steps == 2).all() and z.isnan().all()
    (z + logdet).nan_to_num().sum().backward()
    assert not any(parameter.grad.any() for parameter in flow.parameters())


def test_overflow_is_never_reported_as_success(backend_config):
    flow = backend_config.make_flow(hidden=(), max_steps=30)
    torch.nn.init.constant_(flow.layers[0].weight, 3.0)
    solution = flow.solve(torch.tensor([3e38, 1.0], device=backend_config.device))
    assert solution.status.tolist() == [Status.STEP_UNDERFLOW, Status.SOLVED]


@pytest.mark.parametrize(
    ("name", "value"), [("layers.0.weight", math.nan), ("layers.1.bias", math.inf)]
)
def test_the_error_names_a_non_finite_weight(backend_config, name, value):
    flow, x = backend_config.make_flow(context=2, **SMALL), backend_config.make_points()
    flow.get_parameter(name).data.view(-1)[1] = value
    with pytest.raises(SolverError, match=f"{name} holds NaN"):
        flow(x, x.new_ones(2))
    assert (flow.solve(x, x.new_ones(2)).status == Status.NONFINITE_WEIGHTS).all()


def test_writes_through_data_take_effect(backend_config):
    flow, x = backend_config.make_flow(hidden=(4,)), backend_config.make_points()
    assert not torch.equal(flow(x)[0], x)
    for parameter in flow.layers[-1].parameters():
        parameter.data.zero_()
    assert compute_value_error(flow(x)[0], x) < 1e-6


def test_frozen_parameters_do_not_change_other_gradients(backend_config):
    flow, x = backend_config.make_flow(hidden=(5,)), backend_config.make_points().requires_grad_()
    leaves = [x, *flow.parameters()]
    expected = torch.autograd.grad(sum(flow(x)).sum(), leaves)
    for trainable_index in (0, 3) if backend_config.is_interpreted else range(len(leaves)):
        for i, leaf in enumerate(leaves):
            leaf.requires_grad_(i == trainable_index)
        assert torch.equal(
            torch.autograd.grad(sum(flow(x)).sum(), leaves[trainable_index])[0],
            expected[trainable_index],
        )


def test_non_contiguous_and_empty_inputs(backend_config):
    flow, x = backend_config.make_flow(hidden=(5,)), backend_config.make_points()[:36].view(4, 9)
    expected = flow(x)[1]
    flow.layers[0].weight.data = flow.layers[0].weight.data.T.contiguous().T
    assert compute_value_error(flow(x.T)[1], expected.T) < 1e-5
    assert (
        compute_value_error(flow(x[1, ::2].expand(3, 5))[1], expected[1, ::2].expand(3, 5)) < 1e-5
    )
    z, logdet = flow(x[:0])
    assert z.shape == logdet.shape == (0, 9)
    z.sum().backward()
    assert not flow.layers[0].weight.grad.any()


@pytest.mark.parametrize(
    ("x_shape", "batch_shape"), [((3, 4), (4,)), ((3, 1), (1, 4)), ((), (2,)), ((3, 4), (3, 1))]
)
def test_context_broadcasts(backend_config, x_shape, batch_shape):
    if backend_config.method != "direct":
        pytest.skip("so few points are solved directly")
    flow = backend_config.make_flow(hidden=(5,), context=2)
    x = torch.randn(x_shape)
    context = torch.randn(*batch_shape, 2)
    shape = torch.broadcast_shapes(x_shape, batch_shape)
    z, logdet, gradients = compute_values_and_gradients(
        make_reference_flow(flow, "cpp"), x.expand(shape), context.expand(*shape, 2)
    )
    gradients[:2] = gradients[0].sum_to_size(x_shape), gradients[1].sum_to_size(context.shape)
    assert_contract(compute_values_and_gradients(flow, x, context), (z, logdet, gradients))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("layout", ["index", "leading", "trailing"])
def test_context_rows_shared_by_many_points(backend_config, layout, inverse):
    if backend_config.is_interpreted and (inverse or backend_config.method == "panels"):
        pytest.skip("slow, and Triton solves all contexts directly")
    flow, x = backend_config.make_flow(3, context=2, **SMALL), backend_config.make_points(600)[:600]
    x, rows, index = x[: len(x) // 3 * 3], torch.randn(3, 2), None
    if layout == "index":  # Two rows with many points, one with a single point, and one with none.
        rows, index = torch.randn(4, 2), (torch.arange(len(x)) % 3).clamp(max=1) * 3
        index[5] = 1
    else:
        x, rows = (x.view(3, -1), rows[:, None]) if layout == "leading" else (x.view(-1, 3), rows)
    point_contexts = rows.expand(*x.shape, 2) if index is None else rows[index]
    z, logdet, gradients = compute_reference(flow, x, point_contexts, inverse, "cpp")
    if index is None:
        gradients[1] = gradients[1].sum_to_size(rows.shape)
    else:
        gradients[1] = torch.zeros(4, 2).double().index_add(0, index, gradients[1])
    assert_contract(
        compute_values_and_gradients(flow, x, rows, inverse, index=index), (z, logdet, gradients)
    )


def test_a_non_finite_row_affects_only_its_own_points(backend_config):
    if backend_config.is_interpreted and backend_config.method == "panels":
        pytest.skip("slow, and Triton solves all contexts directly")
    flow, x = backend_config.make_flow(2, context=2, **SMALL), backend_config.make_points(600)
    rows = x.new_tensor([[0.5, 1], [math.nan, 0]], requires_grad=True)
    index = torch.arange(len(x), device=backend_config.device) % 2
    z, logdet, status, _ = flow.solve(x, rows, index=index)
    assert torch.equal(status == Status.NONFINITE_INPUT, index == 1)
    assert compute_value_error(z[::2], flow(x[::2], rows[0])[0]) < 1e-4
    gradients = torch.autograd.grad((z + logdet)[::2].sum(), [rows, *flow.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients) and not gradients[0][1].any()


def test_panels_match_the_pytorch_backend(backend_config):
    if backend_config.method == "direct" or backend_config.backend == "torch":
        pytest.skip("the config has no panels, or is the reference for them")
    flow, x = backend_config.make_flow(3, **SMALL), backend_config.make_clustered_points(2000)
    actual = compute_values_and_gradients(flow, x)
    flow.backend, flow.method = "torch", "panels"
    assert_contract(actual, compute_values_and_gradients(flow, x), 1e-4, 1e-4)


@pytest.mark.parametrize("row_count", [0, 50])
def test_results_are_bitwise_identical_at_any_thread_count(
    backend_config, set_thread_count, row_count
):
    if backend_config.backend == "torch" or backend_config.is_interpreted:
        pytest.skip("only the compiled kernels guarantee this")
    flow = backend_config.make_flow(3, context=2 * bool(row_count), **SMALL)
    x = backend_config.make_points(20_000) ** 3
    context = index = None
    if row_count:
        context, index = torch.randn(row_count, 2), torch.randint(row_count, x.shape)
    results = []
    for thread_count in 1, 2, 3:
        set_thread_count(thread_count)
        z, logdet, gradients = compute_values_and_gradients(flow, x, context, index=index)
        results.append(torch.cat([t.flatten() for t in (z, logdet, *gradients)]))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])

"""Tests specific to the C++ backend."""

import importlib
import sys

import pytest
import torch
from flows import assert_contract, compute_values_and_gradients, make_flow, make_reference_flow

from bench.common.processes import run_in_subprocess
from ppfkit import CNF
from ppfkit.flow.backends import cpp, registry


@pytest.mark.parametrize("instruction_set", cpp.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_simd_remainder_length_matches_the_pytorch_backend(
    monkeypatch, instruction_set, dtype
):
    for width in [*range(1, 19), 31, 33, 47, 65, 129, 257]:
        flow = make_flow(hidden=(width, width + 1), context=1, rtol=1e-3, atol=1e-3).to(dtype)
        x, context = torch.randn(width % 19 + 1), torch.randn(width % 19 + 1, 1)
        monkeypatch.setattr(cpp, "instruction_set", instruction_set)
        actual = compute_values_and_gradients(flow, x, context)
        flow.backend = "torch"
        bound = 100 * torch.finfo(dtype).eps  # both backends take the same two steps
        assert_contract(actual, compute_values_and_gradients(flow, x, context), bound, bound)


def test_maximum_width_and_deep_flows_are_accurate():
    for hidden in (1024, 1024), (8,) * 20:
        flow, x = make_flow(hidden=hidden), torch.randn(3)
        assert_contract(
            compute_values_and_gradients(flow, x),
            compute_values_and_gradients(make_reference_flow(flow, tolerance=1e-7), x),
            1e-4,
        )


def count_panels_and_direct_points(flow, *inputs, **kwargs):
    tape = flow(*inputs, **kwargs)[0].grad_fn.state._tape_and_status[0]
    return tape.panel_count, tape.direct_count


def test_default_ode_solve_count_does_not_grow_with_batch_size():
    for point_count in 3840, 200_000:
        panel_count, direct_count = count_panels_and_direct_points(
            make_flow(), 1.5 * torch.randn(point_count)
        )
        assert 1 <= panel_count <= 8 and direct_count <= 48
    assert count_panels_and_direct_points(make_flow(), torch.randn(5)) == (0, 5)
    assert count_panels_and_direct_points(make_flow(method="direct"), torch.randn(500)) == (0, 500)


def test_repeated_contexts_use_panels_only_with_enough_points():
    flow, x, rows = make_flow(context=2), torch.randn(8, 2000), torch.randn(8, 2)
    for panel_count, direct_count in (
        count_panels_and_direct_points(flow, x, rows[:, None]),
        count_panels_and_direct_points(flow, x.T, rows),
        count_panels_and_direct_points(flow, x, rows[:, None].expand(-1, 2000, -1)),
        count_panels_and_direct_points(flow, x, rows, index=torch.randint(8, x.shape)),
    ):
        assert 8 <= panel_count <= 40 and direct_count <= 200
    assert count_panels_and_direct_points(flow, x[:, :5], rows[:, None]) == (0, 40)


@pytest.mark.slow
def test_heavy_tails_are_mostly_interpolated_and_accurate():
    flow, x = make_flow(3), torch.empty(20_000).cauchy_()
    assert count_panels_and_direct_points(flow, x)[1] < 500
    assert_contract(
        compute_values_and_gradients(flow, x),
        compute_values_and_gradients(make_reference_flow(flow, "cpp", 1e-7), x),
    )


def test_missing_extension_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "ppfkit.flow._native", None)
    monkeypatch.delitem(sys.modules, "ppfkit.flow.backends.cpp")
    registry._select_cached_backend.cache_clear()
    importlib.invalidate_caches()
    with pytest.raises(ImportError, match=r"C\+\+ extension.*pip install"):
        CNF()(torch.zeros(3))


def test_unmaterialized_zero_cotangent_gives_zero_gradient():
    flow = CNF()
    flow(torch.randn(50))[0].sgn().sum().backward()
    assert not flow.layers[0].weight.grad.any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_backward_holds_one_temporary_of_the_size_of_the_context():
    code = """
import torch, ppfkit
from bench.common.processes import get_peak_memory_mb
flow, x = ppfkit.CNF(hidden=(8,), context=256), torch.randn(50_000)
context = torch.randn(len(x), 256, requires_grad=True)
flow(x[:99], context[:99].detach())[0].sum().backward()
baseline_mb = get_peak_memory_mb()
flow(x, context)[0].sum().backward()
print((get_peak_memory_mb() - baseline_mb) / (context.nbytes / 1e6))
"""
    assert run_in_subprocess(code, MALLOC_MMAP_THRESHOLD_="65536") < 1.6

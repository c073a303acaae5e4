"""Behavior that is specific to the Triton backend."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from flows import (
    assert_contract,
    compute_value_error,
    compute_values_and_gradients,
    make_flow,
    make_reference_flow,
)

constexpr = pytest.importorskip("triton.language").constexpr

from ppfkit.distributions.kernels.triton import launches as head_launches  # noqa: E402
from ppfkit.flow.backends.triton import backend, launches, panel_nodes  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def run_python_without_triton_interpreter(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def assert_matches_reference(flow, x, context=None):
    actual = compute_values_and_gradients(flow, x, context)
    expected = compute_values_and_gradients(make_reference_flow(flow, "cpp"), x, context)
    assert_contract(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_every_kernel_compiles(capability, record_property):
    script = Path(__file__).with_name("compile_kernels.py")
    result = run_python_without_triton_interpreter(script, capability)
    record_property("resources", result.stdout)
    assert result.returncode == 0, result.stderr
    names = vars(launches) | vars(head_launches)
    kernel_names = {name for name in names if name.endswith("_kernel")}
    assert kernel_names <= set(result.stdout.split())
    assert "does not fit" not in result.stdout


def test_cpu_tensors_require_the_interpreter():
    result = run_python_without_triton_interpreter(
        "-c", "import torch, ppfkit; ppfkit.CNF(backend='triton')(torch.ones(1))"
    )
    assert "TRITON_INTERPRET=1" in result.stderr


@pytest.mark.parametrize(("hidden", "dtype"), [((130,), torch.float32), ((3,), torch.float64)])
def test_unsupported_flow_falls_back_to_pytorch_with_one_warning(reset_warnings, hidden, dtype):
    flow, x = make_flow(hidden=hidden, backend="triton").to(DEVICE, dtype), torch.randn(4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compute_values_and_gradients(flow, x, inverse=True)
        actual = compute_values_and_gradients(flow, x)
    assert sum("PyTorch backend" in str(warning.message) for warning in caught) == 1
    assert_contract(actual, compute_values_and_gradients(make_reference_flow(flow, "cpp"), x))


@pytest.mark.parametrize("method", ["direct", "panels"])
def test_tape_overflow_repeats_the_solve(unchecked_kernels, monkeypatch, method):
    monkeypatch.setattr(launches, "_compute_tape_capacity", lambda *_: 1)
    flow, x = make_flow(2, hidden=(8,), backend="triton", method=method).to(DEVICE), torch.rand(70)
    assert_matches_reference(flow, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "options"),
    [
        (backend.PANELS, {}),
        (backend.PANELS, {"hidden": (16, 16), "activation": "softplus"}),
        (backend.SMALL_TILES, {"context": 5}),
        (backend.LARGE_TILES, {"activation": "softplus"}),
    ],
    ids=str,
)
def test_production_root_sizes_tile_sizes_and_precisions_are_accurate(monkeypatch, path, options):
    monkeypatch.setattr(backend, "_select_verified_path", lambda *_: path)
    flow, x = make_flow(3, backend="triton", **options).to(DEVICE), torch.linspace(-0.2, 0.4, 35)
    context = torch.randn(len(x), flow.context) if flow.context else None
    assert_matches_reference(flow, x, context)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, the self-check covers this at full size")
@pytest.mark.parametrize(
    ("window_size", "block_size"), [(2, 2), (1, 64)], ids=["many shards", "few programs"]
)
def test_node_cotangents_are_summed_across_several_windows(
    unchecked_kernels, monkeypatch, window_size, block_size
):
    job_size = 2 * window_size * panel_nodes.NODE_COUNT.value
    for module in launches, panel_nodes:
        monkeypatch.setattr(module, "WINDOW_SIZE", constexpr(window_size))
        monkeypatch.setattr(module, "JOB_SIZE", constexpr(job_size))
    monkeypatch.setattr(launches, "_NODE_BLOCK_SIZE", block_size)
    flow, x = make_flow(hidden=(4,), backend="triton", method="panels"), torch.linspace(-3, 3, 50)
    assert_matches_reference(flow, x)


def test_panels_return_zero_gradients_for_all_nan_input(unchecked_kernels):
    flow = make_flow(hidden=(4,), backend="triton", method="panels").to(DEVICE)
    z, logdet, gradients = compute_values_and_gradients(flow, torch.full((20,), torch.nan))
    assert z.isnan().all() and logdet.isnan().all() and not any(map(torch.any, gradients))


def test_tangents_that_overflow_float16_are_solved(unchecked_kernels):
    flow = make_flow(hidden=(2, 2), backend="triton")
    with torch.no_grad():  # The second layer cancels the first one's gain, so h is not stiff.
        flow.layers[0].weight[:, 0], flow.layers[0].weight[:, 1], flow.layers[0].bias[:] = 1e5, 0, 0
        flow.layers[1].weight[:, :2] *= 1e-6
    x = torch.linspace(-1e-6, 1e-6, 20)
    with torch.no_grad():
        actual = flow.to(DEVICE)(x.to(DEVICE))
        expected = make_reference_flow(flow, "cpp")(x.double())
    assert compute_value_error(torch.stack(actual), torch.stack(expected)) < 1e-4


def test_too_many_points_raise_an_error_that_states_the_limit(monkeypatch):
    monkeypatch.setattr(backend, "MAX_POINTS", 9)
    with pytest.raises(ValueError, match="at most 9 points in a call, not 10"):
        make_flow(backend="triton").to(DEVICE)(torch.zeros(10, device=DEVICE))


@needs_gpu
@pytest.mark.parametrize(
    ("scale", "hidden", "context_width"),
    [(3, (64,) * 3, 0), (5, (64,) * 3, 0), (3, (64,) * 3, 64), (2, (128,) * 3, 0)],
)
def test_large_heavy_tailed_batches_are_accurate(unchecked_kernels, scale, hidden, context_width):
    flow = make_flow(scale, hidden=hidden, context=context_width).cuda()
    x = torch.empty(20_001).cauchy_().clamp(-50, 50)
    context = torch.randn(20_001, context_width) if context_width else None
    actual = compute_values_and_gradients(flow, x, context)
    expected = compute_values_and_gradients(make_reference_flow(flow, "cpp", 1e-8), x, context)
    assert_contract(actual, expected)

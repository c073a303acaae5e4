"""The self-check detects a Triton kernel that is wrong or cannot run, before it is used."""

import importlib.util
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from flows import assert_contract, compute_values_and_gradients, make_flow, make_reference_flow

triton = pytest.importorskip("triton")

from ppfkit.flow.backends import registry, self_check  # noqa: E402
from ppfkit.flow.backends.pytorch import backend as pytorch_backend  # noqa: E402
from ppfkit.flow.backends.triton import backend, launches, mlp  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _isolate_self_checks(monkeypatch, reset_warnings, fast_interpreter):
    monkeypatch.setattr(backend, "SELF_CHECK_REPEAT_COUNTS", backend.SELF_CHECK_REPEAT_COUNTS[:1])
    yield
    backend.get_self_check_error.cache_clear()
    backend._run_self_check_once.cache_clear()


@pytest.fixture
def load_mutated_module(tmp_path):
    """Return a function that imports a copy of a kernel module, with (old, new) replacements."""

    def load(module_name, *replacements):
        source = Path(launches.__file__).with_name(f"{module_name}.py").read_text()
        for old, new in replacements:
            assert old in source
            source = source.replace(old, new)
        (path := tmp_path / f"{module_name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(f"{launches.__package__}.mutated", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def make_solver_config():
    with torch.random.fork_rng([]):
        return make_flow(hidden=(8,), rtol=1e-3)._build_solver_config(False, False)


def solve_and_get_path(method="panels", hidden=(8,)):
    """Assert that a solve is accurate and select its path again. Return that and all warnings."""
    flow = make_flow(2, hidden=hidden, backend="triton", method=method).to(DEVICE)
    x = torch.linspace(-1, 1, 40)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = compute_values_and_gradients(flow, x)
        assert_contract(actual, compute_values_and_gradients(make_reference_flow(flow, "cpp"), x))
        path = backend._select_verified_path(flow._build_solver_config(False, False), x.to(DEVICE))
    return path, [str(warning.message) for warning in caught]


def test_correct_kernels_are_checked_once_without_side_effects(monkeypatch):
    rng_state, device = torch.get_rng_state(), torch.zeros(1, device=DEVICE).device
    with torch.inference_mode(), torch.autocast("cpu"):
        backend.get_self_check_error(backend.PANELS, make_solver_config(), device)
    assert torch.equal(rng_state, torch.get_rng_state())
    monkeypatch.setattr(self_check, "run_self_check", lambda *_: "checked again")
    assert solve_and_get_path() == (backend.PANELS, [])


@pytest.mark.parametrize(
    ("kernel_name", "replacements", "expected_cause"),
    [
        (  # The miscompilation that initialize_clenshaw avoids: previous sums are never updated.
            "evaluate_kernel",
            [
                ("previous_z), z", "previous_z), previous_z"),
                ("previous_logdet), logdet", "previous_logdet), previous_logdet"),
            ],
            "z differs",
        ),
        (
            "input_gradient_kernel",
            [("- previous_slope, slope", ", slope")],
            "gradient of x differs",
        ),
        (
            "node_cotangent_kernel",
            [("dot(logdet_moments,", "dot(z_moments,")],
            "of layer 0 differs",
        ),
    ],
)
def test_faulty_panel_kernel_falls_back_to_direct_kernels(
    monkeypatch, load_mutated_module, kernel_name, replacements, expected_cause
):
    module_name = getattr(launches, kernel_name).fn.__module__.rpartition(".")[2]
    mutated_module = load_mutated_module(module_name, *replacements)
    monkeypatch.setattr(launches, kernel_name, getattr(mutated_module, kernel_name))
    path, (message,) = solve_and_get_path()
    assert path == backend.SMALL_TILES
    assert "with panels failed" in message and expected_cause in message


@pytest.mark.skipif(DEVICE == "cuda", reason="compiled kernels do not see a patched jit function")
def test_unsplit_matmul_operands_fall_back_to_pytorch(monkeypatch, load_mutated_module):
    replacement = "round_mantissa(x - high,", "round_mantissa(0 * high,"
    monkeypatch.setattr(mlp, "split_operand", load_mutated_module("mlp", replacement).split_operand)
    path, (message,) = solve_and_get_path("direct", (8, 8))
    assert path is pytorch_backend and "differs from the reference by" in message


@pytest.mark.parametrize(
    "error",
    [triton.OutOfResources(147456, 101376, "shared memory"), RuntimeError("PassManager failed")],
)
def test_adjoint_launch_error_falls_back_to_pytorch(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(launches.Launcher, "launch_adjoint", raise_error)
    path, messages = solve_and_get_path()
    assert path is pytorch_backend and len(messages) == 2
    assert all(type(error).__name__ in message for message in messages)


@pytest.mark.parametrize(
    ("hip_version", "capability", "expected_cause"),
    [(None, (7, 5), "not the Tesla T4"), ("7.0", (9, 4), "ROCm")],
)
def test_unsupported_gpu_falls_back_to_pytorch(
    monkeypatch, hip_version, capability, expected_cause
):
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    x = SimpleNamespace(dtype=torch.float32, device=torch.device("cuda", 0))
    with pytest.warns(UserWarning, match=expected_cause):
        assert registry.select_backend(make_solver_config(), x) is pytorch_backend

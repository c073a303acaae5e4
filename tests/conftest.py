import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this variable at import.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# By default, torch.compile looks only for g++.
if not shutil.which("g++"):
    os.environ.setdefault("CXX", "clang++")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def reset_warnings(monkeypatch):
    """Clear the selected backends and the issued warnings, as in a new process."""
    from ppfkit.flow.backends import registry

    monkeypatch.setattr("ppfkit.utils.warnings._issued_messages", set())
    registry._select_cached_backend.cache_clear()
    yield
    registry._select_cached_backend.cache_clear()


@pytest.fixture
def set_thread_count():
    """Set torch's thread count for one test."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture(params=["kernels", "pytorch"])
def head_implementation(request, monkeypatch):
    """Run a test on the head's kernels, and on their PyTorch reference."""
    if request.param == "pytorch":
        monkeypatch.setattr("ppfkit.distributions.kernels.dispatch.load_extension", lambda: None)


def pytest_terminal_summary(terminalreporter):
    """Print the register and spill counts of the compiled Triton kernels."""
    for report in terminalreporter.getreports("passed"):
        terminalreporter.write(dict(report.user_properties).get("resources", ""))

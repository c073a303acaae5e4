import importlib.util
from typing import NamedTuple

import pytest
import torch
from flows import make_flow

from ppfkit.flow.backends import cpp


class BackendConfig(NamedTuple):
    """One combination of backend, method, device and instruction set."""

    backend: str
    method: str
    device: str = "cpu"
    instruction_set: str = ""

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def dtypes(self):
        return [torch.float32] if self.backend == "triton" else [torch.float32, torch.float64]

    def configure_flow(self, flow):
        flow.backend, flow.method = self.backend, self.method
        return flow.to(self.device)

    def make_flow(self, scale=1.0, seed=0, **settings):
        return self.configure_flow(make_flow(scale, seed, **settings))

    def make_points(self, count=200):
        """Return enough points for panels. Triton's interpreter gets fewer, in a narrower range."""
        x = torch.randn(count, generator=torch.Generator().manual_seed(count))
        return (0.5 * x[:40].clamp(-3, 3) if self.is_interpreted else 1.5 * x).to(self.device)

    def make_clustered_points(self, count=200):
        """Keep the interpreter's points within one root, as large weights make its panels slow."""
        x = self.make_points(count)
        return x.abs() if self.is_interpreted else x


METHODS = "direct", "panels"
BACKEND_CONFIGS = [
    *(BackendConfig("torch", method) for method in METHODS),
    BackendConfig("cpp", "auto", "cpu", cpp.INSTRUCTION_SETS[0]),
    *(
        BackendConfig("cpp", method, "cpu", instruction_set)
        for instruction_set in cpp.INSTRUCTION_SETS
        for method in METHODS
    ),
]
if torch.cuda.is_available():
    BACKEND_CONFIGS += [BackendConfig("torch", method, "cuda") for method in METHODS]
if importlib.util.find_spec("triton"):
    BACKEND_CONFIGS += [
        BackendConfig("triton", method, "cuda" if torch.cuda.is_available() else "cpu")
        for method in METHODS
    ]


@pytest.fixture(autouse=True, scope="session")
def _patch_interpreter():
    with pytest.MonkeyPatch.context() as monkeypatch:
        if importlib.util.find_spec("triton") and not torch.cuda.is_available():
            from interpreter import speed_up_interpreter

            speed_up_interpreter(monkeypatch)
        yield


@pytest.fixture
def fast_interpreter(monkeypatch):
    """Launch few, large programs, as they run serially. test_triton.py covers the default sizes."""
    from ppfkit.flow.backends.triton import backend, launches

    if backend.INTERPRETED:
        large_panels = backend.PANELS._replace(tile_size=launches.LARGE_TILE_SIZE)
        monkeypatch.setattr(launches, "CELLS_PER_ROOT", 256)
        monkeypatch.setattr(backend, "PANELS", large_panels)
        monkeypatch.setattr(backend, "SMALL_TILES", backend.LARGE_TILES)


@pytest.fixture
def unchecked_kernels(monkeypatch, fast_interpreter):
    """Disable the self-check, whose fallback would hide a wrong kernel."""
    monkeypatch.setattr("ppfkit.flow.backends.triton.backend.get_self_check_error", lambda *_: None)


@pytest.fixture(
    params=[
        pytest.param(config, marks=[pytest.mark.slow] if config.is_interpreted else [])
        for config in BACKEND_CONFIGS
    ],
    ids=lambda config: "-".join(filter(None, config)),
)
def backend_config(request, monkeypatch):
    if request.param.backend == "triton":
        request.getfixturevalue("unchecked_kernels")
    if request.param.instruction_set:
        monkeypatch.setattr(cpp, "instruction_set", request.param.instruction_set)
    return request.param

"""Selects the backend for a solver configuration, dtype and device."""

import functools
import importlib
from types import ModuleType
from typing import cast

import torch

from ppfkit.flow.types import Backend, SolverConfig
from ppfkit.utils.warnings import warn_once

_BACKEND_MODULES = {"torch": ".pytorch.backend", "cpp": ".cpp", "triton": ".triton.backend"}
BACKEND_NAMES = ("auto", *_BACKEND_MODULES)


def import_backend(name: str) -> ModuleType:
    return importlib.import_module(_BACKEND_MODULES[name], __package__)


def _get_triton_unsupported_reason(
    config: SolverConfig, dtype: torch.dtype, device: torch.device
) -> str | None:
    try:
        triton_backend = import_backend("triton")
    except (ImportError, AttributeError) as error:
        return f"it needs the Triton that comes with torch ({error})"
    return triton_backend.get_unsupported_reason(config, dtype, device)


def resolve_backend_name(config: SolverConfig, dtype: torch.dtype, device: torch.device) -> str:
    """Resolve "auto", and fall back to "torch" with a warning where Triton is unsupported."""
    name = "torch" if config.custom_field else config.backend
    if name == "auto":
        name = {"cpu": "cpp", "cuda": "triton"}.get(device.type, "torch")
    if name == "cpp" and device.type != "cpu":
        raise ValueError(f'backend="cpp" needs tensors on the CPU, but they are on {device}')
    if name == "triton" and (reason := _get_triton_unsupported_reason(config, dtype, device)):
        warn_once(f"ppfkit falls back to its slower PyTorch backend: {reason}.")
        return "torch"
    return name


@functools.lru_cache(maxsize=256)
def _select_cached_backend(
    config: SolverConfig, dtype: torch.dtype, device: torch.device
) -> Backend:
    return cast(Backend, import_backend(resolve_backend_name(config, dtype, device)))


def select_backend(config: SolverConfig, x: torch.Tensor) -> Backend:
    if config.custom_field:  # The cache must not keep the user's module alive.
        config = config._replace(backend="torch", custom_field=None)
    return _select_cached_backend(config, x.dtype, x.device)

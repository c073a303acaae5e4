"""The default flow's backend on a device and its self-check results, for `ppfkit info`."""

import torch

from ppfkit.flow.types import SolverConfig

from . import registry, self_check

_DEFAULT_CONFIG = SolverConfig(
    widths=(64, 64, 64),
    context_width=0,
    activation="tanh",
    rtol=self_check.TOLERANCE,
    atol=self_check.TOLERANCE,
    max_steps=0,
    method="auto",
    backend="auto",
    reverse=False,
    return_status=False,
)
_ALL_PATHS_POINT_COUNT = 1 << 20  # enough that every Triton path is a candidate
_REPEAT_COUNT = 8


def describe_device(device: torch.device) -> dict[str, str]:
    """Return the names of `device` and of the backend that a default flow uses on it."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    backend_name = registry.resolve_backend_name(_DEFAULT_CONFIG, torch.float32, device)
    return {"device": device_name, "backend": backend_name}


def run_self_checks(device: torch.device, backend: str = "auto") -> dict[str, str]:
    """Return the self-check result of each path that a default flow can take on `device`."""
    backend_name = registry.resolve_backend_name(
        _DEFAULT_CONFIG._replace(backend=backend), torch.float32, device
    )
    module = registry.import_backend(backend_name)
    if backend_name == "triton":
        errors = {
            str(path): module.get_self_check_error(path, _DEFAULT_CONFIG, device)
            for path in module.get_candidate_paths(_DEFAULT_CONFIG, _ALL_PATHS_POINT_COUNT)
        }
    else:
        errors = {
            method: self_check.run_self_check(
                module, _DEFAULT_CONFIG._replace(method=method), device, _REPEAT_COUNT
            )
            for method in ("panels", "direct")
        }
    return {path: self_check.format_check_result(error) for path, error in errors.items()}

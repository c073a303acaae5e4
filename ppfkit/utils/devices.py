"""Selection of the device that a model runs on."""

import functools

import torch

from .warnings import warn_once


def has_float64(device: torch.device) -> bool:
    """Return whether `device` supports float64, which Apple's MPS does not."""
    return device.type != "mps"


@functools.cache
def _get_missing_kernels_reason(device: torch.device) -> str | None:
    """Launch one kernel, since PyTorch lists a GPU even if it was built with no code for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error) and "invalid device function" not in str(error):
            raise
        return f"this build of PyTorch has no kernels for the {torch.cuda.get_device_name(device)}"
    return None


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or by default a usable GPU. Without float64, return the CPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    unsupported_reason = _get_missing_kernels_reason(device) if device.type == "cuda" else None
    if unsupported_reason and name:
        raise ValueError(f"{unsupported_reason}. Install a build that has them, or use the CPU.")
    if not has_float64(device):
        unsupported_reason = f"times need float64, which {device.type} lacks"
    if unsupported_reason:
        warn_once(f"ppfkit uses the CPU: {unsupported_reason}.")
        return torch.device("cpu")
    return device

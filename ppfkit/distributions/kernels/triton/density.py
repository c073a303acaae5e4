"""Computes the log density of gaps in two launches plus the flow's. PyTorch takes over 100."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ppfkit.distributions.kernels import dispatch
from ppfkit.distributions.kernels.cpp import broadcast_shapes
from ppfkit.distributions.latent.families import Normal
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.link import HazardTransform
from ppfkit.distributions.transforms import ComposeTransform, FlowTransform
from ppfkit.flow.backends import self_check


@functools.cache
def _import_launches() -> ModuleType | None:
    """Return None if Triton is unavailable. The flow already warns about that."""
    try:
        return importlib.import_module(".launches", __package__)
    except (ImportError, AttributeError):
        return None


def run_self_checks(base: BaseDistribution) -> dict[str, str]:
    """Return the kernels' self-check result, or nothing if the device of `base` cannot use them."""
    if not base.packed.is_cuda or (launches := _import_launches()) is None:
        return {}
    kernel = launches.DensityKernel(base.component_count, base.max_log_scale)
    error = launches.get_self_check_error(kernel, torch.float32, base.packed.device)
    return {"head": self_check.format_check_result(error)}


def compute_log_prob(
    base: BaseDistribution, transform: ComposeTransform, gaps: Tensor
) -> Tensor | None:
    """Return the log density of `gaps`, or None if the caller must fall back to PyTorch.

    The kernels support only the default head, in float32, with gaps that require no gradient.
    """
    if not dispatch.are_eager_tensors(gaps):
        return None
    if tuple(map(type, transform.parts)) != (HazardTransform, FlowTransform):
        return None
    (link, flow), packed = transform.parts, base.packed
    assert isinstance(link, HazardTransform)
    tables, batch_shape = (link.knots, link.log_rates), packed.shape[:-1]
    is_supported = (
        dispatch.are_eager_tensors(packed, *tables)
        and not dispatch.is_grad_required(gaps, *tables)
        and base.family is Normal
        and base.max_log_scale > 0
        and all([t.dtype is torch.float32 and t.device == gaps.device for t in (packed, *tables)])
        and broadcast_shapes(batch_shape, gaps.shape) == batch_shape
        and batch_shape.numel() > 0
    )
    launches = _import_launches() if is_supported else None
    if launches is None or (kernel := launches.select_verified_kernels(base, link, gaps)) is None:
        return None
    x, link_log_slope = launches.launch_link(link, gaps)
    z, logdet = flow.forward(x)
    return dispatch.run_kernel(kernel, kernel.run_reference, packed, z, logdet, link_log_slope)[0]

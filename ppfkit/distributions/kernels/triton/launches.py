"""Launches the head's two kernels, and self-checks them before their first use on a device."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ppfkit.distributions.kernels.dispatch import Tensors
from ppfkit.distributions.latent.families import Normal
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.link import PIECE_COUNT, HazardLink, HazardTransform
from ppfkit.flow import precision
from ppfkit.flow.backends import cuda_graphs, self_check
from ppfkit.flow.backends.triton.launches import LAUNCH_OPTIONS, get_launch_context
from ppfkit.utils.warnings import warn_once

from .kernels import density_kernel, link_kernel

MAX_COMPONENTS = 256
_LINK_BLOCK_SIZE = 1024  # points per program, which share one cumulative sum of the link's pieces
_DENSITY_BLOCK_ELEMENTS = 1024  # points times padded components, per program
_SELF_CHECK_POINT_COUNT = 1500  # more than one block
_SELF_CHECK_MAX_ABS_LOG_GAP = 12.0
_SELF_CHECK_RESULT_NAMES = (
    "the link's output",
    "the link's log slope",
    "the log density",
    "the gradient of the base parameters",
    "the gradient of z",
    "the gradient of logdet",
)


def launch_link(link: HazardTransform, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Return x = link(gaps) and log(dx/dgaps)."""
    x, log_slope = link.knots.new_empty(gaps.shape), link.knots.new_empty(gaps.shape)
    with get_launch_context(gaps.device):
        link_kernel[(-(-gaps.numel() // _LINK_BLOCK_SIZE),)](
            gaps.contiguous(), gaps.numel(), link.knots.contiguous(), link.log_rates.contiguous(),
            x, log_slope, _LINK_BLOCK_SIZE, num_warps=8, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return x, log_slope


class DensityKernel(NamedTuple):
    """A `dispatch.Kernel` for the gaps' log density.

    Its inputs are the base's packed parameters, the flow's z and logdet, and the link's log slope.
    """

    component_count: int
    max_log_scale: float

    def _launch(self, tensors: Tensors, output: Tensor, *gradients: Tensor | None) -> None:
        packed, *inputs = tensors
        shape, lane_count = output.shape, triton.next_power_of_2(self.component_count)
        inputs = [(t if t.shape == shape else t.expand(shape)).contiguous() for t in inputs]
        block_size = _DENSITY_BLOCK_ELEMENTS // lane_count
        with get_launch_context(packed.device):
            density_kernel[(-(-output.numel() // block_size),)](
                packed.contiguous(), *inputs, output.numel(), output, *gradients,
                self.max_log_scale, self.component_count, lane_count, block_size, **LAUNCH_OPTIONS,
            )  # fmt: skip

    def forward(self, *tensors: Tensor) -> Tensors:
        output = tensors[0].new_empty(tensors[0].shape[:-1])
        self._launch(tensors, output, None, None, None)
        return (output,)

    def backward(
        self, tensors: Tensors, cotangents: Tensors, needs_grad: Sequence[bool]
    ) -> list[Tensor | None]:
        packed, grad_output = tensors[0], cotangents[0]
        gradients = [packed.new_empty(t.shape) for t in (packed, grad_output, grad_output)]
        self._launch(tensors, grad_output, *gradients)
        return [*gradients, None]

    def run_reference(self, packed: Tensor, z: Tensor, logdet: Tensor, log_slope: Tensor) -> Tensor:
        log_density = BaseDistribution(Normal, packed, self.max_log_scale).unpack().log_density(z)
        return torch.where(log_slope.isfinite(), log_density + (logdet + log_slope), log_slope)


def _label_results(results: Sequence[Any]) -> dict[str, Tensor]:
    """Key the self-check's results by name, dropping the last point, which is not finite."""
    pairs = zip(_SELF_CHECK_RESULT_NAMES, results, strict=True)
    return {name: result[:-1].to("cpu", torch.float64).flatten() for name, result in pairs}


def _build_self_check_link() -> HazardTransform:
    """Return a link with a heavy tail, which begins within the range of the self-check's gaps."""
    link, knots = HazardLink().float(), np.append(0, np.geomspace(1e-4, 1e3, PIECE_COUNT - 9))
    link.set_hazard(knots, (1 + knots) ** -0.8, tail_shape=0.5)
    return link()


def _compare_with_reference(
    kernel: DensityKernel, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Run both kernels on synthetic gaps. Describe any mismatch with float64 on the CPU."""
    generator, link = torch.Generator().manual_seed(0), _build_self_check_link()
    max_log_gap = _SELF_CHECK_MAX_ABS_LOG_GAP
    gaps = torch.linspace(-max_log_gap, max_log_gap, _SELF_CHECK_POINT_COUNT, dtype=dtype).exp()
    packed_width = max(3 * kernel.component_count * (kernel.component_count > 1), 2)
    # `noise` serves both as the flow's logdet and as the cotangent.
    packed, noise = (
        torch.randn(*shape, generator=generator, dtype=torch.float32)
        for shape in ((len(gaps), packed_width), gaps.shape)
    )
    reference_link = HazardTransform(link.knots.double(), link.log_rates.double()).build_reference()
    x, log_slope = reference_link.forward(gaps)
    log_slope[-1] = -math.inf  # as for a gap outside the support
    with torch.enable_grad():
        leaves = [t.double().clone().requires_grad_() for t in (packed, x, noise)]
        log_density = kernel.run_reference(leaves[0], leaves[1], leaves[2], log_slope)
        gradients = torch.autograd.grad(log_density, leaves, noise.double())
    expected = x, log_slope, log_density.detach(), *gradients

    packed, noise, gaps, *tables = (
        t.to(device) for t in (packed, noise, gaps, link.knots, link.log_rates)
    )
    gaps[-1] = -1
    x, log_slope = launch_link(HazardTransform(*tables), gaps)
    inputs = packed, x, noise, log_slope
    actual = x, log_slope, *kernel.forward(*inputs), *kernel.backward(inputs, (noise,), ())[:3]
    return self_check.find_mismatch(_label_results(actual), _label_results(expected))


@functools.cache
def get_self_check_error(
    kernel: DensityKernel, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Return why the kernels fail their self-check on gaps of `dtype`, or None if they pass."""
    cuda_graphs.require_not_capturing(device)
    with torch.device("cpu"), precision.isolate_modes(torch.device("cpu")):
        return self_check.capture_error(
            functools.partial(_compare_with_reference, kernel, dtype, device)
        )


def select_verified_kernels(
    base: BaseDistribution, link: HazardTransform, gaps: Tensor
) -> DensityKernel | None:
    """Return the density kernel if both kernels support this head and pass their self-check."""
    if base.component_count > MAX_COMPONENTS or link.knots.shape != (PIECE_COUNT,):
        return None
    kernel = DensityKernel(base.component_count, base.max_log_scale)
    if error := get_self_check_error(kernel, gaps.dtype, gaps.device):
        warn_once(
            f"on {gaps.device}, the Triton kernels of ppfkit's head failed their self-check, so it "
            "falls back to PyTorch.",
            error,
        )
        return None
    return kernel

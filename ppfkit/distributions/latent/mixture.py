"""The base distribution: a location-scale mixture of one family.

`Mixture` is the PyTorch reference. `BaseDistribution` holds the packed output of a head's linear
layer, and dispatches each method to a C++ kernel or to that reference.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.distributions.kernels import dispatch
from ppfkit.distributions.kernels.cpp import (
    ImplicitQuantileKernel,
    MergeKernel,
    MixtureKernel,
    Quantity,
    broadcast_shapes,
    get_native_module,
)
from ppfkit.utils import torch_compat

from .families import Family, Normal, log_one_minus_exp

# The components' quantiles bracket the mixture's. Bisection narrows that bracket by a factor of
# 1e9, from where two Newton steps reach float64 precision.
_BISECTION_STEP_COUNT, _NEWTON_STEP_COUNT = 30, 2
# An infinite end of an interval is replaced by a point this many scales beyond both the location
# and the other end. In either family, the probability beyond that point is negligible.
_INFINITE_END_OFFSET = 60
_MIN_LOGIT_SLOPE = 1e-12  # Its cube does not underflow in float32.


def _normalize_log_weights(log_weight: Tensor) -> Tensor:
    """Return `log_softmax(-1)`, which torch computes many times slower on a short last axis."""
    return log_weight.movedim(-1, 0).log_softmax(0).movedim(0, -1)


class Mixture(NamedTuple):
    """The tensors all have shape [*batch, component]. Arguments broadcast with the batch."""

    family: Family
    loc: Tensor
    log_scale: Tensor
    log_weight: Tensor

    @property
    def has_one_component(self) -> bool:
        return self.loc.shape[-1] == 1

    def detach(self) -> "Mixture":
        return Mixture(self.family, *map(Tensor.detach, self[1:]))

    def _standardize(self, z: Tensor) -> Tensor:
        return (z[..., None] - self.loc) * (-self.log_scale).exp()

    def _mix_log_values(self, log_values: Tensor) -> Tensor:
        if self.has_one_component:
            return log_values.squeeze(-1)
        return (log_values + self.log_weight).logsumexp(-1)

    def log_density(self, z: Tensor) -> Tensor:
        return self._mix_log_values(self.family.log_density(self._standardize(z)) - self.log_scale)

    def cdf(self, z: Tensor) -> Tensor:
        return (self.family.cdf(self._standardize(z)) * self.log_weight.exp()).sum(-1).clamp(max=1)

    def log_cdf(self, z: Tensor) -> Tensor:
        return self._mix_log_values(self.family.log_tails(self._standardize(z))[0]).clamp(max=0)

    def log_survival(self, z: Tensor) -> Tensor:
        return self._mix_log_values(self.family.log_tails(self._standardize(z))[1]).clamp(max=0)

    def log_hazard(self, z: Tensor) -> Tensor:
        # log density - log survival would suffer catastrophic cancellation in the far tail.
        u = self._standardize(z)
        log_posterior = _normalize_log_weights(self.log_weight + self.family.log_tails(u)[1])
        return (log_posterior + self.family.log_hazard(u) - self.log_scale).logsumexp(-1)

    def log_interval_prob(self, low: Tensor, high: Tensor, log_width: Tensor) -> Tensor:
        """Return log P(low < Z < high). Either end, and then `log_width`, may be infinite."""
        is_low_infinite, is_high_infinite = low == -math.inf, high == math.inf
        low = self._standardize(low.masked_fill(is_low_infinite, 0))
        high = self._standardize(high.masked_fill(is_high_infinite, 0))
        low = (high.clamp(max=0) - _INFINITE_END_OFFSET).where(is_low_infinite[..., None], low)
        high = (low.clamp(min=0) + _INFINITE_END_OFFSET).where(is_high_infinite[..., None], high)
        log_width = (log_width[..., None] - self.log_scale).masked_fill(
            (is_low_infinite | is_high_infinite)[..., None], math.log(_INFINITE_END_OFFSET)
        )
        return self._mix_log_values(self.family.log_interval_prob(low, high, log_width))

    def _compute_logit_and_slope(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return log cdf - log survival, and its derivative with respect to `z`."""
        u = self._standardize(z)
        log_cdf, log_survival = map(self._mix_log_values, self.family.log_tails(u))
        log_density = self._mix_log_values(self.family.log_density(u) - self.log_scale)
        return log_cdf - log_survival, (log_density - log_cdf - log_survival).exp()

    def icdf_from_logit(self, logit: Tensor) -> Tensor:
        """Return the quantile at probability sigmoid(logit), which is precise in both tails."""
        quantiles = self.loc + self.log_scale.exp() * self.family.icdf_from_logit(logit)[..., None]
        if self.has_one_component:
            return quantiles.squeeze(-1)
        low, high = quantiles.detach().aminmax(dim=-1)
        root = self.detach()._find_root(low, high, logit.detach())
        return self.attach_implicit_gradient(root, logit)

    def attach_implicit_gradient(self, root: Tensor, logit: Tensor) -> Tensor:
        """Give `root`, the quantile at `logit`, the derivatives of the implicit function.

        The Newton steps have value zero, so `root` is unchanged. Each doubles the order of
        contact, so two make the first three derivatives exact.
        """
        if not (
            dispatch.is_grad_required(*self[1:], logit)
            or torch_compat.are_transforms_active()
            or torch_compat.is_forward_ad_active()
        ):
            return root
        for _ in range(2):
            root_logit, slope = self._compute_logit_and_slope(root)
            residual = root_logit - logit
            root = root - (residual - residual.detach()) / slope.clamp(min=_MIN_LOGIT_SLOPE)
        return root

    def _find_root(self, low: Tensor, high: Tensor, logit: Tensor) -> Tensor:
        """Bisect, then apply Newton's method. Fixed step counts avoid GPU synchronization."""
        for _ in range(_BISECTION_STEP_COUNT):
            z = low.lerp(high, 0.5)
            log_tails = self.family.log_tails(self._standardize(z))
            log_cdf, log_survival = map(self._mix_log_values, log_tails)
            is_below = log_cdf - log_survival < logit
            low, high = z.where(is_below, low), high.where(is_below, z)
        z = low.lerp(high, 0.5)
        for _ in range(_NEWTON_STEP_COUNT):
            z_logit, slope = self._compute_logit_and_slope(z)
            z = (z - ((z_logit - logit) / slope).nan_to_num()).clamp(low, high)
        return z

    def _sample_components(self, log_weight: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Return the location and scale of a random component for each element of `shape`."""
        if self.has_one_component:
            return self.loc.squeeze(-1), self.log_scale.squeeze(-1).exp()
        batch_shape, component_count = log_weight.shape[:-1], log_weight.shape[-1]
        bounds = log_weight.softmax(-1).cumsum(-1)[..., :-1].contiguous()
        sample_count = shape[: len(shape) - len(batch_shape)].numel()
        uniform = torch.rand(*batch_shape, sample_count, dtype=bounds.dtype, device=bounds.device)
        indices = torch.searchsorted(bounds, uniform, right=True)
        loc, scale = (
            t.expand(*batch_shape, component_count).gather(-1, indices).movedim(-1, 0)
            for t in (self.loc, self.log_scale.exp())
        )
        return loc.reshape(shape), scale.reshape(shape)

    def sample(self, shape: torch.Size) -> Tensor:
        """Sample with implicit reparameterization gradients. `shape` ends with the batch shape."""
        mixture = self if self.has_one_component else self.detach()
        loc, scale = mixture._sample_components(mixture.log_weight, shape)
        z = torch.addcmul(loc, scale, self.family.sample(self.loc, shape))
        return z if self.has_one_component else self.attach_implicit_gradient(z, z.new_zeros(()))

    def sample_above(self, shape: torch.Size, lower_bound: Tensor) -> Tensor:
        """Sample conditional on z > `lower_bound`, which may be -inf.

        `shape` ends with the broadcast of the batch shape and the shape of `lower_bound`.
        """
        component_log_survival = self.family.log_tails(self._standardize(lower_bound))[1]
        loc, scale = self._sample_components(self.log_weight + component_log_survival, shape)
        log_survival = self.family.log_tails(((lower_bound - loc) / scale).double())[1]
        log_survival = log_survival - log_survival.new_empty(shape).exponential_()
        u = self.family.icdf_from_logit(log_one_minus_exp(log_survival) - log_survival)
        return loc + scale * u.to(loc.dtype)


class BaseDistribution(NamedTuple):
    """A mixture with packed parameters. See `Mixture` for the methods that both have."""

    family: Family
    # [*batch, width]: the locations, the raw log scales and, for several components, the logits
    packed: Tensor
    max_log_scale: float = 0.0  # A tanh saturates positive log scales at this bound; 0 disables it.

    @property
    def component_count(self) -> int:
        return max(self.packed.shape[-1] // 3, 1)

    @property
    def dtype(self) -> torch.dtype:
        return self.packed.dtype

    def unpack(self, packed: Tensor | None = None) -> Mixture:
        """Return the reference mixture for `packed`, by default `self.packed`."""
        packed = self.packed if packed is None else packed
        loc, log_scale, *logits = packed.split(self.component_count, -1)
        if self.max_log_scale:
            positive_part = log_scale.clamp(min=0)
            saturated = self.max_log_scale * (positive_part / self.max_log_scale).tanh()
            log_scale = log_scale - positive_part + saturated
        log_weight = _normalize_log_weights(logits[0]) if logits else torch.zeros_like(loc)
        return Mixture(self.family, loc, log_scale, log_weight)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "BaseDistribution":
        return self._replace(packed=function(self.packed))

    def _can_use_kernel(self, *inputs: Tensor) -> bool:
        return self.family is Normal and dispatch.can_use_cpp(self.packed, *inputs)

    def _build_kernel(self, quantity: Quantity) -> MixtureKernel:
        return MixtureKernel(quantity, self.component_count, self.max_log_scale)

    def _evaluate(
        self, quantity: Quantity, method: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        def run_reference(packed: Tensor, *inputs: Tensor) -> Tensor:
            return method(self.unpack(packed), *inputs)

        if self._can_use_kernel(*inputs):
            kernel = self._build_kernel(quantity)
            return dispatch.run_kernel(kernel, run_reference, self.packed, *inputs)[0]
        return run_reference(self.packed, *inputs)

    def log_density(self, z: Tensor) -> Tensor:
        return self._evaluate(Quantity.DENSITY, Mixture.log_density, z)

    def log_survival(self, z: Tensor) -> Tensor:
        return self._evaluate(Quantity.SURVIVAL, Mixture.log_survival, z)

    def log_hazard(self, z: Tensor) -> Tensor:
        return self._evaluate(Quantity.HAZARD, Mixture.log_hazard, z)

    def cdf(self, z: Tensor) -> Tensor:
        if self._can_use_kernel(z):
            return self._evaluate(Quantity.CDF, Mixture.log_cdf, z).exp()
        return self.unpack().cdf(z)

    def log_interval_prob(self, low: Tensor, high: Tensor, log_width: Tensor) -> Tensor:
        return self._evaluate(Quantity.INTERVAL, Mixture.log_interval_prob, low, high, log_width)

    def _attach_implicit_gradient(self, root: Tensor, logit: Tensor) -> Tensor:
        def run_reference(packed: Tensor, root: Tensor, logit: Tensor) -> Tensor:
            return self.unpack(packed).attach_implicit_gradient(root, logit)

        if not dispatch.is_grad_required(self.packed, logit):
            return root
        kernel = ImplicitQuantileKernel(self._build_kernel(Quantity.QUANTILE))
        return dispatch.run_kernel(kernel, run_reference, self.packed, root, logit)[0]

    def icdf_from_logit(self, logit: Tensor) -> Tensor:
        if not self._can_use_kernel(logit):
            return self.unpack().icdf_from_logit(logit)
        kernel = self._build_kernel(Quantity.QUANTILE)
        (root,) = kernel.forward(self.packed.detach(), logit.detach())
        return self._attach_implicit_gradient(root, logit)

    def sample(self, shape: torch.Size) -> Tensor:
        if not self._can_use_kernel():
            return self.unpack().sample(shape)
        z = self._build_kernel(Quantity.DRAW).sample(self.packed.detach(), shape, None)
        return self._attach_implicit_gradient(z, z.new_zeros(()))

    def sample_above(self, shape: torch.Size, lower_bound: Tensor) -> Tensor:
        if not self._can_use_kernel(lower_bound):
            return self.unpack().sample_above(shape, lower_bound)
        batch_shape = broadcast_shapes(self.packed.shape[:-1], lower_bound.shape)
        packed = self.packed.detach().expand(*batch_shape, -1)
        lower_bound = lower_bound.detach().expand(batch_shape)
        return self._build_kernel(Quantity.DRAW).sample(packed, shape, lower_bound)

    def merge_branches(self, log_weights: Tensor) -> "BaseDistribution":
        """Merge the mixtures along the last batch dimension into one, with `log_weights`."""

        def run_reference(packed: Tensor, log_weights: Tensor) -> Tensor:
            _, loc, log_scale, component_log_weights = self.unpack(packed)
            joint_log_weights = component_log_weights + log_weights[..., None]
            return torch.cat([loc, log_scale, joint_log_weights], -1).mT.flatten(-2)

        if self.packed.shape[-2] == 1:
            return self._replace(packed=self.packed.squeeze(-2))
        if (
            self._can_use_kernel(log_weights)
            and self.component_count < get_native_module().MIN_COMPONENTS_FOR_COMPONENT_LANES
        ):
            kernel = MergeKernel(self._build_kernel(Quantity.MERGE))
            merged = dispatch.run_kernel(kernel, run_reference, self.packed, log_weights)[0]
        else:
            merged = run_reference(self.packed, log_weights)
        return BaseDistribution(self.family, merged)

    def subsample_components(self, max_count: int) -> "BaseDistribution":
        """Keep at most `max_count` components, by systematic resampling of their weights."""
        if self.component_count <= max_count:
            return self
        loc, log_scale, logits = self.packed.split(self.component_count, -1)
        bounds = logits.softmax(-1).cumsum(-1)
        levels = torch.arange(max_count, dtype=bounds.dtype, device=bounds.device)
        indices = torch.searchsorted(bounds, (levels + 0.5) / max_count * bounds[..., -1:])
        indices = indices.clamp(max=self.component_count - 1)
        loc, log_scale = loc.gather(-1, indices), log_scale.gather(-1, indices)
        return self._replace(packed=torch.cat([loc, log_scale, torch.zeros_like(loc)], -1))

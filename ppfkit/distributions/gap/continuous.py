"""The distribution of a continuous gap, which is also the base class of the other ones."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppfkit.distributions.grid import Grid
from ppfkit.distributions.kernels.cpp import broadcast_shapes
from ppfkit.distributions.kernels.dispatch import is_known_all_true, is_known_positive_finite
from ppfkit.distributions.kernels.triton import density as triton_density
from ppfkit.distributions.latent.families import log_one_minus_exp
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.transforms import ComposeTransform, Interval

from .statistics import compute_mean, find_mode

Value = Tensor | float
Shape = torch.Size | list[int] | tuple[int, ...]


def as_device_tensor(value: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """Convert `value`. A scalar is created on `device`, because a host copy would synchronize."""
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    return torch.as_tensor(value, dtype=dtype, device=device)


def round_gap(gap: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `gap`, without turning a finite gap into infinity, which would mean no event."""
    return gap.clamp(max=torch.finfo(dtype).max).where(gap < math.inf, gap).to(dtype)


def _clamp_above(gap: Tensor, elapsed: Tensor) -> Tensor:
    """Clamp `gap` to at least the smallest float that is greater than `elapsed`."""
    return gap.maximum(elapsed.to(gap.dtype).nextafter(gap.new_full((), math.inf)))


class GapDistribution(Distribution):
    """The distribution of a gap G, the time from the last event to the next one.

    Call a `FlowHead` to get one. An increasing transform T maps G to a latent z = T(G) that
    follows a base mixture with cdf B, so the cdf of G is F(t) = B(T(t)). In the methods'
    formulas, f = F' is the density and S = 1 - F the survival function.

    If the head's link was calibrated on rounded gaps, each cell (rounding interval) keeps that
    probability, but the density is uniform within it. If the head has a cure fraction
    (`never=True`), G is infinite with probability `p_never`, and f integrates to `1 - p_never`.

    Times are in the unit of the gaps that the head was calibrated on. Arguments broadcast with
    `batch_shape`. They may be float64 under float32 weights, which narrow intervals require, and
    results have the dtype of the weights, except as `icdf` and `sample` state. A gap outside (0,
    inf) gives the limiting value and NaN gives NaN, both with zero gradients, so padding can be
    masked afterwards. If T does not depend on the batch, it is evaluated once for each gap, however
    many distributions share that gap.

    Args:
        base: The distribution of z, with parameters of shape [*batch, width].
        transform: The transform T.
        batch_shape: The batch shape, if it differs from that of `base`.

    Examples:
        A new head starts near the marginal fit, which here is exponential with mean 2.

        >>> import ppfkit, torch
        >>> head = ppfkit.FlowHead(features=4)
        >>> head.calibrate([1.0, 2.0, 3.0])
        >>> gap = head(torch.zeros(5, 4))
        >>> gap.batch_shape, gap[0].batch_shape
        (torch.Size([5]), torch.Size([]))
        >>> round(gap[0].mean.item(), 2)
        2.0
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.positive
    has_rsample = True
    grid = Grid()

    def __init__(
        self,
        base: BaseDistribution,
        transform: ComposeTransform,
        batch_shape: torch.Size | None = None,
    ) -> None:
        self.base, self.transform = base, transform
        batch_shape = base.packed.shape[:-1] if batch_shape is None else batch_shape
        super().__init__(batch_shape, validate_args=False)

    def rebuild(self, base: BaseDistribution, transform: ComposeTransform) -> Self:
        """Return a distribution like this one, with another `base` and `transform`."""
        return type(self)(base, transform)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return the distribution with `function` applied to each [*batch, width] tensor."""
        return self.rebuild(self.base.map_tensors(function), self.transform.map_tensors(function))

    def to_float64(self, elapsed: Tensor) -> Self:
        """Return this distribution in float64, for conditioning on G > `elapsed`.

        A conditional probability is a difference of two log survivals, each of which grows with
        `elapsed`. In float32 it has no correct digit after a million mean gaps.
        """
        anchor = self._mask_outside_support(elapsed.detach().double())[0]
        transform = self.transform.to_float64(anchor, self.base.dtype)
        return self.rebuild(self.base.map_tensors(Tensor.double), transform)

    def _promote_dtype(self, *values: Value) -> torch.dtype:
        """Return float64 if the weights or any tensor among `values` have it."""
        is_double = any([isinstance(v, Tensor) and v.dtype is torch.float64 for v in values])
        return torch.float64 if is_double else self.base.dtype

    @classmethod
    def concatenate(cls, distributions: list[Self]) -> Self:
        """Concatenate `distributions`, all from one head, along the first batch dimension."""
        tensor_lists: list[list[Tensor]] = []

        def record_tensor(tensor: Tensor) -> Tensor:
            tensor_lists[-1].append(tensor)
            return tensor

        for distribution in distributions:
            tensor_lists.append([])
            distribution.map_tensors(record_tensor)
        concatenated = map(torch.cat, zip(*tensor_lists, strict=True))
        return distributions[0].map_tensors(lambda _: next(concatenated))

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """Return the distribution broadcast to `batch_shape`, without copying its parameters."""
        return self.map_tensors(lambda tensor: tensor.expand(*batch_shape, -1))

    def flatten(self) -> Self:
        """Return the distribution with its batch flattened to one dimension."""
        return self.map_tensors(lambda t: t.expand(*self.batch_shape, -1).reshape(-1, t.shape[-1]))

    def __getitem__(self, index: Any) -> Self:
        """Index the batch, in the same way as a tensor of shape `batch_shape`."""
        index = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
        return self.map_tensors(lambda tensor: tensor.expand(*self.batch_shape, -1)[index])

    def __repr__(self) -> str:
        count = self.base.component_count
        return f"GapDistribution(batch_shape={tuple(self.batch_shape)}, components={count})"

    @property
    def finite(self) -> "GapDistribution":
        """The distribution of G conditional on G < inf, that is, on a next event occurring.

        It is the uncured component of a mixture cure model. Without a cure fraction, it is this
        distribution itself.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4, never=True)
            >>> head.calibrate([1.0, 2.0, 3.0])
            >>> gap = head(torch.zeros(4))
            >>> gap.mean.item(), round(gap.finite.mean.item(), 2)
            (inf, 2.0)
        """
        return self

    @property
    def p_never(self) -> Tensor:
        """The cure fraction P(G = inf): the probability that no further event occurs.

        It has shape `batch_shape`, and is zero unless the head or model has a cure fraction.

        Examples:
            >>> import ppfkit, torch
            >>> untrained = ppfkit.FlowHead(features=4, never=True)
            >>> round(untrained(torch.zeros(4)).p_never.item(), 2)
            0.05
        """
        return self.p_never_after(None)

    def p_never_after(self, waited: Value | None) -> Tensor:
        """Return the posterior cure probability P(G = inf | G > waited) = p_never / S(waited).

        Args:
            waited: The time elapsed since the last event, broadcastable with `batch_shape`. None
                gives `p_never`.

        Returns:
            The probabilities, in the broadcast shape. They are zero without a cure fraction, and
            otherwise tend to 1 as `waited` grows.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4, never=True)
            >>> head.calibrate([1.0, 2.0, 3.0])
            >>> gap = head(torch.zeros(4))
            >>> [round(gap.p_never_after(t).item(), 2) for t in (0.0, 6.0, 20.0)]
            [0.05, 0.51, 1.0]
        """
        shape = () if waited is None else self._as_tensor(waited).shape
        return self.base.packed.new_zeros(torch.broadcast_shapes(self.batch_shape, shape))

    @property
    def mean(self) -> Tensor:
        """The expectation E[G], of shape `batch_shape`.

        It is a differentiable quadrature, accurate to about 0.1%, or 1% in the heaviest
        tails. With a cure fraction it is infinite: use `finite.mean` or `restricted_mean`. It is
        also infinite if the link's tail has a shape xi, and a component a scale s, with
        xi s^2 >= 1: use `restricted_mean`.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> round(head(torch.zeros(4)).mean.item(), 2)
            2.0
        """
        return compute_mean(self)

    def restricted_mean(self, limit: Value) -> Tensor:
        """Return the restricted mean survival time E[min(G, limit)], the integral of S to `limit`.

        Args:
            limit: The horizon, broadcastable with `batch_shape`. It may be infinite.

        Returns:
            The differentiable restricted means, in the broadcast shape. For a finite `limit` they
            are finite even with a cure fraction.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> round(head(torch.zeros(4)).restricted_mean(2.0).item(), 2)  # 2 (1 - 1/e)
            1.26
        """
        limit = self._as_tensor(limit)
        is_positive = limit > 0
        result = self._compute_restricted_mean(limit.where(is_positive, 1).double())
        return torch.where(is_positive, result, limit.detach().to(result.dtype))

    def _compute_restricted_mean(self, limit: Tensor) -> Tensor:
        return compute_mean(self, limit)

    def round_to_cell_midpoint(self, gap: Tensor) -> Tensor:
        """Return the midpoint of the cell that contains `gap`, or `gap` if there is no grid."""
        return gap

    @property
    def mode(self) -> Tensor:
        """The gap at which the density is highest, of shape `batch_shape`.

        It is found by search and has no gradient. The search excludes the lowest 0.01% of the
        probability, where the density may have a pole. For rounded gaps it is a cell's midpoint,
        and with a cure fraction it is the mode of `finite`.

        Examples:
            >>> import ppfkit, torch
            >>> untrained = ppfkit.FlowHead(features=4)  # approximately standard log-normal
            >>> round(untrained(torch.zeros(4)).mode.item(), 1)  # 1/e
            0.4
        """
        return find_mode(self)

    def log_prob(self, value: Value) -> Tensor:
        """Return the log density log f(value), the log-likelihood of an exactly observed gap.

        Args:
            value: The gaps, broadcastable with `batch_shape`. Zero is outside the support, so
                use `log_cell_density` for ties.

        Returns:
            The log densities per unit of time, in the broadcast shape; -inf outside (0, inf).

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> round(head(torch.zeros(4)).log_prob(2.0).item(), 3)  # log(1/2) - 1
            -1.693
        """
        gap = self._as_tensor(value)
        if gap.is_cuda:
            result = triton_density.compute_log_prob(self.base, self.transform, gap)
            if result is not None:
                return result
        z, log_slope, in_support = self._transform_gap(gap)
        log_density = self.base.log_density(z) + log_slope
        return self._fill_outside_support(log_density, in_support, gap, -math.inf, -math.inf)

    def cdf(self, value: Value) -> Tensor:
        """Return the cumulative distribution function F(value) = P(G <= value).

        Args:
            value: The times since the last event, broadcastable with `batch_shape`.

        Returns:
            The probabilities, in the broadcast shape. They tend to `1 - p_never`.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> round(head(torch.zeros(4)).cdf(2.0).item(), 3)  # 1 - 1/e
            0.632
        """
        gap = self._as_tensor(value)
        z, _, in_support = self._transform_gap(gap)
        return self._fill_outside_support(self.base.cdf(z), in_support, gap, 0.0, 1.0)

    def log_survival_function(self, value: Value) -> Tensor:
        """Return log S(value) = log P(G > value), the log-likelihood of a right-censored gap.

        Args:
            value: The times since the last event, broadcastable with `batch_shape`.

        Returns:
            The log probabilities, in the broadcast shape. Their negative is the cumulative
            hazard, or compensator.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> round(head(torch.zeros(4)).log_survival_function(100.0).item(), 2)
            -50.0
        """
        gap = self._as_tensor(value)
        z, _, in_support = self._transform_gap(gap)
        log_survival = self.base.log_survival(z)
        return self._fill_outside_support(log_survival, in_support, gap, 0.0, -math.inf)

    def log_hazard(self, value: Value) -> Tensor:
        """Return log(f(value) / S(value)), the log conditional intensity of the next event.

        Args:
            value: The times since the last event, broadcastable with `batch_shape`.

        Returns:
            The log hazards per unit of time, in the broadcast shape; -inf where `value` <= 0, and
            NaN where it is infinite.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> gap = head(torch.zeros(4))
            >>> [round(gap.log_hazard(t).exp().item(), 3) for t in (0.1, 100.0)]
            [0.5, 0.5]
        """
        gap = self._as_tensor(value)
        z, log_slope, in_support = self._transform_gap(gap)
        log_hazard = self.base.log_hazard(z) + log_slope
        return self._fill_outside_support(log_hazard, in_support, gap, -math.inf, math.nan)

    def log_interval_prob(self, low: Value, high: Value) -> Tensor:
        """Return log P(low < G < high), the log-likelihood of an interval-censored gap.

        Unlike log(F(high) - F(low)), it is accurate for an interval of any width.

        Args:
            low: The lower ends, which may be 0. Pass float64 for narrow intervals.
            high: The upper ends, which may be inf. Both ends broadcast with `batch_shape`.

        Returns:
            The log probabilities, in the broadcast shape; -inf for an empty interval. They exclude
            `p_never`, even where `high` is inf.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> gap = head(torch.zeros(4))
            >>> round(gap.log_interval_prob(2.0, 4.0).exp().item(), 3)  # 1/e - 1/e^2
            0.233
        """
        ends = torch.broadcast_tensors(self._as_tensor(low), self._as_tensor(high))
        return self._compute_log_interval_prob(*ends)

    def log_cell_density(self, value: Value, width: float) -> Tensor:
        """Return log(P(|G - value| < width / 2) / width), the log-likelihood of a rounded gap.

        The cell is the interval of gaps that round to `value`. Dividing its probability by `width`
        makes this interval-censored likelihood comparable with `log_prob`.

        Args:
            value: The rounded gaps, broadcastable with `batch_shape`. Zero, a tie, is allowed.
            width: The positive resolution to which the gaps are rounded, in their unit.

        Returns:
            The logs of the mean density over each cell, in the broadcast shape.

        Raises:
            ValueError: If `width` is not positive.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> gap = head(torch.zeros(4))
            >>> round(gap.log_cell_density(0.0, width=1.0).exp().item(), 3)  # F(1/2)
            0.221
        """
        if width <= 0:
            raise ValueError(f"width must be positive, not {width}")
        gap = self._as_tensor(value).double()
        return self.log_interval_prob(gap - width / 2, gap + width / 2) - math.log(width)

    def _compute_log_interval_prob(self, low: Tensor, high: Tensor) -> Tensor:
        if is_known_positive_finite(low) and is_known_positive_finite(width := high - low):
            z_interval = self.transform.transform_interval(Interval(low, high, width.log()))
            return self.base.log_interval_prob(*z_interval)
        is_low_unbounded, is_high_unbounded = low <= 0, high == math.inf
        is_nonempty = (low < high) & (high > 0)
        # Placeholders for the ends outside (0, inf) keep every gradient of `where` finite.
        has_low = is_nonempty & ~is_low_unbounded
        safe_high = torch.where(is_nonempty & ~is_high_unbounded, high, 2 * low.where(has_low, 1))
        safe_low = torch.where(has_low, low, 0.5 * safe_high)
        z_low, z_high, log_width = self.transform.transform_interval(
            Interval(safe_low, safe_high, (safe_high - safe_low).log())
        )
        result = self.base.log_interval_prob(
            z_low.masked_fill(is_low_unbounded, -math.inf),
            z_high.masked_fill(is_high_unbounded, math.inf),
            log_width.masked_fill(is_low_unbounded | is_high_unbounded, math.inf),
        )
        if is_known_all_true(is_nonempty):
            return result
        result = result.masked_fill(~is_nonempty, -math.inf)
        return result.masked_fill(low.isnan() | high.isnan(), math.nan)

    def icdf(self, value: Value, after: Value | None = None) -> Tensor:
        """Return the quantile t at which P(G <= t | G > after) = value.

        Args:
            value: The probabilities, broadcastable with `batch_shape`.
            after: The time already elapsed without an event (left truncation), also broadcastable.

        Returns:
            The quantiles of the whole gap, which includes `after`, in the broadcast shape. They
            are inf where `value` >= `1 - p_never_after(after)`, and NaN outside [0, 1]. With
            `after`, they are float64 if either argument is a float64 tensor.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with median 2 log(2)
            >>> gap = head(torch.zeros(4))
            >>> round(gap.icdf(0.5).item(), 2), round(gap.icdf(0.5, after=10.0).item(), 2)
            (1.39, 11.39)
        """
        level = self._as_tensor(value)
        if after is None:
            return self._compute_quantile(level, None)
        elapsed = self._as_tensor(after).double().clamp(min=0)
        gap = self.to_float64(elapsed)._compute_quantile(level, elapsed)
        return round_gap(gap, self._promote_dtype(value, after))

    def _compute_quantile(self, level: Tensor, elapsed: Tensor | None) -> Tensor:
        is_interior = (level > 0) & (level < 1)
        safe_level = level.where(is_interior, 0.5).double()
        log_survival = torch.log1p(-safe_level)
        logit = safe_level.log() - log_survival
        if elapsed is None:
            elapsed = logit.new_zeros((), dtype=self.base.dtype)
        else:
            log_survival = log_survival + self.log_survival_function(elapsed)
            logit = torch.where(elapsed > 0, log_one_minus_exp(log_survival) - log_survival, logit)
        gap = self._icdf_from_logit(logit.to(self.base.dtype)).maximum(elapsed)
        if is_known_all_true(is_interior):
            return gap
        limit = torch.where(level == 0, elapsed, torch.where(level == 1, math.inf, math.nan))
        return torch.where(is_interior, gap, limit)

    def _icdf_from_logit(self, logit: Tensor) -> Tensor:
        return self.transform.inverse(self.base.icdf_from_logit(logit))

    def sample(self, sample_shape: Shape = (), after: Value | None = None) -> Tensor:
        """Sample G conditional on G > after, without gradients, from torch's global generator.

        Args:
            sample_shape: The shape of the independent samples for each element of the batch.
            after: The time already elapsed without an event (left truncation), broadcastable with
                `batch_shape`.

        Returns:
            The whole gaps, which include `after`, of shape [*sample_shape, *broadcast shape].
            Each is inf with probability `p_never_after(after)`. They are float64 if `after` is a
            float64 tensor.

        Examples:
            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head.calibrate([1.0, 2.0, 3.0])  # exponential with mean 2
            >>> gaps = head(torch.zeros(4)).sample((10_000,), after=10.0)
            >>> gaps.min().item() > 10, round(gaps.mean().item())
            (True, 12)
        """
        with torch.no_grad():
            if after is None:
                return self._sample(sample_shape)
            elapsed = self._as_tensor(after).double()
            gap = self.to_float64(elapsed)._sample_above(sample_shape, elapsed)
            # The forward and inverse solves can disagree in their last digits.
            return _clamp_above(round_gap(gap, self._promote_dtype(after)), elapsed)

    def _sample(self, sample_shape: Shape) -> Tensor:
        return self.transform.inverse(self.base.sample(self._extended_shape(sample_shape)))

    def _sample_above(self, sample_shape: Shape, elapsed: Tensor) -> Tensor:
        z, _, in_support = self._transform_gap(elapsed)
        min_z = self._fill_outside_support(z, in_support, elapsed, -math.inf, math.nan)
        shape = torch.Size(sample_shape) + broadcast_shapes(self.batch_shape, min_z.shape)
        return self.transform.inverse(self.base.sample_above(shape, min_z))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Sample G with implicit reparameterization gradients, which hold F(G) fixed.

        With a cure fraction, whether a sample is infinite has no gradient. A model's mixture over
        marks or latent samples that have separate flows supports only `sample`, and raises
        `NotImplementedError` here.

        Args:
            sample_shape: The shape of the independent samples for each element of the batch.

        Returns:
            The gaps, of shape [*sample_shape, *batch_shape].

        Examples:
            The first bias is the location of z, so increasing it lengthens every gap.

            >>> import ppfkit, torch
            >>> head = ppfkit.FlowHead(features=4)
            >>> head(torch.zeros(4)).rsample((100,)).mean().backward()
            >>> head.linear.bias.grad[0].item() > 0
            True
        """
        return self._sample(sample_shape)

    def _as_tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor) and value.element_size() >= 4 and value.is_floating_point():
            return value
        return as_device_tensor(value, torch.float64, self.base.packed.device)

    @staticmethod
    def _mask_outside_support(
        gap: Tensor, placeholder: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """Return `gap` with `placeholder` outside (0, inf), and the support mask (None for all)."""
        if is_known_positive_finite(gap):
            return gap, None
        in_support = (gap > 0) & (gap < math.inf)
        return gap.where(in_support, placeholder), in_support

    def _transform_gap(self, gap: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return z, log dz/dgap and the support mask."""
        safe_gap, in_support = self._mask_outside_support(gap)
        return *self.transform.forward(safe_gap), in_support

    @staticmethod
    def _fill_outside_support(
        result: Tensor,
        in_support: Tensor | None,
        gap: Tensor,
        nonpositive_value: float,
        infinite_value: float,
    ) -> Tensor:
        if in_support is None:
            return result
        fill = torch.where(
            gap <= 0, nonpositive_value, torch.where(gap > 0, infinite_value, math.nan)
        )
        return torch.where(in_support, result, fill.to(result.dtype))


def compute_gap_log_likelihood(
    distribution: GapDistribution, gaps: Tensor, resolution: float | None
) -> Tensor:
    """Return the log density of `gaps` or, with a `resolution`, their log cell density."""
    if not resolution:
        return distribution.log_prob(gaps)
    return distribution.log_cell_density(gaps, resolution)

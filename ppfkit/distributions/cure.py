"""The mixture cure model: with probability p, the cure fraction, no further event occurs.

The population survival is p + (1 - p) S(t), where S is the survival of the uncured.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from .gap.continuous import GapDistribution, Shape, Value, round_gap
from .latent.mixture import BaseDistribution
from .transforms import ComposeTransform

_INITIAL_WEIGHT_SCALE = 0.3  # relative to the default initialization of nn.Linear
_INITIAL_CURE_FRACTION = 0.05


class CureFraction(NamedTuple):
    """The cure probability p = sigmoid(logits), and the model's elementwise formulas."""

    logits: Tensor

    @property
    def probability(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def uncured_probability(self) -> Tensor:
        return (-self.logits).sigmoid()

    @property
    def log_uncured_probability(self) -> Tensor:
        return logsigmoid(-self.logits)

    def compute_log_likelihood(
        self, uncured_log_likelihood: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Add log(1 - p) to an event's log-likelihood, except where `mask` is False."""
        log_factor = self.log_uncured_probability
        return uncured_log_likelihood + (log_factor if mask is None else log_factor.where(mask, 0))

    def compute_log_survival(self, uncured_log_survival: Tensor) -> Tensor:
        """Return log(p + (1 - p) S)."""
        unnormalized = torch.logaddexp(uncured_log_survival, self.logits)
        return (unnormalized + self.log_uncured_probability).clamp(max=0)

    def condition_on_survival(self, uncured_log_survival: Tensor) -> "CureFraction":
        """Return the posterior p / (p + (1 - p) S), after a time without an event."""
        return CureFraction(self.logits - uncured_log_survival)

    def compute_hazard_factor(self, uncured_log_survival: Tensor) -> Tensor:
        """Return the population hazard over the uncured hazard: (1 - p) S / (p + (1 - p) S)."""
        return (uncured_log_survival - self.logits).sigmoid()

    def compute_log_hazard_factor(self, uncured_log_survival: Tensor) -> Tensor:
        return logsigmoid(uncured_log_survival - self.logits)

    def sample_cured(self, gaps: Tensor) -> Tensor:
        """Replace each of `gaps` by infinity with probability p."""
        return gaps.masked_fill(torch.rand_like(gaps) < self.probability, math.inf)


class CureLayer(nn.Linear):
    """Maps a history embedding to the logit of the cure fraction."""

    def __init__(self, features: int) -> None:
        super().__init__(features, 1)
        with torch.no_grad():
            self.weight *= _INITIAL_WEIGHT_SCALE
        self.initialize_bias(_INITIAL_CURE_FRACTION)

    def initialize_bias(self, cure_fraction: float) -> None:
        nn.init.constant_(self.bias, math.log(cure_fraction) - math.log1p(-cure_fraction))


class CureModelDistribution(GapDistribution):
    """A gap that is infinite with probability `p_never`, and otherwise follows `finite`.

    `cure_logits` has shape [*batch, 1].
    """

    def __init__(self, finite: GapDistribution, cure_logits: Tensor) -> None:
        super().__init__(finite.base, finite.transform, finite.batch_shape)
        self._finite, self.cure = finite, CureFraction(cure_logits[..., 0])

    @property
    def finite(self) -> GapDistribution:
        return self._finite

    def rebuild(self, base: BaseDistribution, transform: ComposeTransform) -> Self:
        return type(self)(self.finite.rebuild(base, transform), self.cure.logits[..., None])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(self.finite.map_tensors(function), function(self.cure.logits[..., None]))

    def _compute_cure_posterior(self, elapsed: Value | None) -> CureFraction:
        if elapsed is None:
            return self.cure
        return self.cure.condition_on_survival(self.finite.log_survival_function(elapsed))

    def p_never_after(self, waited: Value | None) -> Tensor:
        return self._compute_cure_posterior(waited).probability

    @property
    def mean(self) -> Tensor:
        return torch.full_like(self.cure.logits, math.inf)

    def _compute_restricted_mean(self, limit: Tensor) -> Tensor:
        is_unbounded = limit == math.inf
        safe_limit = limit.masked_fill(is_unbounded, 0)
        uncured_mean = self.finite._compute_restricted_mean(limit.masked_fill(is_unbounded, 1))
        mean = uncured_mean.lerp(safe_limit.to(uncured_mean.dtype), self.p_never)
        return mean.masked_fill(is_unbounded, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.finite.mode

    def _apply_cure_formula(
        self, formula: Callable[[Tensor], Tensor], uncured_result: Tensor, value: Value
    ) -> Tensor:
        """Return `formula(uncured_result)`, with zero gradient where `value` is not in (0, inf)."""
        gap = self._as_tensor(value)
        in_support = (gap > 0) & (gap < math.inf)
        result = formula(uncured_result.where(in_support, 0))
        return result.where(in_support, formula(uncured_result).detach())

    def _add_log_uncured_probability(self, log_value: Tensor) -> Tensor:
        return self.cure.compute_log_likelihood(log_value, mask=log_value.isfinite())

    def log_prob(self, value: Value) -> Tensor:
        return self._add_log_uncured_probability(self.finite.log_prob(value))

    def log_cell_density(self, value: Value, width: float) -> Tensor:
        return self._add_log_uncured_probability(self.finite.log_cell_density(value, width))

    def _compute_log_interval_prob(self, low: Tensor, high: Tensor) -> Tensor:
        return self._add_log_uncured_probability(self.finite._compute_log_interval_prob(low, high))

    def cdf(self, value: Value) -> Tensor:
        scale_cdf = self.cure.uncured_probability.mul
        return self._apply_cure_formula(scale_cdf, self.finite.cdf(value), value)

    def log_survival_function(self, value: Value) -> Tensor:
        log_survival = self.finite.log_survival_function(value)
        return self._apply_cure_formula(self.cure.compute_log_survival, log_survival, value)

    def log_hazard(self, value: Value) -> Tensor:
        log_survival = self.finite.log_survival_function(value)
        formula = self.cure.compute_log_hazard_factor
        log_factor = self._apply_cure_formula(formula, log_survival, value)
        return self.finite.log_hazard(value) + log_factor

    def icdf(self, value: Value, after: Value | None = None) -> Tensor:
        level = self._as_tensor(value)
        posterior = CureFraction(self._compute_cure_posterior(after).logits.double())
        max_level = posterior.uncured_probability
        gap = self.finite.icdf(level / max_level.where(level < max_level, 1), after)
        if after is not None:
            gap = round_gap(gap, self._promote_dtype(value, after))
        return gap.masked_fill((level >= max_level) & (level > 0) & (level <= 1), math.inf)

    def sample_cured(self, gaps: Tensor, elapsed: Value | None) -> Tensor:
        """Replace each of `gaps` by infinity with probability `p_never_after(elapsed)`."""
        return self._compute_cure_posterior(elapsed).sample_cured(gaps)

    def sample(self, sample_shape: Shape = (), after: Value | None = None) -> Tensor:
        return self.sample_cured(self.finite.sample(sample_shape, after), after)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.cure.sample_cured(self.finite.rsample(sample_shape))


def add_cure_fraction(distribution: GapDistribution, cure_logits: Tensor | None) -> GapDistribution:
    """Return the cure model over `distribution`, or `distribution` if `cure_logits` is None."""
    return distribution if cure_logits is None else CureModelDistribution(distribution, cure_logits)


def compute_event_probability(
    distribution: GapDistribution, bounds: Tensor, cure_probability: Tensor
) -> Tensor:
    """Return P(G <= bound | G > bounds[0]) in float64, for each of `bounds[1:]` [bound, *batch].

    `cure_probability` is `distribution.p_never_after(bounds[0])`, which the caller has computed.
    """
    log_survivals = distribution.finite.to_float64(bounds[0]).log_survival_function(bounds)
    uncured_cdf = (log_survivals[1:] - log_survivals[0]).clamp(max=0).expm1().abs()
    return (1 - cure_probability.double()) * uncured_cdf

"""Standardized location-scale families, accurate and with finite gradients in both tails."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_SQRT_HALF = math.sqrt(0.5)
# Below this log tail probability, at about 20 standard deviations, three terms of the asymptotic
# series of the Mills ratio are accurate to 3e-7.
_ASYMPTOTIC_LOG_TAIL = -200.0
_MIN_NDTRI_LOG_TAIL = -60.0  # The probability that ndtri receives must not underflow in float32.
# Where width * (1 + |midpoint|) is below this bound b, the midpoint rule with its curvature term
# has an error under b^4 / 1920, while a difference of two tail probabilities would lose digits.
_MAX_MIDPOINT_RULE_WIDTH = 0.3
_LINEAR_TAIL_THRESHOLD = -40.0  # For smaller u, 1 - exp(-exp(u)) equals exp(u) in float64.
# The fraction of the dtype's largest exponent at which sums and gradients of exp(u) stay finite.
_MAX_EXPONENT_FRACTION = 0.75


def log_one_minus_exp(x: Tensor) -> Tensor:
    """Return log(1 - exp(x)) for x <= 0."""
    return torch.log(-torch.expm1(x.clamp(max=-(torch.finfo(x.dtype).tiny ** 0.5))))


def _compute_log_scaled_tail(u: Tensor) -> Tensor:
    """Return log P(U > u) + u^2 / 2 for a standard normal U."""
    # torch.special.log_ndtr is as accurate, but its gradient overflows in float32.
    return torch.log(0.5 * torch.special.erfcx(u * _SQRT_HALF))


def _compute_asymptotic_log_mills(u_squared: Tensor) -> Tensor:
    """Return log(survival / density) at a large u, as log((1 - 1/u^2 + 3/u^4) / u)."""
    reciprocal = u_squared.reciprocal()
    return torch.log1p(reciprocal * (3 * reciprocal - 1)) - 0.5 * u_squared.log()


class Normal:
    """The standard normal distribution."""

    # The first node, last node and node count of the quadrature for a mean. The range extends far
    # to the right, because that tail dominates the mean of a log-normal gap.
    quadrature_grid = (-5.0, 10.0, 46)

    @staticmethod
    def log_density(u: Tensor) -> Tensor:
        return -0.5 * u * u - _LOG_SQRT_2PI

    @staticmethod
    def cdf(u: Tensor) -> Tensor:
        return 0.5 * torch.erfc(u * -_SQRT_HALF)

    @staticmethod
    def log_tails(u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log cdf and the log survival."""
        is_upper = u > 0
        distance = torch.where(is_upper, u, -u)  # abs() would have a zero gradient at u = 0.
        smaller = _compute_log_scaled_tail(distance) - 0.5 * u * u
        larger = torch.log1p(-smaller.exp())
        return torch.where(is_upper, larger, smaller), torch.where(is_upper, smaller, larger)

    @classmethod
    def log_hazard(cls, u: Tensor) -> Tensor:
        clamped_u = u.clamp(max=1)
        lower_result = cls.log_density(clamped_u) - cls.log_tails(clamped_u)[1]
        upper_result = -_compute_log_scaled_tail(u.clamp(min=0)) - _LOG_SQRT_2PI
        return torch.where(u > 0, upper_result, lower_result)

    @classmethod
    def log_interval_prob(cls, low: Tensor, high: Tensor, log_width: Tensor) -> Tensor:
        """Return log P(low < U < high). `log_width` is accurate even where high - low is not."""
        midpoint, width = 0.5 * (low + high), log_width.exp()
        is_narrow = width * (1 + midpoint.abs()) < _MAX_MIDPOINT_RULE_WIDTH
        width = width.where(is_narrow, 0)
        # The integral is width * density * (1 + width^2 (midpoint^2 - 1) / 24 + ...).
        curvature = ((width * midpoint) ** 2 - width**2) / 24
        midpoint_rule = cls.log_density(midpoint) + log_width + torch.log1p(curvature)
        # By symmetry, reflect the interval to the side on which the survival is small.
        is_upper = midpoint > 0
        log_inner_tail = cls.log_tails(torch.where(is_upper, low, -high))[1]
        log_outer_tail = cls.log_tails(torch.where(is_upper, high, -low))[1]
        tail_difference = log_inner_tail + log_one_minus_exp(log_outer_tail - log_inner_tail)
        return torch.where(is_narrow, midpoint_rule, tail_difference)

    @classmethod
    def icdf_from_logit(cls, logit: Tensor) -> Tensor:
        """Return the u at which log cdf - log survival equals `logit`."""
        log_tail = logsigmoid(-logit.abs())
        u = -torch.special.ndtri(log_tail.clamp(min=_MIN_NDTRI_LOG_TAIL).exp())
        asymptotic_u = (-2 * log_tail.clamp(max=_MIN_NDTRI_LOG_TAIL)).sqrt()
        u = torch.where(log_tail > _MIN_NDTRI_LOG_TAIL, u, asymptotic_u)
        for _ in range(3):  # Newton's method, for tail probabilities that underflow
            u = u + (cls.log_tails(u)[1] - log_tail) * (-cls.log_hazard(u)).exp()
        return torch.where(logit > 0, u, -u)

    @classmethod
    def cumulative_hazard(cls, u: Tensor) -> Tensor:
        """Return -log survival, for a float64 `u`."""
        return -cls.log_tails(u)[1]

    @staticmethod
    def invert_cumulative_hazard(value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the u with -log survival = `value` (positive, float64), and log du/dvalue."""
        is_upper = value > math.log(2)
        log_tail = torch.where(is_upper, -value, torch.log(-torch.expm1(-value)))
        direct_u = -torch.special.ndtri(log_tail.clamp(min=_ASYMPTOTIC_LOG_TAIL).exp())
        # Iterate u^2 = 2 (log mills - log tail - log sqrt(2 pi)), which divides the error by u^2.
        u_squared = leading_term = -2 * (log_tail.clamp(max=_ASYMPTOTIC_LOG_TAIL) + _LOG_SQRT_2PI)
        for _ in range(3):
            asymptotic_log_mills = _compute_asymptotic_log_mills(u_squared)
            u_squared = leading_term + 2 * asymptotic_log_mills
        is_asymptotic = log_tail < _ASYMPTOTIC_LOG_TAIL
        direct_log_mills = log_tail + 0.5 * direct_u * direct_u + _LOG_SQRT_2PI
        log_mills = torch.where(is_asymptotic, asymptotic_log_mills, direct_log_mills)
        distance = torch.where(is_asymptotic, u_squared.sqrt(), direct_u)
        u = torch.where(is_upper, distance, -distance)
        return u, log_mills - (value + log_tail).where(~is_upper, 0)

    @staticmethod
    def sample(like: Tensor, shape: torch.Size) -> Tensor:
        return torch.randn(shape, dtype=like.dtype, device=like.device)


class LogExponential:
    """The distribution of the logarithm of a unit exponential variable."""

    quadrature_grid = (-11.0, 3.0, 225)

    @staticmethod
    def _clamped_exp(u: Tensor) -> Tensor:
        return u.clamp(max=_MAX_EXPONENT_FRACTION * math.log(torch.finfo(u.dtype).max)).exp()

    @classmethod
    def log_density(cls, u: Tensor) -> Tensor:
        return u - cls._clamped_exp(u)

    @classmethod
    def cdf(cls, u: Tensor) -> Tensor:
        return -torch.expm1(-cls._clamped_exp(u))

    @classmethod
    def log_tails(cls, u: Tensor) -> tuple[Tensor, Tensor]:
        log_survival = -cls._clamped_exp(u)
        log_cdf = torch.where(u < _LINEAR_TAIL_THRESHOLD, u, log_one_minus_exp(log_survival))
        return log_cdf, log_survival

    @staticmethod
    def log_hazard(u: Tensor) -> Tensor:
        return u

    @classmethod
    def log_interval_prob(cls, low: Tensor, high: Tensor, log_width: Tensor) -> Tensor:
        # The exponential is memoryless: P = survival(start) * cdf(length).
        log_length = high + cls.log_tails(log_width)[0]
        return cls.log_tails(low)[1] + cls.log_tails(log_length)[0]

    @staticmethod
    def icdf_from_logit(logit: Tensor) -> Tensor:
        gap = -logsigmoid(-logit.clamp(min=_LINEAR_TAIL_THRESHOLD))
        return torch.where(logit < _LINEAR_TAIL_THRESHOLD, logit, gap.log())

    @staticmethod
    def sample(like: Tensor, shape: torch.Size) -> Tensor:
        return like.new_empty(shape).exponential_().log_()


Family = type[Normal] | type[LogExponential]

"""The distribution of a gap that is rounded to a grid."""

import math
from typing import Self

import torch
from torch import Tensor

from ppfkit.distributions.grid import Grid
from ppfkit.distributions.kernels.dispatch import is_known_all_true
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.transforms import ComposeTransform

from .continuous import GapDistribution, Shape, Value

_MAX_CELL_INDEX = 2.0**44  # Later cells are widened, so that float64 resolves their two edges.
_EDGE_TOLERANCE = 1e-6  # in cells
_MIN_LOG_ARGUMENT = 1e-300
_FAR_TAIL_LOG_SURVIVAL = -1000.0  # At this magnitude, float32 has a rounding error of 1e-4.


class DiscretizedGapDistribution(GapDistribution):
    """Each cell has its probability under `continuous`, with a uniform density inside the cell.

    Rounded gaps carry no information on the shape inside a cell. An unconstrained density could
    reach an unbounded likelihood by concentrating on the grid points.
    """

    def __init__(self, base: BaseDistribution, transform: ComposeTransform, grid: Grid) -> None:
        super().__init__(base, transform)
        self.grid, self.step, self.continuous = grid, grid.step, GapDistribution(base, transform)

    def rebuild(self, base: BaseDistribution, transform: ComposeTransform) -> Self:
        return type(self)(base, transform, self.grid)

    def _find_cell(self, gap: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float64 edges of the cell that contains each finite gap."""
        gap = gap.detach().double()
        center = ((gap - self.grid.phase) / self.step + 0.5).floor() * self.step + self.grid.phase
        half_width = (center / _MAX_CELL_INDEX).clamp(min=self.step / 2)
        return (center - half_width).clamp(min=0), center + half_width

    def are_cell_edges(self, values: Tensor) -> bool:
        """Return whether all `values` are cell edges, at which `continuous` is exact.

        The result is False if `values` require a gradient or cannot be read eagerly on the CPU.
        """
        positions = (values.double() - self.grid.phase) / self.step + 0.5
        return not values.requires_grad and is_known_all_true(
            ~((positions - positions.round()).abs() > _EDGE_TOLERANCE)
        )

    def _locate_gap(self, value: Value) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Return the gap, its support mask, its cell's edges and the cell's fraction below it."""
        gap = self._as_tensor(value)
        safe_gap, in_support = self._mask_outside_support(gap, self.step)
        # Keep the dimension of the two edges to the left of the batch dimensions.
        safe_gap = safe_gap.double()[(None,) * (len(self.batch_shape) - gap.dim())]
        low, high = self._find_cell(safe_gap)
        fraction = ((safe_gap - low) / (high - low)).clamp(0, 1)
        return gap, in_support, torch.stack([low, high]), fraction

    def _compute_log_density(self, low: Tensor, high: Tensor) -> Tensor:
        log_mass = self.continuous.log_interval_prob(low, high)
        return log_mass - (high - low).log().to(log_mass.dtype)

    def _interpolate_log_survival(self, edges: Tensor, fraction: Tensor) -> Tensor:
        edge_log_survival = self.continuous.log_survival_function(edges)
        log_weights = torch.stack([1 - fraction, fraction]).clamp(min=_MIN_LOG_ARGUMENT).log()
        log_weights = log_weights.to(edge_log_survival.dtype)
        return (edge_log_survival + log_weights).logsumexp(0).clamp(max=0)

    def log_prob(self, value: Value) -> Tensor:
        gap = self._as_tensor(value)
        safe_gap, in_support = self._mask_outside_support(gap, self.step)
        log_density = self._compute_log_density(*self._find_cell(safe_gap))
        return self._fill_outside_support(log_density, in_support, gap, -math.inf, -math.inf)

    def cdf(self, value: Value) -> Tensor:
        gap, in_support, edges, fraction = self._locate_gap(value)
        low_cdf, high_cdf = self.continuous.cdf(edges)
        cdf = low_cdf.lerp(high_cdf, fraction.to(low_cdf.dtype))
        return self._fill_outside_support(cdf, in_support, gap, 0.0, 1.0)

    def log_survival_function(self, value: Value) -> Tensor:
        if self.are_cell_edges(self._as_tensor(value)):
            return self.continuous.log_survival_function(value)
        gap, in_support, edges, fraction = self._locate_gap(value)
        log_survival = self._interpolate_log_survival(edges, fraction)
        return self._fill_outside_support(log_survival, in_support, gap, 0.0, -math.inf)

    def log_hazard(self, value: Value) -> Tensor:
        gap, in_support, edges, fraction = self._locate_gap(value)
        log_survival = self._interpolate_log_survival(edges, fraction)
        direct_result = self._compute_log_density(*edges) - log_survival
        # That difference cancels in the far tail, where the continuous hazard is instead taken to
        # be constant across a cell.
        width = edges[1] - edges[0]
        midpoint_log_hazard = self.continuous.log_hazard(edges.mean(0))
        discrete_hazard = -torch.expm1(-midpoint_log_hazard.double().exp() * width)
        tail_hazard = discrete_hazard / (width * (1 - fraction * discrete_hazard))
        tail_result = tail_hazard.clamp(_MIN_LOG_ARGUMENT, 1 / _MIN_LOG_ARGUMENT).log()
        is_far_tail = log_survival < _FAR_TAIL_LOG_SURVIVAL
        result = torch.where(is_far_tail, tail_result.to(direct_result.dtype), direct_result)
        return self._fill_outside_support(result, in_support, gap, -math.inf, math.nan)

    def log_cell_density(self, value: Value, width: float) -> Tensor:
        if width == self.step:  # A whole cell needs no sum over partial cells.
            return self.continuous.log_cell_density(value, width)
        return super().log_cell_density(value, width)

    def _compute_log_interval_prob(self, low: Tensor, high: Tensor) -> Tensor:
        if self.are_cell_edges(low) and self.are_cell_edges(high):
            return self.continuous._compute_log_interval_prob(low, high)
        is_nonempty, is_unbounded = (low < high) & (high > 0), high == math.inf
        start = low.where(is_nonempty, 0).clamp(min=0).double()
        end = torch.where(is_nonempty & ~is_unbounded, high.double(), start + self.step)
        first_cell, last_cell = self._find_cell(start), self._find_cell(end)
        # Sum the overlaps with the first and the last cell, and the whole cells between them.
        has_last_cell = (last_cell[0] > first_cell[0]) & ~is_unbounded
        overlaps = end.minimum(first_cell[1]) - start, (end - last_cell[0]).where(has_last_cell, 0)
        partial_log_masses = [
            self._compute_log_density(*cell)
            + overlap.clamp(min=_MIN_LOG_ARGUMENT).log().masked_fill(overlap <= 0, -math.inf)
            for cell, overlap in zip((first_cell, last_cell), overlaps, strict=True)
        ]
        interior_log_mass = self.continuous.log_interval_prob(
            first_cell[1], last_cell[0].masked_fill(is_unbounded, math.inf)
        )
        dtype = interior_log_mass.dtype
        terms = torch.stack([*partial_log_masses, interior_log_mass])
        result = terms.clamp(min=torch.finfo(dtype).min).logsumexp(0).to(dtype)
        result = result.masked_fill(~is_nonempty, -math.inf)
        return result.masked_fill(low.isnan() | high.isnan(), math.nan)

    def _icdf_from_logit(self, logit: Tensor) -> Tensor:
        with torch.no_grad():
            low, high = self._find_cell(self.continuous._icdf_from_logit(logit))
        # For precision, the position in the cell is measured from the side of the smaller tail.
        is_upper = logit > 0
        outer_log_mass = self.continuous.log_interval_prob(
            high.where(is_upper, 0), low.masked_fill(is_upper, math.inf)
        ).double()
        cell_log_mass = self.continuous.log_interval_prob(low, high).double()
        log_tail = torch.nn.functional.logsigmoid(torch.where(is_upper, -logit, logit)).double()
        fraction = (log_tail - cell_log_mass).exp() - (outer_log_mass - cell_log_mass).exp()
        fraction = fraction.nan_to_num(0.5).clamp(0, 1)
        gap = torch.where(is_upper, high.lerp(low, fraction), low.lerp(high, fraction))
        return gap.to(logit.dtype)

    def _sample(self, sample_shape: Shape) -> Tensor:
        gap = self.continuous.sample(sample_shape)
        # The operations are in place, because the sample can be large.
        cell_index = gap.sub_(self.grid.phase).div_(self.step).add_(0.5).floor_()
        high = cell_index.add_(0.5).mul_(self.step).add_(self.grid.phase)
        high.clamp_(max=torch.finfo(high.dtype).max)  # In a heavy tail, the index can overflow.
        return high.sub_(high.clamp(max=self.step).mul_(torch.rand_like(high)))

    def _sample_above(self, sample_shape: Shape, elapsed: Tensor) -> Tensor:
        elapsed = elapsed.clamp(min=0)
        cell_end = self._find_cell(elapsed)[1]
        later_gap = self.continuous._sample_above(sample_shape, cell_end)
        end_log_survival = self.continuous.log_survival_function(cell_end)
        log_later_probability = end_log_survival - self.log_survival_function(elapsed)
        is_later = torch.rand_like(later_gap).log() < log_later_probability
        low, high = self._find_cell(later_gap.maximum(cell_end + self.step / 2))
        low, high = low.where(is_later, elapsed), high.where(is_later, cell_end)
        return low.lerp(high, torch.rand_like(low))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        # The gradient holds the survival fixed. It is linear within each cell, so one Newton step
        # is exact.
        gap = self.sample(sample_shape).detach()
        _, _, edges, fraction = self._locate_gap(gap)
        log_survival = self._interpolate_log_survival(edges, fraction)
        fixed_log_survival = log_survival.detach()
        relative_residual = (log_survival - fixed_log_survival).expm1()
        inverse_hazard = (fixed_log_survival - self._compute_log_density(*edges)).exp()
        return gap + relative_residual * inverse_hazard

    def round_to_cell_midpoint(self, gap: Tensor) -> Tensor:
        return torch.stack(self._find_cell(gap)).mean(0)

    def _compute_restricted_mean(self, limit: Tensor) -> Tensor:
        # Cells below `limit` contribute their midpoints, the cell that contains it `cell_mean`,
        # and later cells `limit`.
        is_finite = limit < math.inf
        safe_limit = limit.where(is_finite, self.step)
        low, high = self._find_cell(safe_limit)
        cell_mean = safe_limit - (safe_limit - low) ** 2 / (2 * (high - low))
        excess = (safe_limit - cell_mean).where(is_finite, 0)
        correction = excess * self.continuous.log_survival_function(high).exp()
        mean = super()._compute_restricted_mean(cell_mean.where(is_finite, math.inf))
        return mean + correction.to(self.base.dtype)

    @property
    def mode(self) -> Tensor:
        return self.round_to_cell_midpoint(super().mode).to(self.base.dtype)


def remove_grid(distribution: GapDistribution, resolution: float | None) -> GapDistribution:
    """Return the cheapest distribution whose samples round to `resolution` as these do."""
    grid = Grid(resolution or 0.0)
    if isinstance(distribution, DiscretizedGapDistribution) and distribution.grid == grid:
        return distribution.continuous
    return distribution

"""The mean and the mode of a gap, neither of which has a closed form.

The mean integrates a step-function approximation of the gap as a function of z. The mode is found
by grid search.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from ppfkit.distributions.clock import ClockTransform
from ppfkit.distributions.grid import Grid
from ppfkit.distributions.kernels import dispatch
from ppfkit.distributions.kernels.cpp import StepFunctionKernel
from ppfkit.distributions.latent.families import Family
from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.link import find_link
from ppfkit.distributions.transforms import ComposeTransform, FlowTransform, gather_entries

# The link's output x is tabulated for |x| <= _MAX_X. The spacing is about uniform for
# |x| < _LINEAR_X_RANGE, and geometric beyond.
_MAX_X, _LINEAR_X_RANGE = 64.0, 3.0
_VALUE_CHUNK_SIZE = 1 << 19

_MEAN_STEP_COUNT = 8192
_STEPS_PER_SOLVE = 16  # A flow with a context is solved at this stride, and interpolated between.
_MIN_COMPONENT_SCALE = 1e-3  # The step function does not resolve a narrower component.
_MAX_GAP = 1e200  # keeps sums of gaps finite
# Under a heavy tail, the quadrature continues to this many standard deviations.
_HEAVY_TAIL_LAST_NODE = 30.0
_FAR_TAIL_X = 1e4  # where a flow has reached its limiting slope

_MODE_GRID_SIZE = 768
_MIN_MODE_CDF = 1e-4  # The density may have a pole at zero that has negligible probability.
_MODE_REFINEMENT_COUNT, _MODE_REFINEMENT_FACTOR = 4, 8
_BREAKPOINT_OFFSET = 1e-6  # relative; it selects one side of a breakpoint even in float32


class _Distribution(Protocol):
    """The members of `GapDistribution` that this module uses."""

    base: BaseDistribution
    transform: ComposeTransform
    grid: Grid

    @property
    def batch_shape(self) -> torch.Size: ...
    def __getitem__(self, index: Any) -> Self: ...
    def expand(self, batch_shape: torch.Size) -> Self: ...
    def flatten(self) -> Self: ...
    def log_prob(self, value: Tensor) -> Tensor: ...
    def icdf(self, value: float) -> Tensor: ...
    def round_to_cell_midpoint(self, gap: Tensor) -> Tensor: ...


def _build_x_grid(size: int, device: torch.device) -> Tensor:
    bound = math.asinh(_MAX_X / _LINEAR_X_RANGE)
    uniform = torch.linspace(-bound, bound, size, dtype=torch.float64, device=device)
    return _LINEAR_X_RANGE * uniform.sinh()


def _remove_flow(transform: ComposeTransform) -> ComposeTransform:
    """Return the transform from the gap to the link's output x."""
    return ComposeTransform(tuple(t for t in transform.parts if not isinstance(t, FlowTransform)))


def _map_row_chunks(
    distribution: _Distribution,
    shape: torch.Size,
    values_per_row: int,
    function: Callable[[_Distribution, slice], Tensor],
) -> Tensor:
    """Expand the batch to `shape`, and apply `function` to chunks of its rows to bound memory."""
    if not shape.numel():
        return distribution.base.packed.new_empty(shape)
    rows = distribution.expand(shape).flatten()
    chunk_size = max(1, _VALUE_CHUNK_SIZE // values_per_row)
    chunks = (slice(start, start + chunk_size) for start in range(0, shape.numel(), chunk_size))
    results = [function(rows[chunk], chunk) for chunk in chunks]
    return torch.cat(results).view(shape).to(rows.base.dtype)


def _build_quadrature_rule(
    family: Family, has_heavy_tail: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return nodes u, and the second differences c of the linearly interpolated density.

    Integrating by parts twice gives E[f(U)] = sum(c F(u)), where F'' = f. Unlike a weighted sum of
    f(u), this does not depend on where a jump of f lies between two nodes.
    """
    first, last, count = family.quadrature_grid
    if has_heavy_tail:
        count = 1 + round((count - 1) * (_HEAVY_TAIL_LAST_NODE - first) / (last - first))
        last = _HEAVY_TAIL_LAST_NODE
    u = torch.linspace(first, last, count, dtype=torch.float64, device=device)
    spacing, weights = u[1] - u[0], family.log_density(u).softmax(0)
    mean = weights @ u
    # Linear interpolation adds spacing^2 / 6 to the variance, which the shrinkage offsets.
    shrinkage = (1 - spacing**2 / 6 / (weights @ (u - mean) ** 2)).sqrt()
    weights = family.log_density(mean + (u - mean) / shrinkage).softmax(0)
    nodes = torch.cat([u[:1] - spacing, u, u[-1:] + spacing])
    return nodes, pad(weights, (2, 2)).diff(n=2) / spacing**2


def _tabulate_flow(distribution: _Distribution, x: Tensor) -> Tensor:
    """Return z [row or 1, point] at each point of the fine grid `x`."""
    flow, dtype = distribution.transform.parts[-1], distribution.base.dtype
    if not isinstance(flow, FlowTransform):
        return x[None]
    if flow.is_shared:
        return flow.forward(x.to(dtype))[0].double()[None]
    coarse_x = x[::_STEPS_PER_SOLVE, None].to(dtype)
    displacements = (flow.forward(coarse_x)[0] - coarse_x).T.double()
    return x + interpolate(displacements[:, None], len(x), mode="linear", align_corners=True)[:, 0]


def _gather_columns(table: Tensor, index: Tensor) -> Tensor:
    return gather_entries(table[0], index) if len(table) == 1 else table.gather(1, index)


class _StepFunction(NamedTuple):
    """The gap as a step function of z, in tables of shape [row or 1, step]."""

    levels: Tensor
    breakpoints: Tensor  # the z at which each level starts
    prefix_sums: Tensor  # [3, ...]: of increment * breakpoint^(0, 1, 2) over the earlier steps

    @classmethod
    def from_distribution(cls, distribution: _Distribution) -> "_StepFunction":
        x = _build_x_grid(2 * _MEAN_STEP_COUNT + 1, distribution.base.packed.device)
        gap_to_x = _remove_flow(distribution.transform)
        levels = gap_to_x.inverse(x[1::2, None]).T.clamp(max=_MAX_GAP)
        edges = _tabulate_flow(distribution, x[::2])
        breakpoints = edges[:, :-1]
        if levels.requires_grad:
            # Levels on a grid are fixed, so the clock's gradient acts on the breakpoints instead.
            levels = levels.detach()
            level_x = gap_to_x.forward(levels.T)[0].T
            flow_slopes = (edges.diff() / x[::2].diff()).detach()
            breakpoints = breakpoints + flow_slopes * (level_x - level_x.detach())
        levels = distribution.round_to_cell_midpoint(levels)
        increments = levels.diff(prepend=torch.zeros_like(levels[:, :1]))
        powers = torch.stack([torch.ones_like(breakpoints), breakpoints, breakpoints**2])
        prefix_sums = (pad(increments, (1, 0)) * pad(powers, (1, 0))).cumsum(-1)
        return cls(levels.contiguous(), breakpoints.contiguous(), prefix_sums)

    def _truncate(self, limit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step count below `limit`, and the increment to it with its breakpoint."""
        step_count = torch.searchsorted(self.levels.squeeze(0), limit.detach().contiguous())
        increment = limit - _gather_columns(self.prefix_sums[0], step_count)
        return (
            step_count,
            increment.masked_fill(step_count == _MEAN_STEP_COUNT, 0),
            _gather_columns(self.breakpoints, step_count.clamp(max=_MEAN_STEP_COUNT - 1)),
        )

    def integrate(
        self, loc: Tensor, scale: Tensor, rule: tuple[Tensor, Tensor], limit: Tensor | None
    ) -> Tensor:
        """Apply `rule` to F(z) = sum(increment * max(z - breakpoint, 0)^2 / 2).

        The result has shape [row, component], and is scale^2 times each component's mean.
        """
        nodes, coefficients = rule
        if limit is not None:
            max_step_count, last_increment, last_breakpoint = self._truncate(limit)
        z = torch.addcmul(loc[..., None], scale[..., None], nodes).flatten(1)
        step_count = torch.searchsorted(self.breakpoints.squeeze(0), z.detach())
        if limit is not None:
            step_count = step_count.minimum(max_step_count)
        level, moment_1, moment_2 = (_gather_columns(t, step_count) for t in self.prefix_sums)
        integral = (0.5 * level * z - moment_1) * z + 0.5 * moment_2
        if limit is not None:
            integral = integral + 0.5 * last_increment * (z - last_breakpoint).clamp(min=0) ** 2
        return integral.unflatten(1, (loc.shape[1], -1)) @ coefficients


# Maps (rows, loc, scale, limit) to the result of `_StepFunction.integrate`.
_Integrator = Callable[[_Distribution, Tensor, Tensor, Tensor | None], Tensor]


def _build_reference_integrator(
    distribution: _Distribution, rule: tuple[Tensor, Tensor]
) -> _Integrator:
    is_shared = distribution.transform.is_shared
    shared_function = _StepFunction.from_distribution(distribution) if is_shared else None

    def integrate(rows: _Distribution, loc: Tensor, scale: Tensor, limit: Tensor | None) -> Tensor:
        step_function = shared_function or _StepFunction.from_distribution(rows)
        return step_function.integrate(loc, scale, rule, limit)

    return integrate


def _build_kernel_integrator(
    distribution: _Distribution, rule: tuple[Tensor, Tensor]
) -> _Integrator | None:
    """Return None if a gradient is required, or if any transform but a clock differs by row."""
    transforms = distribution.transform.parts
    clocks = [transform for transform in transforms[:1] if isinstance(transform, ClockTransform)]
    after_clock = ComposeTransform(transforms[len(clocks) :])
    inputs = distribution.base.packed, *(t for clock in clocks for t in (clock.rates, clock.start))
    is_supported = after_clock.is_shared and dispatch.can_use_cpp(*inputs)
    if not is_supported or dispatch.is_grad_required(*inputs):
        return None
    x = _build_x_grid(2 * _MEAN_STEP_COUNT + 1, rule[0].device)
    levels = _remove_flow(after_clock).inverse(x[1::2]).double()
    breakpoints = _tabulate_flow(distribution, x[::2])[0, :-1]
    if dispatch.is_grad_required(levels, breakpoints):
        return None
    kernel = StepFunctionKernel(breakpoints, levels, distribution.grid, _MAX_GAP, rule)

    def integrate(rows: _Distribution, loc: Tensor, scale: Tensor, limit: Tensor | None) -> Tensor:
        clock: Any = rows.transform.parts[0] if clocks else None
        return kernel.integrate(clock, loc, scale, limit)

    return integrate


def _find_tail_shape(transform: ComposeTransform) -> Tensor | None:
    """Return the shape of the link's tail, or None if it is known not to be heavy."""
    link = find_link(transform)
    if link is None or dispatch.is_known_all_true(link.tail_shape == 0):
        return None
    return link.tail_shape


@torch.no_grad()
def _has_infinite_mean(distribution: _Distribution, tail_shape: Tensor) -> Tensor:
    """Return [*batch]. A component of scale s in x gives the gap a tail of shape xi s^2."""
    log_scale, flow = (
        distribution.base.unpack().log_scale.amax(-1),
        distribution.transform.parts[-1],
    )
    if isinstance(flow, FlowTransform):
        log_scale = log_scale - flow.forward(log_scale.new_full((), _FAR_TAIL_X))[1]
    return tail_shape * (2 * log_scale).exp() >= 1


def compute_mean(distribution: _Distribution, limit: Tensor | None = None) -> Tensor:
    """Return E[min(distribution.round_to_cell_midpoint(G), limit)]."""
    base, shape = distribution.base, distribution.batch_shape
    if limit is not None:
        shape = torch.broadcast_shapes(shape, limit.shape)
        limit = limit.double().expand(shape).reshape(-1, 1)
    tail_shape = _find_tail_shape(distribution.transform)
    rule = _build_quadrature_rule(base.family, tail_shape is not None, base.packed.device)
    limit_needs_grad = limit is not None and dispatch.is_grad_required(limit)
    kernel_integrator = None if limit_needs_grad else _build_kernel_integrator(distribution, rule)
    integrate = kernel_integrator or _build_reference_integrator(distribution, rule)

    def compute_chunk_means(rows: _Distribution, chunk: slice) -> Tensor:
        _, loc, log_scale, log_weight = rows.base.unpack()
        scale = log_scale.double().exp().clamp(min=_MIN_COMPONENT_SCALE)
        integrals = integrate(rows, loc.double(), scale, None if limit is None else limit[chunk])
        return (integrals / scale**2 * log_weight.exp()).sum(-1)

    values_per_row = base.component_count
    if kernel_integrator is None:  # Only the reference stores values for each node and step.
        table_size = 0 if distribution.transform.is_shared else _MEAN_STEP_COUNT
        values_per_row = base.component_count * len(rule[0]) + table_size
    means = _map_row_chunks(distribution, shape, values_per_row, compute_chunk_means)
    if tail_shape is None:
        return means
    is_infinite = _has_infinite_mean(distribution, tail_shape)
    if limit is not None:
        is_infinite = is_infinite & (limit.view(shape) == math.inf)
    return means.masked_fill(is_infinite, math.inf)


def _build_mode_candidates(gap_to_x: ComposeTransform, device: torch.device) -> Tensor:
    """Return gaps [candidate, row or 1] on a grid in x and on both sides of each breakpoint."""
    gaps = gap_to_x.inverse(_build_x_grid(_MODE_GRID_SIZE, device)[:, None])
    if (breakpoints := gap_to_x.get_breakpoints()) is None:
        return gaps
    below, above = breakpoints * (1 - _BREAKPOINT_OFFSET), breakpoints * (1 + _BREAKPOINT_OFFSET)
    return torch.cat([gaps, below, above])


@torch.no_grad()
def find_mode(distribution: _Distribution) -> Tensor:
    """Search a grid, the breakpoints and the component locations, then successively finer grids."""
    device, shape = distribution.base.packed.device, distribution.batch_shape
    offset_count = 2 * _MODE_REFINEMENT_FACTOR + 1
    offsets = torch.linspace(-1, 1, offset_count, dtype=torch.float64, device=device)
    first_row = distribution.flatten()[:1]
    shared_candidates = _build_mode_candidates(_remove_flow(first_row.transform), device)
    min_gaps = distribution.icdf(_MIN_MODE_CDF).double().reshape(-1)

    def select_densest(rows: _Distribution, chunk: slice, candidates: Tensor) -> Tensor:
        log_density = rows.log_prob(candidates).masked_fill(candidates < min_gaps[chunk], -math.inf)
        return candidates.expand_as(log_density).gather(0, log_density.argmax(0, keepdim=True))

    def search_coarse_grid(rows: _Distribution, chunk: slice) -> Tensor:
        gap_to_x = _remove_flow(rows.transform)
        if gap_to_x.is_shared:
            return select_densest(rows, chunk, shared_candidates)[0]
        return select_densest(rows, chunk, _build_mode_candidates(gap_to_x, device))[0]

    # The two passes are separate, because the refinement's many solves can use far larger chunks.
    component_count = distribution.base.component_count
    values_per_row = component_count * len(shared_candidates)
    coarse_modes = _map_row_chunks(distribution, shape, values_per_row, search_coarse_grid)
    coarse_modes = coarse_modes.double().reshape(-1)

    def refine_modes(rows: _Distribution, chunk: slice) -> Tensor:
        gap_to_x = _remove_flow(rows.transform)
        component_gaps = rows.transform.inverse(rows.base.unpack().loc.T.contiguous()).double()
        candidates = torch.cat([min_gaps[None, chunk], coarse_modes[None, chunk], component_gaps])
        best = select_densest(rows, chunk, candidates)
        x = gap_to_x.forward(best)[0].double()
        # The first radius is the spacing of the coarse grid at x.
        grid_slope = (x**2 + _LINEAR_X_RANGE**2).sqrt()
        radius = grid_slope * 2 * math.asinh(_MAX_X / _LINEAR_X_RANGE) / _MODE_GRID_SIZE
        for _ in range(_MODE_REFINEMENT_COUNT):
            neighbors = gap_to_x.inverse(x + radius * offsets[:, None])
            best = select_densest(rows, chunk, torch.cat([best, neighbors]))
            x, radius = gap_to_x.forward(best)[0].double(), radius / _MODE_REFINEMENT_FACTOR
        return best[0]

    values_per_row = component_count * max(component_count, offset_count)
    return _map_row_chunks(distribution, shape, values_per_row, refine_modes)

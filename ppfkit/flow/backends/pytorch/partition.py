"""The assignment of points to panels, and Chebyshev series on those panels, in plain PyTorch."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppfkit.flow.method import chebyshev
from ppfkit.flow.method.chebyshev import PanelRule

_POINT_CHUNK_SIZE = 1 << 15  # Bounds memory, since each point gets a copy of its panel's series.


class Basis(NamedTuple):
    nodes: Tensor
    to_series: Tensor  # series = values_at_nodes @ to_series
    to_derivative: Tensor  # derivative_series = series @ to_derivative


@functools.cache
@torch.inference_mode(False)
def get_basis(node_count: int, dtype: torch.dtype, device: torch.device) -> Basis:
    nodes, to_series = chebyshev.build_basis(node_count)
    to_derivative = np.pad(np.polynomial.chebyshev.chebder(np.eye(node_count)), ((0, 1), (0, 0)))
    arrays = nodes, to_series, to_derivative
    return Basis(*(torch.tensor(array.T, dtype=dtype, device=device) for array in arrays))


def _evaluate_polynomials(u: Tensor, term_count: int) -> Tensor:
    """Return T_k(u) = cos(k acos u), as [points, terms]."""
    return (u.clamp(-1, 1).acos()[:, None] * torch.arange(term_count, device=u.device).to(u)).cos()


class Partition(NamedTuple):
    """A set of panels, and the points that each one covers."""

    # For each point:
    point_indices: Tensor  # Into the flattened input.
    x: Tensor
    panel_indices: Tensor
    # For each panel:
    centers: Tensor
    radii: Tensor
    row_indices: Tensor  # Into the context.
    point_counts: Tensor

    @classmethod
    def build_uniform(
        cls, point_indices: Tensor, x: Tensor, row_indices: Tensor, rule: PanelRule
    ) -> "Partition":
        """Cover the points' range with panels of equal width in log(|x| + CORE_RADIUS)."""
        log_x = (x.abs() / chebyshev.CORE_RADIUS).log1p().copysign(x) * chebyshev.CORE_RADIUS
        low, high = log_x.aminmax()
        bin_count = ((high - low) / (2 * rule.initial_radius)).ceil().clamp(min=1)
        bin_indices = (
            ((log_x - low) * (bin_count / (high - low))).nan_to_num(0).minimum(bin_count - 1).long()
        )
        labels = row_indices * bin_count.long() + bin_indices
        min_radii = rule.initial_radius / 2 * (1 + x.abs() / chebyshev.CORE_RADIUS)
        return cls._group_by_label(point_indices, x, row_indices, labels, min_radii, rule)

    @classmethod
    def build_per_point(
        cls, point_indices: Tensor, x: Tensor, row_indices: Tensor, rule: PanelRule
    ) -> "Partition":
        """Center a separate panel on each point."""
        radii = rule.initial_radius * (1 + x.abs() / chebyshev.CORE_RADIUS)
        panel_indices = torch.arange(len(x), device=x.device)
        point_counts = torch.ones_like(panel_indices)
        return cls(point_indices, x, panel_indices, x, radii, row_indices, point_counts)

    @classmethod
    def _group_by_label(
        cls,
        point_indices: Tensor,
        x: Tensor,
        row_indices: Tensor,
        labels: Tensor,
        min_radii: Tensor,
        rule: PanelRule,
    ) -> "Partition":
        """Build a panel around the points of each label. All tensors are [points].

        Below `min_radii`, the derivative of a panel's series would be dominated by rounding error.
        """
        _, panel_indices, point_counts = labels.unique(return_inverse=True, return_counts=True)

        def reduce_by_panel(values: Tensor, reduction: str) -> Tensor:
            result = values.new_empty(len(point_counts))
            return result.scatter_reduce_(0, panel_indices, values, reduction, include_self=False)

        low, high = reduce_by_panel(x, "amin"), reduce_by_panel(x, "amax")
        radii = (rule.margin * (high - low) / 2).maximum(reduce_by_panel(min_radii, "amin"))
        centers, panel_rows = low.lerp(high, 0.5), reduce_by_panel(row_indices, "amin")
        return cls(point_indices, x, panel_indices, centers, radii, panel_rows, point_counts)

    def split_panels(self, split_counts: Tensor, rule: PanelRule) -> "Partition":
        """Split panel i into `split_counts[i]` equal subpanels, and drop the empty ones."""
        counts = split_counts[self.panel_indices]
        fractions = (self._compute_local_coordinates() * rule.margin + 1) / 2
        first_labels = (split_counts.cumsum(0) - split_counts)[self.panel_indices]
        labels = first_labels + (fractions * counts).long().minimum(counts - 1)
        min_radii = self.radii[self.panel_indices] / counts
        row_indices = self.row_indices[self.panel_indices]
        return self._group_by_label(
            self.point_indices, self.x, row_indices, labels, min_radii, rule
        )

    def select_panels(self, mask: Tensor) -> "Partition":
        """Keep the panels where the boolean `mask` is true, with their points."""
        if mask.all():
            return self
        kept_points = mask[self.panel_indices].nonzero()[:, 0]
        return Partition(
            self.point_indices[kept_points],
            self.x[kept_points],
            (mask.cumsum(0) - 1)[self.panel_indices[kept_points]],
            *(panel_values[mask] for panel_values in self[3:]),
        )

    def subsample_points(self, max_count: int) -> "Partition":
        """Keep all panels, but at most `max_count` of the points."""
        stride = -(-len(self.point_indices) // max_count)
        return self._replace(
            point_indices=self.point_indices[::stride],
            x=self.x[::stride],
            panel_indices=self.panel_indices[::stride],
        )

    def compute_nodes(self, node_count: int) -> Tensor:
        """Return the Chebyshev nodes, as [panels, nodes]."""
        unit_nodes = get_basis(node_count, self.x.dtype, self.x.device).nodes
        return torch.addcmul(self.centers[:, None], self.radii[:, None], unit_nodes)

    def _compute_local_coordinates(self) -> Tensor:
        """Return each point's coordinate within its panel, from -1 to 1."""
        return (self.x - self.centers[self.panel_indices]) / self.radii[self.panel_indices]

    def evaluate_series(self, series: Tensor) -> Tensor:
        """Evaluate `series` [panels, quantities, terms], giving [points, quantities]."""
        tensors = self.panel_indices, self._compute_local_coordinates()
        chunks = (tensor.split(_POINT_CHUNK_SIZE) for tensor in tensors)
        values = []
        for panel_indices, u in zip(*chunks, strict=True):
            coefficients = series.index_select(0, panel_indices)
            polynomials = _evaluate_polynomials(u, series.shape[2])[:, None]
            values.append((coefficients * polynomials).sum(2))
        return torch.cat(values)

    def compute_moments(self, cotangents: Tensor, term_count: int) -> Tensor:
        """Apply the transpose of `evaluate_series` to `cotangents` [points, quantities]."""
        moments = cotangents.new_zeros(len(self.centers), cotangents.shape[1], term_count)
        tensors = self.panel_indices, self._compute_local_coordinates(), cotangents
        chunks = (tensor.split(_POINT_CHUNK_SIZE) for tensor in tensors)
        for panel_indices, u, chunk_cotangents in zip(*chunks, strict=True):
            terms = chunk_cotangents[:, :, None] * _evaluate_polynomials(u, term_count)[:, None]
            moments += torch.zeros_like(moments).index_add_(0, panel_indices, terms)
        return moments

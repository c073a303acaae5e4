"""Fits a piecewise-constant marginal hazard, at a resolution selected by cross-validation.

Events and exposure are counted in a few thousand narrow bins. Starting from a constant hazard,
successively narrower windows multiply it by their observed over their expected count, where the
deviance exceeds a threshold. Cross-validation selects that threshold for each window width. So a
smooth hazard stays smooth, while a discontinuity or a spike is resolved down to one bin. Adjacent
bins of similar hazard are then merged into pieces.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ppfkit.data.resolution import MIN_COARSER_GRID_RATIO
from ppfkit.distributions.grid import Grid

from .observations import Durations, Observations
from .tail import HeavyTail

_FOLD_COUNT = 5
_MAX_QUANTILE_EDGE_COUNT = 3072
_MIN_GAPS_PER_QUANTILE_BIN = 3
_QUANTILE_EDGES_PER_LOG_EDGE = 3  # Log-spaced edges subdivide the ranges that contain few gaps.
_TAIL_GAP_COUNT = 10  # in the last nonempty bin
_MIN_RELATIVE_BIN_WIDTH = 1e-5  # about 100 float32 ulps
# With this factor, a duration censored at a cell's edge survives that cell despite rounding errors.
_CENSORING_MARGIN = 1 + 1e-9
_MIN_SMOOTH_RADIUS_FRACTION = 1 / 16  # the smallest window radius of a smooth fit, over all bins
_THRESHOLDS = np.array([0.5, 1, 1.5, 2, 2.5, 3, 4, 6])  # in standard deviations
_PSEUDOCOUNT = 0.5  # added to both counts, so that an empty window keeps a positive hazard
_STANDARD_ERROR_PENALTY = 1.5  # standard errors subtracted from each held-out gain
_MIN_HELD_OUT_GAIN = 1.0  # total nats, to use a window width
_MIN_SPLIT_GAIN = 1e-3  # total nats, to split a piece


class PiecewiseHazard(NamedTuple):
    knots: np.ndarray  # the start of each piece
    rates: np.ndarray  # The last piece is the tail, and this is its initial hazard.
    tail_shape: float = 0.0


class _FoldCounts(NamedTuple):
    """Bin edges, with two results of `Durations.count_events_and_exposure`."""

    edges: np.ndarray
    training: np.ndarray
    held_out: np.ndarray


def _build_bin_edges(sorted_gaps: np.ndarray, grid: Grid) -> np.ndarray:
    """Return edges from zero to just above the largest gap. None lies inside a cell of `grid`."""
    if len(sorted_gaps) <= 2 * _TAIL_GAP_COUNT:
        return np.zeros(1)
    body, median = sorted_gaps[: 1 - _TAIL_GAP_COUNT], sorted_gaps[len(sorted_gaps) // 2]
    quantile_count = min(_MAX_QUANTILE_EDGE_COUNT, len(body) // _MIN_GAPS_PER_QUANTILE_BIN)
    quantiles = body[np.linspace(0, len(body) - 1, quantile_count).astype(int)]
    log_spaced = np.geomspace(body[0], body[-1], quantile_count // _QUANTILE_EDGES_PER_LOG_EDGE)

    def snap_to_edge(points: np.ndarray, side: float) -> np.ndarray:
        """Return the lower (`side` -0.5) or upper (0.5) edge of each point's narrowest bin."""
        bin_indices = np.rint(np.log(points / median) / _MIN_RELATIVE_BIN_WIDTH)
        edge = median * np.exp((bin_indices + side) * _MIN_RELATIVE_BIN_WIDTH)
        if not grid.step:
            return edge
        return ((np.rint((edge - grid.phase) / grid.step) + side) * grid.step + grid.phase).clip(0)

    lower_edges = snap_to_edge(quantiles, -0.5)
    repeated = quantiles[1:][lower_edges[1:] == lower_edges[:-1]]  # Each gets a separate bin.
    upper_edges = snap_to_edge(np.append(repeated, sorted_gaps[-1]), 0.5)
    log_edges = snap_to_edge(log_spaced, -0.5)
    return np.unique(np.concatenate([[0], lower_edges, log_edges, upper_edges]))


def _sum_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Sum `values` [..., bin] over the bins within `radius` of each bin."""
    bin_count, sums = values.shape[-1], values.cumsum(-1)
    windows = np.empty_like(sums)
    windows[..., : bin_count - radius] = sums[..., radius:]
    windows[..., bin_count - radius :] = sums[..., -1:]
    windows[..., radius + 1 :] -= sums[..., : bin_count - radius - 1]
    return windows


def _refine_rates(
    rates: np.ndarray, training: np.ndarray, held_out: np.ndarray, use_fine_link: bool
) -> None:
    """Update `rates` [fit, bin] in place, from events and exposure stacked as [2, fit, bin]."""
    (events, exposure), (held_out_events, held_out_exposure) = training, held_out
    bin_count = events.shape[1]
    radii = [(bin_count >> level) - 1 for level in range(1, bin_count.bit_length())]
    if not use_fine_link:
        radii = [r for r in radii if r + 1 >= int(_MIN_SMOOTH_RADIUS_FRACTION * bin_count)]
    squared_thresholds = _THRESHOLDS[:, None, None] ** 2
    for radius in radii:
        window_counts = _sum_windows(np.stack([events, rates * exposure]), radius)
        observed, expected = window_counts + _PSEUDOCOUNT
        log_ratio = np.log(observed / expected)
        deviance = 2 * (observed * log_ratio - observed + expected)  # a squared z-statistic
        updates = (1 - squared_thresholds / np.maximum(deviance, squared_thresholds)) * log_ratio
        updates = _sum_windows(updates, radius // 2) / _sum_windows(np.ones(bin_count), radius // 2)
        bin_gains = held_out_events * updates - held_out_exposure * rates * np.expm1(updates)
        standard_errors = np.sqrt((held_out_events * updates**2).sum((1, 2)))
        gains = bin_gains.sum((1, 2)) - _STANDARD_ERROR_PENALTY * standard_errors
        if gains.max() > _MIN_HELD_OUT_GAIN:
            rates *= np.exp(updates[gains.argmax()])


def _fit_bin_rates(fits: list[_FoldCounts], tail: HeavyTail, use_fine_link: bool) -> np.ndarray:
    """Return the hazard in each bin of the first fit. The others serve for cross-validation."""
    shape = len(fits), max(len(fit.edges) for fit in fits)
    (training, held_out), midpoints = np.zeros((2, 2, *shape)), np.zeros(shape)
    for i, (edges, training_counts, held_out_counts) in enumerate(fits):
        training[:, i, : len(edges)] = training_counts[:2]
        held_out[:, i, : len(edges)] = held_out_counts[:2]
        midpoints[i, : len(edges)] = edges + np.diff(edges, append=edges[-1]) / 2
    events, exposure = training
    rates = np.repeat((events.sum(1) / exposure.sum(1))[:, None], shape[1], 1)
    _refine_rates(rates, training, held_out, use_fine_link)
    # Windows lag behind a falling hazard where gaps are sparse, so the tail replaces them above the
    # median. The second pass restores any feature that the tail omits. It also revisits the wide
    # windows, whose updates the narrow ones can change.
    is_above_median = events.cumsum(1) > events.sum(1, keepdims=True) / 2
    rates = np.where(is_above_median, tail.blend_rates(midpoints, rates), rates)
    _refine_rates(rates, training, held_out, use_fine_link)
    return rates[0, : len(fits[0].edges)]


def _compute_rounding_corrections(counts: np.ndarray, edges: np.ndarray, step: float) -> np.ndarray:
    """Return the factors that correct events / exposure in the bins that are one cell wide.

    Such a bin needs the hazard -log(1 - fraction that ends in it) / width. The ratio of events to
    exposure underestimates that, because all its gaps have the same value.
    """
    (events, exposure, survivors), widths = counts[:, :-1], np.diff(edges)
    cell_widths = np.maximum(step, _MIN_RELATIVE_BIN_WIDTH * edges[1:])
    needs_correction = (widths < MIN_COARSER_GRID_RATIO * cell_widths) & (events > 0)
    target_rates = np.log1p(events / np.maximum(survivors, _PSEUDOCOUNT)) / widths
    return np.where(needs_correction, target_rates * exposure / np.maximum(events, 1), 1)


def _segment_bins(events: np.ndarray, exposure: np.ndarray, max_piece_count: int) -> np.ndarray:
    """Return the first bin of each piece, by greedy binary segmentation of the likelihood."""
    counts = np.stack([events, exposure])

    def compute_log_likelihood(events: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        return events * np.log(events / exposure)

    def find_best_split(start: int, end: int) -> tuple[float, int, int, int]:
        """Return the heap entry (-gain, start, split index, end)."""
        if end - start < 2:
            return 0.0, start, start, end
        left = compute_log_likelihood(*counts[:, start:end].cumsum(1))
        right = compute_log_likelihood(*counts[:, start:end][:, ::-1].cumsum(1))[::-1]
        gains = left[:-1] + right[1:] - left[-1]
        return -gains.max(), start, start + 1 + gains.argmax(), end

    piece_starts, heap = [0], [find_best_split(0, len(events))]
    while len(piece_starts) < max_piece_count and -heap[0][0] > _MIN_SPLIT_GAIN:
        _, start, split_index, end = heapq.heappop(heap)
        piece_starts.append(split_index)
        heapq.heappush(heap, find_best_split(start, split_index))
        heapq.heappush(heap, find_best_split(split_index, end))
    return np.sort(piece_starts)


def _split_folds(gaps: np.ndarray, censored: np.ndarray, groups: np.ndarray) -> list[Durations]:
    """Assign folds at random, with a fixed seed, so that any ordering of the gaps is harmless."""
    rng = np.random.default_rng(0)
    gap_folds = rng.integers(_FOLD_COUNT, size=groups.max() + 1, dtype=np.int8)[groups]
    censored_folds = rng.integers(_FOLD_COUNT, size=len(censored))
    return [
        Durations(np.sort(gaps[gap_folds == fold]), np.sort(censored[censored_folds == fold]))
        for fold in range(_FOLD_COUNT)
    ]


def _sum_fold_counts(folds: list[Durations], edges: np.ndarray) -> np.ndarray:
    return np.sum([fold.count_events_and_exposure(edges) for fold in folds], 0)


def _count_folds(folds: list[Durations], edges: np.ndarray, grid: Grid) -> list[_FoldCounts]:
    """Return the counts of all the data at `edges`, and then those with each fold held out."""
    total_counts = _sum_fold_counts(folds, edges)
    fits = [_FoldCounts(edges, total_counts, np.zeros_like(total_counts))]
    for held_out in folds:
        training_folds = [fold for fold in folds if fold is not held_out]
        training_gaps = np.sort(np.concatenate([fold.gaps for fold in training_folds]))
        if len(training_gaps):
            # Edges that depend on the held-out gaps would leak information about them.
            fold_edges = _build_bin_edges(training_gaps, grid)
            training_counts = _sum_fold_counts(training_folds, fold_edges)
            held_out_counts = held_out.count_events_and_exposure(fold_edges)
            fits.append(_FoldCounts(fold_edges, training_counts, held_out_counts))
    return fits


def _attach_tail(knots: np.ndarray, rates: np.ndarray, tail: HeavyTail) -> PiecewiseHazard:
    """Replace the last piece by the generalized Pareto tail that is tangent to `tail`."""
    rates = np.append(rates[:-1], tail.blend_rates(knots[-1:], rates[-1:]))
    return PiecewiseHazard(knots, rates, tail.compute_shape(knots[-1]))


def fit_hazard(
    observations: Observations, max_piece_count: int, use_fine_link: bool
) -> PiecewiseHazard:
    """Fit the marginal hazard. Without `use_fine_link`, only wide windows are used."""
    gaps, censored, groups, grid, *_ = observations
    durations = observations.sort_durations()
    tail = HeavyTail.from_durations(durations, grid.step)
    censored = censored * _CENSORING_MARGIN
    mean_rate = len(gaps) / (gaps.sum() + censored.sum())
    edges = _build_bin_edges(durations.gaps, grid)
    if len(edges) == 1:
        return _attach_tail(edges, np.array([mean_rate]), tail)
    fits = _count_folds(_split_folds(gaps, censored, groups), edges, grid)
    rates, total_counts = _fit_bin_rates(fits, tail, use_fine_link), fits[0].training
    exposure = total_counts[1, :-1]
    expected = rates[:-1] * _compute_rounding_corrections(total_counts, edges, grid.step) * exposure
    piece_starts = _segment_bins(expected, exposure, max_piece_count - 1)
    piece_rates = np.add.reduceat(expected, piece_starts) / np.add.reduceat(exposure, piece_starts)
    # Gaps with a hard upper limit end in a very high hazard. If it were extrapolated beyond the
    # largest gap, one longer gap would cost millions of nats.
    tail_rate = min(rates[-1], mean_rate)
    knots = np.append(edges[piece_starts], edges[-1])
    return _attach_tail(knots, np.append(piece_rates, tail_rate), tail)

"""Fits the clock's periodic rate, and the link in the resulting operational time.

The rate is the event count over the exposure, at a resolution selected by cross-validation.
Starting from a constant rate, each iteration selects one of several partitions of the period, and
multiplies each segment's rate by its observed over its expected count. Whole days are held out,
because a burst or a trend would be mistaken for periodicity if validated on the same day.
"""

import math
from typing import Any

import numpy as np
import torch

from ppfkit.distributions.clock import BIN_COUNT, BINS_PER_DAY, DAYS_PER_PERIOD, Clock
from ppfkit.distributions.grid import Grid
from ppfkit.distributions.link import PIECE_COUNT, CumulativeHazard

from .observations import Observations, PeriodicRate
from .piecewise_hazard import PiecewiseHazard, fit_hazard

_FOLD_COUNT = 5  # coprime with DAYS_PER_PERIOD, so that each fold contains every day of the week
# Held-out gains are summed within blocks, and their standard error is estimated across blocks.
_BLOCK_COUNT = _FOLD_COUNT * DAYS_PER_PERIOD
MIN_PERIOD_COUNT = 1.5  # If the data span fewer periods, folds are split by group, not by day.
# The candidate partitions of the period, as (cycle length, segment width, offset) in bins.
_PARTITIONS = [
    *((BINS_PER_DAY, width, 0) for width in (8, 2, 1)),
    *((BIN_COUNT, BINS_PER_DAY, offset) for offset in (0, 12, 24, 36)),  # days in four time zones
    *((BIN_COUNT, width, 0) for width in (28, 14, 8, 7, 2, 1)),
]
_PSEUDOCOUNTS = (0.25, 2, 8, 32, 128)  # added to both counts; a larger one shrinks the update more
_MAX_ITERATION_COUNT = 10
_STANDARD_ERROR_PENALTY = 1.5  # standard errors subtracted from each held-out gain
_MIN_HELD_OUT_GAIN = 2.0  # nats
_MIN_DURATION = 1e-3  # in bins
_MIN_RELATIVE_HALF_WIDTH = 1e-7  # of the interval that gives a continuous gap's likelihood


def _compute_bin_overlaps(
    starts: np.ndarray, lengths: np.ndarray | float, bin_count: int
) -> np.ndarray:
    """Return the intervals' total overlap with each bin of a cycle. All times are in bins."""

    def compute_overlaps_from_zero(ends: np.ndarray) -> np.ndarray:
        cycle_counts, positions = np.divmod(ends, bin_count)
        indices = positions.astype(int).clip(max=bin_count - 1)
        covering_counts = len(ends) - np.bincount(indices, minlength=bin_count).cumsum()
        partial_overlaps = np.bincount(indices, positions - indices, bin_count)
        return cycle_counts.sum() + covering_counts + partial_overlaps

    starts = starts % bin_count
    overlaps = compute_overlaps_from_zero(starts + lengths) - compute_overlaps_from_zero(starts)
    return overlaps.clip(0)


def _count_events_and_exposure(observations: Observations, period: float) -> np.ndarray:
    """Return [2, block, bin]: the events, each spread over its cell, and the exposure."""
    gaps, censored, groups, grid, start_times, censored_start_times, _ = observations
    assert start_times is not None and censored_start_times is not None
    bin_width, gap_count = period / BIN_COUNT, len(gaps)
    starts = (np.append(start_times, censored_start_times) + grid.step / 2) / bin_width
    lengths = np.append(gaps, censored) / bin_width
    cell_width = max(grid.step / bin_width, _MIN_DURATION)
    event_cell_starts = (starts + lengths)[:gap_count] - cell_width / 2

    def count_subset(mask: np.ndarray, bin_count: int) -> np.ndarray:
        overlaps = _compute_bin_overlaps(event_cell_starts[mask[:gap_count]], cell_width, bin_count)
        exposure = _compute_bin_overlaps(starts[mask], lengths[mask], bin_count)
        return np.stack([overlaps / cell_width, exposure])

    if (starts + lengths).max() - starts.min() < MIN_PERIOD_COUNT * BIN_COUNT:
        blocks = np.append(groups, np.arange(len(censored))) % _BLOCK_COUNT
        return np.stack([count_subset(blocks == i, BIN_COUNT) for i in range(_BLOCK_COUNT)], 1)
    counts = count_subset(np.ones(len(starts), bool), _FOLD_COUNT * BIN_COUNT)
    day_masks = np.arange(BIN_COUNT) // BINS_PER_DAY == np.arange(DAYS_PER_PERIOD)[:, None]
    daily_counts = counts.reshape(2, _FOLD_COUNT, 1, BIN_COUNT) * day_masks
    return daily_counts.reshape(2, _BLOCK_COUNT, BIN_COUNT)


def _fit_log_rates(observations: Observations, period: float) -> np.ndarray:
    held_out = _count_events_and_exposure(observations, period)
    folds = np.arange(_BLOCK_COUNT) % _FOLD_COUNT
    # Row i is fitted without fold i, and the last row on all the data.
    events, exposure = (folds != np.arange(_FOLD_COUNT + 1)[:, None]) @ held_out
    mean_rates = events.sum(1, keepdims=True) / exposure.sum(1, keepdims=True).clip(_MIN_DURATION)
    log_rates, has_exposure = np.zeros_like(events), held_out[1].any(1)
    cell_width = observations.grid.step * BIN_COUNT / period
    partitions = [
        (np.arange(BIN_COUNT) - offset) % cycle_length // width
        for cycle_length, width, offset in _PARTITIONS
        if math.gcd(width, offset) + _MIN_DURATION > cell_width  # No segment ends inside a cell.
    ]
    for _ in range(_MAX_ITERATION_COUNT):
        rates, best_update, best_gain = mean_rates * np.exp(log_rates), None, _MIN_HELD_OUT_GAIN
        # One more partition groups bins of similar rate, because effects need not multiply: a
        # weekend night can have the same rate as any other night.
        for segments in *partitions, np.rint(log_rates[-1]):
            is_same_segment = segments[:, None] == segments
            observed, expected = np.stack([events, rates * exposure]) @ is_same_segment
            for pseudocount in _PSEUDOCOUNTS:
                update = np.log((observed + pseudocount) / (expected + pseudocount))
                rate_changes = (rates * np.expm1(update))[folds]
                gains = held_out[0] * update[folds] - held_out[1] * rate_changes
                gains = gains.sum(1)[has_exposure]
                gain = gains.sum() - _STANDARD_ERROR_PENALTY * gains.std() * len(gains) ** 0.5
                if gain > best_gain:
                    best_update, best_gain = update, gain
        if best_update is None:
            break
        log_rates += best_update
    return log_rates[-1]


def attach_periodic_rate(observations: Observations, period: float | None) -> Observations:
    """Return `observations` with the periodic rate for `period`, reusing one that is attached.

    Without a `period` or without start times, the result has no periodic rate.
    """
    if period is None or observations.start_times is None:
        return observations._replace(periodic_rate=None)
    if observations.periodic_rate is not None and observations.periodic_rate.period == period:
        return observations
    periodic_rate = PeriodicRate(period, _fit_log_rates(observations, period))
    return observations._replace(periodic_rate=periodic_rate)


def initialize_clock(clock: Clock, observations: Observations) -> None:
    """Copy the attached periodic rate, or its absence, and the grid step into `clock`."""
    periodic_rate = observations.periodic_rate
    clock.set_log_rates(None if periodic_rate is None else periodic_rate.log_rates)
    clock.step = observations.grid.step


@torch.no_grad()
def _warp_durations(clock: Clock, durations: np.ndarray, start_times: Any) -> np.ndarray:
    device = clock.fitted.device
    transform = clock(torch.tensor(start_times, device=device))
    return transform.forward(torch.tensor(durations, device=device))[0].cpu().numpy()


def convert_to_operational_time(observations: Observations, clock: Clock) -> Observations:
    """Warp all durations. Operational time has no grid, so rounded gaps are dequantized first."""
    gaps, censored, groups, grid, start_times, censored_start_times, _ = observations
    half_step = grid.step / 2
    gaps = np.random.default_rng(0).uniform((gaps - half_step).clip(0), gaps + half_step)
    censored = _warp_durations(clock, censored, censored_start_times)
    return Observations(_warp_durations(clock, gaps, start_times), censored, groups, Grid())


def _compute_log_likelihood(
    observations: Observations, hazard: PiecewiseHazard, clock: Clock | None
) -> float:
    gaps, censored, _, grid, start_times, censored_start_times, _ = observations
    cumulative_hazard = CumulativeHazard.from_rates(
        *(torch.from_numpy(np.array(t)) for t in hazard)
    )

    def integrate_hazard(durations: np.ndarray, start_times: np.ndarray | None) -> np.ndarray:
        if clock is not None:
            durations = _warp_durations(clock, durations, start_times)
        return cumulative_hazard.evaluate(torch.tensor(durations, device="cpu"))[0].numpy()

    half_width = np.maximum(grid.step / 2, _MIN_RELATIVE_HALF_WIDTH * gaps)
    cell_edges = np.stack([gaps - half_width, gaps + half_width]).clip(0)
    low, high = integrate_hazard(cell_edges, start_times)
    cell_log_masses = np.log(-np.expm1(low - high).clip(max=-np.finfo(float).tiny)) - low
    return cell_log_masses.sum() - integrate_hazard(censored, censored_start_times).sum()


def select_clock_and_hazard(
    observations: Observations, clock: Clock, unwarped_hazard: PiecewiseHazard, use_fine_link: bool
) -> PiecewiseHazard:
    """Return the hazard fitted in operational time, or disable `clock` if that fits no better.

    In that case the result is `unwarped_hazard`. A timeout, for example, is a sharp peak in real
    time, which any time warp blurs.
    """
    warped = convert_to_operational_time(observations, clock)
    hazard = fit_hazard(warped, PIECE_COUNT, use_fine_link)
    log_likelihood = _compute_log_likelihood(observations, hazard, clock)
    if log_likelihood > _compute_log_likelihood(observations, unwarped_hazard, None):
        return hazard
    clock.set_log_rates(np.zeros(BIN_COUNT))
    return unwarped_hazard

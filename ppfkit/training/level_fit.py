"""Estimates the calendar level from a trained model's observed and expected event counts."""

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events, concatenate_ranges
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.models.base import Model
from ppfkit.models.chunking import iterate_chunks
from ppfkit.models.eval_mode import iterate_step_chunks, use_eval_mode
from ppfkit.models.inputs.batching import Batch, SequenceChunks
from ppfkit.models.inputs.preprocessing import compute_gap_lower_bounds, get_censoring_time
from ppfkit.models.level import BLOCK_COUNT, CalendarLevel

# An interval is censored once its cumulative hazard reaches this, which bounds the influence of a
# sequence that the model cannot explain.
_MAX_CUMULATIVE_HAZARD = 12.0
# A larger data set is subsampled, to this number of survival probabilities times marks.
_MAX_EVALUATION_COUNT = 1 << 23


def _compute_cumulative_hazards(distribution: GapDistribution, durations: Tensor) -> np.ndarray:
    log_survival = distribution.log_survival_function(durations).double().cpu().numpy()
    return (-log_survival).clip(0, _MAX_CUMULATIVE_HAZARD)


def _count_by_block(
    model: Model, states: Tensor, intervals: np.ndarray, is_event: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Return the observed and expected counts [2, block] of `intervals` [2, step].

    An expected count is an increment of the compensator. `edges` separate the blocks, and a time
    at an edge belongs to the earlier block.
    """
    distribution, (starts, ends) = model.predict_gap(states, 1), intervals
    durations = torch.from_numpy(ends - starts).to(model.device)
    upper_bounds = get_censoring_time(durations, model.resolution)
    totals = _compute_cumulative_hazards(distribution, upper_bounds)
    if model.resolution:  # An event's cumulative hazard is its expectation within the cell.
        low = _compute_cumulative_hazards(distribution, upper_bounds - model.resolution)
        widths = (totals - low).clip(1e-12)
        totals = np.where(is_event, low + 1 - widths / np.expm1(widths), totals)
    is_counted = is_event & (totals < _MAX_CUMULATIVE_HAZARD)
    first_blocks, last_blocks = np.searchsorted(edges, intervals)
    counts = np.stack([np.bincount(last_blocks, w, len(edges) + 1) for w in (is_counted, totals)])

    # Each edge inside an interval moves the cumulative hazard before it to the earlier block.
    crossing_counts = last_blocks - first_blocks
    all_steps = np.repeat(np.arange(len(starts)), crossing_counts)
    all_blocks = concatenate_ranges(first_blocks, crossing_counts)
    for chunk in iterate_chunks(len(all_steps), model.count_values_per_step(1), model.device):
        steps, blocks = all_steps[chunk], all_blocks[chunk]
        if len(steps):
            elapsed = compute_gap_lower_bounds(model, starts[steps], edges[blocks])
            rows = torch.from_numpy(steps).to(model.device)
            hazards = _compute_cumulative_hazards(distribution[rows], elapsed)
            moved = np.bincount(blocks, np.minimum(hazards, totals[steps]), len(edges) + 1)
            counts[1] += moved - np.roll(moved, 1)
    return counts


def _get_intervals(events: Events, batch: Batch) -> np.ndarray:
    """Return the start and end [2, step] of the batch's gaps, then of its censored intervals."""
    times, sequences = events.times[batch.event_indices], batch.sequence_indices
    gaps = [times - events.gaps[batch.event_indices], times]
    return np.hstack([gaps, [events.last_times[sequences], events.ends[sequences]]])


def has_calendar(events: Events) -> bool:
    """Return whether counts can be compared across calendar time.

    Several sequences with no window end either have no common calendar, or were cut at an unknown
    time, before which their gaps would seem short.
    """
    return len(events) == 1 or not np.isnan(events.ends).all()


def _compute_block_edges(events: Events) -> np.ndarray:
    """Leave out the last cell of a grid, such as the day of an export, which may be incomplete."""
    start, end = np.nanmin(events.first_times), np.nanmax(np.fmax(events.ends, events.last_times))
    end = max(end - (events.resolution or 0), start)
    return np.linspace(start, end, 1 + (BLOCK_COUNT if has_calendar(events) else 1))


def _count_events(model: Model, events: Events, edges: np.ndarray) -> np.ndarray:
    """Return the observed and expected counts [2, block] of a random subset of the chunks."""
    chunks, counts = SequenceChunks(events), np.zeros((2, len(edges)))
    evaluation_count = (len(events.times) + len(edges) * len(events)) * max(model.n_marks, 4)
    fraction, rng = _MAX_EVALUATION_COUNT / evaluation_count, np.random.default_rng(0)
    with use_eval_mode(model, 0):
        for group in chunks.group_by_length():
            if not len(group := group[rng.random(len(group)) < fraction]):
                continue
            batch = chunks.build_batch(group, model.device)
            states = model.states(batch)[torch.cat([batch.event_steps, batch.final_steps])]
            intervals = _get_intervals(events, batch)
            is_event = np.arange(len(states)) < len(batch.event_steps)
            for steps in iterate_step_chunks(model, len(states), 1):
                counts += _count_by_block(
                    model, states[steps], intervals[:, steps], is_event[steps], edges[1:]
                )
    return counts[:, :-1]


def compute_level_gain(model: Model, events: Events) -> float:
    """Return the nats per event that the best level for each block would add to the likelihood."""
    observed, expected = _count_events(model, events, _compute_block_edges(events)).clip(1e-9)
    return (observed * np.log(observed / expected) - observed + expected).sum() / observed.sum()


def fit_level(model: Model, events: Events, has_fixed_age: bool) -> CalendarLevel:
    """Estimate the level from the preprocessed `events`."""
    edges = _compute_block_edges(events)
    model = model.copy_for_forecast(has_fixed_age)
    observed, expected = map(tuple, _count_events(model, events, edges).clip(0).tolist())
    end, block_duration = float(events.calendar_offset + edges[-1]), float(edges[1] - edges[0])
    block_duration *= has_calendar(events)
    return CalendarLevel(end, block_duration, observed, expected, has_fixed_age)

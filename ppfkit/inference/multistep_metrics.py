"""Errors of multi-step forecasts, following the protocol of CDiff (Zeng et al., 2024)."""

import copy
from typing import NamedTuple

import numpy as np

from ppfkit.data.events import Events, concatenate_ranges
from ppfkit.models.base import Model

from .rollout import sample_futures

TRAJECTORY_COUNT = 5  # per sequence
DELETION_COSTS = (0.05, 0.5, 1, 1.5, 2, 3, 4)  # in the model's time unit


class Continuation(NamedTuple):
    """The gaps and marks [sequence, position] of the events that follow each sequence's prefix."""

    gaps: np.ndarray
    marks: np.ndarray


def aggregate_trajectories(gaps: np.ndarray, marks: np.ndarray) -> Continuation:
    """Reduce [sequence, trajectory, position] to the mean gap and the most frequent mark.

    Among equally frequent marks, that of the first trajectory is chosen.
    """
    votes = (marks[:, :, None] == marks[:, None]).sum(2)
    return Continuation(gaps.mean(1), np.take_along_axis(marks, votes.argmax(1)[:, None], 1)[:, 0])


def _sort_by_mark(continuation: Continuation) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and marks [sequence, position], sorted by mark and then by time."""
    gaps, marks = continuation
    order = np.argsort(marks, axis=1, kind="stable")
    return np.take_along_axis(gaps.cumsum(1), order, 1), np.take_along_axis(marks, order, 1)


def compute_transport_distance(
    first: Continuation, second: Continuation, deletion_cost: float
) -> np.ndarray:
    """Compute the optimal transport distance (OTD) between two continuations of each sequence.

    Aligning two events costs their distance in time, and an insertion or deletion costs
    `deletion_cost`. Only equal marks align, and in one dimension an optimal alignment needs no
    crossings. So with the events sorted by mark and then by time, the OTD is an edit distance.
    """
    first_times, first_marks = _sort_by_mark(first)
    second_times, second_marks = _sort_by_mark(second)
    insertion_costs = deletion_cost * np.arange(second_times.shape[1] + 1.0)
    distances = np.tile(insertion_costs, (len(first_times), 1))  # to each prefix of `second`
    for time, mark in zip(first_times.T[..., None], first_marks.T[..., None], strict=True):
        alignment_costs = np.where(mark == second_marks, np.abs(time - second_times), np.inf)
        aligned_distances = distances[:, :-1] + alignment_costs
        distances = distances + deletion_cost
        distances[:, 1:] = np.minimum(distances[:, 1:], aligned_distances)
        distances = np.minimum.accumulate(distances - insertion_costs, 1) + insertion_costs
    return distances[:, -1]


def _compute_count_rmse(
    first_marks: np.ndarray, second_marks: np.ndarray, mark_count: int
) -> np.ndarray:
    """Compute each sequence's RMSE of the per-mark counts, storing only the marks that occur."""
    offsets = np.arange(len(first_marks))[:, None] * mark_count
    keys, key_indices = np.unique(
        np.stack([offsets + first_marks, offsets + second_marks]), return_inverse=True
    )
    first_counts, second_counts = (
        np.bincount(indices, minlength=len(keys)) for indices in key_indices.reshape(2, -1)
    )
    squared_errors = np.bincount(keys // mark_count, (first_counts - second_counts) ** 2)
    return np.sqrt(squared_errors / mark_count)


def compute_errors(
    predicted: Continuation, observed: Continuation, mark_count: int
) -> dict[str, np.ndarray]:
    """Compute each metric's value [sequence]."""
    gap_errors, gap_sums = predicted.gaps - observed.gaps, predicted.gaps + observed.gaps
    distances = [compute_transport_distance(predicted, observed, cost) for cost in DELETION_COSTS]
    return {
        "otd": np.mean(distances, 0),
        "count_rmse": _compute_count_rmse(predicted.marks, observed.marks, max(mark_count, 1)),
        "gap_rmse": np.sqrt((gap_errors**2).mean(1)),
        "smape": (200 * np.abs(gap_errors) / np.where(gap_sums > 0, gap_sums, 1)).mean(1),
    }


def evaluate_multistep_forecasts(
    model: Model, events: Events, step_count: int, seed: int
) -> dict[str, np.ndarray]:
    """Hold out and forecast the last `step_count` scored events, and return `compute_errors`.

    `events` must be preprocessed. Sequences with fewer scored events are skipped.
    """
    if step_count < 1:
        raise ValueError(f"horizon_events must be positive, not {step_count}")
    events = events[events.lengths - events.first_scored_positions >= step_count]
    if not len(events):
        raise ValueError(
            f"no sequence has {step_count} scored events to hold out; reduce horizon_events"
        )
    held_out_indices = concatenate_ranges(
        events.offsets[1:] - step_count, np.full(len(events), step_count)
    ).reshape(-1, step_count)
    model = copy.deepcopy(model)
    model.never = None  # The held-out events are known to occur, so no trajectory may stop early.
    model.calendar_level = None  # It may have been estimated from the held-out events.
    prefixes = events.first(-step_count)
    trajectories = sample_futures(
        model, prefixes, TRAJECTORY_COUNT, n_events=step_count, seed=seed, progress=False
    )
    shape = len(events), TRAJECTORY_COUNT, step_count
    gaps = trajectories.gaps.reshape(shape)
    if (link := getattr(model.head, "link", None)) is not None:
        gaps = gaps.clip(max=link().point_forecast_limit.item())
    predicted = aggregate_trajectories(gaps, trajectories.marks.reshape(shape))
    has_marks = bool(model.n_marks)
    observed = Continuation(
        events.gaps[held_out_indices], events.marks[held_out_indices] * has_marks
    )
    return compute_errors(predicted, observed, events.n_marks * has_marks)

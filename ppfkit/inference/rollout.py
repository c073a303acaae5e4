"""`sample_futures`: autoregressive sampling of trajectories that continue observed sequences."""

import itertools
import math
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ppfkit.data.events import Events, compute_offsets
from ppfkit.data.resolution import CELL_BOUNDARY_TOLERANCE
from ppfkit.models.base import Model, require_model
from ppfkit.models.chunking import iterate_chunks
from ppfkit.models.eval_mode import count_values_per_sample, use_eval_mode
from ppfkit.models.inputs.preprocessing import compute_gap_lower_bounds, match_resolution
from ppfkit.models.level import LevelPaths

from .decoding import Decoder, DecoderState, prefill_decoder, select_decoder
from .forecast_interval import (
    get_start_times,
    preprocess_events_and_horizon,
    round_to_resolution,
)

MAX_SAMPLED_EVENTS = 50_000_000  # over all trajectories of one call
_MAX_TRAJECTORY_LENGTH = 100_000  # applies when only the horizon ends a trajectory


def _roll_out(
    model: Model,
    decoder: Decoder,
    decoder_state: DecoderState,
    active_indices: Tensor,
    gap_lower_bounds: Tensor,
    boundary_times: Tensor,
    calendar_offset: float,
    level_paths: LevelPaths | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the indices, new times and new marks of the trajectories still active at each step."""
    times, first_times, end_times = boundary_times
    end_times = end_times + CELL_BOUNDARY_TOLERANCE * (model.resolution or 0)
    mean_gap = 1 / model.inverse_time_scales[0]
    elapsed: Tensor | None = gap_lower_bounds if gap_lower_bounds.any() else None
    while len(active_indices):
        states = decoder.compute_states(decoder_state, calendar_offset + times)
        if level_paths is None:
            gaps, marks = model.sample_next_event(states, elapsed)
        else:
            # A gap has one hazard factor: the mean level over the time that it is likely to last.
            starts = times if elapsed is None else times + elapsed
            ends = end_times.minimum(starts + (starts - times).maximum(mean_gap))
            levels = level_paths.compute_means(active_indices, starts, ends)
            gaps, marks = model.sample_scaled_event(states, elapsed, levels)
        elapsed = None  # Only the first gap is left-truncated.
        gaps = round_to_resolution(gaps, model.resolution)
        times = times + gaps
        if not (is_active := (times <= end_times) & times.isfinite()).all():
            rows = is_active.nonzero()[:, 0]
            active_indices, times, first_times, end_times, gaps, marks = (
                tensor[rows]
                for tensor in (active_indices, times, first_times, end_times, gaps, marks)
            )
            decoder_state = tuple(tensor[rows] for tensor in decoder_state)
        yield active_indices, times, marks
        if len(active_indices):
            event = gaps, times - first_times, marks, calendar_offset + first_times
            decoder_state = decoder.advance(decoder_state, event)


def _roll_out_in_chunks(
    model: Model,
    events: Events,
    trajectories_per_sequence: int,
    max_steps: int | None,
    gap_lower_bounds: Tensor,
    boundary_times: Tensor,
    level_paths: LevelPaths | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Sample all trajectories, in chunks that bound the memory use.

    Args:
        model: The model, in evaluation mode.
        events: The preprocessed sequences to continue.
        trajectories_per_sequence: The number of independent continuations of each sequence.
        max_steps: The maximum number of events in a trajectory, or None for no limit.
        gap_lower_bounds: [sequence], the left truncation of the first sampled gap.
        boundary_times: [3, sequence], the times of the last event, of the sequence's beginning
            and of the horizon's end.
        level_paths: The paths of the calendar level, if the model has one.

    Yields:
        For each step of each chunk: the indices of the active trajectories, their new event times
        and their new marks.

    Raises:
        ValueError: If `max_steps` is None and a trajectory exceeds `_MAX_TRAJECTORY_LENGTH`.
    """
    decoder = select_decoder(model)
    values_per_trajectory = count_values_per_sample(model) + decoder.values_per_trajectory
    if not len(events):
        return
    for sequence_chunk in iterate_chunks(len(events), values_per_trajectory, model.device):
        decoder_state = prefill_decoder(decoder, model, events[sequence_chunk])
        trajectory_count = len(decoder_state[0]) * trajectories_per_sequence
        local_indices = torch.arange(trajectory_count, device=model.device)
        for chunk in iterate_chunks(trajectory_count, values_per_trajectory, model.device):
            global_indices = local_indices[chunk] + sequence_chunk.start * trajectories_per_sequence
            rows = local_indices[chunk] // trajectories_per_sequence
            steps = _roll_out(
                model,
                decoder,
                tuple(tensor[rows] for tensor in decoder_state),
                global_indices,
                gap_lower_bounds[sequence_chunk][rows],
                boundary_times[:, sequence_chunk][:, rows],
                events.calendar_offset,
                level_paths,
            )
            for step, (indices, times, marks) in enumerate(itertools.islice(steps, max_steps)):
                if max_steps is None and step > _MAX_TRAJECTORY_LENGTH:
                    raise ValueError(
                        f"a trajectory has over {_MAX_TRAJECTORY_LENGTH:,} events within the "
                        "horizon; shorten horizon (--horizon) or set n_events (--events)"
                    )
                yield indices, times, marks


def _validate_rollout_size(
    sequence_count: int, n_futures: int, n_events: int | None, horizon: Any
) -> None:
    if n_events is None and horizon is None:
        raise ValueError(
            "sampling requires a stopping condition: pass n_events (--events), "
            "horizon (--horizon) or both"
        )
    if n_futures < 1:
        raise ValueError(f"n_futures (--futures) must be positive, not {n_futures}")
    if (n_events or 0) < 0:
        raise ValueError(f"n_events (--events) must be non-negative, not {n_events}")
    # With a horizon the lengths are not known in advance, so each trajectory counts as one event.
    event_count = sequence_count * n_futures * (1 if horizon is not None else n_events or 0)
    if event_count > MAX_SAMPLED_EVENTS:
        raise ValueError(
            f"{sequence_count:,} sequences with n_futures={n_futures} and n_events={n_events} "
            f"exceed the limit of {MAX_SAMPLED_EVENTS:,} sampled events; request fewer per call"
        )


def sample_futures(
    model: Model,
    events: Events,
    n_futures: int = 1,
    *,
    n_events: int | None = None,
    horizon: Any = None,
    now: Any = None,
    seed: int = 0,
    progress: bool = True,
) -> Events:
    """Sample trajectories (futures) that continue each sequence.

    Each event is drawn from the model given the observed history and the events sampled before
    it. The first gap is left-truncated: it is conditioned on no event up to `now`. Gaps are
    rounded to the model's resolution, if it has one. A trajectory ends after `n_events` events, at
    `horizon` after `now`, or when a model with a cure fraction draws that no further event
    occurs. The run time is linear in the length of the trajectories.

    With a trained `PPF`, trajectory k of every sequence shares one sampled path of the calendar
    level, which multiplies the intensity. So sums over the sequences, for each k, are samples of
    the total that include the uncertainty of the common rate.

    To start inside the sequences, pass `events.first(count)` or `events.until(moment)`.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences.
        n_futures: The number of independent trajectories per sequence.
        n_events: The maximum number of events in a trajectory.
        horizon: The duration to sample after `now`: a number in the unit of `events`, or a string
            with a unit such as "90d". At least one of `n_events` and `horizon` is required.
        now: The time up to which no further event has occurred: a number in the model's time unit
            or a date, or one per sequence. The default is the end of the observation window where
            that is known, and otherwise the time of the last event.
        seed: The random seed. The global random state is left unchanged.
        progress: Whether to show a progress bar once the call has run for a second.

    Returns:
        `len(events) * n_futures` sequences that hold only the sampled events, with times in the
        model's unit. Those of sequence i start at index `i * n_futures` and have its id, so
        `lengths.reshape(-1, n_futures)` holds the sampled counts. Each window starts at `now` and
        ends at the horizon. Its end is NaN without a horizon, or if `n_events` was reached.

    Raises:
        TypeError: If `model` is not a `Model`, or `events` is not an `Events`.
        ValueError: If neither `n_events` nor `horizon` is passed, `n_futures` is not positive,
            `n_events` is negative, `horizon` is shorter than the model's resolution, or `now`
            precedes a sequence's last event. Also if the result would exceed 50 million events
            or, without `n_events`, 100,000 events in one trajectory.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> futures = ppfkit.sample_futures(model, events, 20, horizon=1.0, progress=False)
        >>> counts = futures.lengths.reshape(-1, 20)  # [sequence, trajectory]
        >>> counts.shape, round(counts.mean())  # the true process has 2 events per unit of time
        ((30, 20), 2)
        >>> bool(10 < futures.times.min() and futures.times.max() <= 11)
        True
    """
    _validate_rollout_size(len(events), n_futures, n_events, horizon)
    model = match_resolution(require_model(model), events).copy_for_forecast()
    events, duration = preprocess_events_and_horizon(model, events, horizon)
    if 0 < duration < (1 - CELL_BOUNDARY_TOLERANCE) * (model.resolution or 0):
        raise ValueError(
            f"the horizon of {duration:g} is shorter than the model's resolution of "
            f"{model.resolution:g}, so no sampled time can fall inside it. For the probability of "
            "an event within it, use forecast (without --futures)."
        )
    last_times, start_times = events.last_times, get_start_times(events, now)
    gap_lower_bounds = compute_gap_lower_bounds(model, last_times, start_times)
    start_times = np.fmax(start_times, last_times)
    end_times = start_times + (math.inf if horizon is None else duration)
    boundary_times = torch.from_numpy(np.stack([last_times, events.first_times, end_times]))
    boundary_times = boundary_times.to(model.device)

    # Growable arrays, because a list of each step's small tensors would fragment the heap: they
    # would be allocated between the large temporary tensors, whose memory could not be reused.
    buffers: list[array[Any]] = [array("q"), array("d"), array("q")]
    level_paths = model.calendar_level and model.calendar_level.build_paths(
        start_times, events.calendar_offset, model.device, n_futures, seed
    )
    steps = _roll_out_in_chunks(
        model, events, n_futures, n_events, gap_lower_bounds, boundary_times, level_paths
    )
    with use_eval_mode(model, seed), tqdm(disable=not progress, delay=1, unit="event") as bar:
        for step in steps:
            for buffer, values in zip(buffers, step, strict=True):
                buffer.frombytes(values.cpu().numpy().astype(buffer.typecode, copy=False).tobytes())
            bar.update(len(step[0]))
            if len(buffers[0]) > MAX_SAMPLED_EVENTS:
                raise ValueError(
                    f"over {MAX_SAMPLED_EVENTS:,} sampled events fall within horizon={horizon}; "
                    "shorten horizon (--horizon) or set n_events (--events)"
                )

    trajectory_indices, times, marks = map(np.asarray, buffers)
    order = np.argsort(trajectory_indices, kind="stable")
    lengths = np.bincount(trajectory_indices, minlength=len(events) * n_futures)
    window_ends = np.where(lengths == n_events, np.nan, np.repeat(end_times, n_futures))
    return Events.from_arrays(
        times[order],
        compute_offsets(lengths),
        marks=marks[order],
        ids=np.repeat(events.ids, n_futures),
        starts=np.repeat(start_times, n_futures),
        ends=np.where(np.isinf(window_ends), np.nan, window_ends),
        mark_names=model.mark_names,
        time_unit=events.time_unit,
        origin=events.origin,
        epoch=events.epoch,
        stated_resolution=events.stated_resolution,
    )

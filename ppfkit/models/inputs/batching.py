"""Division of sequences into overlapping chunks of bounded length, and padded batches of chunks.

Step p of a sequence predicts its event p from the events before it. The final step, after the last
event, predicts the future. It has a right-censored likelihood term if the window's end is known.

A step at or beyond SEQUENCE_CHUNK_SIZE is conditioned on the latest CHUNK_OVERLAP to
SEQUENCE_CHUNK_SIZE events. That context is the same in training, evaluation and forecasting.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events, concatenate_ranges

from .summaries import count_decayed_prefixes

SEQUENCE_CHUNK_SIZE = 256
CHUNK_OVERLAP = 64
CHUNK_STRIDE = SEQUENCE_CHUNK_SIZE - CHUNK_OVERLAP
MAX_STEPS_PER_BATCH = 8192
_BATCHES_PER_POOL = 8  # The chunks of this many training batches are sorted by length together.


class Batch(NamedTuple):
    """Chunks of sequences, padded at the end with arbitrary values. Times are float64.

    A chunk has one step more than it has events. Step indices refer to the flattened
    [chunk, event + 1] array.

    Attributes:
        gaps: [chunk, event], the inter-event times. NaN for a first event with no window start.
        elapsed: [chunk, event], the time from the beginning of the sequence to each event.
        marks: [chunk, event], the mark indices.
        began: [chunk, 1], the calendar time from which `elapsed` is measured.
        event_steps: The indices of the steps that predict a scored event.
        final_steps: The indices of the steps after a sequence's last event.
        censored_durations: For each final step, the time from the last event to the window's end.
        event_indices: For each event step, the index of its event in the `Events`.
        sequence_indices: For each final step, the index of its sequence in the `Events`.
        count_earlier_events: Maps decay rates [rate] to the decayed counts [chunk, rate] of the
            events before each chunk.
    """

    gaps: Tensor
    elapsed: Tensor
    marks: Tensor
    began: Tensor
    event_steps: Tensor
    final_steps: Tensor
    censored_durations: Tensor
    event_indices: np.ndarray
    sequence_indices: np.ndarray
    count_earlier_events: Callable[[Tensor], Tensor]

    @property
    def times(self) -> Tensor:
        """The calendar time of the event before each step, [chunk, step]."""
        return self.began + torch.nn.functional.pad(self.elapsed, (1, 0))

    def gather_events(self, padded: Tensor) -> Tensor:
        """Return the entries of `padded` [chunk, event] that `event_steps` predict."""
        return padded.flatten()[self.event_steps - self.event_steps // (padded.shape[1] + 1)]


class SequenceChunks:
    """The chunks that cover the scored steps of `events` or, with `future`, its final steps."""

    def __init__(self, events: Events, future: bool = False) -> None:
        self.events = events
        first_steps = events.lengths if future else events.first_scored_positions
        is_censored = ~np.isnan(events.ends - events.last_times)
        stop_steps = events.lengths + (future | is_censored)
        first_chunks, last_chunks = (
            np.maximum(steps - CHUNK_OVERLAP, 0) // CHUNK_STRIDE
            for steps in (first_steps, stop_steps - 1)
        )
        chunk_counts = np.where(stop_steps > first_steps, last_chunks - first_chunks + 1, 0)
        # For each chunk: its sequence, and the position in that sequence at which it starts.
        self._sequence_indices = sequences = np.repeat(np.arange(len(events)), chunk_counts)
        self._starts = starts = concatenate_ranges(first_chunks, chunk_counts) * CHUNK_STRIDE
        # Relative to the chunk's start: the range of its steps, and the number of its events.
        self._first_steps = np.maximum(
            first_steps[sequences] - starts, CHUNK_OVERLAP * (starts > 0)
        )
        self._stop_steps = np.minimum(stop_steps[sequences] - starts, SEQUENCE_CHUNK_SIZE)
        self._lengths = np.minimum(events.lengths[sequences] - starts, self._stop_steps)
        self._earlier_counts: dict[tuple[float, ...], np.ndarray] = {}  # by decay rates

    def __len__(self) -> int:
        return len(self._sequence_indices)

    def group_by_length(self, max_steps: int = MAX_STEPS_PER_BATCH) -> list[np.ndarray]:
        """Return groups of chunk indices, longest first, of about `max_steps` padded steps each."""
        order = np.argsort(-self._stop_steps, kind="stable")
        groups, start = [], 0
        while start < len(order):
            group_size = max(1, max_steps // self._stop_steps[order[start]])
            groups.append(order[start : start + group_size])
            start += len(groups[-1])
        return groups

    def group_randomly(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return shuffled groups of at most `batch_size` chunk indices.

        Sorting by length within random pools reduces padding, but keeps the groups varied.
        """
        order = rng.permutation(len(self))
        pool_indices = np.arange(len(self)) // (_BATCHES_PER_POOL * batch_size)
        order = order[np.lexsort((self._stop_steps[order], pool_indices))]
        groups = np.array_split(order, -(-len(self) // batch_size))
        return [groups[i] for i in rng.permutation(len(groups))]

    def _count_earlier_events(self, chunk_indices: np.ndarray, decay_rates: Tensor) -> Tensor:
        if not (len(decay_rates) and self._starts[chunk_indices].any()):
            return decay_rates.new_zeros(len(chunk_indices), len(decay_rates))
        if (key := tuple(decay_rates.tolist())) not in self._earlier_counts:
            counts, is_later = np.zeros((len(self), len(key))), self._starts > 0
            counts[is_later] = count_decayed_prefixes(
                self.events, self._sequence_indices[is_later], self._starts[is_later], np.array(key)
            )
            self._earlier_counts[key] = counts
        return torch.from_numpy(self._earlier_counts[key][chunk_indices]).to(decay_rates.device)

    def build_batch(self, chunk_indices: np.ndarray, device: torch.device) -> Batch:
        events, sequences = self.events, self._sequence_indices[chunk_indices]
        lengths, first_steps = self._lengths[chunk_indices], self._first_steps[chunk_indices]
        event_offsets = events.offsets[sequences] + self._starts[chunk_indices]

        mask = np.arange(max(lengths.max(initial=0), 1)) < lengths[:, None]
        indices = concatenate_ranges(event_offsets, lengths)
        gaps, elapsed, marks = *np.zeros((2, *mask.shape)), np.zeros(mask.shape, np.int64)
        gaps[mask], marks[mask] = events.gaps[indices], events.marks[indices]
        elapsed[mask] = events.times[indices] - np.repeat(events.first_times[sequences], lengths)

        step_offsets = np.arange(len(chunk_indices)) * (mask.shape[1] + 1)
        has_final_step = self._stop_steps[chunk_indices] > lengths
        final_sequences = sequences[has_final_step]
        arrays = (
            gaps,
            elapsed,
            marks,
            events.calendar_offset + events.first_times[sequences, None],
            concatenate_ranges(step_offsets + first_steps, lengths - first_steps),
            (step_offsets + lengths)[has_final_step],
            events.ends[final_sequences] - events.last_times[final_sequences],
        )
        return Batch._make(
            [
                *(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays),
                concatenate_ranges(event_offsets + first_steps, lengths - first_steps),
                final_sequences,
                functools.partial(self._count_earlier_events, chunk_indices),
            ]
        )

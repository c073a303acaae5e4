"""Autoregressive decoding: updates a model's state along a trajectory, one event at a time."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppfkit.data.events import Events
from ppfkit.models.base import Model
from ppfkit.models.dummy import (
    LONG_SEQUENCE_LENGTH,
    are_close,
    build_single_batch,
    make_dummy_events,
)
from ppfkit.models.encoders import ENCODERS, Encoder
from ppfkit.models.eval_mode import iterate_batches
from ppfkit.models.inputs.batching import CHUNK_STRIDE, SEQUENCE_CHUNK_SIZE, Batch, SequenceChunks
from ppfkit.models.inputs.features import embed_batch
from ppfkit.models.inputs.summaries import accumulate_decayed_counts
from ppfkit.utils import torch_compat
from ppfkit.utils.warnings import warn

DecoderState = tuple[Tensor, ...]  # Each tensor has one row per trajectory.
EventInputs = tuple[Tensor, Tensor, Tensor, Tensor]  # `Model.embed`'s arguments, each [trajectory]


class Decoder(Protocol):
    """A strategy for keeping the history of each trajectory between sampled events."""

    values_per_trajectory: int  # approximate tensor elements, used to size chunks of trajectories

    def prefill(self, batch: Batch, lengths: Tensor) -> DecoderState:
        """Return the decoder state after the first `lengths` events of each row of `batch`."""

    def compute_states(self, decoder_state: DecoderState, times: Tensor) -> Tensor:
        """Return the model's states [trajectory, state], given the last events' calendar times."""

    def advance(self, decoder_state: DecoderState, event: EventInputs) -> DecoderState:
        """Return the decoder state after appending one event to each trajectory."""


class IncrementalDecoder:
    """Caches the encoder's output and memory, so that each event costs one `Encoder.step`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        encoder = model.encoder
        output, memory = encoder.step(model.inverse_time_scales.new_zeros(1, encoder.inputs), None)
        if not isinstance(memory, tuple) or any(len(tensor) != 1 for tensor in memory):
            raise ValueError(
                f"the memory that {type(encoder).__name__}.step returns must be a tuple of "
                "tensors, each with one row per sequence"
            )
        self.values_per_trajectory = sum(tensor.numel() for tensor in memory) - output.numel()

    def prefill(self, batch: Batch, lengths: Tensor) -> DecoderState:
        model = self.model
        inputs = model.encoder_input_projection(embed_batch(model.embed, batch))
        # Position 0 is the empty history.
        output, memory = model.encoder.after(inputs, lengths + 1)
        steps = torch.arange(len(lengths), device=lengths.device), lengths
        counts = model.compute_decayed_counts(batch)[steps]
        elapsed = pad(batch.elapsed, (1, 0))[steps]
        return model.add_summaries(output, counts, elapsed), counts, *memory

    def compute_states(self, decoder_state: DecoderState, times: Tensor) -> Tensor:
        return self.model.state_at(decoder_state[0], times)

    def advance(self, decoder_state: DecoderState, event: EventInputs) -> DecoderState:
        model = self.model
        features = model.embed(*(column[:, None] for column in event))[:, 0]
        output, memory = model.encoder.step(
            model.encoder_input_projection(features), decoder_state[2:]
        )
        gaps, elapsed = event[:2]
        counts = decoder_state[1] * torch.outer(gaps, -model.summary_decay_rates).exp_() + 1
        return model.add_summaries(output, counts, elapsed), counts, *memory


class RecomputingDecoder:
    """Stores the events of the latest sequence chunk, and encodes them all again at each step."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.values_per_trajectory = SEQUENCE_CHUNK_SIZE * model.hidden

    def prefill(self, batch: Batch, lengths: Tensor) -> DecoderState:
        columns = batch.gaps, batch.elapsed, batch.marks
        padded = (pad(column, (0, SEQUENCE_CHUNK_SIZE - column.shape[1])) for column in columns)
        return (
            lengths,
            batch.began,
            batch.count_earlier_events(self.model.summary_decay_rates),
            *padded,
        )

    def compute_states(self, decoder_state: DecoderState, times: Tensor) -> Tensor:
        lengths, first_times, earlier_counts, *columns = decoder_state
        width, rows = max(int(lengths.max()), 1), torch.arange(len(lengths), device=times.device)
        gaps, elapsed, marks = (column[:, :width] for column in columns)
        final_steps, no_indices = rows * (width + 1) + lengths, np.empty(0, np.int64)
        batch = Batch(
            gaps,
            elapsed,
            marks,
            began=first_times,
            event_steps=rows[:0],
            final_steps=final_steps,
            censored_durations=0 * times,
            event_indices=no_indices,
            sequence_indices=no_indices,
            count_earlier_events=lambda _: earlier_counts,
        )
        return self.model.states(batch)[final_steps]

    def advance(self, decoder_state: DecoderState, event: EventInputs) -> DecoderState:
        lengths, first_times, earlier_counts, *columns = decoder_state
        # A full chunk shifts by one stride, which gives the context that `SequenceChunks` would.
        is_full = lengths == SEQUENCE_CHUNK_SIZE - 1
        dropped_gaps, decay_rates = (
            columns[0][is_full, :CHUNK_STRIDE],
            self.model.summary_decay_rates,
        )
        counts = accumulate_decayed_counts(earlier_counts[is_full], dropped_gaps, decay_rates)
        earlier_counts = earlier_counts.index_put((is_full,), counts[:, -1].double())
        for i, new_values in enumerate(event[:3]):
            column = columns[i].scatter(1, lengths[:, None], new_values[:, None])
            columns[i] = column.roll(-CHUNK_STRIDE, 1).where(is_full[:, None], column)
        return lengths + 1 - CHUNK_STRIDE * is_full, first_times, earlier_counts, *columns


def _is_step_consistent(model: Model) -> bool:
    """Check on dummy events that `Encoder.step` reproduces the states of the forward pass."""
    batch = build_single_batch(model, make_dummy_events(model, [LONG_SEQUENCE_LENGTH] * 2))
    decoder, prefix_length = IncrementalDecoder(model), LONG_SEQUENCE_LENGTH // 2
    columns = batch.gaps, batch.elapsed, batch.marks, batch.began.expand_as(batch.gaps)
    decoder_state = decoder.prefill(batch, batch.marks.new_full((2,), prefix_length))
    for position in range(prefix_length, LONG_SEQUENCE_LENGTH):
        gaps, elapsed, marks, first_times = (column[:, position] for column in columns)
        decoder_state = decoder.advance(decoder_state, (gaps, elapsed, marks, first_times))
    actual = decoder.compute_states(decoder_state, first_times + elapsed)
    return are_close(actual, model.states(batch)[batch.final_steps])


def select_decoder(model: Model) -> Decoder:
    """Return an incremental decoder if it reproduces `model.states`, or else a recomputing one."""
    encoder = model.encoder
    overrides_states = getattr(model.states, "__func__", None) is not Model.states
    if overrides_states or type(encoder).step is Encoder.step:
        return RecomputingDecoder(model)
    is_unmodified_built_in = (
        type(encoder) in ENCODERS.values()
        and not torch_compat.has_hooks_or_override(encoder)
        and not torch_compat.get_forward_pre_hooks(encoder)
    )
    if is_unmodified_built_in or _is_step_consistent(model):
        return IncrementalDecoder(model)
    warn(
        f"{type(encoder).__name__}.step disagrees with its forward, so sampling falls back to "
        "calling forward on the history at each step, which is slower."
    )
    return RecomputingDecoder(model)


def prefill_decoder(decoder: Decoder, model: Model, events: Events) -> DecoderState:
    """Return the decoder state after each sequence's last event, in the order of `events`."""
    batch_states, sequence_indices = [], []
    for batch in iterate_batches(model, SequenceChunks(events, future=True), progress=False):
        lengths = batch.final_steps % (batch.gaps.shape[1] + 1)
        batch_states.append(decoder.prefill(batch, lengths))
        sequence_indices.append(batch.sequence_indices)
    order = torch.from_numpy(np.argsort(np.concatenate(sequence_indices))).to(model.device)
    return tuple(torch.cat(tensors)[order] for tensors in zip(*batch_states, strict=True))

"""Synthetic events on which a model's consistency is checked before training, saving or use."""

import numpy as np
import torch

from ppfkit.data.events import Events, compute_offsets

from .base import Model
from .inputs.batching import Batch, SequenceChunks

LONG_SEQUENCE_LENGTH = 80  # More events than the attention window of a typical encoder.
_TOLERANCE = 1e-3  # Relative and absolute. It allows for float32, and for TF32 on a GPU.


def make_dummy_events(model: Model, lengths: list[int]) -> Events:
    """Return right-censored sequences with the model's marks, resolution and mean gap."""
    rng, offsets = np.random.default_rng(0), compute_offsets(lengths)
    mean_gap, resolution = 1 / float(model.inverse_time_scales[0]), model.resolution or 0.0
    gaps = mean_gap * rng.uniform(0.1, 2, offsets[-1])
    times = np.cumsum(np.ceil(gaps / resolution) * resolution if resolution else gaps)
    return Events.from_arrays(
        times,
        offsets,
        marks=rng.integers(max(model.n_marks, 1), size=len(times)),
        ends=times[offsets[1:] - 1] + mean_gap,
        mark_names=model.mark_names,
        stated_resolution=resolution,
    )


def build_single_batch(model: Model, events: Events) -> Batch:
    """Return all of `events` as one batch. Each sequence must fit in one chunk."""
    return SequenceChunks(events).build_batch(np.arange(len(events)), model.device)


def are_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(
        actual.cpu(), expected.cpu(), _TOLERANCE, _TOLERANCE
    )

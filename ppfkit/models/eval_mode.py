"""Reproducible evaluation of a model, in batches and chunks of bounded memory."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from .base import Model
from .chunking import iterate_chunks
from .inputs.batching import MAX_STEPS_PER_BATCH, Batch, SequenceChunks

_MAX_VALUES_PER_BATCH = 1 << 22
_VALUES_PER_LATENT_SAMPLE = 8


@contextlib.contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def use_eval_mode(model: Model, seed: int) -> Iterator[None]:
    """Put `model` in evaluation mode, seeded and without gradients. Restore its mode on exit."""
    was_training = model.training
    try:
        with use_seed(seed, model.device), torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)


def iterate_batches(
    model: Model, chunks: SequenceChunks, progress: bool, samples: int = 0
) -> Iterator[Batch]:
    """Yield batches that cover `chunks`. The progress bar appears only after one second."""
    max_steps = _MAX_VALUES_PER_BATCH // max(
        _MAX_VALUES_PER_BATCH // MAX_STEPS_PER_BATCH,
        model.n_marks,
        samples * _VALUES_PER_LATENT_SAMPLE * model.is_variational,
    )
    groups = chunks.group_by_length(max_steps)
    for chunk_indices in tqdm(groups, disable=not progress, delay=1, unit="batch"):
        yield chunks.build_batch(chunk_indices, model.device)


def iterate_step_chunks(
    model: Model, step_count: int, samples: int, min_values_per_step: int = 0
) -> Iterator[slice]:
    """Return slices of the steps that are small enough for `model.predict(states, samples)`."""
    values_per_step = max(model.count_values_per_step(samples), min_values_per_step)
    return iterate_chunks(step_count, values_per_step, model.device)


def count_values_per_sample(model: Model) -> int:
    """Estimate the size of the largest tensor that `model.sample_next_event` needs for one state.

    This is for `elapsed=None`. With an elapsed time, that method bounds its memory itself.
    """
    return model.count_values_per_step(1) if model.is_variational else model.hidden + model.n_marks


def make_blank_states(model: Model, step_count: int) -> Tensor:
    """Return the states [step, state] of all-zero encoder outputs, as a buffer or dummy input."""
    outputs = model.inverse_time_scales.new_zeros(step_count, model.hidden)
    return model.state_at(outputs, outputs[:, 0])

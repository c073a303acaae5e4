"""Log-likelihoods of individual events and of the right-censored intervals that end sequences."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events
from ppfkit.distributions.gap.continuous import compute_gap_log_likelihood
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import iterate_batches, iterate_step_chunks, use_eval_mode, use_seed
from ppfkit.models.inputs.batching import Batch, SequenceChunks
from ppfkit.models.inputs.preprocessing import is_new_mark, preprocess_events

DEFAULT_SAMPLE_COUNT = 1500


class LogLikelihoods(NamedTuple):
    """The terms of a data set's log-likelihood, in nats.

    Attributes:
        events: The preprocessed events, in the model's unit and with its mark indices.
        joint: [event], of the gap and the mark. NaN for an event that only conditions later ones.
        time: [event], of the gap alone, marginalized over the marks.
        survival: [sequence], of the right-censored interval. Zero where the end is unknown.
    """

    events: Events
    joint: np.ndarray
    time: np.ndarray
    survival: np.ndarray

    def sum_per_sequence(self, event_values: np.ndarray) -> np.ndarray:
        """Sum `event_values` [event] over each sequence's scored events."""
        events, scored = self.events, self.events.scored
        return np.bincount(events.sequence_indices[scored], event_values[scored], len(events))


def _compute_marginal_gap_log_likelihoods(
    model: Model, batch: Batch, states: Tensor, sample_count: int
) -> Tensor:
    """Marginalize over the marks, so that the result does not depend on the observed mark."""
    states, gaps = states[batch.event_steps], batch.gather_events(batch.gaps)
    return torch.cat(
        [
            compute_gap_log_likelihood(
                model.predict_gap(states[chunk], sample_count), gaps[chunk], model.resolution
            )
            for chunk in iterate_step_chunks(model, len(gaps), sample_count)
        ]
    )


def compute_log_likelihoods(
    model: Model,
    events: Events,
    sample_count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    progress: bool = True,
    include_marginal_time: bool = True,
) -> LogLikelihoods:
    """Compute the log-likelihood of each scored event and each right-censored interval.

    With many marks, the marginal `time` term dominates the cost. `include_marginal_time=False`
    leaves it NaN, unless it is needed: an event with a new mark is scored by its time alone.
    """
    if sample_count < 1:
        raise ValueError(f"samples must be positive, not {sample_count}")
    events = preprocess_events(require_model(model), events)
    if not model.resolution and len(tie_indices := np.flatnonzero(events.gaps == 0)):
        raise ValueError(
            f"sequence {events.ids[events.sequence_indices[tie_indices[0]]]} has tied times, but "
            "the model was trained on continuous times. Set model.resolution (--resolution) to "
            "the rounding step."
        )
    joint, time = np.full((2, len(events.times)), np.nan)
    survival, has_new_mark = np.zeros(len(events)), is_new_mark(model, events)
    include_marginal_time = include_marginal_time or bool(has_new_mark.any())
    with use_eval_mode(model, seed):
        batches = iterate_batches(model, SequenceChunks(events), progress, sample_count)
        for batch_number, batch in enumerate(batches, 1):
            states = model.states(batch)
            clamped_batch = batch._replace(marks=batch.marks.clamp(max=max(model.n_marks - 1, 0)))
            joint[batch.event_indices], survival[batch.sequence_indices] = (
                term.cpu().numpy()
                for term in model.compute_log_likelihoods(clamped_batch, states, sample_count)
            )
            if model.n_marks and include_marginal_time:
                # A separate random stream keeps `joint` independent of `include_marginal_time`.
                with use_seed(seed + batch_number, model.device):
                    term = _compute_marginal_gap_log_likelihoods(model, batch, states, sample_count)
                    time[batch.event_indices] = term.cpu().numpy()
    joint[has_new_mark] = time[has_new_mark]
    return LogLikelihoods(events, joint, time if model.n_marks else joint, survival)

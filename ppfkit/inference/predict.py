"""`predict`: a model's predictive distribution for each event."""

import copy
import functools

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events
from ppfkit.distributions.gap.continuous import GapDistribution, Value, as_device_tensor
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import (
    iterate_batches,
    iterate_step_chunks,
    make_blank_states,
    use_eval_mode,
)
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import match_resolution, preprocess_events
from ppfkit.models.next_event import PRIOR_SAMPLE_COUNT, NextEventDistribution

MAX_PREDICTED_VALUES = 500_000_000  # 2 GB in float32, of which up to three copies exist at once


class Predictions:
    """A batch of one-step-ahead predictive distributions, with the events that were observed.

    `predict` creates it. Each row is the joint distribution of one event's gap (inter-event time)
    and mark, given the events before it. `len()` is the number of rows. Times are in the model's
    unit, and tensors are on the model's device.

    Attributes:
        sequence: An integer array [row]: the index of the row's sequence in the events.
        position: An integer array [row]: the number of events of that sequence before the row's.
        gaps: A float64 tensor [row]: the observed gaps. They are NaN with `future=True`.
        marks: An int64 tensor [row]: the observed marks, as indices into `mark_names`. They are -1
            with `future=True`. A mark not seen in training has an index of `len(mark_names)` or
            more.
        mark_names: The model's mark labels, in the order of the mark axis. For a model without
            marks this is empty, and the mark axis has size 1.

    Examples:
        >>> import ppfkit
        >>> process = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]])
        >>> events = process.sample(30, t_end=8, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> new_events = ppfkit.read_events([[1.0, 1.5, 3.75]], marks=[[0, 1, 0]])
        >>> predictions = ppfkit.predict(model, new_events, progress=False)
        >>> predictions  # without a window start, the first event only conditions the others
        Predictions(2 rows, 2 marks)
        >>> predictions.position.tolist(), predictions.gaps.tolist(), predictions.marks.tolist()
        ([1, 2], [0.5, 2.25], [1, 0])
    """

    def __init__(
        self,
        model: Model,
        events: Events,
        event_indices: np.ndarray | None,
        next_event: NextEventDistribution,
    ) -> None:
        self._next_event, self._resolution = next_event, model.resolution
        self.mark_names = model.mark_names
        if event_indices is None:  # Each row follows a sequence's last event.
            self.sequence, self.position = np.arange(len(events)), events.lengths
            gaps, marks = np.full(len(events), np.nan), np.full(len(events), -1)
        else:
            self.sequence = events.sequence_indices[event_indices]
            self.position = event_indices - events.offsets[self.sequence]
            gaps, marks = events.gaps[event_indices], events.marks[event_indices].astype(np.int64)
        self.gaps = torch.from_numpy(gaps).to(model.device)
        self.marks = torch.from_numpy(marks).to(model.device)

    def __len__(self) -> int:
        return len(self.sequence)

    def __repr__(self) -> str:
        return f"Predictions({len(self)} rows, {len(self.mark_names)} marks)"

    def _to_tensor(self, durations: Value) -> Tensor:
        return as_device_tensor(durations, torch.float64, self.gaps.device)

    @functools.cached_property
    def gap(self) -> GapDistribution:
        """The distribution of the gap, marginalized over the marks, with batch shape [row].

        It includes the model's cure fraction, if there is one. `gap.finite` is conditional on an
        event occurring.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
            >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
            >>> predictions = ppfkit.predict(model, events, progress=False)
            >>> is_below_median = predictions.gaps < predictions.gap.icdf(0.5)
            >>> round(is_below_median.double().mean().item(), 1)
            0.5
        """
        return self._next_event.gap

    @property
    def mark_probabilities(self) -> Tensor:
        """The probability of each mark, given that an event occurs, with shape [row, mark].

        It is marginalized over the gap. `marks_given` conditions on the gap instead.

        Examples:
            >>> import ppfkit
            >>> process = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]])
            >>> events = process.sample(30, t_end=8, seed=0)
            >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
            >>> predictions = ppfkit.predict(model, events[:3], future=True, progress=False)
            >>> predictions.mark_probabilities.sum(1).round(decimals=4)
            tensor([1., 1., 1.])
        """
        return self._next_event.compute_mark_probabilities()

    def marks_given(self, gaps: Value) -> Tensor:
        """Compute the probability of each mark, conditional on the event's gap.

        With the joint density f of the gap g and the mark k,

            P(k | g) = f(g, k) / sum_j f(g, j).

        If the model has a resolution, f is the mean density over the gap's rounding interval.

        Args:
            gaps: Gaps in the model's unit: a number, or a tensor that broadcasts to [..., row].

        Returns:
            Probabilities [..., row, mark] that sum to 1 over the marks.

        Examples:
            >>> import ppfkit
            >>> process = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]])
            >>> events = process.sample(30, t_end=8, seed=0)
            >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
            >>> predictions = ppfkit.predict(model, events, progress=False)
            >>> predicted_marks = predictions.marks_given(predictions.gaps).argmax(1)
            >>> correct_count = (predicted_marks == predictions.marks).sum().item()
            >>> report = ppfkit.evaluate(model, events, samples=1, progress=False)
            >>> correct_count / len(predictions) == report["accuracy_given_time"]
            True
        """
        joint_log_likelihoods = self._next_event.compute_joint_log_likelihoods(
            self._to_tensor(gaps), self._resolution
        )
        return self._next_event.compute_mark_posterior(joint_log_likelihoods)

    def intensities(self, waits: Value) -> Tensor:
        """Compute each mark's conditional intensity at an elapsed time after the previous event.

        With the joint density f of the gap and the mark k, and the gap's survival function S,

            lambda_k(t) = f(t, k) / S(t).

        The sum over the marks is the hazard of `gap`.

        Args:
            waits: Elapsed times t in the model's unit: a number, or a tensor that broadcasts to
                [..., row]. Zero stands for the instant after the previous event.

        Returns:
            Intensities [..., row, mark], in events per unit of time.

        Examples:
            >>> import ppfkit, torch
            >>> process = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]])
            >>> events = process.sample(30, t_end=8, seed=0)
            >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
            >>> predictions = ppfkit.predict(model, events, future=True, progress=False)
            >>> elapsed = torch.tensor([[0.5], [1.0], [2.0]])
            >>> intensities = predictions.intensities(elapsed)
            >>> intensities.shape
            torch.Size([3, 30, 2])
            >>> hazards = predictions.gap.log_hazard(elapsed).exp()
            >>> torch.allclose(intensities.sum(-1), hazards, rtol=1e-3)
            True
        """
        return self._next_event.compute_intensities(self._to_tensor(waits))


def _validate_row_count(model: Model, row_count: int, sample_count: int) -> None:
    """Bound the memory use: a row holds a mixture for each mark or latent sample."""
    row = model.predict(make_blank_states(model, 1), sample_count)
    tensors = row.log_weights, row.branches.base.packed, row.branch_mark_log_probs
    values_per_row = sum(tensor.numel() for tensor in tensors if tensor is not None)
    max_row_count = MAX_PREDICTED_VALUES // values_per_row
    if row_count > max_row_count:
        raise ValueError(
            f"this model's predictions hold {values_per_row:,} values per row, so a call returns "
            f"at most {max_row_count:,} rows, not {row_count:,}. Pass fewer sequences per call, "
            "such as events[:100]."
        )


def predict(
    model: Model,
    events: Events,
    *,
    future: bool = False,
    samples: int = PRIOR_SAMPLE_COUNT,
    seed: int = 0,
    progress: bool = True,
) -> Predictions:
    """Compute the predictive distribution of each event, given the events before it.

    Use it for metrics and plots that `evaluate` does not provide. The result uses a frozen copy
    of the model, so it carries no gradient to the weights, and further training does not change it.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences.
        future: Whether to predict the event after each sequence's last, instead of the observed
            events. Its gap counts from the last event and is not conditioned on the time elapsed
            since then, as it is in `forecast`.
        samples: The number of latent samples from the prior that a VAE's prediction mixes.
        seed: The seed for those samples. Other models do not depend on it.
        progress: Whether to show a progress bar once the call has run for a second.

    Returns:
        One row per scored event, in the order of `events.scored`, or with `future` one row per
        sequence. A first event is scored only if its window's start is known.

    Raises:
        TypeError: If `model` is not a `Model`, or `events` is not an `Events`.
        ValueError: If `samples` is not positive, the times cannot be converted to the model's
            unit, or the result would hold over 500 million values. Each row holds a mixture for
            each mark or latent sample.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> predictions = ppfkit.predict(model, events, progress=False)
        >>> len(predictions) == len(events.scored)
        True
        >>> round(predictions.gap.mean.mean().item(), 1)  # the true mean gap is 1 / 2
        0.5
        >>> len(ppfkit.predict(model, events, future=True, progress=False))
        30
    """
    if samples < 1:
        raise ValueError(f"samples must be positive, not {samples}")
    # The distributions keep references to the head, so further training must not reach it.
    model = copy.deepcopy(match_resolution(require_model(model), events)).requires_grad_(False)
    events = preprocess_events(model, events)
    with use_eval_mode(model, seed):  # A separate block, because the check draws latent samples.
        _validate_row_count(model, len(events if future else events.scored), samples)
    with use_eval_mode(model, seed):
        if future:
            states = model.final_states(events)
        else:
            states = make_blank_states(model, len(events.times))
            for batch in iterate_batches(model, SequenceChunks(events), progress):
                states[batch.event_indices] = model.states(batch)[batch.event_steps]
            states = states[events.scored]
        distributions = [
            model.predict(states[chunk], samples)
            for chunk in iterate_step_chunks(model, len(states), samples)
        ]
    next_event = NextEventDistribution.concatenate(distributions)
    return Predictions(model, events, None if future else events.scored, next_event)

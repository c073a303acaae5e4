"""Checks, before training, that a model is causal, is consistent with itself and can be saved."""

import copy

import torch

from ppfkit.inference.decoding import prefill_decoder, select_decoder
from ppfkit.models.base import Model
from ppfkit.models.dummy import (
    LONG_SEQUENCE_LENGTH,
    are_close,
    build_single_batch,
    make_dummy_events,
)
from ppfkit.models.eval_mode import use_eval_mode
from ppfkit.models.serialization.config import MODELS
from ppfkit.models.serialization.files import describe_model

# Two lengths are consecutive, so that no block size of a blockwise encoder aligns with all three.
_PREFIX_LENGTHS = (5, 6, LONG_SEQUENCE_LENGTH - 1)
_WEIGHT_NOISE_SCALE = 0.1  # Weights are perturbed, since zero-initialized ones would hide a defect.


def _check_states(model: Model) -> str | None:
    events = make_dummy_events(model, [LONG_SEQUENCE_LENGTH] * 2)
    batch = build_single_batch(model, events)
    states, times, hidden = model.states(batch), batch.times.flatten(), model.hidden
    built_in_class = next((cls for cls in MODELS.values() if isinstance(model, cls)), type(model))
    expected = built_in_class.state_at(model, states.new_zeros(len(times), hidden), times)
    if states.shape != expected.shape or not are_close(states[:, hidden:], expected[:, hidden:]):
        return (
            f"its states must have hidden={hidden} columns, followed by the time column if it has "
            "a clock. An override of state_at should end in super().state_at"
        )
    for length in _PREFIX_LENGTHS:
        prefix_states = model.states(build_single_batch(model, events[0].first(length)))
        if not are_close(prefix_states, states[: length + 1]):
            return (
                "its states depend on later events or on other sequences, so its likelihood would "
                "be invalid. Make its encoder causal"
            )
    return None


def _check_predictions(model: Model) -> str | None:
    batch = build_single_batch(model, make_dummy_events(model, [min(_PREFIX_LENGTHS)]))
    states = model.states(batch)
    gaps, marks = batch.gather_events(batch.gaps), batch.gather_events(batch.marks)
    distribution = model.predict(states[batch.event_steps], 2)
    joint = distribution.compute_joint_log_likelihoods(gaps, model.resolution)
    mark_probabilities = distribution.compute_mark_posterior(joint).gather(1, marks[:, None])[:, 0]
    actual = model.compute_event_log_likelihoods(batch, states, 1)
    if model.is_variational or are_close(actual, joint.logsumexp(1) + mark_probabilities.log()):
        return None
    return (
        "its predict disagrees with its compute_event_log_likelihoods, so its forecasts would not "
        "follow the trained likelihood. Among the built-in models, only PPF lets the gap depend on "
        "the next mark"
    )


def _check_rollouts(model: Model) -> None:
    decoder, events = select_decoder(model), make_dummy_events(model, [2, 3, 1])
    decoder_state = prefill_decoder(decoder, model, events)
    times = torch.tensor(events.ends, device=model.device)
    for elapsed in times - times.min(), None:
        gaps, marks = model.sample_next_event(decoder.compute_states(decoder_state, times), elapsed)
        decoder_state = decoder.advance(decoder_state, (gaps.double(), times, marks, times))


# Each check raises, returns the description of a defect, or returns None.
_CHECKS = {"states": _check_states, "predictions": _check_predictions, "rollouts": _check_rollouts}


def validate_model(model: Model, will_be_saved: bool) -> None:
    """Run a perturbed copy of `model` on synthetic events. Raise `ValueError` if a check fails."""
    model, prefix = copy.deepcopy(model), f"this {type(model).__name__} cannot be trained"
    with use_eval_mode(model, 0):
        for parameter in model.parameters():
            std = _WEIGHT_NOISE_SCALE / parameter.shape[-1:].numel() ** 0.5
            parameter.add_(torch.randn_like(parameter), alpha=std)
        for subject, run_check in _CHECKS.items():
            try:
                defect = run_check(model)
            except (RuntimeError, LookupError, AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{prefix}: its {subject} fail with {error!r:.300}") from error
            if defect:
                raise ValueError(f"{prefix}: {defect}.")
    if will_be_saved:
        describe_model(model)

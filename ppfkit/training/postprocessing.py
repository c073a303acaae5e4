"""What follows the training of a `PPF`: ablations, a refit of the cure layer, and the level.

A network fits noise in an uninformative input, which distorts the far tail and accumulates along a
sampled trajectory. Early stopping also leaves a small cure fraction where the true one is zero, and
conditioning on a long elapsed time magnifies it.
"""

import copy
from collections.abc import Callable, Collection
from functools import partial

import torch

from ppfkit.data.events import Events
from ppfkit.distributions.cure import CureFraction
from ppfkit.distributions.heads import FlowHead
from ppfkit.models.base import Model
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.recurrent import PPF

from .level_fit import compute_level_gain, fit_level, has_calendar
from .trainer import compute_mean_log_likelihood

# In nats, summed over the validation split. Noise gains this much in under one fit in exp(2).
_MAX_LOG_LIKELIHOOD_LOSS = 2.0
_MIN_RECOVERED_FRACTION = 0.5
_MAX_SUBSAMPLE_EVENTS = 200_000
_MAX_REFIT_ITERATIONS = 100


def _build_subsample_chunks(train: Events) -> SequenceChunks:
    return SequenceChunks(train[:: len(train.times) // _MAX_SUBSAMPLE_EVENTS + 1])


def _can_level_replace_age(model: Model, train: Events) -> bool:
    """Return whether a free level in each calendar block recovers most of two ablations' losses.

    If it does for the age, the age stands for calendar time, as it can when all sequences start
    together. The level should then carry that effect, since it extrapolates a trend and the network
    does not. If it does for the history too, no strong feedback would amplify that extrapolation.
    """
    if not (model.inverse_time_scales[1] and has_calendar(train) and _can_ablate_history(model)):
        return False
    chunks, without_history = _build_subsample_chunks(train), copy.deepcopy(model)
    _ablate_history(without_history)
    log_likelihood = compute_mean_log_likelihood(model, chunks)
    level_gain = compute_level_gain(model, chunks.events)

    def is_loss_recovered(ablated: Model) -> bool:
        loss = log_likelihood - compute_mean_log_likelihood(ablated, chunks)
        recovered = compute_level_gain(ablated, chunks.events) - level_gain
        return recovered >= _MIN_RECOVERED_FRACTION * loss

    return is_loss_recovered(without_history) and is_loss_recovered(model.copy_for_forecast(True))


def _can_ablate_history(model: Model) -> bool:
    return isinstance(model.head, FlowHead) and model.head.link is not None


def _ablate_history(model: Model) -> None:
    assert isinstance(model.head, FlowHead)
    model.head.zero_history_weights()


@torch.no_grad()
def _compute_cure_inputs(model: Model, events: Events) -> list[torch.Tensor]:
    """Return the histories of the events and of the censored intervals, and the latter's terms."""
    chunks, results = _build_subsample_chunks(events), []
    for chunk_indices in chunks.group_by_length():
        batch = chunks.build_batch(chunk_indices, model.device)
        states = model.states(batch)
        histories = states[..., : model.hidden]
        log_survival = model.compute_censored_log_likelihoods(batch, states, 0)
        results.append((histories[batch.event_steps], histories[batch.final_steps], log_survival))
    return [torch.cat(tensors) for tensors in zip(*results, strict=True)]


def _refit_cure_layer(model: Model, train: Events, is_constant: bool) -> None:
    """Fit the cure layer alone to its MAP estimate, under a unit normal prior around its weights.

    With `is_constant`, only the bias is fitted, so every history has the same cure fraction.
    """
    layer = model.never
    assert layer is not None
    event_histories, censored_histories, uncured_log_survival = _compute_cure_inputs(model, train)
    if is_constant:
        torch.nn.init.zeros_(layer.weight)
    prior_mean = layer.weight.detach().clone()
    optimizer = torch.optim.LBFGS(
        [layer.bias] if is_constant else layer.parameters(),
        max_iter=_MAX_REFIT_ITERATIONS,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> torch.Tensor:
        layer.zero_grad()
        censored_cure = CureFraction(layer(censored_histories)[:, 0])
        censored_terms = censored_cure.compute_log_survival(uncured_log_survival)
        penalty = (layer.weight - prior_mean).square().sum() / 2
        event_terms = CureFraction(layer(event_histories)).log_uncured_probability
        loss = penalty - event_terms.sum() - censored_terms.sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)


def postprocess_model(
    model: PPF,
    events: Events,
    train: Events,
    validation_chunks: SequenceChunks,
    best_log_likelihood: float,
    allowed_ablations: Collection[str] | None,
) -> None:
    """Apply each change that keeps the validation log-likelihood near `best_log_likelihood`.

    Fine-tuning passes the model's earlier ablations as `allowed_ablations`, since a few validation
    sequences must not discard what the earlier data showed. None allows every change.
    """

    def is_allowed(name: str) -> bool:
        return allowed_ablations is None or name in allowed_ablations

    changes: list[Callable[[Model], None]] = []
    if is_allowed("history") and _can_ablate_history(model):
        changes.append(_ablate_history)
    if allowed_ablations is None and model.never is not None:
        changes.append(partial(_refit_cure_layer, train=train, is_constant=False))
        changes.append(partial(_refit_cure_layer, train=train, is_constant=True))
    event_count = len(validation_chunks.events.scored)
    for apply_change in changes:
        candidate = copy.deepcopy(model)
        apply_change(candidate)
        log_likelihood = compute_mean_log_likelihood(candidate, validation_chunks)
        if (best_log_likelihood - log_likelihood) * event_count < _MAX_LOG_LIKELIHOOD_LOSS:
            model.load_state_dict(candidate.state_dict())
            best_log_likelihood = max(best_log_likelihood, log_likelihood)
    model.extend_summary_range(events)
    has_fixed_age = is_allowed("age") and _can_level_replace_age(model, train)
    if isinstance(model.head, FlowHead):  # Another head's distributions may lack `icdf`.
        model.calendar_level = fit_level(model, events, has_fixed_age)

"""Terms of the log-likelihood that the models share.

A batch has two sets of terms: one for each scored event, and one for each right-censored interval
from a sequence's last event to its window's end. An uncured term is conditional on there being a
next event.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ppfkit.distributions.cure import CureFraction, CureLayer
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.distributions.gap.discretized import DiscretizedGapDistribution
from ppfkit.utils import torch_compat

from .inputs.batching import Batch
from .inputs.preprocessing import get_censoring_time

# The limit on censored intervals times marks squared: each has a row of logits for every mark.
_MAX_FUSED_LOGIT_COUNT = 1 << 17


def compute_cure_logits(cure_layer: CureLayer | None, states: Tensor) -> Tensor | None:
    """Return the logits [step, 1] of the cure fraction, or None if there is no cure layer."""
    return None if cure_layer is None else cure_layer(states[..., : cure_layer.in_features])


def apply_cure_fraction(
    cure_layer: CureLayer | None,
    batch: Batch,
    states: Tensor,
    event_terms: Tensor,
    censored_terms: Tensor,
) -> tuple[Tensor, Tensor]:
    """Convert both sets of uncured terms to those of the mixture cure model."""
    if (cure_logits := compute_cure_logits(cure_layer, states)) is None:
        return event_terms, censored_terms
    return (
        CureFraction(cure_logits[batch.event_steps, 0]).compute_log_likelihood(event_terms),
        CureFraction(cure_logits[batch.final_steps, 0]).compute_log_survival(censored_terms),
    )


def compute_mark_log_probs(
    mark_layer: Callable[[Tensor], Tensor] | None, features: Tensor
) -> Tensor:
    """Return [..., mark]. A model without a mark layer has a single mark, of probability one."""
    if mark_layer is None:
        return torch.zeros_like(features[..., :1])
    return mark_layer(features).log_softmax(-1)


def add_mark_log_likelihoods(
    gap_terms: Tensor, mark_layer: nn.Module | None, states: Tensor, hidden: int, marks: Tensor
) -> Tensor:
    """Return `gap_terms` plus the log-probabilities of `marks`, given `states[:, :hidden]`."""
    if mark_layer is None:
        return gap_terms
    logits = mark_layer(states[..., :hidden])
    return gap_terms - nn.functional.cross_entropy(logits, marks, reduction="none")


def compute_fused_log_likelihoods(
    gap_given: Callable[[Tensor, Tensor], GapDistribution],
    mark_layer: nn.Module | None,
    batch: Batch,
    states: Tensor,
    *,
    hidden: int,
    mark_count: int,
    resolution: float | None,
) -> tuple[Tensor, Tensor] | None:
    """Return both sets of uncured terms from one call of the head, or None if that does not apply.

    On a grid, an event is interval-censored to its cell and a right-censored gap lies in an
    unbounded interval, so every term is the probability of an interval.
    """
    censored_count = len(batch.censored_durations)
    is_small = 0 < censored_count * mark_count**2 <= _MAX_FUSED_LOGIT_COUNT
    # `are_cell_edges` reads tensor values, which requires eager mode and would synchronize a GPU.
    if not (resolution and is_small and torch_compat.is_eager_on_cpu(states)):
        return None

    # The next mark of a censored interval is unobserved, so each has a row for every mark.
    censoring_times = get_censoring_time(batch.censored_durations, resolution)
    censoring_times = censoring_times.repeat_interleave(mark_count)
    steps = torch.cat([batch.event_steps, batch.final_steps.repeat_interleave(mark_count)])
    censored_marks = torch.arange(mark_count, device=states.device).repeat(censored_count)
    marks = torch.cat([batch.gather_events(batch.marks), censored_marks])
    gaps, states = batch.gather_events(batch.gaps), states.index_select(0, steps)
    distribution = gap_given(states, marks)
    if not (
        isinstance(distribution, DiscretizedGapDistribution)
        and distribution.step == resolution
        and distribution.are_cell_edges(censoring_times)
    ):
        return None

    terms = distribution.continuous.log_interval_prob(
        torch.cat([gaps - resolution / 2, censoring_times]),
        nn.functional.pad(gaps + resolution / 2, (0, len(censoring_times)), value=math.inf),
    )
    terms = add_mark_log_likelihoods(terms, mark_layer, states, hidden, marks)
    event_terms, censored_terms = terms.split([len(gaps), len(censoring_times)])
    return event_terms - math.log(resolution), censored_terms.view(-1, mark_count).logsumexp(1)

"""`score`: ranks sequences by an anomaly score, or events by their log-likelihood.

The mean log-likelihood is a poor anomaly score for sequences: its variance depends on the length,
and a burst of short gaps raises it. The score here uses the time-rescaling theorem instead: under
the model, the cumulative hazard of each gap is a unit exponential. Several tests check a sequence
against that null hypothesis, and each returns minus the log of a bound on its p-value, in nats.
"""

import math

import numpy as np
import polars as pl
import torch

from ppfkit.data.events import Events
from ppfkit.data.io.write import build_event_table
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import iterate_batches, iterate_step_chunks, use_eval_mode
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import (
    apply_stored_options,
    count_new_marks,
    is_new_mark,
    match_resolution,
)
from ppfkit.models.next_event import PRIOR_SAMPLE_COUNT

from .likelihood import DEFAULT_SAMPLE_COUNT, LogLikelihoods, compute_log_likelihoods

_MIN_RESIDUAL = 1e-7  # float32's rounding error in a survival probability near 1
_RELATIVE_LOG_RATE_ERROR = 0.1  # the assumed error of a log rate, over its distance from the mean
_LOG_GAP_RANGE = 20.0  # an assumed upper bound on the width of the support of log(gap)


def _compute_residuals(model: Model, events: Events, seed: int, progress: bool) -> np.ndarray:
    """Compute residuals that are unit exponentials under the model.

    Discrete outcomes use the randomized probability integral transform: a rounded gap is placed
    uniformly within its cell's probability, and a mark within that of all equally probable marks.

    Returns:
        [2, event]: the gaps' residuals, large for long gaps, and the marks', large for rare marks.
    """
    residuals = np.full((2, len(events.times)), np.nan)
    half_cell = (model.resolution or 0) / 2
    with use_eval_mode(model, seed):
        for batch in iterate_batches(model, SequenceChunks(events), progress, PRIOR_SAMPLE_COUNT):
            states = model.states(batch)[batch.event_steps]
            gaps, marks = batch.gather_events(batch.gaps), batch.gather_events(batch.marks)
            chunks = (
                iterate_step_chunks(model, len(gaps), PRIOR_SAMPLE_COUNT)
                if model.is_variational
                else [slice(None)]
            )
            for chunk in chunks:
                clamped_marks = marks[chunk].clamp(max=max(model.n_marks - 1, 0))
                distribution, probabilities = model.predict_given_marks(
                    states[chunk], clamped_marks
                )
                cell_edges = torch.stack([gaps[chunk] - half_cell, gaps[chunk] + half_cell])
                gap_jitter, mark_jitter = 1 - torch.rand_like(cell_edges)
                log_edge_weights = torch.stack([1 - gap_jitter, gap_jitter]).log()
                log_edge_survivals = distribution.log_survival_function(cell_edges)
                log_survival = (log_edge_survivals + log_edge_weights).logsumexp(0)

                observed_probability = probabilities.gather(1, clamped_marks[:, None])
                rarer_mass = (probabilities * (probabilities < observed_probability)).sum(1)
                tied_mass = (probabilities * (probabilities == observed_probability)).sum(1)
                mark_p_value = (rarer_mass + mark_jitter * tied_mass).clamp(min=1e-300)

                log_p_values = torch.stack([log_survival, mark_p_value.log()])
                residuals[:, batch.event_indices[chunk]] = -log_p_values.cpu().numpy()
    residuals[1, is_new_mark(model, events)] = 1  # the mean, since new marks have a separate test
    return residuals.clip(_MIN_RESIDUAL)


def _compute_gamma_tail_scores(x: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return -log of Chernoff's bounds on P(X <= x) and P(X >= x), for X ~ Gamma(shape, 1)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        exponent = x - shape - np.where(shape > 0, shape * np.log(x / shape), 0)
    return np.where(x < shape, exponent, 0), np.where(x > shape, exponent, 0)


def _compute_overdispersion(model: Model, events: Events, compensators: np.ndarray) -> np.ndarray:
    """Return the factors [2, sequence] by which the model's error inflates a count's variance.

    A model that raises a sequence's rate far above the mean extrapolates from few training
    sequences, and a long sequence would expose its error. The first factor applies to such
    sequences, and the second to those whose rate it lowers.
    """
    counts = events.lengths - events.first_scored_positions
    durations = np.nan_to_num(np.fmax(events.ends, events.last_times) - events.first_times)
    counts_at_mean_rate = durations * float(model.inverse_time_scales[0])
    log_ratios = np.log((1 + compensators) / (1 + counts_at_mean_rate))
    return 1 + counts * (_RELATIVE_LOG_RATE_ERROR * np.outer([1, -1], log_ratios).clip(0)) ** 2


def _compute_outlier_event_scores(
    model: Model, log_likelihoods: LogLikelihoods, scored_counts: np.ndarray
) -> np.ndarray:
    """Test each sequence's least likely event.

    The probability that the density of log(gap) is below d is at most d * `_LOG_GAP_RANGE`. A union
    bound extends that over the marks and over the sequence's events.

    Returns:
        [sequence]: minus the log of that bound.
    """
    events, scored = log_likelihoods.events, log_likelihoods.events.scored
    gaps = events.gaps[scored].clip(model.resolution or 0)
    log_densities = log_likelihoods.joint[scored] + np.log(gaps)
    min_log_densities = np.full(len(events), np.inf)
    np.minimum.at(min_log_densities, events.sequence_indices[scored], log_densities)
    test_counts = scored_counts.clip(1) * max(model.n_marks, 1)
    return -min_log_densities - np.log(test_counts) - math.log(_LOG_GAP_RANGE)


def _compute_new_mark_scores(model: Model, events: Events) -> np.ndarray:
    """Test for new marks. After n training events, one has a probability of about 1 / n."""
    training_event_count = max(model.split_record.split_bounds[:, 0].sum(), len(events.times))
    has_new_mark = count_new_marks(model, events) > 0
    return np.log1p(training_event_count / events.lengths.clip(1)) * has_new_mark


def _compute_anomaly_scores(
    model: Model, log_likelihoods: LogLikelihoods, seed: int, progress: bool
) -> dict[str, np.ndarray]:
    """Return each test's score [sequence] in nats, keyed by its value of `reason`."""
    events, sum_per_sequence = log_likelihoods.events, log_likelihoods.sum_per_sequence
    scored_counts = events.lengths - events.first_scored_positions
    gap_residuals, mark_residuals = _compute_residuals(model, events, seed, progress)
    residual_sums = sum_per_sequence(gap_residuals)
    compensators = residual_sums - log_likelihoods.survival
    fast, slow = _compute_gamma_tail_scores(compensators, scored_counts)
    fast_dispersion, slow_dispersion = _compute_overdispersion(model, events, compensators)

    # Half of Bartlett's statistic is Gamma((n - 1) / 2, 1), whatever the residuals' common rate.
    n = scored_counts.clip(1)
    log_mean_residuals = np.log(residual_sums.clip(_MIN_RESIDUAL) / n)
    dispersion = n * log_mean_residuals - sum_per_sequence(np.log(gap_residuals))
    dispersion = dispersion.clip(_MIN_RESIDUAL) / (1 + (n + 1) / (6 * n))
    regular, irregular = _compute_gamma_tail_scores(dispersion * (scored_counts > 1), (n - 1) / 2)

    mark_tails = _compute_gamma_tail_scores(sum_per_sequence(mark_residuals), scored_counts)
    return {
        "slow": slow / slow_dispersion,
        "fast": fast / fast_dispersion,
        "regular": regular / fast_dispersion,
        "irregular": irregular / fast_dispersion,
        "marks": np.maximum(*mark_tails) * (model.n_marks > 1),
        "new mark": _compute_new_mark_scores(model, events),
        "event": _compute_outlier_event_scores(model, log_likelihoods, scored_counts),
    }


def _rank_events(model: Model, events: Events, log_likelihoods: LogLikelihoods) -> pl.DataFrame:
    joint, time = log_likelihoods.joint, log_likelihoods.time
    columns = {"ll": joint, "ll_time": time, "ll_mark": joint - time}
    if model.n_marks:
        columns["new_mark"] = is_new_mark(model, log_likelihoods.events)
    table = build_event_table(apply_stored_options(model, events)).with_columns(**columns)
    return table.fill_nan(None).sort("ll", nulls_last=True, maintain_order=True)


def _rank_sequences(
    model: Model, log_likelihoods: LogLikelihoods, seed: int, progress: bool
) -> pl.DataFrame:
    events = log_likelihoods.events
    scored_counts = events.lengths - events.first_scored_positions
    totals = log_likelihoods.sum_per_sequence(log_likelihoods.joint) + log_likelihoods.survival
    scores_by_reason = _compute_anomaly_scores(model, log_likelihoods, seed, progress)
    anomaly_scores = np.stack(list(scores_by_reason.values()))
    reasons = pl.Series(list(scores_by_reason)).gather(anomaly_scores.argmax(0))
    is_unscored = (scored_counts == 0) & (log_likelihoods.survival == 0)
    table = pl.DataFrame(
        {
            "id": events.ids,
            "n_scored": scored_counts,
            "ll": totals / np.where(scored_counts > 0, scored_counts, np.nan),
            "ll_total": totals,
            "surprise": np.where(is_unscored, np.nan, anomaly_scores.max(0)),
            "reason": reasons.set(pl.Series(is_unscored), None),
        }
    )
    if model.n_marks:
        table = table.with_columns(n_new_marks=count_new_marks(model, events))
    return table.fill_nan(None).sort(
        "surprise", descending=True, nulls_last=True, maintain_order=True
    )


def score(
    model: Model,
    events: Events,
    *,
    per: str = "sequence",
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    progress: bool = True,
) -> pl.DataFrame:
    """Rank sequences by an anomaly score, or events by their log-likelihood.

    A sequence's anomaly score, `surprise`, is the maximum over several goodness-of-fit tests of
    -log(p), where p bounds the test's p-value. Under the model, about one in exp(surprise)
    sequences of any length scores so high: among 1,000 sequences, inspect those above 7.

    The tests use the time-rescaling residuals -log S(gap), where S is the predicted survival
    function. Under the model these are unit exponentials. `reason` names the test with the highest
    score:

    - "slow", "fast": The sequence has too few or too many events. The sum of its n residuals and
      of the right-censored interval's is compared with Gamma(n, 1).
    - "regular", "irregular": The residuals vary too little or too much, whatever their mean
      (Bartlett's test).
    - "marks": The marks are rarer or more common than the model predicts.
    - "new mark": The sequence has a mark that was not seen in training.
    - "event": A single event has a very low likelihood.

    The first four allow for an error in the model's log rate, of a tenth of its distance from the
    mean rate.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The sequences to rank.
        per: "sequence" for one row per sequence, or "event" for one row per event.
        samples: The number of latent samples in a VAE's IWAE bound on each log-likelihood.
        seed: The seed for the latent samples, and for randomizing the residuals of marks and of
            rounded gaps.
        progress: Whether to show a progress bar once a pass has run for a second.

    Returns:
        A Polars table. Log-likelihoods are in nats, for times in the model's unit. Rows with
        nothing to score have a null in the sort column and come last.

        With `per="sequence"` it is sorted by descending `surprise`, and has the columns:

        - `id`: The sequence's id.
        - `n_scored`: The number of its events that enter the likelihood.
        - `ll`: `ll_total / n_scored`.
        - `ll_total`: Its log-likelihood, including the right-censored interval.
        - `surprise`, `reason`: The anomaly score in nats, and the test that gave it.
        - `n_new_marks`: The number of its events with a new mark. Only for a model with marks.

        With `per="event"` it is sorted by ascending `ll`, and has the columns:

        - `id`, `time`, `mark`: The event, as in the data. Data without marks has no `mark`.
        - `ll`: The log-likelihood of its gap and mark. For a new mark it equals `ll_time`.
        - `ll_time`: That of its gap, marginalized over the marks.
        - `ll_mark`: `ll - ll_time`, the log-probability of the mark given the gap.
        - `new_mark`: Whether the mark was not seen in training. Only for a model with marks.

    Raises:
        TypeError: If `model` is not a `Model`, or `events` is not an `Events`.
        ValueError: If `per` has another value, `samples` is not positive, the times cannot be
            converted to the model's unit, or they have ties and the model has no resolution.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(1.0).sample(30, n_events=20, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> burst = events.sequences()[0] / 20  # twenty times the rate of the other sequences
        >>> new_events = ppfkit.read_events([*events.sequences(), burst])
        >>> ppfkit.score(model, new_events, progress=False).select("id", "reason").row(0)
        (30, 'fast')
    """
    if per not in ("sequence", "event"):
        raise ValueError(f'per must be "sequence" or "event", not {per!r}')
    model = match_resolution(require_model(model), events)
    log_likelihoods = compute_log_likelihoods(
        model, events, samples, seed, progress, include_marginal_time=per == "event"
    )
    if per == "event":
        return _rank_events(model, events, log_likelihoods)
    return _rank_sequences(model, log_likelihoods, seed, progress)

"""`evaluate`: likelihoods, point-forecast errors and calibration tests valid on rounded times."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppfkit.data.events import Events
from ppfkit.distributions.cure import CureFraction
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.distributions.link import find_link
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import iterate_batches, iterate_step_chunks, use_eval_mode
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import is_new_mark, match_resolution
from ppfkit.models.next_event import PRIOR_SAMPLE_COUNT

from .likelihood import DEFAULT_SAMPLE_COUNT, compute_log_likelihoods
from .multistep_metrics import evaluate_multistep_forecasts

# With fewer sequences than this, a standard error is taken over blocks of consecutive events.
_MIN_SEQUENCES_FOR_STDERR = 10
_STDERR_BLOCK_SIZE = 32
_KS_TERM_COUNT = 200  # of Kolmogorov's series, p = 2 sum (-1)^(k-1) exp(-2 k^2 d^2)
# More mixture components would add a millisecond to a mean, and change the RMSE by under 0.05%.
_MAX_COMPONENTS_FOR_MEAN = 1024


class EventDiagnostics(NamedTuple):
    """Each event's prediction compared with its outcome, given that an event occurs.

    Each field has shape [event], and is NaN for an event that only conditions later ones.

    Attributes:
        mean_gap: The predicted mean, given that the event falls inside the observation window.
        median_gap: The predicted median.
        sampled_gap: One sample from the prediction.
        sample_error: The mean absolute difference between the sampled gaps and the observed one.
        is_mark_correct: 1 if the most probable mark is the observed one, and otherwise 0.
        is_mark_correct_given_time: The same, conditional on the observed gap.
        gap_log_likelihood: The gap's log-likelihood, marginalized over the marks. Unlike the other
            fields, it includes the probability that an event occurs.
        lower_cdf: The CDF at the lower edge of the observed gap's cell, given that the event falls
            inside the window.
        upper_cdf: The same at the upper edge. It equals `lower_cdf` for continuous times.
    """

    mean_gap: np.ndarray
    median_gap: np.ndarray
    sampled_gap: np.ndarray
    sample_error: np.ndarray
    is_mark_correct: np.ndarray
    is_mark_correct_given_time: np.ndarray
    gap_log_likelihood: np.ndarray
    lower_cdf: np.ndarray
    upper_cdf: np.ndarray

    def compute_uniform_residuals(self, seed: int = 0) -> np.ndarray:
        """Return the randomized probability integral transform of each scored gap."""
        lower, upper = self.lower_cdf, self.upper_cdf
        jitter = np.random.default_rng(seed).random(len(lower))
        return (lower + jitter * (upper - lower))[~np.isnan(lower)]

    def compute_coverage(self, level: float) -> np.ndarray:
        """Return the fraction of each cell's probability inside the central `level` interval."""
        lower, upper = self.lower_cdf, self.upper_cdf
        low, high, cell_probability = (1 - level) / 2, (1 + level) / 2, upper - lower
        overlap = np.clip(upper, low, high) - np.clip(lower, low, high)
        is_inside = ((lower >= low) & (lower <= high)).astype(float)
        return np.divide(overlap, cell_probability, out=is_inside, where=cell_probability > 0)


def _compute_truncated_mean(distribution: GapDistribution, limit: Tensor) -> Tensor:
    """Compute E[G | G < limit]."""
    base = distribution.base.subsample_components(_MAX_COMPONENTS_FOR_MEAN)
    distribution = distribution.rebuild(base, distribution.transform)
    if limit.isinf().all():
        return distribution.mean
    log_survival = distribution.log_survival_function(limit).double()
    tail_term = limit.nan_to_num(posinf=0) * log_survival.exp()
    partial_mean = distribution.restricted_mean(limit) - tail_term
    return (partial_mean / -log_survival.expm1()).nan_to_num(0).clamp(min=0).minimum(limit)


def _diagnose_chunk(
    model: Model, states: Tensor, gaps: Tensor, marks: Tensor, max_gaps: Tensor, sample_count: int
) -> Tensor:
    """Return the fields of `EventDiagnostics` as one float64 tensor [field, event]."""
    next_event = model.predict(states, PRIOR_SAMPLE_COUNT)
    distribution = next_event.gap.finite
    sampled_gaps = distribution.sample((sample_count,))
    joint_log_likelihoods = next_event.compute_joint_log_likelihoods(gaps, model.resolution)
    gap_log_likelihoods = joint_log_likelihoods.logsumexp(1)
    if next_event.cure_logits is not None:
        cure = CureFraction(next_event.cure_logits[:, 0])
        gap_log_likelihoods = cure.compute_log_likelihood(gap_log_likelihoods)
    half_cell = (model.resolution or 0) / 2
    cell_edges = [gaps - half_cell, gaps + half_cell] if half_cell else [gaps]
    limits = max_gaps + half_cell
    # A heavy tail can have an infinite mean, so forecasts stay within the observable range.
    link = find_link(distribution.transform)
    max_forecast = math.inf if link is None else link.point_forecast_limit.item()
    medians = distribution.icdf(0.5)
    if max_forecast < math.inf:
        max_forecasts = limits.clamp(max=max_forecast).to(medians.dtype)
        medians, sampled_gaps = (
            medians.minimum(max_forecasts),
            sampled_gaps.clamp_(max=max_forecasts),
        )
    *edge_cdfs, limit_cdf = distribution.cdf(torch.stack([*cell_edges, limits])).double()
    fields = (
        _compute_truncated_mean(distribution, limits.nan_to_num(posinf=max_forecast)),
        medians,
        sampled_gaps[0].clone(),  # The next line overwrites the samples.
        sampled_gaps.sub_(gaps.to(sampled_gaps.dtype)).abs_().mean(0),
        next_event.predict_mark() == marks,
        next_event.compute_mark_posterior(joint_log_likelihoods).argmax(1) == marks,
        gap_log_likelihoods,
        *((edge_cdfs[i] / limit_cdf.clamp(min=1e-300)).clamp(max=1) for i in (0, -1)),
    )
    return torch.stack([field.double() for field in fields])


def compute_event_diagnostics(
    model: Model, events: Events, sample_count: int, seed: int = 0, progress: bool = True
) -> EventDiagnostics:
    """Compare each event of the preprocessed `events` with the model's prediction for it."""
    fields = np.full((len(EventDiagnostics._fields), len(events.times)), np.nan)
    # Observed gaps are right-truncated at the window's end, which would bias the residuals.
    times_to_end = np.nan_to_num(
        events.ends[events.sequence_indices] - events.times, nan=np.inf, posinf=np.inf
    )
    with use_eval_mode(model, seed):
        for batch in iterate_batches(model, SequenceChunks(events), progress, PRIOR_SAMPLE_COUNT):
            states = model.states(batch)[batch.event_steps]
            gaps, marks = batch.gather_events(batch.gaps), batch.gather_events(batch.marks)
            max_gaps = gaps + torch.from_numpy(times_to_end[batch.event_indices]).to(gaps)
            for chunk in iterate_step_chunks(model, len(gaps), PRIOR_SAMPLE_COUNT, sample_count):
                chunk_fields = _diagnose_chunk(
                    model, states[chunk], gaps[chunk], marks[chunk], max_gaps[chunk], sample_count
                )
                fields[:, batch.event_indices[chunk]] = chunk_fields.cpu().numpy()
    return EventDiagnostics(*fields)


def compute_ks_test(values: np.ndarray) -> tuple[float, float]:
    """Return the Kolmogorov-Smirnov distance from Uniform(0, 1), and its asymptotic p-value."""
    n = len(values)
    distance = float(np.abs(np.sort(values) - (np.arange(n) + 0.5) / n).max() + 0.5 / n)
    scaled_distance = distance * math.sqrt(n) + 1 / (6 * math.sqrt(n))
    k = np.arange(1, _KS_TERM_COUNT)
    p_value = -2 * ((-1) ** k * np.exp(-2 * (k * scaled_distance) ** 2)).sum()
    return distance, float(np.clip(p_value, 0, 1))


def compute_mean_and_stderr(
    events: Events, event_values: np.ndarray | None, sequence_values: np.ndarray | None = None
) -> tuple[float, float | None]:
    """Compute a total per scored event, with a standard error clustered by sequence.

    With fewer than ten sequences, the clusters are blocks of consecutive events instead.

    Args:
        events: The events to which the values belong.
        event_values: [event], terms of the total. Those of unscored events are ignored.
        sequence_values: [sequence], further terms of the total.

    Returns:
        The mean and its standard error, which is None if there is only one cluster.
    """
    scored, cluster_indices = events.scored, events.sequence_indices[events.scored]
    totals = np.zeros(len(events)) if sequence_values is None else sequence_values.copy()
    if len(events) < _MIN_SEQUENCES_FOR_STDERR and event_values is not None:
        cluster_indices = np.arange(len(scored)) // _STDERR_BLOCK_SIZE
        totals = np.bincount(cluster_indices) * totals.sum() / len(scored)
    if event_values is not None:
        totals += np.bincount(cluster_indices, event_values[scored], len(totals))
    mean = totals.sum() / len(scored)
    if len(totals) < 2:
        return float(mean), None
    deviations = totals - mean * np.bincount(cluster_indices, minlength=len(totals))
    return float(mean), float(deviations.std(ddof=1) * len(totals) ** 0.5 / len(scored))


def _summarize_mask(mask: np.ndarray) -> str:
    return "all" if mask.all() else "some" if mask.any() else "none"


def evaluate(
    model: Model,
    events: Events,
    *,
    samples: int = DEFAULT_SAMPLE_COUNT,
    forecasts: bool = True,
    horizon_events: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Compute a model's log-likelihood, forecast errors and calibration on `events`.

    All of `events` is used. For the test split, pass `model.split(events)[2]`.

    Let f be the predicted density of an event's gap (inter-event time) g and mark k given the
    events before it, and S the gap's survival function. Over the N scored events,

        ll = (sum_events log f(g, k) + sum_sequences log S(c)) / N,

    where c is the right-censored interval from a sequence's last event to the end of its window.
    That term is omitted where the end is unknown, and a first event is scored only if the window's
    start is known. With a resolution r, gaps are interval-censored: f is the mean density over
    (g - r/2, g + r/2), and c increases by r/2.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The sequences to evaluate on.
        samples: The number of latent samples in a VAE's IWAE bound, and of sampled gaps per event
            in `mae`.
        forecasts: Whether to compute the one-step-ahead metrics. False is faster.
        horizon_events: A number of events H, which adds the multi-step metrics.
        seed: The random seed. The global random state is left unchanged.
        progress: Whether to show a progress bar once a pass has run for a second.

    Returns:
        A dict with the keys below. Times are in the model's unit. Each metric except `ks` and
        `ks_pvalue` has a standard error under `<key>_stderr`. It is taken over sequences or, for a
        per-event metric of fewer than ten sequences, over blocks of 32 events. It is None if there
        is only one sequence or block.

        Log-likelihoods, in nats per scored event:

        - `ll`: As defined above. For a VAE it is the IWAE lower bound, taken at each event.
        - `ll_time`: The same for the gaps alone, with f marginalized over the marks.
        - `ll_mark`: `ll - ll_time`, the mean of log P(k | g).
        - `oracle_ll`: The log-likelihood under the true process. Only for simulated events.
        - `oracle_gap`: `oracle_ll - ll`, with a paired standard error. Only for simulated events.

        One-step-ahead metrics, with `forecasts`. They are means over the scored events, and are
        conditional on an event occurring. No metric of the gap G sees the event's mark. `rmse`,
        the coverages and `ks` also condition on the event falling inside its window. Under a heavy
        tail, point forecasts are capped at the largest training gap.

        - `mae`: The mean of E|G - g|, estimated from `samples` sampled gaps.
        - `median_error`: The mean of |median(G) - g|.
        - `rmse`: The square root of the mean of (E[G] - g)^2.
        - `accuracy`: The fraction of events whose most probable mark is the observed one. A VAE
          takes a majority vote over 100 samples of its prior. Only for a model with marks.
        - `accuracy_given_time`: The same for the most probable mark given the observed gap.
        - `coverage_50`, `coverage_90`: The fraction of gaps inside the central 50% and 90%
          prediction intervals. A rounded gap counts by the fraction of its cell's probability
          that is inside.
        - `ks`, `ks_pvalue`: The time-rescaling test: the Kolmogorov-Smirnov distance between the
          values P(G <= g) and Uniform(0, 1), and its asymptotic p-value. A rounded gap takes a
          random value between those at the edges of its cell.

        Multi-step metrics, with `horizon_events`, as in CDiff (Zeng et al., 2024). The last H
        scored events of each sequence are held out, and five trajectories are sampled without the
        cure fraction. The forecast is their mean gap p and most frequent mark at each position.
        Each error is computed per sequence and then averaged.

        - `otd`: The optimal transport distance: the minimum cost of aligning events with equal
          marks, where a pair costs its distance in time and an unmatched event costs C. It is
          averaged over C = 0.05, 0.5, 1, 1.5, 2, 3 and 4, so it depends on the time unit.
        - `count_rmse`: The root mean square, over the marks, of the error in each mark's count.
        - `gap_rmse`: The root mean square of p - g over the H positions.
        - `smape`: The mean of 200 |p - g| / (p + g) over the H positions.
        - `horizon_events`: H.
        - `n_horizon_sequences`: The number of sequences used: those with at least H scored events.

        What was evaluated:

        - `model`: The model's name, such as "ppf".
        - `n_scored`: N.
        - `n_trained_on`: The number of scored events in the model's training or validation split.
        - `n_new_marks`: The number of events whose mark was not seen in training. They are scored
          by their gaps alone.
        - `n_sequences`: The number of sequences.
        - `first_events_scored`: "all", "some" or "none": the sequences whose first event is scored.
        - `survival_scored`: Likewise, the sequences whose right-censored interval is scored.
        - `window_end`: A description of how the ends of the windows were determined.
        - `never`: Whether the model has a cure fraction, a probability of no further event.
        - `period`: The period of the model's clock (periodic time warp), or None if it has none.
        - `resolution`: The r that was used, or None for continuous times. Log-likelihoods are
          comparable only at equal r.
        - `time_unit`: The unit of all times in the result, or None if it has no name.
        - `iwae_samples`: `samples` for a VAE, and otherwise None.

    Raises:
        TypeError: If `model` is not a `Model`, or `events` is not an `Events`.
        ValueError: If `samples` or `horizon_events` is not positive, no event can be scored, no
            sequence has `horizon_events` scored events, the times cannot be converted to the
            model's unit, or they have ties and the model has no resolution.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> test_events = ppfkit.Poisson(2.0).sample(100, t_end=10, seed=1)
        >>> report = ppfkit.evaluate(model, test_events, samples=10, progress=False)
        >>> round(report["ll"], 1), round(report["oracle_ll"], 1)  # log(2) - 1 = -0.31
        (-0.3, -0.3)
        >>> round(report["coverage_90"], 1), report["n_trained_on"]
        (0.9, 0)
    """
    model = match_resolution(require_model(model), events)
    # The diagnostics include the marginal gap log-likelihood, so it need not be computed twice.
    # A VAE's is not reused, because it has fewer latent samples than the IWAE bound requires.
    reuse_diagnostics = forecasts and not model.is_variational and bool(model.n_marks)
    log_likelihoods = compute_log_likelihoods(
        model, events, samples, seed, progress, include_marginal_time=not reuse_diagnostics
    )
    preprocessed, joint, time, survival = log_likelihoods
    if not len(preprocessed.scored):
        raise ValueError(
            "no event can be scored: a sequence's first event enters the likelihood only if the "
            "start of its window is known"
        )
    multistep_errors = {}
    if horizon_events is not None:
        multistep_errors = evaluate_multistep_forecasts(model, preprocessed, horizon_events, seed)
    diagnostics = None
    if forecasts:
        diagnostics = compute_event_diagnostics(model, preprocessed, samples, seed, progress)
        if reuse_diagnostics:
            time = diagnostics.gap_log_likelihood

    report: dict[str, Any] = {"model": model.name}

    def add_metric(
        name: str, event_values: np.ndarray | None, sequence_values: np.ndarray | None = None
    ) -> None:
        report[name], report[f"{name}_stderr"] = compute_mean_and_stderr(
            preprocessed, event_values, sequence_values
        )

    add_metric("ll", joint, survival)
    add_metric("ll_time", time, survival)
    add_metric("ll_mark", joint - time)
    if events.oracle is not None:
        oracle = events.oracle.sequence_log_likelihoods(events)
        add_metric("oracle_ll", None, oracle)
        add_metric("oracle_gap", None, oracle - log_likelihoods.sum_per_sequence(joint) - survival)
    if diagnostics is not None:
        add_metric("mae", diagnostics.sample_error)
        add_metric("median_error", np.abs(diagnostics.median_gap - preprocessed.gaps))
        squared_errors = (diagnostics.mean_gap - preprocessed.gaps) ** 2
        mse, mse_stderr = compute_mean_and_stderr(preprocessed, squared_errors)
        report["rmse"] = rmse = math.sqrt(mse)
        report["rmse_stderr"] = mse_stderr and mse_stderr / (2 * rmse)  # by the delta method
        if model.n_marks:
            add_metric("accuracy", diagnostics.is_mark_correct)
            add_metric("accuracy_given_time", diagnostics.is_mark_correct_given_time)
        add_metric("coverage_50", diagnostics.compute_coverage(0.5))
        add_metric("coverage_90", diagnostics.compute_coverage(0.9))
        residuals = diagnostics.compute_uniform_residuals(seed)
        report["ks"], report["ks_pvalue"] = compute_ks_test(residuals)
    for name, errors in multistep_errors.items():
        stderr = float(errors.std(ddof=1) / len(errors) ** 0.5) if len(errors) > 1 else None
        report[name], report[f"{name}_stderr"] = float(errors.mean()), stderr
        report["horizon_events"], report["n_horizon_sequences"] = horizon_events, len(errors)
    is_first_scored = (preprocessed.first_scored_positions == 0) & ~np.isnan(preprocessed.starts)
    return report | {
        "n_scored": len(preprocessed.scored),
        "n_trained_on": model.split_record.count_seen_events(preprocessed),
        "n_new_marks": int(is_new_mark(model, preprocessed).sum()),
        "n_sequences": len(preprocessed),
        "first_events_scored": _summarize_mask(is_first_scored),
        "survival_scored": _summarize_mask(~np.isnan(preprocessed.ends)),
        "window_end": preprocessed.window_end,
        "never": model.never is not None,
        "period": model.clock and model.clock.period,
        "resolution": model.resolution,
        "time_unit": preprocessed.time_unit or model.time_unit,
        "iwae_samples": samples if model.is_variational else None,
    }

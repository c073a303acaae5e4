"""`forecast`: a table of each sequence's next event, with the data's ids, labels and dates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppfkit.data.events import Events
from ppfkit.data.time_conversion import decode_times
from ppfkit.distributions.cure import compute_event_probability
from ppfkit.models.base import Model, require_model
from ppfkit.models.eval_mode import iterate_step_chunks, use_eval_mode
from ppfkit.models.inputs.preprocessing import (
    compute_gap_lower_bounds,
    count_new_marks,
    match_resolution,
)
from ppfkit.models.level import BLOCK_COUNT
from ppfkit.models.next_event import PRIOR_SAMPLE_COUNT

from .forecast_interval import (
    get_start_times,
    preprocess_events_and_horizon,
    round_to_resolution,
)

# A forecast applies the mean calendar level of each of these segments, given in blocks from `now`.
# The last one continues without end.
_LEVEL_SEGMENT_EDGES = np.array([0, 1, 3, 8, 20, BLOCK_COUNT])
_MAX_CUMULATIVE_HAZARD = 1e3  # Beyond it, a survival probability is zero in float64.
_MIN_RELATIVE_HORIZON = 1e-13  # of the time since the last event


class _HazardMap(NamedTuple):
    """The piecewise-linear map from the model's cumulative hazard to that under the level."""

    knots: Tensor  # [segment, sequence], the cumulative hazard at the start of each segment
    slopes: Tensor  # [segment, sequence]

    def apply(self, values: Tensor) -> Tensor:
        """Map `values`, which broadcast with the knots, and remove the segment dimension."""
        knots = self.knots.clamp(max=_MAX_CUMULATIVE_HAZARD)
        widths = pad(knots.diff(dim=0), (0, 0, 0, 1), value=math.inf)
        return (self.slopes * (values - knots).minimum(widths).clamp(min=0)).sum(-2)

    def invert(self) -> "_HazardMap":
        return _HazardMap(self.apply(self.knots[:, None]), 1 / self.slopes)


def _get_level_segments(
    model: Model, events: Events, start_times: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """Return each segment's start after `now` [segment], and its level [segment, sequence]."""
    if (level := model.calendar_level) is None:
        return np.zeros(1), torch.ones(1, len(events), dtype=torch.float64, device=model.device)
    edges = level.block_duration * _LEVEL_SEGMENT_EDGES[: None if level.block_duration else 2]
    times = torch.from_numpy(start_times + edges[:, None]).to(model.device)
    paths = level.build_paths(start_times, events.calendar_offset, model.device)
    sequences = torch.arange(len(events), device=model.device)
    return edges[:-1], paths.compute_means(sequences, times[:-1], times[1:])


def forecast(
    model: Model,
    events: Events,
    *,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    now: Any = None,
    horizon: Any = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Forecast whether, when and with which mark each sequence's next event occurs.

    The next gap (inter-event time) G is left-truncated at the elapsed time w from the last event
    to `now`. With the survival function S(t) = P(G > t), the forecast is

        P(G <= w + t | G > w) = 1 - S(w + t) / S(w).

    In a mixture cure model S(t) tends to the cure fraction p > 0, so this probability stays below
    1 - p / S(w). With rounded times of resolution r, w is rounded down to the grid, and the
    condition is G > w + r / 2. After `now`, the hazard of a trained `PPF` is multiplied by the
    expected path of its calendar level.

    Args:
        model: A trained model, from `fit` or `load`.
        events: The observed sequences.
        quantiles: Distinct probabilities, strictly between 0 and 1.
        now: The time up to which no further event has occurred: a number in the model's time unit
            or a date, or one per sequence. The default is the end of the observation window where
            that is known, and otherwise the time of the last event.
        horizon: A duration after `now`: a number in the unit of `events` (for dates, by default
            the model's), or a string such as "30d". It adds the column `p_within_horizon`.
        seed: The seed for a VAE's latent samples. Other models do not depend on it.

    Returns:
        A Polars table with one row per sequence, in the order of `events`. Times are dates if the
        data has dates, and otherwise numbers in the model's unit. The columns are:

        - `id`: The sequence's id.
        - `now`: The time at which the forecast starts.
        - `time_q5`, `time_q50`, ...: One column per quantile, named by its percentage: the time
          by which the next event has occurred with that probability, rounded to the model's
          resolution. It is null if the probability is never reached.
        - `p_within_horizon`: 1 - S(w + horizon) / S(w), the probability of at least one event
          within the horizon. A partly covered grid cell counts in part. Only with `horizon`.
        - `p_never`: p / S(w), the posterior cure fraction, which is the probability that no further
          event occurs. It is 0 if the model has no cure fraction.

        A model with marks adds:

        - `mark`: The name of the most probable next mark.
        - `p_mark_<name>`: Each mark's probability, given that an event occurs after `now`.
        - `n_new_marks`: The number of the sequence's events whose mark was not seen in training.

    Raises:
        TypeError: If `model` is not a `Model`, or `events` is not an `Events`.
        ValueError: If `quantiles` is empty, repeats a value or leaves (0, 1), `now` precedes a
            sequence's last event, `now` or `horizon` cannot be parsed, the horizon is under 1e-13
            of an elapsed time, or the times cannot be converted to the model's unit.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.Poisson(2.0).sample(30, t_end=10, seed=0)
        >>> model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
        >>> table = ppfkit.forecast(model, events, quantiles=[0.5], horizon=1.0)
        >>> table.columns
        ['id', 'now', 'time_q50', 'p_within_horizon', 'p_never']
        >>> table["now"][0]  # the end of the observation window
        10.0
        >>> round(table["p_within_horizon"].mean(), 1)  # the true value is 1 - exp(-2) = 0.86
        0.9
    """
    quantiles = np.ravel(quantiles).tolist()
    if not all(0 < level < 1 for level in quantiles) or len({*quantiles}) < max(len(quantiles), 1):
        raise ValueError(f"quantiles must be distinct and between 0 and 1, not {quantiles}")
    model = match_resolution(require_model(model), events).copy_for_forecast()
    events, duration = preprocess_events_and_horizon(model, events, horizon)
    last_times, start_times = events.last_times, get_start_times(events, now)
    lower_bounds = compute_gap_lower_bounds(model, last_times, start_times)
    start_times = np.fmax(start_times, last_times)
    # The duration is not rounded, so a partly covered cell counts in part.
    upper_bounds = compute_gap_lower_bounds(model, last_times, start_times) + duration
    if duration and (lower_bounds * _MIN_RELATIVE_HORIZON > duration).any():
        raise ValueError(
            f"now is {lower_bounds.max():g} after a sequence's last event, which is too far to "
            f"resolve a horizon of {duration:g} in float64. Pass an earlier now."
        )

    levels = torch.tensor(quantiles, dtype=torch.float64, device=model.device)[:, None]
    gap_quantiles = np.empty((len(levels), len(events)))
    horizon_probabilities, cure_probabilities = np.empty((2, len(events)))
    mark_probabilities = np.empty((len(events), max(model.n_marks, 1)), np.float32)
    segment_starts, segment_levels = _get_level_segments(model, events, start_times)
    with use_eval_mode(model, seed):
        states = model.final_states(events)
        for chunk in iterate_step_chunks(model, len(events), PRIOR_SAMPLE_COUNT):
            next_event = model.predict(states[chunk], PRIOR_SAMPLE_COUNT)
            gap_distribution, lower = next_event.gap, lower_bounds[chunk]
            elapsed = lower if lower.any() else None
            mark_probabilities[chunk] = next_event.compute_mark_probabilities(elapsed).cpu().numpy()
            cure_probability = gap_distribution.p_never_after(elapsed)
            segment_bounds = lower + lower.new_tensor(segment_starts)[:, None]
            bounds = torch.cat([segment_bounds, upper_bounds[None, chunk]])
            probabilities = compute_event_probability(gap_distribution, bounds, cure_probability)
            cumulative_hazards = -torch.log1p(-probabilities)
            level = _HazardMap(pad(cumulative_hazards[:-1], (0, 0, 1, 0)), segment_levels[:, chunk])

            horizon_probabilities[chunk] = -(-level.apply(cumulative_hazards[-1])).expm1().cpu()
            cure_probabilities[chunk] = (-level.apply(-cure_probability.double().log())).exp().cpu()
            hazards = level.invert().apply(-torch.log1p(-levels)[:, None])
            gaps = gap_distribution.icdf(-(-hazards).expm1(), elapsed)
            gap_quantiles[:, chunk] = round_to_resolution(gaps, model.resolution).cpu().numpy()
    gap_quantiles[np.isinf(gap_quantiles)] = np.nan

    columns: dict[str, Any] = {"id": events.ids, "now": decode_times(start_times, events)}
    for level, gap_quantile in zip(quantiles, gap_quantiles, strict=True):
        times = np.maximum(last_times + gap_quantile, start_times)
        columns[f"time_q{100 * level:g}"] = decode_times(times, events)
    if horizon is not None:
        columns["p_within_horizon"] = np.where(np.isnan(last_times), np.nan, horizon_probabilities)
    columns["p_never"] = cure_probabilities
    if model.n_marks:
        columns["mark"] = pl.Series(model.mark_names).gather(mark_probabilities.argmax(1))
        for i, name in enumerate(model.mark_names):
            columns[f"p_mark_{name}"] = mark_probabilities[:, i]
        columns["n_new_marks"] = count_new_marks(model, events)
    return pl.DataFrame(columns).fill_nan(None)

"""The features of an event that an encoder reads: its gap, age, mark and phase in a period.

An event's age is the time since the beginning of its sequence. `inverse_time_scales` holds the
reciprocals of the mean gap and of the mean duration of a sequence.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppfkit.data.events import Events
from ppfkit.data.units import convert_duration, parse_duration
from ppfkit.distributions.calibration.observations import TIE_STEP_FRACTION
from ppfkit.distributions.calibration.periodic_rate import MIN_PERIOD_COUNT
from ppfkit.distributions.clock import DAYS_PER_PERIOD
from ppfkit.distributions.heads import GapHead

from .batching import Batch

# For a weekly period: the week, the half week, the day and the half day.
_HARMONICS = (1, 2, DAYS_PER_PERIOD, 2 * DAYS_PER_PERIOD)
PERIODIC_FEATURE_COUNT = 2 * len(_HARMONICS)
MARK_EMBEDDING_WIDTH = 32
_TIME_FEATURE_COUNT = 4
_TIE_MEAN_GAP_FRACTION = 1e-6  # Without a grid, a zero gap is read as this fraction of the mean.


def count_event_features(mark_count: int) -> int:
    """Return the width of the time features and the mark embedding together."""
    return _TIME_FEATURE_COUNT + MARK_EMBEDDING_WIDTH * bool(mark_count)


def compute_time_features(
    gaps: Tensor, ages: Tensor, head: GapHead, inverse_time_scales: Tensor, resolution: float | None
) -> Tensor:
    """Return [..., feature]: two encodings of the gap, one of the age, and an indicator.

    The indicator is 1 for an event with a gap and -1 for one without, whose other features are 0.
    Both differ from the all-zero features of the empty history.
    """
    has_gap = (gaps >= 0) & gaps.isfinite()
    if resolution:
        gaps = gaps.where(gaps > 0, TIE_STEP_FRACTION * resolution)
    else:
        gaps = gaps.where(gaps > 0, _TIE_MEAN_GAP_FRACTION / inverse_time_scales[0])
    columns = [
        (gaps.log() - head.shift) / head.scale,
        torch.log1p(gaps * inverse_time_scales[0]),
        2 * torch.log1p(ages * inverse_time_scales[1]),
        torch.ones_like(gaps),
    ]
    features = torch.stack(columns, -1).where(has_gap[..., None], 0).nan_to_num(0, 0, 0)
    features = features.to(inverse_time_scales.dtype)
    features[..., -1] += ~has_gap * -1.0
    return features


def embed_marks(embedding: nn.Embedding, marks: Tensor, mark_count: int, training: bool) -> Tensor:
    """Return [..., feature]. In evaluation, a mark unseen in training gets the mean embedding."""
    features = embedding(marks.clamp(0, mark_count - 1))
    if training:
        return features
    return features.where((marks < mark_count)[..., None], embedding.weight.mean(0))


def select_period(events: Events, period: Any) -> float | None:
    """Return the period to test for, in the time unit of `events`.

    `period` is a duration, "none", or None for the default. Only datetimes have a default: a week,
    or a day if they span too few weeks.
    """
    if period is not None:
        return None if period == "none" else parse_duration(period, events.time_unit) or None
    if events.origin is None:
        return None
    span = np.nanmax(events.last_times) - np.nanmin(events.first_times)
    candidates = (convert_duration(1, unit, events.time_unit) for unit in ("weeks", "days"))
    return next((length for length in candidates if span > MIN_PERIOD_COUNT * length), None)


def compute_periodic_features(times: Tensor, period: float) -> Tensor:
    """Return the Fourier features [..., feature] of the phase of float64 calendar `times`."""
    phase = (2 * math.pi * (times / period).remainder(1)).nan_to_num().float()
    angles = torch.stack([harmonic * phase for harmonic in _HARMONICS], -1)
    return torch.cat([angles.sin(), angles.cos()], -1)


def embed_batch(embed: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor], batch: Batch) -> Tensor:
    """Return [chunk, step, feature]: zeros for the empty history, then `embed` of each event."""
    features = embed(batch.gaps, batch.elapsed, batch.marks, batch.began)
    return nn.functional.pad(features, (0, 0, 1, 0))

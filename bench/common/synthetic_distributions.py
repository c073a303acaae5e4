"""Synthetic gap distributions. Each depends on whether the previous gap was long."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

import ppfkit

Array = np.ndarray


def is_in_office_hours(days: Array) -> Array:
    """Test for 9:00 to 17:00 on a weekday, with `days` counted from the start of a Monday."""
    return (days % 7 < 5) & (days % 1 >= 9 / 24) & (days % 1 < 17 / 24)


class SyntheticDistribution(NamedTuple):
    sample_gaps: Callable[[Generator, Array], Array]  # (rng, after_long_gap)
    density: Callable[[Array, Array], Array]  # (gaps, after_long_gap)
    long_gap_threshold: float

    def sample_events(self, sequence_count: int, length: int, seed: int = 0) -> ppfkit.Events:
        rng, gaps = np.random.default_rng(seed), np.zeros((sequence_count, length + 1))
        for i in range(length):
            gaps[:, i + 1] = self.sample_gaps(rng, gaps[:, i] > self.long_gap_threshold)
        return ppfkit.read_events(list(gaps[:, 1:].cumsum(1)), start=0).replace(oracle=self)

    def sequence_log_likelihoods(self, events: ppfkit.Events) -> Array:
        """Return each sequence's exact log-likelihood. This implements the `Oracle` protocol."""
        sequence_indices, scored = events.sequence_indices, events.scored
        is_first = np.arange(len(events.times)) == events.offsets[sequence_indices]
        after_long_gap = (np.roll(events.gaps, 1) > self.long_gap_threshold) & ~is_first
        log_densities = np.log(self.density(events.gaps, after_long_gap))
        return np.bincount(sequence_indices[scored], log_densities[scored], len(events))


def _compute_uniform_density(gaps: Array, low: float, width: float) -> Array:
    return ((gaps >= low) & (gaps <= low + width)) / width


def _build_gamma() -> SyntheticDistribution:
    """A gamma distribution of shape two."""

    def sample_gaps(rng: Generator, after_long_gap: Array) -> Array:
        return rng.gamma(2, np.where(after_long_gap, 1.0, 0.5))

    def compute_density(gaps: Array, after_long_gap: Array) -> Array:
        scale = np.where(after_long_gap, 1.0, 0.5)
        return gaps / scale**2 * np.exp(-gaps / scale)

    return SyntheticDistribution(sample_gaps, compute_density, 1.2)


def _build_uniform_mixture() -> SyntheticDistribution:
    """A mixture of the uniform distributions on [1, 2] and [5, 8]."""

    def sample_gaps(rng: Generator, after_long_gap: Array) -> Array:
        selector, offset = rng.random((2, len(after_long_gap)))
        return np.where(selector < np.where(after_long_gap, 0.7, 0.3), 5 + 3 * offset, 1 + offset)

    def compute_density(gaps: Array, after_long_gap: Array) -> Array:
        weight = np.where(after_long_gap, 0.7, 0.3)
        upper, lower = _compute_uniform_density(gaps, 5, 3), _compute_uniform_density(gaps, 1, 1)
        return weight * upper + (1 - weight) * lower

    return SyntheticDistribution(sample_gaps, compute_density, 3)


def _build_comb(std: float = 0.08) -> SyntheticDistribution:
    """A geometric number of days plus normal noise, whose default `std` is about two hours."""

    def sample_gaps(rng: Generator, after_long_gap: Array) -> Array:
        return rng.normal(rng.geometric(np.where(after_long_gap, 0.1, 0.2)), std)

    def compute_density(gaps: Array, after_long_gap: Array) -> Array:
        probability, days = np.where(after_long_gap, 0.1, 0.2), np.rint(gaps)
        noise_density = np.exp(-0.5 * ((gaps - days) / std) ** 2) / (std * math.sqrt(2 * math.pi))
        return probability * (1 - probability) ** (days - 1) * noise_density

    return SyntheticDistribution(sample_gaps, compute_density, 5.5)


def _build_timeouts(
    min_gap: float = 0.5, timeout: float = 3.0, jitter: float = 0.05
) -> SyntheticDistribution:
    """`min_gap` plus an exponential. A gap past `timeout` becomes uniform within `jitter` of it."""

    def sample_gaps(rng: Generator, after_long_gap: Array) -> Array:
        gaps = min_gap + rng.exponential(np.where(after_long_gap, 2.0, 1.0))
        return np.where(gaps < timeout, gaps, timeout + jitter * rng.random(len(after_long_gap)))

    def compute_density(gaps: Array, after_long_gap: Array) -> Array:
        mean = np.where(after_long_gap, 2.0, 1.0)
        survival = np.exp((min_gap - gaps.clip(max=timeout)) / mean)
        return survival * np.where(gaps < timeout, (gaps >= min_gap) / mean, 1 / jitter)

    return SyntheticDistribution(sample_gaps, compute_density, 1.5)


DISTRIBUTIONS = {
    "smooth": _build_gamma(),
    "two boxes": _build_uniform_mixture(),
    "comb": _build_comb(),
    "time-outs": _build_timeouts(),
}

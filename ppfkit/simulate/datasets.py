"""The synthetic datasets of *Point Process Flows* (Mehrasa et al.), with their true processes."""

import math
from typing import NamedTuple

import numpy as np

from ppfkit import legacy_formats
from ppfkit.data.events import Events, Oracle

from .processes import Hawkes, Poisson
from .rates import Bumps

_DEFAULT_SEQUENCE_COUNTS = {"se": 20_000, "ip": 20_000, "ip+se": 40_000, "switching": 1000}
_SEQUENCE_LENGTH = 60
_SWITCHING_SEQUENCE_LENGTH = 15


class _CompletePoisson:
    """The paper's inhomogeneous Poisson process, conditioned on reaching 60 events (p = 0.987)."""

    def __init__(self) -> None:
        rate = Bumps([14, 18, 13, 17, 10, 13], [3, 6, 9, 12, 15, 18], 5)
        self.process, self.horizon = Poisson(rate), float(rate.edges[-1])
        mean_count = float(rate.integrate(np.zeros(1), np.array([self.horizon]))[0])
        p_incomplete = sum(
            mean_count**k * math.exp(-mean_count) / math.factorial(k)
            for k in range(_SEQUENCE_LENGTH)
        )
        self.log_complete = math.log1p(-p_incomplete)

    def sample(self, sequence_count: int, seed: int) -> np.ndarray:
        candidate_count = sequence_count + sequence_count // 10 + 100
        events = self.process.sample(candidate_count, _SEQUENCE_LENGTH, self.horizon, seed)
        is_complete = events.lengths == _SEQUENCE_LENGTH
        times = events.times[is_complete[events.sequence_indices]]
        return times.reshape(-1, _SEQUENCE_LENGTH)[:sequence_count]

    def sequence_log_likelihoods(self, events: Events) -> np.ndarray:
        return self.process.sequence_log_likelihoods(events) - self.log_complete


class _EqualMixture(NamedTuple):
    """An equal mixture of two processes, in which each sequence's component is latent."""

    first: Oracle
    second: Oracle

    def sequence_log_likelihoods(self, events: Events) -> np.ndarray:
        log_likelihoods = (component.sequence_log_likelihoods(events) for component in self)
        return np.logaddexp(*log_likelihoods) - math.log(2)


class _Switching:
    """Gaps are N(4, 1) at even positions, and N(4, 1) or N(10, 1) at odd ones, truncated at 0."""

    def sample(self, sequence_count: int, seed: int) -> np.ndarray:
        gaps = np.empty((sequence_count, _SWITCHING_SEQUENCE_LENGTH))
        for i, row in enumerate(gaps):
            rng = np.random.default_rng([seed, i])
            means = 4 + 6 * (np.arange(len(row)) % 2 * rng.integers(2, size=len(row)))
            row[:] = rng.normal(means)
            while (is_rejected := row <= 0).any():
                row[is_rejected] = rng.normal(means[is_rejected])
        return gaps.cumsum(1)

    def sequence_log_likelihoods(self, events: Events) -> np.ndarray:
        gaps, sequence_indices = events.gaps[events.scored], events.sequence_indices[events.scored]
        short_log_probs, long_log_probs = (
            -0.5 * (gaps - mean) ** 2 - math.log(math.sqrt(math.pi / 2) * math.erfc(-mean / 2**0.5))
            for mean in (4, 10)
        )
        mixture_log_probs = np.logaddexp(short_log_probs, long_log_probs) - math.log(2)
        is_odd = (events.scored - events.offsets[sequence_indices]) % 2 == 1
        log_probs = np.where(is_odd, mixture_log_probs, short_log_probs)
        return np.bincount(sequence_indices, log_probs, len(events))


def paper_dataset(name: str, n_sequences: int | None = None, seed: int = 0) -> Events:
    """Generate a synthetic dataset of *Point Process Flows* (Mehrasa et al.).

    - "se": 20,000 sequences of 60 events from the self-exciting (Hawkes) process with intensity
      `1 + sum over t_k < t of 0.8 * exp(-(t - t_k))`.
    - "ip": 20,000 sequences of 60 events from the inhomogeneous Poisson process with intensity
      `Bumps([14, 18, 13, 17, 10, 13], [3, 6, 9, 12, 15, 18], 5)`, conditioned on reaching 60.
    - "ip+se": 40,000 sequences that alternate between the two. The oracle is their equal mixture.
    - "switching": 1,000 sequences of 15 events. Gaps at even positions, counted from 0, are
      N(4, 1), and the others an equal mixture of N(4, 1) and N(10, 1), each truncated at zero.

    Args:
        name: One of "se", "ip", "ip+se" and "switching".
        n_sequences: The number of sequences. The default is the paper's, listed above.
        seed: The random seed.

    Returns:
        Unmarked sequences that start at time 0, with a 70/10/20 split and an `oracle` whose
        `sequence_log_likelihoods(events)` gives the true log-likelihoods.

    Raises:
        ValueError: If `name` is unknown, or `n_sequences` is not positive.

    Examples:
        >>> import ppfkit
        >>> events = ppfkit.paper_dataset("switching")
        >>> [len(split) for split in events.split()]
        [700, 100, 200]
        >>> log_likelihood = events.oracle.sequence_log_likelihoods(events).mean() / 15
        >>> bool(abs(log_likelihood + 1.741) < 0.02)  # The paper's true value per event is -1.741.
        True
    """
    if name not in _DEFAULT_SEQUENCE_COUNTS:
        raise ValueError(
            f"there is no built-in data set {name!r}; choose from {list(_DEFAULT_SEQUENCE_COUNTS)}"
        )
    sequence_count = _DEFAULT_SEQUENCE_COUNTS[name] if n_sequences is None else n_sequences
    if sequence_count < 1:
        raise ValueError(f"n_sequences must be positive; got {sequence_count}")
    oracle: Oracle
    if name == "se":
        oracle = hawkes = Hawkes(mu=1.0, alpha=0.8, beta=1.0)
        events = hawkes.sample(sequence_count, _SEQUENCE_LENGTH, seed=2 * seed)
        times = events.times.reshape(sequence_count, -1)
    elif name == "ip":
        oracle = poisson = _CompletePoisson()
        times = poisson.sample(sequence_count, 2 * seed + 1)
    elif name == "switching":
        oracle = switching = _Switching()
        times = switching.sample(sequence_count, seed)
    else:
        half_count = (sequence_count + 1) // 2
        ip, se = paper_dataset("ip", half_count, seed), paper_dataset("se", half_count, seed)
        assert ip.oracle and se.oracle
        oracle = _EqualMixture(ip.oracle, se.oracle)
        times = np.hstack([half.times.reshape(-1, _SEQUENCE_LENGTH) for half in (ip, se)])
        times = times.reshape(-1, _SEQUENCE_LENGTH)[:sequence_count]
    fractions = (np.arange(sequence_count) + 0.5) / sequence_count
    splits = np.searchsorted([0.7, 0.8], fractions).astype(np.int8)
    offsets = np.arange(sequence_count + 1) * times.shape[1]
    return Events.from_arrays(times.ravel(), offsets, starts=0.0, splits=splits, oracle=oracle)


legacy_formats.install_moved_classes(__name__)

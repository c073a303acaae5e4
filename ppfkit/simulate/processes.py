"""Hawkes and Poisson processes."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ppfkit.data.events import Events, compute_offsets, require_events

from . import kernels
from .rates import make_rate, require_finite, require_non_negative
from .sampling import Sampler

_DEFAULT_MAX_EVENTS = 200_000_000
_DEFAULT_MAX_SUPERCRITICAL_EVENTS = 10_000_000
_MAX_JUMP_MATRIX_SIZE = 50_000_000


class _ExcitationPath(NamedTuple):
    """The excitation along observed sequences. Integrals are summed over all dimensions."""

    event_values: np.ndarray  # [event]: in the event's dimension, just before the event.
    event_integrals: np.ndarray  # [event]: up to the event.
    sequence_integrals: np.ndarray  # [sequence]: up to the end time.
    final_terms: np.ndarray  # [sequence, term]: at the end time.


def _build_excitation(alpha: np.ndarray, beta: np.ndarray) -> kernels.Excitation:
    """Merge the exponential kernels that share a decay rate and a target into one term each."""
    dimension_count = len(alpha)
    targets, sources = np.nonzero(alpha)
    decays, decay_indices = np.unique(beta[targets, sources], return_inverse=True)
    keys, term_indices = np.unique(decay_indices * dimension_count + targets, return_inverse=True)
    if len(keys) * dimension_count > _MAX_JUMP_MATRIX_SIZE:
        raise ValueError(
            f"beta has {len(decays):,} distinct decay rates, too many for {dimension_count} "
            "dimensions; use fewer distinct values"
        )
    jumps = np.zeros((dimension_count, len(keys)))
    jumps[sources, term_indices] = alpha[targets, sources]
    return kernels.Excitation(decays[keys // dimension_count], keys % dimension_count, jumps)


def _require_non_negative_integer(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be a non-negative integer; got {value!r}")
    return int(value)


class Hawkes:
    """A multivariate Hawkes process with exponential kernels, with exact samples and likelihoods.

    Given earlier events at times `t_k` in dimensions `m_k`, the intensity of dimension `i` is

        lambda_i(t) = mu_i(t) + sum over t_k < t of alpha[i, m_k] * exp(-beta[i, m_k] * (t - t_k)).

    With several dimensions, an event's mark is its dimension, named "0", "1" and so on.

    Args:
        mu: The baseline in events per unit time: a number, a `Bumps`, `Piecewise` or
            `RateFunction`, or a list with one of these for each dimension.
        alpha: The jump in intensity that an event causes, in events per unit time: a number in one
            dimension, or a square matrix in which `alpha[i, j]` is the effect of `j` on `i`.
        beta: The decay rate per unit time: a number, or a matrix that broadcasts to `alpha`.

    Attributes:
        alpha: The jumps, shape [dimension, dimension].
        beta: The decay rates, shape [dimension, dimension].
        branching_ratio: The spectral radius of `alpha / beta`: the growth factor from one
            generation of offspring to the next. At 1 or more, the intensity grows without bound.

    Raises:
        ValueError: If a value is negative or not finite, `beta` is zero, or the shapes disagree.

    Examples:
        >>> import ppfkit
        >>> process = ppfkit.Hawkes(mu=[0.5, 0.1], alpha=[[0.2, 1.0], [1.0, 0.2]], beta=2.0)
        >>> round(process.branching_ratio, 3)
        0.6
        >>> process.sample(3, n_events=60, seed=0)
        Events(3 sequences, 180 events, 2 marks)
    """

    def __init__(self, mu: Any = 1.0, alpha: Any = 0.8, beta: Any = 1.0) -> None:
        self.alpha = np.atleast_2d(require_non_negative("alpha", alpha))
        decays = require_non_negative("beta", beta, allow_zero=False)
        dimension_count = len(self.alpha)
        self.rates = [make_rate(rate) for rate in (mu if np.ndim(mu) else [mu] * dimension_count)]
        if self.alpha.shape != (len(self.rates),) * 2:
            raise ValueError(
                f"alpha must be a square matrix with a row for each of mu's {len(self.rates)} "
                f"dimensions; got shape {np.shape(alpha)}"
            )
        if decays.size > 1 and (decays.ndim != 2 or not {*decays.shape} <= {1, dimension_count}):
            raise ValueError(
                f"beta must be a number or a matrix that broadcasts to {self.alpha.shape} (a "
                "column for one decay per target, a row for one per source); "
                f"got shape {decays.shape}"
            )
        self.beta = np.broadcast_to(decays, self.alpha.shape)
        self._excitation = _build_excitation(self.alpha, self.beta)
        self._sampler = Sampler(self.rates, self._excitation)
        self._names = tuple(map(str, range(dimension_count))) if dimension_count > 1 else ()
        self.branching_ratio = float(np.abs(np.linalg.eigvals(self.alpha / self.beta)).max())

    def sample(
        self,
        n_sequences: int = 1,
        n_events: int | None = None,
        t_end: float | None = None,
        seed: int | None = None,
        *,
        history: Events | None = None,
        max_events: int | None = None,
        threads: int | None = None,
    ) -> Events:
        """Sample sequences from time 0 until `n_events` or `t_end`, whichever is reached first.

        Args:
            n_sequences: The number of independent sequences.
            n_events: The maximum number of events in each sequence.
            t_end: The time at which the sequences end.
            seed: A non-negative integer, or None for fresh entropy. Sequence `i` depends only on
                `seed` and `i`, and not on `n_sequences` or `threads`.
            history: Events to continue: one sequence, or one for each sample. Sampling then starts
                at the window's end or, if that is unknown, at the last event. Only the new events
                are returned and counted, and their likelihoods are conditional on `history`.
            max_events: The limit on the total number of events. The default is 200 million, or 10
                million if `branching_ratio` is at least 1 and `n_events` is None.
            threads: The maximum number of threads. The default is the number of CPUs.

        Returns:
            The sequences, with this process as their `oracle`. Each window's start is known, and
            so is its end unless `n_events` stopped the sequence.

        Raises:
            ValueError: If an argument is invalid, `n_events` and `t_end` are both None,
                `max_events` would be exceeded, or the rate decays to zero before `n_events` and
                there is no `t_end`. A result is never truncated silently.

        Examples:
            >>> import ppfkit
            >>> process = ppfkit.Hawkes(mu=1.0, alpha=0.8, beta=1.0)
            >>> past = process.sample(1, t_end=10, seed=0)
            >>> continuations = process.sample(2, n_events=5, seed=1, history=past)
            >>> continuations.starts.tolist(), continuations.lengths.tolist()
            ([10.0, 10.0], [5, 5])
        """
        sequence_count = _require_non_negative_integer("n_sequences", n_sequences)
        if n_events is None and t_end is None:
            raise ValueError("n_events and t_end are both None; pass at least one")
        end_time = math.inf if t_end is None else float(require_finite("t_end", t_end))
        is_explosive = self.branching_ratio >= 1 and n_events is None
        if max_events is None:
            max_events = _DEFAULT_MAX_SUPERCRITICAL_EVENTS if is_explosive else _DEFAULT_MAX_EVENTS
        max_length = max_events + 1
        if n_events is not None:
            max_length = _require_non_negative_integer("n_events", n_events)
        expected_count: float = sequence_count * max_length
        if sequence_count > max_events or (t_end is None and expected_count > max_events):
            raise self._make_event_limit_error(max_events)
        start_times, initial_terms = self._compute_initial_state(history, sequence_count)
        if (start_times > end_time).any():
            raise ValueError(f"t_end={end_time:g} is before the start time {start_times.max():g}")
        if not sequence_count:
            return Events.from_arrays(np.empty(0), compute_offsets([]), mark_names=self._names)

        entropy = None if seed is None else _require_non_negative_integer("seed", seed)
        rng_state = np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]
        seeds = kernels.generate_seeds(rng_state, sequence_count)
        task = kernels.SamplingTask(
            seeds, start_times, initial_terms, end_time, min(max_length, max_events + 1), max_events
        )
        if t_end is not None:
            baseline_count = self._sampler.estimate_candidate_count(task)
            if baseline_count > 2 * max_events and (
                n_events is None or expected_count > max_events
            ):
                raise self._make_event_limit_error(max_events)
            count_with_offspring = baseline_count / max(1 - self.branching_ratio, 0.05)
            expected_count = min(expected_count, max_events, count_with_offspring)
        arrays = self._sampler.sample(task, expected_count, threads)
        if arrays is None:
            raise self._make_event_limit_error(max_events)
        times, marks, lengths = arrays
        if t_end is None and lengths.min() < max_length:
            raise ValueError(
                f"the rate decays to zero permanently, and sequence {lengths.argmin()} ended after "
                f"{lengths.min()} of n_events={max_length} events. Pass t_end to accept shorter "
                "sequences."
            )
        return Events.from_arrays(
            times,
            compute_offsets(lengths),
            marks=marks,
            starts=start_times,
            # A sequence that n_events stopped was not observed after its last event.
            ends=np.where(lengths < max_length, end_time, np.nan),
            mark_names=self._names,
            oracle=self,
            history=history,
        )

    def _make_event_limit_error(self, max_events: int) -> ValueError:
        ratio = self.branching_ratio
        cause = f"the process explodes (branching ratio {ratio:.4g}): " if ratio >= 1 else ""
        return ValueError(
            f"{cause}the sample would exceed max_events={max_events:,}. Reduce n_sequences, "
            "n_events or t_end, or increase max_events."
        )

    def _compute_initial_state(
        self, history: Events | None, sequence_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start times ([sequence]) and the excitation there ([sequence, term])."""
        if history is None:
            term_count = len(self._excitation.decays)
            return np.zeros(sequence_count), np.zeros((sequence_count, term_count))
        if len(history) not in (1, sequence_count):
            raise ValueError(
                f"history must have 1 or {sequence_count} sequences; got {len(history)}"
            )
        start_times = np.nan_to_num(require_events(history).get_end_times())
        terms = self._integrate_excitation(history, start_times).final_terms
        repeat_count = sequence_count // len(history)
        return np.repeat(start_times, repeat_count), np.repeat(terms, repeat_count, 0)

    def _get_event_dimensions(self, events: Events) -> np.ndarray:
        """Match marks to dimensions by name, since files do not preserve mark indices."""
        require_events(events)
        if not self._names:
            return np.zeros(len(events.times), np.int32)
        if not events.mark_names or not set(events.mark_names) <= set(self._names):
            raise ValueError(
                f"the marks must be dimensions from 0 to {self._names[-1]}; got {events.mark_names}"
            )
        return np.array(events.mark_names).astype(np.int32)[events.marks]

    def _integrate_excitation(self, events: Events, end_times: np.ndarray) -> _ExcitationPath:
        dimensions = self._get_event_dimensions(events)
        _, terms = self._compute_initial_state(events.history, len(events))
        start_times, end_times = np.nan_to_num(events.first_times), np.nan_to_num(end_times)
        values, event_integrals, sequence_integrals = kernels.integrate_excitation(
            self._excitation,
            events.times,
            dimensions,
            events.offsets,
            start_times,
            end_times,
            terms,
        )
        return _ExcitationPath(values, event_integrals, sequence_integrals, terms)

    def _integrate_baseline(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return sum((rate.integrate(low, high) for rate in self.rates), np.zeros(len(low)))

    def intensity(self, events: Events, at: Any = None) -> np.ndarray:
        """Compute the conditional intensity `lambda_i(t)`, given the events before `t`.

        Args:
            events: The observed sequences. With `at`, exactly one.
            at: The times at which to evaluate every dimension, in any order. By default, each
                event's dimension is evaluated just before that event.

        Returns:
            Intensities in events per unit time: shape [event], or [time, dimension] with `at`.

        Raises:
            ValueError: If the marks are not dimensions of this process, or `at` is passed with
                several sequences or precedes the end of `events.history`.

        Examples:
            >>> import ppfkit
            >>> process = ppfkit.Hawkes(mu=1.0, alpha=0.8, beta=1.0)
            >>> events = ppfkit.read_events([[1.0, 2.0]])
            >>> process.intensity(events).round(3).tolist()  # 1, and 1 + 0.8 / e
            [1.0, 1.294]
            >>> process.intensity(events, at=[0.5, 3.0]).round(3).tolist()
            [[1.0], [1.403]]
        """
        dimensions = self._get_event_dimensions(events)
        if at is None:
            intensities = self._integrate_excitation(events, events.last_times).event_values
            for dimension, rate in enumerate(self.rates):
                mask = dimensions == dimension
                intensities[mask] += rate(events.times[mask])
            return intensities
        if len(events) != 1:
            raise ValueError(f"`at` requires one sequence, such as events[0]; got {len(events)}")
        query_times = require_finite("at", at).ravel()
        intensities = np.stack([rate(query_times) for rate in self.rates], 1)
        (start_time,), (terms,) = self._compute_initial_state(events.history, 1)
        if events.history is None:
            start_time = -math.inf
        elif (query_times < start_time).any():
            raise ValueError(
                f"`at` must not precede the end of events.history, {start_time:g}; "
                f"got {query_times.min():g}"
            )
        order = np.argsort(query_times)
        intensities[order] += kernels.evaluate_excitation(
            self._excitation, events.times, dimensions, query_times[order], start_time, terms
        )
        return intensities

    def compensator(self, events: Events) -> np.ndarray:
        """Compute the compensator, the integral of `sum over i of lambda_i(t)`, at each event.

        The integral starts at the window's start or, if that is unknown, at the first event. If
        this process generated the events, its increments are independent Exponential(1) variables.

        Args:
            events: The observed sequences.

        Returns:
            The compensator at each event, shape [event].

        Raises:
            ValueError: If the marks are not dimensions of this process.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[1.0, 2.0]], start=0)
            >>> process = ppfkit.Hawkes(mu=1.0, alpha=0.8, beta=1.0)
            >>> process.compensator(events).round(3).tolist()  # 1, and 2 + 0.8 * (1 - 1 / e)
            [1.0, 2.506]
        """
        start_times = require_events(events).first_times[events.sequence_indices]
        path = self._integrate_excitation(events, events.last_times)
        return path.event_integrals + self._integrate_baseline(start_times, events.times)

    def sequence_log_likelihoods(self, events: Events) -> np.ndarray:
        """Compute each sequence's log-likelihood, treating times as continuous.

        For scored events at times `t_k` in dimensions `m_k`, it is

            sum over k of log lambda_{m_k}(t_k) - integral from S to T of sum over i of lambda_i(t).

        The conventions are those of the models. If the window's start is unknown, the first event
        is conditioned on and not scored. `S` is the last unscored event, or else the start. `T` is
        the window's end, so that the last gap is right-censored, or else the last event.

        Args:
            events: The observed sequences.

        Returns:
            The log-likelihoods in nats, shape [sequence]. An event at zero intensity gives -inf.

        Raises:
            ValueError: If the marks are not dimensions of this process.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[1.0, 2.0], [4.0]], start=0, end=5)
            >>> process = ppfkit.Poisson(2.0)
            >>> process.sequence_log_likelihoods(events).round(3).tolist()  # n log 2 - 10
            [-8.614, -9.307]
        """
        end_times = require_events(events).get_end_times()
        path = self._integrate_excitation(events, end_times)
        integrals, start_times = path.sequence_integrals, events.starts.copy()
        has_unscored = events.first_scored_positions > 0
        last_unscored = (events.offsets[:-1] + events.first_scored_positions - 1)[has_unscored]
        start_times[has_unscored] = events.times[last_unscored]
        integrals[has_unscored] -= path.event_integrals[last_unscored]
        has_start = ~np.isnan(start_times)
        integrals[has_start] += self._integrate_baseline(
            start_times[has_start], end_times[has_start]
        )
        with np.errstate(divide="ignore"):
            log_intensities = np.log(self.intensity(events)[events.scored])
        sequence_indices = events.sequence_indices[events.scored]
        return np.bincount(sequence_indices, log_intensities, len(events)) - integrals

    def log_likelihood(self, events: Events) -> float:
        """Compute the log-likelihood per scored event.

        Args:
            events: The observed sequences.

        Returns:
            The sum of `sequence_log_likelihoods` divided by the number of scored events, in nats.

        Raises:
            ValueError: If no event is scored, or the marks are not dimensions of this process.

        Examples:
            >>> import ppfkit
            >>> events = ppfkit.read_events([[1.0, 2.0]], start=0, end=5)
            >>> round(ppfkit.Poisson(2.0).log_likelihood(events), 3)  # (2 log 2 - 10) / 2
            -4.307
        """
        if not len(require_events(events).scored):
            raise ValueError("no event is scored; sequence_log_likelihoods gives the totals")
        return float(self.sequence_log_likelihoods(events).sum() / len(events.scored))


class Poisson(Hawkes):
    """A Poisson process, homogeneous or not: a `Hawkes` process without excitation.

    Its intensity is `rate(t)`, whatever the history. Events at times `t_k` in a window from `S` to
    `T` have the log-likelihood `sum over k of log rate(t_k) - integral from S to T of rate(t)`.

    Args:
        rate: The intensity in events per unit time: a number, a `Bumps`, `Piecewise` or
            `RateFunction`, or a function of an array of times. A list has one for each mark.
        bound: An upper bound on `rate`, required if that is a plain function.

    Raises:
        ValueError: If a rate is negative or not finite, or a function has no positive `bound`.

    Examples:
        >>> import numpy as np, ppfkit
        >>> round(float(ppfkit.Poisson(2.0).sample(1000, t_end=10, seed=0).lengths.mean()))
        20
        >>> ppfkit.Poisson(lambda t: 2 + np.sin(t), bound=3).sample(2, n_events=5, seed=0)
        Events(2 sequences, 10 events, 0 marks)
    """

    def __init__(self, rate: Any, bound: float | None = None) -> None:
        rates = [make_rate(item, bound) for item in (rate if np.ndim(rate) else [rate])]
        super().__init__(rates, np.zeros((len(rates),) * 2))

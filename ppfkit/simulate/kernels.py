"""The Numba kernels. They share one file, because Numba's cache ignores changes to other files.

A Hawkes process's excitation is a vector of exponentially decaying terms; see `Excitation`.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

# parallel=True would load a second OpenMP runtime, and crash forked child processes.
compile_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
compile_inline = numba.njit(inline="always", error_model="numpy")


class Excitation(NamedTuple):
    """The parameters of the excitation terms, which are sorted by decay rate."""

    decays: np.ndarray  # [term]: the decay rate.
    targets: np.ndarray  # [term]: the dimension to whose intensity the term is added.
    jumps: np.ndarray  # [dimension, term]: the increase at an event of that dimension.


class Envelope(NamedTuple):
    """Piecewise-constant bounds on the baseline rates, for thinning."""

    edges: np.ndarray  # [interval]: the end of each interval. The last is inf.
    cumulative_upper_bounds: np.ndarray  # [interval, dimension]: summed over dimensions.
    lower_bounds: np.ndarray  # [interval, dimension]
    bumps: np.ndarray  # [bump, 3]: weight, centre and width, for the rate between the bounds.
    bump_offsets: np.ndarray  # [dimension + 1]: the rows of `bumps` for each dimension.


class Arrivals(NamedTuple):
    """Baseline events that were sampled in advance, and that replace thinning of the envelope."""

    times: np.ndarray
    marks: np.ndarray
    offsets: np.ndarray  # [sequence + 1], or empty if the kernel samples the baseline itself.


class SamplingTask(NamedTuple):
    """The initial conditions and the stopping rules for a batch of sequences."""

    seeds: np.ndarray  # [sequence]: the initial state of the random number generator.
    start_times: np.ndarray  # [sequence]
    initial_terms: np.ndarray  # [sequence, term]: the excitation at the start time.
    end_time: float
    max_length: int  # Each sequence stops after this many events.
    max_events: int  # Sampling is aborted once the total exceeds this.


def _build_ziggurat() -> tuple[np.ndarray, np.ndarray]:
    """Return the widths and heights of 256 equal-area layers under exp(-x) (Marsaglia, Tsang)."""
    tail_start = 7.69711747013105
    area = (tail_start + 1) * math.exp(-tail_start)
    widths = [tail_start + 1, tail_start]
    while len(widths) < 256:
        widths.append(-math.log(math.exp(-widths[-1]) + area / widths[-1]))
    return np.array([*widths, 0]), np.exp(-np.array([*widths, 0]))


_ZIGGURAT_WIDTHS, _ZIGGURAT_HEIGHTS = _build_ziggurat()
_MAX_ANCHOR_DISTANCE = 30.0  # In units of 1 / beta; see `sample_by_inversion`.


@compile_inline
def _sample_bits(rng_state: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Advance SplitMix64, whose 64-bit state stays in a register, and return (state, bits)."""
    rng_state += np.uint64(0x9E3779B97F4A7C15)
    bits = (rng_state ^ (rng_state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return rng_state, bits ^ (bits >> np.uint64(31))


@compile_inline
def _convert_to_uniform(bits: np.uint64) -> float:
    """Map the high 52 bits to the open interval (0, 1)."""
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@compile_inline
def _sample_uniform(rng_state: np.uint64) -> tuple[np.uint64, float]:
    rng_state, bits = _sample_bits(rng_state)
    return rng_state, _convert_to_uniform(bits)


@compile_inline
def _sample_exponential(rng_state: np.uint64) -> tuple[np.uint64, float]:
    """Sample Exponential(1) with the ziggurat method."""
    offset = 0.0
    while True:
        rng_state, bits = _sample_bits(rng_state)
        layer = bits & np.uint64(255)
        next_layer = layer + np.uint64(1)
        x = _convert_to_uniform(bits) * _ZIGGURAT_WIDTHS[layer]
        if x < _ZIGGURAT_WIDTHS[next_layer]:
            break
        if layer == 0:  # The distribution is memoryless, so its tail is a shifted copy.
            offset += _ZIGGURAT_WIDTHS[1]
            continue
        rng_state, u = _sample_uniform(rng_state)
        bottom, top = _ZIGGURAT_HEIGHTS[layer], _ZIGGURAT_HEIGHTS[next_layer]
        if bottom + u * (top - bottom) < math.exp(-x):
            break
    return rng_state, offset + x


@compile_kernel
def generate_seeds(rng_state: np.uint64, count: int) -> np.ndarray:
    seeds = np.empty(count, np.uint64)
    for i in range(count):
        rng_state, seeds[i] = _sample_bits(rng_state)
    return seeds


@compile_inline
def _compute_bump_rate(bumps: np.ndarray, start_index: int, end_index: int, t: float) -> float:
    total = 0.0
    for b in range(start_index, end_index):
        z = (t - bumps[b, 1]) / bumps[b, 2]
        total += bumps[b, 0] / bumps[b, 2] * math.exp(-0.5 * z * z)
    return total / math.sqrt(2 * math.pi)


@compile_kernel
def integrate_bump_tails(bumps: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Integrate the sum of the bumps from each time to infinity."""
    integrals = np.zeros(len(times))
    for i, t in enumerate(times):
        for weight, centre, width in bumps:
            integrals[i] += 0.5 * weight * math.erfc((t - centre) / (width * math.sqrt(2)))
    return integrals


@compile_inline
def _apply_decay(terms: np.ndarray, decays: np.ndarray, dt: float) -> float:
    """Advance `terms` by `dt` in place, and return their sum."""
    total, factor, decay = 0.0, 1.0, 0.0
    for k in range(len(terms)):
        if decays[k] != decay:
            decay = decays[k]
            factor = math.exp(-decay * dt)
        terms[k] *= factor
        total += terms[k]
    return total


@compile_inline
def _apply_jumps(terms: np.ndarray, jumps: np.ndarray, mark: int) -> float:
    """Add an event of dimension `mark` to `terms` in place, and return their sum."""
    total = 0.0
    for k in range(len(terms)):
        terms[k] += jumps[mark, k]
        total += terms[k]
    return total


@compile_kernel
def sample_by_thinning(
    envelope: Envelope,
    arrivals: Arrivals,
    excitation: Excitation,
    task: SamplingTask,
    times: np.ndarray,
    marks: np.ndarray,
    lengths: np.ndarray,
) -> int:
    """Thin the baseline and the excitation separately, and merge their events.

    Fills `times`, `marks` and `lengths`, and returns the number of events. Events beyond the
    capacity of `times` are counted but not stored.
    """
    edges, upper_bounds, lower_bounds, bumps, bump_offsets = envelope
    decays, targets, jumps = excitation
    dimension_count, event_count = upper_bounds.shape[1], 0
    terms = np.empty(len(decays))
    for i, rng_state in enumerate(task.seeds):
        start_index, t = event_count, task.start_times[i]
        stop_index = min(start_index + task.max_length, task.max_events + 1)
        terms[:] = task.initial_terms[i]
        excitation_bound = float(terms.sum())  # The excitation only decays until the next event.
        interval = np.searchsorted(edges, t, side="right")
        arrival_index = arrivals.offsets[i] if len(arrivals.offsets) else 0
        arrival_time, arrival_mark, has_arrival = t, 0, False
        while event_count < stop_index:
            # Find the baseline's next event, unless one is still pending.
            if not has_arrival and len(arrivals.offsets):
                arrival_time = math.inf
                if arrival_index < arrivals.offsets[i + 1]:
                    arrival_time = arrivals.times[arrival_index]
                    arrival_mark = arrivals.marks[arrival_index]
                arrival_index, has_arrival = arrival_index + 1, True
            while not has_arrival:
                rng_state, mass = _sample_exponential(rng_state)
                bound = upper_bounds[interval, dimension_count - 1]
                while interval < len(edges) - 1 and mass >= bound * (
                    edges[interval] - arrival_time
                ):
                    mass -= bound * (edges[interval] - arrival_time)
                    arrival_time, interval = edges[interval], interval + 1
                    bound = upper_bounds[interval, dimension_count - 1]
                arrival_time += mass / bound
                if arrival_time >= task.end_time:
                    break
                # One uniform height under the bound selects the dimension and decides acceptance.
                rng_state, u = _sample_uniform(rng_state)
                height, arrival_mark = u * bound, 0
                while (
                    arrival_mark < dimension_count - 1
                    and height >= upper_bounds[interval, arrival_mark]
                ):
                    arrival_mark += 1
                height -= upper_bounds[interval, arrival_mark - 1] if arrival_mark else 0.0
                has_arrival = height < lower_bounds[interval, arrival_mark]
                if not has_arrival:
                    start, end = bump_offsets[arrival_mark], bump_offsets[arrival_mark + 1]
                    has_arrival = height < _compute_bump_rate(bumps, start, end, arrival_time)
            # Propose an event from the excitation, and advance to the earlier of the two.
            has_arrival, candidate_time = True, math.inf
            if excitation_bound > 0:
                rng_state, mass = _sample_exponential(rng_state)
                candidate_time = t + mass / excitation_bound
            next_time = min(candidate_time, arrival_time)
            if next_time >= task.end_time:
                break
            total_excitation, t = _apply_decay(terms, decays, next_time - t), next_time
            if arrival_time <= candidate_time:
                mark, has_arrival = arrival_mark, False
            else:
                rng_state, u = _sample_uniform(rng_state)
                height, excitation_bound = u * excitation_bound, total_excitation
                if height >= total_excitation:
                    continue
                k = 0
                while k < len(terms) - 1 and height >= terms[k]:
                    height -= terms[k]
                    k += 1
                mark = targets[k]
            excitation_bound = _apply_jumps(terms, jumps, mark)
            if event_count < len(times):
                times[event_count] = t
                if dimension_count > 1:
                    marks[event_count] = mark
            event_count += 1
        lengths[i] = event_count - start_index
        if event_count > task.max_events:
            break
    return event_count


@compile_kernel
def sample_by_inversion(
    mu: float, alpha: float, beta: float, task: SamplingTask, times: np.ndarray, lengths: np.ndarray
) -> int:
    """Sample one dimension with a constant baseline, without rejection.

    The outputs are as in `sample_by_thinning`. `mass` is the integral of the remaining excitation,
    of which `tail_mass` lies after `anchor_time`. The excitation's next event occurs when an
    Exponential(1) amount of `mass` has been consumed. The branch condition thus needs no log or
    exp, so the CPU can resolve it before they finish. The anchor is the baseline's next arrival,
    unless that is so distant that times measured from it would lose precision.
    """
    event_count, mass_per_event, time_constant, mean_arrival_gap = 0, alpha / beta, 1 / beta, 1 / mu
    for i, rng_state in enumerate(task.seeds):
        start_index, anchor_time = event_count, task.start_times[i]
        stop_index = min(start_index + task.max_length, task.max_events + 1)
        mass = tail_mass = task.initial_terms[i, 0] * time_constant
        rng_state, standard_gap = _sample_exponential(rng_state)
        arrival_time = anchor_time + standard_gap * mean_arrival_gap
        while event_count < stop_index:
            rng_state, consumed_mass = _sample_exponential(rng_state)
            mass -= consumed_mass
            if mass > tail_mass:  # The excitation causes an event before the anchor.
                tail_fraction = tail_mass / mass
                t = anchor_time + time_constant * math.log(tail_fraction)
                mass += mass_per_event
                tail_mass += mass_per_event * tail_fraction
            else:
                is_arrival = anchor_time == arrival_time or tail_mass < 1e-20
                if is_arrival:
                    t, mass = arrival_time, tail_mass + mass_per_event
                    rng_state, standard_gap = _sample_exponential(rng_state)
                    arrival_time += standard_gap * mean_arrival_gap
                else:
                    t, mass = anchor_time, tail_mass
                anchor_time = min(arrival_time, t + _MAX_ANCHOR_DISTANCE * time_constant)
                tail_mass = mass * math.exp(-min(beta * (arrival_time - t), _MAX_ANCHOR_DISTANCE))
                if not is_arrival and t < task.end_time:
                    continue
            if t >= task.end_time:
                break
            if event_count < len(times):
                times[event_count] = t
            event_count += 1
        lengths[i] = event_count - start_index
        if event_count > task.max_events:
            break
    return event_count


@compile_kernel
def integrate_excitation(
    excitation: Excitation,
    times: np.ndarray,
    marks: np.ndarray,
    offsets: np.ndarray,
    start_times: np.ndarray,
    end_times: np.ndarray,
    sequence_terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Advance `sequence_terms` ([sequence, term]) in place from `start_times` to `end_times`.

    Returns:
        The excitation of each event's dimension just before the event, the integral of the total
        excitation up to each event, and that integral up to each sequence's end time.
    """
    decays, targets, jumps = excitation
    event_excitations, event_integrals = np.zeros(len(times)), np.empty(len(times))
    sequence_integrals = np.zeros(len(end_times))
    for i, terms in enumerate(sequence_terms):
        t = start_times[i]
        for e in range(offsets[i], offsets[i + 1] + 1):
            next_time = times[e] if e < offsets[i + 1] else end_times[i]
            dt, t = next_time - t, next_time
            decayed_fraction, decay = 0.0, 0.0
            for k in range(len(terms)):
                if decays[k] != decay:
                    decay = decays[k]
                    decayed_fraction = -math.expm1(-decay * dt)
                sequence_integrals[i] += terms[k] * decayed_fraction / decay
                terms[k] -= terms[k] * decayed_fraction
            if e < offsets[i + 1]:
                event_integrals[e] = sequence_integrals[i]
                for k in range(len(terms)):
                    event_excitations[e] += terms[k] if targets[k] == marks[e] else 0.0
                _apply_jumps(terms, jumps, marks[e])
    return event_excitations, event_integrals, sequence_integrals


@compile_kernel
def evaluate_excitation(
    excitation: Excitation,
    times: np.ndarray,
    marks: np.ndarray,
    query_times: np.ndarray,
    t: float,
    terms: np.ndarray,
) -> np.ndarray:
    """Return one sequence's excitation just before each sorted query time, as [query, dimension].

    `terms` is the excitation at time `t`, which precedes all the events and query times.
    """
    decays, targets, jumps = excitation
    result, e = np.zeros((len(query_times), len(jumps))), 0
    for q, query_time in enumerate(query_times):
        while e < len(times) and times[e] < query_time:
            _apply_decay(terms, decays, times[e] - t)
            _apply_jumps(terms, jumps, marks[e])
            e, t = e + 1, times[e]
        _apply_decay(terms, decays, query_time - t)
        t = query_time
        for k in range(len(terms)):
            result[q, targets[k]] += terms[k]
    return result

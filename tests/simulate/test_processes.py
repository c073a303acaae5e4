"""The simulators against theory, and their likelihoods against the quadratic-time definition."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

import ppfkit
from ppfkit import Bumps, Hawkes, Piecewise, Poisson, RateFunction

ALPHA = np.array([[0.2, 1.1, 0.0], [0.0, 0.4, 0.3], [0.9, 0.0, 0.1]])
BETA = np.array([[2.5, 3.0, 1.0], [1.0, 0.8, 2.5], [4.0, 1.0, 0.5]])


def compute_sine_rate(t):
    return 2 + 1.5 * np.sin(t)


PROCESSES = {
    "constant": Poisson(2.5),
    "bumps": Poisson(Bumps([40, 60, 5], [3, 20, 7], [4, 9, 0.05])),
    "piecewise": Poisson(Piecewise([1, 2, 4, math.inf], [5, 0, 1.5])),
    "function": Poisson(compute_sine_rate, bound=3.5),
    "loose bound": Poisson(compute_sine_rate, bound=35),
    "hawkes": Hawkes(0.7, 1.8, 2.5),
    "rare clusters": Hawkes(0.6, 95, 100),
    "varying baseline": Hawkes(Piecewise([0, 3, math.inf], [3, 0.5]), 0.2, 0.4),
    "shared decay": Hawkes([0.5, 0.1, 1.0], ALPHA, 2.5),
    "distinct decays": Hawkes([0.5, Bumps(9, 4, 2), Piecewise([2, 5], [1])], ALPHA, BETA),
    "function baseline": Hawkes(
        [RateFunction(compute_sine_rate, 4), 0.3, Bumps(9, 4, 2)], ALPHA, BETA
    ),
}
parametrize_processes = pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)


@parametrize_processes
def test_rescaled_gaps_are_unit_exponentials(process):
    events = process.sample(2000, n_events=25, seed=1)
    rescaled = np.diff(process.compensator(events).reshape(-1, 25), prepend=0)
    assert stats.kstest(rescaled.ravel(), "expon").pvalue > 1e-3
    assert abs(np.corrcoef(rescaled[:, 1:].ravel(), rescaled[:, :-1].ravel())[0, 1]) < 0.02


def test_exponential_sampler_has_the_correct_tail():
    gaps = Poisson(1.0).sample(1, 3_000_000, seed=0).gaps
    assert stats.kstest(gaps, "expon").pvalue > 1e-3
    assert stats.kstest(gaps[gaps > 7] - 7, "expon").pvalue > 1e-3
    assert stats.binomtest(int((gaps > 7.7).sum()), len(gaps), math.exp(-7.7)).pvalue > 1e-3


@pytest.mark.parametrize("beta", [2.5, BETA])
def test_mean_counts_of_an_asymmetric_process(beta):
    mu, decays = np.array([0.5, 0.1, 1.0]), np.broadcast_to(beta, (3, 3))
    # The means obey a linear ODE whose state is the 9 kernels, the 3 counts and a constant.
    intensity_matrix = np.hstack([np.repeat(np.eye(3), 3, 1), np.zeros((3, 3)), mu[:, None]])
    system = np.vstack(
        [ALPHA.reshape(9, 1) * np.tile(intensity_matrix, (3, 1)), intensity_matrix, np.zeros(13)]
    )
    system[:9, :9] -= np.diag(decays.ravel())
    events = Hawkes(mu, ALPHA, beta).sample(20_000, t_end=6, seed=0)
    counts = np.bincount(events.sequence_indices * 3 + events.marks, minlength=60_000).reshape(
        -1, 3
    )
    assert (abs(counts.mean(0) - linalg.expm(6 * system)[9:12, -1]) < 4 * stats.sem(counts)).all()


def test_mean_count_in_one_dimension():
    counts = Hawkes(0.7, 1.8, 2.5).sample(40_000, t_end=5, seed=0).lengths
    expected = 2.5 * 5 - 1.8 * -math.expm1(-0.7 * 5) / 0.7
    assert abs(counts.mean() - expected) < 4 * stats.sem(counts)


@parametrize_processes
@pytest.mark.parametrize("has_window", [True, False])
def test_likelihood_and_intensity_match_their_definitions(process, has_window):
    events = process.sample(1, t_end=8, seed=2)
    times, marks = events.times, events.marks

    def compute_intensities(t):
        ages, past_marks = (t - times)[times < t], marks[times < t]
        kernels = process.alpha[:, past_marks] * np.exp(-process.beta[:, past_marks] * ages)
        return np.array([rate(np.array(t)) for rate in process.rates]) + kernels.sum(1)

    query_times = [5.5, 0.3, times[2]]
    np.testing.assert_allclose(
        process.intensity(events, query_times), [compute_intensities(t) for t in query_times]
    )
    low, high = (0, 8) if has_window else times[[0, -1]]
    knots = np.unique(np.clip([*range(9), *times], low, high))
    integral = sum(
        integrate.quad(lambda t: compute_intensities(t).sum(), *limits)[0]
        for limits in itertools.pairwise(knots)
    )
    log_intensities = [
        math.log(compute_intensities(t)[mark]) for t, mark in zip(times, marks, strict=True)
    ]
    if not has_window:
        log_intensities = log_intensities[1:]
        events = events.replace(starts=np.array([np.nan]), ends=np.array([np.nan]))
    expected = (sum(log_intensities) - integral) / len(log_intensities)
    assert process.log_likelihood(events) == pytest.approx(expected)


@parametrize_processes
def test_sequence_depends_only_on_the_seed_and_its_index(process):
    np.random.seed(0)
    small = process.sample(3, t_end=9, seed=5)
    large = process.sample(3000, t_end=9, seed=5, threads=3)
    assert np.array_equal(small.times, large[:3].times)
    assert np.array_equal(small.marks, large[:3].marks)
    serial = process.sample(3000, t_end=9, seed=5, threads=1)
    assert np.array_equal(serial.times, large.times) and np.array_equal(serial.marks, large.marks)
    assert small.times[0] != process.sample(3, t_end=9, seed=6).times[0]
    assert np.random.rand() == np.random.RandomState(0).rand()


@given(st.sampled_from(list(PROCESSES)), st.integers(0, 30), st.floats(0, 10), st.integers(0, 99))
def test_sampling_stops_at_the_earlier_of_n_events_and_t_end(name, n_events, t_end, seed):
    capped, uncapped = (PROCESSES[name].sample(4, n, t_end, seed) for n in (n_events, None))
    for times, uncapped_times in zip(capped.sequences(), uncapped.sequences(), strict=True):
        assert np.array_equal(times, uncapped_times[:n_events]) and (uncapped_times < t_end).all()
    assert np.array_equal(np.isnan(capped.ends), capped.lengths == n_events)


@pytest.mark.parametrize("name", ["hawkes", "distinct decays", "function baseline"])
def test_continuation_has_the_distribution_of_an_uninterrupted_sample(name):
    process = PROCESSES[name]
    history = process.sample(4000, t_end=4, seed=0)
    reference = process.sample(4000, t_end=5, seed=1)
    continuation = process.sample(4000, t_end=5, seed=2, history=history)
    reference_counts = np.bincount(reference.sequence_indices, reference.times > 4, 4000)
    assert continuation.times.min() > 4
    assert stats.ks_2samp(continuation.lengths, reference_counts).pvalue > 1e-3
    assert stats.ks_2samp(history.lengths + continuation.lengths, reference.lengths).pvalue > 1e-3


@pytest.mark.parametrize("name", ["hawkes", "distinct decays"])
def test_nested_continuations_condition_on_the_full_history(name):
    process = PROCESSES[name]
    segments = [process.sample(2, t_end=4, seed=0)]
    for end in 4.2, 6:
        segments.append(process.sample(2, t_end=end, seed=1, history=segments[-1]))
    times, marks = (
        np.concatenate([getattr(segment[1], key) for segment in segments])
        for key in ("times", "marks")
    )
    concatenated = segments[0][1].replace(
        times=times, marks=marks, offsets=np.array([0, len(times)]), ends=np.array([6.0])
    )
    total = sum(process.sequence_log_likelihoods(segment)[1] for segment in segments)
    assert total == pytest.approx(process.sequence_log_likelihoods(concatenated)[0])
    np.testing.assert_allclose(
        process.intensity(segments[2][1], [4.3]), process.intensity(concatenated, [4.3])
    )


def test_near_critical_sample_is_not_truncated():
    events = Hawkes(1, 0.999, 1).sample(3, t_end=1500, seed=0)
    assert len(events.times) > 500_000 and (events.last_times > 1499).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Hawkes(mu=-1), "rate must be finite and non-negative"),
        (lambda: Hawkes(alpha=math.nan), "alpha must be finite"),
        (lambda: Hawkes(beta=0), "beta must be finite and positive"),
        (lambda: Hawkes([1, 1], 0.5), "square matrix"),
        (lambda: Hawkes(1, ALPHA, [1, 2, 3]), "beta must be a number or a matrix"),
        (lambda: Bumps(1, 0, 0), "widths"),
        (lambda: Piecewise([0, 2, 1], [1, 1]), "edges must increase"),
        (lambda: Poisson(compute_sine_rate), "needs a bound"),
        (lambda: Hawkes().sample(1), "n_events and t_end are both None"),
        (lambda: Hawkes().sample(1, 2.5), "n_events must be a non-negative integer"),
        (lambda: Hawkes().sample(1, t_end=-1), "before the start"),
        (lambda: Hawkes(1, 2, 1).sample(50, t_end=1000), "explodes"),
        (lambda: Poisson(1e9).sample(1, t_end=1e9), "max_events"),
        (lambda: Poisson(1).sample(10**6, 10**6), "max_events"),
        (lambda: Poisson(1).sample(1, 5, max_events=0), "max_events=0"),
        (lambda: Poisson(Bumps(5, 0, 1)).sample(1, 100), "decays to zero permanently"),
        (lambda: Hawkes(0, 0.5, 1).sample(1, 1), "decays to zero permanently"),
        (lambda: Poisson(lambda t: np.exp(-t), 1).sample(9, 100), "has decayed to zero"),
        (lambda: Poisson(compute_sine_rate, 3).sample(1, 100, seed=0), "bound of 3"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "sequence_count", "length", "true_log_likelihood"),
    [
        ("se", 20_000, 60, 0.379),
        ("ip", 20_000, 60, 0.343),
        ("ip+se", 40_000, 60, 0.351),
        ("switching", 1000, 15, -1.741),
    ],
)
def test_paper_dataset_sizes_and_true_log_likelihood(
    name, sequence_count, length, true_log_likelihood
):
    events = ppfkit.paper_dataset(name)
    expected_sizes = [sequence_count * 7 // 10, sequence_count // 10, sequence_count // 5]
    assert [len(split) for split in events.split()] == expected_sizes
    assert (events.lengths == length).all() and events.resolution is None
    log_likelihoods = events.oracle.sequence_log_likelihoods(events) / length
    assert abs(log_likelihoods.mean() - true_log_likelihood) < 4 * stats.sem(log_likelihoods)

"""The multi-step forecast errors that `evaluate(horizon_events=)` reports."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppfkit
from ppfkit.inference.multistep_metrics import Continuation, aggregate_trajectories, compute_errors


def compute_transport_distance_by_brute_force(first, second, deletion_cost):
    (first_times, first_marks), (second_times, second_marks) = first, second
    costs = []
    for matching in itertools.product([None, *range(len(second_times))], repeat=len(first_times)):
        pairs = [(i, j) for i, j in enumerate(matching) if j is not None]
        is_injective = len({j for _, j in pairs}) == len(pairs)
        if is_injective and all(first_marks[i] == second_marks[j] for i, j in pairs):
            alignment_cost = sum(abs(first_times[i] - second_times[j]) for i, j in pairs)
            unmatched_count = len(first_times) + len(second_times) - 2 * len(pairs)
            costs.append(alignment_cost + deletion_cost * unmatched_count)
    return min(costs)


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 3))
def test_errors_match_brute_force(seed, length, mark_count):
    rng = np.random.default_rng(seed)
    gaps = rng.exponential(size=(2, 2, length)).round(1)
    marks = rng.integers(mark_count, size=gaps.shape)
    actual = compute_errors(*map(Continuation, gaps, marks), mark_count)
    for i in range(2):
        predicted_gaps, observed_gaps = gaps[:, i]
        predicted_marks, observed_marks = marks[:, i].tolist()
        predicted = predicted_gaps.cumsum(), predicted_marks
        observed = observed_gaps.cumsum(), observed_marks
        distances = [
            compute_transport_distance_by_brute_force(predicted, observed, deletion_cost)
            for deletion_cost in (0.05, 0.5, 1, 1.5, 2, 3, 4)
        ]
        count_errors = [
            predicted_marks.count(mark) - observed_marks.count(mark) for mark in range(mark_count)
        ]
        percentage_errors = [
            a != b and 200 * abs(a - b) / (a + b)
            for a, b in zip(predicted_gaps, observed_gaps, strict=True)
        ]
        expected = {
            "otd": np.mean(distances),
            "count_rmse": np.mean(np.square(count_errors)) ** 0.5,
            "gap_rmse": np.mean((predicted_gaps - observed_gaps) ** 2) ** 0.5,
            "smape": np.mean(percentage_errors),
        }
        assert {key: errors[i] for key, errors in actual.items()} == pytest.approx(expected)


def test_aggregate_is_the_mean_gap_and_the_most_frequent_mark():
    marks = np.array([[[0, 3], [2, 1], [2, 1], [1, 3], [4, 0]]])
    aggregate = aggregate_trajectories(np.arange(10.0).reshape(1, 5, 2), marks)
    assert aggregate.gaps.tolist() == [[4, 5]] and aggregate.marks.tolist() == [[2, 3]]


def test_deterministic_process_is_forecast_without_error():
    phases = np.arange(200) % 3
    marks = (phases[:, None] + np.arange(12)) % 3
    events = ppfkit.read_events(list((marks + 1).cumsum(1)), marks=list(marks), resolution=1)
    model = ppfkit.fit(events, hidden=8, epochs=15, learning_rate=0.03, progress=False)
    report = ppfkit.evaluate(model, events[:20].first([12] * 15 + [3] * 5), horizon_events=6)
    assert report["n_horizon_sequences"] == 15 and report["count_rmse"] == 0
    assert report["otd"] < 0.5 and report["gap_rmse"] < 0.05 and report["smape"] < 1
    with pytest.raises(ValueError, match="no sequence has 12 scored events"):
        ppfkit.evaluate(model, events, horizon_events=12)

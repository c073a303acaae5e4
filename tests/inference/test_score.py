"""`score` ranks anomalous sequences first, whatever their length."""

import numpy as np
import pytest

import ppfkit

MARK_PROBABILITIES = [0.7, 0.25, 0.05]


def sample_inlier(rng, length):
    """Return marks and exponential gaps, shifted so that no gap falls in (1, 1.5]."""
    gaps = rng.exponential(size=length)
    return gaps + 0.5 * (gaps > 1), rng.choice(3, length, p=MARK_PROBABILITIES)


def build_events(sequences, resolution):
    times = [np.append(0, gaps).cumsum() for gaps, _ in sequences]
    if resolution:
        times = [np.round(t / resolution) * resolution for t in times]
    return ppfkit.read_events(times, marks=[np.append(0, marks) for _, marks in sequences])


@pytest.fixture(scope="module", params=[0, 0.01], ids=["continuous", "rounded"])
def resolution(request):
    return request.param


@pytest.fixture(scope="module")
def inliers():
    rng = np.random.default_rng(0)
    lengths = np.geomspace(1, 150, 1000).astype(int)
    return [sample_inlier(rng, length) for length in rng.permutation(lengths)]


@pytest.fixture(scope="module")
def model(inliers, resolution):
    return ppfkit.fit(build_events(inliers, resolution), hidden=8, epochs=6, progress=False)


def test_injected_anomalies_rank_first_with_their_reasons(model, inliers, resolution):
    rng = np.random.default_rng(1)
    long_gaps, long_marks = sample_inlier(rng, 200)
    short_gaps, short_marks = sample_inlier(rng, 30)
    anomalies = {
        "slow": (2 * long_gaps, long_marks),
        "fast": (short_gaps / 100, short_marks),
        "regular": (rng.normal(0.8, 0.02, 30), short_marks),
        "irregular": (np.tile([0.02, 3.0], 40), long_marks[:80]),
        "marks": (short_gaps, np.full(30, 2)),
    }
    events = build_events([*inliers, *anomalies.values()], resolution)
    table = ppfkit.score(model, events, progress=False)
    expected_columns = ["id", "n_scored", "ll", "ll_total", "surprise", "reason", "n_new_marks"]
    assert table.columns == expected_columns
    top_reasons = dict(table.head(5).select("id", "reason").rows())
    assert top_reasons == dict(enumerate(anomalies, len(inliers)))


def test_false_positive_rate_is_calibrated_at_every_length(model, inliers, resolution):
    table = ppfkit.score(model, build_events(inliers, resolution), progress=False)
    for min_length, max_length in (1, 3), (4, 30), (31, 150):
        scores = table.filter(table["n_scored"].is_between(min_length, max_length))["surprise"]
        assert 0.005 < (scores > 3).mean() < 0.12 and scores.max() < 12


def test_single_outlier_gap_in_a_long_sequence_ranks_first(model, inliers, resolution):
    gaps, marks = sample_inlier(np.random.default_rng(1), 100)
    gaps[50] = 30
    table = ppfkit.score(model, build_events([*inliers, (gaps, marks)], resolution), progress=False)
    assert table["id"][0] == len(inliers) and table["reason"][0] == "event"


def test_censored_interval_is_scored_and_a_first_event_is_not(model):
    events = ppfkit.read_events([[0.0], [29.5], [0.0]], marks=[[0]] * 3)
    table = ppfkit.score(model, events.replace(ends=np.array([np.nan, 30, 30])), progress=False)
    assert table["id"].to_list() == [2, 1, 0]
    assert table["reason"].to_list() == ["slow", "slow", None]

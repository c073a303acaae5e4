"""The processes of bench.backtest, compared with the true values that it reports for them."""

import numpy as np
import pytest

from bench.accuracy.backtest import heavy_tails, shared_level, unequal_rates
from bench.common.synthetic_distributions import is_in_office_hours
from bench.common.synthetic_logs import HEAVY_TAILED_GAPS, PROCESSES


def sample_future_counts(process, history, horizon):
    now = np.full(len(history.rates), history.end_time)
    rng = np.random.default_rng(1)
    indices, _, _ = process.sample_continuation(rng, history, now, now + horizon, np.inf)
    return np.bincount(indices, minlength=len(now))


@pytest.mark.parametrize("name", PROCESSES)
def test_history_describes_the_log(name):
    log, history = PROCESSES[name]._replace(dated=False).sample_log(50, 10, seed=0)
    sequences = log.group_by("id").agg("time").sort("id")["time"].list
    assert log.columns == ["id", "time"]
    np.testing.assert_array_equal(sequences.min(), history.first_times)
    np.testing.assert_array_equal(sequences.max(), history.last_times)
    np.testing.assert_array_equal(sequences.len(), history.event_counts)


def test_office_hours_process_has_a_mean_rate_of_one():
    process = PROCESSES["office hours"]._replace(dated=False, has_initial_event=False)
    times = process.sample_log(2000, 21, seed=0)[0]["time"].to_numpy()
    assert len(times) == pytest.approx(2000 * 21, rel=0.015)
    assert is_in_office_hours(times).mean() == pytest.approx(0.987, abs=0.002)


def test_true_tail_probability_matches_the_closed_form():
    actual = heavy_tails.compute_true_probabilities("Lomax(0.8)", np.array([49.0]))
    assert actual == pytest.approx(1 - (50 / 150) ** 0.8)


@pytest.mark.parametrize("name", HEAVY_TAILED_GAPS)
def test_true_tail_probability_matches_a_longer_log(name):
    span = heavy_tails.SPAN
    log, _ = PROCESSES[name].sample_log(10_000, 2 * span, seed=0)
    ids, times = log["id"].to_numpy(), log["time"].to_numpy()
    last_times = np.zeros(10_000)
    np.maximum.at(last_times, ids[times <= span], times[times <= span])
    selected = np.flatnonzero(span - last_times > heavy_tails.MIN_ELAPSED_TIME)
    expected = heavy_tails.compute_true_probabilities(name, span - last_times[selected]).mean()
    standard_error = np.sqrt(expected * (1 - expected) / len(selected))
    actual = np.isin(selected, ids[times > span]).mean()
    assert actual == pytest.approx(expected, abs=3 * standard_error)


def test_posterior_mean_rate_matches_the_conjugate_gamma_posterior():
    process = PROCESSES["Gamma(2) rates"]
    _, history = process.sample_log(200, 20, seed=0)
    expected = (2 + history.event_counts - 1) / (2 + history.end_time - history.first_times)
    actual = unequal_rates.compute_posterior_mean_rates(process.rate_distribution, history)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_posterior_mean_rate_predicts_the_counts_of_short_sequences():
    process = PROCESSES["log-normal rates"]
    _, history = process.sample_log(10_000, 20, seed=0)
    assert history.rates.mean() == pytest.approx(1, rel=0.1)
    history = history._replace(last_times=np.full(10_000, 20.0)).select(history.event_counts <= 3)
    rates = unequal_rates.compute_posterior_mean_rates(process.rate_distribution, history)
    actual = sample_future_counts(process, history, 20).mean()
    assert actual == pytest.approx(20 * rates.mean(), rel=0.06)


def test_long_sequences_determine_their_rates_to_three_percent():
    _, history = PROCESSES["rates from 5 to 15"].sample_log(200, 100, seed=0)
    assert history.event_counts.mean() == pytest.approx(1000, rel=0.06)
    assert np.std(history.event_counts / (100 * history.rates)) == pytest.approx(0.033, abs=0.005)


@pytest.mark.parametrize("staggered", [False, True])
@pytest.mark.parametrize(("factor", "expected"), [(3, (13.42, 12)), (1 / 3, (1.197, 1.333))])
def test_trend_counts_match_the_continuations(factor, expected, staggered):
    assert shared_level.compute_trend_counts(factor, 100) == pytest.approx(expected, rel=1e-3)
    process = shared_level.build_trending_process(factor, staggered)
    _, history = process.sample_log(10_000, 100, seed=0)
    assert history.first_times.mean() == pytest.approx(50 if staggered else 5, rel=0.1)
    assert sample_future_counts(process, history, 20).mean() == pytest.approx(expected[0], rel=0.03)


def test_process_without_drift_is_stationary():
    process = shared_level.build_drifting_process(0, seed=0)
    log, history = process.sample_log(5000, 100, seed=0)
    np.testing.assert_allclose(np.histogram(log["time"], 5, (0, 100))[0], 5000 * 4, rtol=0.025)
    probability = (sample_future_counts(process, history, 5) > 0).mean()
    assert probability == pytest.approx(0.632, abs=0.02)


def test_drift_is_the_standard_deviation_of_the_log_level_over_a_span():
    _, history = PROCESSES["Poisson"].sample_log(2000, 1, seed=0)
    rng, now = np.random.default_rng(0), np.full(2000, 100.0)
    history = history._replace(rates=np.full(2000, 1000.0))  # so that gaps measure the level at 100
    processes = (shared_level.build_drifting_process(0.25, seed) for seed in range(300))
    mean_gaps = [
        (process.sample_next_times(rng, history, now) - now).mean() for process in processes
    ]
    assert np.log(mean_gaps).std() == pytest.approx(0.25, abs=0.03)


def test_sequences_with_no_event_by_the_cutoff_are_omitted():
    log, history = shared_level.build_drifting_process(0, seed=0).sample_log(2000, 5, seed=0)
    assert log["id"].n_unique() == len(history.rates) == pytest.approx(0.632 * 2000, rel=0.05)
    assert log["time"].max() <= 5

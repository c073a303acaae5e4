"""The BG/NBD baseline of bench.backtest, on logs simulated from known parameters."""

import numpy as np
import polars as pl
import pytest

import ppfkit
from bench.accuracy.backtest.baselines import BgNbd
from bench.accuracy.backtest.runner import count_events_by_sequence
from bench.accuracy.backtest.unequal_rates import compute_posterior_mean_rates
from bench.common.synthetic_logs import PROCESSES


def simulate_log(model, customer_count, end_time):
    rng = np.random.default_rng(0)
    first_times = rng.uniform(0, 10, customer_count)
    rates = rng.gamma(model.r, 1 / model.alpha, customer_count)
    max_repeat_counts = rng.geometric(rng.beta(model.a, model.b, customer_count).clip(1e-9))
    sequences = []
    for first_time, rate, max_count in zip(first_times, rates, max_repeat_counts, strict=True):
        repeats = rng.uniform(first_time, end_time, rng.poisson(rate * (end_time - first_time)))
        sequences.append([first_time, *np.sort(repeats)[:max_count]])
    ids = np.arange(customer_count).repeat(list(map(len, sequences)))
    return pl.DataFrame({"id": ids, "time": np.concatenate(sequences)})


@pytest.mark.parametrize("true_model", [BgNbd(0.5, 3, 0.6, 2.5), BgNbd(2, 5, 1.5, 6)])
def test_fit_recovers_the_parameters_and_forecasts_the_held_out_counts(true_model):
    log = simulate_log(true_model, 20_000, end_time=80)
    events = ppfkit.read_events(log.filter(pl.col("time") <= 40), end=40)
    counts = count_events_by_sequence(log.filter(pl.col("time") > 40), events)
    model = BgNbd.fit(events)
    np.testing.assert_allclose(model, true_model, rtol=0.15)
    probabilities, expected_counts = model.forecast(events, 40)
    for group in events.lengths == 1, events.lengths > 1:
        for actual, expected in (counts > 0, probabilities), (counts, expected_counts):
            residuals = (actual - expected)[group]
            assert abs(residuals.mean()) < 3 * residuals.std() / np.sqrt(group.sum())


def test_forecast_without_churn_is_the_gamma_posterior_mean():
    process = PROCESSES["Gamma(2) rates"]
    log, history = process.sample_log(1000, 20, seed=0)
    events = ppfkit.read_events(log)
    expected = 60 * compute_posterior_mean_rates(process.rate_distribution, history)[events.ids]
    actual = BgNbd.fit(events).forecast(events, 60)[1]
    assert actual.sum() == pytest.approx(expected.sum(), rel=0.01)

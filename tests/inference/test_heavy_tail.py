"""Checks metrics under an infinite mean, and forecasts after a very long elapsed time."""

import math

import numpy as np
import pytest

import ppfkit


def make_model_and_events(tail_shape):
    events = ppfkit.Poisson(1.0).sample(30, 20, seed=0)
    model = ppfkit.PPF(hidden=4)
    model.calibrate(events)
    model.head.zero_history_weights()
    model.head.link.set_hazard(np.array([0, 3.0]), np.ones(2), tail_shape)
    return model, events


@pytest.mark.parametrize("has_window", [False, True])
def test_metrics_stay_moderate_under_an_infinite_mean(has_window):
    model, events = make_model_and_events(2.0)
    events = events if has_window else events.replace(ends=np.full(len(events), np.nan))
    metrics = ppfkit.evaluate(model, events, horizon_events=5, progress=False)
    assert max(metrics[name] for name in ("mae", "rmse", "median_error", "gap_rmse")) < 2


def test_forecast_is_memoryless_after_a_billion_mean_gaps():
    table = ppfkit.forecast(*make_model_and_events(0.0), now=1e9, horizon=1.0)
    np.testing.assert_allclose(table["p_within_horizon"], 1 - math.exp(-1), atol=1e-3)
    np.testing.assert_allclose(table["time_q50"] - 1e9, math.log(2), atol=1e-3)

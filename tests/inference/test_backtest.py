"""Default forecasts compared with the true process's continuation, as in `bench.backtest`."""

import numpy as np
import polars as pl
import pytest
import torch

import ppfkit
from bench.accuracy import backtest
from bench.accuracy.backtest import false_alarms, heavy_tails, shared_level, unequal_rates
from bench.common.synthetic_logs import PROCESSES
from ppfkit import plots
from ppfkit.models.inputs.preprocessing import copy_time_metadata

pytestmark = pytest.mark.slow

CUTOFF = 16


def sample_log(process_name, sequence_count, cutoff=CUTOFF, seed=1):
    return PROCESSES[process_name].sample_log(sequence_count, cutoff, seed=seed)[0]


def fit_process(process_name, **settings):
    events = ppfkit.read_events(sample_log(process_name, 400))
    return ppfkit.fit(events, progress=False, **settings), events


def sample_office_hours_with_numeric_times():
    log = sample_log("office hours", 200)
    return ppfkit.read_events(log.with_columns(pl.col("time").dt.epoch("s") / 3600))


@pytest.mark.parametrize(
    "process_name",
    [
        "Poisson",
        "Hawkes",
        "regular renewal",
        "mixed rates",
        pytest.param(
            "churn",
            marks=pytest.mark.xfail(
                reason="the level follows a chance dip in the last four blocks: counts are 14% low"
            ),
        ),
        "office hours",
        "late joiners",
        "fixed counts",
    ],
)
def test_forecasts_match_the_true_process(process_name, monkeypatch):
    # The sequences share each path of the level, so a mean over ten paths is too noisy.
    monkeypatch.setattr(backtest.mean_forecasts, "_MODEL_TRAJECTORY_COUNT", 60)
    # This Hawkes process takes 25 gaps to reach its stationary rate, which a shorter log lacks.
    sequence_count, cutoff = (300, 100) if process_name == "Hawkes" else (600, CUTOFF)
    horizons = 1, cutoff, 3 * cutoff
    result = backtest.run_synthetic_backtest(process_name, sequence_count, cutoff, horizons, seed=0)
    probability_errors, count_errors = np.abs(result.forecast.compute_relative_errors(result.truth))
    assert probability_errors.max() < backtest.MAX_PROBABILITY_ERROR
    assert count_errors.max() < backtest.MAX_COUNT_ERROR
    if process_name == "office hours":
        assert backtest.compute_office_hours_fraction(result.trajectories) > 0.97


@pytest.mark.parametrize("process_name", ["Lomax(0.8)", "log-normal(2)"])
def test_heavy_tail_is_followed_after_a_long_silence(process_name):
    result = heavy_tails.measure_tail_forecast(process_name, 400, seed=0)
    assert result.forecast == pytest.approx(result.truth, abs=0.12)


def test_long_sequences_keep_their_own_rates():
    assert unequal_rates.measure_long_sequences(40, seed=0).relative_error < 0.07


def test_very_unequal_rates_are_not_pulled_toward_the_mean():
    counts = unequal_rates.measure_unequal_rates("log-normal rates", 600, seed=0).short_sequences
    assert counts.forecast == pytest.approx(counts.truth, rel=0.25)


@pytest.mark.xfail(reason="a model of 400 sequences gives one alarm, where 0.14 are expected")
def test_unequal_rates_raise_no_false_alarm():
    assert false_alarms.count_false_alarms("log-normal rates", 400, 3000, seed=0)[-1] == 0


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_forecast_under_a_trend_beats_the_current_rate(factor):
    result = shared_level.measure_trend(factor, False, 600, seed=0)
    assert abs(result.forecast - result.truth) < abs(result.current_rate_held - result.truth)


def test_interval_of_the_total_widens_with_a_drifting_level():
    stationary, drifting = (shared_level.measure_interval(d, 300, seed=0) for d in (0, 0.25))
    assert drifting.relative_width > 1.5 * stationary.relative_width


def test_late_row_that_is_accepted_barely_moves_the_forecast():
    log = sample_log("Poisson", 300, cutoff=20)
    late_row = log.head(1).with_columns(time=20.1)
    events = ppfkit.read_events(pl.concat([log, late_row]))
    table = ppfkit.forecast(ppfkit.fit(events, progress=False), events, horizon=1)
    np.testing.assert_allclose(table["p_within_horizon"], 1 - np.exp(-1), 0.03)


def test_poisson_forecast_is_memoryless():
    model, events = fit_process("Poisson")
    for elapsed in 10, 100:
        table = ppfkit.forecast(model, events, now=CUTOFF + elapsed, horizon=1)
        np.testing.assert_allclose(table["p_within_horizon"], 1 - np.exp(-1), 0.05)
        assert table["p_never"].max() == 0


@pytest.mark.parametrize("model_name", ["ppf", "ppf-d", "app-lstm", "app-vae"])
def test_cured_sequences_have_null_quantiles_and_empty_trajectories(model_name, tmp_path):
    settings = {"latent": 4} if model_name == "app-vae" else {}
    model, events = fit_process(
        "churn", model=model_name, hidden=8, epochs=4, out=tmp_path, **settings
    )
    table, is_inactive = (
        ppfkit.forecast(model, events, horizon=1e6),
        events.last_times < CUTOFF - 12,
    )
    assert is_inactive.any() and table.filter(is_inactive)["p_never"].min() > 0.95
    for percentile in 5, 50, 95:
        is_unreachable = table["p_never"] >= 1 - percentile / 100
        assert table[f"time_q{percentile}"].is_null().equals(is_unreachable)
    np.testing.assert_allclose(table["p_within_horizon"] + table["p_never"], 1, atol=1e-5)
    trajectories = ppfkit.sample_futures(model, events, 20, horizon=1e6)
    assert (trajectories.lengths == 0).mean() == pytest.approx(table["p_never"].mean(), abs=0.02)
    report = ppfkit.evaluate(model, events[:60], samples=20)
    assert report["never"] and max(report[key] for key in ("mae", "median_error", "rmse")) < 1.5
    assert ppfkit.evaluate(ppfkit.load(tmp_path), events[:60], samples=20) == report


@pytest.fixture(scope="module")
def office_hours_fit():
    return fit_process("office hours", epochs=3, hidden=8)


def test_clock_phase_is_preserved_across_files_and_checkpoints(office_hours_fit, tmp_path):
    (model, events), log = office_hours_fit, sample_log("office hours", 400)
    # Read on its own, the sequence that starts last has an origin at another time of day.
    is_last_sequence = pl.col("id") == events.ids[events.first_times.argmax()]
    single_sequence = ppfkit.read_events(log.filter(is_last_sequence), end=log["time"].max())
    expected = ppfkit.score(model, events).filter(is_last_sequence)["ll_total"][0]
    ppfkit.save(model, tmp_path)
    restored_model = ppfkit.PPF(hidden=8)
    restored_model.load_state_dict(model.state_dict())
    copy_time_metadata(restored_model, events)
    for model_copy in model, ppfkit.load(tmp_path), restored_model:
        actual = ppfkit.score(model_copy, single_sequence)["ll_total"][0]
        assert actual == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match=r"periodic component .* fitted on datetimes"):
        ppfkit.forecast(model, ppfkit.read_events([[1, 2]], time_unit="seconds"))


def test_clock_plot_shows_a_low_weekend_rate(office_hours_fit, tmp_path):
    model, events = office_hours_fit
    axes = plots.clock(model).axes[0]
    daily_rates = axes.patches[0].get_data().values.reshape(7, -1).mean(1)
    assert axes.get_xticklabels()[5].get_text() == "Sat"
    assert daily_rates[5:].max() < 0.1 < daily_rates[:5].min()
    plots.save_all(model, events[:5], tmp_path)
    assert (tmp_path / "clock.png").exists()


def test_weekly_cycle_is_learned_at_daily_resolution():
    log = sample_log("office hours", 300, cutoff=30).with_columns(pl.col("time").dt.date())
    events = ppfkit.read_events(log)
    model = ppfkit.fit(events, epochs=3, hidden=8, progress=False)
    trajectories = ppfkit.sample_futures(model, events, 5, horizon="28d")
    is_weekend = (trajectories.calendar_offset + trajectories.times) % 7 >= 5
    assert is_weekend.mean() < 0.03


def test_numeric_times_get_a_clock_only_with_an_explicit_period():
    events = sample_office_hours_with_numeric_times()
    default_model, periodic_model = (
        ppfkit.fit(events, epochs=2, period=period, progress=False) for period in (None, 24)
    )
    assert default_model.clock is None and periodic_model.clock.period == 24
    assert periodic_model.curve[-1]["validation"] > default_model.curve[-1]["validation"] + 0.3


@pytest.mark.parametrize("day_count", [6, 13, 60])
def test_default_period_has_no_effect_on_aperiodic_dates(day_count):
    log = PROCESSES["Hawkes"]._replace(dated=True).sample_log(200, day_count, seed=1)[0]
    events, settings = ppfkit.read_events(log), {"epochs": 1, "hidden": 4, "progress": False}
    default_state, aperiodic_state = (
        ppfkit.fit(events, period=period, **settings).state_dict() for period in (None, "none")
    )
    assert all(map(torch.equal, default_state.values(), aperiodic_state.values()))


def test_censoring_at_a_weekend_does_not_enable_the_cure_fraction():
    events = ppfkit.read_events(sample_log("office hours", 2000, cutoff=20, seed=10))
    model = ppfkit.PPF(hidden=4)
    model.calibrate(events.split()[0])
    assert model.never is None and model.clock is not None


def test_custom_head_keeps_its_period():
    events = sample_office_hours_with_numeric_times()
    model = ppfkit.PPF(hidden=4)
    model.head = ppfkit.FlowHead(2, 8, period=24)
    assert ppfkit.fit(events, model, epochs=1, progress=False).clock.period == 24


def test_zeroed_history_weights_are_learned_again_from_new_data():
    model, _ = fit_process("Poisson", epochs=2)
    assert not model.head.linear.weight.any()
    fit_process("Hawkes", model=model, epochs=5)
    first_row, second_row = model.head.linear.weight[:2]
    assert not torch.allclose(first_row, second_row, atol=0.01)


def test_unfinished_sequences_keep_a_low_cure_fraction_after_a_long_elapsed_time():
    log = sample_log("five steps", 300)
    events = ppfkit.read_events(log.with_columns(mark=pl.col("time").rank().over("id") == 5))
    model = ppfkit.fit(events, epochs=8, progress=False)
    cure_fractions = ppfkit.forecast(model, events, now=CUTOFF + 3)["p_never"].to_numpy()
    assert cure_fractions[events.lengths < 5].mean() < 0.02
    assert cure_fractions[events.lengths == 5].min() > 0.99

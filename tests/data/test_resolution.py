"""Detection of the time resolution, and models applied to data of another resolution."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppfkit
from ppfkit import Poisson, read_events
from ppfkit.data.io.write import build_event_table

START = datetime(2024, 1, 1)


@given(
    step=st.sampled_from([1, 0.01, 1 / 3600, 1 / 30, 86400, 1e-7, np.pi]),
    mean=st.sampled_from([2, 40, 800]),
    offset=st.sampled_from([0, 12345.678]),
    seed=st.integers(0, 99),
)
def test_grid_step_is_detected(step, mean, offset, seed):
    counts = np.random.default_rng(seed).geometric(1 / mean, (20, 30)).cumsum(1)
    assert read_events(list((counts + offset) * step)).resolution == pytest.approx(step, rel=1e-6)


def test_grid_step_is_detected_in_float32():
    counts = np.random.default_rng(0).geometric(1 / 2000, (200, 30)).cumsum(1)
    events = read_events(list((counts / 3600).astype(np.float32)))
    assert events.resolution == pytest.approx(1 / 3600, rel=1e-5)


@pytest.mark.parametrize("step", [1e-4, 1 / 30, 60])
def test_grid_step_is_detected_with_ten_percent_outliers(step):
    rng = np.random.default_rng(0)
    gaps = rng.geometric(1 / 40, (100, 30)) - 1.0
    gaps += rng.random(gaps.shape) * (rng.random(gaps.shape) < 0.1)
    assert read_events(list(gaps.cumsum(1) * step)).resolution == pytest.approx(step, rel=1e-6)


def test_point_masses_and_narrow_peaks_are_not_a_grid():
    rng = np.random.default_rng(0)
    with_timeout = rng.exponential(100, (100, 30)).clip(max=10)
    narrow_peaks = rng.integers(1, 9, (100, 30)) + rng.normal(0, 0.002, (100, 30))
    mostly_weekly = 7 * rng.integers(1, 9, (100, 30)) + (rng.random((100, 30)) < 0.1)
    resolutions = [
        read_events(list(gaps.cumsum(1))).resolution
        for gaps in (with_timeout, narrow_peaks, mostly_weekly)
    ]
    assert resolutions == [None, None, 1]


def test_one_off_grid_time_refines_the_grid():
    assert read_events([np.append(np.arange(50_000.0), 50_000.5)]).resolution == 0.5


@given(event_count=st.integers(2, 3000), seed=st.integers(0, 99), is_float32=st.booleans())
def test_continuous_times_have_no_resolution(event_count, seed, is_float32):
    times = Poisson(1.0).sample(1, event_count, seed=seed).times
    times = times.astype(np.float32 if is_float32 else float)
    assert read_events([np.unique(times)]).resolution is None


def test_resolution_is_the_smallest_gap_with_ties_and_no_grid():
    times = Poisson(1.0).sample(1, 50, seed=0).times
    assert read_events([np.append(times, times[3])]).resolution == np.diff(times).min()


def make_datetime_table(days):
    """Build a table from times in days, shape [sequence, event]."""
    datetimes = [START + timedelta(seconds=round(day * 86400)) for day in days.ravel().tolist()]
    return pl.DataFrame({"id": np.arange(days.size) // days.shape[1], "time": datetimes})


def sample_poisson_times(rate, shape, seed=0):
    return np.random.default_rng(seed).exponential(1 / rate, shape).cumsum(1)


@pytest.mark.parametrize("rate", [0.2, 0.002])
@pytest.mark.parametrize("day_fraction", [0.5, 0.4321])
def test_dates_with_one_time_of_day_have_daily_resolution(rate, day_fraction):
    days = np.floor(sample_poisson_times(rate, (20, 10)))
    days[3, -1] += day_fraction
    events = read_events(make_datetime_table(days))
    assert (events.time_unit, events.resolution) == ("days", 1)
    assert read_events(make_datetime_table(days), time_unit="hours").resolution == 24


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Pacific/Auckland", "America/New_York"])
@pytest.mark.parametrize("use_strings", [False, True])
def test_local_midnights_have_daily_resolution_across_daylight_saving(zone, use_strings):
    time = pl.col("time").dt.replace_time_zone(zone)
    table = make_datetime_table(np.floor(sample_poisson_times(0.02, (5, 10))))
    events = read_events(table.with_columns(time.dt.to_string("%F %T%:z") if use_strings else time))
    assert (events.time_unit, events.resolution) == ("days", 1)


@pytest.fixture(scope="module")
def one_second_model():
    """A model that was fitted at a resolution of one second."""
    events = read_events(make_datetime_table(sample_poisson_times(1, (200, 20))))
    return ppfkit.fit(events, hidden=4, epochs=2, progress=False)


@pytest.mark.parametrize("cells_per_day", [1, 24])
def test_coarser_data_is_scored_at_its_resolution(one_second_model, cells_per_day):
    days = np.floor(sample_poisson_times(1, (50, 20), seed=1) * cells_per_day) / cells_per_day
    events = read_events(make_datetime_table(days), time_unit="seconds")
    report = ppfkit.evaluate(one_second_model, events, samples=5, progress=False)
    assert report["resolution"] == 86400 / cells_per_day and one_second_model.resolution == 1
    assert report["coverage_90"] == pytest.approx(0.9, abs=0.05)
    medians = ppfkit.forecast(one_second_model, events)["time_q50"]
    assert (medians.dt.epoch("s") % (86400 // cells_per_day) == 0).all()


def test_a_few_whole_minute_gaps_keep_the_model_resolution(one_second_model):
    events = read_events(make_datetime_table(np.array([[1, 2, 4]]) / 1440))
    assert ppfkit.evaluate(one_second_model, events, samples=5, progress=False)["resolution"] == 1


@pytest.mark.parametrize("now", ["2026-01-01", "2026-01-01 21:00", None])
def test_daily_model_with_a_horizon_in_hours(now):
    events = read_events(make_datetime_table(np.floor(sample_poisson_times(0.2, (100, 20)))))
    model = ppfkit.APPLSTM(hidden=2)
    model.calibrate(events)
    for parameter in model.parameters():
        parameter.data.zero_()
    rate = model.predict(model.final_states(events[0])).gap.log_hazard(1.0).exp().item()
    for hours in 6, 12, 36, 48:
        forecast = ppfkit.forecast(model, events[0], now=now, horizon=f"{hours}h")
        # Without `now`, the day of the last event may still have another.
        exposure_days = hours / 24 + 0.5 * (now is None)
        expected = -np.expm1(-rate * exposure_days)
        assert forecast["p_within_horizon"][0] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="shorter than the model's resolution"):
        ppfkit.sample_futures(model, events, horizon="6h", now=now)


@pytest.mark.parametrize("form", ["integers", "integer text", "dates", "date text", "arrays"])
def test_nanosecond_timestamps_keep_their_precision(form):
    timestamps = pl.Series("time", 1_717_171_717_000_000_001 + 300 * np.arange(40) ** 2)
    datetimes = timestamps.cast(pl.Datetime("ns"))
    column = {
        "integer text": timestamps.cast(pl.String),
        "dates": datetimes,
        "date text": datetimes.dt.to_string("%F %T%.9f"),
    }.get(form, timestamps)
    events = read_events([column.to_numpy()] if form == "arrays" else column.to_frame())
    nanoseconds_per_unit = 1e9 if "date" in form else 1
    np.testing.assert_allclose(events.gaps[1:] * nanoseconds_per_unit, timestamps.diff()[1:], 1e-9)
    output_step = 1000 if "date" in form else 1  # Datetimes are written in microseconds.
    output_times = build_event_table(events)["time"].cast(pl.Int64)
    assert (output_times * output_step - timestamps).abs().max() < output_step
    model = ppfkit.APPLSTM(hidden=2)
    model.calibrate(events)
    forecast = ppfkit.forecast(model, events, now=column.cast(pl.String)[-1])
    assert abs(forecast["now"].cast(pl.Int64)[0] * output_step - timestamps[-1]) < output_step


def test_years_beyond_the_nanosecond_range_are_read_in_microseconds():
    timestamps = ["2024-01-01 10:00:00.1234567", "9999-01-01 10:00:00.1234567"]
    expected_gap = (datetime(9999, 1, 1) - START).total_seconds()
    assert read_events({"time": timestamps}).gaps[1] == expected_gap

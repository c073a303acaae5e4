"""Time zones in the reader, and the clock in local time."""

import json
import pickle
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import torch
from event_logs import START_DATE, fit_quickly
from polars.testing import assert_frame_equal

import ppfkit
from ppfkit.cli import main
from ppfkit.data.io.write import build_event_table

ISO_FORMAT = "%Y-%m-%dT%H:%M:%S%:z"


def make_morning_log(zone="Europe/Berlin", day_count=182, row_count=3000):
    """Return events between 9:00 and 10:00 local time, from January."""
    rng = np.random.default_rng(0)
    seconds = 86400 * rng.integers(day_count, size=row_count) + rng.integers(
        9 * 3600, 10 * 3600, row_count
    )
    times = pl.Series(START_DATE + seconds.astype("m8[s]")).dt.replace_time_zone(zone)
    return pl.DataFrame({"id": rng.integers(100, size=row_count), "time": times})


def format_times(log, time_format=ISO_FORMAT):
    return log.with_columns(pl.col("time").dt.to_string(time_format))


def convert_times(log, zone):
    time = pl.col("time").dt
    return log.with_columns(time.convert_time_zone(zone) if zone else time.replace_time_zone(None))


@pytest.mark.parametrize(
    ("time_format", "is_passed"),
    [
        (ISO_FORMAT, False),
        ("%d/%b/%Y:%H:%M:%S %z", False),
        ("%a %b %d %H:%M:%S %z %Y", False),
        ("%Y%m%dT%H%M%S%z", False),
        ("%H:%M:%S %d-%m-%y %z", True),
    ],
)
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Asia/Kolkata"])
def test_offsets_imply_the_zone(zone, time_format, is_passed):
    log = format_times(make_morning_log(zone, row_count=200), time_format)
    events = ppfkit.read_events(log, time_format=time_format if is_passed else None)
    assert events.timezone == zone and events.origin.utcoffset().total_seconds() == 0


def test_zone_of_constant_odd_and_mixed_offsets():
    def read_zone(*logs):
        return ppfkit.read_events(pl.concat(map(format_times, logs))).timezone

    berlin, tokyo = (make_morning_log(zone, row_count=200) for zone in ("Europe/Berlin", "Japan"))
    assert read_zone(tokyo) == "Etc/GMT-9"
    assert read_zone(berlin, tokyo.head(1)) == "Europe/Berlin"
    assert read_zone(berlin, tokyo) is read_zone(convert_times(berlin, "UTC")) is None


def test_naive_times_are_local_to_the_option_and_gaps_are_elapsed_time():
    stamps = ["2024-03-31 01:30:00", "2024-03-31 03:30:00", "2024-10-27 02:30:00"]
    events = ppfkit.read_events({"time": stamps}, timezone="Europe/Berlin", end="2024-10-27 03:30")
    assert events.gaps[1] == 3600 and events.ends[0] - events.times[-1] == 7200
    assert build_event_table(events)["time"].dt.to_string("%F %T").to_list() == stamps
    unix_events = ppfkit.read_events({"time": [60]}, time_format="%s", timezone="Europe/Berlin")
    assert unix_events.origin == datetime(1970, 1, 1, 0, 1, tzinfo=UTC)
    dates = ppfkit.read_events({"date": ["2024-03-31", "2024-04-01"]}, timezone="Europe/Berlin")
    assert dates.gaps[1] == 1


@pytest.mark.parametrize(
    ("time", "zone", "message"),
    [
        ("2024-03-31 02:30", "Europe/Berlin", "02:30:00 does not exist in Europe/Berlin"),
        ("2024-03-31 02:30", "Berlin", "must be an IANA name"),
        ("2024-03-31", "../Berlin", "must be an IANA name"),
        (1.5, "Europe/Berlin", "requires dates"),
    ],
)
def test_invalid_timezone_option(time, zone, message):
    with pytest.raises(ValueError, match=message):
        ppfkit.read_events({"time": [time]}, timezone=zone)


@pytest.fixture(scope="module")
def model():
    return fit_quickly(ppfkit.read_events(format_times(make_morning_log())), "ppf", epochs=2)


def test_local_clock_scores_as_the_clock_of_naive_times(model):
    naive_events = ppfkit.read_events(convert_times(make_morning_log(), None))
    naive_model = fit_quickly(naive_events, "ppf", epochs=2)
    assert naive_model.local_time is None
    assert model.curve[-1] == pytest.approx(naive_model.curve[-1], abs=0.02)


@pytest.mark.parametrize("day", ["2024-07-01", "2024-10-28", "2025-07-01"])
def test_forecast_follows_local_time_across_changes_of_offset(model, day):
    events = ppfkit.read_events(make_morning_log())  # Its open gaps span up to two changes.
    probabilities = [
        ppfkit.forecast(model, events, now=f"{day} {hour}:00", horizon="1h")["p_within_horizon"]
        for hour in ("08", "09", "10")
    ]
    before, during, after = (column.mean() for column in probabilities)
    assert max(before, after) < 0.02 * during


def test_trajectories_keep_to_local_hours_through_a_change_of_offset(model):
    events = ppfkit.read_events(make_morning_log()).until("2024-03-25 12:00")
    trajectories = ppfkit.sample_futures(model, events, 5, horizon="14d")
    assert (build_event_table(trajectories)["time"].dt.hour() == 9).mean() > 0.98


def test_gap_distribution_is_consistent_across_a_change_of_offset(model):
    events = ppfkit.read_events(make_morning_log()).until("2024-03-30 12:00")[:3]
    gap = ppfkit.predict(model, events, future=True).gap
    edges = torch.arange(0, 40 * 86400, 600, dtype=torch.float64)[:, None] + 0.5
    masses = gap.log_interval_prob(edges[:-1], edges[1:]).exp().double().cumsum(0)
    torch.testing.assert_close(masses, gap.cdf(edges[1:]).double(), atol=1e-3, rtol=0)
    levels = torch.linspace(0.05, 0.95, 19)[:, None].expand(-1, 3)
    torch.testing.assert_close(gap.cdf(gap.icdf(levels)).float(), levels, atol=1e-3, rtol=0)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", None])
def test_later_file_may_be_written_in_any_zone(model, zone, tmp_path):
    ppfkit.save(model, tmp_path)
    log = make_morning_log(day_count=400)
    expected = ppfkit.score(model, ppfkit.read_events(log))
    for copy in ppfkit.load(tmp_path), pickle.loads(pickle.dumps(model)):
        actual = ppfkit.score(copy, ppfkit.read_events(convert_times(log, zone)))
        assert_frame_equal(actual, expected, rel_tol=1e-4)


def test_state_dict_sets_or_removes_the_zone(model):
    restored = ppfkit.PPF(hidden=4)
    restored.load_state_dict(state := model.state_dict())
    assert restored.local_time.timezone == "Europe/Berlin"
    restored.load_state_dict({key: state[key] for key in state if "local_time" not in key})
    assert restored.local_time is None


def test_command_line_option_sets_the_zone_of_a_file_in_utc(tmp_path, capsys):
    convert_times(make_morning_log(), "UTC").write_csv(path := tmp_path / "log.csv")
    options = "--timezone", "Europe/Berlin", "--epochs", "1", "--out", str(tmp_path), "--json"
    assert main(["fit", str(path), *options]) == 0
    assert json.loads(capsys.readouterr().out)["timezone"] == "Europe/Berlin"
    rates = ppfkit.plots.clock(ppfkit.load(tmp_path)).axes[0].patches[0].get_data().values
    assert rates.reshape(7, 24, 2)[:, 9].sum() > 0.98 * rates.sum()

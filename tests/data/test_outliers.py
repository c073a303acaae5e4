"""Rows that lie long before or after all others make the window ambiguous."""

import io
import re
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from event_logs import append_rows, convert_to_datetimes, fit_quickly, make_poisson_log

import ppfkit
from bench.common.synthetic_logs import PROCESSES
from ppfkit.cli import main
from ppfkit.data.windows.boundaries import validate_events

YEAR_9999, YEAR_1970 = 2_913_173.0, -19_723.0  # In days from 2024.


def get_suggestions(events):
    """Return the value of each option that the error names."""
    with pytest.raises(ValueError, match="window is ambiguous") as error:
        validate_events(events)
    return dict(reversed(re.findall(r"--(\w+) (\S+)", str(error.value))))


@pytest.mark.parametrize("sequence_id", [7, 300])
@pytest.mark.parametrize("days", [[101], [103], [107], [130], [YEAR_9999] * 2, [YEAR_1970]])
def test_fit_names_the_outlier_rows_and_the_options(days, sequence_id):
    log = convert_to_datetimes(append_rows(make_poisson_log(), sequence_id, days))
    options = "--start .*start=" if days[0] < 0 else "--until .*events.until.*--end .*end="
    row = f"sequence {sequence_id} at {log['time'][-1]:%Y-%m-%d}"
    with pytest.raises(ValueError, match=f"{len(days)} rows? lies? .*{row}.*{options}"):
        fit_quickly(ppfkit.read_events(log))


@pytest.mark.parametrize(
    ("log", "days"),
    [
        (make_poisson_log().with_columns(pl.col("time").floor()), [102]),
        (make_poisson_log(), [103, 107, 115, 130, YEAR_9999]),
        (make_poisson_log(), [YEAR_9999] * 100),
        (make_poisson_log().with_columns(id=pl.col("id") * 0), [YEAR_9999]),
        (make_poisson_log(sequence_count=10_000), [101]),
    ],
    ids=["daily", "scattered", "placeholders", "stream", "sampled"],
)
def test_suggested_cutoff_drops_exactly_the_outliers(log, days):
    events = ppfkit.read_events(append_rows(log, 0, days))
    observed = events.until(get_suggestions(events)["until"])
    validate_events(observed)
    assert len(observed.times) == len(log) and (observed.ends == log["time"].max()).all()


@pytest.mark.parametrize(
    "encode",
    [
        pl.col("time"),
        pl.col("time").dt.replace_time_zone("Asia/Tokyo"),
        pl.col("time").dt.epoch("ns") + pl.int_range(pl.len()) % 997,
        (pl.col("time").dt.epoch("ns") + pl.int_range(pl.len()) % 997).cast(pl.Datetime("ns")),
        pl.col("time").dt.epoch("s") / 7,
    ],
    ids=["naive", "zoned", "large integers", "nanoseconds", "floats"],
)
def test_every_suggested_option_settles_the_window(encode):
    def make_log(days):
        log = convert_to_datetimes(append_rows(make_poisson_log(), 300, days))
        return log.with_columns(encode), len(log)

    log, row_count = make_log([130])
    suggestions = get_suggestions(events := ppfkit.read_events(log))
    results = [events.until(suggestions["until"]), ppfkit.read_events(log, end=suggestions["end"])]
    log, _ = make_log([YEAR_1970])
    start = get_suggestions(ppfkit.read_events(log))["start"]
    results += [ppfkit.read_events(log, start=value) for value in (start, "none")]
    for result in results:
        validate_events(result)
    assert [len(result.times) - row_count for result in results] == [-1, 0, -1, 0]
    assert [len(result) for result in results] == [300, 301, 300, 301]


def test_start_does_not_drop_rows_that_are_not_outliers():
    with pytest.raises(ValueError, match="outside the window's start"):
        ppfkit.read_events(append_rows(make_poisson_log(), 0, [YEAR_1970]), start=5)


def test_outliers_do_not_set_the_resolution_of_the_cut_data():
    log = make_poisson_log().with_columns(pl.col("time").round(3))
    assert ppfkit.read_events(append_rows(log, 0, [1e15])).until(100).resolution == 0.001


def test_command_line_accepts_the_suggested_options(tmp_path, capsys):
    log = convert_to_datetimes(make_poisson_log(sequence_count=40))
    log.write_csv(clean_path := tmp_path / "clean.csv")
    dirty = append_rows(log, 40, [datetime(1970, 1, 1), datetime(9999, 12, 31)])
    dirty.write_csv(dirty_path := tmp_path / "dirty.csv")
    options = []
    for name in "--until", "--start":
        assert main(["inspect", str(dirty_path), *options]) == 1
        options += re.search(rf"{name} \S+", capsys.readouterr().err)[0].split()
    fit_options = "--model", "app-lstm", "--epochs", "1", "--out", str(tmp_path)
    assert main(["fit", str(dirty_path), *options, *fit_options]) == 0
    assert main(["forecast", str(tmp_path), str(dirty_path)]) == 1
    assert "9999-12-31" in capsys.readouterr().err
    tables = []
    for path in clean_path, dirty_path:
        assert main(["forecast", str(tmp_path), str(path), "--horizon", "5d", *options]) == 0
        table = pl.read_csv(io.StringIO(capsys.readouterr().out))
        tables.append(table.filter(pl.col("id") < 40).select("id", "now", "p_within_horizon"))
    assert tables[0].equals(tables[1])


def test_outlier_moves_no_other_score_and_is_an_error_only_for_the_default_now():
    log = make_poisson_log(sequence_count=60)
    model = fit_quickly(clean := ppfkit.read_events(log))
    dirty = ppfkit.read_events(append_rows(log, 7, [500]))
    expected, actual = (ppfkit.score(model, events) for events in (clean, dirty))
    assert actual["id"][0] == 7
    totals = (
        table.filter(pl.col("id") != 7).sort("id")["ll_total"] for table in (actual, expected)
    )
    np.testing.assert_allclose(*totals, rtol=1e-5)
    with pytest.raises(ValueError, match="sequence 7 at 500"):
        ppfkit.sample_futures(model, dirty, n_events=1)
    assert ppfkit.forecast(model, dirty, now=500)["now"].min() == 500


def make_office_log(rng, week_count, is_daily):
    """Weekdays from 9 to 17, and then three rows on a Monday morning."""
    days = 7 * rng.integers(week_count, size=3000) + rng.integers(5, size=3000)
    times = np.append(
        days + rng.uniform(9, 17, 3000) / 24, 7 * week_count + rng.uniform(9, 9.1, 3) / 24
    )
    return {"id": rng.integers(300, size=3003), "time": np.floor(times) if is_daily else times}


def make_ragged_sequences(rng, starts):
    lengths = rng.geometric(0.2, len(starts))
    return [
        start + np.append(0, rng.lognormal(size=length - 1)).cumsum()
        for start, length in zip(starts, lengths, strict=True)
    ]


ORDINARY_LOGS = {
    "first week": lambda rng: make_office_log(rng, 1, False),
    "first week in days": lambda rng: make_office_log(rng, 1, True),
    "monday morning": lambda rng: make_office_log(rng, 6, False),
    "own zero": lambda rng: make_ragged_sequences(rng, np.zeros(200)),
    "regular from zero": lambda rng: list(np.arange(60) + rng.normal(0, 0.01, (30, 60)).cumsum(1)),
    "dwindling tickets": lambda rng: make_ragged_sequences(rng, rng.uniform(0, 50, 200)),
    "heavy-tailed stream": lambda rng: [rng.pareto(1, 500).cumsum()],
    "tiny": lambda rng: [[0, 1, 2], [3, 1e6]],
    "outage": lambda rng: make_poisson_log(rng).filter(~pl.col("time").is_between(95, 97)),
    **{
        name: lambda rng, process=process: process.sample_log(200, 16, rng.integers(1e6))[0]
        for name, process in PROCESSES.items()
    },
}


@pytest.mark.parametrize("name", ORDINARY_LOGS)
def test_ordinary_logs_are_accepted(name):
    for seed in range(10):
        validate_events(ppfkit.read_events(ORDINARY_LOGS[name](np.random.default_rng(seed))))


def test_stream_without_an_end_accepts_a_long_last_gap():
    validate_events(ppfkit.read_events([[*make_poisson_log()["time"], 130]]))


def test_process_likelihood_rejects_an_ambiguous_end():
    with pytest.raises(ValueError, match="--until"):
        ppfkit.Poisson(0.2).log_likelihood(
            ppfkit.read_events(append_rows(make_poisson_log(), 0, [130]))
        )

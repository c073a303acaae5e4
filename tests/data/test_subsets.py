"""A model treats a subset of a file, or a later file, as it treated the training data."""

import json
import pickle
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from event_logs import convert_to_datetimes, fit_quickly, make_poisson_log
from polars.testing import assert_frame_equal

import ppfkit
from ppfkit.cli import main

# Half of the customers leave on day 40.
LOG = make_poisson_log(sequence_count=80).filter((pl.col("id") < 40) | (pl.col("time") < 40))
IS_LAST_ROW = pl.col("time") == pl.col("time").max()
SUBSETS = {
    "one customer": pl.col("id") == 50,
    "those who left": pl.col("id") >= 40,
    "equal lengths": pl.len().over("id") == 8,
    "one late row": (pl.col("id") >= 40) | IS_LAST_ROW,
}


@pytest.fixture(scope="module", params=["numbers", "dates"])
def fitted(request, tmp_path_factory):
    log = LOG if request.param == "numbers" else convert_to_datetimes(LOG)
    fit_quickly(ppfkit.read_events(log), out=(directory := tmp_path_factory.mktemp("model")))
    return ppfkit.load(directory), log


@pytest.mark.parametrize("name", SUBSETS)
def test_subset_has_the_results_of_the_whole_file(fitted, name):
    model, log = fitted
    whole, subset = ppfkit.read_events(log), ppfkit.read_events(log.filter(SUBSETS[name]))
    assert (ppfkit.forecast(model, subset)["now"] == log["time"].max()).all()
    if name == "one late row":  # That customer's history is incomplete.
        subset = subset[subset.ids >= 40]
    selection = whole[np.isin(whole.ids, subset.ids)]
    for compute_table in (
        lambda events: ppfkit.forecast(model, events, horizon=10),
        lambda events: ppfkit.score(model, events).select("id", "ll_total").sort("id"),
    ):
        assert_frame_equal(compute_table(subset), compute_table(selection), rel_tol=1e-4)
    actual, expected = (ppfkit.evaluate(model, e, forecasts=False) for e in (subset, selection))
    assert actual["ll"] == pytest.approx(expected["ll"], rel=1e-4)
    assert actual["window_end"] == expected["window_end"]


def test_explicit_cuts_keep_their_meaning():
    model = fit_quickly(ppfkit.read_events(LOG))
    rows = LOG.filter(SUBSETS["those who left"])
    subset = ppfkit.read_events(rows)
    for events, expected in (
        (subset.until(30), 30),
        (subset.until(80), 80),
        (subset.until(500), LOG["time"].max()),
        (ppfkit.read_events(rows, end=45), 45),
        (subset.first(2), subset.first(2).last_times),
        (ppfkit.read_events(rows, end="none"), subset.last_times),
    ):
        np.testing.assert_array_equal(ppfkit.forecast(model, events)["now"], expected)


@pytest.mark.parametrize(
    "log",
    [
        make_poisson_log(1, span=50),
        LOG.filter(pl.col("id") == 50).with_columns(pl.col("time") - 1e3),
    ],
    ids=["shorter window", "earlier times"],
)
def test_numbers_from_another_origin_keep_their_own_end(log):
    model, events = fit_quickly(ppfkit.read_events(LOG)), ppfkit.read_events(log)
    for selection in events, events[:1]:
        assert (ppfkit.forecast(model, selection)["now"] == log["time"].max()).all()


def test_released_model_keeps_the_windows_that_it_had():
    model = ppfkit.load(Path(__file__).parents[1] / "compatibility/format_2/clock_and_cure")
    capped = make_poisson_log().group_by("id").head(10)
    for log in capped, capped.filter(pl.col("id") == 0), pl.concat([capped, capped]):
        log = convert_to_datetimes(log)
        assert (ppfkit.forecast(model, ppfkit.read_events(log))["now"] == log["time"].max()).all()


@pytest.mark.parametrize("is_path", [False, True])
def test_one_time_buyers_are_separate_sequences(fitted, is_path, tmp_path):
    model, log = fitted
    buyers = log.tail(5).with_columns(id=pl.int_range(100, 105))
    buyers.write_csv(path := tmp_path / "buyers.csv")
    events = ppfkit.read_events(path if is_path else buyers)
    assert len(events) == 1
    assert ppfkit.forecast(model, events)["id"].to_list() == buyers["id"].to_list()
    assert len(ppfkit.forecast(model, events.until(buyers["time"][2]))) == 3
    assert len(ppfkit.sample_futures(model, events, n_events=1)) == 5
    assert len(ppfkit.predict(model, events, future=True)) == len(model.final_states(events)) == 5
    assert ppfkit.score(model, events, per="event")["id"].n_unique() == 5
    assert sum(map(len, model.split(events))) >= 5
    assert len(ppfkit.forecast(model, ppfkit.read_events(buyers, id="none"))) == 1


def test_events_that_cannot_be_read_again_name_the_missing_option(fitted, tmp_path):
    model, log = fitted
    log.tail(5).with_columns(id=pl.int_range(5)).write_csv(path := tmp_path / "buyers.csv")
    events = ppfkit.read_events(path)
    path.write_text("id,time\n")
    for copy in events, events.first(2), pickle.loads(pickle.dumps(events)):
        with pytest.raises(ValueError, match=r"read with id='id'.*read_events"):
            ppfkit.forecast(model, copy)


def test_stored_columns_and_format_apply_in_python_and_on_the_command_line(tmp_path, capsys):
    seconds = (pl.col("time") * 86400).cast(pl.Int64)
    log = LOG.select("time", user=pl.col("id") % 3, who="id", paid=seconds, what=seconds % 2)
    log.write_csv(path := tmp_path / "log.csv")
    events = ppfkit.read_events(path, id="who", time="paid", mark="what", time_format="%s")
    model = fit_quickly(events, out=tmp_path)
    expected = ppfkit.forecast(model, events)
    assert_frame_equal(ppfkit.forecast(model, ppfkit.read_events(path)), expected)
    # A stored column that the file lacks is detected by its name.
    log.drop("user").rename({"who": "customer"}).write_csv(path)
    assert main(["forecast", str(tmp_path), str(path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["p_mark_0"] for row in rows] == expected["p_mark_0"].to_list()


def test_subset_at_midnight_keeps_the_unit_and_resolution():
    log = convert_to_datetimes(LOG, "h")
    log = log.extend(pl.DataFrame({"id": [99], "time": [datetime(2024, 3, 1)]}))
    model, subset = fit_quickly(whole := ppfkit.read_events(log)), ppfkit.read_events(log.tail(1))
    assert (subset.time_unit, model.time_unit) == ("days", "seconds")
    expected = ppfkit.forecast(model, whole[-1], horizon=7200)
    assert_frame_equal(ppfkit.forecast(model, subset, horizon=7200), expected)


def test_weekly_customer_is_scored_at_the_resolution_of_the_whole_file():
    weekly = pl.DataFrame({"id": 0, "time": 7.0 * np.arange(15).cumsum()})
    others = make_poisson_log(0, 30, 0.02, 800).with_columns(
        pl.col("id") + 1, pl.col("time").floor()
    )
    log = pl.concat([weekly, others], how="vertical_relaxed").with_columns(
        split=pl.when(pl.col("id") < 20).then(pl.lit("train")).otherwise(pl.lit("dev"))
    )
    model = fit_quickly(ppfkit.read_events(log))
    assert ppfkit.evaluate(model, ppfkit.read_events(weekly), forecasts=False)["resolution"] == 1

"""Runs of repeated rows are ambiguous, and natural ties are not."""

import json
import re

import numpy as np
import polars as pl
import pytest
from event_logs import convert_to_datetimes, fit_quickly, make_poisson_log

import ppfkit
from ppfkit.cli import main
from ppfkit.data.windows.boundaries import validate_events

LOG = convert_to_datetimes(make_poisson_log(sequence_count=60))
REPETITIONS = {
    "all": lambda log: [log],
    "three copies": lambda log: [log, log],
    "last 30%": lambda log: [log.tail(len(log) * 3 // 10)],
    "middle 5%": lambda log: [log.slice(len(log) // 2, len(log) // 20)],
    "some ids": lambda log: [log.filter(pl.col("id") < pl.col("id").max() / 10)],
}


@pytest.mark.parametrize("sequence_count", [60, 10_000])
@pytest.mark.parametrize("name", REPETITIONS)
def test_repeated_rows_need_an_option(name, sequence_count):
    log = convert_to_datetimes(make_poisson_log(sequence_count=sequence_count)).unique()
    log = log.sort("time", "id")
    repeated = pl.concat([log, *REPETITIONS[name](log)])
    with pytest.raises(ValueError, match=r"--duplicates drop.*--duplicates keep") as error:
        fit_quickly(ppfkit.read_events(repeated))
    first, second = (int(number) - 1 for number in re.findall(r"row (\d+)", str(error.value)))
    assert first != second and repeated.row(first) == repeated.row(second)
    for policy, expected in ("drop", log), ("keep", repeated):
        validate_events(events := ppfkit.read_events(repeated, duplicates=policy))
        assert len(events.times) == len(expected)


def test_daily_dates_twice_are_rejected():
    log = convert_to_datetimes(make_poisson_log(), "D")
    with pytest.raises(ValueError, match="duplicated"):
        validate_events(ppfkit.read_events(pl.concat([log, log])))


@pytest.mark.parametrize(
    "source",
    [
        *(convert_to_datetimes(make_poisson_log(0, 60, rate), "D") for rate in (0.2, 2, 30)),
        pl.concat([LOG.with_columns(product=name) for name in (pl.lit("a"), pl.lit("b"))]),
        pl.concat([LOG, LOG.sample(fraction=0.05, seed=0)]),
        [np.arange(50.0).repeat(2)],
    ],
    ids=["daily", "daily, busy", "daily, dense", "order lines", "scattered", "list"],
)
def test_natural_ties_need_no_option(source):
    validate_events(ppfkit.read_events(source))


def test_dropping_keeps_the_row_numbers_of_errors_and_rows_that_differ(read_content):
    text = "id,time,note\na,1,x\na,1,x\na,1,y\n"
    assert read_content(text, duplicates="drop").times.tolist() == [1, 1]
    with pytest.raises(ValueError, match="row 5: the time"):
        read_content(text + "a,?,x\n", duplicates="drop")
    with pytest.raises(ValueError, match='must be "keep" or "drop"'):
        read_content(text, duplicates="first")


def test_directory_names_the_file_with_repeated_rows(tmp_path):
    LOG.write_csv(tmp_path / "test.csv")
    pl.concat([LOG, LOG]).write_csv(tmp_path / "train.csv")
    with pytest.raises(ValueError, match=r"train\.csv: rows seem to be duplicated"):
        validate_events(ppfkit.read_events(tmp_path))
    assert len(ppfkit.read_events(tmp_path, duplicates="drop").times) == 2 * len(LOG)


@pytest.mark.parametrize(("policy", "copy_count"), [("drop", 1), ("keep", 2)])
def test_model_remembers_the_option(policy, copy_count, tmp_path, capsys):
    pl.concat([LOG, LOG]).write_csv(path := tmp_path / "log.csv")
    fit_quickly(ppfkit.read_events(path, duplicates=policy), out=tmp_path)
    table = ppfkit.score(ppfkit.load(tmp_path), ppfkit.read_events(path), per="event")
    assert main(["score", str(tmp_path), str(path), "--per", "event", "--json"]) == 0
    assert len(table) == len(json.loads(capsys.readouterr().out)["rows"]) == copy_count * len(LOG)


def test_model_without_the_option_rejects_repeated_rows():
    model = fit_quickly(ppfkit.read_events(LOG))
    with pytest.raises(ValueError, match="--duplicates"):
        ppfkit.forecast(model, ppfkit.read_events(pl.concat([LOG, LOG])))

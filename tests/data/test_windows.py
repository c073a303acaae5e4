"""Default observation windows, and the window that a model stores and applies to later data."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import ppfkit
from ppfkit.cli import main
from ppfkit.models.inputs.preprocessing import preprocess_events

RAGGED_TIMES = [[0, 1.5, 4], [2, 3], [1]]
FIT_OPTIONS = {"epochs": 1, "hidden": 4, "progress": False}


def test_default_end_is_the_latest_time():
    table = {"id": [0, 0, 0, 1, 1, 2], "time": [0, 1.5, 4, 2, 3, 1]}
    for events in map(ppfkit.read_events, (RAGGED_TIMES, table)):
        assert events.ends.tolist() == [4, 4, 4] and events.window_end == "the latest time"
    assert ppfkit.read_events([[9], *RAGGED_TIMES], min_length=2).ends.tolist() == [9, 9]


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (RAGGED_TIMES, {"end": "none"}, "as asked"),
        ([[0, 1], [2, 5]], {}, "lengths are equal"),
        ([{"time_since_start": times} for times in RAGGED_TIMES], {}, "EasyTPP"),
    ],
)
def test_sources_without_a_default_end(source, options, reason):
    events = ppfkit.read_events(source, **options)
    assert np.isnan(events.ends).all() and reason in events.summary()["window_end"]


def test_default_end_is_per_file_in_a_directory(tmp_path):
    (tmp_path / "train.csv").write_text("id,time\na,1\na,2\nb,3\n")
    (tmp_path / "test.csv").write_text("id,time\na,11\na,19\nb,13\n")
    events = ppfkit.read_events(tmp_path)
    assert events.ends.tolist() == np.where(events.splits == 0, 3, 19).tolist()


@pytest.fixture(scope="module")
def sequences():
    events = ppfkit.Poisson(1.0).sample(60, t_end=10)
    return [times for times in events.sequences() if len(times)]


@pytest.mark.parametrize("window", [{"end": 12}, {"end": "none"}, {"start": 0, "end": 12}, {}])
def test_saved_model_applies_its_stored_window(sequences, window, tmp_path):
    explicit, default = ppfkit.read_events(sequences, **window), ppfkit.read_events(sequences)
    model = ppfkit.fit(explicit, out=tmp_path, **FIT_OPTIONS)
    loaded = ppfkit.load(tmp_path)
    expected_report = ppfkit.evaluate(model, explicit, samples=2)
    assert ppfkit.evaluate(loaded, default, samples=2) == expected_report
    assert ppfkit.forecast(loaded, default).equals(ppfkit.forecast(model, explicit))
    assert ppfkit.score(loaded, default).equals(ppfkit.score(model, explicit))


def test_later_times_and_explicit_options_override_the_stored_window(sequences):
    model = ppfkit.fit(ppfkit.read_events(sequences, start=0, end=12), **FIT_OPTIONS)
    later_events = preprocess_events(model, ppfkit.read_events([[20, 21], [25]]))
    assert later_events.ends.tolist() == [25, 25] and np.isnan(later_events.starts).all()
    assert preprocess_events(model, ppfkit.read_events([[3]])).ends.tolist() == [12]
    explicit = preprocess_events(model, ppfkit.read_events(RAGGED_TIMES, end=5))
    assert explicit.ends.tolist() == [5] * 3
    disabled = preprocess_events(model, ppfkit.read_events(RAGGED_TIMES, start="none", end="none"))
    assert np.isnan(disabled.ends).all() and np.isnan(disabled.starts).all()


def test_stored_start_is_not_applied_to_a_partly_overlapping_period(sequences):
    model = ppfkit.fit(ppfkit.read_events(sequences, start=0, end=12), **FIT_OPTIONS)
    shifted = ppfkit.read_events([times + 6 for times in sequences])
    assert np.isnan(preprocess_events(model, shifted).starts).all()


def test_format_1_model_ignores_the_default_end():
    model = ppfkit.load(Path(__file__).parents[1] / "compatibility/format_1/small_model")
    marks = [["a"] * len(times) for times in RAGGED_TIMES]
    default, disabled = (
        ppfkit.read_events(RAGGED_TIMES, marks=marks, end=end) for end in (None, "none")
    )
    assert ppfkit.score(model, default).equals(ppfkit.score(model, disabled))


@pytest.mark.parametrize("end", ["2024-03-01", "exported"])
def test_cli_stores_the_end_date_or_column(sequences, end, tmp_path, capsys):
    def run_command(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    offsets = (np.concatenate(sequences) * 86400).astype("timedelta64[s]")
    datetimes = np.datetime64("2024-02-01") + offsets
    ids = np.repeat(np.arange(len(sequences)), [len(times) for times in sequences])
    log = pl.DataFrame({"id": ids, "time": datetimes.astype(str), "exported": "2024-03-01"})
    log.write_csv(log_path := tmp_path / "log.csv")
    log.tail(20).write_csv(tail_path := tmp_path / "tail.csv")  # Its times have another origin.
    model_directory = tmp_path / "model"
    expected = run_command("fit", log_path, "--end", end, "--epochs", 1, "--out", model_directory)
    actual = run_command("evaluate", model_directory, log_path, "--part", "test", "--samples", 2)
    assert (actual["ll"], actual["window_end"]) == (expected["ll"], expected["window_end"])
    rows = run_command("forecast", model_directory, tail_path)["rows"]
    assert {row["now"] for row in rows} == {"2024-03-01 00:00:00"}


def test_stored_latest_time_rule_applies_to_equal_length_sequences():
    events = ppfkit.read_events([np.arange(3 + i % 4) * 1.1 + i / 7 for i in range(40)])
    model = ppfkit.fit(events, hidden=4, epochs=1, progress=False)
    later_events = ppfkit.read_events([[1, 2.0], [3, 19.0]])
    assert ppfkit.forecast(model, later_events)["now"].to_list() == [19, 19]

"""`read_events` on synthetic files in every supported layout and CSV dialect."""

import collections
import io
import json
import pickle
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from ppfkit import Hawkes, read_events
from ppfkit.data.io.formats.safe_pickle import load_pickle
from ppfkit.data.io.write import build_event_table, build_long_table, write_table

REFERENCE_CSV = "id,time,mark\na,0.5,x\na,2,y\nb,1.25,y\na,3,x\nb,4,x\n"
DATETIMES = [datetime(2024, 2, 1, 9, 5), datetime(2024, 2, 13, 17, 30, 10), datetime(2024, 3, 2)]


def assert_matches_reference(events):
    assert [times.tolist() for times in events.sequences()] == [[0.5, 2, 3], [1.25, 4]]
    assert [events.mark_names[mark] for mark in events.marks] == list("xyxyx")


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        REFERENCE_CSV.replace(",", ";"),
        REFERENCE_CSV.replace(",", ";").replace(".", ","),
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", "|"),
        REFERENCE_CSV.replace(",", " , "),
        REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace("\n", "\r"),
        REFERENCE_CSV.replace("\n", "\n\n"),
        REFERENCE_CSV.replace("b,4", ",,\nb,4") + ",,\n",
        REFERENCE_CSV.replace("\n", ",,\n"),
        REFERENCE_CSV.replace("id,time,mark", "Case ID,TimeStamp,Event_Type"),
        "\ufeff" + REFERENCE_CSV,
        "Export of 2 May, by hand\n\n" + REFERENCE_CSV,
        "Export,,\n,,\n" + REFERENCE_CSV,
        "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
        "id,time,mark\n" + "\n".join(REFERENCE_CSV.split()[:0:-1]),
    ],
)
def test_csv_dialects_give_the_same_events(read_content, text):
    assert_matches_reference(read_content(text))


def test_dataframes_parquet_and_lists_give_the_same_events(tmp_path):
    frame = pl.read_csv(REFERENCE_CSV.encode())
    frame.write_parquet(tmp_path / "events.parquet")
    for source in (
        frame,
        pd.read_csv(io.StringIO(REFERENCE_CSV)),
        frame.to_dict(),
        tmp_path / "events.parquet",
    ):
        assert_matches_reference(read_events(source))
    assert_matches_reference(
        read_events([np.array([2, 0.5, 3]), torch.tensor([1.25, 4])], marks=["yxx", "yx"])
    )
    with pytest.raises(ValueError, match=r"row 2: the time.*is missing"):
        read_events(pd.DataFrame({"id": [1, 1], "time": [1.0, None]}))


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%f",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%d %b %Y %H:%M:%S",
        "%B %d, %Y %H:%M:%S",
        "%m/%d/%y %H:%M:%S",
    ],
)
def test_date_formats_are_recognized(read_content, time_format):
    events = read_content("time\n" + "\n".join(f'"{value:{time_format}}"' for value in DATETIMES))
    assert build_event_table(events)["time"].to_list() == DATETIMES
    assert events.time_unit == "seconds"
    assert events.gaps[1] == (DATETIMES[1] - DATETIMES[0]).total_seconds()


def test_time_column_types_give_the_expected_gap(read_content):
    other_columns = {"id": [1, 1], "note": ["a", 1]}
    timestamps = ["2024-01-31T12:00+05:30", "2024-02-02T00:00+05:30"]
    for times in (
        pd.to_datetime(timestamps),
        pd.to_timedelta([0, 36], "h"),
        pd.period_range("2024", periods=2, freq="36h"),
    ):
        frame = pd.DataFrame(other_columns | {"time": times})
        assert read_events(frame, time_unit="days").gaps[1] == 1.5
    assert read_events({"time": [1, 2.5]}).gaps[1] == 1.5
    text = "Date,Time\n31.01.2024,12:00\n02.02.2024,0:00\n"
    assert read_content(text, time_unit="d").gaps[1] == 1.5
    assert read_content("time\n20240131\n20240201\n").gaps[1] == 1


def test_padded_sequence_raises():
    with pytest.raises(ValueError, match=r"sequence 1.*padding"):
        read_events([[1, 2, 3], [4, 0, 0]])


def test_time_zones_units_and_whole_days(read_content):
    events = read_content(
        "time\n2024-03-31T03:30:00+02:00\n2024-03-31 01:30+01:00\n2024-03-31T02:00:00Z",
        time_unit="h",
    )
    assert events.times.tolist() == [0, 1, 1.5]
    assert events.origin == datetime(2024, 3, 31, 0, 30, tzinfo=UTC)
    naive_times = pd.to_datetime(["2024-03-31 01:30", "2024-03-31 03:30"])
    local_times = naive_times.tz_localize("Europe/Paris")
    assert read_events(pd.DataFrame({"time": local_times})).times.tolist() == [0, 3600]
    daily = read_content("date\n01/02/2024\n03/02/2024\n04/02/2024", day_first=True)
    assert (daily.times.tolist(), daily.time_unit, daily.resolution) == ([0, 2, 3], "days", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,time\na,1\na,\n", "row 3: the time in column 'time' is missing"),
        ("Title\nid,time\n\na,1\na,soon\n", "row 5: the time 'soon'"),
        ("id,time\na,1\na,inf\n", "row 3.*not finite"),
        ("id,time\na,1\na,nan\n", "row 3.*missing"),
        ("id,time\na,1\n,2\n", "row 3: the id.*missing"),
        ("id,time,mark\na,1,x\na,2, \n", "row 3: the mark.*missing"),
        ("time\n2024-01-01\n2024-02-30\n", "row 3.*'2024-02-30'"),
        ("time\n01/02/2024\n03/02/2024\n", "row 2.*day/month or month/day"),
        ("time\n13/02/2024\n02/13/2024\n", "row 3"),
        ("time\n2024-01-01 10:00Z\n2024-01-01 11:00\n", "row 3.*time zone"),
        ("id;time\na;1,250\na;2,500\n", "decimals or thousands"),
        ("id,time\na,1\na,2,5\n", "row 3 has 3 fields"),
        ("who,when\na,1\n", r"--time.*\['who', 'when'\]"),
        ("shop,time\na,1\na,2\nb,1\n", r"\['shop'\] could be"),
        ("id,start_time,end_time,t,ts\na,1,2,3,4\n", "could be the time"),
        ("id,time,split\na,1,test\na,2,train\n", "row 3.*follows a later split"),
        ("id,time,window_end\na,1,5\na,2,6\n", "row 3.*differs"),
        ("id,time,split\na,1,holdout\n", "row 2.*not train, validation or test"),
        ("id,time,t_start,t_end\na,7,0,5\n", "row 2.*outside its window"),
        ("id,date,time\na,2024-01-01,0900\n", "either 'date' or 'time'"),
        ("id,time\n", "no rows"),
        ("", "cannot be read"),
        ("id,time\nJosé,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_the_cause(read_content, text, message):
    with pytest.raises(ValueError, match=message):
        read_content(text)


def test_ids_keep_leading_zeros_and_ties_keep_their_order(read_content):
    events = read_content("id,time,mark\n7,1,b\n007,1,z\n7,1,a\n7,0,c\n")
    assert build_event_table(events).rows() == [
        ("007", 1, "z"),
        ("7", 0, "c"),
        ("7", 1, "b"),
        ("7", 1, "a"),
    ]


def test_unique_row_id_gives_one_sequence(read_content):
    with pytest.warns(UserWarning, match="one stream"):
        assert read_content("id,time,place\nq1,3,x\nq2,1,x\nq3,2,y\n").lengths.tolist() == [3]
    assert read_content("shop,time\na,1\na,2\nb,1\n", id="none").lengths.tolist() == [3]


def test_window_min_length_and_resolution_options(read_content):
    events = read_content(REFERENCE_CSV, start=0, end="5", min_length=3, resolution="1/12")
    assert events.ids.tolist() == ["a"]
    assert (events.starts[0], events.ends[0], events.resolution) == (0, 5, 1 / 12)
    with pytest.raises(ValueError, match="sequence b has an event outside"):
        read_content(REFERENCE_CSV, end=3.5)


@pytest.mark.parametrize("filename", ["events.csv", "events.parquet"])
def test_file_round_trip_keeps_empty_sequences_and_windows(tmp_path, filename):
    process = Hawkes([0.3, 0.2], [[0.1, 0.5], [0.2, 0]])
    events = process.sample(30, n_events=3, t_end=2, seed=0)
    write_table(build_long_table(events), tmp_path / filename)
    reloaded = read_events(tmp_path / filename)
    assert 0 in events.lengths and 3 in events.lengths
    for field in "times", "marks", "offsets", "starts", "ends":
        np.testing.assert_array_equal(getattr(reloaded, field), getattr(events, field))


def test_csv_output_escapes_spreadsheet_formulas(tmp_path):
    write_table(pl.DataFrame({"id": ["=SUM(A1)", "-3", "@x"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["id", "'=SUM(A1)", "-3", "'@x"]


def test_easytpp_pickles_and_json(tmp_path, read_content):
    def make_sequence(*times):
        return [
            {"time_since_start": np.float64(t), "type_event": i % 2} for i, t in enumerate(times)
        ]

    for name, sequences in {
        "train": [make_sequence(0, 1), []],
        "dev": [make_sequence(0, 2)],
        "test": [make_sequence(0, 3)],
    }.items():
        content = {"dim_process": 2, "train": [], "dev": [], "test": [], name: sequences}
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(content, protocol=2))
    events = read_events(tmp_path)
    assert events.lengths.tolist() == [2, 0, 2, 2]
    assert events.splits.tolist() == [0, 0, 1, 2]
    assert events.n_marks == 2
    rows = [
        {"time_since_start": [0.5, 2, 3], "type_event": list("xyx")},
        {"time_since_start": [1.25, 4], "type_event": list("yx")},
    ]
    assert_matches_reference(read_content(json.dumps(rows), "events.json"))


def write_easytpp_files(directory, times, gaps, types, dim_process):
    """Write the same sequence as a directory of pickles and as JSON, and return both paths."""
    keys = "time_since_start", "time_since_last_event", "type_event"
    sequence = [dict(zip(keys, row, strict=True)) for row in zip(times, gaps, types, strict=True)]
    for name in "train", "test":
        content = {"dim_process": dim_process, name: [sequence, []]}
        (directory / f"{name}.pkl").write_bytes(pickle.dumps(content))
    row = dict(zip(keys, (times, gaps, types), strict=True), dim_process=dim_process)
    (directory / "rows.json").write_text(json.dumps([row]))
    return directory, directory / "rows.json"


def test_easytpp_gaps_override_inconsistent_times(tmp_path):
    for source in write_easytpp_files(tmp_path, [10, 11, 50, 52], [0, 1, 0.25, 2], [0] * 4, 1):
        with pytest.warns(UserWarning, match="time_since_last_event") as recorded_warnings:
            events = read_events(source)
        assert len(recorded_warnings) == 1 and events[0].times.tolist() == [10, 11, 11.25, 13.25]
        assert read_events(source, time="time_since_start")[0].times.tolist() == [10, 11, 50, 52]


@pytest.mark.filterwarnings("error")
def test_easytpp_times_are_kept_if_gaps_differ_only_by_rounding(tmp_path):
    times = [1000.1, 1000.3, 1001.0]
    gaps = np.diff(np.float32(times), prepend=np.float32(0)).tolist()
    for source in write_easytpp_files(tmp_path, times, gaps, [0] * 3, 1):
        assert read_events(source)[0].times.tolist() == times


@pytest.mark.parametrize("gaps", [[0, -1.0], [0, float("nan")]])
def test_easytpp_invalid_gap_error_names_the_event(tmp_path, gaps):
    for source in write_easytpp_files(tmp_path, [0, 1], gaps, [0, 0], 1):
        with pytest.raises(ValueError, match="sequence 0, event 1: time_since_last_event"):
            read_events(source)


def test_easytpp_event_types_keep_their_indices(tmp_path):
    for source in write_easytpp_files(tmp_path, [0, 1, 2], [0, 1, 1], [3, 0, 2], 5):
        events = read_events(source)
        assert events.mark_names == tuple("01234") and events[0].marks.tolist() == [3, 0, 2]
        assert read_events(source, mark="none").n_marks == 0
    for source in write_easytpp_files(tmp_path, [0, 1], [0, 1], [2, 1], 2):  # Numbered from 1.
        assert read_events(source).mark_names == ("1", "2")
    for source in write_easytpp_files(tmp_path, [0, 1], [0, 1], [0, 1], 10**12):
        with pytest.raises(ValueError, match="dim_process"):
            read_events(source)


def test_directory_of_tables_prefixes_ids_with_the_split(tmp_path):
    for name in "train", "test":
        (tmp_path / f"{name}.csv").write_text(REFERENCE_CSV)
    events = read_events(tmp_path)
    assert dict(zip(events.ids, events.splits, strict=True)) == {
        "train/a": 0,
        "train/b": 0,
        "test/a": 2,
        "test/b": 2,
    }
    (tmp_path / "test.csv").write_text("id,time\na,1\na,x\n")
    with pytest.raises(ValueError, match=r"test\.csv: row 3"):
        read_events(tmp_path)


@pytest.mark.parametrize("is_zipped", [True, False])
def test_tritpp_and_ifl_tpp_torch_files(tmp_path, is_zipped):
    tritpp = {
        "sequences": [{"arrival_times": np.array([1.0, 2.0])}, {"arrival_times": np.array([])}],
        "t_max": 5,
    }
    ifl_tpp = {
        "sequences": [
            {"arrival_times": [1.0, 2.0], "marks": torch.tensor([3, 1]), "t_start": 0, "t_end": 5}
        ]
    }
    for content in tritpp, ifl_tpp:
        torch.save(content, tmp_path / "data.pkl", _use_new_zipfile_serialization=is_zipped)
        events = read_events(tmp_path / "data.pkl")
        assert (events.times.tolist(), events.starts[0], events.ends[0]) == ([1, 2], 0, 5)
    assert events.mark_names == ("1", "3")


def dump_legacy_torch_file(content):
    torch.save(content, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int64, torch.uint8])
def test_legacy_torch_file_preserves_views(dtype):
    base = torch.arange(24).to(dtype).view(4, 6)
    tensors = [base.T, base[1:, ::2], base[2, 3], base[:0], torch.ones(3)]
    for actual, tensor in zip(load_pickle(dump_legacy_torch_file(tensors)), tensors, strict=True):
        np.testing.assert_array_equal(actual, tensor.numpy(), strict=True)


def test_legacy_torch_file_may_contain_parameters_and_containers():
    extras = {"marks": {1, 2}, "counts": collections.Counter("aab"), "shape": torch.Size([2, 3])}
    content = dump_legacy_torch_file({"times": torch.nn.Parameter(torch.arange(3.0)), **extras})
    loaded = load_pickle(content)
    assert loaded.pop("times").tolist() == [0, 1, 2] and loaded == extras


def test_truncated_or_executable_legacy_torch_file_raises():
    content = dump_legacy_torch_file([torch.arange(1000.0)])
    for invalid_content, cause in [
        (content[:-1], "ends inside a tensor"),
        (content[:-2000], "declares tensors"),
        (dump_legacy_torch_file([print]), "would call .*print"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_pickle(invalid_content)


@pytest.mark.parametrize(
    "dump", [lambda content, path: path.write_bytes(pickle.dumps(content)), torch.save]
)
def test_pickle_with_a_disallowed_global_raises(tmp_path, dump):
    dump({"sequences": collections.deque([[1.0]])}, tmp_path / "data.pkl")
    with pytest.raises(ValueError, match="not a pickle of plain data"):
        read_events(tmp_path / "data.pkl")


def test_totals_row_raises(tmp_path):
    (tmp_path / "log.csv").write_text("id,time\n1,2\n1,3\nTotal,5\n")
    with pytest.raises(ValueError, match=r"row 4: the id 'Total'.*row of totals"):
        read_events(tmp_path / "log.csv")
    assert read_events({"time": [1, 2, 3], "mark": ["part", "part", "total"]}).n_marks == 2


@pytest.mark.parametrize("similar_label", ["Café", "café.", "cafe\u0301"])
def test_similar_mark_labels_warn(similar_label):
    with pytest.warns(UserWarning, match="count as different marks"):
        assert read_events({"time": [1, 2, 3], "mark": ["café", "tea", similar_label]}).n_marks == 3


def test_warning_is_attributed_to_the_caller():
    with pytest.warns(UserWarning) as recorded_warnings:
        read_events(pl.DataFrame({"time": [1, 2, 3], "mark": ["open", "Open", "open"]}))
    assert [warning.filename for warning in recorded_warnings] == [__file__]

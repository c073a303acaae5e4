"""Event logs as programs write them: timestamp formats, file formats and malformed input."""

import bz2
import gzip
import json
import lzma
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppfkit import read_events
from ppfkit.cli import main
from ppfkit.data.io.write import build_event_table

DATETIMES = [
    datetime(2023, 12, 31, 23, 59, 40),
    datetime(2024, 1, 1, 0, 0, 5),
    datetime(2024, 1, 2, 12),
]
NAIVE_FORMATS = [
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M%S000",
    "%Y%m%d%H%M%S.0",
    "%Y%m%d%H%M%S.000",
    "%Y%m%dT%H%M%S",
    "%a %b %d %H:%M:%S %Y",
    "%A, %B %d, %Y at %I:%M:%S %p",
    "%d-%b-%y %I:%M:%S%p",
    "%d.%m.%y %H:%M:%S",
    "%d. %m. %Y %H:%M:%S",
    "%Y-%m-%d %I:%M:%S\u202f%p",
    "%Y-%m-%dt%H:%M:%S",
    "%Y-%m-%d %H:%M:%S,000",
]
UTC_PLUS_2_FORMATS = [
    "%Y%m%dT%H%M%S+0200",
    "%Y-%m-%d %H:%M:%S UTC +02:00",
    "%Y-%m-%d %H:%M:%S EET+02:00",
    "%d/%b/%Y:%H:%M:%S +0200",
    "%a %b %d %H:%M:%S %Y +0200",
    "%a %b %d %Y %H:%M:%S GMT+0200",
    "%a, %d %b %Y %H:%M:%S +02",
]


def get_decoded_times(events):
    return build_event_table(events)["time"].to_list()


@given(st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=4))
def test_compact_and_textual_timestamp_formats(datetimes):
    datetimes = sorted(value.replace(microsecond=0) for value in datetimes)
    utc_datetimes = [value.replace(tzinfo=UTC) - timedelta(hours=2) for value in datetimes]
    for time_format in NAIVE_FORMATS + UTC_PLUS_2_FORMATS:
        timestamps = [f"{value:{time_format}}" for value in datetimes]
        events = read_events({"time": timestamps}, day_first=True)
        expected = utc_datetimes if time_format in UTC_PLUS_2_FORMATS else datetimes
        assert get_decoded_times(events) == expected, time_format


def test_date_and_time_columns_are_joined(read_content):
    year_first_text = "Date,Time\n231231,235940\n240101,000005\n240102,120000\n"
    assert get_decoded_times(read_content(year_first_text)) == DATETIMES
    numbers = {"date": [20231231, 20240101, 20240102], "time": [235940, 5, 120000]}
    assert get_decoded_times(read_events(numbers)) == DATETIMES
    rows = [f"{value:%Y-%m-%d,1899-12-30 %H:%M:%S}" for value in DATETIMES]
    assert get_decoded_times(read_content("\n".join(["date,Time (UTC)", *rows]))) == DATETIMES
    midnights = [value.replace(hour=0, minute=0, second=0) for value in DATETIMES]
    durations = [value - midnight for value, midnight in zip(DATETIMES, midnights, strict=True)]
    assert get_decoded_times(read_events({"date": midnights, "time": durations})) == DATETIMES
    assert read_content("time\n2024030523\n2024030601\n", time_unit="h").gaps[1] == 2
    day_first_text = "date,time\n311223,235940\n010124,000005\n020124,120000\n"
    with pytest.raises(ValueError, match=r"may not be YYMMDD.*--time-format"):
        read_content(day_first_text)
    assert get_decoded_times(read_content(day_first_text, time_format="%d%m%y %H%M%S")) == DATETIMES


def test_fractional_seconds_and_explicit_formats(read_content):
    assert read_content('time\n"2024-03-05 10:00:00,5"\n"2024-03-05 10:00:01,75"\n').gaps[1] == 1.25
    columns = {"time": ["10h00 00.5 5-3-24", "10h00 01.75 5-3-24"]}
    assert read_events(columns, time_format="%Hh%M %S.%f %d-%m-%y").gaps[1] == 1.25
    columns = {"time": ["0:00:00,5", "0:00:01,75"], "date": ["240305"] * 2}
    assert read_events(columns, time_format="%y%m%d %H:%M:%S,%f").gaps[1] == 1.25
    events = read_content("time\n2024010212\n", time_format="%Y%m%d%H")
    assert get_decoded_times(events) == DATETIMES[2:]
    events = read_content("time\n86400\n", time_format="%s")
    assert get_decoded_times(events) == [datetime(1970, 1, 2)]


@pytest.mark.parametrize(
    "timestamp",
    [
        "Mar 5 10:00:00",
        "10:00:00",
        "2024-03-05 10:00 EST",
        "24-03-05",
        "050324 1015",
        "05 03 2024",
        "2024-03-05 10-15",
        "2024-03-05-10:15:20",
        "0001-01-01 00:00:00",
        "2024:03:05 10:00:00",
        "x" * 10**5,
    ],
    ids=lambda timestamp: timestamp[:20],
)
def test_incomplete_or_ambiguous_date_raises(timestamp):
    with pytest.raises(ValueError, match=r"row 1: .*--time-format") as error:
        read_events({"time": [timestamp]})
    assert len(str(error.value)) < 300


JSON_ROWS = [
    {"user": "a", "ts": 1, "event": "x"},
    {"user": "a", "ts": 2.5, "event": "y", "more": {"k": 1}},
]
JSON_LINES = "\n".join(map(json.dumps, JSON_ROWS)) + "\n\n"
CSV_TEXT = "id,time,mark\na,1,x\na,2.5,y\n"
EASYTPP_JSON = json.dumps({"time_since_start": [1, 2.5], "type_event": ["x", "y"]})


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("log.jsonl", JSON_LINES),
        ("log.json", JSON_LINES),
        ("log.json", json.dumps(JSON_ROWS, indent=1)),
        ("log.json", EASYTPP_JSON),
        ("log.json", f"{EASYTPP_JSON}\n{EASYTPP_JSON}\n"),
        ("log.ndjson", json.dumps({"timestamps": [1, 2.5], "labels": ["x", "y"]})),
        ("log.JSONL.gz", gzip.compress(JSON_LINES.encode())),
        ("log.csv.gz", gzip.compress(("A title\n" + CSV_TEXT).encode())),
        ("log.csv.bz2", bz2.compress(CSV_TEXT.encode())),
        ("log.tsv.xz", lzma.compress(CSV_TEXT.replace(",", "\t").encode())),
        ("log.csv", "Exported:,2024-03-05,9\n" + CSV_TEXT),
        ("log.csv", "Report\nid,time,mark,1st\na,1,x,\0\na,2.5,y,2\n"),
        ("log.csv", 'time,mark,note\n1,x,"Ann\nMain St, 12, Bonn"\n2.5,y,\n'),
        ("log.txt", "  id   time mark\n   a      1    x\n   a    2.5    y \n"),
        ("log.csv", 'id,time,mark,note\na,1,x,"one, two,\nthree, four"\na,2.5,y,' + "z" * 10**6),
        (
            "log.csv",
            "case:concept:name,case:enddate,concept:name,time:timestamp\nc,9,x,1\nc,9,y,2.5\n",
        ),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_file_formats_give_the_same_sequence(read_content, filename, content):
    events = read_content(content, filename)[0]
    assert events.times.tolist() == [1, 2.5] and events.mark_names == ("x", "y")


@pytest.mark.parametrize("header", ["time", "created at"])
@pytest.mark.parametrize("time_format", ["%a %b %d %H:%M:%S %Y", "%Y-%m-%d %H:%M:%S"])
def test_single_column_with_spaces_in_its_values(read_content, header, time_format):
    text = "\n".join([header, *(f"{value:{time_format}}" for value in DATETIMES)])
    assert get_decoded_times(read_content(text, "log.txt")) == DATETIMES


def test_table_with_one_row_per_sequence(tmp_path):
    columns = {"id": [7, 8, 9], "timestamps": [[0.5, 2.0], [], [1.0]], "labels": [[3, 1], [], [1]]}
    pl.DataFrame(columns | {"target": [0, 1, 0]}).write_parquet(path := tmp_path / "rows.parquet")
    for source in path, pd.DataFrame(columns), columns:
        events = read_events(source)
        assert build_event_table(events).rows() == [(7, 0.5, "3"), (7, 2, "1"), (9, 1, "1")]
        assert events.lengths.tolist() == [2, 0, 1]
    assert read_events({"times": columns["timestamps"]}).lengths.tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match=r"row 3: the lists .* differ in length"):
        read_events(columns | {"labels": [[3, 1], [], []]})
    with pytest.raises(ValueError, match=r"row 3, event 1: the time .* is missing"):
        read_events(columns | {"timestamps": [[0.5, 2.0], [], [None]]})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("row_count", [1, 20_000])
def test_non_utf8_file_requires_its_encoding(read_content, encoding, row_count):
    content = ("time,mark\n" + "1,tea\n" * row_count + "2,crème\n").encode(encoding)
    with pytest.raises(ValueError, match=r"not UTF-8.*--encoding"):
        read_content(content)
    assert read_content(content, encoding=encoding).mark_names == ("crème", "tea")


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        (
            "a.tsv",
            'id\ttime\tnote\na\t1\tok\na\t2\t"big\na\t3\tok\na\t4\tsmall"\n',
            "row 3 has a quote",
        ),
        ("a.csv", 'id,note,time\na,"big,1\na,small",2\na,ok,3\n', "row 2 has a quote"),
        ("a.tsv", 'id\ttime\tnote\na\t1\tok\na\t2\t"big\na\t3\tok\n', "row 3 has a quote"),
        ("a.tsv", 'id\ttime\tnote\na\t1\tok\na\t2\t5" disk\na\t3\tok\n', "row 3 has a quote"),
        ("a.csv", "time\n24/03/05\n24/03/06\n24/04/01\n", "row 2.*may start with its year"),
        ("a.csv", "id,time\na,1,\na,2,\n", "row 2 has 3 fields"),
        ("a.csv", "time\n15/03/2024\n03/16/2024\n", "row 3.*another order"),
        ("a.csv", "time\n2024-03-05\n2024-03-06\n45357\n", "row 4"),
        ("a.csv", "date,time\n2024-03-05,10.15\n", "either 'date' or 'time'"),
        ("a.csv", "id,time\n1,2\n".encode("utf-16-le"), "--encoding"),
        ("a.csv", "3.5,1,2\n4.5,1,2\n", "header is missing"),
        ("a.csv", "u1,2024-01-01\nu1,2024-01-05\n", "header is missing"),
        ("a.csv", "time,mark\n1,a\n2," + "b" * 200_000, "row 3: the mark .* is over 131,072"),
        ("a.csv", "time\n2024-01-01 10:00\n2024-01-01 25:00\n", "row 3.*does not exist"),
        ("a.csv", "time\n" + "20240101120000\n" * 20 + "20240230120000\n", "row 22.*format"),
        ("a.csv.gz", gzip.compress(CSV_TEXT.encode())[:-12], "cannot be read"),
        ("a.jsonl", JSON_LINES + '{"user": "a", "ts": \n', "row 4 is not JSON"),
        ("a.jsonl", JSON_LINES + '{"user": "a", "event": "x"}', "object 3: the time .* is missing"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.csv.gz", CSV_TEXT, "a.csv.gz cannot be read"),
        ("a.json", "7", "supported layout"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_malformed_file_raises_a_short_one_line_error(read_content, filename, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read_content(content, filename)
    assert len(str(error.value)) < 400 and "\n" not in str(error.value)


def test_model_stores_the_day_month_order(tmp_path, capsys):
    days = np.datetime64("2024-01-01") + np.random.default_rng(0).integers(0, 80, 120)
    rows = [f"{i % 30},{day:%m/%d/%Y}" for i, day in enumerate(days.tolist())]
    (tmp_path / "train.csv").write_text("\n".join(["id,date", *rows]))
    (tmp_path / "next.csv").write_text("id,date\n1,05/02/2024\n1,05/06/2024\n")
    assert main(["fit", str(tmp_path / "train.csv"), "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert main(["forecast", str(tmp_path), str(tmp_path / "next.csv")]) == 0
    assert "\n1,2024-05-06" in capsys.readouterr().out


@pytest.mark.parametrize("protocol", range(2, 6))
def test_arrays_load_from_every_pickle_protocol(read_content, protocol):
    ragged = np.array([np.array([1.0, 2.5]), np.arange(3)], object)
    assert read_content(pickle.dumps(ragged, protocol), "a.pkl").times.tolist() == [1, 2.5, 0, 1, 2]


class Reducible:
    """Pickles as the `__reduce__` value that it was constructed with."""

    def __init__(self, *reduce_value):
        self.reduce_value = reduce_value

    def __reduce__(self):
        return self.reduce_value


def test_oversized_pickle_is_rejected_within_two_gigabytes(tmp_path):
    reconstruct, arguments, _ = np.zeros(1).__reduce__()
    oversized_objects = [
        Reducible(np.ndarray, ((10**10,),)),
        Reducible(reconstruct, arguments, (1, (10**10,), np.dtype(object), False, [])),
        Reducible(reconstruct, arguments, (1, (10**10,), np.dtype(float), False, b"")),
        [[0.0] * 10**5] * 10**5,
    ]
    contents = [
        *map(pickle.dumps, oversized_objects),
        b"\x80\x04\x8e" + (10**11).to_bytes(8, "little"),
    ]
    for i, content in enumerate(contents):
        (tmp_path / f"{i}.pkl").write_bytes(content)
    code = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
from ppfkit.cli import main
for path in pathlib.Path(sys.argv[1]).iterdir():
    assert main(["inspect", str(path)]) == 1
"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    # Python 3.15 itself reports the last pickle as truncated.
    error_count = result.stderr.count("it declares") + result.stderr.count("was truncated")
    assert result.returncode == 0 and error_count == len(contents), result.stderr


def test_pandas_dtypes():
    frame = pd.DataFrame(
        {
            "id": pd.array([4, 4, 4], "Int64"),
            "time": pd.Series(DATETIMES).astype("datetime64[s]"),
            "mark": pd.Categorical(["b", "a", "b"]),
            "note": [None, 1, "x"],
            "size": pd.array([1.5, None, 2], "Float64"),
        }
    )
    expected_rows = list(zip([4] * 3, DATETIMES, "bab", strict=True))
    assert build_event_table(read_events(frame)).rows() == expected_rows
    assert read_events(frame.set_index("id")).ids.tolist() == [4]
    assert read_events(frame.assign(mark=frame["size"].fillna(1).round())).mark_names == ("1", "2")
    zoned_frame = frame.assign(time=frame["time"].dt.tz_localize("dateutil/Europe/Paris"))
    assert read_events(zoned_frame).gaps[1] == 25
    list_frame = pd.DataFrame({"times": [np.array(DATETIMES, "datetime64[ns]")]})
    assert get_decoded_times(read_events(list_frame)) == DATETIMES


def test_directory_of_list_tables_keeps_empty_sequences(tmp_path):
    for name in "train", "test":
        (tmp_path / f"{name}.jsonl").write_text('{"times": [1, 2]}\n{"times": []}\n')
    assert read_events(tmp_path).lengths.tolist() == [2, 0, 2, 0]

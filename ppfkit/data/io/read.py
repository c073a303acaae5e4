"""`read_events`, which detects the format of a source and dispatches to its parser."""

import contextlib
import functools
import lzma
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ppfkit.data.events import BoundarySource, Events, ReadRecord, Rereader
from ppfkit.data.local_datetimes import assign_timezone
from ppfkit.data.reader_options import NO_COLUMN
from ppfkit.data.splits import SPLIT_INDEX_BY_NAME, SPLITS
from ppfkit.data.timezones import load_timezone
from ppfkit.data.units import normalize_unit, parse_duration
from ppfkit.data.windows.boundaries import apply_default_end, apply_window_boundary

from .compression import normalize_filename, open_file
from .formats.csv import read_delimited_file
from .formats.dataframes import convert_json_objects, convert_to_polars, parse_json_values
from .formats.safe_pickle import load_pickle
from .formats.tpp_datasets import TIME_KEYS, SequenceRecord, convert_records, extract_records
from .table.build_events import (
    Table,
    TableOptions,
    build_events,
    drop_duplicate_rows,
    explode_lists,
    find_blank_rows,
)
from .table.duplicates import DUPLICATE_POLICIES

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".tar")
# A pickle may hold this many events, or one for each of its bytes if that is more.
_MIN_PICKLE_EVENT_LIMIT = 10_000_000
# A larger table is kept for reading again only if it has a column that was not used.
_MAX_RETAINED_ROW_COUNT = 1_000_000
# A `start` or `end` string that matches is a number or a date. Any other is a column name.
_TIME_LITERAL_PATTERN = re.compile(r"^[+\-.]?\d|\d,? \d{4}")


def _convert_json(values: list[Any], split: int | None) -> Table | list[SequenceRecord]:
    content = values[0] if len(values) == 1 else values
    if isinstance(content, Mapping) and not content.keys() & {"sequences", *SPLIT_INDEX_BY_NAME}:
        content = [content]
    is_object_list = isinstance(content, list) and all(isinstance(item, dict) for item in content)
    if is_object_list and content and not any(np.ndim(content[0].get(key)) for key in TIME_KEYS):
        return convert_json_objects(content)
    return extract_records(content, split)


def _parse_file(
    path: Path, encoding: str | None, split: int | None
) -> Table | list[SequenceRecord]:
    if (suffix := normalize_filename(path).suffix) in _UNSUPPORTED_SUFFIXES:
        raise ValueError("it is a spreadsheet or an archive; export or extract it as CSV first")
    if suffix in _PARQUET_SUFFIXES:
        return Table(pl.read_parquet(path, glob=False))
    if suffix not in _PICKLE_SUFFIXES + _JSON_SUFFIXES:
        return read_delimited_file(path, encoding)
    with open_file(path, encoding, "rt" if suffix in _JSON_SUFFIXES else "rb") as file:
        content = file.read()
    if suffix in _JSON_SUFFIXES:
        return _convert_json(parse_json_values(content), split)
    return extract_records(load_pickle(content), split, max(len(content), _MIN_PICKLE_EVENT_LIMIT))


def _read_file(
    path: Path, encoding: str | None, split: int | None = None
) -> Table | list[SequenceRecord]:
    """Parse a file, and report invalid content as a one-line `ValueError` that names `path`."""
    try:
        return _parse_file(path, encoding, split)
    except UnicodeError:
        cause = (
            f"it is not {encoding or 'UTF-8'} text. Pass its --encoding, such as cp1252 or utf-16"
        )
    except OSError as error:
        if error.errno:  # An error from the operating system already names the file.
            raise
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply"
    except (
        ValueError,
        LookupError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        pl.exceptions.PolarsError,
    ) as error:
        cause = str(error).partition("\n")[0]
    raise ValueError(f"{path} cannot be read: {cause:.200}")


def _standardize_split_table(
    table: Table, options: TableOptions, split: int
) -> tuple[pl.DataFrame, Events]:
    """Return one split's rows with a column named for each role, and its validated events."""
    table = drop_duplicate_rows(explode_lists(table, options), options)
    events = build_events(table, options)
    column_names = events.columns or {}
    # Each file often numbers its sequences from zero, so ids are prefixed with the split's name.
    ids = split_name = pl.lit(SPLITS[split])
    if "id" in column_names:
        ids = split_name + "/" + pl.col(column_names["id"]).cast(pl.String)
    columns = {role: pl.col(name) for role, name in column_names.items()}
    frame = table.frame.select(*{*column_names.values()})
    frame = frame.filter(~find_blank_rows(frame))
    return frame.select(**columns | {"id": ids, "split": split_name}), events


def _read_directory(
    directory: Path, options: TableOptions, encoding: str | None
) -> Events | list[SequenceRecord]:
    split_files = [
        (SPLIT_INDEX_BY_NAME[stem], path)
        for path in directory.iterdir()
        if (stem := normalize_filename(path).stem) in SPLIT_INDEX_BY_NAME
    ]
    path_by_split = dict(sorted(split_files))
    if not path_by_split or len(path_by_split) < len(split_files):
        raise ValueError(
            f"the directory {directory} must have files named train, dev or test, such as "
            f"train.csv, and at most one for each split; got {[p.name for _, p in split_files]}"
        )
    records, frames, duplicates_error = [], [], None
    for split, path in path_by_split.items():
        content = _read_file(path, encoding, split)
        if not isinstance(content, Table):
            records += content
            continue
        try:  # Each table is validated separately, so that an error names its file and row.
            frame, events = _standardize_split_table(content, options, split)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        frames.append(frame)
        if events.read_record and events.read_record.duplicates_error:
            duplicates_error = f"{path}: {events.read_record.duplicates_error}"
    if records and frames:
        raise ValueError(f"the files in {directory} must be all tables or all lists of sequences")
    if not frames:
        return records
    frame = pl.concat(frames, how="diagonal_relaxed")
    # A blank time that passed its file's validation stands for an empty sequence.
    table = Table(frame, is_empty_sequence=frame["time"].is_null().to_numpy())
    requested_columns: dict[str, str | None] = {role: role for role in frame.columns}
    options = options._replace(requested_columns=requested_columns, duplicates="keep")
    record = ReadRecord({}, duplicates_error=duplicates_error)
    return build_events(table, options).replace(columns=None, read_record=record)


def _replace_marks(records: list[SequenceRecord], marks: Any) -> list[SequenceRecord]:
    if len(marks) != len(records):
        raise ValueError(f"there are {len(records)} sequences of times but {len(marks)} of marks")
    return [
        record._replace(marks=sequence_marks, mark_count=None)
        for record, sequence_marks in zip(records, marks, strict=True)
    ]


@contextlib.contextmanager
def _translate_polars_errors() -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"the data cannot be read: {str(error).splitlines()[0]:.200}") from error


def _apply_window_options(
    events: Events, boundaries: dict[str, Any], requested_columns: dict[str, Any]
) -> Events:
    for role, boundary in boundaries.items():
        if boundary is not None:
            events = apply_window_boundary(events, role, boundary)
        elif (
            requested_columns.get(role) == NO_COLUMN and np.isnan(getattr(events, f"{role}s")).all()
        ):
            events = events.replace(**{f"{role}_source": BoundarySource.DISABLED})
    return events


def _get_file_version(path: Path) -> tuple[int, int] | None:
    return ((status := path.stat()).st_mtime_ns, status.st_size) if path.exists() else None


def _make_rereader(source: Any, options: dict[str, Any]) -> Rereader:
    """Return a function that reads `source` again, and remembers the result."""
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    version = path and _get_file_version(path)

    @functools.lru_cache(maxsize=1)
    def reread(more_options: tuple[tuple[str, Any], ...]) -> Events | None:
        if path and _get_file_version(path) != version:
            return None
        return read_events(path or source, **options | dict(more_options))

    return reread


def _record_options(events: Events, options: dict[str, Any]) -> Events:
    scalars = {name: value if np.isscalar(value) else True for name, value in options.items()}
    return events.replace(
        read_record=(events.read_record or ReadRecord({}))._replace(options=scalars)
    )


def _should_retain_source(source: Any, events: Events) -> bool:
    if isinstance(source, pl.DataFrame):
        return len(source) <= _MAX_RETAINED_ROW_COUNT or source.width > len(events.columns or {})
    return isinstance(source, str | os.PathLike)


@_translate_polars_errors()
def read_events(
    source: Any,
    *,
    id: str | None = None,
    time: str | None = None,
    mark: str | None = None,
    split: str | None = None,
    start: Any = None,
    end: Any = None,
    marks: Any = None,
    time_unit: str | None = None,
    resolution: float | str | None = None,
    min_length: int = 0,
    day_first: bool | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    timezone: str | None = None,
    duplicates: str | None = None,
) -> Events:
    """Read event sequences from a file, a directory of splits, a DataFrame or a list.

    A table has one row for each event, in any order, or one for each sequence with lists of times
    and marks. Its columns are detected from their names unless they are specified, and "none"
    disables any role except `time`. Blank rows are skipped, and any other invalid row is an error.

    Outlier times, a possible length cap or a run of duplicated rows can make data ambiguous. That
    is an error in `fit`, and wherever a model is applied that does not settle it.

    Args:
        source: A path to a delimited text, Parquet, JSON, JSON Lines, pickle or `torch.save` file,
            in the layout of a table, EasyTPP, ifl-tpp or TriTPP; a directory of such files named
            train, dev and test; a Polars or pandas DataFrame; a dict of columns; or a list with
            each sequence's times. Text files and pickles may be compressed.
        id: The column that identifies sequences. With "none", all events form one sequence.
        time: The column of event times, as numbers or datetimes. For an EasyTPP file,
            "time_since_start" keeps its times even where its gaps disagree with them.
        mark: The column of event types.
        split: The column that assigns each sequence to "train", "validation" or "test". It may
            advance in that order over time within a sequence, which then is split in time.
        start: The start of the observation window: a column name, a number or datetime (or one for
            each sequence), or "none". A first event is scored only if the start is known. One
            time for all sequences drops any outlier rows before it.
        end: The end of the observation window, in the same forms. The interval from the last event
            to the end is scored as right-censored. The default is the latest time in each file,
            except that EasyTPP files, and sequences that a length cap stopped, get no end.
        marks: For a list of times, a list with each sequence's mark labels.
        time_unit: The unit in which datetimes are measured, such as "hours". The default is days if
            at least 90% of them are at midnight, and seconds otherwise. For numbers it is a label.
        resolution: The step to which times are rounded, as a number in `time_unit` or a string such
            as "1/12" or "15min". 0 means continuous times. By default it is detected from the gaps.
        min_length: Sequences with fewer events are dropped.
        day_first: Whether 01/02/2024 is in February. Required only if no row determines the order.
        time_format: A strptime format such as "%d%m%y %H%M", for dates that are not recognized.
        encoding: The encoding of a text file. The default is UTF-8.
        timezone: The IANA name of the zone whose local time a clock follows, such as
            "Europe/Berlin". Datetimes without a zone are taken as local to it. The default is the
            column's zone, or the one that its UTC offsets imply.
        duplicates: "drop" keeps one of the rows of a table that are equal in every column, and
            "keep" all. By default all are kept, but a run of repeated rows is ambiguous.

    Returns:
        The sequences, each sorted by time. Tied events keep their order in the source.

    Raises:
        ValueError: If the data is invalid or ambiguous, or an option does not apply to it. The
            message names the row or the option.
        OSError: If a file cannot be opened.

    Examples:
        >>> import ppfkit
        >>> ppfkit.read_events([[0, 1.5, 4], [2, 3]])
        Events(2 sequences, 5 events, 0 marks)
        >>> log = {"user": ["a", "b", "a"], "date": ["2024-03-01", "2024-03-02", "2024-03-08"]}
        >>> events = ppfkit.read_events(log, end="2024-03-31")
        >>> events.sequences(), events.time_unit, events.ends.tolist()
        ([array([0., 7.]), array([1.])], 'days', [30.0, 30.0])
    """
    passed_options = {name: value for name, value in locals().items() if value is not None}
    passed_options.pop("source", None)
    if not min_length:
        passed_options.pop("min_length", None)
    if timezone is not None:
        load_timezone(timezone)
    if duplicates not in (None, *DUPLICATE_POLICIES):
        raise ValueError(f'duplicates must be "keep" or "drop"; got {duplicates!r:.60}')
    requested_columns = {"id": id, "time": time, "mark": mark, "split": split}
    boundaries = {"start": start, "end": end}
    for role, boundary in boundaries.items():
        if isinstance(boundary, str) and not _TIME_LITERAL_PATTERN.search(boundary):
            requested_columns[role], boundaries[role] = boundary, None
        elif boundary is not None:
            requested_columns[role] = NO_COLUMN
    time_unit = time_unit and normalize_unit(time_unit)
    time_format = None if time_format == "none" else time_format
    options = TableOptions(
        requested_columns, time_unit, day_first, time_format, duplicates=duplicates
    )

    content: Events | Table | list[SequenceRecord]
    is_directory = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    if is_directory:
        content = _read_directory(Path(source), options, encoding)
    elif isinstance(source, str | os.PathLike):
        content = _read_file(Path(source), encoding)
    elif (
        isinstance(source, pl.LazyFrame)
        or hasattr(source, "columns")
        or (isinstance(source, dict) and "sequences" not in source)
    ):
        source = convert_to_polars(source)
        content = Table(source)
    else:
        content = extract_records(source)

    if isinstance(content, list):
        if time == "time_since_start":  # Keep EasyTPP's times, even if its gaps disagree.
            content = [record._replace(gaps=None) for record in content]
        marks = [None] * len(content) if mark == NO_COLUMN else marks
        records = content if marks is None else _replace_marks(content, marks)
        events = convert_records(records, time_unit, duplicates).replace(read_record=None)
    elif marks is not None:
        raise ValueError("marks= requires a list of times; for a table, name a column with mark=")
    else:
        events = build_events(content, options) if isinstance(content, Table) else content

    events = _record_options(events, passed_options)
    # A plain date is the same day in every zone.
    if timezone is not None and not (
        events.whole_days and events.origin and not events.origin.tzinfo
    ):
        events = assign_timezone(events, timezone)
    events = _apply_window_options(events, boundaries, requested_columns)
    events = apply_default_end(events, events.splits if is_directory else None)
    if resolution is not None:
        events = events.replace(stated_resolution=parse_duration(resolution, events.time_unit))
    if min_length:
        events = events[events.lengths >= min_length]
    if _should_retain_source(source, events):
        events = events.replace(reread=_make_rereader(source, passed_options))
    return events

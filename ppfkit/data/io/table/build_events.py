"""Validation of a table with one row for each event, and its conversion to `Events`."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl

from ppfkit.data.date_parsing import ParsedTimes
from ppfkit.data.events import Events, ReadRecord, compute_offsets
from ppfkit.data.splits import SPLIT_INDEX_BY_NAME, compute_split_positions
from ppfkit.data.time_conversion import subtract_epoch, subtract_origin
from ppfkit.data.time_parsing import (
    find_timezone,
    is_whole_days,
    join_date_and_time,
    parse_times,
    preserve_large_integers,
)
from ppfkit.data.units import SECONDS_PER_UNIT
from ppfkit.utils.warnings import warn

from .column_roles import select_columns
from .duplicates import find_first_copies, find_repeated_rows
from .label_encoding import encode_labels, find_similar_labels
from .ordering import sort_rows

_TOTALS_LABEL_PATTERN = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_MAX_LABEL_LENGTH = 131_072  # In characters, for an id or a mark.

# Maps a row index to the location in the source that an error message shows.
RowLocator = Callable[[int], str]


class Table(NamedTuple):
    frame: pl.DataFrame
    locate_row: RowLocator = lambda index: f"row {index + 1}"
    # Whether each row is the placeholder of an empty sequence. None if the source has no lists.
    is_empty_sequence: np.ndarray | None = None


class TableOptions(NamedTuple):
    requested_columns: dict[str, str | None]  # The user's column name for each role.
    time_unit: str | None = None
    day_first: bool | None = None
    time_format: str | None = None
    force_numeric_times: bool = False  # Even if they look like dates, as 20240131 does.
    duplicates: str | None = None


def make_event_locator(
    lengths: np.ndarray, locate_sequence: RowLocator, first_number: int
) -> RowLocator:
    """Locate rows that came from lists of these lengths, counting events from `first_number`."""
    offsets = compute_offsets(lengths)

    def locate_event(row_index: int) -> str:
        sequence_index = int(np.searchsorted(offsets, row_index, "right")) - 1
        event_number = row_index - offsets[sequence_index] + first_number
        return f"{locate_sequence(sequence_index)}, event {event_number}"

    return locate_event


def explode_lists(table: Table, options: TableOptions) -> Table:
    """If each row has a sequence's list of times, expand the table to one row for each event."""
    if not any(dtype in (pl.List, pl.Array) for dtype in table.frame.dtypes):
        return table
    frame = table.frame.with_columns(pl.selectors.array().arr.to_list())
    column_names = select_columns(frame, options.requested_columns, row_is_event=False)
    list_names = [name for name in column_names.values() if frame[name].dtype == pl.List]
    if column_names["time"] not in list_names:
        return table
    lengths = frame.select(pl.col(list_names).list.len().fill_null(0)).to_numpy().astype(np.int64)
    if (has_mismatch := (lengths != lengths[:, :1]).any(1)).any():
        location = table.locate_row(int(has_mismatch.argmax()))
        raise ValueError(f"{location}: the lists in {list_names} differ in length")
    frame = frame.select(*column_names.values())
    if "id" not in column_names:
        frame = frame.with_columns(pl.row_index("case"))  # A name that is detected as the id.
    row_counts = lengths[:, 0].clip(1)
    return Table(
        frame.explode(list_names, empty_as_null=True, keep_nulls=True),
        make_event_locator(row_counts, table.locate_row, first_number=1),
        np.repeat(lengths[:, 0] == 0, row_counts),
    )


def drop_duplicate_rows(table: Table, options: TableOptions) -> Table:
    """Keep only the first of equal rows, if `options` asks for that."""
    if options.duplicates != "drop":
        return table
    is_first = find_first_copies(table.frame)
    indices = is_first.arg_true().to_numpy()
    return Table(
        table.frame.filter(is_first),
        lambda index: table.locate_row(int(indices[index])),
        None if table.is_empty_sequence is None else table.is_empty_sequence[indices],
    )


def _is_blank(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return column.str.strip_chars().fill_null("") == ""
    return column.is_null()


def find_blank_rows(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows that have only nulls and whitespace."""
    return pl.select(pl.all_horizontal(*map(_is_blank, frame))).to_series()


class _ColumnReader:
    """Parses a table's columns by role, without blank rows. Its errors name the source row."""

    def __init__(self, table: Table, options: TableOptions) -> None:
        frame, self.locate_row, is_empty_sequence = table
        self.options = options
        self.column_names = select_columns(
            frame, options.requested_columns, row_is_event=is_empty_sequence is None
        )
        self.source_row_indices: np.ndarray | None = None
        times = frame[self.column_names["time"]]
        # A string sorts before "!" if it is empty or starts with whitespace.
        if is_empty_sequence is None and (
            times.has_nulls() or (times.dtype == pl.String and (times < "!").any())
        ):
            has_values = ~find_blank_rows(frame)
            frame = frame.filter(has_values)
            self.source_row_indices = has_values.arg_true().to_numpy()
        if not len(frame):
            raise ValueError("the table has a header but no rows")
        self.frame = frame
        self.columns = {role: frame[name] for role, name in self.column_names.items()}
        if "date" in self.columns:
            self.columns["time"] = join_date_and_time(
                self.columns["date"], self.columns["time"], options.time_format
            )

    def locate_source_row(self, index: int) -> str:
        source_index = index if self.source_row_indices is None else self.source_row_indices[index]
        return self.locate_row(int(source_index))

    def make_error(self, role: str, index: int, reason: str) -> ValueError:
        value = self.columns[role][int(index)]
        value_text = "" if value is None or not str(value).strip() else f" {value!r:.60}"
        return ValueError(
            f"{self.locate_source_row(index)}: the {role}{value_text} in column "
            f"{self.column_names[role]!r} {reason}"
        )

    def reject_rows(self, role: str, is_invalid: np.ndarray, reason: str) -> None:
        """Raise an error for the first invalid row, if there is one."""
        if is_invalid.any():
            raise self.make_error(role, int(is_invalid.argmax()), reason)

    def read_labels(
        self, role: str, is_ignored: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's code and the sorted labels. Ignored rows get another row's code."""
        column = self.columns[role]
        if column.dtype.is_nested():
            raise self.make_error(role, 0, "is not a single number or string")
        column = column.fill_nan(None) if column.dtype.is_float() else column
        if is_ignored is not None and is_ignored.any() and not is_ignored.all():
            fill_value = column[int(is_ignored.argmin())]
            column = column.clone().scatter(np.flatnonzero(is_ignored), fill_value)
        if column.null_count():
            raise self.make_error(role, column.is_null().arg_true()[0], "is missing")
        codes, labels = encode_labels(column)
        if labels[0] == "":
            self.reject_rows(role, codes == 0, "is missing")
        if labels.dtype == object and len(longest := max(labels, key=len)) > _MAX_LABEL_LENGTH:
            reason = f"is over {_MAX_LABEL_LENGTH:,} characters"
            self.reject_rows(role, (labels == longest)[codes], reason)
        if (
            role == "id"
            and _TOTALS_LABEL_PATTERN.fullmatch(str(labels[codes[-1]]))
            and (codes == codes[-1]).sum() == 1
        ):
            raise self.make_error(role, len(codes) - 1, "looks like a row of totals; remove it")
        if role != "split" and (similar_labels := find_similar_labels(labels)):
            warn(
                f"column {self.column_names[role]!r} contains {similar_labels}, which count as "
                f"different {role}s. If they are the same {role}, spell them identically."
            )
        return codes, labels

    def read_times(self, role: str, day_first: bool | None) -> ParsedTimes:
        column = self.columns[role]
        if self.options.force_numeric_times:
            return preserve_large_integers(column, column.cast(pl.Float64))
        make_error = partial(self.make_error, role)
        return parse_times(column, make_error, day_first, self.options.time_format)

    def get_sequence_values(
        self, role: str, row_values: np.ndarray, sequence_indices: np.ndarray, sequence_count: int
    ) -> np.ndarray:
        """Return one value for each sequence, which must be the same in all of its rows."""
        sequence_values = np.zeros(sequence_count, row_values.dtype)
        sequence_values[sequence_indices[::-1]] = row_values[::-1]  # The first row is written last.
        expected = sequence_values[sequence_indices]
        is_equal = (expected == row_values) | (np.isnan(expected) & np.isnan(row_values))
        self.reject_rows(role, ~is_equal, "differs from that in an earlier row of its sequence")
        return sequence_values


def _validate_time_unit(unit: str) -> str:
    if unit not in SECONDS_PER_UNIT:
        raise ValueError(
            f"for dates and durations, time_unit must be one of {list(SECONDS_PER_UNIT)}; "
            f"got {unit!r}"
        )
    return unit


def _choose_epoch(integers: np.ndarray) -> int:
    """Return the value to subtract before a cast to float64: 0 if the cast is already exact."""
    is_inexact = (integers.astype(np.float64).astype(integers.dtype) != integers).any()
    return int(integers.min()) if is_inexact else 0


def _read_time_columns(reader: _ColumnReader) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read the event times and any window boundaries onto one float64 time axis.

    Returns:
        The values for each role, and the fields of `Events` that define the axis.
    """
    time_unit, day_first = reader.options.time_unit, reader.options.day_first
    event_times = reader.read_times("time", day_first)
    if event_times.day_first is not None:
        day_first = event_times.day_first
    dtype, columns = event_times.values.dtype, {"time": event_times.values}
    for role in "start", "end":
        if role in reader.columns:
            columns[role] = reader.read_times(role, day_first).values
    for role, column in columns.items():
        if column.dtype.is_numeric() != dtype.is_numeric() and column.count():
            reason = "and the event times must be both numbers or both dates"
            raise reader.make_error(role, 0, reason)

    if dtype == pl.Datetime:
        whole_days = is_whole_days(event_times)
        time_unit = _validate_time_unit(time_unit or ("days" if whole_days else "seconds"))
        origin = cast(datetime, columns["time"].min())
        values_by_role = {
            role: subtract_origin(column, origin, time_unit)
            for role, column in columns.items()
            if column.count()
        }
        fields = {"origin": origin, "day_first": day_first, "whole_days": whole_days}
        timezone = find_timezone(reader.columns["time"], columns["time"])
        return values_by_role, fields | {"time_unit": time_unit, "timezone": timezone}

    epoch = _choose_epoch(columns["time"].drop_nulls().to_numpy()) if dtype == pl.Int64 else 0
    values_by_role = {role: subtract_epoch(column, epoch) for role, column in columns.items()}
    if reader.columns["time"].dtype == pl.Duration:
        time_unit = _validate_time_unit(time_unit or "seconds")
        values_by_role = {
            role: seconds / SECONDS_PER_UNIT[time_unit] for role, seconds in values_by_role.items()
        }
    return values_by_role, {"epoch": epoch, "time_unit": time_unit}


def _read_splits(
    reader: _ColumnReader, sequence_indices: np.ndarray, order: np.ndarray | slice
) -> dict[str, np.ndarray]:
    """Return the field of `Events` for the split column. `order` sorts by sequence and time."""
    codes, labels = reader.read_labels("split")
    split_by_code = [SPLIT_INDEX_BY_NAME.get(str(label).lower(), -1) for label in labels]
    row_splits = np.array(split_by_code, np.int8)[codes]
    reader.reject_rows("split", row_splits < 0, "is not train, validation or test")
    splits = np.zeros(sequence_indices.max() + 1, np.int8)
    splits[sequence_indices] = row_splits
    if (splits[sequence_indices] == row_splits).all():
        return {"splits": splits}
    is_descent = (np.diff(row_splits[order]) < 0) & (np.diff(sequence_indices[order]) == 0)
    if is_descent.any():
        raise reader.make_error(
            "split",
            np.arange(len(codes))[order][is_descent.argmax() + 1],
            "follows a later split in its sequence. In time order, the splits must be train, "
            "validation and test. To ignore the column, pass --split none.",
        )
    return {"split_positions": compute_split_positions(sequence_indices, row_splits)}


def _describe_duplicates(
    reader: _ColumnReader, times: np.ndarray, order: np.ndarray | slice
) -> str | None:
    """Return the error message if chance does not explain the duplicate rows. `times` is sorted."""
    rows = find_repeated_rows(reader.frame, times, None if isinstance(order, slice) else order)
    if rows is None:
        return None
    first, second = map(reader.locate_source_row, rows)
    return (
        f"rows seem to be duplicated: {second} equals {first}, and each event around it is "
        'repeated too. To count equal rows once, pass --duplicates drop (duplicates="drop"). If '
        'they are separate events, pass --duplicates keep (duplicates="keep").'
    )


def build_events(table: Table, options: TableOptions) -> Events:
    """Validate `table`, and convert it to events that are sorted by sequence and then by time."""
    source_column_names, table = table.frame.columns, explode_lists(table, options)
    table = drop_duplicate_rows(table, options)
    reader = _ColumnReader(table, options)
    values_by_role, fields = _read_time_columns(reader)
    for role, values in values_by_role.items():
        reader.reject_rows(role, np.isinf(values), "is not finite")
    times = values_by_role["time"]
    if "id" in reader.columns:
        sequence_indices, ids = reader.read_labels("id")
    else:
        sequence_indices, ids = np.zeros(len(times), np.int32), np.arange(1)

    lengths, is_missing = np.bincount(sequence_indices), np.isnan(times)
    if is_missing.any():
        # A sequence's only row represents an empty sequence if it has both window boundaries.
        starts, ends = values_by_role.get("start", np.nan), values_by_role.get("end", np.nan)
        has_window = ~np.isnan(starts + ends)
        may_be_empty = has_window if table.is_empty_sequence is None else table.is_empty_sequence
        is_only_row = lengths[sequence_indices] == 1
        reader.reject_rows("time", is_missing & ~(may_be_empty & is_only_row), "is missing")
        lengths[sequence_indices[is_missing]] = 0

    for role, compare in ("start", np.less), ("end", np.greater):
        if role in values_by_role:
            values = values_by_role[role]
            reader.reject_rows("time", compare(times, values), "lies outside its window")
            fields[f"{role}s"] = reader.get_sequence_values(
                role, values, sequence_indices, len(ids)
            )

    order, times = sort_rows(sequence_indices, times)
    if "split" in reader.columns:
        fields |= _read_splits(reader, sequence_indices, order)
    if is_missing.any():
        order, times = np.arange(len(times))[order][~np.isnan(times)], times[~np.isnan(times)]
    if "mark" in reader.columns:
        codes, labels = reader.read_labels("mark", is_ignored=is_missing)
        fields |= {"marks": codes[order].astype(np.int32), "mark_names": tuple(map(str, labels))}
    columns = {
        role: name for role, name in reader.column_names.items() if name in source_column_names
    }
    # Lists of times are not tested, since they lack the columns that distinguish tied events.
    is_tested = options.duplicates is None and table.is_empty_sequence is None
    duplicates_error = _describe_duplicates(reader, times, order) if is_tested else None
    fields["read_record"] = ReadRecord({}, tuple(source_column_names), duplicates_error)
    times = np.require(times, requirements="W")
    return Events.from_arrays(times, compute_offsets(lengths), ids=ids, columns=columns, **fields)

"""Tables that are not delimited text: DataFrames, dicts of columns and JSON objects."""

import json
import re
from typing import Any

import numpy as np
import polars as pl

from ppfkit.data.io.table.build_events import Table

_WHITESPACE_PATTERN = re.compile(r"\s*")


def _is_nested(value: Any) -> bool:
    """Return whether `value` is a dict or a list of containers, which a table's cell cannot be."""
    return isinstance(value, dict) or (
        isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    )


def _convert_pandas_column(name: str, column: Any) -> pl.Series:
    """Convert without pyarrow, which `pl.from_pandas` would require."""
    column = column.dt.to_timestamp() if hasattr(column.dtype, "freq") else column
    if zone := getattr(column.dtype, "tz", None):
        utc = _convert_pandas_column(name, column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
        zone_name = getattr(zone, "key", None) or getattr(zone, "zone", None)
        return utc.dt.convert_time_zone(zone_name) if zone_name else utc
    if getattr(column.dtype, "storage", None) == "pyarrow":  # pyarrow is then installed.
        return pl.Series(name, column)
    if column.dtype.kind in "mM":
        column = column if column.dt.unit == "ns" else column.dt.as_unit("us")
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return pl.Series(name, column.to_numpy())
    cells = column.astype(object).where(column.notna(), None).tolist()
    if column.dtype != object:
        return pl.Series(name, cells, strict=False)
    if all(isinstance(cell, list | np.ndarray) and not _is_nested(cell) for cell in cells):
        lists = [pl.Series(cell, strict=False).to_list() for cell in cells]
        return pl.Series(name, lists, strict=False)
    strings = column.astype("string").to_numpy(object, na_value=None).tolist()
    return pl.Series(name, strings, pl.String)


def convert_to_polars(source: Any) -> pl.DataFrame:
    """Convert a Polars DataFrame or LazyFrame, a pandas DataFrame, or a dict of columns."""
    if isinstance(source, dict):
        return pl.DataFrame(source, strict=False)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect()
    if index_names := [name for name in source.index.names if name and name not in source.columns]:
        source = source.reset_index(index_names)
    columns = {str(name): column for name, column in source.items()}
    if len(columns) < len(source.columns):
        names = list(source.columns)
        raise ValueError(f"the table's column names must be unique; got {names!r:.200}")
    return pl.DataFrame([_convert_pandas_column(name, column) for name, column in columns.items()])


def parse_json_values(text: str) -> list[Any]:
    """Parse one JSON value, or several consecutive ones as in JSON Lines."""
    values: list[Any] = []
    decoder, offset = json.JSONDecoder(), 0
    while (offset := _WHITESPACE_PATTERN.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, offset = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            row_number = text.count("\n", 0, offset) + 1 if values else error.lineno
            raise ValueError(f"row {row_number} is not JSON: {error.msg}") from error
        values.append(value)
    return values


def convert_json_objects(objects: list[dict[str, Any]]) -> Table:
    """Build a table with one row for each object. Nested values become null."""
    names = dict.fromkeys(name for row in objects for name in row)
    columns = {
        name: [None if _is_nested(value := row.get(name)) else value for row in objects]
        for name in names
    }
    return Table(pl.DataFrame(columns, strict=False), lambda index: f"object {index + 1}")

"""Delimited text files. CleverCSV detects the separator, and Polars parses the rows."""

import csv
import io
import itertools
import re
import statistics
from pathlib import Path
from typing import Any

import clevercsv
import polars as pl

from ppfkit.data.io.compression import COMPRESSION_SUFFIXES, normalize_filename, open_file
from ppfkit.data.io.table.build_events import Table
from ppfkit.data.io.table.column_roles import is_time_column_name

# The header must lie within this many characters and lines.
_SAMPLE_CHARACTER_COUNT = 1 << 16
_SAMPLE_LINE_COUNT = 60
_LONG_TOKEN_PATTERN = re.compile(r'([^,;\t| "\n]{40})[^,;\t| "\n]+')
_DATE_AND_TIME_PATTERN = re.compile(r"(?i)\d\S{5,} \d\d?:\d\d\S*( ([ap]m|utc|gmt|[+-]\d\S+))?\n")
_NO_SEPARATOR = "\x1f"  # A control character, so that each line is read as one field.
_SPACE_SEPARATED_SUFFIXES = (".txt", ".dat", ".log")


def _detect_separator_and_header(lines: list[str], allow_spaces: bool) -> tuple[str, int]:
    """Return the separator and the index of the header line. Any lines before it are titles.

    The header is normally the first well-filled line with at least the most common field count.
    """
    lines = [_LONG_TOKEN_PATTERN.sub(r"\1", line) for line in lines]  # CleverCSV is slow on these.
    if "\0" in "".join(lines[:1]):
        raise UnicodeError("the first line has NUL characters, as UTF-16 without a BOM has")
    lines = [line.replace("\0", "").replace("\n", "").strip(" ") + "\n" for line in lines]
    dialect = clevercsv.Detector().detect("".join(lines), delimiters=",;\t|" + " " * allow_spaces)
    separator = (dialect and dialect.delimiter) or _NO_SEPARATOR
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    value_counts = {i: count for i, row in enumerate(rows) if (count := sum(map(bool, row)))}
    if not value_counts:
        raise ValueError("it is empty")
    first_index, last_index = min(value_counts), max(value_counts)
    width = statistics.mode(len(rows[i]) for i in value_counts)
    min_count = max(min(width, 2), max(value_counts.values()) // 2 + 1)
    header_index = next(
        (i for i, count in value_counts.items() if len(rows[i]) >= width and count >= min_count),
        first_index,
    )
    time_name_indices = [i for i in value_counts if any(map(is_time_column_name, rows[i]))]
    if header_index not in time_name_indices and re.search(r"\d", lines[header_index]):
        # That line holds data, not column names.
        fallback_index = first_index if len(rows[first_index]) == 1 else header_index
        header_index = next(iter(time_name_indices), fallback_index)
    # The name or the values of a single column may contain what looked like a separator.
    has_spaces_in_fields = separator == " " and (
        len(rows[header_index]) != width or _DATE_AND_TIME_PATTERN.fullmatch(lines[last_index])
    )
    is_single_column = has_spaces_in_fields or len(rows[header_index]) == 1
    return _NO_SEPARATOR if is_single_column else separator, header_index


def _describe_malformed_row(file: io.TextIOBase, separator: str, header_index: int) -> str | None:
    """Locate a parse error, since Polars does not report its row."""
    rows = csv.reader(itertools.islice(file, header_index, None), delimiter=separator, strict=True)
    row_number, width, odd_quote_row_number = header_index, None, None
    try:
        for row_number, row in enumerate(rows, header_index + 1):
            if len(row) > (width := width or len(row)):
                return f"row {row_number} has {len(row)} fields, but the header has {width}"
            if odd_quote_row_number is None and any(cell.count('"') % 2 for cell in row):
                odd_quote_row_number = row_number
    except csv.Error as error:
        return (
            f"row {row_number + 1} has a quote that is not closed, or a very long field ({error})"
        )
    if odd_quote_row_number is None:
        return None
    return f"row {odd_quote_row_number} has a quote that is not closed"


def _find_unclosed_quote(frame: pl.DataFrame, separator: str) -> int | None:
    """Find the first row in which two unrelated quotes have merged several rows into one field."""
    newline_count = pl.all().str.count_matches("\n", literal=True)
    separator_count = pl.all().str.count_matches(separator, literal=True)
    may_contain_rows = (newline_count > 0) & (separator_count == newline_count * (frame.width - 1))
    for row_index in frame.select(pl.any_horizontal(may_contain_rows)).to_series().arg_true():
        lines = separator.join(cell or "" for cell in frame.row(row_index)).splitlines()
        # Merged rows have a column of numbers or dates in one format. Multi-line text does not.
        for column in zip(*(line.split(separator) for line in lines), strict=False):
            formats = {re.sub(r"\d+([.,]\d+)?", "0", cell.strip()) for cell in column}
            if len(formats) == 1 and "0" in formats.pop():
                return row_index
    return None


def read_delimited_file(path: Path, encoding: str | None) -> Table:
    """Read all fields as strings, so that ids keep leading zeros and errors can name their row."""
    with open_file(path, encoding) as file:
        lines = io.StringIO(file.read(_SAMPLE_CHARACTER_COUNT)).readlines()[:_SAMPLE_LINE_COUNT]
        newline = "\r" if file.newlines == "\r" else "\n"
    allow_spaces = normalize_filename(path).suffix in _SPACE_SEPARATED_SUFFIXES
    separator, header_index = _detect_separator_and_header(lines, allow_spaces)
    source: Path | bytes = path
    if encoding or separator == " " or path.suffix.lower() in COMPRESSION_SUFFIXES:
        with open_file(path, encoding) as file:
            source, newline = file.read().encode(), "\n"
        source = re.sub(rb"(?m)^ +| +(?= |$)", b"", source) if separator == " " else source
    options: dict[str, Any] = {
        "separator": separator,
        "eol_char": newline,
        "skip_lines": header_index,
        "infer_schema": False,
        "glob": False,
    }
    try:
        frame = pl.read_csv(source, **options)
    except pl.exceptions.ComputeError as error:
        with (
            io.StringIO(source.decode()) if isinstance(source, bytes) else open_file(path, encoding)
        ) as file:
            message = _describe_malformed_row(file, separator, header_index)
        raise ValueError(message or error) from error

    def locate_row(row_index: int) -> str:
        return f"row {header_index + 2 + row_index}"

    # There are more lines than rows only if some fields contain newlines.
    line_count = pl.scan_csv(source, quote_char=None, **options).select(pl.len()).collect().item()
    if line_count > len(frame) and (index := _find_unclosed_quote(frame, separator)) is not None:
        raise ValueError(f"{locate_row(index)} has a quote that is not closed on its line")
    return Table(frame, locate_row)

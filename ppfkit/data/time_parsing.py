"""Parsing of a time column as numbers or datetimes. Ambiguous values raise an error."""

import re
from datetime import datetime

import numpy as np
import polars as pl

from .date_parsing import ErrorFactory, ParsedTimes, parse_datetimes, parse_formatted_datetimes
from .parallel import evaluate_expression
from .timezones import infer_timezone

# The placeholder date that spreadsheets write before a bare time of day.
SPREADSHEET_DATE_PREFIX_PATTERN = r"^(1899-12-3[01]|1900-01-01)[ T]"
_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this.
_MIN_MATCHING_FRACTION = 0.9  # Of rows, for a column to count as whole days or compact timestamps.
_SAMPLE_ROW_COUNT = 100  # The rows that determine the column's type.
_COMPACT_TIMESTAMP_PATTERN = r"^(?:19|20|21)\d{6}(T?)(\d*)(\.\d+)?(Z|[+-]\d{4})?$"
# The last signed hours and minutes that follow a time of day.
_UTC_OFFSET_PATTERN = r"^.*(?::\d\d|\d{4}).*?([+-])(0?\d|1[0-4]):?(\d\d)?(?:\s.*)?$"
_OFFSET_SAMPLE_SIZE = 1024
_TIME_FORMAT_BY_DIGIT_COUNT = {0: "", 2: "%H", 4: "%H%M", 6: "%H%M%S%.f", 9: "%H%M%S%3f"}


def _find_unparsed_indices(parsed: pl.Series, text: pl.Series) -> pl.Series:
    return (parsed.is_null() & text.is_not_null()).arg_true()


def _parse_numbers(text: pl.Series, make_error: ErrorFactory) -> pl.Series:
    """Parse numbers in which a comma may be the decimal or the thousands separator."""
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count() and (has_comma := text.str.contains(",")).any():
        has_digit_groups = text.str.contains(r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$")
        if not has_digit_groups.filter(has_comma).all():
            if (text.str.contains(".", literal=True)).any():
                raise make_error(
                    has_comma.arg_true()[0], "has a comma where other rows have a decimal point"
                )
            numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        elif text.str.contains(r"\.|,.*,").any():
            numbers = text.str.replace_all(",", "").cast(pl.Float64, strict=False)
        else:
            raise make_error(
                has_comma.arg_true()[0], "has a comma that may separate decimals or thousands"
            )
    if len(unparsed_indices := _find_unparsed_indices(numbers, text)):
        raise make_error(unparsed_indices[0], "is not a number, unlike the rows before it")
    return numbers


def preserve_large_integers(column: pl.Series, floats: pl.Series) -> ParsedTimes:
    """Return `floats`, the float64 form of `column`, or Int64 values if `floats` may be rounded."""
    if column.dtype.is_float() or not (floats >= _MAX_EXACT_INTEGER).any():
        return ParsedTimes(floats)
    integers = column.cast(pl.Int64, strict=False)
    return ParsedTimes(integers if integers.null_count() == floats.null_count() else floats)


def is_whole_days(times: ParsedTimes) -> bool:
    """Return whether at least 90% of the datetimes are at midnight."""
    is_midnight = pl.first().dt.time().cast(pl.Int64) == 0
    midnight_count = evaluate_expression(times.values, is_midnight.sum()).item()
    midnight_count = max(midnight_count, times.local_midnight_count or 0)
    return midnight_count >= _MIN_MATCHING_FRACTION * times.values.count()


def find_timezone(column: pl.Series, datetimes: pl.Series) -> str | None:
    """Return the zone of `datetimes`, or the one implied by the offsets in their `column`."""
    name = getattr(datetimes.dtype, "time_zone", None)
    if name == "UTC" and not column.dtype.is_temporal():
        rows = pl.DataFrame({"text": column, "time": datetimes})
        rows = rows.sample(min(len(rows), _OFFSET_SAMPLE_SIZE), seed=0)
        rows = rows.filter(pl.col("time").dt.year() < datetime.max.year)
        match = rows["text"].cast(pl.String).str.extract_groups(_UTC_OFFSET_PATTERN)
        offsets = [
            int(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes or 0)) if sign else 0
            for sign, hours, minutes in match.struct.unnest().rows()
        ]
        name = infer_timezone(rows["time"].dt.epoch("s").to_list(), offsets)
    return None if name == "UTC" else name


def _strip_whitespace(column: pl.Series) -> pl.Series:
    """Return stripped strings, with null for blank ones."""
    text = evaluate_expression(column, pl.first().cast(pl.String).str.strip_chars())
    return text.replace("", None) if (text == "").any() else text


def _format_digits(column: pl.Series) -> pl.Series:
    """Return strings without a final ".0", since one blank makes pandas cast integers to float."""
    return _strip_whitespace(column).str.strip_suffix(".0")


def _infer_compact_format(column: pl.Series) -> str | None:
    """Return the strptime format if the column starts with timestamps such as 20240131235950."""
    sample = _format_digits(column.drop_nulls().head(_SAMPLE_ROW_COUNT))
    if not len(sample) or not sample.str.contains(_COMPACT_TIMESTAMP_PATTERN).all():
        return None
    separator, time_digits, _, zone = re.findall(_COMPACT_TIMESTAMP_PATTERN, sample[0])[0]
    if (time_format := _TIME_FORMAT_BY_DIGIT_COUNT.get(len(time_digits))) is None:
        return None
    return "%Y%m%d" + separator + time_format + "%#z" * bool(zone)


def parse_times(
    column: pl.Series,
    make_error: ErrorFactory,
    day_first: bool | None,
    time_format: str | None = None,
) -> ParsedTimes:
    """Parse a column of any dtype. Blanks become null, and durations become seconds."""
    dtype = column.dtype
    if dtype in (pl.Date, pl.Datetime):
        has_nanoseconds = getattr(dtype, "time_unit", None) == "ns"
        dtype = pl.Datetime("ns" if has_nanoseconds else "us", getattr(dtype, "time_zone", None))
        return ParsedTimes(column.cast(dtype))
    if dtype == pl.Duration:
        return ParsedTimes(column.dt.total_microseconds() / 1e6)
    if dtype.is_nested() or dtype in (pl.Object, pl.Boolean, pl.Binary):
        raise make_error(0, f"has type {dtype.base_type()}, which is neither numbers nor dates")
    if strptime_format := time_format or _infer_compact_format(column):
        text = _strip_whitespace(column) if time_format else _format_digits(column)
        datetimes = parse_formatted_datetimes(text, strptime_format)
        # Ordinary numbers are almost never valid compact timestamps.
        if time_format or datetimes.count() >= _MIN_MATCHING_FRACTION * column.count():
            if len(unparsed_indices := _find_unparsed_indices(datetimes, text)):
                reason = f"does not match the format {strptime_format} (--time-format)"
                raise make_error(unparsed_indices[0], reason)
            return ParsedTimes(datetimes)
    if dtype.is_numeric():
        return preserve_large_integers(column, column.cast(pl.Float64).fill_nan(None))
    text = column.cast(pl.String)
    if not text.head(_SAMPLE_ROW_COUNT).cast(pl.Float64, strict=False).null_count():
        numbers = evaluate_expression(text, pl.first().cast(pl.Float64, strict=False))
        if not numbers.null_count():
            return preserve_large_integers(text, numbers)
    text = _strip_whitespace(text)
    sample = text.drop_nulls().head(_SAMPLE_ROW_COUNT)
    is_numeric = sample.str.contains(r"^[+-]?[\d,]*\.?\d*([eE][+-]?\d+)?$")
    if not len(sample) or is_numeric[0] or 2 * is_numeric.sum() > len(sample):
        return preserve_large_integers(text, _parse_numbers(text, make_error))
    return parse_datetimes(text, day_first, make_error)


def join_date_and_time(dates: pl.Series, times: pl.Series, time_format: str | None) -> pl.Series:
    """Join a column of dates and one of times of day into strings.

    Without a `time_format`, values that consist of digits are read as YYMMDD and HHMMSS.
    """
    dates = dates.dt.date() if dates.dtype == pl.Datetime else dates
    if times.dtype == pl.Duration:
        times = (pl.Series([datetime(1900, 1, 1)]) + times).alias(times.name)
    dates = _strip_whitespace(dates)
    times = _strip_whitespace(times).str.replace(SPREADSHEET_DATE_PREFIX_PATTERN, "")
    if time_format is None and times.str.contains(r"^[\d.]+$").all():
        if not times.str.contains(r"^\d{6}$").any():
            raise ValueError(
                f"either {dates.name!r} or {times.name!r} could be the time. Select one with "
                "--time (time=), or join the two with a --time-format such as '%Y-%m-%d %H%M'."
            )
        times = times.str.zfill(6).str.replace(r"^(..)(..)", "$1:$2:")
    if time_format is None and dates.str.contains(r"^\d{6}$").all():
        ymd, dmy = (parse_formatted_datetimes(dates, order) for order in ("%y%m%d", "%d%m%y"))
        # Reading days as years spreads the dates over decades, so the true order has less spread.
        ymd_std, dmy_std = (
            np.nanstd(parsed.to_physical().to_numpy()) for parsed in (ymd, dmy.fill_null(ymd))
        )
        if ymd.count() < dates.count() or (dmy.count() == dates.count() and dmy_std < ymd_std):
            raise ValueError(f"the dates in {dates.name!r} may not be YYMMDD; pass --time-format")
        dates = ymd.dt.date().cast(pl.String)
    return dates + " " + times

"""Parsing of date strings.

dateutil is slow, so it parses each distinct date once. Times of day are added to those as numbers.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, time
from typing import NamedTuple

import polars as pl
from dateutil import parser

from .parallel import evaluate_expression

# Builds the error for the value at an index of the column, given the reason why it is invalid.
ErrorFactory = Callable[[int, str], ValueError]

_TIME_OF_DAY_PATTERN = r"(?i)[\sT_]\d\d?:\d\d(:\d\d([.,]\d+)?)?(\s*[ap]\.?m\b\.?)?"
_HOUR_MINUTE_SECOND_PATTERN = r"(\d+):(\d+):?(\d+)?"
_SECOND_FRACTION_PATTERN = r":\d\d[.,]\d+"
_COLON_AFTER_YEAR_PATTERN = r"([A-Za-z]/?\d\d(\d\d)?):(\d\d:\d\d:)"  # From web servers and SAS.
_ISO_PATTERN = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?Z?$"
_YEAR_LAST_PATTERN = re.compile(
    r"(?<![\w/.-])(?P<first>\d\d?)(?P<separator>[/.-]) ?(?P<second>\d\d?)\2 ?(?P<year>\d+)"
)
_YEAR_FIRST_PATTERN = re.compile(r"\b\d{4}[/.-] ?\d|\b\d{8}\b")
_ZONE_NAME_BEFORE_OFFSET_PATTERN = re.compile(r"(?<=00:00 )\s*[A-Z]{3,5}\s*(?=[+-]\d)")
_SAMPLE_ROW_COUNT = 1000
_MAX_DATE_LENGTH = 100  # In characters.
_MIN_YEAR = 1000  # An earlier year is a placeholder, or lacks its century.
_NANOSECOND_YEAR_RANGE = (1678, 2261)  # The range of 64-bit nanosecond timestamps.


class ParsedTimes(NamedTuple):
    values: pl.Series  # Float64 or Datetime, or Int64 for integers that float64 would round.
    day_first: bool | None = None  # As the user specified it, or as a row determined it.
    local_midnight_count: int | None = None  # Set if conversion to UTC has shifted the midnights.


class _FixedPivotParserInfo(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Map two-digit years to 1970-2069. dateutil's default pivot depends on today's date."""
        return year if century_specified or year >= 100 else year + (2000 if year < 70 else 1900)


_PARSER = parser.parser(_FixedPivotParserInfo())


def _require_utc_offset(zone_name: str | None, offset_seconds: int | None) -> int | None:
    if zone_name and offset_seconds is None:
        raise ValueError(f"the time zone name {zone_name} is ambiguous without a UTC offset")
    return offset_seconds


def _parse_date(text: str, day_first: bool | None) -> datetime | None:
    """Return None if dateutil would have to fill in a missing field, or swap day and month."""
    match = _YEAR_LAST_PATTERN.search(text)
    if len(text) > _MAX_DATE_LENGTH:
        return None
    if match and match["separator"] == "-" and len(match["year"]) < 4:
        return None
    has_month_name = any(map(_PARSER.info.month, re.findall("[A-Za-z]+", text)))
    if not (match or has_month_name or _YEAR_FIRST_PATTERN.search(text)):
        return None
    day_first = bool(match and (day_first or match["separator"] == "."))
    # After a zone name, dateutil would negate the offset.
    text = _ZONE_NAME_BEFORE_OFFSET_PATTERN.sub("", text)

    def parse_text(default_month: int) -> datetime:
        default = datetime(1, default_month, 1)
        return _PARSER.parse(text, default, dayfirst=day_first, tzinfos=_require_utc_offset)

    try:
        date = parse_text(default_month=1)
        is_complete_date = (
            date.year >= _MIN_YEAR
            and date.time() == time()
            and (date.month > 1 or parse_text(default_month=2) == date)
        )
    except (ValueError, ArithmeticError):
        return None
    has_expected_order = not match or int(match["first"]) == (date.day if day_first else date.month)
    return date if is_complete_date and has_expected_order else None


def _infer_day_first(texts: list[str], make_error: ErrorFactory) -> bool | None:
    """Infer whether the day precedes the month, from the first unambiguous date."""
    matches = {i: match for i, match in enumerate(map(_YEAR_LAST_PATTERN.search, texts)) if match}
    short_year_matches = {i: match for i, match in matches.items() if len(match["year"]) == 2}
    years = {match["year"] for match in short_year_matches.values()}
    if len(years) > 2 * len({match["first"] for match in short_year_matches.values()}):
        raise make_error(
            min(short_year_matches),
            "may start with its year, since the last number varies most. Specify the order with "
            "--time-format, --day-first or --month-first",
        )
    fields = [
        (i, int(match["first"]), int(match["second"]))
        for i, match in matches.items()
        if match["separator"] != "."
    ]
    day_first = next((first > 12 for _, first, second in fields if max(first, second) > 12), None)
    if day_first is None and (ambiguous := [i for i, first, second in fields if first != second]):
        raise make_error(
            ambiguous[0],
            "could be day/month or month/day, and no row determines the order; pass "
            "--day-first or --month-first (day_first=True or False)",
        )
    return day_first


def _parse_seconds_of_day(times_of_day: pl.Series) -> pl.Series:
    """Return the seconds since midnight, or null for an invalid time of day."""
    hour, minute, second = (
        pl.first().str.extract(_HOUR_MINUTE_SECOND_PATTERN, group).cast(pl.Int64).fill_null(0)
        for group in (1, 2, 3)
    )
    meridiem = pl.first().str.extract(r"(?i)([ap])\.?m").str.to_lowercase()
    hour_24 = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    is_valid = (hour < 24) & (minute < 60) & (second <= 60)
    seconds = pl.when(is_valid).then(3600 * hour_24 + 60 * minute + second)
    return evaluate_expression(times_of_day, seconds)


def _factorize_expression(text: pl.Series, expression: pl.Expr) -> tuple[pl.Series, pl.Series]:
    """Return the distinct values of `expression`, in order of appearance, and each row's index."""
    categorical = evaluate_expression(text, expression.cast(pl.Categorical(pl.Categories.random())))
    distinct_values = categorical.unique(maintain_order=True).drop_nulls()
    indices = distinct_values.to_physical().arg_sort().gather(categorical.to_physical())
    return distinct_values.cast(pl.String), indices


def _parse_nanoseconds_of_day(text: pl.Series) -> pl.Series:
    """Return the nanoseconds since midnight, or null for an invalid time of day.

    Fractions of a second are parsed separately, so that the distinct times of day are few.
    """
    time_of_day = pl.first().str.extract(_TIME_OF_DAY_PATTERN, 0).fill_null("")
    nanoseconds = pl.Series([0])
    if evaluate_expression(text, pl.first().str.contains(_SECOND_FRACTION_PATTERN).any()).item():
        fraction = pl.first().str.extract(_SECOND_FRACTION_PATTERN, 0)
        digits = fraction.str.slice(len(":00."), 9).str.pad_end(9, "0")
        nanoseconds = evaluate_expression(text, digits.cast(pl.Int64).fill_null(0))
        time_of_day = time_of_day.str.replace(r"[.,]\d+", "")
    distinct_times, time_indices = _factorize_expression(text, time_of_day)
    return (_parse_seconds_of_day(distinct_times) * 10**9).gather(time_indices) + nanoseconds


def _parse_distinct_dates(
    texts: pl.Series, day_first: bool | None, make_error: ErrorFactory
) -> list[datetime]:
    """Parse dates whose time of day is midnight. Those with a UTC offset are converted to UTC."""
    dates: list[datetime] = []
    for i, text in enumerate(texts):
        if (date := _parse_date(text, day_first)) is None:
            raise make_error(
                i,
                "is neither a number nor a recognized date. Specify its format with --time-format"
                if _parse_date(text, not day_first) is None
                else "has its day and month in another order than the other rows, or than "
                "--day-first or --month-first specifies",
            )
        if dates and bool(date.tzinfo) != bool(dates[0].tzinfo):
            raise make_error(i, "differs from earlier rows in whether it has a time zone")
        dates.append(date.astimezone(UTC) if date.tzinfo else date)
    return dates


def parse_datetimes(
    text: pl.Series, day_first: bool | None, make_error: ErrorFactory
) -> ParsedTimes:
    """Parse date strings of unknown format."""
    sample = text.head(_SAMPLE_ROW_COUNT)
    if sample.str.contains(_ISO_PATTERN).all(ignore_nulls=False):  # Polars parses these faster.
        zone, fraction = "Z" * sample[0].endswith("Z"), "%.f" * sample.str.contains(r"\.").any()
        iso_format = f"%Y-%m-%d{sample[0][10]}%H:%M:%S{fraction}{zone}"
        datetimes = parse_formatted_datetimes(text, iso_format)
        if not datetimes.has_nulls():
            return ParsedTimes(datetimes.dt.replace_time_zone("UTC" if zone else None))
    if sample.str.contains(_COLON_AFTER_YEAR_PATTERN).any():
        text = evaluate_expression(text, pl.first().str.replace(_COLON_AFTER_YEAR_PATTERN, "$1 $3"))
    date_texts, date_indices = _factorize_expression(
        text, pl.first().str.replace(_TIME_OF_DAY_PATTERN, " 00:00 ")
    )

    def make_date_error(date_index: int, reason: str) -> ValueError:
        return make_error(date_indices.index_of(date_index) or 0, reason)

    if day_first is None:
        day_first = _infer_day_first(date_texts.to_list(), make_date_error)
    dates = _parse_distinct_dates(date_texts, day_first, make_date_error)
    if (nanoseconds := _parse_nanoseconds_of_day(text)).has_nulls():
        invalid_index = nanoseconds.is_null().arg_true()[0]
        raise make_error(invalid_index, "has a time of day that does not exist")
    midnights, has_zone = pl.Series(text.name, dates), bool(dates[0].tzinfo)
    use_nanoseconds = (nanoseconds % 1000 > 0).any() and (
        midnights.dt.year().is_between(*_NANOSECOND_YEAR_RANGE).all()
    )
    dtype = pl.Datetime("ns" if use_nanoseconds else "us", "UTC" if has_zone else None)
    ticks_of_day = nanoseconds if use_nanoseconds else nanoseconds // 1000
    ticks = midnights.cast(dtype).to_physical().gather(date_indices) + ticks_of_day
    is_midnight = (nanoseconds == 0) & text.is_not_null()
    return ParsedTimes(ticks.cast(dtype), day_first, int(is_midnight.sum()) if has_zone else None)


def parse_formatted_datetimes(text: pl.Series, time_format: str) -> pl.Series:
    """Parse date strings with a strptime format. Those that do not match it become null."""
    polars_format = re.sub("[.,]%f", "%.f", time_format)  # In Polars, %f counts nanoseconds.
    if "%f" in polars_format:
        raise ValueError(
            f"--time-format {time_format!r} has %f with no decimal point before it; use %3f or %6f"
        )
    if "%Z" in polars_format:
        raise ValueError(
            f"--time-format {time_format!r} has a time zone name (%Z), but only a UTC offset (%z) "
            "is supported"
        )
    cell = pl.first()
    if ",%f" in time_format:
        cell = cell.str.replace(r"(\d),(\d+\D*)$", "$1.$2")
    if re.search("%[HI]", polars_format) and "%M" not in polars_format:
        polars_format, cell = polars_format + " %M", cell + " 00"
    datetimes = evaluate_expression(
        text, cell.str.to_datetime(polars_format, time_unit="us", strict=False, cache=False)
    )
    if (datetimes.to_frame().min().to_series().dt.year() < _MIN_YEAR).any():
        datetimes = datetimes.set(datetimes.dt.year().fill_null(0) < _MIN_YEAR, None)
    return datetimes

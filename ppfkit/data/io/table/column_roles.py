"""Detection of the columns that hold a table's ids, times, marks, splits and windows."""

import re

import polars as pl

from ppfkit.data.reader_options import NO_COLUMN, DefaultColumn
from ppfkit.data.time_parsing import SPREADSHEET_DATE_PREFIX_PATTERN
from ppfkit.utils.warnings import warn

_MAX_LISTED_NAMES = 30

# For each role, patterns over normalized column names, in order of priority. The first pattern
# that matches any column must match exactly one.
_NAME_PATTERNS = {
    "time": (
        "time|timestamp|datetime|eventtime|arrivaltimes?|admittime",
        "date|t|ts|start|starttime|startframe|(created|occurred)(at)?",
        "times|timestamps|(time|complete)timestamp",
        "(?!window).*(time|date).*",
    ),
    "id": (
        "(seq|sequence|case|trace|subject)(id|idx)?|caseconceptname",
        "id|(user|customer|patient|session|video|entity|account|device|machine|person)(id)?",
    ),
    "mark": (
        "marks?|eventtype|typeevent|conceptname",
        "type|label|event|eventname|category|(activity|action)(id|name|type)?",
        "types|labels",
    ),
    "split": ("split",),
    "start": ("windowstart|tstart",),
    "end": ("windowend|tend|tmax",),
}


def _normalize_name(name: str) -> str:
    """Keep only letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())


def _match_names(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, _normalize_name(name))]


def is_time_column_name(name: str) -> bool:
    return any(_match_names(pattern, [name]) for pattern in _NAME_PATTERNS["time"])


def _has_times_of_day(column: pl.Series, pattern: str) -> bool:
    """Return whether the column holds durations, or starts with values that all match `pattern`."""
    sample = column.drop_nulls().head(100)
    if sample.dtype.is_nested() or sample.dtype in (pl.Duration, pl.Object, pl.Binary):
        return sample.dtype == pl.Duration
    text = sample.cast(pl.String).str.replace(SPREADSHEET_DATE_PREFIX_PATTERN, "")
    return text.str.contains(pattern).all()


def _find_date_time_pair(
    frame: pl.DataFrame, time_name: str, unassigned_names: list[str]
) -> dict[str, str]:
    """Return the roles to update if `time_name` is one of a date and a time-of-day column."""
    if _normalize_name(time_name) == "date":
        names = _match_names("time(ofday|utc|gmt|local)", unassigned_names)
        if names and _has_times_of_day(frame[names[0]], r"^\s*\d\d?:"):
            return {"date": time_name, "time": names[0]}
    else:
        names = _match_names("date", unassigned_names)
        if names and _has_times_of_day(frame[time_name], r"^\s*(\d\d?:\d\d|\d\d\.\d\d$|\d{1,6}$)"):
            return {"date": names[0]}
    return {}


def _format_names(names: list[str]) -> str:
    text = str([name[:40] for name in names[:_MAX_LISTED_NAMES]])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _is_unique_per_row(column: pl.Series) -> bool:
    column = column.drop_nulls()
    return len(column) > 2 and column.head(1000).is_unique().all() and column.is_unique().all()


def _is_id_candidate(column: pl.Series) -> bool:
    """Return whether the column has several values, some of them repeated and none fractional."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        return False
    sample = column.head(100_000).drop_nulls().cast(pl.String)
    return 1 < sample.n_unique() < len(sample) and not sample.str.contains(r"^-?\d*[.,]\d+$").any()


def select_columns(
    frame: pl.DataFrame, requested_columns: dict[str, str | None], row_is_event: bool = True
) -> dict[str, str]:
    """Map each role that `frame` has to its column name, detecting those that are not requested."""
    listing = f"The columns are {_format_names(frame.columns)}."
    name_by_role: dict[str, str] = {}
    missing_errors: dict[str, ValueError] = {}
    for role, requested in requested_columns.items():
        is_disabled = requested == NO_COLUMN and requested not in frame.columns and role != "time"
        if requested is None or is_disabled:
            continue
        matches = [name for name in frame.columns if name == requested] or [
            name for name in frame.columns if _normalize_name(name) == _normalize_name(requested)
        ]
        if len(matches) == 1:
            name_by_role[role] = matches[0]
            continue
        missing_errors[role] = ValueError(
            f"there is no column {requested!r} for the {role}. {listing}"
        )
        if not isinstance(requested, DefaultColumn):
            raise missing_errors[role]
    requested_columns = requested_columns | dict.fromkeys(missing_errors)

    unassigned_names = [name for name in frame.columns if name not in name_by_role.values()]
    row_id_names: list[str] = []  # Columns named "id" that identify rows instead of sequences.
    for role in (role for role in _NAME_PATTERNS if requested_columns.get(role) is None):
        for pattern in _NAME_PATTERNS[role]:
            matches = _match_names(pattern, unassigned_names)
            if role == "id" and row_is_event:
                id_names = _match_names("id", matches)
                row_id_names += [name for name in id_names if _is_unique_per_row(frame[name])]
                matches = [name for name in matches if name not in row_id_names]
            if len(matches) > 1:
                raise ValueError(
                    f"any of {matches} could be the {role}; select one with --{role} ({role}=). "
                    + listing
                )
            if matches:
                name_by_role[role] = matches[0]
                unassigned_names.remove(matches[0])
                break

    for role, error in missing_errors.items():
        if role not in name_by_role:
            raise error
    if "time" not in name_by_role:
        if any(re.match(r"\s*[-+]?\d", name) for name in frame.columns):
            raise ValueError(
                f"the header is missing: add a first row of names such as id,time. {listing}"
            )
        raise ValueError(f"no time column was detected; select it with --time (time=). {listing}")
    if requested_columns.get("time") is None:
        name_by_role |= _find_date_time_pair(frame, name_by_role["time"], unassigned_names)
        unassigned_names = [name for name in unassigned_names if name not in name_by_role.values()]

    # Reading many sequences as one stream would silently give a wrong result.
    lacks_id = row_is_event and "id" not in name_by_role and requested_columns.get("id") is None
    if lacks_id and (names := [name for name in unassigned_names if _is_id_candidate(frame[name])]):
        if not row_id_names:
            raise ValueError(
                f"no sequence id column was detected, though {_format_names(names)} could be one. "
                f"Select it with --id (id=), or pass '{NO_COLUMN}' there for one stream. {listing}"
            )
        warn(
            "the id differs on every row, so the events are read as one stream. If another column "
            f"identifies sequences, pass it to --id (id=); '{NO_COLUMN}' confirms one stream."
        )
    return name_by_role

"""The options of `read_events` that a model stores, and their application to later data.

They are separate from the readers so that `ppfkit.load` does not import Polars.
"""

from typing import Any

from .events import Events

NO_COLUMN = "none"  # The option value that disables a role.
READER_OPTION_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("id", "time", "mark", "split", "time_unit", "time_format", "encoding"), str),
    **dict.fromkeys(("timezone", "duplicates"), str),
    **dict.fromkeys(("start", "end", "resolution"), (str, int, float)),
    "min_length": int,
    "day_first": bool,
}
_STORED_ROLES = ("id", "time", "mark", "start", "end")


class DefaultColumn(str):
    """The name of a role's column that gives way to a detected column if the table lacks it."""


def describe_reader_options(events: Events) -> dict[str, Any]:
    """Return the value of `Model.reading` for a model that is trained on `events`.

    A filter such as `min_length` applies to one file only. The model records its splits and any
    fixed window boundary separately.
    """
    passed, columns = events.get_passed_options(), events.columns or {}
    names = "id", "time", "mark", "time_format", "duplicates"
    options = {name: passed.get(name) for name in names}
    # A window's column is stored only if it would not be detected again.
    roles = [role for role in _STORED_ROLES if role in names or role in passed]
    options |= {role: columns[role] for role in roles if role in columns}
    if "date" in columns:  # A date column and a time column are detected as a pair.
        del options["time"]
    options |= {"day_first": events.day_first, "timezone": events.timezone}
    options["time_unit"] = events.origin and events.time_unit
    return {name: value for name, value in options.items() if value is not None}


def get_default_options(stored_options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `read_events` with which a model reads later data.

    The unit and the time zone are left out, since they apply to the events that were read.
    """
    return {
        name: DefaultColumn(value) if name in _STORED_ROLES and isinstance(value, str) else value
        for name, value in stored_options.items()
        if name not in ("time_unit", "timezone")
    }


def _changes_events(events: Events, name: str, value: Any) -> bool:
    """Return whether `events` may have been read differently with this option."""
    record, columns = events.read_record, events.columns or {}
    if record is None or name in record.options:
        return False
    if name in _STORED_ROLES and value in record.column_names:
        return value != columns.get(name)
    if name == "id":
        return value == NO_COLUMN and name in columns
    if name == "time_format":  # Numbers, or an inferred order of day and month.
        return bool(columns) and (events.origin is None or events.day_first is not None)
    if name == "duplicates":
        has_rows = record.column_names or events.reread
        return value == "drop" and bool(has_rows and (events.gaps == 0).any())
    # Only `fit(reading=)` stores one of these.
    is_time = name in ("start", "end") and (value == NO_COLUMN or str(value)[:1].isdigit())
    return events.reread is not None and (is_time or name in ("min_length", "resolution"))


def apply_reader_options(events: Events, stored_options: dict[str, Any]) -> Events:
    """Return `events` as if read with `stored_options`, wherever the user passed no other value."""
    options = {
        name: value
        for name, value in stored_options.items()
        if value is not None and _changes_events(events, name, value)
    }
    if not options:
        return events
    if events.reread is None or (result := events.reread(tuple(options.items()))) is None:
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise ValueError(
            f"the model was fitted on data that was read with {arguments}, but events was not. "
            "Pass that, or another value, to read_events."
        )
    return result


def validate_duplicates(events: Events) -> None:
    """Raise `ValueError` if rows were repeated in a way that chance does not explain."""
    if events.read_record and events.read_record.duplicates_error:
        raise ValueError(events.read_record.duplicates_error)

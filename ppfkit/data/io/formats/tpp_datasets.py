"""Lists of sequences: plain arrays, and the layouts of EasyTPP, ifl-tpp and TriTPP."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ppfkit.data.events import BoundarySource, Events
from ppfkit.data.io.table.build_events import Table, TableOptions, build_events, make_event_locator
from ppfkit.data.splits import SPLIT_INDEX_BY_NAME, SPLITS
from ppfkit.utils.warnings import warn

TIME_KEYS = {"time_since_start", "arrival_times"}
_MAX_MARK_COUNT = 1_000_000
# EasyTPP's gaps and times may disagree by the float32 rounding of the times plus this fraction of
# the mean gap, which allows for files written with few decimal digits.
_GAP_TOLERANCE = 1e-3


class SequenceRecord(NamedTuple):
    """One sequence as its source has it, before validation."""

    times: Any
    marks: Any = None
    start: float = np.nan
    end: float = np.nan
    split: int | None = None
    gaps: Any = None  # EasyTPP's time_since_last_event.
    mark_count: Any = None  # EasyTPP's dim_process.
    is_easytpp: bool = False


def _build_record(entry: Any, start: float, end: float, split: int | None) -> SequenceRecord:
    if isinstance(entry, list) and entry and isinstance(entry[0], Mapping):
        # EasyTPP's pickles have a dict for each event, and its JSON a dict of lists.
        keys = {"time_since_start", "type_event"} | {"time_since_last_event"} & entry[0].keys()
        entry = {key: [event[key] for event in entry] for key in sorted(keys)}
    if isinstance(entry, Mapping) and "time_since_start" in entry:
        return SequenceRecord(
            entry["time_since_start"],
            entry.get("type_event"),
            split=split,
            gaps=entry.get("time_since_last_event"),
            mark_count=entry.get("dim_process"),
            is_easytpp=True,
        )
    if isinstance(entry, Mapping):  # ifl-tpp and TriTPP.
        start, end = float(entry.get("t_start", start)), float(entry.get("t_end", end))
        return SequenceRecord(entry["arrival_times"], entry.get("marks"), start, end, split)
    return SequenceRecord(entry, None, start, end, split)


def _iterate_records(content: Any, split: int | None) -> Iterator[SequenceRecord]:
    window = np.nan, np.nan
    if isinstance(content, Mapping) and "sequences" in content:
        window = (0.0, float(content["t_max"])) if "t_max" in content else window
        content = content["sequences"]
    if not isinstance(content, Mapping):
        is_single_sequence = len(content) and np.isscalar(content[0])
        entries = [content] if is_single_sequence else content
        yield from (_build_record(entry, *window, split) for entry in entries)
        return
    split_names = [key for key in content if key in SPLIT_INDEX_BY_NAME and len(content[key])]
    if not split_names:
        raise ValueError(
            f"expected the key 'sequences' or splits such as 'train'; got {[*content][:10]}"
        )
    for name in split_names:
        for record in _iterate_records(content[name], SPLIT_INDEX_BY_NAME[name]):
            yield record._replace(mark_count=content.get("dim_process", record.mark_count))


def extract_records(
    content: Any, split: int | None = None, max_size: float = np.inf
) -> list[SequenceRecord]:
    """Return the sequences in `content`.

    `max_size` bounds the number of sequences plus events, since a small pickle can refer to one
    list any number of times.
    """
    records, size = [], 0
    try:
        for record in _iterate_records(content, split):
            if (size := size + 1 + len(record.times)) > max_size:
                raise ValueError(f"it declares over {max_size:,} events, the limit for its size")
            records.append(record)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"the data is not a list of sequences in a supported layout ({error!r})"
        ) from error
    return records


def _validate_times(index: int, record: SequenceRecord) -> np.ndarray:
    """Return the times of sequence `index`, as signed integers or float64."""
    try:
        if isinstance(record.times, list) and record.times and isinstance(record.times[0], list):
            raise ValueError("it contains lists")
        is_tensor = hasattr(record.times, "detach")
        times = np.asarray(record.times.tolist() if is_tensor else record.times)
        if times.ndim != 1 or times.dtype.kind in "mM":
            raise ValueError(f"got {times.dtype} of shape {times.shape}; pass dates in a table")
        if times.dtype.kind != "i":
            times = times.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sequence {index} is not a flat list of numbers: {error}") from error
    descents = np.flatnonzero(times[1:] < times[:-1])
    if len(descents) == 1 and times[-1] <= 0 and (times[descents[0] + 1 :] == times[-1]).all():
        raise ValueError(
            f"sequence {index} ends in {times[-1]:g} after later times; remove the padding"
        )
    if record.marks is not None and len(record.marks) != len(times):
        raise ValueError(f"sequence {index} has {len(times)} times but {len(record.marks)} marks")
    return times


def _validate_gaps(index: int, record: SequenceRecord, times: np.ndarray) -> np.ndarray:
    """Return the gaps between the events of sequence `index`: EasyTPP's, if the record has them."""
    if record.gaps is None:
        return np.diff(times)
    try:
        gaps = np.asarray(record.gaps, np.float64).reshape(times.shape)[1:]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"sequence {index}: time_since_last_event must have one number for each of its "
            f"{len(times)} times"
        ) from error
    if len(invalid_indices := np.flatnonzero(~(np.isfinite(gaps) & (gaps >= 0)))):
        raise ValueError(
            f"sequence {index}, event {invalid_indices[0] + 1}: time_since_last_event must be "
            f"finite and non-negative; got {gaps[invalid_indices[0]]}"
        )
    return gaps


def _reconcile_easytpp_times(
    records: list[SequenceRecord], sequences: list[np.ndarray]
) -> list[np.ndarray]:
    """Rebuild the times from EasyTPP's gaps if the two disagree, since its models read the gaps."""
    if all(record.gaps is None for record in records):
        return sequences
    sequence_gaps = [_validate_gaps(i, record, sequences[i]) for i, record in enumerate(records)]
    all_gaps = np.concatenate(sequence_gaps)
    gap_end_times = np.concatenate([times[1:] for times in sequences])
    errors = np.abs(all_gaps - np.concatenate([np.diff(times) for times in sequences]))
    tolerance = _GAP_TOLERANCE * all_gaps.sum() / max(len(all_gaps), 1)
    rounding_errors = 2 * np.finfo(np.float32).eps * np.abs(gap_end_times)
    if not (mismatch_count := (errors > tolerance + rounding_errors).sum()):
        return sequences
    warn(
        f"time_since_last_event disagrees with time_since_start for {mismatch_count:,} of "
        f"{len(all_gaps):,} gaps. The times were rebuilt from the gaps, which EasyTPP's models "
        "use. To keep the times, pass --time time_since_start (time=)."
    )
    return [
        times[:1] + np.cumsum([0, *gaps])
        for times, gaps in zip(sequences, sequence_gaps, strict=True)
    ]


def _apply_easytpp_mark_count(events: Events, records: list[SequenceRecord]) -> Events:
    """Number the marks from 0 to dim_process - 1 as EasyTPP does, including any that are unused."""
    counts = pl.Series([record.mark_count for record in records], dtype=pl.Float64, strict=False)
    mark_count = int(counts.filter(counts.is_finite()).fill_null(0).to_numpy().max(initial=0))
    if mark_count > _MAX_MARK_COUNT:
        raise ValueError(f"dim_process must be at most {_MAX_MARK_COUNT:,}; got {mark_count:,}")
    mark_names = tuple(map(str, range(mark_count)))
    if not events.n_marks or not {*events.mark_names} <= {*mark_names}:
        return events
    marks = np.array(events.mark_names, np.int32)[events.marks]
    return events.replace(marks=marks, mark_names=mark_names)


def _build_table(records: list[SequenceRecord], sequences: list[np.ndarray]) -> Table:
    """Return one row for each event, followed by one for each empty sequence."""
    lengths, ids = np.array([len(times) for times in sequences]), np.arange(len(sequences))
    nonempty_sequences = [times for times in sequences if len(times)]
    event_columns = {"time": pl.Series(np.concatenate(nonempty_sequences or [np.empty(0)]))}
    sequence_marks = [record.marks for record in records if record.marks is not None]
    mark_lists = (marks.tolist() if hasattr(marks, "tolist") else marks for marks in sequence_marks)
    if labels := list(itertools.chain.from_iterable(mark_lists)):
        event_columns["mark"] = pl.Series(labels, strict=False)
        if (marked_count := event_columns["mark"].count()) != lengths.sum():
            raise ValueError(
                f"all events must have a mark, or none; got {marked_count:,} marks for "
                f"{lengths.sum():,} events"
            )
    starts, ends = [record.start for record in records], [record.end for record in records]
    sequence_rows = pl.DataFrame({"id": ids, "start": starts, "end": ends}, strict=False)
    if any(record.split is not None for record in records):
        splits = pl.Series(SPLITS).gather([record.split or 0 for record in records])
        sequence_rows = sequence_rows.with_columns(split=splits)
    event_rows = sequence_rows[np.repeat(ids, lengths)].with_columns(**event_columns)
    frame = pl.concat([event_rows, sequence_rows.filter(lengths == 0)], how="diagonal")
    locate_row = make_event_locator(lengths, lambda index: f"sequence {index}", first_number=0)
    return Table(frame, locate_row, np.arange(len(frame)) >= len(event_rows))


def convert_records(
    records: list[SequenceRecord], time_unit: str | None, duplicates: str | None
) -> Events:
    """Validate the records and convert them to events, through the same code as a table."""
    if not records:
        raise ValueError("the data contains no sequence")
    sequences = [_validate_times(index, record) for index, record in enumerate(records)]
    table = _build_table(records, _reconcile_easytpp_times(records, sequences))
    requested_columns: dict[str, str | None] = {role: role for role in table.frame.columns}
    options = TableOptions(
        requested_columns, time_unit, force_numeric_times=True, duplicates=duplicates
    )
    events = build_events(table, options).replace(columns=None)
    if any(record.is_easytpp for record in records):
        events = events.replace(end_source=BoundarySource.EASYTPP)
    return _apply_easytpp_mark_count(events, records)

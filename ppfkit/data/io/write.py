"""Conversion of events to tables, and writing of tables to files."""

import os
from pathlib import Path

import numpy as np
import polars as pl

from ppfkit.data.events import Events
from ppfkit.data.splits import SPLITS
from ppfkit.data.time_conversion import decode_times
from ppfkit.utils.atomic_write import open_atomically


def build_event_table(events: Events) -> pl.DataFrame:
    """Return one row for each event, with its id, its time and any mark."""
    columns = {
        "id": pl.Series(events.ids).gather(events.sequence_indices),
        "time": decode_times(events.times, events),
    }
    if events.n_marks:
        columns["mark"] = pl.Series(events.mark_names).gather(events.marks)
    return pl.DataFrame(columns)


def build_long_table(events: Events) -> pl.DataFrame:
    """Return the event table with windows and splits. An empty sequence is a row with no time."""
    sequence_columns = {"id": pl.Series(events.ids)}
    for name, boundaries in ("window_start", events.starts), ("window_end", events.ends):
        if not np.isnan(boundaries).all():
            sequence_columns[name] = decode_times(boundaries, events)
    if events.splits is not None:
        sequence_columns["split"] = pl.Series(SPLITS).gather(events.splits)
    sequence_table = pl.DataFrame(sequence_columns)
    event_rows = build_event_table(events).with_columns(sequence_table[events.sequence_indices])
    return pl.concat([event_rows, sequence_table.filter(events.lengths == 0)], how="diagonal")


def write_table(table: pl.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write Parquet, TSV or CSV by the suffix of `path`. Text formats have formulas escaped."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in ("", ".csv", ".tsv", ".txt", ".parquet"):
        raise ValueError(f"cannot write {path.suffix} files; name a .csv, .tsv or .parquet file")
    with open_atomically(path) as file:
        if suffix == ".parquet":
            table.write_parquet(file)
        else:
            escape_formulas(table).write_csv(file, separator="\t" if suffix == ".tsv" else ",")


def escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    return table.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())

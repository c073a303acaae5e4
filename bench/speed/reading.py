"""Time `read_events` on a large CSV file, against only parsing it with Polars."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import ppfkit
from bench.common import cli
from bench.common.processes import run_in_subprocess
from bench.common.reporting import format_table, publish_page
from bench.common.timing import RATIO_HEADER, measure_ratio_row

_MEMORY_SCRIPT = """
import ppfkit
from bench.common.processes import get_peak_memory_mb
ppfkit.read_events({path!r}).resolution
print(get_peak_memory_mb())
"""


def build_tables(row_count: int) -> dict[str, pl.DataFrame]:
    rng = np.random.default_rng(0)
    times = rng.exponential(size=(row_count // 50, 50)).cumsum(1).ravel()
    numeric_log = pl.DataFrame(
        {
            "id": np.arange(row_count) // 50,
            "time": times.round(6),
            "mark": rng.integers(10, size=row_count),
        }
    )
    microseconds = (pl.col("time") * 3600).cast(pl.Int64) * 10**6 + 1_700_000_000 * 10**6
    dated_log = numeric_log.with_columns(
        microseconds.cast(pl.Datetime("us")), id="user" + pl.col("id").cast(pl.String)
    )
    return {
        "numbers, grouped by id": numeric_log,
        "text ids and dates, in time order": dated_log.sort("time"),
        "numbers, shuffled": numeric_log.sample(fraction=1, shuffle=True, seed=0),
    }


def main(quick: bool) -> None:
    row_count, rows = 500_000 if quick else 10_000_000, []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "events.csv"
        for label, table in build_tables(row_count).items():
            table.write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")
            megabytes = run_in_subprocess(_MEMORY_SCRIPT.format(path=str(path)))
            cells = measure_ratio_row(
                f"{row_count:,} rows: {label}",
                functools.partial(ppfkit.read_events, path),
                functools.partial(pl.read_csv, path, try_parse_dates=True),
                target="2",
                round_count=3,
            )
            rows.append([*cells, f"{megabytes:,.0f} MB"])
    sections = [
        "The baseline is Polars parsing the file, with no validation, label encoding or sorting.",
        format_table([*RATIO_HEADER, "Peak memory"], rows),
    ]
    publish_page("reading", "Reading a table", sections, ["polars"], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

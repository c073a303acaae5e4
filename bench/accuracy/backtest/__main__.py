"""Truncate event logs, fit with default options, and compare the forecasts with the truth."""

import argparse
import sys

import torch

from bench.accuracy.backtest import (
    false_alarms,
    heavy_tails,
    mean_forecasts,
    purchase_logs,
    real_logs,
    shared_level,
    unequal_rates,
)
from bench.common import cli, datasets
from bench.common.processes import create_worker_pool
from bench.common.reporting import publish_page

SYNTHETIC_SECTIONS = {
    "processes": mean_forecasts.build_section,
    "heavy-tails": heavy_tails.build_section,
    "cure-fraction": heavy_tails.build_cure_fraction_section,
    "unequal-rates": unequal_rates.build_section,
    "long-sequences": unequal_rates.build_long_sequence_section,
    "intervals": shared_level.build_interval_section,
    "trends": shared_level.build_trend_section,
    "false-alarms": false_alarms.build_section,
}
DATA_SECTIONS = {  # each with the data sets that it reads
    "purchases": (purchase_logs.build_section, tuple(purchase_logs.HORIZON_DAYS)),
    "real-logs": (real_logs.build_section, tuple(real_logs.REAL_LOGS)),
}
SECTION_NAMES = (*SYNTHETIC_SECTIONS, *DATA_SECTIONS)


def main(options: argparse.Namespace) -> None:
    selected = [name for name in SECTION_NAMES if not options.only or name in options.only]
    for name in DATA_SECTIONS.keys() & selected:
        cli.require_files(options.data, *(datasets.FILES[log] for log in DATA_SECTIONS[name][1]))
    paragraphs = [
        "Each log is read and fitted with default options and no observation window. Unless it is "
        "named, the baseline is each sequence's historical rate. "
        "[Results](../../docs/results.md#forecasts) has the method."
    ]
    with create_worker_pool(options.jobs) as executor:
        for name in selected:
            section = (
                DATA_SECTIONS[name][0](executor, options.data)
                if name in DATA_SECTIONS
                else SYNTHETIC_SECTIONS[name](executor)
            )
            print(*section, sep="\n\n", end="\n\n", file=sys.stderr, flush=True)
            paragraphs += section
    publish_page("backtest", "Forecast backtests", paragraphs, [], bool(options.only))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.backtest", description=__doc__)
    cli.add_data_argument(parser)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTION_NAMES,
        help="run only these sections, and write no page",
    )
    parser.add_argument(
        "--jobs", type=int, help="the number of single-threaded processes (default: one per core)"
    )
    options = parser.parse_args()
    if options.jobs is not None and options.jobs < 1:
        parser.error(f"--jobs must be at least 1; got {options.jobs}")
    torch.set_num_threads(1)  # as in the workers, since the page states the thread count
    main(options)

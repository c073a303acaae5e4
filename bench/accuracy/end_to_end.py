"""Run the documented commands from raw files to forecasts, and fit two known processes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import ppfkit
from bench.common import cli
from bench.common.reporting import format_table, publish_page


def run_command(*arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "ppfkit", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def run_workflow(path: Path) -> list[Any]:
    with tempfile.TemporaryDirectory() as model_directory:
        run_command("fit", path, "--out", model_directory)
        report = run_command("evaluate", model_directory, path, "--part", "test")
        forecast_count = len(run_command("forecast", model_directory, path)["rows"])
        plot_count = len(list(Path(model_directory).glob("*.png")))
    metrics = (f"{report[key]:.3f}" for key in ("ll", "coverage_90"))
    return [path.name, f"{report['resolution']:g}", *metrics, forecast_count, plot_count]


def compare_with_true_processes(data_directory: Path) -> list[list[str]]:
    hawkes_events = ppfkit.read_events(data_directory / "tritpp/hawkes1.pkl")
    gaps = np.random.default_rng(0).geometric(0.4, (2000, 31)) - 1
    geometric_events = ppfkit.read_events(list(gaps.cumsum(1)))
    geometric_test = geometric_events.split()[2]
    cases = {  # the events, and the true log-likelihood per test event
        "TriTPP's `hawkes1.pkl`": (
            hawkes_events,
            ppfkit.Hawkes(0.2, 0.8, 1).log_likelihood(hawkes_events.split()[2]),
        ),
        "Geometric whole-day gaps, 40% ties": (
            geometric_events,
            np.log(0.4 * 0.6 ** geometric_test.gaps[geometric_test.scored]).mean(),
        ),
    }
    rows = []
    for label, (events, expected) in cases.items():
        model = ppfkit.fit(events, "ppf-d", progress=False)
        actual = ppfkit.evaluate(model, events.split()[2], forecasts=False)["ll"]
        rows.append([label, f"{actual:.4f}", f"{expected:.4f}", f"**{expected - actual:.4f}**"])
    return rows


def main(data_directory: Path, quick: bool) -> None:
    filenames = ("helpdesk.csv", "usgs_month.csv", "multithumos.csv")[: 1 if quick else 3]
    cli.require_files(data_directory, *filenames, "tritpp/hawkes1.pkl")
    header = ["File", "Resolution", "Test log-likelihood", "90% coverage", "Forecasts", "Plots"]
    sections = [
        "## The default model, with no options",
        format_table(header, [run_workflow(data_directory / name) for name in filenames]),
        "## Test log-likelihood of PPF-D and of the true process",
        format_table(
            ["Data", "PPF-D", "True", "Difference"], compare_with_true_processes(data_directory)
        ),
    ]
    publish_page("end_to_end", "End to end", sections, [], quick)


if __name__ == "__main__":
    parser = cli.build_parser(__doc__)
    cli.add_data_argument(parser)
    options = parser.parse_args()
    main(options.data, options.quick)

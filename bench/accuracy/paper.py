"""Reproduce the paper's tables 1 to 4 and figure 3, on more data. A second run resumes."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ppfkit
from bench.common import RESULTS_DIRECTORY, cli
from bench.common.datasets import FILES, read_dataset
from bench.common.reporting import format_table, publish_page
from ppfkit.models.serialization.files import DESCRIPTION_FILENAME
from ppfkit.utils.atomic_write import write_atomically

SYNTHETIC_DATASETS = ("ip", "se", "ip+se", "switching")
REAL_DATASETS = ("linkedin", "breakfast", "multithumos", "taxi", "mimic")
PAPER_MODELS = ("app-lstm", "ppf-d", "app-vae", "ppf-p")
MODELS = (*PAPER_MODELS, "no flow", "ppf")
VARIATIONAL_MODELS = ("app-vae", "ppf-p")
# 1,500 latent samples per event are too slow for a large test split, so all models are compared on
# its first sequences. None selects the whole split.
_DEFAULT_MAX_TEST_SEQUENCES = 200
_MAX_TEST_SEQUENCES = {"linkedin": None, "breakfast": None, "mimic": None, "multithumos": 50}
# The published results, in the order of PAPER_MODELS.
PAPER_LOG_LIKELIHOODS = {
    "ip": "-2.942, -1.857, 0.408, 0.499",
    "se": "-2.990, -1.615, 0.562, 0.636",
    "ip+se": "-2.978, -1.507, 0.476, 0.566",
    "switching": "none, -2.072, none, -1.785",
    "linkedin": "-0.795, 0.973, -1.713, 2.678",
    "mimic": "-1.962, -0.498, -1.200, 1.696",
    "breakfast": "-8.099, -7.637, -6.463, -6.342",
}
PAPER_MAE = {
    "ip": "6.77, 4.78, 0.279, 0.278",
    "se": "7.36, 4.42, 0.290, 0.297",
    "ip+se": "7.16, 4.05, 0.288, 0.299",
    "linkedin": "2.52, 2.05, 2.50, 1.80",
    "mimic": "23.5, 17.7, 27.5, 26.0",
    "breakfast": "240, 251, 244, 205",
}
PAPER_ACCURACY = {"breakfast": "0.596, 0.612, 0.622, 0.625"}
Report = dict[str, Any]


def load_events(dataset: str, data_directory: Path) -> ppfkit.Events:
    if dataset in SYNTHETIC_DATASETS:
        return ppfkit.paper_dataset(dataset)
    return read_dataset(dataset, data_directory)


def _load_or_train_model(
    dataset: str, events: ppfkit.Events, model_name: str, seed: int, directory: Path
) -> Any:
    if (directory / DESCRIPTION_FILENAME).exists():
        return ppfkit.load(directory)
    is_variational = model_name in VARIATIONAL_MODELS
    options: dict[str, Any] = {"flow": False} if model_name == "no flow" else {}
    if dataset in ("linkedin", "mimic") and model_name in PAPER_MODELS:  # the paper's appendix A.2
        options = {"hidden": 64} | ({"latent": 64} if is_variational else {})
    if is_variational and len(events) >= 20_000:
        options["epochs"] = 80_000 // len(events)
    architecture = "ppf" if model_name == "no flow" else model_name
    return ppfkit.fit(events, architecture, seed=seed, out=directory, progress=False, **options)


def run_experiment(dataset: str, model_name: str, seed: int, options: argparse.Namespace) -> Report:
    """Return the report of `evaluate` on the shared test sequences, from the cache if possible.

    Unless the model is variational, the key "whole" holds the report on the whole test split.
    """
    path = options.runs / dataset / f"{model_name}-{seed}" / "report.json"
    if not path.exists():
        events, start = load_events(dataset, options.data), time.perf_counter()
        model = _load_or_train_model(dataset, events, model_name, seed, path.parent)
        seconds, test = time.perf_counter() - start, events.split()[2]
        shared_test = test[: _MAX_TEST_SEQUENCES.get(dataset, _DEFAULT_MAX_TEST_SEQUENCES)]
        report = ppfkit.evaluate(model, shared_test, progress=False)
        report |= {
            "seconds": seconds,
            "validation": max(epoch["validation"] for epoch in model.curve),
        }
        if model_name not in VARIATIONAL_MODELS:
            report["whole"] = ppfkit.evaluate(model, test, forecasts=False, progress=False)
        write_atomically(path, json.dumps(report).encode())
        summary = f"{dataset} {model_name} {seed} {report['ll']:.4f} {seconds:.0f} s"
        print(summary, file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def _format_metric(report: Report, metric: str, format_spec: str) -> str:
    if metric not in report:
        return ""
    stderr_spec = format_spec.replace("3g", "2g")
    return f"{report[metric]:{format_spec}} ± {report[f'{metric}_stderr']:{stderr_spec}}"


def _build_metric_table(
    reports: dict[str, dict[str, Report]],
    metric: str,
    format_spec: str,
    published: dict[str, str] | None = None,
) -> str:
    rows = [
        [
            dataset,
            *(_format_metric(model_reports[name], metric, format_spec) for name in MODELS),
            *([published.get(dataset, "")] if published else []),
        ]
        for dataset, model_reports in reports.items()
        if metric in model_reports["ppf"]
    ]
    published_header = ["Published, first four models"] if published else []
    return format_table(["Data", *MODELS, *published_header], rows)


def _describe_test_split(report: Report) -> list[str]:
    return [
        f"{report['n_sequences']:,}",
        f"{report['n_scored']:,}",
        f"{report['resolution'] or 0:.3g}",
        _format_metric(report, "oracle_ll", ".3f"),
    ]


def _build_seed_table(reports: list[Report]) -> str:
    values = np.array([[report["validation"], report["whole"]["ll"]] for report in reports])
    labels = *range(len(reports)), "mean"
    rows = [
        [label, *(f"{value:.4f}" for value in row)]
        for label, row in zip(labels, [*values, values.mean(0)], strict=True)
    ]
    return format_table(["Seed", "Validation", "Test"], rows)


def plot_switching_gaps(runs_directory: Path) -> str:
    """Plot the paper's figure 3: sampled gaps at a unimodal step and at a bimodal one."""
    figure = Figure(figsize=(9, 3.2), dpi=100, layout="constrained")
    grid = np.linspace(0, 15, 300)
    short, long = (np.exp(-0.5 * (grid - mean) ** 2) / np.sqrt(2 * np.pi) for mean in (4, 10))
    for axes, times, true_density in zip(
        figure.subplots(1, 2), ([4, 14], [4]), (short, (short + long) / 2), strict=True
    ):
        axes.fill_between(grid, true_density, color="0.85", label="true")
        for name in "ppf-d", "ppf-p", "ppf":
            model = ppfkit.load(runs_directory / "switching" / f"{name}-0")
            history = ppfkit.read_events([times], start=0)
            gaps = ppfkit.sample_futures(model, history, 50_000, n_events=1).gaps
            axes.hist(gaps, 75, range=(0, 15), density=True, histtype="step", label=name)
        axes.set(title=f"Step {len(times)}", xlabel="gap")
    figure.axes[0].legend()
    figure.savefig(RESULTS_DIRECTORY / "switching.png")
    return "![Sampled gaps on the switching data](switching.png)"


def main(options: argparse.Namespace) -> None:
    has_mimic = (options.data / FILES["mimic"]).exists()
    real_datasets = [name for name in REAL_DATASETS if name != "mimic" or has_mimic]
    selected = options.only or [*SYNTHETIC_DATASETS, *real_datasets]
    cli.require_files(options.data, *(FILES[name] for name in selected if name in FILES))
    reports = {
        dataset: {name: run_experiment(dataset, name, 0, options) for name in MODELS}
        for dataset in selected
    }
    whole_split_reports = {
        dataset: {name: report.get("whole", {}) for name, report in model_reports.items()}
        for dataset, model_reports in reports.items()
    }
    sections = [
        "## The test sequences that all models share",
        format_table(
            ["Data", "Sequences", "Scored events", "Resolution", "True process"],
            ([dataset, *_describe_test_split(reports[dataset]["ppf"])] for dataset in reports),
        ),
        "## Log-likelihood per event (the paper's tables 1, 3 and 4)",
        _build_metric_table(reports, "ll", ".3f", PAPER_LOG_LIKELIHOODS),
        "## True minus fitted log-likelihood, on the same sequences",
        _build_metric_table(reports, "oracle_gap", ".4f"),
        "## Mean absolute error of a sampled gap (tables 2 and 3)",
        _build_metric_table(reports, "mae", ".3g", PAPER_MAE),
        "## Mean absolute error of the median forecast",
        _build_metric_table(reports, "median_error", ".3g"),
        "## Mark accuracy (table 3)",
        _build_metric_table(reports, "accuracy", ".3f", PAPER_ACCURACY),
        "## Whole test splits: log-likelihood, and true minus fitted log-likelihood",
        _build_metric_table(whole_split_reports, "ll", ".3f"),
        _build_metric_table(whole_split_reports, "oracle_gap", ".4f"),
    ]
    if "taxi" in selected:
        taxi_reports = [run_experiment("taxi", "ppf", seed, options) for seed in range(3)]
        sections += ["## `ppf` on taxi", _build_seed_table(taxi_reports)]
    if not options.only:
        sections += ["## Switching data (figure 3)", plot_switching_gaps(options.runs)]
    publish_page("paper", "The paper's experiments", sections, [], bool(options.only))


if __name__ == "__main__":
    parser = cli.build_resumable_parser(__doc__, "paper")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*SYNTHETIC_DATASETS, *REAL_DATASETS],
        help="run only these data sets, and write no page",
    )
    main(parser.parse_args())

"""Compare the head with baselines, and ablate its components. A second run resumes the first."""

import argparse
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import ppfkit
from bench.common import RESULTS_DIRECTORY, cli, datasets
from bench.common.reporting import format_table, publish_page
from bench.common.synthetic_distributions import DISTRIBUTIONS
from ppfkit.inference.evaluate import compute_mean_and_stderr
from ppfkit.inference.likelihood import compute_log_likelihoods
from ppfkit.models.base import Model
from ppfkit.utils.atomic_write import write_atomically

DEFAULT_HEAD = "ppfkit"
PAPER_MODEL = "PPF-D"
BASELINES: dict[str, dict[str, Any]] = {
    "8 log-normals": {"flow": False},
    "64 log-normals": {"flow": False, "components": 64},
    "3 splines": {"splines": 3},
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no link": {"link": "log"},
    "no CNF": {"link": "hazard", "flow": False},
    "no mixture": {"components": 1},
    "link alone": {"link": "hazard", "flow": False, "components": 1},
    "CNF of 3 x 64": {"widths": (64, 64, 64)},
}
HEAD_OPTIONS = {DEFAULT_HEAD: {}, PAPER_MODEL: {"paper": True}} | BASELINES | ABLATIONS
PLOTTED_HEADS = ("8 log-normals", DEFAULT_HEAD)
MULTITHUMOS_FRAMES = "multithumos in frames"
REAL_DATASETS = tuple(sorted([*datasets.PUBLIC_DATASETS, MULTITHUMOS_FRAMES]))
PAPER_DATASETS = ("se", "ip", "ip+se")
ALL_DATASETS = (*REAL_DATASETS, *DISTRIBUTIONS, *PAPER_DATASETS)
ABLATION_DATASETS = ("helpdesk", MULTITHUMOS_FRAMES, "taxi", "two boxes", "comb")
SEEDS = range(3)
_FRAME_RATE = 30


def load_events(dataset: str, data_directory: Path) -> ppfkit.Events:
    if dataset == MULTITHUMOS_FRAMES:
        events = datasets.read_dataset("multithumos", data_directory)
        return events.replace(times=np.rint(events.times * _FRAME_RATE))
    if dataset in PAPER_DATASETS:
        return ppfkit.paper_dataset(dataset)
    if dataset in DISTRIBUTIONS:
        return DISTRIBUTIONS[dataset].sample_events(1000, 40)
    return datasets.read_dataset(dataset, data_directory)


def _fit_model(events: ppfkit.Events, options: dict[str, Any], seed: int) -> Any:
    """Fit a model of `HEAD_OPTIONS`.

    Baselines and ablations share the encoder, its initial weights and the defaults of `fit`. None
    has the clock, which would benefit a baseline as much as the default head.
    """
    torch.manual_seed(seed)
    if "paper" in options:
        model: Model = ppfkit.PPFD(events.mark_names)
    elif "splines" in options:
        from bench.common.spline import SplinePPF

        model = SplinePPF(events.mark_names, options["splines"])
    elif "widths" in options:
        model = ppfkit.PPF(events.mark_names, period="none")
        features, components = model.head.linear.in_features, model.settings["components"]
        model.head = ppfkit.FlowHead(features, components, hidden=options["widths"])
    else:
        model = ppfkit.PPF(events.mark_names, period="none", **options)
    return ppfkit.fit(events, model, seed=seed, device="cpu", progress=False)


class RunCache:
    """Fits models on demand, and stores each run's test log-likelihoods in `directory`."""

    def __init__(self, data_directory: Path, directory: Path) -> None:
        self.data_directory, self.directory = data_directory, directory

    def get_report(self, dataset: str, head: str, seed: int) -> dict[str, Any]:
        """Return a run's report, fitting its model if it is not cached.

        "events" holds each test event's log-likelihood, and "survivals" that of each sequence's
        right-censored interval.
        """
        path = self.directory / dataset / f"{head}-{seed}.json"
        if not path.exists():
            events, start = load_events(dataset, self.data_directory), time.perf_counter()
            model = _fit_model(events, HEAD_OPTIONS[head], seed)
            seconds, test = time.perf_counter() - start, events.split()[2]
            log_likelihoods = compute_log_likelihoods(
                model, test, progress=False, include_marginal_time=False
            )
            report = {
                "epochs": len(model.curve),
                "validation": max(epoch["validation"] for epoch in model.curve),
                "events": np.nan_to_num(log_likelihoods.joint).tolist(),
                "survivals": log_likelihoods.survival.tolist(),
            }
            if head == DEFAULT_HEAD and dataset in REAL_DATASETS:
                report["rmse"] = ppfkit.evaluate(model, test, samples=1, progress=False)["rmse"]
            if seed == 0 and head in PLOTTED_HEADS:
                ppfkit.save(model, path.with_suffix(""), overwrite=True)
            write_atomically(path, json.dumps(report).encode())
            print(f"{dataset}, {head}, seed {seed}: {seconds:.0f} s", file=sys.stderr, flush=True)
        return json.loads(path.read_text())

    def average_over_seeds(self, dataset: str, head: str, key: str) -> Any:
        return np.mean([self.get_report(dataset, head, seed)[key] for seed in SEEDS], 0)

    def compute_difference(self, dataset: str, head: str, other_head: str, key: str) -> Any:
        """Subtract `other_head`'s mean over the seeds from `head`'s."""
        mean = self.average_over_seeds(dataset, head, key)
        return mean - self.average_over_seeds(dataset, other_head, key)

    def load_test_split(self, dataset: str) -> ppfkit.Events:
        return load_events(dataset, self.data_directory).split()[2]


def _format_mean_and_stderr(mean: float, stderr: float | None, decimals: int = 3) -> str:
    return f"{mean:+.{decimals}f} ± {stderr or 0:.{decimals}f}"


def _format_gain(runs: RunCache, dataset: str, head: str, other_head: str) -> str:
    """Format the log-likelihood gain, paired by event, with its standard error over sequences."""
    test = runs.load_test_split(dataset)
    differences = (
        runs.compute_difference(dataset, head, other_head, key) for key in ("events", "survivals")
    )
    return _format_mean_and_stderr(*compute_mean_and_stderr(test, *differences))


def build_real_data_table(runs: RunCache, names: Iterable[str]) -> str:
    rows = []
    for dataset in names:
        test = runs.load_test_split(dataset)
        reports = [runs.get_report(dataset, DEFAULT_HEAD, seed) for seed in SEEDS]
        means = [
            (sum(report["events"]) + sum(report["survivals"])) / len(test.scored)
            for report in reports
        ]
        rows.append(
            [
                dataset,
                f"{np.mean(means):.3f} ({min(means):.3f} to {max(means):.3f})",
                *(_format_gain(runs, dataset, DEFAULT_HEAD, baseline) for baseline in BASELINES),
                f"{runs.average_over_seeds(dataset, DEFAULT_HEAD, 'rmse'):.4g}",
                f"{test.gaps[test.scored].std():.4g}",
            ]
        )
    header = [
        *("Data", "Log-likelihood (range of seeds)"),
        *(f"Gain over {baseline}" for baseline in BASELINES),
        *("RMSE of the mean", "RMSE of the best constant"),
    ]
    return format_table(header, rows)


def build_synthetic_table(runs: RunCache, names: Iterable[str]) -> str:
    def format_deficit(dataset: str, head: str) -> str:
        test = runs.load_test_split(dataset)
        true_totals = DISTRIBUTIONS[dataset].sequence_log_likelihoods(test)
        fitted = runs.average_over_seeds(dataset, head, "events")
        return _format_mean_and_stderr(*compute_mean_and_stderr(test, -fitted, true_totals))

    heads = DEFAULT_HEAD, *BASELINES
    rows = ([dataset, *(format_deficit(dataset, head) for head in heads)] for dataset in names)
    return format_table(["Distribution", *heads], rows)


def build_paper_table(runs: RunCache, names: Iterable[str]) -> str:
    """Use only one seed, because these data sets are large."""

    def format_deficit(dataset: str, head: str) -> str:
        test, report = runs.load_test_split(dataset), runs.get_report(dataset, head, 0)
        assert test.oracle
        true_totals, fitted = test.oracle.sequence_log_likelihoods(test), np.array(report["events"])
        mean, stderr = compute_mean_and_stderr(test, -fitted, true_totals)
        return _format_mean_and_stderr(mean, stderr, decimals=4)

    heads = DEFAULT_HEAD, PAPER_MODEL
    rows = ([dataset, *(format_deficit(dataset, head) for head in heads)] for dataset in names)
    return format_table(["Process", "`ppf`", PAPER_MODEL], rows)


def build_ablation_table(runs: RunCache, names: Iterable[str]) -> str:
    def format_cell(dataset: str, head: str) -> str:
        validation_gain = runs.compute_difference(dataset, head, DEFAULT_HEAD, "validation")
        return f"{_format_gain(runs, dataset, head, DEFAULT_HEAD)} ({validation_gain:+.3f})"

    rows = ([dataset, *(format_cell(dataset, head) for head in ABLATIONS)] for dataset in names)
    return format_table(["Data", *ABLATIONS], rows)


def plot_densities(runs: RunCache) -> str:
    """Plot the density of a sequence's first gap, which equals the density after a short gap."""
    figure = Figure(figsize=(9, 3), dpi=100, layout="constrained")
    empty_history = ppfkit.read_events([[]], start=0)
    for axes, dataset in zip(figure.subplots(1, 2), ("two boxes", "comb"), strict=True):
        gaps = np.linspace(0.01, 9, 2000)
        density = DISTRIBUTIONS[dataset].density(gaps, np.zeros(len(gaps), bool)) * (gaps > 0.5)
        axes.fill_between(gaps, density, color="0.85", label="true")
        for head in PLOTTED_HEADS:
            model = ppfkit.load(runs.directory / dataset / f"{head}-0")
            with torch.no_grad():
                next_gap = model.predict(model.final_states(empty_history)).gap
                axes.plot(gaps, next_gap.log_prob(torch.tensor(gaps)).exp(), lw=1, label=head)
        axes.set(title=dataset, xlabel="gap")
    figure.axes[0].set_ylabel("density")
    figure.axes[0].legend()
    figure.savefig(RESULTS_DIRECTORY / "heads.png")
    return "![Fitted densities of two distributions with sharp features](heads.png)"


def main(options: argparse.Namespace) -> None:
    def select_datasets(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in (options.only or ALL_DATASETS)]

    cli.require_packages("zuko")
    filenames = (
        datasets.FILES["multithumos" if name == MULTITHUMOS_FRAMES else name]
        for name in select_datasets(REAL_DATASETS)
    )
    cli.require_files(options.data, *filenames)
    torch.set_num_threads(1)
    runs = RunCache(options.data, options.runs)
    sections = [
        "Log-likelihood of time plus mark, in nats per test event, as the mean of three seeds. "
        "Differences are paired by event, ± a standard error. "
        "[Results](../../docs/results.md#the-head) has the method.",
        "## Real data",
        build_real_data_table(runs, select_datasets(REAL_DATASETS)),
        "## Synthetic distributions: true minus fitted log-likelihood",
        build_synthetic_table(runs, select_datasets(DISTRIBUTIONS)),
        "## The paper's processes: true minus fitted log-likelihood, with one seed",
        build_paper_table(runs, select_datasets(PAPER_DATASETS)),
        "## Ablation: change from the default head (and on validation data)",
        build_ablation_table(runs, select_datasets(ABLATION_DATASETS)),
    ]
    if not options.only:
        sections.append(plot_densities(runs))
    publish_page("heads", "The head and its baselines", sections, ["zuko"], bool(options.only))


if __name__ == "__main__":
    parser = cli.build_resumable_parser(__doc__, "heads")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=ALL_DATASETS,
        help="run only these data sets, and write no page",
    )
    main(parser.parse_args())

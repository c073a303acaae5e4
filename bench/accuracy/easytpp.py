"""Compare ppfkit with EasyTPP's models under its runner, and forecast the next 20 events."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ppfkit
from bench.common import cli, datasets
from bench.common.reporting import format_number, format_speedup, format_table, publish_page
from ppfkit.utils.atomic_write import write_atomically

MARK_COUNTS = {"taxi": 10, "taobao": 17, "earthquake": 7}
PPFKIT_FIT = "ppfkit.fit"
BASELINES = ("S2P2", "NHP", "IntensityFree")
SLOW_BASELINES = ("S2P2", "NHP")
SEED_COUNT, HORIZON_EVENT_COUNT = 3, 20
_INTEGRAL_CONFIG = {"loss_integral_num_sample_per_step": 10}
_S2P2_SPECS = {
    "P": 16, "dropout_rate": 0.1, "act_func": "gelu", "for_loop": True, "pre_norm": False,
    "post_norm": True, "int_backward_variant": True, "relative_time": True,
}  # fmt: skip
# The baselines' settings are those that S2P2's authors publish for taxi.
MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "PPF": {"hidden_size": 128, "model_specs": {"encoder": "gru", "dropout": 0.3}},
    "S2P2": {"hidden_size": 128, "num_layers": 4, "model_specs": _S2P2_SPECS} | _INTEGRAL_CONFIG,
    "NHP": {"hidden_size": 128} | _INTEGRAL_CONFIG,
    "IntensityFree": {"hidden_size": 32, "model_specs": {"num_mix_components": 3}},
}
SCHEDULES = {  # batch size, epoch count, learning rate, warm-up fraction
    "PPF": (64, 30, 5e-3, 0.01),
    "S2P2": (256, 300, 1e-2, 0.01),
    "NHP": (256, 300, 1e-2, 0.01),
    "IntensityFree": (256, 300, 1e-2, 0.1),
}
_REDUCED_S2P2_WIDTH = 32  # for all data but taxi, where a width of 128 takes over an hour per run
# These runs integrate the intensity on EasyTPP's evenly spaced points, and their label says so.
_EVEN_POINT_RUNS = {("taxi", "S2P2")}
# The best published results on these files, as collected by FIM4Science/OpenFIM.
PUBLISHED_ERRORS = {
    "taxi": {"otd": 17.914, "count_rmse": 0.705, "gap_rmse": 0.277, "smape": 76.765},
    "taobao": {"otd": 44.336, "count_rmse": 2.428, "gap_rmse": 0.551, "smape": 125.685},
}
Report = dict[str, Any]  # as returned by easytpp_runner.train_model


def _load_or_run(path: Path, run: Callable[[], Report]) -> Report:
    if not path.exists():
        write_atomically(path, json.dumps(run()).encode())
        print(path.stem, "done", file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def _format_label(dataset: str, model_name: str) -> str:
    return model_name + ", even points" * ((dataset, model_name) in _EVEN_POINT_RUNS)


def _train_with_easytpp(data_directory: Path, dataset: str, model_name: str, seed: int) -> Report:
    from bench.common.easytpp_runner import TrainingSettings, train_model

    model_config = MODEL_CONFIGS[model_name]
    if model_name == "S2P2" and dataset != "taxi":
        model_config = model_config | {"hidden_size": _REDUCED_S2P2_WIDTH}
    use_random_points = (dataset, model_name) not in _EVEN_POINT_RUNS
    settings = TrainingSettings(model_config, *SCHEDULES[model_name], use_random_points)
    return train_model(model_name, data_directory / dataset, MARK_COUNTS[dataset], settings, seed)


def _train_with_ppfkit(data_directory: Path, dataset: str, seed: int) -> Report:
    """Train by `ppfkit.fit` with default options, without EasyTPP."""
    events, start = datasets.read_dataset(dataset, data_directory), time.process_time()
    model = ppfkit.fit(events, seed=seed, progress=False)
    seconds, (_, validation, test) = time.process_time() - start, events.split()
    horizon = HORIZON_EVENT_COUNT if dataset in PUBLISHED_ERRORS else None
    test_report = ppfkit.evaluate(model, test, horizon_events=horizon, seed=seed, progress=False)
    validation_report = ppfkit.evaluate(model, validation, forecasts=False, progress=False)
    return {
        "validation": {"ll": validation_report["ll"]},
        "test": test_report | {"accuracy": test_report["accuracy_given_time"]},
        "curve": [[validation_report["ll"], seconds]],
    }


def _get_reports(dataset: str, model_name: str, options: argparse.Namespace) -> list[Report]:
    """Return a report for each seed, training only the runs that are not cached."""
    train = (
        partial(_train_with_ppfkit, options.data, dataset)
        if model_name == PPFKIT_FIT
        else partial(_train_with_easytpp, options.data, dataset, model_name)
    )
    label = _format_label(dataset, model_name)
    return [
        _load_or_run(options.runs / f"{dataset}-{label}-{seed}.json", partial(train, seed))
        for seed in range(options.slow_seeds if model_name in SLOW_BASELINES else SEED_COUNT)
    ]


def _format_mean_and_std(values: list[float], format_spec: str = ".3f") -> str:
    std = f" ± {statistics.stdev(values):{format_spec}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{format_spec}}{std}"


def _build_metric_rows(dataset: str, reports_by_model: dict[str, list[Report]]) -> list[list[Any]]:
    def get_values(model_name: str, metric: str) -> list[float]:
        return [report["test"][metric] for report in reports_by_model[model_name]]

    best_means = {
        metric: select_best(statistics.mean(get_values(name, metric)) for name in reports_by_model)
        for metric, select_best in (("ll", max), ("rmse", min), ("accuracy", max))
    }

    def format_cell(model_name: str, metric: str) -> str:
        values = get_values(model_name, metric)
        text = _format_mean_and_std(values, ".3f" if metric == "ll" else ".4f")
        return f"**{text}**" if statistics.mean(values) == best_means[metric] else text

    return [
        [
            dataset,
            _format_label(dataset, model_name),
            len(reports),
            _format_mean_and_std([report["validation"]["ll"] for report in reports]),
            *(format_cell(model_name, metric) for metric in best_means),
            format_number(statistics.mean(report["curve"][-1][1] for report in reports)),
        ]
        for model_name, reports in reports_by_model.items()
    ]


def _build_time_to_target_row(dataset: str, reports_by_model: dict[str, list[Report]]) -> list[str]:
    """Compare the CPU seconds to reach S2P2's validation log-likelihood.

    The target is the higher of S2P2's final evaluation and the runner's best value for it.
    """
    baseline_reports = reports_by_model["S2P2"]
    target = statistics.mean(
        max(report["validation"]["ll"], max(report["curve"])[0]) for report in baseline_reports
    )
    baseline_seconds = statistics.mean(max(report["curve"])[1] for report in baseline_reports)
    durations = [
        next((seconds for value, seconds in report["curve"] if value >= target), None)
        for report in reports_by_model["PPF"]
    ]
    cells = ("not reached" if seconds is None else format_number(seconds) for seconds in durations)
    speedup = ""
    if None not in durations:
        speedup = format_speedup(baseline_seconds / max(filter(None, durations)))
    return [dataset, f"{target:.3f}", format_number(baseline_seconds), ", ".join(cells), speedup]


def main(options: argparse.Namespace) -> None:
    cli.require_packages("easy_tpp")
    cli.require_files(options.data, *MARK_COUNTS)
    torch.set_num_threads(1)
    results: dict[str, dict[str, list[Report]]] = {dataset: {} for dataset in MARK_COUNTS}
    for model_name in PPFKIT_FIT, "PPF", *([] if options.ours else BASELINES):
        for dataset in results:
            results[dataset][model_name] = _get_reports(dataset, model_name, options)
    multistep_rows = [
        [
            dataset,
            metric,
            _format_mean_and_std([run["test"][metric] for run in results[dataset][PPFKIT_FIT]]),
            published_error,
        ]
        for dataset, errors in PUBLISHED_ERRORS.items()
        for metric, published_error in errors.items()
    ]
    sections = [
        "[Results](../../docs/results.md#beside-the-fields-models) gives the method. The best of "
        "each test column is in bold, and ± is the standard deviation over seeds.",
        format_table(
            ["Data", "Model", "Seeds", "Validation", "Test", "RMSE", "Accuracy", "CPU seconds"],
            [row for result in results.items() for row in _build_metric_rows(*result)],
        ),
        f"## The next {HORIZON_EVENT_COUNT} events, by `ppfkit.fit`",
        format_table(["Data", "Error", "ppfkit", "Best published"], multistep_rows),
    ]
    if not options.ours:
        sections += [
            "## CPU seconds to reach S2P2's best validation log-likelihood",
            format_table(
                ["Data", "Log-likelihood", "S2P2", "PPF, for each seed", "Speedup, slowest seed"],
                [_build_time_to_target_row(*result) for result in results.items()],
            ),
        ]
    title = "Comparison with EasyTPP's models"
    publish_page("easytpp", title, sections, ["easy_tpp"], options.ours)


if __name__ == "__main__":
    parser = cli.build_resumable_parser(__doc__, "easytpp")
    parser.add_argument("--slow-seeds", type=int, default=1, help="the seed count of S2P2 and NHP")
    parser.add_argument("--ours", action="store_true", help="run only ppfkit, and write no page")
    main(parser.parse_args())

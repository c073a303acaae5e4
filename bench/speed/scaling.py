"""Time every public call and command on edge-case data, at a tiny, a typical and a tenfold size."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

import ppfkit
from bench.common import cli
from bench.common.custom_fields import GatedMlp
from bench.common.fields import make_scaled_flow
from bench.common.processes import create_worker, get_peak_memory_mb
from bench.common.reporting import format_duration, format_table, publish_page
from bench.common.synthetic_distributions import is_in_office_hours
from bench.common.timing import measure_medians
from ppfkit import plots

UNEVEN_LENGTHS = "very uneven lengths"
MANY_MARKS = "5,000 marks"
SINGLE_SEQUENCE = "one sequence"
WIDE_GAP_RANGE = "gaps over 12 orders of magnitude"
DATED_TICKETS = "dated tickets, with a clock and a cure fraction"
# The scenario, the model's name with an optional encoder, and the typical event count.
MODEL_CASES = (
    (UNEVEN_LENGTHS, "ppf", 30_000),
    (MANY_MARKS, "ppf", 6000),
    (SINGLE_SEQUENCE, "ppf", 70_000),
    (WIDE_GAP_RANGE, "ppf", 30_000),
    (DATED_TICKETS, "ppf", 30_000),
    (SINGLE_SEQUENCE, "ppf transformer", 7000),
    (DATED_TICKETS, "ppf-d gru", 30_000),
    (UNEVEN_LENGTHS, "ppf-p", 700),
    (WIDE_GAP_RANGE, "app-lstm", 30_000),
)
TINY_SIZE = 300
# With 5,000 marks, `predict` raises an error above about twice this many sequences.
MAX_PREDICTED_SEQUENCES = 100
Row = dict[str, str]
Workloads = dict[str, Callable[[], Any]]


def _generate_columns(scenario: str, event_count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    ids = np.arange(event_count) // 20
    if scenario == UNEVEN_LENGTHS:
        ids = np.sort(rng.zipf(1.3, event_count) % (event_count // 5))
    times = rng.exponential(size=event_count).cumsum()
    if scenario == WIDE_GAP_RANGE:
        times = (10 ** rng.uniform(-6, 6, event_count)).reshape(-1, 20).cumsum(1).ravel()
    if scenario == DATED_TICKETS:
        ids = (rng.random(event_count) < 1 / 6).cumsum()
        minutes = rng.integers(1, 600, event_count).cumsum()
        minutes -= minutes[np.searchsorted(ids, ids)]  # office minutes since the ticket's start
        days = np.arange(0, 400, 1 / 1440)
        office_days = days[is_in_office_hours(days)]
        start_minutes = rng.integers(len(office_days) // 2, size=event_count)[ids]
        event_days = office_days[minutes + start_minutes]
        times = np.datetime64("2024-01-01", "us") + (event_days * 86400).astype("m8[s]")
    marks = rng.permutation(event_count) % (5000 if scenario == MANY_MARKS else 3)
    return {"id": ids * (scenario != SINGLE_SEQUENCE), "time": times, "mark": marks}


def _measure_model_calls(scenario: str, model_label: str, event_count: int) -> Row:
    row = {"Data": scenario, "Model": f"`{model_label}`", "Events": f"{event_count:,}"}

    def time_call(label: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start, result = time.perf_counter(), function(*arguments, **options)
        row[label] = format_duration(time.perf_counter() - start)
        return result

    # An untimed fit loads the libraries.
    warmup_events = ppfkit.read_events(_generate_columns(SINGLE_SEQUENCE, TINY_SIZE))
    ppfkit.fit(warmup_events, epochs=1, progress=False)
    time_quiet_call = partial(time_call, progress=False)
    events = time_call("read", ppfkit.read_events, _generate_columns(scenario, event_count))
    test = time_call("split", events.split)[2]
    name, encoder, *_ = *model_label.split(), "lstm"
    model = time_quiet_call("fit, one epoch", ppfkit.fit, events, name, epochs=1, encoder=encoder)
    time_quiet_call("evaluate", ppfkit.evaluate, model, test)
    time_quiet_call(
        "next 3", ppfkit.evaluate, model, events, samples=1, forecasts=False, horizon_events=3
    )
    sequence_limit = MAX_PREDICTED_SEQUENCES if scenario == MANY_MARKS else None
    time_quiet_call("predict", ppfkit.predict, model, test[:sequence_limit])
    time_quiet_call("score", ppfkit.score, model, test)
    time_call("forecast", ppfkit.forecast, model, test)
    time_quiet_call("sample_futures", ppfkit.sample_futures, model, test, n_events=5)
    with tempfile.TemporaryDirectory() as directory:
        time_call("save", ppfkit.save, model, directory)
        time_call("load", ppfkit.load, directory)
        time_call("plots", plots.save_all, model, test, directory)
    return row | {"peak memory": f"{get_peak_memory_mb():,.0f} MB"}


def _measure_commands(event_count: int) -> Row:
    row = {"Events": f"{event_count:,}"}
    command_lines = (
        "info",
        f"simulate hawkes --sequences {event_count // 20} --events 20 --out simulated.csv",
        "inspect log.csv",
        "fit log.csv --epochs 1 --out model",
        *(f"{command} model log.csv" for command in ("evaluate", "score", "forecast")),
    )
    with tempfile.TemporaryDirectory() as directory:
        log = pl.DataFrame(_generate_columns(UNEVEN_LENGTHS, event_count))
        log.write_csv(Path(directory, "log.csv"))
        for arguments in map(str.split, command_lines):
            start, command = time.perf_counter(), [sys.executable, "-m", "ppfkit", *arguments]
            subprocess.run(command, cwd=directory, capture_output=True, check=True)
            row[f"`{arguments[0]}`"] = format_duration(time.perf_counter() - start)
    return row


def _build_flow_workloads(point_count: int) -> Workloads:
    flow, conditional_flow = make_scaled_flow(3), make_scaled_flow(3, context=8)
    x, context = torch.empty(point_count).cauchy_(), torch.randn(point_count, 8)
    index, custom_flow = torch.randint(12, (point_count,)), ppfkit.CNF(field=GatedMlp())

    def differentiate_twice() -> None:
        points = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(flow(points)[1].sum(), points, create_graph=True)
        slope.square().sum().backward()

    return {
        "`CNF`, with gradient": lambda: torch.add(*flow(x)).sum().backward(),
        "`inverse`": lambda: flow.inverse(x),
        "`solve`": lambda: flow.solve(x),
        "`transform`": lambda: flow.transform()(x),
        "`CNF(context=8)`, with gradient": lambda: (
            torch.add(*conditional_flow(x, context)).sum().backward()
        ),
        "The same, with `index=` to 12 rows": lambda: (
            torch.add(*conditional_flow(x, context[:12], index=index)).sum().backward()
        ),
        "`CNF(field=)`, with gradient": lambda: torch.add(*custom_flow(x)).sum().backward(),
        "The gradient of a derivative": differentiate_twice,
    }


def _build_head_workloads(gap_count: int, **options: Any) -> Workloads:
    head = ppfkit.FlowHead(16, 4, **options)
    gaps = 10 ** torch.empty(gap_count).double().uniform_(-6, 6)
    last_event_times = 7 * torch.rand(gap_count).double()
    calibrate = partial(head.calibrate, gaps, at=last_event_times if options else None)
    head.flow = make_scaled_flow(2)
    calibrate()
    next_gap = head.requires_grad_(False)(torch.randn(gap_count, 16), last_event_times)
    methods = "log_prob", "cdf", "log_survival_function", "log_hazard"
    return {f"`{name}`": partial(getattr(next_gap, name), gaps) for name in methods} | {
        "`log_interval_prob`": partial(next_gap.log_interval_prob, gaps, gaps * 1.001),
        "`icdf`": partial(next_gap.icdf, 0.9),
        "`icdf(after=)`": partial(next_gap.icdf, 0.9, gaps),
        "`sample`": next_gap.sample,
        "`sample(after=)`": partial(next_gap.sample, after=gaps),
        "`rsample`": next_gap.rsample,
        "`mean`": lambda: next_gap.finite.mean,
        "`restricted_mean`": partial(next_gap.restricted_mean, gaps),
        "`mode`": lambda: next_gap.mode,
        "`calibrate`": calibrate,
    }


def _build_simulator_workloads(event_count: int) -> Workloads:
    rng = np.random.default_rng(0)
    hawkes = ppfkit.Hawkes(0.01, rng.random((20, 20)) / 11, rng.uniform(1, 2, (20, 1)))
    poisson = ppfkit.Poisson(lambda t: 1 + np.sin(t), bound=2)
    events = hawkes.sample(1, event_count, seed=0)
    methods = "log_likelihood", "intensity", "compensator"
    return {
        "`Hawkes.sample`, 20 dimensions": partial(hawkes.sample, 1, event_count, seed=0),
        **{f"`Hawkes.{name}`": partial(getattr(hawkes, name), events) for name in methods},
        "`Poisson(function).sample`": partial(poisson.sample, event_count // 20, 20, seed=0),
        "`paper_dataset`, switching": partial(ppfkit.paper_dataset, "switching", event_count // 15),
    }


def _measure_by_size(
    build_workloads: Callable[[int], Workloads], sizes: Iterable[int]
) -> list[Row]:
    medians = {size: measure_medians(build_workloads(size), 3, 0.01) for size in sizes}
    return [
        {"Call": label} | {f"{size:,}": format_duration(medians[size][label]) for size in medians}
        for label in medians[TINY_SIZE]
    ]


def _format_rows(rows: list[Row]) -> str:
    return format_table(list(rows[0]), [list(row.values()) for row in rows])


def main(quick: bool) -> None:
    def get_sizes(typical_size: int) -> tuple[int, ...]:
        return (TINY_SIZE,) if quick else (TINY_SIZE, typical_size, 10 * typical_size)

    model_rows = []
    for scenario, model_label, typical_size in MODEL_CASES:
        for event_count in get_sizes(typical_size):
            with create_worker() as worker:
                job = worker.submit(_measure_model_calls, scenario, model_label, event_count)
                model_rows.append(job.result())
    point_counts = get_sizes(2500)
    build_full_head_workloads = partial(_build_head_workloads, period=7.0, never=True)
    sections = [
        "## Models",
        "One run each, in a separate process. Calls after `fit` take the test split, except "
        "*next 3*, which is `evaluate` on all the data with `horizon_events=3`. With "
        f"5,000 marks, `predict` takes at most {MAX_PREDICTED_SEQUENCES} sequences.",
        _format_rows(model_rows),
        "## Commands",
        "One run each on a CSV file of very uneven lengths, including Python's startup. `fit` runs "
        "one epoch and draws its plots. The commands after it take the whole file.",
        _format_rows([_measure_commands(event_count) for event_count in get_sizes(30_000)]),
        "## The flow and its head, by point count",
        "A rough flow on Cauchy inputs; a head of four components on gaps over 12 orders of "
        "magnitude.",
        _format_rows(
            _measure_by_size(_build_flow_workloads, point_counts)
            + _measure_by_size(_build_head_workloads, point_counts)
        ),
        "The same head with a clock and a cure fraction.",
        _format_rows(_measure_by_size(build_full_head_workloads, point_counts)),
        "## Simulators, by event count",
        _format_rows(_measure_by_size(_build_simulator_workloads, get_sizes(70_000))),
    ]
    publish_page("scaling", "Scaling on edge-case data", sections, [], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

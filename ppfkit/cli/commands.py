"""One `run_<command>` function per command.

Heavy modules are imported inside the functions that need them: torch alone takes a second to load.
"""

import importlib.metadata
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ppfkit
from ppfkit.data.events import Events
from ppfkit.data.reader_options import READER_OPTION_TYPES, get_default_options
from ppfkit.data.splits import SPLITS
from ppfkit.data.units import convert_duration, parse_duration

from .arguments import BUILT_IN_DATASETS
from .printing import format_fields, format_json, format_metrics

if TYPE_CHECKING:
    import polars as pl

    from ppfkit.models.base import Model

_FIT_REPORT_SAMPLE_COUNT = 50  # The paper's 1,500 samples would take longer than the training.
_FIT_OPTIONS = (
    "seed", "epochs", "out", "overwrite", "batch_size", "learning_rate", "period", "encoder",
)  # fmt: skip


def _print_report(
    options: Namespace, report: dict[str, Any], format_text: Callable[..., str] = format_fields
) -> None:
    print(format_json(report) if options.json else format_text(report))


def _select_options(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the named options that are not None, as keyword arguments."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _read_events(options: Namespace, default_options: dict[str, Any] | None = None) -> Events:
    reader_options = _select_options(options, READER_OPTION_TYPES)
    if options.until is None:
        return _read_source(options, reader_options, default_options)
    # The filter comes after the cutoff, so that later events do not select the sequences.
    min_length = reader_options.pop("min_length", 0)
    events = _read_source(options, reader_options, default_options)
    events = events.until(options.until)
    if not len(events):
        raise ValueError(f"no sequence of {options.data} had started by --until {options.until}")
    return events[events.lengths >= min_length] if min_length else events


def _read_source(
    options: Namespace, reader_options: dict[str, Any], default_options: dict[str, Any] | None
) -> Events:
    if options.data in BUILT_IN_DATASETS and not Path(options.data).is_file():
        if reader_options:
            raise ValueError(
                f"{options.data} is a built-in data set, so the reader options "
                f"{list(reader_options)} do not apply"
            )
        return ppfkit.paper_dataset(options.data)
    if not Path(options.data).exists():
        raise FileNotFoundError(
            f"{options.data} is not a file, a directory or one of {', '.join(BUILT_IN_DATASETS)}"
        )
    return ppfkit.read_events(options.data, **((default_options or {}) | reader_options))


def _load_model_and_events(options: Namespace) -> tuple["Model", Events]:
    from ppfkit.models.inputs.preprocessing import convert_time_unit
    from ppfkit.utils.devices import resolve_device

    model = ppfkit.load(options.directory, resolve_device(options.device))
    # With a saved model, --resolution applies to the model instead of the reader.
    resolution, options.resolution = options.resolution, None
    events = _read_events(options, get_default_options(model.reading))
    if events.origin and not options.time_unit:  # Durations without a unit are then in the model's.
        events = convert_time_unit(events, model.time_unit, model.has_datetimes)
    if resolution is not None:
        unit = events.time_unit or model.time_unit
        step = convert_duration(parse_duration(resolution, unit), unit, model.time_unit or unit)
        model.resolution = step or None
        # Otherwise a coarser grid in the file would override the option.
        events = events.replace(stated_resolution=0.0)
    return model, events


def _validate_output_path(options: Namespace) -> None:
    if options.out and Path(options.out).exists() and not options.overwrite:
        raise FileExistsError(f"{options.out} exists; pass --overwrite to replace it")


def _output_table(options: Namespace, table: "pl.DataFrame") -> None:
    from ppfkit.data.io.write import escape_formulas, write_table

    if options.out:
        write_table(table, options.out)
        _print_report(options, {"rows": len(table), "saved": options.out})
    elif options.json:
        print(format_json({"rows": table.to_dicts()}))
    else:
        sys.stdout.write(escape_formulas(table).write_csv())


def run_fit(options: Namespace) -> None:
    import torch.distributed

    from ppfkit.flow.backends.diagnostics import describe_device
    from ppfkit.utils.devices import resolve_device

    if options.period is not None and options.model != "ppf":
        raise ValueError(
            f"--period requires --model ppf: {options.model} follows the paper and has no clock "
            "(periodic time warp)"
        )
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1  # set by torchrun
    device, events = resolve_device(options.device), _read_events(options)
    if is_distributed:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = ppfkit.fit(
        events,
        options.model,
        device=device,
        **_select_options(options, _FIT_OPTIONS),
    )
    if is_distributed:
        rank = torch.distributed.get_rank()
        torch.distributed.destroy_process_group()
        if rank != 0:
            return
    _, validation, test = model.split(events)
    split, held_out = ("test", test) if len(test.scored) else ("validation", validation)
    report = ppfkit.evaluate(model, held_out, samples=_FIT_REPORT_SAMPLE_COUNT, forecasts=False)
    report |= {"part": split, "epochs": len(model.curve), "ablations": model.ablations}
    if (local_time := getattr(model, "local_time", None)) is not None:
        report["timezone"] = local_time.timezone
    if getattr(model.head, "flow", None) is not None:
        backend = describe_device(device)["backend"]
        report["solver"] = f"{backend} backend, with panel interpolation where it is faster"
    if options.out:
        from ppfkit import plots

        plots.save_all(model, held_out, options.out)
        report["saved"] = options.out
    _print_report(options, report, format_metrics)


def run_evaluate(options: Namespace) -> None:
    model, events = _load_model_and_events(options)
    split = options.part or ("test" if events.specifies_test_split else "all")
    if split != "all":
        events = model.split(events)[SPLITS.index(split)]
        if not len(events.scored):
            raise ValueError(
                f"no scored event belongs to the model's {split} split. Pass `--part all` to "
                f"evaluate all of {options.data}."
            )
    keywords = _select_options(options, ("samples", "seed", "horizon_events"))
    report = ppfkit.evaluate(model, events, **keywords)
    _print_report(options, report | {"part": split}, format_metrics)


def run_forecast(options: Namespace) -> None:
    import polars as pl

    from ppfkit.data.io.write import build_event_table

    _validate_output_path(options)
    if options.futures is None and (options.counts or options.events is not None):
        raise ValueError("--counts and --events require --futures")
    model, events = _load_model_and_events(options)
    keywords = _select_options(options, ("now", "horizon", "seed"))
    if options.futures is None:
        table = ppfkit.forecast(model, events, quantiles=options.quantiles, **keywords)
        _output_table(options, table)
        return
    trajectories = ppfkit.sample_futures(
        model, events, options.futures, n_events=options.events, **keywords
    )
    if options.counts:
        trajectory_indices = pl.int_range(pl.len()) % options.futures
        table = pl.DataFrame({"id": trajectories.ids, "count": trajectories.lengths})
    else:
        trajectory_indices = pl.lit(trajectories.sequence_indices % options.futures)
        table = build_event_table(trajectories)
    _output_table(options, table.insert_column(1, trajectory_indices.alias("future")))


def run_score(options: Namespace) -> None:
    _validate_output_path(options)
    model, events = _load_model_and_events(options)
    table = ppfkit.score(model, events, per=options.per, samples=options.samples, seed=options.seed)
    _output_table(options, table)


def run_inspect(options: Namespace) -> None:
    from ppfkit.data.windows.boundaries import validate_events

    validate_events(events := _read_events(options))
    report = events.summary() | {"timezone": events.timezone, "columns": events.columns}
    _print_report(options, report)


def run_simulate(options: Namespace) -> None:
    from ppfkit.data.io.write import build_long_table

    _validate_output_path(options)
    has_stopping_condition = options.events is not None or options.t_end is not None
    if options.process in BUILT_IN_DATASETS:
        if has_stopping_condition:
            raise ValueError(
                f"--events and --t-end require hawkes or poisson: {options.process} has the fixed "
                "sequence length of the paper"
            )
        events = ppfkit.paper_dataset(options.process, options.sequences, options.seed)
    else:
        process = (
            ppfkit.Hawkes(options.mu, options.alpha, options.beta)
            if options.process == "hawkes"
            else ppfkit.Poisson(options.mu)
        )
        event_count = options.events if has_stopping_condition else 60
        events = process.sample(options.sequences or 1000, event_count, options.t_end, options.seed)
    _output_table(options, build_long_table(events))


def run_info(options: Namespace) -> None:
    import torch

    from ppfkit.distributions.heads import FlowHead
    from ppfkit.distributions.kernels.triton import density
    from ppfkit.flow.backends import cpp, diagnostics
    from ppfkit.utils.devices import resolve_device

    versions = {name: importlib.metadata.version(name) for name in ("ppfkit", "torch")}
    cpp_settings = {"instruction_set": cpp.instruction_set, "threads": cpp.get_thread_count()}
    device = resolve_device(None)
    distribution = FlowHead(features=1, components=8).to(device)(torch.zeros(1, device=device))
    self_checks = diagnostics.run_self_checks(device) | density.run_self_checks(distribution.base)
    report = versions | diagnostics.describe_device(device) | cpp_settings
    _print_report(options, report | {"self_check": self_checks})

"""The argument parser: the commands and their options."""

import argparse
import json

BUILT_IN_DATASETS = ("se", "ip", "ip+se", "switching")


def _add_data_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "data",
        help="a file, a directory with one file per split, or a built-in data set: "
        + ", ".join(BUILT_IN_DATASETS),
    )
    add_option = command.add_argument_group("reader options").add_argument
    for role in "id", "time", "mark", "split":
        none_hint = "" if role == "time" else ", or 'none' to use no such column"
        add_option(
            f"--{role}",
            metavar="COLUMN",
            help=f"the {role} column{none_hint} (default: detected by name)",
        )
    add_option(
        "--start",
        metavar="COLUMN|TIME",
        help="the start of the observation window, or 'none'; outlier rows before it are dropped",
    )
    add_option(
        "--end",
        metavar="COLUMN|TIME",
        help="the end of the observation window, where sequences are right-censored, or 'none' "
        "(default: the latest time)",
    )
    add_option(
        "--until",
        metavar="TIME",
        help="drop the events after this time, and end the observation window there: a backtest",
    )
    add_option(
        "--time-format",
        help="a strptime format, such as '%%d%%m%%y %%H%%M', for dates that are not detected",
    )
    add_option(
        "--timezone",
        metavar="ZONE",
        help="the zone whose local time the clock follows, such as Europe/Berlin; times with no "
        "offset are local to it (default: the column's zone, or that of its UTC offsets)",
    )
    add_option(
        "--duplicates",
        choices=("keep", "drop"),
        help="whether rows that are equal in every column are separate events (default: they are, "
        "but a run of repeated rows is an error)",
    )
    add_option("--encoding", help="the encoding of a text file, such as cp1252 (default: UTF-8)")
    add_option(
        "--time-unit", help="the unit to measure dates in, such as hours, or that of numeric times"
    )
    add_option("--resolution", help="the step to which times are rounded, such as 1/12 or 1d")
    add_option("--min-length", type=int, metavar="N", help="drop sequences with under N events")
    add_option(
        "--day-first", action="store_const", const=True, help="parse 01/02/2024 as 1 February"
    )
    add_option(
        "--month-first",
        action="store_const",
        const=False,
        dest="day_first",
        help="parse 01/02/2024 as 2 January",
    )


def _add_output_arguments(
    command: argparse.ArgumentParser, description: str, required: bool = False
) -> None:
    command.add_argument("--out", required=required, help=description)
    command.add_argument("--overwrite", action="store_true", help="replace an existing --out")


def _add_fit_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--model",
        default="ppf",
        choices=("ppf", "ppf-d", "ppf-p", "app-lstm", "app-vae"),
        help="default: ppf",
    )
    command.add_argument("--encoder", choices=("lstm", "gru", "transformer"), help="default: lstm")
    command.add_argument(
        "--period",
        help="the period to test for a clock (periodic time warp), such as 24 or 1d, or 'none' "
        "(default: a week, for dates)",
    )
    command.add_argument(
        "--epochs", type=int, help="the maximum number of epochs (default: until early stopping)"
    )
    command.add_argument("--batch-size", type=int, help="sequences per batch (default: up to 64)")
    command.add_argument("--learning-rate", type=float, help="default: 0.005")
    _add_output_arguments(
        command, "the output directory for the model and plots; an interrupted run resumes from it"
    )


def _add_evaluate_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--part",
        choices=("train", "validation", "test", "all"),
        help="the split to evaluate, as assigned by fit (default: test if the data has a test "
        "split, and otherwise all)",
    )
    command.add_argument(
        "--horizon-events",
        type=int,
        metavar="N",
        help="also hold out each sequence's last N events, and report multi-step forecast errors",
    )


def _add_forecast_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--now",
        help="the time or date up to which no further event has occurred (default: the end of the "
        "observation window, or else the last event)",
    )
    command.add_argument("--horizon", help="a duration after --now, such as 2.5 or 7d")
    command.add_argument(
        "--quantiles",
        type=float,
        nargs="+",
        default=[0.05, 0.5, 0.95],
        help="quantiles of the next event's time (default: 0.05 0.5 0.95)",
    )
    command.add_argument(
        "--futures",
        type=int,
        metavar="N",
        help="instead sample N trajectories (futures) per sequence",
    )
    command.add_argument(
        "--events", type=int, metavar="N", help="the maximum number of events in a trajectory"
    )
    command.add_argument(
        "--counts", action="store_true", help="output only each trajectory's event count"
    )


def _add_simulate_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("process", choices=(*BUILT_IN_DATASETS, "hawkes", "poisson"))
    command.add_argument(
        "--sequences", type=int, help="the number of sequences (default: as in the paper, or 1000)"
    )
    command.add_argument("--events", type=int, help="stop each sequence after this many events")
    command.add_argument("--t-end", type=float, help="stop each sequence at this time")
    for name, description, default in (
        ("mu", "the baseline intensity", 1.0),
        ("alpha", "the Hawkes excitation", 0.8),
        ("beta", "the Hawkes decay rate", 1.0),
    ):
        command.add_argument(
            f"--{name}",
            type=json.loads,
            default=default,
            help=f"{description}: a number or a JSON list (default: {default})",
        )
    command.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    _add_output_arguments(command, "a CSV or Parquet file", required=True)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ppfkit", description="Models of the time between events.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, loads_model: bool = False, reads_data: bool = True
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        if loads_model:
            command.add_argument("directory", help="a model directory written by `fit --out`")
        if reads_data:
            _add_data_arguments(command)
        if loads_model or name == "fit":
            command.add_argument(
                "--device", help="such as cpu or cuda (default: a GPU if one is available)"
            )
            command.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        return command

    _add_fit_arguments(add_command("fit", "train a model, and evaluate it on the test split"))

    evaluate = add_command("evaluate", "report a model's metrics and calibration", loads_model=True)
    _add_evaluate_arguments(evaluate)

    forecast = add_command("forecast", "predict each sequence's next event", loads_model=True)
    _add_forecast_arguments(forecast)

    score = add_command(
        "score", "rank sequences or events, the most anomalous first", loads_model=True
    )
    score.add_argument(
        "--per", choices=("sequence", "event"), default="sequence", help="default: sequence"
    )
    for command in evaluate, score:
        command.add_argument(
            "--samples", type=int, default=1500, help="random samples per event (default: 1500)"
        )
    for command in forecast, score:
        _add_output_arguments(command, "a CSV or Parquet file (default: CSV on standard output)")

    add_command("inspect", "summarize a data set")
    _add_simulate_arguments(
        add_command("simulate", "write simulated events to a file", reads_data=False)
    )
    add_command(
        "info", "run the self-checks, and print the backend and thread count", reads_data=False
    )
    return parser

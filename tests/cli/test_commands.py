"""Each command, from its arguments to its output and exit code."""

import io
import json
import re
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import ppfkit
from ppfkit.cli import main
from ppfkit.cli.arguments import build_parser
from ppfkit.models.serialization.config import MODELS


class FitPaths(NamedTuple):
    model_directory: Path
    log_file: Path


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments, exit_code=0):
        """Return stderr for a failure, and otherwise stdout, which is parsed for --json."""
        assert main(list(map(str, arguments))) == exit_code
        captured = capsys.readouterr()
        if exit_code:
            return captured.err
        return json.loads(captured.out) if "--json" in arguments else captured.out

    return run_cli


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A synthetic log with daily resolution and many ties, and a model trained on it."""
    directory, rng = tmp_path_factory.mktemp("log"), np.random.default_rng(0)
    model_directory, log_file = directory / "model", directory / "log.csv"
    rows = [
        (
            f"shop {i}",
            f"{datetime(2024, 1, 1) + timedelta(int(day)):%d/%m/%Y}",
            ["open", "=paid"][j % 2],
        )
        for i in range(60)
        for j, day in enumerate(rng.poisson(2, 8).cumsum())
    ]
    pl.DataFrame(rows, ["who", "when", "what"], orient="row").write_csv(log_file, separator=";")
    options = ["--id", "who", "--time", "when", "--mark", "what", "--epochs", "8"]
    assert main(["fit", str(log_file), *options, "--out", str(model_directory)]) == 0
    return FitPaths(model_directory, log_file)


def test_parser_does_not_import_torch_and_accepts_every_model():
    code = "import sys, ppfkit.cli; ppfkit.cli.build_parser(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(build_parser().parse_args(["fit", "se", "--model", name]) for name in MODELS)


def test_info_reports_the_backend(run_cli):
    assert {"backend", "instruction_set", "threads"} <= run_cli("info", "--json").keys()


def test_fit_on_a_built_in_dataset_reports_the_oracle(run_cli):
    report = run_cli("fit", "switching", "--model", "ppf-p", "--epochs", 1, "--json")
    assert {"ll", "ll_time", "ll_mark", "ll_stderr", "oracle_ll"} <= report.keys()
    assert (report["n_scored"], report["iwae_samples"]) == (3000, 50)
    assert report["ll"] < report["oracle_ll"]


def test_simulate_output_is_readable_by_inspect_and_fit(run_cli, tmp_path):
    path = tmp_path / "events.csv"
    parameters = "--mu", "[1, 2]", "--alpha", "[[0, 0.3], [0.2, 0]]"
    run_cli("simulate", "hawkes", *parameters, "--t-end", 3, "--sequences", 30, "--out", path)
    summary = run_cli("inspect", path, "--json")
    expected = {"n_sequences": 30, "n_marks": 2, "n_ties": 0, "resolution": None, "ends_known": 30}
    assert {key: summary[key] for key in expected} == expected
    assert "censored intervals scored   all" in run_cli("fit", path, "--epochs", 1)
    assert "--overwrite" in run_cli("simulate", "se", "--out", path, exit_code=1)


def test_fit_saves_plots_and_does_not_overwrite_by_default(run_cli, paths):
    plot_names = {path.stem for path in paths.model_directory.glob("*.png")}
    assert plot_names == {"learning_curve", "gap_histogram", "qq", "intensity"}
    error = run_cli("fit", "switching", "--out", paths.model_directory, exit_code=1)
    assert "already holds a model" in error


def test_evaluate_reuses_the_saved_column_names(run_cli, paths):
    report = run_cli("evaluate", *paths, "--part", "test", "--json")
    expected = {"resolution": 1, "time_unit": "days", "n_scored": 91, "accuracy": 1}
    assert {key: report[key] for key in expected} == expected
    assert 0.8 < report["coverage_90"] < 1 and report["ll"] < 0
    assert "time-rescaling" in run_cli("evaluate", *paths)


def test_forecast_uses_the_ids_labels_and_dates_of_the_data(run_cli, paths):
    output = run_cli("forecast", *paths, "--now", "2024-02-01", "--horizon", "1w")
    table = pl.read_csv(io.StringIO(output), try_parse_dates=True)
    assert table["id"][0] == "shop 0" and {"p_mark_open", "p_mark_=paid"} <= set(table.columns)
    assert table["time_q5"].min() >= datetime(2024, 2, 2)
    assert (table["time_q5"] <= table["time_q95"]).all()
    assert table["p_within_horizon"].is_between(0, 1).all()
    rows = run_cli("forecast", *paths, "--futures", 2, "--events", 3, "--json")["rows"]
    assert len(rows) == 360 and [row["future"] for row in rows[:6]] == [0, 0, 0, 1, 1, 1]
    output = run_cli("forecast", *paths, "--futures", 20, "--horizon", 20, "--counts")
    counts = pl.read_csv(io.StringIO(output))
    assert len(counts) == 1200 and 6 < counts["count"].mean() < 14


def test_durations_are_in_the_requested_time_unit(run_cli, paths):
    output_for_hours = run_cli("forecast", *paths, "--time-unit", "h", "--horizon", 48)
    output_for_days = run_cli("forecast", *paths, "--horizon", 2)
    assert output_for_hours == output_for_days
    report = run_cli("evaluate", *paths, "--time-unit", "h", "--resolution", 48, "--json")
    assert report["resolution"] == 2


def test_new_data_must_have_the_time_type_of_the_training_data(run_cli, paths, tmp_path):
    path, numeric_model = tmp_path / "new.csv", tmp_path / "model"
    path.write_text("who,when,what\na,1,open\na,5,open\n")
    assert "trained on datetimes" in run_cli("forecast", paths.model_directory, path, exit_code=1)
    run_cli("simulate", "poisson", "--sequences", 20, "--events", 3, "--out", path, "--overwrite")
    run_cli("fit", path, "--epochs", 1, "--out", numeric_model)
    path.write_text("id,time\n1,0.5\n2,0.7\n3,0.1\n")
    assert len(run_cli("forecast", numeric_model, path, "--json")["rows"]) == 3
    path.write_text("id,time\n1,2024-01-01\n")
    assert "trained on numeric times" in run_cli("forecast", numeric_model, path, exit_code=1)


def test_score_ranks_an_anomaly_first(run_cli, paths, tmp_path):
    path = tmp_path / "new.csv"
    path.write_text(paths.log_file.read_text() + "odd;01/01/2024;open\nodd;25/12/2024;=paid\n")
    assert run_cli("score", paths.model_directory, path, "--json")["rows"][0]["id"] == "odd"
    first_row = run_cli("score", paths.model_directory, path, "--per", "event").split()[1]
    assert first_row.startswith("odd,2024-12-25T00:00:00.000000,'=paid")


def test_errors_are_one_line(run_cli, paths):
    assert run_cli("inspect", "missing.csv", exit_code=1) == (
        "ppfkit: error: missing.csv is not a file, a directory or one of se, ip, ip+se, switching\n"
    )
    assert "holds no saved model" in run_cli("evaluate", "missing", paths.log_file, exit_code=1)
    assert "no device cuda:99" in run_cli("fit", "switching", "--device", "cuda:99", exit_code=1)


@pytest.mark.parametrize(("last_label", "scored_count"), [("test", 30), ("validation", 50)])
def test_fit_and_evaluate_follow_a_split_in_time(run_cli, tmp_path, last_label, scored_count):
    times = np.random.default_rng(0).exponential(size=150).cumsum()
    labels = np.repeat(["train", "validation", last_label], [100, 20, 30])
    pl.DataFrame({"time": times, "split": labels}).write_csv(log_file := tmp_path / "log.csv")
    report = run_cli("fit", log_file, "--epochs", 1, "--out", tmp_path, "--json")
    assert (report["part"], report["n_scored"]) == (last_label, scored_count)
    report = run_cli("evaluate", tmp_path, log_file, "--json")
    expected = ("test", 0) if last_label == "test" else ("all", 149)
    assert (report["part"], report["n_trained_on"]) == expected


def test_until_gives_the_results_of_a_log_exported_then(run_cli, paths, tmp_path):
    table = pl.read_csv(paths.log_file, separator=";")
    is_observed = pl.col("when").str.to_date("%d/%m/%Y") <= datetime(2024, 1, 13)
    table.filter(is_observed).write_csv(exported_file := tmp_path / "exported.csv")
    # --min-length must count only the events up to the cutoff.
    command = "forecast", paths.model_directory, "--horizon", "3d", "--min-length", 6
    actual = run_cli(*command, paths.log_file, "--until", "2024-01-13")
    assert actual == run_cli(*command, exported_file, "--end", "2024-01-13")
    assert 10 < actual.count("\n") < 60


def test_errors_about_later_events_suggest_until(run_cli, paths):
    command = "forecast", paths.model_directory, paths.log_file
    for option in "--now", "--end":
        assert "--until" in run_cli(*command, option, "2024-01-13", exit_code=1)
    assert "no sequence" in run_cli(*command, "--until", "2023-01-13", exit_code=1)
    assert "the cutoff must be a date" in run_cli(*command, "--until", "5", exit_code=1)


def test_fit_reports_on_validation_if_the_split_column_has_no_test_rows(run_cli, tmp_path):
    ids, times = np.arange(200) // 5, np.random.default_rng(0).exponential(size=200)
    labels = np.where(ids < 30, "train", "validation")
    pl.DataFrame({"id": ids, "time": times, "split": labels}).write_csv(path := tmp_path / "a.csv")
    report = run_cli("fit", path, "--epochs", 1, "--json")
    assert (report["part"], report["n_sequences"]) == ("validation", 10)


def test_fit_reports_the_ablations(run_cli, paths, monkeypatch):
    model = ppfkit.load(paths.model_directory)
    monkeypatch.setattr(ppfkit, "fit", lambda *_, **__: model)
    command = "fit", paths.log_file, "--id", "who", "--time", "when", "--mark", "what"
    model.head.zero_history_weights()
    model.calendar_level = model.calendar_level._replace(has_fixed_age=True)
    assert run_cli(*command, "--json")["ablations"] == ["history", "age"]
    assert re.search(r"\(ablations\) +history, age\n", run_cli(*command))
    model.head.reset_history_weights()
    model.calendar_level = None
    assert re.search(r"\(ablations\) +none\n", run_cli(*command))

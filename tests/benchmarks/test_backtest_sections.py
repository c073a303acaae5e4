"""Every section of bench.backtest, on tiny logs and with one epoch of training."""

import argparse
import functools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import ppfkit
from bench.accuracy.backtest import __main__ as command
from bench.accuracy.backtest import heavy_tails, purchase_logs, real_logs
from bench.accuracy.backtest.runner import run_cases
from bench.common import REPOSITORY_ROOT, reporting
from bench.common.synthetic_logs import PROCESSES


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr(ppfkit, "fit", functools.partial(ppfkit.fit, epochs=1, hidden=4))
    with ThreadPoolExecutor(1) as executor:
        yield executor


def sample_dated_log(start, day_count):
    log, _ = PROCESSES["Poisson"].sample_log(60, 10, seed=0)
    offsets = (log["time"].to_numpy() / 10 * day_count * 86400).astype("timedelta64[s]")
    return log.with_columns(time=np.datetime64(start, "us") + offsets)


def write_purchase_logs(data_directory):
    log = sample_dated_log("2006-01-01", 720).with_columns(pl.col("time").dt.date())
    log.select(cust="id", date="time").write_csv(data_directory / "grocery.csv")
    (data_directory / "apparel").mkdir()
    log.select(Id="id", Date="time", Price=9.5).write_csv(
        data_directory / "apparel/transactions.csv"
    )
    return log


def assert_has_complete_table(paragraphs):
    [table] = [paragraph for paragraph in paragraphs if paragraph.startswith("|")]
    column_counts = [line.count("|") for line in table.splitlines()]
    assert len(column_counts) > 2 and len(set(column_counts)) == 1
    assert not re.search(r"\b(nan|inf)\b", table)


def test_run_cases_groups_the_seeds_of_each_case(executor):
    actual = list(run_cases(executor, pow, [(2,), (3,)], seed_count=3))
    assert actual == [((2,), (1, 2, 4)), ((3,), (1, 3, 9))]


@pytest.mark.slow
@pytest.mark.parametrize("name", command.SYNTHETIC_SECTIONS)
def test_synthetic_section_builds_a_table(name, executor):
    sequence_count = 12 if name == "long-sequences" else 100
    assert_has_complete_table(command.SYNTHETIC_SECTIONS[name](executor, sequence_count, 1))


@pytest.mark.slow
def test_purchase_outcome_counts_one_purchase_a_day_within_the_horizon(executor, tmp_path):
    log = write_purchase_logs(tmp_path)
    held_out = log.filter(pl.col("time").is_between(pl.date(2007, 1, 1), pl.date(2007, 9, 30)))
    assert held_out.is_duplicated().any()
    outcome = purchase_logs.measure_purchases("apparel", tmp_path, seed=0).outcome
    assert outcome == (0, held_out.n_unique(), held_out["id"].n_unique())
    assert_has_complete_table(purchase_logs.build_section(executor, tmp_path, seed_count=1))


@pytest.mark.slow
def test_real_log_section_builds_a_table(executor, tmp_path):
    sample_dated_log("2010-01-01", 900).write_csv(tmp_path / "helpdesk.csv")
    sample_dated_log("2020-01-25", 30).write_csv(tmp_path / "usgs_month.csv")
    assert_has_complete_table(real_logs.build_section(executor, tmp_path))


@pytest.mark.slow
def test_only_the_selected_section_runs_in_the_worker_pool(tmp_path, monkeypatch, capsys):
    build_section = functools.partial(heavy_tails.build_cure_fraction_section, log_count=1)
    monkeypatch.setitem(command.SYNTHETIC_SECTIONS, "cure-fraction", build_section)
    monkeypatch.setattr(reporting, "RESULTS_DIRECTORY", tmp_path)
    command.main(argparse.Namespace(data=tmp_path, only=["cure-fraction"], jobs=1))
    page = capsys.readouterr().out
    assert re.findall("## .*", page) == ["## Logs that get a cure fraction"]
    assert "| churn | yes | 1 of 1 |" in page
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_command_names_the_missing_data_files(tmp_path):
    arguments = sys.executable, "-m", "bench.backtest", tmp_path, "--only", "purchases"
    process = subprocess.run(arguments, cwd=REPOSITORY_ROOT, text=True, capture_output=True)
    assert process.returncode == 1
    assert "does not contain grocery.csv, apparel/transactions.csv" in process.stderr

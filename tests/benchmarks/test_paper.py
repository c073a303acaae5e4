"""The MIMIC experiment of bench.paper, tested on a synthetic admissions file."""

import argparse

import numpy as np
import pytest

from bench.accuracy import paper


@pytest.mark.slow
def test_mimic_experiment_runs_and_resumes_from_cache(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = ["ROW_ID,SUBJECT_ID,HADM_ID,ADMITTIME,DISCHTIME,ADMISSION_TYPE"]
    for patient in range(60):
        for minutes in rng.integers(10**6, size=1 + patient % 4):
            time = np.datetime64("2150-01-01T00:00:00") + np.timedelta64(int(minutes), "m")
            timestamp = str(time).replace("T", " ")
            rows.append(f"{len(rows)},{patient},{len(rows) + 900},{timestamp},{timestamp},URGENT")
    (tmp_path / "ADMISSIONS.csv").write_text("\n".join(rows))
    events = paper.load_events("mimic", tmp_path)
    assert (len(events), events.lengths.min()) == (30, 3)
    assert (events.n_marks, events.time_unit) == (0, "days")
    options = argparse.Namespace(data=tmp_path, runs=tmp_path / "runs")
    report = paper.run_experiment("mimic", "app-lstm", 0, options)
    assert -8 < report["ll"] < -5  # The gaps are about half a year.
    monkeypatch.delattr(paper, "load_events")
    assert paper.run_experiment("mimic", "app-lstm", 0, options) == report

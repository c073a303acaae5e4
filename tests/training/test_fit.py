"""Convergence, reproducibility, early stopping, resumption and distributed training in `fit`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import ppfkit
from ppfkit.models.serialization.config import MODELS
from ppfkit.training.trainer import Trainer

FIT_OPTIONS = {"hidden": 8, "progress": False}


@pytest.fixture(scope="module")
def events():
    return ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]]).sample(60, t_end=6, seed=0)


def have_equal_weights(first, second):
    return all(
        torch.equal(a.cpu(), b.cpu())
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def inject_fault(monkeypatch, epoch, cause_fault):
    """Call `cause_fault(model)` at the start of `epoch`, which counts from 1."""
    run_epoch = Trainer.run_epoch

    def run_epoch_with_fault(trainer, *args):
        if len(trainer.state.curve) + 1 == epoch:
            cause_fault(trainer.state.model)
        run_epoch(trainer, *args)

    monkeypatch.setattr(Trainer, "run_epoch", run_epoch_with_fault)


@pytest.mark.slow
def test_ppf_d_approaches_the_oracle_log_likelihood_from_below():
    events = ppfkit.paper_dataset("se", 1500)
    model = ppfkit.fit(events, "ppf-d", hidden=32, epochs=25, progress=False)
    report = ppfkit.evaluate(model, events.split()[2], forecasts=False)
    assert -3 * report["oracle_gap_stderr"] < report["oracle_gap"] < 0.015


@pytest.mark.slow
def test_integer_gaps_with_many_ties_reach_the_true_log_likelihood():
    gaps = np.random.default_rng(0).geometric(0.4, (1000, 21)) - 1
    events = ppfkit.read_events(list(gaps.cumsum(1)))
    test = events.split()[2]
    model = ppfkit.fit(events, "ppf-d", epochs=12, **FIT_OPTIONS)
    report = ppfkit.evaluate(model, test, forecasts=False)
    expected = stats.geom(0.4, loc=-1).logpmf(test.gaps[test.scored]).mean()
    assert report["resolution"] == 1 and -0.02 < report["ll"] - expected < 0.003


@pytest.mark.parametrize("model_name", MODELS)
def test_seed_determines_the_fitted_and_saved_model(events, model_name, tmp_path):
    rng_state = torch.get_rng_state()
    model, other_seed_model = (
        ppfkit.fit(events, model_name, seed=seed, epochs=2, **FIT_OPTIONS) for seed in (1, 2)
    )
    ppfkit.fit(events, model_name, seed=1, epochs=2, out=tmp_path, **FIT_OPTIONS)
    loaded = ppfkit.load(tmp_path, model.device)
    assert have_equal_weights(model, loaded) and not have_equal_weights(model, other_seed_model)
    assert ppfkit.evaluate(loaded, events, samples=3) == ppfkit.evaluate(model, events, samples=3)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.slow
def test_early_stopping_restores_the_best_weights(events):
    model = ppfkit.fit(events, "app-lstm", progress=False)
    log_likelihoods = [epoch["validation"] for epoch in model.curve]
    assert np.argmax(log_likelihoods) < len(log_likelihoods) - 1
    report = ppfkit.evaluate(model, events.split()[1], forecasts=False)
    assert report["ll"] == pytest.approx(max(log_likelihoods))


def test_diverged_run_keeps_the_best_weights(events, monkeypatch):
    expected = ppfkit.fit(events, epochs=2, **FIT_OPTIONS)
    inject_fault(monkeypatch, 3, lambda model: model.head.flow.layers[0].weight.data.fill_(np.nan))
    with pytest.warns(UserWarning, match="diverged in epoch 3.*best weights"):
        assert have_equal_weights(ppfkit.fit(events, epochs=5, **FIT_OPTIONS), expected)


def test_interrupted_run_resumes_to_the_same_weights(events, monkeypatch, tmp_path):
    expected = ppfkit.fit(events, epochs=4, **FIT_OPTIONS)
    inject_fault(monkeypatch, 3, sys.exit)
    with pytest.raises(SystemExit):
        ppfkit.fit(events, epochs=4, out=tmp_path, **FIT_OPTIONS)
    monkeypatch.undo()
    inject_fault(monkeypatch, 1, sys.exit)  # A restart from the first epoch would now fail.
    with pytest.raises(FileExistsError, match="unfinished run"):
        ppfkit.fit(events, seed=1, out=tmp_path, **FIT_OPTIONS)
    assert have_equal_weights(ppfkit.fit(events, epochs=4, out=tmp_path, **FIT_OPTIONS), expected)


def test_data_without_scored_events_raises():
    with pytest.raises(ValueError, match="no event to score"):
        ppfkit.fit(ppfkit.read_events([[1.0]] * 20))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"seed": -1}, "seed must be non-negative, not -1"),
        ({"epochs": 0}, "epochs must be positive, not 0"),
        ({"batch_size": 0}, "batch_size must be positive, not 0"),
    ],
)
def test_invalid_hyperparameter_error_names_the_value(events, argument, message):
    with pytest.raises(ValueError, match=message):
        ppfkit.fit(events, **argument)


def run_two_processes(*arguments):
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", *torchrun, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_distributed_gradients_match_one_process_and_ranks_stop_together(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    output = run_two_processes(Path(__file__).with_name("distributed_worker.py"))
    assert (output.count("equal"), output.count("stopped")) == (2, 2)


@pytest.mark.slow
def test_torchrun_writes_one_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = "--model", "ppf-d", "--epochs", 2, "--device", "cpu", "--json", "--out", tmp_path
    report = json.loads(run_two_processes("-m", "ppfkit", "fit", "switching", *options))
    events = ppfkit.paper_dataset("switching")
    reference = ppfkit.fit(events, "ppf-d", epochs=2, device="cpu", progress=False)
    reference_report = ppfkit.evaluate(reference, events.split()[2], forecasts=False)
    assert reference_report["ll"] == pytest.approx(report["ll"], abs=1e-3)
    assert len(ppfkit.load(tmp_path).curve) == 2

"""The EasyTPP integration, driven by EasyTPP's runner."""

import pickle

import numpy as np
import pytest
import torch

import ppfkit

pytest.importorskip("easy_tpp")

from bench.common import easytpp_runner

EVENTS = ppfkit.Hawkes([1.0, 0.5], [[0.2, 0.4], [0.3, 0.0]]).sample(
    48, n_events=12, t_end=6, seed=0
)
EVENTS = EVENTS[EVENTS.lengths > 3]


def build_runner(data_directory, output_directory, epoch_count, batch_size):
    model_config = {"hidden_size": 8, "thinning": {"num_step_gen": 2}}
    settings = easytpp_runner.TrainingSettings(model_config, batch_size, epoch_count, 3e-3, 0)
    return easytpp_runner.build_runner(
        "PPF", data_directory, output_directory, EVENTS.n_marks, settings, 0
    )


def evaluate_test_split(runner):
    return runner._evaluate_model(runner._data_loader.test_loader())


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("easytpp")
    rows = [
        [
            {"time_since_start": time, "time_since_last_event": gap, "type_event": mark}
            for time, gap, mark in zip(
                sequence.times.tolist(),
                np.diff(sequence.times, prepend=sequence.times[0]).tolist(),
                sequence.marks.tolist(),
                strict=True,
            )
        ]
        for sequence in (EVENTS[i] for i in range(len(EVENTS)))
    ]
    for split in "train", "dev", "test":
        (directory / f"{split}.pkl").write_bytes(pickle.dumps({"dim_process": 2, split: rows}))
    return directory


@pytest.fixture(scope="module")
def training_run(data_directory):
    """The runner after training, and its metrics before training."""
    runner = build_runner(data_directory, data_directory / "runs", epoch_count=4, batch_size=16)
    initial_metrics = runner._evaluate_model(runner._data_loader.valid_loader())
    runner.run()
    return runner, initial_metrics


@pytest.fixture(scope="module")
def runner(training_run):
    return training_run[0]


def test_runner_trains_the_model_and_its_metrics_match_evaluate(training_run, data_directory):
    runner, initial_metrics = training_run
    metrics = evaluate_test_split(runner)
    report = ppfkit.evaluate(runner.model.model, ppfkit.read_events(data_directory / "test.pkl"))
    assert metrics["num_events"] == report["n_scored"]
    assert metrics["loglike"] > initial_metrics["loglike"]
    assert (metrics["loglike"], metrics["acc"], metrics["rmse"]) == pytest.approx(
        (report["ll"], report["accuracy"], report["rmse"]), abs=1e-5
    )


def test_calibration_uses_all_training_sequences(runner, data_directory):
    events = ppfkit.read_events(data_directory / "train.pkl")
    log_gaps = np.log(events.gaps[events.scored])
    assert runner.model.model.head.shift.item() == pytest.approx(log_gaps.mean(), abs=1e-5)


def test_checkpoint_preserves_the_calibration(runner, data_directory, tmp_path):
    runner.save(tmp_path / "checkpoint")
    restored_runner = build_runner(data_directory, tmp_path / "runs", epoch_count=1, batch_size=5)
    restored_runner._load_model(tmp_path / "checkpoint")
    original, restored = (evaluate_test_split(r)["loglike"] for r in (runner, restored_runner))
    assert original == pytest.approx(restored, abs=1e-5)


def test_intensities_integrate_to_the_likelihood(runner):
    model, batch = runner.model.eval(), next(iter(runner._data_loader.test_loader()))
    times, gaps, marks, mask = (
        batch[key] for key in ("time_seqs", "time_delta_seqs", "type_seqs", "seq_non_pad_mask")
    )
    elapsed = gaps.roll(-1, 1)[..., None] * torch.linspace(0, 1, 200) ** 2
    with torch.no_grad():
        intensities = model.compute_intensities_at_sample_times(times, gaps, marks, elapsed)
        next_marks = marks[:, 1:, None].clamp(max=1)
        event_intensities = intensities[:, :-1, -1].gather(-1, next_marks)[..., 0]
        compensators = torch.trapezoid(intensities.sum(-1), elapsed)[:, :-1]
        log_likelihoods = event_intensities.log() - compensators
        assert -log_likelihoods[mask[:, 1:]].sum().item() == pytest.approx(
            model.loglike_loss(**batch)[0].item(), rel=2e-3
        )


def test_multi_step_predictions_start_at_a_non_padding_event(runner):
    batch = next(iter(runner._data_loader.test_loader()))
    gaps, marks, true_gaps, true_marks = runner.model.predict_multi_step_since_last_event(**batch)
    assert gaps.shape == marks.shape == true_gaps.shape == (16, 3)
    assert torch.equal(gaps[:, 0], true_gaps[:, 0]) and max(marks.max(), true_marks.max()) == 1

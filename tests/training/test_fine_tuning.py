"""`fit` on a trained model keeps its calibration and learns new marks."""

import copy

import numpy as np
import polars as pl
import pytest
import torch

import ppfkit

OPTIONS = {"progress": False, "epochs": 2}


def make_log(sequence_count, seed, marks="ab", unit="s"):
    """The mark cycles, and determines the gap before it to within a few percent."""
    rng = np.random.default_rng(seed)
    positions = np.arange(10) + rng.integers(len(marks), size=(sequence_count, 1))
    indices = positions % len(marks)
    gaps = 86400 * 3.0**indices * rng.uniform(0.97, 1.03, indices.shape)
    times = np.datetime64("2024-01-01", "s") + gaps.cumsum(1).ravel().astype("timedelta64[s]")
    return pl.DataFrame(
        {
            "id": np.arange(sequence_count).repeat(10) + 1000 * seed,
            "time": times.astype(f"datetime64[{unit}]").astype("datetime64[us]"),
            "mark": np.array(list(marks))[indices.ravel()],
        }
    )


def read_log(*arguments, **options):
    return ppfkit.read_events(make_log(*arguments), end="none", **options)


def compute_log_likelihood(model, events):
    return ppfkit.evaluate(model, events, forecasts=False, progress=False, samples=20)["ll"]


@pytest.fixture(scope="module")
def trained_model():
    return ppfkit.fit(read_log(200, 0), hidden=8, epochs=6, period="none", progress=False)


@pytest.fixture
def model(trained_model):
    return copy.deepcopy(trained_model)


@pytest.mark.parametrize("time_unit", ["seconds", "hours"])
def test_negligible_learning_rate_keeps_the_likelihood(model, time_unit):
    test = read_log(50, 2)
    expected = compute_log_likelihood(model, test)
    ppfkit.fit(read_log(15, 1, time_unit=time_unit), model, learning_rate=1e-9, **OPTIONS)
    assert compute_log_likelihood(model, test) == pytest.approx(expected, abs=1e-4)
    assert model.time_unit == "seconds"


def test_calibration_of_a_loaded_state_dict_is_kept(trained_model):
    model = ppfkit.PPF(["a", "b"], hidden=8)
    model.load_state_dict(trained_model.state_dict())
    ppfkit.fit(read_log(15, 1), model, **OPTIONS)
    assert torch.equal(model.head.link.log_rates, trained_model.head.link.log_rates)
    assert model.time_unit == "seconds"


def test_recalibration_fits_the_new_data_alone(model):
    events = read_log(15, 1, time_unit="hours")
    expected = ppfkit.fit(events, hidden=8, period="none", **OPTIONS).head.link.log_rates
    ppfkit.fit(events, model, recalibrate=True, **OPTIONS)
    assert model.time_unit == "hours" and torch.equal(model.head.link.log_rates, expected)


def test_new_mark_is_learned(model):
    ppfkit.fit(read_log(100, 1, "acb"), model, epochs=8, progress=False)
    assert model.mark_names == ("a", "b", "c")
    report = ppfkit.evaluate(model, read_log(30, 2, "acb"), progress=False)
    assert report["n_new_marks"] == 0 and report["accuracy"] > 0.9


class WithMarkFlows(ppfkit.PPF):
    def __init__(self, marks, hidden):
        super().__init__(marks, hidden)
        self.head = ppfkit.FlowHead(hidden // 2, 2, marks=len(marks), hidden=(4,))


@pytest.mark.parametrize(
    "model_class", [ppfkit.PPF, ppfkit.PPFD, ppfkit.APPLSTM, ppfkit.APPVAE, WithMarkFlows]
)
def test_model_with_added_marks_is_saved(model_class, tmp_path):
    model, events = (
        ppfkit.fit(read_log(20, 0), model_class, hidden=4, **OPTIONS),
        read_log(20, 1, "cad"),
    )
    ppfkit.fit(events, model, out=tmp_path, **OPTIONS)
    restored = ppfkit.load(tmp_path)
    assert restored.mark_names == ("a", "b", "c", "d")
    assert compute_log_likelihood(restored, events) == compute_log_likelihood(model, events)


def test_rejected_data_adds_no_mark(model):
    events = ppfkit.read_events(make_log(20, 1, "abc").group_by("id").first(), id="id", end="none")
    with pytest.raises(ValueError, match="no event to score"):
        ppfkit.fit(events, model, **OPTIONS)
    assert model.mark_names == ("a", "b") and len(model.mark_layer.weight) == 2

"""`predict`, and trajectories that `sample_futures` draws from the same predictions."""

import weakref

import numpy as np
import pytest
import torch

import ppfkit
from ppfkit.distributions.cure import CureLayer
from ppfkit.models.serialization.config import MODELS

EVENTS = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]]).sample(30, t_end=6, seed=0)


def make_untrained_model(model_name, has_cure_fraction=False):
    model = MODELS[model_name](2, hidden=8)
    model.calibrate(EVENTS)
    model.never = CureLayer(model.hidden) if has_cure_fraction else None
    return model


@pytest.mark.parametrize("has_cure_fraction", [False, True])
@pytest.mark.parametrize("model_name", ["ppf", "ppf-d", "app-lstm"])
def test_predictions_reproduce_the_metrics_of_evaluate(model_name, has_cure_fraction, monkeypatch):
    model = make_untrained_model(model_name, has_cure_fraction)
    report = ppfkit.evaluate(model, EVENTS)
    monkeypatch.setattr(type(model), "count_values_per_step", lambda *_: 1 << 16)  # several chunks
    predictions = ppfkit.predict(model, EVENTS)
    gaps, marks, rows = predictions.gaps, predictions.marks, torch.arange(len(predictions))
    log_survivals = ppfkit.predict(model, EVENTS, future=True).gap.log_survival_function(
        torch.tensor(EVENTS.ends - EVENTS.last_times)
    )
    mark_posterior = predictions.marks_given(gaps)
    log_densities = predictions.gap.log_prob(gaps) + mark_posterior[rows, marks].log()
    log_intensities = predictions.intensities(gaps)[rows, marks].log()
    torch.testing.assert_close(
        log_intensities + predictions.gap.log_survival_function(gaps), log_densities
    )
    mean_log_likelihood = (log_densities.sum() + log_survivals.sum()) / len(predictions)
    assert mean_log_likelihood == pytest.approx(report["ll"], abs=1e-5)
    for key, probabilities in (
        ("accuracy", predictions.mark_probabilities),
        ("accuracy_given_time", mark_posterior),
    ):
        assert (probabilities.argmax(1) == marks).double().mean() == pytest.approx(report[key])
    event_indices = EVENTS.offsets[predictions.sequence] + predictions.position
    assert np.array_equal(event_indices, EVENTS.scored)


@pytest.mark.parametrize("model_name", ["ppf", "ppf-p"])
def test_intensities_integrate_to_the_mark_probabilities(model_name):
    model = make_untrained_model(model_name)
    predictions = ppfkit.predict(model, EVENTS[:2], future=True, samples=7)
    elapsed = torch.linspace(0, 5, 2000, dtype=torch.float64)[:, None] ** 3
    intensities = predictions.intensities(elapsed)
    assert intensities.shape == (2000, 2, 2)
    assert intensities.isfinite().all() and not intensities.requires_grad
    densities = intensities * predictions.gap.log_survival_function(elapsed).exp()[..., None]
    integrals = torch.trapezoid(densities[1:], elapsed[1:, :, None], dim=0).float()
    torch.testing.assert_close(integrals, predictions.mark_probabilities, atol=5e-3, rtol=0)
    # A later change to the model's weights does not affect the predictions.
    expected = predictions.gap.log_prob(1.0)
    torch.nn.init.ones_(model.head.flow.layers[-1].bias)
    assert torch.equal(predictions.gap.log_prob(1.0), expected)


def test_prefixes_exclude_later_events_and_set_the_start_of_trajectories():
    events = ppfkit.read_events(
        [[1, 2, 4, 8], [3, 9], [7]], marks=[list("abab"), list("bb"), ["a"]]
    )
    assert [times.tolist() for times in events.first(-1).sequences()] == [[1, 2, 4], [3], []]
    assert events.first([2, 5, 0]).marks.tolist() == [0, 1, 1, 1]
    prefixes, model = events.until(5), ppfkit.PPF("ab", hidden=4)
    assert prefixes.lengths.tolist() == [3, 1] and prefixes.ends.tolist() == [5, 5]
    model.window = {"end": 20.0}  # The stored window must not override the prefixes' ends.
    assert ppfkit.sample_futures(model, prefixes, 50, n_events=1).times.min() > 5
    trajectories = ppfkit.sample_futures(model, events.first(2), n_events=1)
    assert trajectories.starts.tolist() == [2, 9, 7]


def test_row_count_over_the_memory_limit_raises():
    marks = np.arange(5000).reshape(100, 50)
    events = ppfkit.read_events(list(np.ones((100, 50)).cumsum(1)), marks=list(marks))
    model = ppfkit.PPF(events.mark_names)
    model.calibrate(events)
    with pytest.raises(ValueError, match="a call returns at most 4,000 rows, not 4,900"):
        ppfkit.predict(model, events)
    assert len(ppfkit.predict(model, events[:1])) == 49


def test_rollout_releases_the_tensors_of_earlier_steps(monkeypatch):
    """Retained tensors would fragment the heap, and resident memory would grow with each step."""
    model, mark_references, live_counts = make_untrained_model("ppf"), [], []
    sample_next_event = model.sample_next_event

    def sample_and_count_live_tensors(*arguments):
        live_counts.append(sum(reference() is not None for reference in mark_references))
        gaps, marks = sample_next_event(*arguments)
        mark_references.append(weakref.ref(marks))
        return gaps, marks

    monkeypatch.setattr(model, "sample_next_event", sample_and_count_live_tensors)
    assert (ppfkit.sample_futures(model, EVENTS, n_events=10).lengths == 10).all()
    assert len(live_counts) == 10 and max(live_counts) <= 1

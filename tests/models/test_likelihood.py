"""Invariants of the likelihood, the predictions and the samples of every built-in model."""

import math

import numpy as np
import pytest
import torch
from flows import make_flow
from scipy import stats

import ppfkit
from ppfkit.inference import likelihood
from ppfkit.inference.evaluate import compute_ks_test
from ppfkit.models.eval_mode import use_seed
from ppfkit.models.inputs.batching import SequenceChunks
from ppfkit.models.inputs.preprocessing import preprocess_events
from ppfkit.models.serialization.config import MODELS

CPU = torch.device("cpu")
PROCESS = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]])


def build_untrained_model(model_name, events):
    torch.manual_seed(0)
    model_class = MODELS[model_name]
    settings = {"latent": 3} if model_class.is_variational else {}
    model = model_class(events.mark_names, hidden=8, **settings)
    if getattr(model.head, "flow", None):
        model.head.flow = make_flow(2, hidden=(8,))
    if model.is_variational:
        torch.nn.init.normal_(model.posterior_layer.weight, std=0.2)
    model.calibrate(events)
    return model.eval()


def build_constant_rate_model():
    """Return a model of a Poisson process whose rate is exp(-0.5)."""
    model = ppfkit.APPLSTM(hidden=2)
    torch.nn.init.zeros_(model.head.linear.weight)
    torch.nn.init.zeros_(model.head.linear.bias)
    return model


def build_batch(events, chunk_count):
    return SequenceChunks(events).build_batch(np.arange(chunk_count), CPU)


def compute_log_likelihoods(model, events, samples=5):
    return likelihood.compute_log_likelihoods(model, events, samples, progress=False)


def compute_metrics(model, events, samples=5, **options):
    return ppfkit.evaluate(model, events, samples=samples, progress=False, **options)


@pytest.fixture(params=MODELS)
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def events():
    return PROCESS.sample(12, t_end=4, seed=0)


def test_state_depends_only_on_earlier_events(model_name):
    events = PROCESS.sample(1, 600, seed=0)  # This is divided into three chunks.
    model = build_untrained_model(model_name, events)
    for index in 0, 7, 255, 256, 450:
        is_modified = np.arange(600) >= index
        modified = events.replace(
            times=events.times + is_modified, marks=events.marks ^ is_modified
        )
        batches = build_batch(events, 3), build_batch(modified, 3)
        states, modified_states = (model.states(batch)[batch.event_steps] for batch in batches)
        assert batches[0].event_indices.tolist() == list(range(600))
        assert torch.equal(states[: index + 1], modified_states[: index + 1])
        assert not torch.equal(states[index + 1], modified_states[index + 1])


def test_time_metrics_do_not_depend_on_the_next_mark(model_name):
    events = PROCESS.sample(12, 5, seed=0)
    model = build_untrained_model(model_name, events)
    modified = events.replace(marks=events.marks ^ (np.arange(60) % 5 == 4))  # The last marks.
    report, modified_report = compute_metrics(model, events), compute_metrics(model, modified)
    assert report["ll"] != modified_report["ll"]
    for key in "ll_time", "mae", "median_error", "rmse", "coverage_90", "ks":
        assert report[key] == modified_report[key]


def test_next_event_probabilities_sum_to_one(model_name, events):
    """The outcomes are each mark in each grid cell up to the window's end, and no event by then."""
    model = build_untrained_model(model_name, events)
    model.resolution = 0.5
    outcomes = [([t], [mark]) for t in (0, 0.5, 1, 1.5) for mark in "01"] + [([], [])]
    times, marks = zip(*outcomes, strict=True)
    sequences = ppfkit.read_events(times, marks=marks, start=0, end=1.5)
    result = compute_log_likelihoods(model, sequences, samples=30_000)
    total = 0.5 * np.exp(result.joint).sum() + math.exp(result.survival[-1])
    assert total == pytest.approx(1, abs=5e-3 if model.is_variational else 1e-5)


@pytest.mark.parametrize("model_name", ["app-lstm", "app-vae"])
def test_poisson_log_likelihood_is_exact_at_any_batch_size(model_name):
    events = ppfkit.Poisson(0.7).sample(40, t_end=2, seed=0)
    model, chunks = build_untrained_model(model_name, events), SequenceChunks(events)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        log_rate = model.head(torch.zeros(model.head.linear.in_features)).log_hazard(1.0)
        model.head.linear.bias += log_rate - math.log(0.7)
    expected = len(events.times) * math.log(0.7) - 0.7 * 2 * 40
    assert 0 in events.lengths
    report = compute_metrics(model, events)
    assert report["ll"] == pytest.approx(expected / len(events.times), rel=1e-5)
    for max_steps in 1, 20:
        total = sum(
            terms.sum().item()
            for chunk_indices in chunks.group_by_length(max_steps)
            for terms in model(chunks.build_batch(chunk_indices, CPU))
        )
        assert total == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_time_scaling_shifts_log_likelihood_by_log_factor(model_name, events, factor, is_rounded):
    times = np.floor(events.times * 4) / 4 if is_rounded else events.times

    def evaluate_at_scale(scale):
        scaled = events.replace(times=times * scale, ends=events.ends * scale)
        model = build_untrained_model(model_name, scaled)
        return compute_metrics(model, scaled, forecasts=False)["ll"]

    expected = evaluate_at_scale(1) - math.log(factor)
    assert evaluate_at_scale(factor) == pytest.approx(expected, abs=1e-4)


def test_times_are_differenced_before_any_cast(model_name, events):
    shifted = events.replace(
        **{field: getattr(events, field) + 2e9 for field in ("times", "starts", "ends")}
    )
    model = build_untrained_model(model_name, events)
    actual, expected = (compute_log_likelihoods(model, data).joint for data in (shifted, events))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
def test_training_on_ties_has_a_bounded_likelihood(model_name):
    events = ppfkit.read_events([[0, 1, 1, 2]] * 40)
    model = ppfkit.fit(events, model_name, hidden=8, epochs=12, learning_rate=0.03, progress=False)
    assert events.resolution == 1 and -1.5 < compute_metrics(model, events, 200)["ll"] <= 1e-3


@pytest.mark.parametrize("padding", [-1, math.inf, math.nan])
def test_padding_values_affect_no_output_or_gradient(model_name, events, padding):
    model, batch = build_untrained_model(model_name, events), build_batch(events, 12)
    is_padding = torch.arange(batch.gaps.shape[1]) >= torch.from_numpy(events.lengths)[:, None]
    fill_values = {"gaps": padding, "elapsed": padding, "marks": -1}
    modified = batch._replace(
        **{key: getattr(batch, key).masked_fill(is_padding, v) for key, v in fill_values.items()}
    )

    def compute_outputs(batch):
        with use_seed(0, CPU):
            loss = torch.cat(model(batch)).sum()
            medians = model.predict(model.states(batch)[batch.final_steps]).gap.icdf(0.5)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return loss, medians, torch.autograd.grad(loss, parameters)

    torch.testing.assert_close(compute_outputs(modified), compute_outputs(batch), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("now", [None, 7.0])
def test_rollouts_match_the_forecast(model_name, events, now):
    model, history = build_untrained_model(model_name, events), events[3]
    levels = np.arange(1, 10) / 10
    row = ppfkit.forecast(model, history, quantiles=levels, now=now, horizon=1).row(0, named=True)
    rollouts = ppfkit.sample_futures(model, history, 4000, n_events=1, now=now, progress=False)
    assert row["now"] == (now or 4) and rollouts.times.min() > row["now"]
    fractions = [(rollouts.times < row[f"time_q{100 * level:g}"]).mean() for level in levels]
    np.testing.assert_allclose(fractions, levels, atol=0.03)
    fraction_within_horizon = (rollouts.times < row["now"] + 1).mean()
    assert fraction_within_horizon == pytest.approx(row["p_within_horizon"], abs=0.03)
    assert rollouts.marks.mean() == pytest.approx(row["p_mark_1"], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("resolution", [None, 0.5])
def test_model_passes_goodness_of_fit_on_its_rollouts(model_name, events, resolution):
    """Sampling calls the encoder's `step` and evaluation its `forward`. Ties must add no bias."""
    model = build_untrained_model(model_name, events)
    model.resolution = resolution
    rollouts = ppfkit.sample_futures(
        model, ppfkit.read_events([[]], start=0), 300, n_events=8, progress=False
    )
    report = compute_metrics(model, rollouts)
    assert report["ks_pvalue"] > 1e-3 and report["coverage_90"] == pytest.approx(0.9, abs=0.02)


def test_residuals_inside_short_windows_are_uniform():
    events = ppfkit.Poisson(math.exp(-0.5)).sample(3000, t_end=1, seed=0)
    assert compute_metrics(build_constant_rate_model(), events)["ks_pvalue"] > 1e-3


@pytest.mark.parametrize("t_end", [None, 1])
def test_rmse_uses_the_mean_truncated_to_the_window(t_end):
    rate = math.exp(-0.5)
    events = ppfkit.Poisson(rate).sample(200, None if t_end else 3, t_end, seed=0)
    max_gaps = (t_end or 1e3) - (events.times - events.gaps)
    means = stats.truncexpon.mean(max_gaps * rate, scale=1 / rate)
    expected = np.sqrt(np.mean((means - events.gaps) ** 2))
    report = compute_metrics(build_constant_rate_model(), events)
    assert report["rmse"] == pytest.approx(expected, rel=1e-3)


def test_rmse_is_accurate_with_hundreds_of_marks():
    rng = np.random.default_rng(0)
    times = rng.exponential(size=(10, 10)).cumsum(1)
    events = ppfkit.read_events(list(times), marks=rng.integers(300, size=times.shape), start=0)
    model = ppfkit.PPF(300, hidden=8).eval()
    model.calibrate(events)
    batch = build_batch(preprocess_events(model, events), 10)
    with torch.no_grad():
        means = model.predict(model.states(batch)[batch.event_steps]).gap.mean.numpy()
    expected = np.sqrt(np.mean((means - events.gaps) ** 2))
    assert compute_metrics(model, events)["rmse"] == pytest.approx(expected, rel=5e-3)


def test_ks_test_matches_scipy():
    samples = np.random.default_rng(0).random(500) ** 1.1
    expected = tuple(stats.kstest(samples, "uniform"))
    assert compute_ks_test(samples) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model_name", ["ppf-p", "app-vae"])
def test_iwae_bound_increases_with_samples_to_the_prior_estimate(model_name):
    events = ppfkit.Hawkes().sample(40, 10, seed=0)
    model, batch = build_untrained_model(model_name, events), build_batch(events, 40)
    with torch.no_grad():
        model.posterior_layer.weight *= 3
        bounds = [model(batch, samples)[0].mean().item() for samples in (0, 4, 300)]
        gap = model.predict(model.states(batch)[batch.event_steps], 300).gap
    assert bounds == sorted(bounds)
    prior_estimate = gap.log_prob(batch.gather_events(batch.gaps)).mean().item()
    assert bounds[-1] == pytest.approx(prior_estimate, abs=0.01)


def test_vae_solves_the_flow_once_per_event():
    events = ppfkit.Hawkes().sample(5, 10, seed=0)
    model, point_counts = build_untrained_model("ppf-p", events), []
    model.head.flow.register_forward_hook(lambda _, args, __: point_counts.append(args[0].numel()))
    compute_log_likelihoods(model, events, samples=1500)
    assert sum(point_counts) == 50


def test_marks_are_matched_by_name_and_incompatible_events_raise(events):
    model = build_untrained_model("ppf", events)
    result = compute_log_likelihoods(model, ppfkit.read_events([[1, 2]], marks=[[1, 1]]))
    assert result.events.marks.tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"lacks the marks \['7'\]"):
        ppfkit.fit(ppfkit.read_events([[1, 2]], marks=[[1, 7]]), ppfkit.PPF(events.mark_names))
    with pytest.raises(ValueError, match="tied times"):
        compute_log_likelihoods(model, ppfkit.read_events([[1, 1]], marks=[[1, 0]]))
    with pytest.raises(ValueError, match="now is before the last event"):
        ppfkit.forecast(model, events, now=1)


def test_sequence_log_likelihood_is_the_sum_over_events_with_several_batches(monkeypatch):
    monkeypatch.setattr(
        SequenceChunks, "group_by_length", lambda self, _: np.arange(len(self))[:, None]
    )
    rng = np.random.default_rng(0)
    times = rng.exponential(size=(3, 8)).cumsum(1)
    events = ppfkit.read_events(list(times), marks=rng.integers(3, size=times.shape))
    model = ppfkit.PPFP(events.mark_names, hidden=4, latent=2)
    model.calibrate(events)
    per_sequence = ppfkit.score(model, events, per="sequence", samples=5)
    per_event = ppfkit.score(model, events, per="event", samples=5)
    expected = per_event.select("id", "ll").group_by("id").sum().sort("id")["ll"]
    np.testing.assert_allclose(per_sequence.sort("id")["ll_total"], expected, rtol=1e-6)


@pytest.mark.parametrize("mark_count", [0, 3])
def test_fused_log_likelihoods_match_the_separate_terms(mark_count):
    rng = np.random.default_rng(0)
    table = {"id": rng.integers(50, size=400), "time": rng.integers(0, 60, 400)}
    if mark_count:
        table["mark"] = rng.integers(mark_count, size=400)
    events = ppfkit.read_events(table)
    model = ppfkit.PPF(events.mark_names).eval()
    model.calibrate(events)
    batch = build_batch(preprocess_events(model, events), 40)
    states = model.states(batch)
    expected = ppfkit.Model.compute_log_likelihoods(model, batch, states, 0)
    model.compute_event_log_likelihoods = None  # This makes the fallback raise.
    actual = model.compute_log_likelihoods(batch, states, 0)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

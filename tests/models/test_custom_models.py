"""Any model that `fit` accepts supports every inference function, and loads unchanged."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

import ppfkit
from ppfkit import FlowHead
from ppfkit.training.trainer import Trainer

FIT_OPTIONS = {"epochs": 2, "progress": False, "device": "cpu"}
EVENTS = ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]]).sample(60, t_end=6, seed=0)


class ConvEncoder(ppfkit.Encoder):
    def __init__(self, inputs, hidden, kernel_size=2):
        super().__init__(inputs, hidden)
        self.layer = torch.nn.Conv1d(inputs, hidden, kernel_size, padding=kernel_size - 1)

    def forward(self, inputs):
        return self.layer(inputs.mT).mT[:, : inputs.shape[1]].tanh()


class BatchNormModel(ppfkit.PPFD):
    def __init__(self, marks, hidden=8, gain=1.0):
        super().__init__(marks, hidden)
        self.norm, self.gain = torch.nn.BatchNorm1d(hidden, momentum=1e-3), gain

    def states(self, batch):
        return self.gain * self.norm(super().states(batch))


class TanhField(torch.nn.Linear):
    def forward(self, z, t, context):
        return super().forward(z[:, None]).tanh()[:, 0]


class CustomFieldModel(ppfkit.PPFD):
    def __init__(self, marks):
        super().__init__(marks, 8)
        self.head = FlowHead(8, field=TanhField(1, 1))


class TiedWeightsModel(ppfkit.PPF):
    """Two of its layers have the same weight, and its gap does not depend on the mark."""

    def __init__(self, marks, widths):
        # The concatenation fails if `load` restores the list as a tuple.
        super().__init__(marks, *(widths + [2]))  # noqa: RUF005
        self.source_layer = torch.nn.Linear(4, 8)
        self.tied_layer = torch.nn.Linear(4, 8)
        self.tied_layer.weight = self.source_layer.weight

    def gap_given(self, states, marks):
        return super().gap_given(states, 0 * marks[..., :1])


def build_model_with_head(model_class, features, **head_options):
    model = model_class(2, hidden=8, **({"latent": 3} if model_class.is_variational else {}))
    model.head = FlowHead(features, **head_options)
    if model.head.flow is not None and model.head.flow.field is None:
        torch.nn.init.normal_(model.head.flow.layers[-1].weight, std=0.3)
    return model


# Each factory returns keyword arguments of `fit`.
ARGUMENT_FACTORIES = {
    "gru": lambda: {"encoder": "gru", "hidden": 8},
    "transformer": lambda: {"model": "ppf-d", "encoder": "transformer", "hidden": 8},
    "custom encoder class": lambda: {"encoder": ConvEncoder, "hidden": 8},
    "custom encoder instance": lambda: {"encoder": ConvEncoder(5, 6, kernel_size=3)},
    "subclass": lambda: {"model": BatchNormModel, "gain": 2.0},
    "tied weights": lambda: {"model": TiedWeightsModel, "widths": [8]},
    "custom field": lambda: {"model": CustomFieldModel},
    "softplus": lambda: {
        "model": build_model_with_head(ppfkit.PPF, 4, components=2, activation="softplus")
    },
    "conditional": lambda: {
        "model": build_model_with_head(ppfkit.PPF, 4, components=2, conditional=True)
    },
    "conditional ppf-d": lambda: {"model": build_model_with_head(ppfkit.PPFD, 8, conditional=True)},
    "conditional ppf-p": lambda: {
        "model": build_model_with_head(ppfkit.PPFP, 2, conditional=True, hidden=(4,))
    },
    "flow per mark": lambda: {"model": build_model_with_head(ppfkit.PPF, 4, marks=2)},
}


@pytest.mark.parametrize("name", ARGUMENT_FACTORIES)
def test_custom_model_loads_unchanged_and_supports_inference(name, tmp_path):
    arguments = ARGUMENT_FACTORIES[name]()
    model = ppfkit.fit(EVENTS, out=tmp_path, **arguments, **FIT_OPTIONS)
    loaded, history = ppfkit.load(tmp_path), EVENTS[2:3].first(3)
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
    assert not isinstance(arguments.get("model"), type) or type(model) is arguments["model"]
    assert len([*loaded.parameters()]) == len([*model.parameters()])
    report = ppfkit.evaluate(model, history, samples=4, horizon_events=2)
    assert ppfkit.evaluate(loaded, history, samples=4, horizon_events=2) == report
    assert np.isfinite(report["rmse"])
    log_likelihood = ppfkit.score(loaded, history, samples=4)["ll"][0]
    assert log_likelihood == pytest.approx(report["ll"], abs=0.05)
    now = history.last_times[0] + 0.3
    forecast = ppfkit.forecast(loaded, history, quantiles=[0.3], now=now, horizon=0.5)
    rollouts = ppfkit.sample_futures(loaded, history, 1500, n_events=1, now=now)
    fractions = [(rollouts.times < t).sum() / 1500 for t in (forecast["time_q30"][0], now + 0.5)]
    assert fractions == pytest.approx([0.3, forecast["p_within_horizon"][0]], abs=0.05)
    assert rollouts.marks.mean() == pytest.approx(forecast["p_mark_1"][0], abs=0.05)


@pytest.mark.parametrize("resolution", [0, 0.25])
def test_mixture_of_branches_with_separate_flows_is_a_consistent_distribution(resolution):
    model = build_model_with_head(ppfkit.PPF, 4, components=2, conditional=True)
    model.calibrate(EVENTS.replace(stated_resolution=resolution))
    gap = ppfkit.predict(model, EVENTS[:3], future=True).gap.finite
    grid = torch.linspace(0, 6, 3001, dtype=torch.float64)[1:, None] ** 2
    density = gap.log_prob(grid).exp().double()
    tolerances = {"atol": 5e-3, "rtol": 5e-3, "check_dtype": False}
    torch.testing.assert_close(torch.trapezoid(density, grid, dim=0), torch.ones(3), **tolerances)
    torch.testing.assert_close(torch.trapezoid(density * grid, grid, dim=0), gap.mean, **tolerances)
    torch.testing.assert_close(gap.cdf(gap.icdf(0.8)), torch.full((3,), 0.8), **tolerances)
    expected_log_hazard = gap.log_prob(0.7) - gap.log_survival_function(0.7)
    torch.testing.assert_close(gap.log_hazard(0.7), expected_log_hazard, **tolerances)
    assert (gap.log_prob(gap.mode) > gap.log_prob(grid[20:]).amax(0) - 0.01).all()
    samples = gap.sample((2000,), after=0.4)[:, 1]
    residuals = (gap[1].log_survival_function(samples) - gap[1].log_survival_function(0.4)).exp()
    assert stats.kstest(residuals, "uniform").pvalue > 0.001


def test_batch_norm_statistics_match_the_averaged_weights():
    model = ppfkit.fit(EVENTS, BatchNormModel, **FIT_OPTIONS | {"epochs": 6})
    train = model.split(EVENTS)[0]
    report = ppfkit.evaluate(model, train, forecasts=False)
    assert report["ll"] == pytest.approx(model.curve[-1]["train"], abs=0.03)
    assert model.norm.running_var.max() < 0.3  # Its initial value is 1.


def build_model_with_forward_hook():
    model = ppfkit.PPFD(2, hidden=4)
    model.head.flow.layers[-1].register_forward_hook(lambda layer, inputs, output: 3 * output)
    return model


def build_model_with_field_argument():
    return build_model_with_head(ppfkit.PPFD, 8, field=TanhField(1, 1))


@pytest.mark.parametrize(
    "build_model", [build_model_with_forward_hook, build_model_with_field_argument]
)
def test_unserializable_model_raises_before_training(build_model, tmp_path, monkeypatch):
    model = ppfkit.fit(EVENTS, build_model(), **FIT_OPTIONS)
    with pytest.raises(ValueError, match=r"cannot be saved.*subclass"):
        ppfkit.save(model, tmp_path)
    monkeypatch.setattr(Trainer, "run_epoch", None)
    with pytest.raises(ValueError, match="cannot be saved"):
        ppfkit.fit(EVENTS, build_model(), out=tmp_path, **FIT_OPTIONS)
    assert not list(tmp_path.iterdir())


def test_likelihood_inconsistent_with_predict_raises():
    class TemperedModel(ppfkit.PPFD):
        def compute_event_log_likelihoods(self, *args):
            return 0.5 * super().compute_event_log_likelihoods(*args)

    with pytest.raises(ValueError, match="predict disagrees"):
        ppfkit.fit(EVENTS, TemperedModel, **FIT_OPTIONS)


def test_load_never_imports_or_calls_a_saved_class_path(tmp_path):
    ppfkit.save(BatchNormModel(2), tmp_path)
    (tmp_path / "untrusted.py").write_text("raise SystemExit('module was imported')")
    description = json.loads((tmp_path / "model.json").read_text())
    for class_path in "untrusted:Custom", "os:system":
        description["config"]["class"] = class_path
        (tmp_path / "model.json").write_text(json.dumps(description))
        with pytest.raises(ImportError, match=f"needs the class {class_path.split(':')[1]} from"):
            ppfkit.load(tmp_path)
    description["config"]["class"] = "untrusted:Custom"
    (tmp_path / "model.json").write_text(json.dumps(description))
    command = [sys.executable, "-m", "ppfkit", "evaluate", ".", "se"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "needs the class Custom" in result.stderr and "module was imported" not in result.stderr


def test_custom_encoder_receives_periodic_features(tmp_path):
    rng = np.random.default_rng(0)
    times = np.sort(rng.integers(0, 30, (60, 20)) + rng.uniform(0.3, 0.5, (60, 20)))
    events = ppfkit.read_events(list(times))
    model = ppfkit.fit(events, encoder=ConvEncoder(5, 6), period=1, out=tmp_path, **FIT_OPTIONS)
    assert model.clock is not None and model.encoder_input_projection.weight[:, -1].any()
    assert ppfkit.score(ppfkit.load(tmp_path), events).equals(ppfkit.score(model, events))

    class MissingTimeColumnModel(ppfkit.PPF):
        def state_at(self, outputs, times):
            return outputs

    with pytest.raises(ValueError, match="should end in super"):
        ppfkit.fit(events, MissingTimeColumnModel, period=1, **FIT_OPTIONS)


def test_rejected_fit_leaves_the_model_unchanged():
    model = ppfkit.fit(EVENTS, hidden=4, **FIT_OPTIONS)
    expected = ppfkit.evaluate(model, EVENTS, forecasts=False)
    with pytest.raises(ValueError, match="have none"):
        ppfkit.fit(ppfkit.read_events([[0, 0.5, 2]] * 20, resolution=0.5), model, **FIT_OPTIONS)
    assert ppfkit.evaluate(model, EVENTS, forecasts=False) == expected


def test_subclass_may_use_common_attribute_names(tmp_path):
    class WithCommonNames(ppfkit.PPFD):
        def __init__(self, marks):
            super().__init__(marks, hidden=6)
            self.input_projection = torch.nn.Linear(6, 6)

        def get_config(self):
            return {"width": 6}

        def state_at(self, outputs, times):
            return super().state_at(self.input_projection(outputs), times)

    events = ppfkit.Poisson(1.0).sample(30, 8, seed=0)
    model = ppfkit.fit(events, WithCommonNames, epochs=1, out=tmp_path, progress=False)
    torch.testing.assert_close(ppfkit.load(tmp_path).state_dict(), model.state_dict())

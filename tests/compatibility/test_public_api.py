"""Every documented name and signature. A change here needs an upgrade step in the changelog."""

import inspect
import pkgutil
import re

import pytest
import torch

import ppfkit
from ppfkit.cli import main

SIGNATURES = {
    "CNF.__init__": "hidden=(64, 64, 64), context=0, activation='tanh', rtol=1e-05, atol=1e-05, "
    "method='auto', backend='auto', max_steps=None, *, field=None",
    "CNF.forward": "x, context=None, *, index=None",
    "CNF.inverse": "z, context=None, *, index=None",
    "CNF.solve": "x, context=None, *, inverse=False, index=None",
    "CNF.transform": "context=None",
    "check_replays": "",
    "FlowHead.__init__": "features, components=1, *, link=None, never=False, period=None, "
    "conditional=False, marks=0, flow=True, **flow_options",
    "FlowHead.forward": "history, at=None, mark=None",
    "FlowHead.calibrate": "gaps, resolution=None, *, waits=(), groups=None, at=None, waits_at=()",
    "GapDistribution.log_prob": "value",
    "GapDistribution.cdf": "value",
    "GapDistribution.icdf": "value, after=None",
    "GapDistribution.log_survival_function": "value",
    "GapDistribution.log_hazard": "value",
    "GapDistribution.log_interval_prob": "low, high",
    "GapDistribution.log_cell_density": "value, width",
    "GapDistribution.sample": "sample_shape=(), after=None",
    "GapDistribution.rsample": "sample_shape=()",
    "GapDistribution.restricted_mean": "limit",
    "GapDistribution.p_never_after": "waited",
    "read_events": "source, *, id=None, time=None, mark=None, split=None, start=None, end=None, "
    "marks=None, time_unit=None, resolution=None, min_length=0, day_first=None, "
    "time_format=None, encoding=None, timezone=None, duplicates=None",
    "Events.first": "count",
    "Events.until": "moment",
    "Events.sequences": "",
    "Events.split": "",
    "Events.summary": "",
    "Hawkes.__init__": "mu=1.0, alpha=0.8, beta=1.0",
    "Hawkes.sample": "n_sequences=1, n_events=None, t_end=None, seed=None, *, history=None, "
    "max_events=None, threads=None",
    "Hawkes.intensity": "events, at=None",
    "Hawkes.compensator": "events",
    "Hawkes.log_likelihood": "events",
    "Hawkes.sequence_log_likelihoods": "events",
    "Poisson.__init__": "rate, bound=None",
    "Bumps.__init__": "weights, centres, widths",
    "Piecewise.__init__": "edges, rates",
    "RateFunction.__init__": "function, bound, antiderivative=None",
    "paper_dataset": "name, n_sequences=None, seed=0",
    "Encoder.__init__": "inputs, hidden",
    "Encoder.forward": "inputs",
    "Encoder.step": "input, memory",
    "Encoder.after": "inputs, lengths",
    "models.encoders.LSTM.__init__": "inputs, hidden",
    "models.encoders.GRU.__init__": "inputs, hidden",
    "models.encoders.Transformer.__init__": "inputs, hidden, layers=2, heads=None, window=32",
    "PPF.__init__": "marks=0, hidden=64, components=8, flow=True, dropout=0.1, link=None, "
    "period=None, encoder='lstm'",
    "PPFD.__init__": "marks=0, hidden=128, encoder='lstm'",
    "APPLSTM.__init__": "marks=0, hidden=128, encoder='lstm'",
    "PPFP.__init__": "marks=0, hidden=128, latent=256, encoder='lstm'",
    "APPVAE.__init__": "marks=0, hidden=128, latent=256, encoder='lstm'",
    "PPF.split": "events",
    "PPF.embed": "gaps, elapsed, marks, began",
    "PPF.state_at": "outputs, times",
    "PPF.states": "batch",
    "PPF.gap_given": "states, marks",
    "PPFP.final_states": "events",
    "PPFP.prior": "states",
    "PPFP.decode": "codes, with_marks=True",
    "save": "model, folder, overwrite=False",
    "load": "folder, device='cpu'",
    "fit": "events, model='ppf', *, seed=0, epochs=None, out=None, overwrite=False, device=None, "
    "batch_size=None, learning_rate=0.005, weight_decay=0.01, progress=True, reading=None, "
    "recalibrate=False, **settings",
    "evaluate": "model, events, *, samples=1500, forecasts=True, horizon_events=None, seed=0, "
    "progress=True",
    "predict": "model, events, *, future=False, samples=100, seed=0, progress=True",
    "score": "model, events, *, per='sequence', samples=1500, seed=0, progress=True",
    "forecast": "model, events, *, quantiles=(0.05, 0.5, 0.95), now=None, horizon=None, seed=0",
    "sample_futures": "model, events, n_futures=1, *, n_events=None, horizon=None, now=None, "
    "seed=0, progress=True",
    "plots.learning_curve": "model",
    "plots.gap_histogram": "model, events",
    "plots.qq": "model, events",
    "plots.intensity": "model, events, sequence=None, most=40",
    "plots.clock": "model",
    "plots.save_all": "model, events, folder",
}

READER_OPTIONS = (
    "--id --time --mark --split --start --end --until --time-format --encoding --time-unit "
    "--resolution --min-length --day-first --month-first --timezone --duplicates"
)
COMMAND_OPTIONS = {
    "fit": f"{READER_OPTIONS} --device --seed --json --model --encoder --period --epochs "
    "--batch-size --learning-rate --out --overwrite",
    "evaluate": f"{READER_OPTIONS} --device --seed --json --part --horizon-events --samples",
    "forecast": f"{READER_OPTIONS} --device --seed --json --now --horizon --quantiles --futures "
    "--events --counts --out --overwrite",
    "score": f"{READER_OPTIONS} --device --seed --json --per --samples --out --overwrite",
    "inspect": f"{READER_OPTIONS} --json",
    "simulate": "--json --sequences --events --t-end --mu --alpha --beta --seed --out --overwrite",
    "info": "--json",
}


def format_signature(function):
    parameters = inspect.signature(function).parameters.values()
    untyped = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(untyped))[1:-1]


def assert_has_attributes(instance, names):
    assert [name for name in names.split() if not hasattr(instance, name)] == []


@pytest.fixture(scope="module")
def events():
    return ppfkit.Hawkes([0.6, 0.4], [[0.2, 0.4], [0.3, 0.0]]).sample(30, t_end=8, seed=0)


@pytest.fixture(scope="module")
def model(events):
    return ppfkit.fit(events, hidden=4, epochs=1, progress=False)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert format_signature(pkgutil.resolve_name(f"ppfkit.{name}")) == SIGNATURES[name]


@pytest.mark.parametrize("name", SIGNATURES)
def test_docstring_has_every_argument_and_an_example(name):
    """Ruff checks a section that is present. This checks that none is left out."""
    docstring = inspect.getdoc(pkgutil.resolve_name(f"ppfkit.{name}".removesuffix(".__init__")))
    parameters = inspect.signature(pkgutil.resolve_name(f"ppfkit.{name}")).parameters
    documented = re.findall(r"^    \**(\w+): ", docstring.partition("Args:")[2], re.MULTILINE)
    assert set(parameters) - {"self"} <= set(documented)
    assert ">>>" in docstring.partition("Examples:")[2]


def test_exports():
    functions_and_classes = {name.split(".")[0] for name in SIGNATURES} - {"models"}
    others = {"SolverError", "Status", "Model", "Predictions"}
    assert set(ppfkit.__all__) == functions_and_classes | others
    assert all(getattr(ppfkit, name).__doc__ for name in ppfkit.__all__)


def test_flow_and_head_attributes():
    head = ppfkit.FlowHead(2)
    assert_has_attributes(head.flow, "layers rtol atol method backend max_steps")
    assert head.flow.solve(torch.zeros(1))._fields == ("z", "logdet", "status", "steps")
    assert_has_attributes(head(torch.zeros(2)), "mean mode p_never finite __getitem__")
    assert issubclass(ppfkit.SolverError, RuntimeError)
    assert {status.name: status.value for status in ppfkit.Status} == {
        "SOLVED": 0,
        "NONFINITE_INPUT": 1,
        "STEP_LIMIT": 2,
        "STEP_UNDERFLOW": 3,
        "NONFINITE_WEIGHTS": 4,
    }


def test_events_attributes(events):
    assert_has_attributes(
        events,
        "times marks offsets ids starts ends mark_names resolution epoch oracle lengths gaps "
        "scored __getitem__ __len__",
    )
    assert_has_attributes(events.oracle, "alpha beta branching_ratio")


def test_model_and_prediction_attributes(model, events):
    assert_has_attributes(model, "curve head encoder features hidden mark_names")
    assert isinstance(model.encoder.rnn, torch.nn.LSTM)
    assert set(model.curve[0]) == {"train", "validation"}
    predictions = ppfkit.predict(model, events)
    assert_has_attributes(predictions, "gap gaps marks mark_probabilities sequence position")
    assert format_signature(predictions.marks_given) == "gaps"
    assert format_signature(predictions.intensities) == "waits"
    decoded = ppfkit.PPFP(hidden=2, latent=2).decode(torch.zeros(1, 1, 2))
    assert isinstance(decoded.branches, ppfkit.GapDistribution)


def test_result_keys_and_columns(model, events):
    metrics = (
        "ll ll_stderr ll_time ll_mark oracle_ll oracle_gap mae median_error rmse accuracy "
        "accuracy_given_time coverage_50 coverage_90 ks ks_pvalue n_trained_on n_new_marks "
        "window_end never period otd count_rmse gap_rmse smape"
    )
    assert set(metrics.split()) <= set(ppfkit.evaluate(model, events, horizon_events=2))
    forecast = "id now time_q5 time_q50 time_q95 p_within_horizon p_never mark p_mark_0 n_new_marks"
    assert set(forecast.split()) <= set(ppfkit.forecast(model, events, horizon=1.0).columns)
    scores = "id n_scored ll ll_total surprise reason n_new_marks"
    assert set(scores.split()) <= set(ppfkit.score(model, events).columns)


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(COMMAND_OPTIONS[command].split()) <= set(capsys.readouterr().out.split())

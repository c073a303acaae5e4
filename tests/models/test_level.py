"""The calendar level: its filter, its expected counts, and its use in forecasts."""

import json

import numpy as np
import polars as pl
import pytest
import torch

import ppfkit
from ppfkit.models.inputs.preprocessing import preprocess_events
from ppfkit.models.level import BLOCK_COUNT, CalendarLevel
from ppfkit.training import level_fit

SPAN = 32.0
EXPECTED_COUNTS = np.full(BLOCK_COUNT, 200.0)


def build_marginal_model(events, **settings):
    model = ppfkit.fit(events, hidden=4, epochs=1, progress=False, **settings)
    model.head.zero_history_weights()
    return model


def build_level(levels, expected=EXPECTED_COUNTS):
    return CalendarLevel(SPAN, 1.0, tuple(levels * expected), tuple(expected))


def get_paths(level, now=None, **options):
    """Return [path, block], or without a seed the mean path."""
    times = np.array([level.end if now is None else now])
    return level.build_paths(times, 0.0, torch.device("cpu"), **options).levels.numpy().squeeze()


@pytest.fixture(scope="module")
def events():
    return ppfkit.Poisson(1.0).sample(200, t_end=SPAN, seed=0)


@pytest.fixture(scope="module")
def trained_model(events):
    return build_marginal_model(events)


@pytest.fixture
def model(trained_model, monkeypatch):
    monkeypatch.setattr(trained_model, "calendar_level", trained_model.calendar_level)
    return trained_model


def test_constant_level_has_nearly_the_variance_of_a_poisson_mean():
    paths = get_paths(build_level(1.2), trajectory_count=4000, seed=0)[:, :6].mean(1)
    assert paths.mean() == pytest.approx(1.2, abs=0.003)
    assert 0.9 < paths.var() / 1.2 * EXPECTED_COUNTS.sum() < 2


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_trend_is_continued_and_then_fades(factor):
    levels = factor ** ((np.arange(BLOCK_COUNT + 1) + 0.5) / BLOCK_COUNT)
    path = get_paths(build_level(levels[:-1]))
    assert path[0] == pytest.approx(levels[-1], rel=0.03)
    assert 0.2 < np.log(path[-1] / path[0]) / np.log(factor) < 0.25


def test_seasonal_swing_is_transient_and_a_step_persists():
    blocks = np.arange(BLOCK_COUNT)
    swing = get_paths(build_level(1 + 0.4 * np.cos((blocks - 31) * 2 * np.pi / 6)))
    assert swing[0] > 1.2 and abs(swing[12] - 1) < (swing[0] - 1) / 2
    step = get_paths(build_level(np.where(blocks < 24, 1, 1.4)))
    assert step[12] == pytest.approx(1.4, abs=0.15)


def test_blocks_without_events_do_not_bias_the_mean():
    level = build_level(np.where(np.arange(BLOCK_COUNT) % 4 == 1, 0, 4 / 3))
    assert get_paths(level)[:8].mean() == pytest.approx(1, abs=0.1)


def test_level_uses_no_block_after_now():
    level = build_level(np.where(np.arange(BLOCK_COUNT) < 16, 1, 5))
    levels = [get_paths(level, now)[0] for now in (-5, 0.5, 16.9, SPAN)]
    np.testing.assert_allclose(levels, [1, 1, 1, 5], 0.05)


def test_sampled_paths_have_the_mean_path_and_are_shared_by_sequences():
    level = build_level(np.exp(np.random.default_rng(0).normal(0, 0.1, BLOCK_COUNT).cumsum()))
    paths = level.build_paths(np.full(2, SPAN), 0.0, torch.device("cpu"), 4000, seed=0)
    starts = torch.full((8000,), SPAN, dtype=torch.float64)
    first, second = paths.compute_means(torch.arange(8000), starts, starts + 30).view(2, -1)
    assert torch.equal(first, second) and first.log().std() > 0.15
    assert first.mean().item() == pytest.approx(get_paths(level)[:30].mean(), rel=0.02)


@pytest.mark.parametrize("resolution", [None, 0.5, 2.0])
def test_expected_counts_are_the_compensator_of_each_block(events, resolution):
    if resolution:
        times = [np.rint(times / resolution) * resolution for times in events.sequences()]
        events = ppfkit.read_events(times)
    model, edges = build_marginal_model(events), np.linspace(0, SPAN - 2, 4)
    observed, expected = level_fit._count_events(model, preprocess_events(model, events), edges)
    blocks = np.searchsorted(edges[1:], events.times[events.scored])
    assert observed.tolist() == np.bincount(blocks)[:-1].tolist()
    np.testing.assert_allclose(expected, observed, 0.07)


def test_incomplete_last_day_does_not_lower_the_level():
    sequences = ppfkit.Poisson(1.0).sample(400, t_end=20.1, seed=0).sequences()
    model = build_marginal_model(ppfkit.read_events([np.floor(times) for times in sequences]))
    assert get_paths(model.calendar_level)[0] == pytest.approx(1, abs=0.1)


def test_unexplained_sequence_barely_moves_the_level():
    rng = np.random.default_rng(0)
    times = list(rng.normal(1, 0.01, (100, 40)).cumsum(1))
    events = ppfkit.read_events(times).until(SPAN)
    model = build_marginal_model(events)
    with_silence = ppfkit.read_events([*times, [0.0, 1.0]]).until(SPAN)
    expected, actual = (
        get_paths(level_fit.fit_level(model, log, False)) for log in (events, with_silence)
    )
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("factor", [0.5, 2.0])
def test_level_multiplies_the_intensity_in_forecasts_and_trajectories(model, events, factor):
    model.calendar_level = build_level(factor)
    table = ppfkit.forecast(model, events, horizon=1.0)
    np.testing.assert_allclose(table["p_within_horizon"], -np.expm1(-factor), 0.04)
    np.testing.assert_allclose(table["time_q50"] - SPAN, np.log(2) / factor, 0.04)
    counts = ppfkit.sample_futures(model, events, 20, horizon=5.0).lengths
    assert counts.mean() == pytest.approx(5 * factor, rel=0.04)


def test_forecast_integrates_a_changing_level(model, events):
    model.calendar_level = build_level(0.1 * 3 ** (np.arange(BLOCK_COUNT) / BLOCK_COUNT))
    table = ppfkit.forecast(model, events[:3], horizon=8.0, quantiles=[0.8])
    expected = -np.expm1(-get_paths(model.calendar_level)[:8].sum())
    np.testing.assert_allclose(table["p_within_horizon"], expected, atol=0.01)
    at_quantile = ppfkit.forecast(model, events[:1], horizon=table["time_q80"][0] - SPAN)
    assert at_quantile["p_within_horizon"][0] == pytest.approx(0.8, abs=1e-3)


def test_horizon_below_the_precision_of_the_elapsed_time_raises(model, events):
    with pytest.raises(ValueError, match="too far to resolve a horizon of 1"):
        ppfkit.forecast(model, events, now=1e17, horizon=1)


def test_level_keeps_the_dependence_of_the_mark_on_the_gap():
    rng = np.random.default_rng(0)
    is_long = rng.random((150, 12)) < 0.5
    times = (rng.uniform(1, 2, is_long.shape) * np.where(is_long, 10, 1)).cumsum(1)
    events = ppfkit.read_events(list(times), marks=list(is_long.astype(int)), end="none")
    model = ppfkit.fit(events, hidden=8, epochs=15, progress=False)
    model.calendar_level = CalendarLevel(0.0, 0.0, (2000,), (1000,))
    now = events.last_times + 0.5
    futures = ppfkit.sample_futures(model, events, 10, n_events=2, now=now)
    assert ((futures.gaps > 5) == futures.marks).reshape(-1, 2).mean(0).min() > 0.9


def test_level_uncertainty_widens_the_total_but_leaves_scores(model, events):
    def compute_results():
        counts = ppfkit.sample_futures(model, events, 100, horizon=5.0).lengths
        report = ppfkit.evaluate(model, events[:20], horizon_events=2, progress=False)
        return counts.reshape(len(events), -1).sum(0).std(), report

    model.calendar_level = None
    poisson_std, expected_report = compute_results()
    model.calendar_level = CalendarLevel(0.0, 0.0, (100,), (100,))
    std, report = compute_results()
    assert std == pytest.approx(np.hypot(poisson_std, 0.1 * 1000), rel=0.2)
    assert report == expected_report


def test_level_is_saved_and_does_not_depend_on_the_file(model, events, tmp_path):
    ppfkit.save(model, tmp_path)
    restored = ppfkit.load(tmp_path)
    assert restored.calendar_level == model.calendar_level
    expected = ppfkit.forecast(model, events, horizon=1.0).filter(pl.col("id") == 7)
    actual = ppfkit.forecast(restored, events[7], horizon=1.0)
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize("value", [3, [1, 1, [], [], 0], [1, 1, [1], [-1], 0], [1, "x"]])
def test_invalid_saved_level_is_reported_as_damage(model, tmp_path, value):
    ppfkit.save(model, tmp_path)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calendar_level": value}))
    with pytest.raises(ValueError, match="damaged"):
        ppfkit.load(tmp_path)

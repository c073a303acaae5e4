"""Checks the clock's transform, calibration and training. See also test_gaps.py."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from ppfkit import FlowHead
from ppfkit.distributions.calibration import periodic_rate
from ppfkit.distributions.clock import BIN_COUNT, Clock

WEEK = 168.0  # hours


def is_office_hour(hours):
    return (hours % WEEK < 120) & (hours % 24 >= 9) & (hours % 24 < 17)


def sample_by_thinning(rate, week_count, sequence_count=40):
    """Return gaps and their start times, by thinning a unit-rate process to `rate` <= 1."""
    rng = np.random.default_rng(0)
    proposals = rng.uniform(0, week_count * WEEK, (sequence_count, int(week_count * WEEK)))
    times = [np.sort(row[rng.random(len(row)) < rate(row)]) for row in proposals]
    return np.concatenate([np.diff(t) for t in times]), np.concatenate([t[:-1] for t in times])


@torch.no_grad()
def test_operational_time_equals_the_rate_integral_at_every_scale():
    clock = Clock(WEEK)
    clock.set_log_rates(np.random.default_rng(0).normal(0, 2, BIN_COUNT))
    at = torch.tensor([0, 0.5, 167.999, -3.2, 1.7e9 + 0.1], dtype=torch.float64)
    transform, cumulative_rates = clock(at), np.append(0, clock.rates.cumsum(0)) / 2

    def integrate_rate(hours):
        return hours // WEEK * WEEK + np.interp(
            hours % WEEK, np.linspace(0, WEEK, BIN_COUNT + 1), cumulative_rates
        )

    gaps, start = torch.logspace(-2, 6, 50).double()[:, None], at.numpy() % WEEK
    expected = integrate_rate(start + gaps.numpy()) - integrate_rate(start)
    np.testing.assert_allclose(transform.forward(gaps)[0], expected, 1e-7)
    operational_time, log_rate = transform.forward(torch.tensor(1e-25, dtype=torch.float64))
    np.testing.assert_allclose(operational_time, 1e-25 * log_rate.double().exp(), 1e-6)
    gaps = torch.logspace(-25, 25, 200).double()[:, None]
    np.testing.assert_allclose(
        transform.inverse(transform.forward(gaps)[0]), gaps.expand(-1, 5), 1e-9
    )


def sample_office_hour_fraction(head, at):
    samples = head(torch.ones(len(at), 1), torch.tensor(at)).sample().numpy()
    return is_office_hour(at + samples).mean()


def test_calibration_with_start_times_recovers_office_hours():
    gaps, at = sample_by_thinning(lambda t: 0.002 + 0.3 * is_office_hour(t), 5)
    head = FlowHead(1, 4, period=WEEK)
    head.calibrate(gaps, at=at)
    assert sample_office_hour_fraction(head, at) == pytest.approx(
        is_office_hour(at + gaps).mean(), abs=0.01
    )
    loaded = FlowHead(1, 4, period=1.0)
    loaded.load_state_dict(head.state_dict())
    log_densities = (
        h(torch.ones(len(at), 1), at).log_prob(torch.tensor(gaps)) for h in (head, loaded)
    )
    assert torch.equal(*log_densities)


def test_training_without_calibrated_clock_recovers_office_hours():
    gaps, at = sample_by_thinning(lambda t: 0.002 + 0.3 * is_office_hour(t), 5)
    head = FlowHead(1, 4, period=WEEK)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    head.calibrate(gaps)
    for _ in range(120):
        optimizer.zero_grad()
        head(torch.ones(len(at), 1), at).log_prob(torch.tensor(gaps)).mean().neg().backward()
        optimizer.step()
    assert sample_office_hour_fraction(head, at) > 0.96


@pytest.mark.parametrize(
    ("rate", "week_count"),
    [
        (lambda t: 0.3, 10),
        (lambda t: 0.3, 1),
        (lambda t: 0.1 + 0.9 * ((t > 200) & (t < 215)), 2),
        (lambda t: t / (3 * WEEK), 3),
    ],
    ids=["constant", "one week", "one burst", "trend"],
)
def test_aperiodic_data_give_a_constant_rate(rate, week_count):
    (gaps, at), head = sample_by_thinning(rate, week_count), FlowHead(1, period=WEEK)
    last_times = (at + gaps)[np.diff(at, append=0) < 0]
    head.calibrate(gaps, at=at, waits=week_count * WEEK - last_times, waits_at=last_times)
    np.testing.assert_allclose(head.clock.rates.detach(), 1)


def test_clock_is_disabled_when_it_would_blur_a_timeout():
    _, at = sample_by_thinning(lambda t: 0.3 + 0.2 * np.sin(t * math.tau / 24), 5)
    rng = np.random.default_rng(1)
    gaps = np.where(rng.random(len(at)) < 0.5, 1.0, rng.exponential(size=len(at)))
    gaps += rng.uniform(0, 1e-3, len(at))
    periodic_head, aperiodic_head = FlowHead(1, period=WEEK), FlowHead(1)
    periodic_head.calibrate(gaps, at=at)
    aperiodic_head.calibrate(gaps)
    assert torch.equal(periodic_head.link.log_rates, aperiodic_head.link.log_rates)
    assert not periodic_head.clock.fitted.any() and not periodic_head.clock.terms.requires_grad


@pytest.mark.parametrize(("censored_duration", "expected_count"), [(1.0, 1), (50 * WEEK, 2)])
def test_periodic_rate_is_fitted_once_for_each_input(
    censored_duration, expected_count, monkeypatch
):
    """Removing cured durations changes the input, which requires a second fit."""
    fit = mock.Mock(wraps=periodic_rate._fit_log_rates)
    monkeypatch.setattr(periodic_rate, "_fit_log_rates", fit)
    gaps, at = sample_by_thinning(lambda t: 0.002 + 0.3 * is_office_hour(t), 3)
    head = FlowHead(1, never=True, period=WEEK)
    head.calibrate(gaps, at=at, waits=np.full(40, censored_duration), waits_at=at[:40])
    assert fit.call_count == expected_count and head.clock.fitted.any()


def test_invalid_clock_arguments_are_named_in_errors():
    head, history = FlowHead(2, period=24), torch.ones(3, 2)
    with pytest.raises(ValueError, match="`at`, the time of each last event, is required"):
        head(history)
    with pytest.raises(ValueError, match=r"`at` must broadcast to the batch shape \(3,\)"):
        head(history, torch.ones(3, 1))
    with pytest.raises(ValueError, match="`at` must hold 2 finite times"):
        head.calibrate([1, 2], at=[0, math.nan])
    with pytest.raises(ValueError, match="`waits_at` must hold 1 finite times"):
        head.calibrate([1, 2], at=[0, 1], waits=[3])
    with pytest.raises(ValueError, match="period must be positive and finite, got 0"):
        FlowHead(2, period=0)
    log_densities = head(history, torch.tensor([1, math.nan, 2])).log_prob(1.0)
    assert log_densities.isnan().tolist() == [False, True, False]

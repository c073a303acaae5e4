"""The spline baseline of bench.heads implements the model interface that `fit` uses."""

import pytest
import torch
from scipy import stats

import ppfkit

pytest.importorskip("zuko")
from bench.common.spline import SplineHead, SplinePPF


def test_training_increases_log_likelihood():
    events = ppfkit.Hawkes(0.5, [[0.2, 0.1], [0.1, 0.2]]).sample(40, t_end=5, seed=0)
    model = ppfkit.fit(events, SplinePPF(events.mark_names, 1), epochs=2, progress=False)
    assert model.curve[1]["train"] > model.curve[0]["train"]


@torch.no_grad()
def test_left_truncated_samples_match_survival_function():
    torch.manual_seed(0)
    next_gap, elapsed = SplineHead(3, 2)(torch.randn(2000, 3)), torch.full((2000,), 1.5).double()
    gaps = next_gap.sample(after=elapsed)
    log_survival = next_gap.log_survival_function(gaps) - next_gap.log_survival_function(elapsed)
    assert stats.kstest(log_survival.exp(), "uniform").pvalue > 0.01

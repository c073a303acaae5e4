"""Checks sampling from a mixture of branches with separate flows, for any batch shape."""

import pytest
import torch
from scipy import stats

from ppfkit import FlowHead
from ppfkit.distributions.gap.branch_mixture import BranchMixture, BranchMixtureDistribution


@torch.no_grad()
@pytest.mark.parametrize("batch_shape", [(), (2,), (2, 1)], ids=str)
@pytest.mark.parametrize("after", [None, 0.5, torch.tensor([0.1, 2.0])], ids=str)
def test_samples_follow_the_marginal_survival(batch_shape, after):
    head = FlowHead(3, link="log", conditional=True, hidden=(4,))
    log_weights = torch.randn(*batch_shape, 3).log_softmax(-1)
    distribution = BranchMixture(log_weights, head(torch.randn(*batch_shape, 3, 3))).marginalize()
    assert isinstance(distribution, BranchMixtureDistribution)
    start_log_survival = distribution.log_survival_function(0.0 if after is None else after)
    assert distribution.sample(after=after).shape == start_log_survival.shape
    samples = distribution.sample((2000,), after=after)
    increments = start_log_survival - distribution.log_survival_function(samples)
    assert stats.kstest(increments.reshape(2000, -1), "expon").pvalue.min() > 1e-3


@pytest.mark.parametrize(("row_count", "sample_count"), [(0, 4), (2, 0)])
def test_empty_sample_has_the_right_shape(row_count, sample_count):
    head = FlowHead(3, link="log", conditional=True, hidden=(4,))
    mixture = BranchMixture(torch.zeros(row_count, 3), head(torch.randn(row_count, 3, 3)))
    distribution = mixture.marginalize()
    assert distribution.sample((sample_count,)).shape == (sample_count, row_count)
    assert not distribution.has_rsample

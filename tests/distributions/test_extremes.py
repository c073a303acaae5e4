"""Checks the code paths that only extreme tail values reach."""

import math

import pytest
import torch

from ppfkit import FlowHead
from ppfkit.distributions.latent.families import LogExponential, Normal
from ppfkit.distributions.latent.mixture import Mixture


def test_log_exponential_log_cdf_is_linear_in_the_left_tail():
    u = torch.tensor([-50.0, -200.0])
    torch.testing.assert_close(LogExponential.log_tails(u)[0], u)
    torch.testing.assert_close(LogExponential.icdf_from_logit(u), u)


def test_log_exponential_log_density_is_finite_in_the_right_tail():
    u = torch.tensor([200.0], requires_grad=True)
    log_density = LogExponential.log_density(u)
    assert -math.inf < log_density < -1e20 and torch.autograd.grad(log_density, u)[0].isfinite()


def test_log_prob_is_finite_far_beyond_the_last_knot(head_implementation):
    head = FlowHead(2, 3, flow=False, link="hazard")
    head.calibrate(torch.rand(100))
    log_density = head(torch.zeros(2)).log_prob(torch.tensor(1e200, dtype=torch.float64))
    assert -math.inf < log_density < -1e20


def test_quantile_between_distant_components_has_finite_gradient():
    loc = torch.tensor([-30.0, 30.0], requires_grad=True)
    mixture = Mixture(Normal, loc, torch.zeros(2), torch.full((2,), -math.log(2)))
    root = mixture.attach_implicit_gradient(torch.tensor(0.0), torch.tensor(0.0))
    assert root.item() == pytest.approx(0) and torch.autograd.grad(root, loc)[0].isfinite().all()

"""Fits a density by score matching, which needs its first two derivatives in the input."""

import torch
from torch import Tensor
from torch.distributions import Gumbel, Normal

import ppfkit

torch.manual_seed(0)
target = Gumbel(0.0, 0.7)
train, test = target.sample((20_000,)), target.sample((5000,))
flow = ppfkit.CNF(hidden=(16, 16))


def compute_log_density(x: Tensor) -> Tensor:
    z, logdet = flow(x)
    return Normal(0.0, 1.0).log_prob(z) + logdet


optimizer = torch.optim.Adam(flow.parameters(), 1e-2)
for _ in range(150):
    x = train.clone().requires_grad_()
    (score,) = torch.autograd.grad(compute_log_density(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    loss = (curvature + score**2 / 2).mean()  # Hyvärinen (2005)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

test_log_likelihood, true_log_likelihood = (
    compute_log_density(test).mean(),
    target.log_prob(test).mean(),
)
print(f"log-likelihood {test_log_likelihood:.3f}, true density {true_log_likelihood:.3f}")
assert test_log_likelihood > true_log_likelihood - 0.02

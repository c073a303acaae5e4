"""Plain density estimation: the flow as a torch.distributions.Transform."""

import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal, TransformedDistribution

import ppfkit

torch.manual_seed(0)
target = MixtureSameFamily(Categorical(torch.ones(2)), Normal(torch.tensor([-1.0, 1.0]), 0.3))
train, test = target.sample((5000,)), target.sample((5000,))

flow = ppfkit.CNF()
model = TransformedDistribution(Normal(0.0, 1.0), flow.transform().inv)
optimizer = torch.optim.Adam(flow.parameters(), 1e-2)
for _ in range(400):
    loss = -model.log_prob(train).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

test_log_likelihood, true_log_likelihood = model.log_prob(test).mean(), target.log_prob(test).mean()
print(f"log-likelihood {test_log_likelihood:.3f}, true density {true_log_likelihood:.3f}")
print("samples:", model.sample((3,)))
assert test_log_likelihood > true_log_likelihood - 0.02

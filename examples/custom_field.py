"""A custom field: a few sine waves whose amplitudes change in time."""

import torch
from torch import Tensor, nn
from torch.distributions import Gumbel, Normal, TransformedDistribution

import ppfkit


class Waves(nn.Module):
    def __init__(self, wave_count: int = 6) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.linspace(0.1, 1.5, wave_count))
        self.amplitudes = nn.Parameter(torch.zeros(2, 2 * wave_count))

    def forward(self, z: Tensor, t: Tensor, context: None) -> Tensor:
        angles = z[:, None] * self.frequencies
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        return (waves * (self.amplitudes[0] + t[:, None] * self.amplitudes[1])).sum(1)


torch.manual_seed(0)
target = Gumbel(0.0, 1.0)
train, test = target.sample((20_000,)), target.sample((5000,))

flow = ppfkit.CNF(field=Waves())
model = TransformedDistribution(Normal(0.0, 1.0), flow.transform().inv)
optimizer = torch.optim.Adam(flow.parameters(), 2e-2)
for _ in range(100):
    loss = -model.log_prob(train).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

test_log_likelihood, true_log_likelihood = model.log_prob(test).mean(), target.log_prob(test).mean()
print(f"log-likelihood {test_log_likelihood:.3f}, true density {true_log_likelihood:.3f}")
assert test_log_likelihood > true_log_likelihood - 0.02

"""A FlowHead on a custom encoder: here a causal Transformer over Hawkes gaps."""

import torch
from torch import nn

import ppfkit

torch.manual_seed(0)
process = ppfkit.Hawkes(mu=1.0, alpha=0.8, beta=1.0)
events = process.sample(n_sequences=2200, n_events=30, seed=0)
gaps = torch.tensor(events.gaps, dtype=torch.float32).view(-1, 30)
train, test = gaps[:2000], gaps[2000:]

embed, positions = nn.Linear(1, 32), nn.Embedding(30, 32)
encoder = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
mask = nn.Transformer.generate_square_subsequent_mask(30)
head = ppfkit.FlowHead(features=32)
head.calibrate(train)


def predict_next_gap(gaps: torch.Tensor) -> ppfkit.GapDistribution:
    # Position i sees only the gaps before it.
    previous = nn.functional.pad(gaps, (1, -1))[..., None]
    return head(encoder(embed(3 * previous.sqrt()) + 0.3 * positions.weight, mask, is_causal=True))


optimizer = torch.optim.Adam(nn.ModuleList([embed, positions, encoder, head]).parameters(), 3e-3)
for _ in range(300):
    batch = train[torch.randint(len(train), (64,))]
    loss = -predict_next_gap(batch).log_prob(batch).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    test_log_likelihood = predict_next_gap(test).log_prob(test).mean()
    true_log_likelihood = process.log_likelihood(events[2000:])
    print(f"log-likelihood {test_log_likelihood:.3f}, true process {true_log_likelihood:.3f}")
    print("median of a last gap:", predict_next_gap(test).icdf(0.5)[0, -1].item())
assert test_log_likelihood > true_log_likelihood - 0.1

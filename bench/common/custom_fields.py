"""Three custom vector fields as users write them, each trained on one skewed, bimodal density."""

import functools
import math

import torch
from torch import Tensor, nn

import ppfkit
from bench.common import CACHE_DIRECTORY


class GatedMlp(nn.Module):
    """An MLP in which time gates and shifts each layer, as in FFJORD."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        sizes = (1, width), (width, width), (width, width), (width, 1)
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.time_layers = nn.ModuleList(nn.Linear(1, 2 * outputs) for _, outputs in sizes)

    def forward(self, z: Tensor, t: Tensor, context: None) -> Tensor:
        hidden = z[:, None]
        for depth, (layer, time_layer) in enumerate(
            zip(self.layers, self.time_layers, strict=True)
        ):
            gate, shift = time_layer(t[:, None]).chunk(2, 1)
            hidden = layer(hidden.tanh() if depth else hidden) * gate.sigmoid() + shift
        return hidden[:, 0]


class ResidualNet(nn.Module):
    """A residual network as in diffusion models.

    It has a sinusoidal time embedding, layer norm, SiLU and a zero-initialised output layer.
    """

    frequencies: Tensor

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.pi / 4 * torch.arange(1, 5))
        self.input_layer, self.output_layer = nn.Linear(9, width), nn.Linear(width, 1)
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        )
        nn.init.zeros_(self.output_layer.weight)

    def forward(self, z: Tensor, t: Tensor, context: None) -> Tensor:
        angles = t[:, None] * self.frequencies
        hidden = self.input_layer(torch.cat([z[:, None], angles.sin(), angles.cos()], 1))
        return self.output_layer(nn.functional.silu(hidden + self.block(hidden)))[:, 0]


class RadialBasisField(nn.Module):
    """Gaussian radial basis functions whose heights are linear in time, minus `decay * z`."""

    def __init__(self, basis_count: int = 32) -> None:
        super().__init__()
        self.centers = nn.Parameter(torch.linspace(-4, 4, basis_count))
        self.heights = nn.Parameter(torch.zeros(2, basis_count))
        self.decay = nn.Parameter(torch.tensor([0.1]))

    def forward(self, z: Tensor, t: Tensor, context: None) -> Tensor:
        basis = torch.exp(-2 * (z[:, None] - self.centers) ** 2)
        return (basis * (self.heights[0] + t[:, None] * self.heights[1])).sum(1) - self.decay * z


CUSTOM_FIELDS: dict[str, type[nn.Module]] = {
    "gated MLP": GatedMlp,
    "residual net": ResidualNet,
    "bumps": RadialBasisField,
}


def sample_target_density(count: int) -> Tensor:
    """Sample the training density, a mixture of two Gumbel distributions. `count` is the seed."""
    generator = torch.Generator().manual_seed(count)
    x = torch.empty(count).exponential_(generator=generator).log()
    return (x + 3 * torch.randint(2, (count,), generator=generator) - 1) / 2


def train_flow(flow: ppfkit.CNF) -> ppfkit.CNF:
    x, optimizer = sample_target_density(4000), torch.optim.Adam(flow.parameters(), 3e-3)
    for _ in range(300):
        z, logdet = flow(x)
        optimizer.zero_grad()
        (0.5 * z * z - logdet).mean().backward()
        optimizer.step()
    return flow


@functools.cache
def load_trained_field(name: str) -> nn.Module:
    """Load a field of `CUSTOM_FIELDS` from the cache directory, training it on first use."""
    torch.manual_seed(0)
    field, path = CUSTOM_FIELDS[name](), CACHE_DIRECTORY / "custom_fields" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        train_flow(ppfkit.CNF(field=field))
        torch.save(field.state_dict(), path)
    field.load_state_dict(torch.load(path))
    return field

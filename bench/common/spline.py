"""A baseline: the `ppf` model with zuko's neural spline flow as its head."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import zuko
from torch import Tensor

import ppfkit
from ppfkit.distributions.heads import GapHead
from ppfkit.distributions.latent.families import Normal
from ppfkit.models.inputs.batching import Batch
from ppfkit.models.inputs.preprocessing import get_censoring_time

BIN_COUNT = 32
_MIN_Z = -60.0  # The finite substitute for z = -inf, which a gap of zero maps to.


class SplineGapDistribution:
    """A spline flow from the standardised log gap to a standard normal.

    It implements the subset of `GapDistribution` that `fit` needs.
    """

    def __init__(self, head: "SplineHead", history: Tensor) -> None:
        self.head, self.history, self.batch_shape = head, history, history.shape[:-1]
        self.splines = head.splines(history.double()).transform
        self.shift, self.scale = head.shift, head.scale

    def __getitem__(self, index: Any) -> "SplineGapDistribution":
        return SplineGapDistribution(self.head, self.history[index])

    def sample(self, after: Tensor | None = None) -> Tensor:
        survival = torch.rand(self.batch_shape, dtype=torch.float64)
        if after is not None:
            survival = survival * self.log_survival_function(after).exp()
        standardized = self.splines.inv(-torch.special.ndtri(survival)[..., None])[..., 0]
        return (standardized * self.scale + self.shift).exp()

    def _transform_gaps(self, gaps: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and log dz/dgap."""
        log_gaps = gaps.where(gaps > 0, 1).log()
        z, logdet = self.splines.call_and_ladj(((log_gaps - self.shift) / self.scale)[..., None])
        return z[..., 0].where(gaps > 0, _MIN_Z), logdet - log_gaps - self.scale.log()

    def log_prob(self, gaps: Tensor) -> Tensor:
        z, logdet = self._transform_gaps(gaps)
        return Normal.log_density(z) + logdet

    def log_survival_function(self, gaps: Tensor) -> Tensor:
        return Normal.log_tails(self._transform_gaps(gaps)[0])[1]

    def log_cell_density(self, gaps: Tensor, width: float) -> Tensor:
        low, high = self._transform_gaps(torch.stack([gaps - width / 2, gaps + width / 2]))[0]
        return Normal.log_interval_prob(low, high, (high - low).log()) - math.log(width)


class SplineHead(GapHead):
    """The splines run in float64, because a narrow cell's probability is a small difference."""

    def __init__(self, features: int, transform_count: int) -> None:
        super().__init__(features, 1)
        del self.linear
        splines = zuko.flows.NSF(1, features, bins=BIN_COUNT, transforms=transform_count)
        self.splines = splines.double()

    def forward(self, history: Tensor, at: Any = None) -> Any:
        return SplineGapDistribution(self, history)


class SplinePPF(ppfkit.PPF):
    def __init__(self, marks: Sequence[str], transform_count: int) -> None:
        super().__init__(marks, flow=False)
        self.head = SplineHead(self.head.linear.in_features, transform_count)

    def compute_censored_log_likelihoods(
        self, batch: Batch, states: Tensor, samples: int
    ) -> Tensor:
        """Sum the survival over the marks, since spline flows cannot merge into one mixture."""
        if not len(batch.censored_durations):
            return states.new_zeros(0)
        next_event = self.predict(states[batch.final_steps])
        censoring_times = get_censoring_time(batch.censored_durations, self.resolution)[:, None]
        log_survival = next_event.branches.log_survival_function(censoring_times)
        return (next_event.log_weights + log_survival).logsumexp(1).to(states.dtype)

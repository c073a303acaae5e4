"""A mixture of gap distributions over branches, which are marks or latent samples."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ppfkit.distributions.latent.mixture import BaseDistribution
from ppfkit.distributions.transforms import ComposeTransform, FlowTransform

from .continuous import GapDistribution, Shape, Value, compute_gap_log_likelihood

# These counts narrow the range of the branches' log quantiles to the precision of each dtype.
_BISECTION_STEP_COUNTS = {torch.float32: 26, torch.float64: 50}
_SAMPLE_CHUNK_SIZE = 1 << 17
_MODE_REFINEMENT_COUNT, _MODE_REFINEMENT_FACTOR = 5, 4


def sample_categorical(probabilities: Tensor, sample_shape: Shape = ()) -> Tensor:
    """Sample indices [*sample_shape, *batch] from `probabilities` [*batch, category].

    It uses one random number for each sample, where `torch.multinomial` uses one for each category.
    """
    bounds = probabilities.cumsum(-1)
    *batch_shape, category_count = bounds.shape
    sample_count = math.prod(sample_shape)
    uniform = torch.rand(*batch_shape, sample_count, dtype=bounds.dtype, device=bounds.device)
    indices = torch.searchsorted(bounds, uniform * bounds[..., -1:], right=True)
    return indices.clamp(max=category_count - 1).movedim(-1, 0).view((*sample_shape, *batch_shape))


class BranchMixture(NamedTuple):
    """The joint distribution of a branch and a gap.

    Times have shape [..., *batch], and per-branch results [..., *batch, branch].
    """

    log_weights: Tensor  # [*batch, branch]
    branches: GapDistribution  # of batch shape [*batch, branch]

    def marginalize(self) -> GapDistribution:
        """Return the distribution of the gap alone.

        Branches that share a flow are merged into one base mixture, which needs only one solve.
        """
        last = self.branches.transform.parts[-1]
        has_branch_flows = isinstance(last, FlowTransform) and not last.is_shared
        if has_branch_flows and self.log_weights.shape[-1] > 1:
            return BranchMixtureDistribution(self)
        transform = self.branches.transform.map_tensors(lambda tensor: tensor.squeeze(-2))
        return self.branches.rebuild(self.branches.base.merge_branches(self.log_weights), transform)

    def compute_joint_log_likelihood(self, gaps: Tensor, resolution: float | None) -> Tensor:
        """Return log p(branch, gap), with the cell density if there is a `resolution`."""
        log_likelihood = compute_gap_log_likelihood(self.branches, gaps[..., None], resolution)
        return self.log_weights + log_likelihood

    def compute_joint_log_survival(self, elapsed: Tensor) -> Tensor:
        """Return log P(branch, gap > elapsed)."""
        return self.log_weights + self.branches.log_survival_function(elapsed[..., None])

    def compute_branch_probabilities(self, elapsed: Tensor | None = None) -> Tensor:
        """Return P(branch | gap > elapsed)."""
        if elapsed is None:
            return self.log_weights.softmax(-1)
        return self._compute_posterior_logits(elapsed)[0].softmax(-1)

    def _compute_posterior_logits(self, elapsed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the joint log survival as two terms, of which the second is the same for all.

        After a long time, their sum is too large to resolve the weights.
        """
        log_survival = self.branches.log_survival_function(elapsed[..., None])
        offset = log_survival.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
        return self.log_weights + (log_survival - offset), offset

    def compute_log_intensities(self, elapsed: Tensor) -> tuple[Tensor, Tensor]:
        """Return each branch's log cause-specific hazard, and the joint log survival.

        That hazard is P(branch | gap > elapsed) times the branch's hazard at `elapsed`.
        """
        log_hazards = self.branches.log_hazard(elapsed[..., None])
        logits, offset = self._compute_posterior_logits(elapsed)
        return logits.log_softmax(-1) + log_hazards, logits + offset

    def sample(
        self, elapsed: Tensor | None = None, sample_shape: Shape = ()
    ) -> tuple[Tensor, Tensor]:
        """Return gaps and branch indices [*sample_shape, *batch], conditional on gap > elapsed."""
        probabilities = self.compute_branch_probabilities(elapsed)
        branch_indices = sample_categorical(probabilities, sample_shape)
        batch_shape, device = probabilities.shape[:-1], probabilities.device
        batch_indices = [
            torch.arange(size, device=device).view(size, *[1] * (len(batch_shape) - 1 - dim))
            for dim, size in enumerate(batch_shape)
        ]
        return self.branches[*batch_indices, branch_indices].sample(after=elapsed), branch_indices


class BranchMixtureDistribution(GapDistribution):
    """The marginal gap of branches with separate flows. Each method costs a solve per branch."""

    has_rsample = False

    def __init__(self, mixture: BranchMixture) -> None:
        self.mixture, (self.log_weights, self.branches) = mixture, mixture
        branches = mixture.branches
        super().__init__(branches.base, branches.transform, branches.batch_shape[:-1])

    def rebuild(self, base: BaseDistribution, transform: ComposeTransform) -> Self:
        return type(self)(BranchMixture(self.log_weights, self.branches.rebuild(base, transform)))

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        branch_count = self.log_weights.shape[-1]

        def map_branch_tensor(tensor: Tensor) -> Tensor:
            expanded = tensor.expand(*self.branches.batch_shape, -1)
            return function(expanded.flatten(-2)).unflatten(-1, (branch_count, -1))

        branches = self.branches.map_tensors(map_branch_tensor)
        return type(self)(BranchMixture(function(self.log_weights), branches))

    def to_float64(self, elapsed: Tensor) -> Self:
        branches = self.branches.to_float64(self._add_branch_dim(elapsed))
        return type(self)(BranchMixture(self.log_weights.double(), branches))

    def _add_branch_dim(self, value: Value) -> Tensor:
        return self._as_tensor(value)[..., None]

    def _average_branches(self, values: Tensor) -> Tensor:
        is_infinite = values == math.inf  # even if the branch's weight underflows
        average = (values.masked_fill(is_infinite, 0) * self.log_weights.exp()).sum(-1)
        return average.masked_fill(is_infinite.any(-1), math.inf)

    def log_prob(self, value: Value) -> Tensor:
        return self.mixture.compute_joint_log_likelihood(self._as_tensor(value), None).logsumexp(-1)

    def cdf(self, value: Value) -> Tensor:
        return self._average_branches(self.branches.cdf(self._add_branch_dim(value))).clamp(max=1)

    def log_survival_function(self, value: Value) -> Tensor:
        joint_log_survival = self.mixture.compute_joint_log_survival(self._as_tensor(value))
        return joint_log_survival.logsumexp(-1).clamp(max=0)

    def log_hazard(self, value: Value) -> Tensor:
        return self.mixture.compute_log_intensities(self._as_tensor(value))[0].logsumexp(-1)

    def _compute_log_interval_prob(self, low: Tensor, high: Tensor) -> Tensor:
        log_masses = self.branches.log_interval_prob(*map(self._add_branch_dim, (low, high)))
        return (log_masses + self.log_weights).logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        return self._average_branches(self.branches.mean)

    def _compute_restricted_mean(self, limit: Tensor) -> Tensor:
        return self._average_branches(self.branches.restricted_mean(self._add_branch_dim(limit)))

    @property
    def mode(self) -> Tensor:
        # Start from the best of the branches' modes, then search successively finer grids.
        candidates = self.branches.mode.movedim(-1, 0)
        offsets = torch.linspace(-1, 1, 2 * _MODE_REFINEMENT_FACTOR + 1, device=candidates.device)
        offsets = offsets.view(-1, *[1] * len(self.batch_shape))
        for level in range(_MODE_REFINEMENT_COUNT + 1):
            best = candidates.gather(0, self.log_prob(candidates).argmax(0, keepdim=True))
            candidates = best * (offsets / _MODE_REFINEMENT_FACTOR**level).exp()
        return self.branches.round_to_cell_midpoint(best[0]).to(best.dtype)

    @torch.no_grad()
    def _icdf_from_logit(self, logit: Tensor) -> Tensor:
        branch_quantiles = self.branches._icdf_from_logit(self._add_branch_dim(logit))
        low, high = branch_quantiles.double().log().aminmax(dim=-1)
        is_upper = logit > 0  # For precision, bisect on the smaller tail.
        target_log_tail = torch.nn.functional.logsigmoid(-logit.abs())
        for _ in range(_BISECTION_STEP_COUNTS[logit.dtype]):
            midpoint = (low + high) / 2
            gap = midpoint.exp()
            log_tail = self._compute_log_interval_prob(
                gap.where(is_upper, 0), gap.masked_fill(is_upper, math.inf)
            )
            is_below = (log_tail > target_log_tail) == is_upper
            low, high = midpoint.where(is_below, low), high.where(is_below, midpoint)
        return ((low + high) / 2).exp().to(logit.dtype)

    def sample(self, sample_shape: Shape = (), after: Value | None = None) -> Tensor:
        elapsed = None
        if after is not None:  # The branches' samples take the dtype of this tensor.
            elapsed = self._as_tensor(after).to(self._promote_dtype(after))
        shape = torch.broadcast_shapes(self.batch_shape, () if elapsed is None else elapsed.shape)
        sample_count = math.prod(sample_shape)
        if not sample_count * shape.numel():
            return self.log_weights.new_empty((*sample_shape, *shape))
        chunk_size = max(1, _SAMPLE_CHUNK_SIZE // shape.numel())
        with torch.no_grad():
            mixture = self.expand(shape).mixture
            chunks = [
                mixture.sample(elapsed, (min(chunk_size, sample_count - start),))[0]
                for start in range(0, sample_count, chunk_size)
            ]
        return torch.cat(chunks).view((*sample_shape, *shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        raise NotImplementedError(
            "rsample is not supported for a mixture of branches with separate flows, because the "
            "choice of branch has no gradient; use sample"
        )

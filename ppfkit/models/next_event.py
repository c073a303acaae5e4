"""The joint distribution of the next event's gap and mark, and sampling from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.distributions.cure import CureFraction, CureModelDistribution, add_cure_fraction
from ppfkit.distributions.gap.branch_mixture import BranchMixture, sample_categorical
from ppfkit.distributions.gap.continuous import GapDistribution
from ppfkit.distributions.gap.discretized import remove_grid

PRIOR_SAMPLE_COUNT = 100  # The default number of latent samples in a VAE's prediction.


def make_uniform_log_weights(branch_values: Tensor) -> Tensor:
    """Return equal log weights [step, branch] for `branch_values` of shape [step, branch, ...]."""
    return branch_values.new_full(branch_values.shape[:2], -math.log(branch_values.shape[1]))


def sample_scaled_hazard(
    distribution: GapDistribution, elapsed: Tensor | None, hazard_factors: Tensor
) -> Tensor:
    """Draw gaps above `elapsed`, from where the hazard is multiplied by `hazard_factors`."""
    levels = 1 - torch.rand_like(hazard_factors) ** (1 / hazard_factors)
    return distribution.icdf(levels.clamp(max=1 - torch.finfo(levels.dtype).eps), elapsed)


class NextEventDistribution(NamedTuple):
    """A mixture of branches, within each of which the gap and the mark are independent.

    A branch is a mark for `PPF` and a latent sample for the VAEs. The other models have one branch.
    The branches and the mark probabilities are conditional on there being a next event.

    Attributes:
        log_weights: [step, branch], the log mixture weights.
        branches: The distribution of the gap in each branch, with batch shape [step, branch].
        branch_mark_log_probs: [step, branch, mark], or None if the branches are the marks.
        cure_logits: [step, 1], the log odds that there is no next event, or None if there is one.
    """

    log_weights: Tensor
    branches: GapDistribution
    branch_mark_log_probs: Tensor | None
    cure_logits: Tensor | None = None

    @staticmethod
    def concatenate(distributions: "list[NextEventDistribution]") -> "NextEventDistribution":
        """Join `distributions` along the step dimension."""
        log_weights, branches, *optional_fields = zip(*distributions, strict=True)
        return NextEventDistribution(
            torch.cat(log_weights),
            GapDistribution.concatenate(list(branches)),
            *(None if tensors[0] is None else torch.cat(tensors) for tensors in optional_fields),
        )

    @property
    def _mixture(self) -> BranchMixture:
        return BranchMixture(self.log_weights, self.branches)

    @property
    def gap(self) -> GapDistribution:
        """The marginal distribution of the gap, which does not depend on the next mark."""
        return add_cure_fraction(self._mixture.marginalize(), self.cure_logits)

    def _distribute_over_marks(self, branch_values: Tensor) -> Tensor:
        """Convert probabilities or rates [..., step, branch] to [..., step, mark]."""
        if self.branch_mark_log_probs is None:
            return branch_values
        return (branch_values[..., None, :] @ self.branch_mark_log_probs.exp()).squeeze(-2)

    def compute_mark_probabilities(self, elapsed: Tensor | None = None) -> Tensor:
        """Return [step, mark], conditional on the gap exceeding `elapsed` [step]."""
        return self._distribute_over_marks(self._mixture.compute_branch_probabilities(elapsed))

    def compute_joint_log_likelihoods(self, gaps: Tensor, resolution: float | None) -> Tensor:
        """Return the uncured log p(branch, gap) [..., step, branch] of `gaps` [..., step]."""
        return self._mixture.compute_joint_log_likelihood(gaps, resolution)

    def compute_mark_posterior(self, joint_log_likelihoods: Tensor) -> Tensor:
        """Return p(mark | gap) [..., step, mark], from `compute_joint_log_likelihoods`."""
        return self._distribute_over_marks(joint_log_likelihoods.softmax(-1))

    def compute_intensities(self, elapsed: Tensor) -> Tensor:
        """Return [..., step, mark] at `elapsed` [..., step]. At zero, the right-hand limit."""
        elapsed = elapsed.masked_fill(elapsed == 0, torch.finfo(self.log_weights.dtype).tiny)
        log_intensities, joint_log_survival = self._mixture.compute_log_intensities(elapsed)
        intensities = log_intensities.exp()
        if self.cure_logits is not None:
            log_survival = joint_log_survival.logsumexp(-1, keepdim=True)
            hazard_factor = CureFraction(self.cure_logits).compute_hazard_factor(log_survival)
            intensities = intensities * hazard_factor
        return self._distribute_over_marks(intensities)

    def predict_mark(self) -> Tensor:
        """Return each step's mark by the PPF paper's rule: a weighted vote of the branches."""
        if self.branch_mark_log_probs is None:
            return self.log_weights.argmax(1)
        branch_marks = self.branch_mark_log_probs.argmax(2)
        votes = torch.zeros_like(self.branch_mark_log_probs[:, 0])
        return votes.scatter_add(1, branch_marks, self.log_weights.exp()).argmax(1)

    def sample_scaled(
        self, elapsed: Tensor | None, hazard_factors: Tensor, resolution: float | None
    ) -> tuple[Tensor, Tensor]:
        """Draw as `sample` does, with each intensity times `hazard_factors` from `elapsed` on.

        The caller rounds the gaps to `resolution`.
        """
        unrounded = self._replace(branches=remove_grid(self.branches, resolution))
        gaps = sample_scaled_hazard(unrounded.gap, elapsed, hazard_factors)
        joint = unrounded.compute_joint_log_likelihoods(gaps.where(gaps.isfinite(), 1), None)
        return gaps, sample_categorical(self.compute_mark_posterior(joint))

    def sample(self, elapsed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Draw each step's gap, above `elapsed`, and mark. With no next event, the gap is inf."""
        gaps, branch_indices = self._mixture.sample(elapsed)
        if self.cure_logits is not None:
            cure_model = CureModelDistribution(self._mixture.marginalize(), self.cure_logits)
            gaps = cure_model.sample_cured(gaps, elapsed)
        if self.branch_mark_log_probs is None:
            return gaps, branch_indices
        steps = torch.arange(len(branch_indices), device=branch_indices.device)
        return gaps, sample_categorical(self.branch_mark_log_probs[steps, branch_indices].exp())

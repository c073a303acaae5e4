"""The calendar level: a factor on the intensity of all sequences, which varies over calendar time.

It is estimated from the observed and expected event counts in equal blocks of the training window,
by a state-space model. The log level is the sum of a random walk with a linear trend and of a
transient, a stationary AR(1) process. Their parameters are averaged over a posterior on a grid.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK_COUNT = 32  # In the training window, and in a forecast before its level becomes constant.
# Each component is present with this prior probability, and then uniform over its grid.
_WALK_PROBABILITY, _TREND_PROBABILITY, _TRANSIENT_PROBABILITY = 0.5, 0.2, 0.1
_WALK_STDS, _TREND_STDS = np.geomspace(0.2, 0.8, 4), (0.5, 1.5)  # over the window
_TRANSIENT_STDS, _TRANSIENT_CORRELATIONS = np.geomspace(0.025, 0.8, 6), (0.0, 0.5, 0.8)
_INITIAL_VARIANCE = 0.25
_TREND_DAMPING = 1 - 4 / BLOCK_COUNT  # The fraction of a forecast's slope that a block retains.
_MIN_EXPECTED_COUNT = 1e-6  # A block with fewer is skipped.
_BLOCK_TOLERANCE = 1e-6  # The rounding error of a calendar time, in blocks.
_MAX_PATH_COUNT = 4096  # Further trajectories of a sequence reuse the paths.


class _Posterior(NamedTuple):
    """A normal state (walk, slope, transient) for each grid point, at the middle of a block."""

    log_weights: np.ndarray  # [point]
    noise_variances: np.ndarray  # [point, 3], added to the state in each block
    correlations: np.ndarray  # [point], of the transient in consecutive blocks
    means: np.ndarray  # [point, 3]
    covariances: np.ndarray  # [point, 3, 3]

    @classmethod
    def build_prior(cls, is_constant: bool) -> "_Posterior":
        def list_choices(probability: float, values: list[Any], zero: Any) -> list[Any]:
            choices = [(1 - probability, zero), *((probability / len(values), v) for v in values)]
            return choices[:1] if is_constant else choices

        transients = list(itertools.product(_TRANSIENT_STDS**2, _TRANSIENT_CORRELATIONS))
        grid = itertools.product(
            list_choices(_WALK_PROBABILITY, [std**2 / BLOCK_COUNT for std in _WALK_STDS], 0),
            list_choices(_TREND_PROBABILITY, [(std / BLOCK_COUNT) ** 2 for std in _TREND_STDS], 0),
            list_choices(_TRANSIENT_PROBABILITY, transients, (0, 0)),
        )
        rows = [(p * q * r, walk, slope, *rest) for (p, walk), (q, slope), (r, rest) in grid]
        probabilities, walk, slope, transient, correlations = np.array(rows).T
        variances = np.stack([np.full_like(walk, _INITIAL_VARIANCE), slope, transient], 1)
        noise_variances = np.stack([walk, 0 * slope, transient * (1 - correlations**2)], 1)
        covariances = variances[:, None] * np.eye(3)
        return cls(np.log(probabilities), noise_variances, correlations, 0 * variances, covariances)

    @property
    def weights(self) -> np.ndarray:
        return torch.from_numpy(self.log_weights).softmax(0).numpy()

    def build_transitions(self, trend_damping: float) -> np.ndarray:
        transitions = np.tile(
            [[1.0, 1, 0], [0, trend_damping, 0], [0, 0, 0]], (len(self.means), 1, 1)
        )
        transitions[:, 2, 2] = self.correlations
        return transitions

    def advance(self, trend_damping: float = 1.0) -> "_Posterior":
        transitions = self.build_transitions(trend_damping)
        covariances = transitions @ self.covariances @ transitions.mT
        return self._replace(
            means=np.matvec(transitions, self.means),
            covariances=covariances + self.noise_variances[:, None] * np.eye(3),
        )

    def get_log_level_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance [point] of the walk plus the transient."""
        return self.means[:, ::2].sum(1), self.covariances[:, ::2, ::2].sum((1, 2))

    def update(self, observed: float, expected: float) -> "_Posterior":
        """Condition on a Poisson count, by linear Bayes (West, Harrison and Migon, 1985).

        The level is approximated by a gamma variable with the same mean, so the count's predictive
        distribution is negative binomial.
        """
        log_level, variance = self.get_log_level_moments()
        shape, odds = 1 / variance, expected * np.exp(log_level) * variance
        log_gammas = torch.from_numpy(np.stack([shape + observed, shape])).lgamma().numpy()
        log_likelihood = observed * np.log(odds) - (shape + observed) * np.log1p(odds)
        covariance = self.covariances[:, :, ::2].sum(2)  # of the state with the log level
        gain = covariance / (variance * (1 + 1 / odds))[:, None]
        # The walk's update is linear in the count. An update of logarithms alone would converge to
        # the geometric mean of the blocks, which one block without events could pull far down.
        innovation = observed * variance / odds - 1
        step = np.log1p((gain[:, 0] + gain[:, 2]) * innovation)
        walk_step = np.log1p(gain[:, 0].clip(0, 1 - 1e-9) * innovation)
        slope_step = covariance[:, 1] * step / variance
        return self._replace(
            log_weights=self.log_weights + log_likelihood + log_gammas[0] - log_gammas[1],
            means=self.means + np.stack([walk_step, slope_step, step - walk_step], 1),
            covariances=self.covariances - gain[:, :, None] * covariance[:, None],
        )

    def _iterate_future_blocks(self) -> Iterator["_Posterior"]:
        posterior = self
        for _ in range(BLOCK_COUNT):
            yield (posterior := posterior.advance(_TREND_DAMPING))

    def compute_mean_path(self) -> np.ndarray:
        """Return the expected level in each later block."""
        log_levels = [block.get_log_level_moments()[0] for block in self._iterate_future_blocks()]
        return np.exp(log_levels) @ self.weights

    def sample_paths(self, path_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return levels [path, block], in antithetic pairs, so that a few have the right mean."""
        points = rng.choice(len(self.means), -(-path_count // 2), p=self.weights)
        selected = _Posterior(*(field[points] for field in self))
        noise = rng.standard_normal((BLOCK_COUNT + 1, len(points), 3))
        deviations = np.matvec(
            np.linalg.cholesky(selected.covariances + 1e-12 * np.eye(3)), noise[0]
        )
        transitions, log_levels = selected.build_transitions(_TREND_DAMPING), []
        for block, block_noise in zip(selected._iterate_future_blocks(), noise[1:], strict=True):
            deviations = (
                np.matvec(transitions, deviations) + block_noise * block.noise_variances**0.5
            )
            mean, variance = block.get_log_level_moments()
            log_levels.append(mean - variance / 2 + np.outer([1, -1], deviations[:, ::2].sum(1)))
        return np.exp(log_levels).T.reshape(-1, BLOCK_COUNT)[:path_count]


@functools.lru_cache(maxsize=8)
def _filter_counts(observed: tuple[float, ...], expected: tuple[float, ...]) -> list[_Posterior]:
    """Return the posterior before any block, which is a level of one, and after each block."""
    posterior, certain = _Posterior.build_prior(len(observed) == 1), _Posterior.build_prior(True)
    posteriors = [certain._replace(covariances=0 * certain.covariances)]
    for count, expected_count in zip(observed, expected, strict=True):
        posterior = posterior.advance()
        if expected_count > _MIN_EXPECTED_COUNT:
            posterior = posterior.update(count, expected_count)
        posteriors.append(posterior)
    return posteriors


class LevelPaths(NamedTuple):
    """Paths of the level, constant within each block and after the last one."""

    levels: Tensor  # [origin * path, block]
    integrals: Tensor  # [origin * path, block], up to the start of each block
    first_paths: Tensor  # [sequence], the first path with the sequence's origin
    origins: Tensor  # [sequence], the time at which its paths start
    trajectory_count: int  # per sequence
    block_duration: float

    def compute_means(self, trajectories: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Return the mean level from `starts` to `ends`. Trajectories are numbered by sequence."""
        sequences = trajectories // self.trajectory_count
        paths = self.first_paths[sequences] + trajectories % self.trajectory_count % _MAX_PATH_COUNT
        times = (torch.stack([starts, ends]) - self.origins[sequences]) / self.block_duration
        blocks = times.nan_to_num(0).clamp(0, BLOCK_COUNT - 1).long()
        entries = paths * BLOCK_COUNT + blocks
        levels = self.levels.take(entries)
        integrals = self.integrals.take(entries) + levels * (times - blocks)
        means = (integrals[1] - integrals[0]) / (times[1] - times[0])
        return means.where(blocks[1] > blocks[0], levels[0])


class CalendarLevel(NamedTuple):
    """The event counts from which the level is estimated.

    Attributes:
        end: The calendar time at which the last block ends.
        block_duration: It is 0 for data without a common calendar, which form a single block.
        observed: The number of events in each block.
        expected: The number that the model expected there.
        has_fixed_age: The argument of `Model.copy_for_forecast` with which that was computed.
    """

    end: float
    block_duration: float
    observed: tuple[float, ...]
    expected: tuple[float, ...]
    has_fixed_age: bool = False

    @classmethod
    def from_json(cls, data: list[Any]) -> "CalendarLevel":
        """Rebuild a level from nested lists. Raise `ValueError` if they are not a valid one."""
        end, block_duration, *counts, has_fixed_age = data
        observed, expected = (tuple(map(float, values)) for values in counts)
        sizes = np.array([abs(end), block_duration, *observed, *expected])
        is_in_range = ((sizes >= 0) & (sizes < math.inf)).all()
        if not (is_in_range and 0 < len(observed) == len(expected) <= BLOCK_COUNT):
            raise ValueError(f"its calendar_level cannot be {data!r:.80}")
        return cls(end, block_duration, observed, expected, bool(has_fixed_age))

    def build_paths(
        self,
        times: np.ndarray,
        calendar_offset: float,
        device: torch.device,
        trajectory_count: int = 1,
        seed: int | None = None,
    ) -> LevelPaths:
        """Return the paths for forecasts from `times`: sampled ones or, with no seed, the mean.

        Each sequence's paths depend only on the blocks that had ended by its time.
        """
        posteriors, duration = _filter_counts(self.observed, self.expected), self.block_duration
        end = self.end - calendar_offset
        lags = np.ceil(np.nan_to_num(end - times) / (duration or math.inf) - _BLOCK_TOLERANCE)
        lags = lags.clip(0, len(self.observed)).astype(int)
        distinct_lags, indices = np.unique(lags, return_inverse=True)
        path_count = min(trajectory_count, _MAX_PATH_COUNT)

        def build_levels(posterior: _Posterior) -> np.ndarray:
            if seed is None:
                return posterior.compute_mean_path()
            return posterior.sample_paths(path_count, np.random.default_rng(seed % 2**64))

        levels = np.array([build_levels(posteriors[-1 - lag]) for lag in distinct_lags])
        levels = levels.reshape(-1, BLOCK_COUNT)
        arrays = levels, levels.cumsum(1) - levels, indices * path_count, end - lags * duration
        tensors = (torch.from_numpy(array).to(device) for array in arrays)
        return LevelPaths._make([*tensors, trajectory_count, duration or math.inf])

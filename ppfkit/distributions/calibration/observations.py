"""Validates the arguments of `calibrate`, and detects the grid to which the gaps are rounded."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from ppfkit.data.resolution import find_grid_step
from ppfkit.distributions.grid import Grid

# A grid is used only if this fraction of the gaps repeat another gap. Without repeated values, a
# density cannot overfit by concentrating on the grid points.
_MIN_REPEAT_FRACTION = 0.05
_MIN_DISTINCT_VALUE_COUNT = 5  # Fewer values could be evenly spaced by coincidence.
_PHASE_OFFSET = 1e-3  # in steps
_GRID_SAMPLE_SIZE = 1 << 16
_MAX_DURATION = 1e30  # leaves range in float32 for the tail

# A zero gap denotes the half cell [0, step / 2), so it is replaced by that interval's midpoint.
TIE_STEP_FRACTION = 1 / 4


class PeriodicRate(NamedTuple):
    period: float
    log_rates: np.ndarray  # in each bin, up to a constant; all zero if there is no periodicity


class Observations(NamedTuple):
    """The validated calibration data."""

    gaps: np.ndarray  # all positive
    censored_durations: np.ndarray
    groups: np.ndarray  # each gap's cross-validation group, numbered from zero
    grid: Grid
    # The time at which each gap and each censored duration began, if available.
    start_times: np.ndarray | None = None
    censored_start_times: np.ndarray | None = None
    # The fit of `attach_periodic_rate` to the other fields. Reset it when replacing one of them.
    periodic_rate: PeriodicRate | None = None

    @property
    def is_periodic(self) -> bool:
        """Whether a periodic rate is attached and is not constant."""
        return self.periodic_rate is not None and bool(self.periodic_rate.log_rates.any())

    def sort_durations(self) -> "Durations":
        return Durations(np.sort(self.gaps), np.sort(self.censored_durations))


class Durations(NamedTuple):
    """Positive gaps and right-censored durations, each sorted."""

    gaps: np.ndarray
    censored: np.ndarray

    def count_events_and_exposure(self, edges: np.ndarray) -> np.ndarray:
        """Return [3, bin]: the events, the exposure, and the durations that survive each bin.

        A bin extends from its edge to the next one, and the last bin to infinity.
        """
        counts = np.zeros((3, len(edges)))
        for durations in self:
            offsets = np.append(np.searchsorted(durations, edges), len(durations))
            exits, survivors = np.diff(offsets), len(durations) - offsets[1:]
            exit_exposure = np.diff(np.append(0, durations.cumsum())[offsets]) - exits * edges
            exposure = exit_exposure.clip(0) + survivors * np.diff(edges, append=edges[-1])
            counts += exits * (durations is self.gaps), exposure, survivors
        return counts


def _to_float_array(values: Any, name: str) -> np.ndarray:
    try:
        if not isinstance(values, torch.Tensor | list | tuple):  # a data frame column or NumPy view
            values = np.array(values)
        return torch.as_tensor(values, dtype=torch.float64).detach().flatten().cpu().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"`{name}` must be one array of numbers: {error}") from error


def _validate_start_times(values: Any, name: str, count: int) -> np.ndarray:
    times = _to_float_array(values, name)
    if len(times) != count or not np.isfinite(times).all():
        raise ValueError(
            f"`{name}` must hold {count} finite times, one for each duration; got {len(times)} "
            f"times, of which {np.isfinite(times).sum()} are finite"
        )
    return times


def _validate_durations(values: Any, name: str) -> np.ndarray:
    durations = _to_float_array(values, name)
    if (is_invalid := ~((durations >= 0) & (durations <= _MAX_DURATION))).any():
        index = is_invalid.argmax()
        raise ValueError(
            f"`{name}` must be in [0, {_MAX_DURATION:g}], got {durations[index]} at index {index}. "
            "Remove any padding before calling calibrate."
        )
    return durations


def _detect_shifted_grid(step: float, cell_indices: np.ndarray) -> Grid:
    """Return the coarsest grid, at any phase, of all sorted `cell_indices` but the smallest.

    Host libraries avoid zero gaps by adding a small constant to all gaps or to the ties alone,
    which makes the detected `step` finer than the true one.
    """
    smallest, *others = cell_indices.astype(np.int64)
    if len(others) < _MIN_DISTINCT_VALUE_COUNT or (multiple := np.gcd.reduce(np.diff(others))) == 1:
        return Grid(step)
    phase = others[0] % multiple
    if phase > multiple / 2:
        phase -= multiple
    if 2 * (others[0] - smallest) == multiple:  # Ties at half a step belong to the cell below.
        phase += _PHASE_OFFSET * multiple
    return Grid(float(multiple * step), float(phase * step))


def _detect_grid(gaps: np.ndarray) -> Grid:
    positive_gaps = gaps[gaps > 0]
    if gaps.min() == gaps.max() or not (step := find_grid_step(positive_gaps, positive_gaps)):
        return Grid()
    sample = gaps[:: len(gaps) // _GRID_SAMPLE_SIZE + 1]
    cell_indices = np.unique(np.rint(sample / step))
    has_repeats = len(cell_indices) <= (1 - _MIN_REPEAT_FRACTION) * len(sample)
    return _detect_shifted_grid(step, cell_indices) if has_repeats else Grid()


def build_observations(
    gaps: Any, resolution: float | None, waits: Any, groups: Any, at: Any = None, waits_at: Any = ()
) -> Observations:
    """Validate the arguments of `FlowHead.calibrate`, and replace zero gaps by positive ones."""
    gaps, censored = _validate_durations(gaps, "gaps"), _validate_durations(waits, "waits")
    if not (gaps > 0).any():
        raise ValueError(
            f"calibrate requires at least one positive gap, got none among {len(gaps)} `gaps`"
        )
    if resolution is not None and not 0 <= resolution < math.inf:
        raise ValueError(f"resolution must be finite and >= 0, got {resolution}")
    if groups is None:
        group_indices = np.arange(len(gaps))
    else:
        labels = groups.cpu() if isinstance(groups, torch.Tensor) else groups
        group_indices = np.unique(np.asarray(labels).ravel(), return_inverse=True)[1]
    if len(group_indices) != len(gaps):
        raise ValueError(
            "`groups` must hold one label for each gap, got "
            f"{len(gaps)} gaps but {len(group_indices)} labels"
        )
    grid = _detect_grid(gaps) if resolution is None else Grid(float(resolution))
    tie_gap = (grid.step or gaps[gaps > 0].min()) * TIE_STEP_FRACTION
    observations = Observations(np.where(gaps > 0, gaps, tie_gap), censored, group_indices, grid)
    if at is None:
        return observations
    return observations._replace(
        start_times=_validate_start_times(at, "at", len(gaps)),
        censored_start_times=_validate_start_times(waits_at, "waits_at", len(censored)),
    )

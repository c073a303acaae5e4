"""Detection of the time resolution: the step of the grid to which event times were rounded.

An exact grid holds every gap, up to floating-point noise. An approximate grid holds most gaps, to
within a small fraction of a step.
"""

from collections.abc import Callable

import numpy as np

# A step this many times larger belongs to another grid, since the next multiple of a step is 2.
MIN_COARSER_GRID_RATIO = 1.5
# How far floating-point error may move a time that lies on the grid, as a fraction of a cell.
CELL_BOUNDARY_TOLERANCE = 1e-6
_SAMPLE_SIZE = 1 << 14

# Exact grids.
_MAX_DECIMAL_DIGITS = 15  # The precision of float64.
_MAX_DIVISOR = 12  # The smallest difference between gaps spans at most this many steps.
_MIN_STEP_TO_NOISE_RATIO = 8  # A finer grid would fit any numbers.
_MIN_LOG_ODDS = 20.0  # Of a grid against a coincidence. Integers give about 30 for each gap.

# Approximate grids, whose candidate steps come from the most frequent gaps.
_MAX_FREQUENT_VALUES = 64
# Of gaps that equal another. Continuous gaps in narrow, evenly spaced peaks have almost none.
_MIN_REPEATED_FRACTION = 0.25
_STEP_TOLERANCE = 0.01  # As a fraction of a step.
_MIN_RELATIVE_SPACING = 1e-6  # Closer values differ only by floating-point error.
_MIN_ON_GRID_COUNT = 20
_MIN_ON_GRID_FRACTION = 0.75
# The same where a finer exact grid exists, since data that is mostly weekly is still daily data.
_MIN_ON_GRID_FRACTION_WITH_EXACT_GRID = 0.99
# An exact grid this many times finer reflects only the precision with which times were stored.
_STORAGE_PRECISION_RATIO = 1e4


def _compute_residuals(gaps: np.ndarray, step: float) -> np.ndarray:
    """Return the distance from each gap to the nearest multiple of `step`."""
    return np.abs(gaps - np.rint(gaps / step) * step)


def _subsample_gaps(gaps: np.ndarray) -> np.ndarray:
    return gaps[:: len(gaps) // _SAMPLE_SIZE + 1]


def _find_decimal_step(sample: np.ndarray, noise: float) -> float | None:
    """Return the greatest common divisor of the gaps, if they have few enough decimal digits."""
    for digit_count in range(_MAX_DECIMAL_DIGITS + 1):
        if 10.0**-digit_count < _MIN_STEP_TO_NOISE_RATIO * noise:
            break
        if _compute_residuals(sample, 10.0**-digit_count).max() <= noise:
            scale = 10**digit_count
            return int(np.gcd.reduce(np.rint(sample * scale).astype(np.int64))) / scale
    return None


def _find_general_step(sample: np.ndarray, noise: float) -> float | None:
    """Find a step with no finite decimal form, such as one second measured in hours.

    `sample` is sorted, so the differences of neighbouring gaps are small multiples of the step.
    """
    values = np.unique(np.concatenate([sample, np.diff(sample)]))
    values = values[values > 4 * noise]
    if not len(values):
        return None
    min_step = _MIN_STEP_TO_NOISE_RATIO * noise
    for divisor in range(1, _MAX_DIVISOR + 1):
        step, reference = values[0] / divisor, values[0]
        # A step's error grows with its multiples, so refine it on successively larger ones.
        while step > min_step and reference < values[-1]:
            resolvable_count = np.searchsorted(values, reference * step / min_step, side="right")
            next_index = np.searchsorted(values, reference, side="right")
            reference = values[max(resolvable_count - 1, next_index)]
            step = reference / np.rint(reference / step)
        if step > min_step and _compute_residuals(sample, step).max() <= 2 * noise:
            return float(step)
    return None


def _find_significant_step(
    gaps: np.ndarray, find_step: Callable[[np.ndarray, float], float | None], noise: float
) -> float | None:
    """Run `find_step` on a sample, and accept a step that fits all gaps beyond coincidence."""
    sample = np.unique(_subsample_gaps(gaps))
    while step := find_step(sample, noise):
        # The step fits one gap by construction, so that gap is not evidence.
        evidence_count = len(sample) - (len(gaps) < 10)
        if evidence_count * np.log(step / (4 * noise)) < _MIN_LOG_ODDS:
            break
        outliers = gaps[_compute_residuals(gaps, step) > 2 * noise]
        if not len(outliers):
            return step
        sample, previous_size = np.union1d(sample, outliers[:_SAMPLE_SIZE]), len(sample)
        if len(sample) == previous_size:
            break
    return None


def _find_exact_step(times: np.ndarray, gaps: np.ndarray) -> float | None:
    max_magnitude = max(abs(times.min()), abs(times.max()))
    low_noise = 4 * float(np.spacing(max_magnitude))
    # The noise is higher if the times were once float32, or are differences of larger times.
    was_float32 = (times[:_SAMPLE_SIZE].astype(np.float32) == times[:_SAMPLE_SIZE]).all()
    high_noise = (
        1.01 * float(np.spacing(np.float32(max_magnitude))) if was_float32 else 4096 * low_noise
    )
    attempts = [
        (_find_decimal_step, high_noise),
        (_find_general_step, high_noise),
        (_find_decimal_step, low_noise),
    ]
    if not was_float32:
        attempts.append((_find_general_step, low_noise))
    for find_step, noise in attempts:
        if step := _find_significant_step(gaps, find_step, noise):
            return step
    return None


def _refine_step(step: float, sample: np.ndarray) -> float:
    """Refit `step` on successively larger multiples, which each refit makes unambiguous."""
    for max_multiple in 4.0 ** np.arange(1, 12):
        multiples = np.rint(sample / step)
        is_in_range = (multiples >= 1) & (multiples <= max_multiple)
        is_inlier = is_in_range & (_compute_residuals(sample, step) < step / 8)
        if is_inlier.any():
            estimates, weights = sample[is_inlier] / multiples[is_inlier], multiples[is_inlier]
            step = float(np.quantile(estimates, 0.5, weights=weights, method="inverted_cdf"))
    return step


def _find_approximate_step(gaps: np.ndarray, exact_step: float) -> float | None:
    """Find the coarsest approximate grid that is coarser than `exact_step`, which may be 0.

    It tolerates outliers, and gaps that were computed from float32 times of unknown magnitude.
    """
    sample = _subsample_gaps(gaps)
    values, counts = np.unique(sample, return_counts=True)
    if counts[counts > 1].sum() < _MIN_REPEATED_FRACTION * len(sample):
        return None
    frequent_count = min(_MAX_FREQUENT_VALUES, (counts > 1).sum())
    frequent_values = np.sort(values[np.argsort(-counts, kind="stable")[:frequent_count]])
    spacings = np.sort(np.diff(frequent_values, prepend=0))[::-1]
    is_distinct = np.diff(np.log(spacings), prepend=np.inf) < -_STEP_TOLERANCE
    min_spacing = max(
        MIN_COARSER_GRID_RATIO * exact_step, _MIN_RELATIVE_SPACING * frequent_values[-1]
    )
    for spacing in spacings[is_distinct & (spacings > min_spacing)]:
        step = _refine_step(spacing, frequent_values)
        cells = np.rint(sample / step)
        is_close = _compute_residuals(sample, step) < _STEP_TOLERANCE * step
        is_evidence = sample > _MIN_RELATIVE_SPACING * step  # A smaller gap represents a tie.
        if is_close.any():
            # A point mass, such as a timeout, lies on every grid whose step divides it.
            occupied_cells, cell_counts = np.unique(cells[is_close], return_counts=True)
            is_evidence &= ~(is_close & (cells == occupied_cells[cell_counts.argmax()]))
        is_on_grid = (is_close & (cells > 0))[is_evidence]
        min_fraction = (
            _MIN_ON_GRID_FRACTION
            if step > _STORAGE_PRECISION_RATIO * exact_step
            else _MIN_ON_GRID_FRACTION_WITH_EXACT_GRID
        )
        if is_on_grid.sum() >= _MIN_ON_GRID_COUNT and is_on_grid.mean() >= min_fraction:
            return _refine_step(step, sample)
    return None


def find_grid_step(times: np.ndarray, gaps: np.ndarray) -> float | None:
    """Return the step of the grid that holds the positive `gaps` between `times`, or None."""
    if not len(gaps):
        return None
    exact_step = _find_exact_step(times, gaps)
    return _find_approximate_step(gaps, exact_step or 0.0) or exact_step


def find_resolution(
    times: np.ndarray, interior_gaps: np.ndarray, all_gaps: np.ndarray
) -> float | None:
    """Return the grid's step; else the smallest positive gap if there are ties; else None.

    `interior_gaps` are those between events. `all_gaps` also has those from each window's start.
    """
    if step := find_grid_step(times, interior_gaps[interior_gaps > 0]):
        return step
    positive_gaps = all_gaps[all_gaps > 0]
    return float(positive_gaps.min()) if len(positive_gaps) and (all_gaps == 0).any() else None

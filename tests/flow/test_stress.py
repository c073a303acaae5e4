import pytest

from bench.stress_tests import stress_head, stress_paths
from bench.stress_tests.stress import MAX_ERROR_IN_TOLERANCES, measure_errors

pytestmark = pytest.mark.slow


# The float64 C++ kernels are the faster reference, so they check more flows.
@pytest.mark.parametrize(
    ("reference_backend", "seeds"), [("torch", range(25)), ("cpp", range(25, 250))]
)
def test_random_flows_meet_the_error_bound(reference_backend, seeds):
    for seed in seeds:
        errors = measure_errors(seed, reference_backend)[1]
        assert errors is not None and errors.max() < MAX_ERROR_IN_TOLERANCES, seed


@pytest.mark.parametrize("seed", [1642, 2747, 3638, 4778, 6819])
def test_flows_whose_slope_varies_sharply_within_a_step(seed):
    assert measure_errors(seed, "cpp")[1].max() < MAX_ERROR_IN_TOLERANCES


@pytest.mark.parametrize("path", stress_paths.PATHS)
def test_other_solver_paths_meet_the_error_bound(path):
    is_derivative_path = path.startswith("Derivatives")
    for seed in range(3 if is_derivative_path else 20):
        errors = stress_paths.measure_errors(path, seed)
        max_error = (
            stress_paths.MAX_DERIVATIVE_ERROR_IN_TOLERANCES
            if is_derivative_path
            else MAX_ERROR_IN_TOLERANCES
        )
        assert errors is not None and errors.max() < max_error, seed


def test_random_heads_meet_the_error_bound():
    for seed in range(20):
        assert max(stress_head.measure_errors(seed).values()) < stress_head.MAX_ERROR, seed

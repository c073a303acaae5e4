"""Test the float32 kernels of random heads on random gaps, against PyTorch in float64."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import ppfkit
from bench.common import cli
from bench.common.processes import create_worker_pool
from bench.common.reporting import format_table, publish_page
from ppfkit.distributions.kernels import dispatch

MAX_ERROR = 1e-3
_FEATURE_COUNT, _POINT_COUNT, _MARK_COUNT = 5, 48, 3
_GAP_SAMPLERS: tuple[Callable[[np.random.Generator, int], np.ndarray], ...] = (
    lambda rng, count: rng.exponential(size=count),
    lambda rng, count: rng.lognormal(0, 3, count),
    lambda rng, count: rng.pareto(1.1, count),
    lambda rng, count: rng.integers(1, 6, count) + rng.uniform(0, 0.05, count),
    lambda rng, count: rng.exponential(size=count).clip(max=rng.uniform(1, 1.01, count)),
)


class Case(NamedTuple):
    head: ppfkit.FlowHead
    history: Tensor
    arguments: dict[str, Tensor]  # the head's keyword arguments
    gaps: Tensor
    interval_widths: Tensor
    quantile_levels: Tensor


def sample_case(seed: int) -> Case:
    """Build a random head with strongly perturbed weights. A quarter of the gaps are outliers."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    unit, sample_gaps = 10 ** rng.uniform(-6, 6), _GAP_SAMPLERS[rng.integers(len(_GAP_SAMPLERS))]
    resolution = unit * 10 ** rng.uniform(-3, 0) if rng.random() < 0.3 else None
    calibration_gaps = unit * sample_gaps(rng, int(10 ** rng.uniform(1.5, 3.7)))
    if resolution is not None:
        calibration_gaps = np.rint(calibration_gaps / resolution) * resolution + resolution
    option_sets: tuple[dict[str, Any], ...] = (
        {},
        {},
        {"flow": False},
        {"conditional": True},
        {"marks": _MARK_COUNT},
    )
    options = option_sets[rng.integers(len(option_sets))]
    head = ppfkit.FlowHead(
        _FEATURE_COUNT,
        int(rng.choice([1, 2, 8, 21, 64])),
        link=str(rng.choice(["hazard", "hazard", "smooth", "log"])),
        never=rng.random() < 0.3,
        period=unit * 10 ** rng.uniform(-1, 2) if rng.random() < 0.3 else None,
        **options,
    )
    head.calibrate(calibration_gaps, resolution)
    for weight in head.parameters():
        weight.data += torch.randn_like(weight) * rng.uniform(0, 1) / weight.shape[-1] ** 0.5
    arguments = {"at": torch.from_numpy(rng.uniform(0, 1000 * unit, _POINT_COUNT))}
    if "marks" in options:
        arguments["mark"] = torch.randint(_MARK_COUNT, (_POINT_COUNT,))
    is_outlier = rng.random(_POINT_COUNT) < 0.25
    factors = np.where(is_outlier, 10 ** rng.uniform(-3, 2, _POINT_COUNT), 1)
    gaps = rng.choice(calibration_gaps, _POINT_COUNT) * factors
    columns = gaps, gaps * 10 ** rng.uniform(-12, 0, _POINT_COUNT), rng.random(_POINT_COUNT)
    history = torch.randn(_POINT_COUNT, _FEATURE_COUNT)
    if head.link is not None and rng.random() < 0.4:
        head.link.knots[0] = -(10 ** rng.uniform(-3, 0.3))  # a heavy tail
    return Case(head, history, arguments, *map(torch.from_numpy, columns))


def _compute_outputs(case: Case) -> tuple[dict[str, Tensor], Tensor]:
    """Return each method's values and one vector of all gradients, in float64."""
    history = case.history.to(case.head.scale).requires_grad_()
    distribution = case.head(history, **case.arguments)
    interval_ends = case.gaps + case.interval_widths
    values = {
        "`log_prob`": distribution.log_prob(case.gaps),
        "`log_survival_function`": distribution.log_survival_function(case.gaps),
        "`log_hazard`": distribution.log_hazard(case.gaps),
        "`log_interval_prob`": distribution.log_interval_prob(case.gaps, interval_ends),
    }
    loss = torch.stack([*values.values()]).double().asinh().sum()
    gradients = torch.autograd.grad(loss, [history, *case.head.parameters()])
    with torch.no_grad():
        values["The log of `restricted_mean`"] = distribution.restricted_mean(case.gaps).log()
    gradient = torch.cat([tensor.flatten() for tensor in gradients]).double()
    return {name: value.detach().double() for name, value in values.items()}, gradient


@torch.no_grad()
def _compute_quantile_error(case: Case, reference_head: ppfkit.FlowHead) -> Tensor:
    """Return the largest error of `icdf` in probability, beyond that of rounding to float32."""
    levels, float32 = case.quantile_levels, torch.finfo(torch.float32)
    quantiles = case.head(case.history, **case.arguments).finite.icdf(levels).double()
    reference = reference_head(case.history.double(), **case.arguments).finite
    lower = reference.cdf(quantiles.clamp(max=float32.max) * (1 - float32.eps))
    upper = reference.cdf(quantiles * (1 + float32.eps))
    return (lower - levels).maximum(levels - upper).clamp(min=0).max()


def measure_errors(seed: int) -> dict[str, float]:
    """Return a random head's largest error in each method, and its gradient error."""
    case = sample_case(seed)
    reference_head = copy.deepcopy(case.head).double()
    if reference_head.flow is not None:
        reference_head.flow.rtol = reference_head.flow.atol = 1e-9
    values, gradient = _compute_outputs(case)
    with mock.patch.object(dispatch, "load_extension", lambda: None):
        expected_values, expected_gradient = _compute_outputs(case._replace(head=reference_head))
    errors = {
        name: ((values[name] - expected).abs() / expected.abs().clamp(min=1)).max()
        for name, expected in expected_values.items()
    }
    errors["`icdf`"] = _compute_quantile_error(case, reference_head)
    gradient_error = (gradient - expected_gradient).norm() / expected_gradient.norm()
    errors["Gradients of the first four"] = gradient_error
    return {name: float(error.nan_to_num(torch.inf)) for name, error in errors.items()}


def main(quick: bool) -> None:
    seeds = range(40 if quick else 1000)
    with create_worker_pool() as pool:
        results = list(tqdm(pool.map(measure_errors, seeds), total=len(seeds)))
    rows = []
    for name in results[0]:
        errors = np.array([result[name] for result in results])
        quantiles = np.quantile(errors, [0.5, 0.99, 1], method="higher")
        cells = (f"{error:.1e}" for error in quantiles)
        rows.append([name, *cells, errors.argmax(), (errors > MAX_ERROR).sum()])
    header = ["Call", "Median", "99%", "Maximum", "Seed of the maximum", f"Heads over {MAX_ERROR}"]
    sections = [
        f"Each of {len(seeds):,} heads has a random link, component count, flow, clock, cure "
        "fraction, resolution, time unit and gap distribution. Its float32 kernels are compared "
        f"with the PyTorch reference in float64, on {_POINT_COUNT} gaps. Each error is the head's "
        "maximum, and is relative for values above 1. A quantile's error is in probability, and "
        "the gradient error is in one norm over all gradients.",
        format_table(header, rows),
    ]
    publish_page("stress_head", "Stress test: random heads", sections, [], quick)


if __name__ == "__main__":
    main(cli.build_parser(__doc__).parse_args().quick)

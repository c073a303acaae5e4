"""A short comparison of a backend on a device with the PyTorch reference in float64 on the CPU."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppfkit.flow import input_validation, precision
from ppfkit.flow.types import Backend, Context, NeedsGrad, SolverConfig

from .pytorch import runge_kutta

TOLERANCE, _REFERENCE_TOLERANCE = 1e-5, 1e-7
# The documented accuracy. Plain tf32 products, whose operands are not split, exceed the first.
_MAX_VALUE_ERROR, _MAX_GRADIENT_ERROR = 1e-4, 1e-3
MAX_STEPS = 60  # several times what the test field needs, so that a faulty kernel stops early
_WEIGHT_SCALE = 2.0  # relative to PyTorch's default initialization, so that the flow is nonlinear
_POINT_COUNT = 37  # It is prime so that, when the points are repeated, each occurs in every lane.
# With a point this far out, the GPU's panels need a second window (see triton/panel_nodes.py). It
# is omitted on the CPU, where Triton's interpreter would take minutes.
_OUTLIER = 12.0
# A gradient's error is relative to at least this fraction of the largest gradient's norm, since a
# smaller gradient may be dominated by cancellation.
_MIN_GRADIENT_NORM_FRACTION = 1e-2


class _Inputs(NamedTuple):
    x: Tensor
    bias: Tensor | None
    grad_z: Tensor
    grad_logdet: Tensor
    parameters: list[Tensor]

    def repeat_points(self, repeat_count: int, device: torch.device) -> "_Inputs":
        """Return the inputs in float32 on `device`, with the points repeated."""
        x, grad_z, grad_logdet = (
            tensor.repeat(repeat_count) for tensor in (self.x, self.grad_z, self.grad_logdet)
        )
        x, grad_z, grad_logdet, *parameters = (
            tensor.to(device, torch.float32)
            for tensor in (x, grad_z, grad_logdet, *self.parameters)
        )
        bias = None if self.bias is None else self.bias.to(device, torch.float32)
        return _Inputs(x, bias, grad_z, grad_logdet, parameters)


def _compute_results(backend: Backend, config: SolverConfig, inputs: _Inputs) -> dict[str, Tensor]:
    """Return values and gradients by name, in float64 on the CPU.

    Results for each point have a row per repeat. The other gradients are averaged over the repeats.
    """
    x, parameters = inputs.x, inputs.parameters
    bias = None if inputs.bias is None else Context(inputs.bias)
    outputs, failure, tape = backend.forward(config, x, bias, parameters, True)
    if failure:
        raise ArithmeticError(f"the solve of a smooth field failed with status {failure}")
    grad_x, grad_bias, grad_parameters = backend.backward(
        tape, x, bias, parameters, inputs.grad_z, inputs.grad_logdet, NeedsGrad(True, True, True)
    )
    assert grad_x is not None and grad_parameters is not None
    repeat_count = len(x) // _POINT_COUNT
    results = {
        # The last point is NaN, so it has no values to compare.
        "z": outputs[0].view(repeat_count, -1)[:, :-1],
        "logdet": outputs[1].view(repeat_count, -1)[:, :-1],
        "the gradient of x": grad_x.view(repeat_count, -1),
    }
    if grad_bias is not None:
        results["the gradient of the context"] = grad_bias / repeat_count
    # A backend leaves the context's columns of the first weight's gradient to its caller.
    grad_parameters[0] = grad_parameters[0][:, [0, -1]]
    grad_layers = zip(grad_parameters[::2], grad_parameters[1::2], strict=True)
    for i, (grad_weight, grad_layer_bias) in enumerate(grad_layers):
        grad_layer = torch.cat([grad_weight.flatten(), grad_layer_bias])
        results[f"the gradient of layer {i}"] = grad_layer / repeat_count
    return {name: result.to("cpu", torch.float64) for name, result in results.items()}


@functools.lru_cache(maxsize=8)
def _build_test_case(config: SolverConfig, has_outlier: bool) -> tuple[_Inputs, dict[str, Tensor]]:
    """Return seeded inputs of the shapes in `config`, and the reference's results for them."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(*shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator, dtype=torch.float32) - 1).double()

    parameters = [
        sample_uniform(*shape) * (_WEIGHT_SCALE / math.sqrt(shape[-1]))
        for shape in input_validation.get_parameter_shapes(config)
    ]
    x = 2 * sample_uniform(_POINT_COUNT)
    x[-1] = math.nan  # No panel covers it, so the direct kernels run too.
    if has_outlier:
        x[0] = _OUTLIER
    bias = sample_uniform(_POINT_COUNT, config.widths[0]) if config.context_width else None
    grad_z, grad_logdet = 1 + sample_uniform(_POINT_COUNT), 1 + sample_uniform(_POINT_COUNT)
    inputs = _Inputs(x, bias, grad_z, grad_logdet, parameters)
    reference_config = config._replace(
        rtol=_REFERENCE_TOLERANCE, atol=_REFERENCE_TOLERANCE, max_steps=0
    )
    return inputs, _compute_results(runge_kutta, reference_config, inputs)


def find_mismatch(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """Describe the first result whose error exceeds its bound, or return None.

    Results whose name contains "gradient" are compared by norm, and the others elementwise.
    """
    gradient_norms = [result.norm() for name, result in expected.items() if "gradient" in name]
    min_norm = _MIN_GRADIENT_NORM_FRACTION * max(gradient_norms)
    for name, reference in expected.items():
        difference = actual[name] - reference
        if "gradient" in name:
            error = difference.norm(dim=-1) / reference.norm().clamp(min=min_norm)
            max_error = _MAX_GRADIENT_ERROR
        else:
            error, max_error = difference.abs() / reference.abs().clamp(min=1), _MAX_VALUE_ERROR
        if not (error <= max_error).all():
            return f"{name} differs from the reference by {error.max():.2g}"
    return None


def format_check_result(error: str | None) -> str:
    return f"FAILED ({error})" if error else "passed"


def capture_error(check: Callable[[], str | None]) -> str | None:
    """Return the result of `check`, or a one-line description of the exception that it raises."""
    try:
        return check()
    except torch.OutOfMemoryError:  # It does not indicate a faulty kernel.
        raise
    except Exception as error:  # A compiler can raise any type of exception.
        lines = str(error).strip().splitlines()
        return f"{type(error).__name__}: {lines[-1] if lines else ''}".rstrip(". ")


def run_self_check(
    backend: Backend, config: SolverConfig, device: torch.device, *repeat_counts: int
) -> str | None:
    """Check `backend` on a synthetic field of the shape in `config`. Return the error, or None."""

    def check(repeat_count: int) -> str | None:
        actual = _compute_results(backend, config, inputs.repeat_points(repeat_count, device))
        return find_mismatch(actual, expected)

    with torch.device("cpu"), precision.isolate_modes(torch.device("cpu")):
        inputs, expected = _build_test_case(
            config._replace(return_status=False), has_outlier=device.type != "cpu"
        )
        for repeat_count in repeat_counts:
            if error := capture_error(functools.partial(check, repeat_count)):
                return error
    return None

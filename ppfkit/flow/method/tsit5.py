"""The Runge-Kutta pair and the rules of step-size control, for every backend.

The pair is that of Tsitouras (2011). The velocity is the vector field h, and the slope is dh/dz.
A step is accepted when all of these hold:

- The error estimates of z and logdet are below `atol + rtol * |value|`.
- So are those of the auxiliary state: the integrals of a fixed projection of the last hidden layer
  and of its derivative in z. Without it, a field that is zero because its last layer is zero would
  be integrated in steps too long for that layer's gradient. It is checked even when no gradient is
  required, because the worst errors occur when an estimate crosses zero by coincidence, and four
  estimates rarely do so together.
- The step size times |dh/dz| is below `max_growth`. Near a fixed point the other estimates vanish,
  and steps would grow until their derivative, which the adjoint uses, was wrong.
- The velocity's error estimate is below `jump_tol` relative to the velocity, regardless of the step
  size. Otherwise a short step could cross a near-discontinuity and miss its spike in dh/dz. The
  rule allows for the rounding error of z and t, times dh/dz.
- The slope's error estimate is below `slope_tol`, again regardless of the step size. The gradient
  integrates the next derivative, whose error grows as the field's features, and so the steps, get
  shorter. The rule allows for rounding error, and is relaxed in proportion for steps below
  `short_step`, so that the solver can cross a kink (a discontinuity in dh/dz).
"""

import math
from typing import NamedTuple

import torch

from ppfkit.flow.types import SolverConfig

_LOWER_TRIANGLE = (
    (),
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
    (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
    (
        5.86145544294642,
        -12.92096931784711,
        8.159367898576159,
        -0.071584973281401,
        -0.028269050394068383,
    ),
    (
        0.09646076681806523,
        0.01,
        0.4798896504144996,
        1.379008574103742,
        -3.290069515436081,
        2.324710524099774,
    ),
)
STAGE_COUNT = len(_LOWER_TRIANGLE)
# The last row holds the weights of the solution, so the last stage is the next step's first.
A = tuple(row + (0.0,) * (STAGE_COUNT - len(row)) for row in _LOWER_TRIANGLE)
C = (0.0, 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0)
ERROR_WEIGHTS = (
    -0.001780011052225777,
    -0.0008164344596567469,
    0.007880878010261995,
    -0.1447110071732629,
    0.5823571654525552,
    -0.45808210592918697,
    1 / 66,
)

ORDER = 5  # A step's error estimate scales as this power of its size.
# The step size is multiplied by SAFETY * error_ratio ** (-1 / ORDER), clamped to these factors.
SAFETY = 0.9
MIN_FACTOR = 0.2
MAX_FACTOR = 2.0
# The fraction of the user's tolerance that one step may use, since errors accumulate over steps.
STEP_TOLERANCE_FRACTION = 0.2
ROUNDING_ULPS = 2  # The rounding error of a solved value, in units in the last place.
_ESTIMATE_ROUNDING_ULPS = 80  # The rounding error of an error estimate, for large weights.
# An accepted step has crossed a kink if it exceeds the unrelaxed slope rule by this factor.
KINK_SLOPE_RATIO = 10


def build_aux_projection(width: int) -> list[float]:
    """Return the auxiliary state's projection of a hidden layer, with a norm of about 1.

    It is a chirp, which is unlikely to correlate with the weights and needs no random state.
    """
    return [math.sqrt(2 / width) * math.cos(0.618034 * j * j + 0.5) for j in range(width)]


class StepControl(NamedTuple):
    """The thresholds of the rules above. The C++ and Triton backends read them by name."""

    rtol: float
    atol: float
    jump_tol: float
    slope_tol: float
    slope_noise: float  # Relative rounding error of the slope's error estimate.
    short_step: float
    max_growth: float
    noise: float  # Relative rounding error of a solved value.
    first_step: float
    min_step: float
    max_steps: int


def build_step_control(config: SolverConfig, dtype: torch.dtype) -> StepControl:
    """Derive the thresholds from the tolerances.

    The factors were tuned on random flows, to meet the accuracy contract in the fewest steps.
    """
    eps = torch.finfo(dtype).eps
    # Below the rounding error, estimates are noise, and a tighter tolerance only wastes steps.
    rtol, atol = max(config.rtol, eps), max(config.atol, eps)
    tolerance = min(max(rtol, atol), 1e-2)
    typical_step = tolerance ** (1 / ORDER)
    return StepControl(
        rtol=STEP_TOLERANCE_FRACTION * rtol,
        atol=STEP_TOLERANCE_FRACTION * atol,
        jump_tol=max(tolerance, _ESTIMATE_ROUNDING_ULPS * eps),
        slope_tol=tolerance,
        slope_noise=_ESTIMATE_ROUNDING_ULPS * eps,
        short_step=1e-3,
        max_growth=min(7 * typical_step, 1.5),
        noise=ROUNDING_ULPS * eps,
        first_step=min(2 * typical_step, 0.5),
        min_step=eps,
        max_steps=config.max_steps or round(80 / typical_step),
    )

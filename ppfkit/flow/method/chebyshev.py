"""The geometry of Chebyshev panels and their acceptance rule, for every backend.

Points with the same context, or none, go through the same map. So the ODE is solved only at the
Chebyshev nodes of a few intervals, called panels, and the points are interpolated. A panel is
accepted when the last TAIL_TERM_COUNT coefficients (the tail) of each integrated quantity are below
TAIL_SLACK times a step's tolerance for its smallest value on the panel, plus the rounding error of
its largest. The tail ratio is the tail divided by that bound. A panel with a ratio above 1 is
split. Points that no accepted panel covers are solved directly.

A panel is a range of consecutive cells. Cells are equally spaced within each octave of
|x| + CORE_RADIUS, so they widen with |x|, and a cell's index is the leading bits of that float.
"""

from typing import NamedTuple

import numpy as np

NODE_COUNT = 16
TAIL_TERM_COUNT = 3
TAIL_SLACK = 8.0  # The interpolation error comes from the omitted terms, which are smaller still.
CORE_RADIUS = 8.0
OCTAVE_COUNT = 16
CONTEXT_OCTAVE_COUNT = 4  # Fewer, because each row of context has separate cells.


def build_basis(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes on [-1, 1], and the matrix that maps values there to series coefficients."""
    angles = np.pi * (np.arange(node_count) + 0.5) / node_count
    to_series = np.cos(np.outer(np.arange(node_count), angles)) * 2 / node_count
    to_series[0] /= 2
    return np.cos(angles), to_series


NODES, TO_SERIES = build_basis(NODE_COUNT)

# The C++ backend.

# By method, the fewest points for which a panel is solved in a small batch; 0 disables panels. All
# nodes take the shortest steps that any of them needs, and the panel may have to be split, so
# "auto" requires more points than nodes. In a large batch that overhead is a small fraction of the
# work, and NODE_COUNT points are enough.
MIN_POINTS_PER_PANEL = {"direct": 0, "panels": NODE_COUNT, "auto": 30}
LARGE_BATCH_SIZE = 256
INITIAL_SPAN = 3 / 8  # In octaves: the width that one panel of a trained flow can cover.
ABORT_TAIL_RATIO = 2.0  # A tail ratio this high will not return below 1, so the solve is aborted.
# Relative to the initial radius. Around a tight cluster, a narrower panel's derivative would be
# dominated by rounding error.
MIN_RADIUS_FRACTION = 1 / 4

# The Triton backend. Each program starts from one root, which is a range of cells.

CELL_BITS = 10  # An octave has 2**CELL_BITS cells.
CELLS_PER_ROOT = 32
RANGE_SAMPLE_COUNT = 2048  # Points that are sampled to decide which roots to solve.
# Up to this size, all tiles of the direct method run concurrently, as the panels would, and they
# need fewer launches.
GPU_MIN_POINTS_FOR_PANELS = 4096

# The PyTorch backend, which solves the nodes of all pending panels together, in rounds.

# A solve of up to this many points costs about as much as a solve of one. So a smaller batch needs
# no panels, and this many extra nodes are cheaper than another solve for a few outliers.
MIN_POINTS_FOR_PANELS = 256
MAX_SPLIT_COUNT = 8  # Subpanels that one rejected panel is split into.
# A custom field is compared with its interpolant at some of the input points, at this value of t.
MAX_VALIDATION_POINTS = 1024
VALIDATION_TIME = 0.37
VALIDATION_TAIL_SLACK = 100
UNRESOLVED_SPLIT_COUNT = 4  # Subpanels for a panel that fails this comparison.


class PanelRule(NamedTuple):
    """How panels are laid out, accepted and refined in PyTorch."""

    node_count: int
    tail_term_count: int
    atol: float  # For the tail.
    rtol: float
    initial_radius: float  # At x = 0. It grows in proportion to |x| + CORE_RADIUS.
    tail_power: float = 9  # A split assumes that the tail scales as this power of the radius.
    margin: float = 1.0  # A panel's radius divided by the half-range of its points.
    max_rounds: int = 12


def build_solve_rule(step_atol: float, step_rtol: float) -> PanelRule:
    """Return the rule for z and logdet, from the tolerances of one step."""
    return PanelRule(
        NODE_COUNT,
        TAIL_TERM_COUNT,
        atol=TAIL_SLACK * step_atol,
        rtol=TAIL_SLACK * step_rtol,
        # A round costs as much as 100 nodes, so panels start narrow and are split pessimistically.
        initial_radius=0.7,
        tail_power=4,
        # The gradient in x is the derivative of a series, which is least accurate at its ends.
        margin=1.1,
        max_rounds=6,
    )


# Derivatives of logdet in x. Each differentiation amplifies a series' error some tens of times.

# One table of panels provides all derivatives up to one of these orders.
LOW_ORDER, HIGH_ORDER = 3, 5
# By order: the factor on the flow's tolerances for each step.
DERIVATIVE_TOLERANCE_FACTORS = {LOW_ORDER: 1, HIGH_ORDER: 1e-3}
# By order. Here `atol` and `rtol` are factors on the flow's tolerances too.
DERIVATIVE_RULES = {
    LOW_ORDER: PanelRule(NODE_COUNT, TAIL_TERM_COUNT, 1e-2, 1e-2, initial_radius=1, margin=1.2),
    HIGH_ORDER: PanelRule(NODE_COUNT, TAIL_TERM_COUNT, 1e-6, 1e-6, initial_radius=1, margin=1.5),
}
MIN_DERIVATIVE_ATOL = 1e-13
# For a point that shares its map with no other, a cubic through four close nodes is enough. The
# last coefficient shows whether they are close relative to the map's features. With a smaller
# radius, that coefficient would be rounding error.
CUBIC_RULE = PanelRule(4, 1, atol=1e-7, rtol=0, initial_radius=0.002)

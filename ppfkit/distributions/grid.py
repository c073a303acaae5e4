"""The resolution to which a head's gaps are rounded."""

from typing import NamedTuple


class Grid(NamedTuple):
    """Cell k is `step` wide, is centered on `phase + k * step`, and is truncated at zero."""

    step: float = 0.0  # 0 for continuous times
    phase: float = 0.0

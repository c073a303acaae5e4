"""Division of a computation into chunks that bound its memory and, on a CPU, fit in cache."""

from collections.abc import Iterator

import torch

# The number of elements in the largest tensor of one chunk.
_MAX_CPU_VALUES = 1 << 21
_MAX_GPU_VALUES = 1 << 25


def iterate_chunks(item_count: int, values_per_item: int, device: torch.device) -> Iterator[slice]:
    """Return consecutive slices that cover `item_count` items. There is always at least one."""
    max_values = _MAX_CPU_VALUES if device.type == "cpu" else _MAX_GPU_VALUES
    chunk_size = max(1, max_values // values_per_item)
    if torch.is_grad_enabled():  # The autograd graph would keep every chunk in memory anyway.
        chunk_size = max(item_count, 1)
    return (slice(start, start + chunk_size) for start in range(0, max(item_count, 1), chunk_size))

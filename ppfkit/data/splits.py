"""Assignment of sequences to the training, validation and test splits."""

import re
import zlib

import numpy as np

SPLITS = ("train", "validation", "test")
SPLIT_FRACTIONS = (0.7, 0.1, 0.2)
NO_POSITION = np.iinfo(np.int64).max  # The position of a split that a sequence never reaches.
SPLIT_INDEX_BY_NAME = {"train": 0, "training": 0, "test": 2, "testing": 2}
SPLIT_INDEX_BY_NAME |= dict.fromkeys(("val", "valid", "validation", "dev"), 1)

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")  # In canonical form, within 64 bits.
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio.
_MIN_RELATIVE_SPLIT_SIZE = 0.4  # As a fraction of the split's expected size.
# Sequences that are shorter, or that recur more often, are equal by coincidence.
_MIN_DUPLICATE_LENGTH = 3
_MAX_DUPLICATE_COUNT = 8
_MAX_DUPLICATE_FRACTION = 0.05


def _is_integer(id: object) -> bool:
    return _INTEGER_PATTERN.fullmatch(str(id)) is not None


def hash_ids(ids: np.ndarray) -> np.ndarray:
    """Map each id to a uint64. An integer maps to itself, even in a column of strings."""
    if ids.dtype.kind not in "iu":
        ids = np.array([int(i) if _is_integer(i) else zlib.crc32(str(i).encode()) for i in ids])
    return ids.astype(np.uint64)


def compute_split_keys(
    ids: np.ndarray, lengths: np.ndarray, content_hashes: np.ndarray
) -> np.ndarray:
    """Map each sequence to a key in [0, 1) that depends on its id.

    Duplicates, such as one scene recorded by two cameras, have equal `content_hashes`. They all
    get the key of the first, so that none leaks into another split.
    """
    id_hashes, order = hash_ids(ids), np.arange(len(ids))
    if ids.dtype.kind not in "iu":  # As strings, "10" would precede "9".
        order = np.argsort([int(i) if _is_integer(i) else np.inf for i in ids], kind="stable")
    # Fibonacci hashing spreads consecutive ids more evenly than random numbers would.
    keys = (id_hashes + np.uint64(1)) * _FIBONACCI_MULTIPLIER / 2.0**64
    _, first_indices, groups, group_sizes = np.unique(
        content_hashes[order], return_index=True, return_inverse=True, return_counts=True
    )
    groups = groups[np.argsort(order)]
    max_group_size = min(_MAX_DUPLICATE_COUNT, _MAX_DUPLICATE_FRACTION * len(ids))
    is_independent = (lengths < _MIN_DUPLICATE_LENGTH) | (group_sizes[groups] > max_group_size)
    return np.where(is_independent, keys, keys[order[first_indices[groups]]])


def assign_splits(keys: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return a split index for each key in [0, 1), in about the proportions `fractions`."""
    thresholds = fractions.cumsum()[:2]
    splits = np.searchsorted(thresholds, keys)
    min_sizes = _MIN_RELATIVE_SPLIT_SIZE * fractions * len(keys)
    if (np.bincount(splits, minlength=3) >= min_sizes).all():
        return splits
    # There are too few keys to be spread evenly, so use their ranks.
    ranks = np.argsort(np.argsort(keys, kind="stable"))
    return np.searchsorted(thresholds, (ranks + 0.5) / len(keys))


def compute_split_positions(sequence_indices: np.ndarray, row_splits: np.ndarray) -> np.ndarray:
    """Return where validation and test begin in each sequence, shape [sequence, 2].

    `row_splits` must not decrease in time within a sequence. If no row is for validation, the end
    of each sequence's training events is.
    """
    counts = np.zeros((sequence_indices.max() + 1, len(SPLITS)), np.int64)
    np.add.at(counts, (sequence_indices, row_splits), 1)
    if not counts[:, 1].any():
        counts[:, 1] = np.round(counts[:, 0] * SPLIT_FRACTIONS[1] / sum(SPLIT_FRACTIONS[:2]))
        counts[:, 0] -= counts[:, 1]
    totals = counts.cumsum(1)
    return np.where(totals[:, :2] < totals[:, 2:], totals[:, :2], NO_POSITION)

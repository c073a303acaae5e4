"""Integer codes for a column of ids or marks, independent of the order of the rows."""

import numpy as np
import polars as pl

from ppfkit.data.parallel import evaluate_expression


def _encode_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode as `encode_labels` does, with a lookup table if the range is small enough."""
    min_value = values.min()
    if int(values.max()) - int(min_value) > 4 * len(values):
        labels, codes = np.unique(values, return_inverse=True)
        return codes, labels
    values = values - min_value if min_value else values
    is_present = np.zeros(int(values.max()) + 1, bool)
    is_present[values] = True
    codes = values if is_present.all() else (is_present.cumsum(dtype=np.int32) - 1)[values]
    label_dtype = np.result_type(min_value, np.uint32)
    return codes, np.flatnonzero(is_present).astype(label_dtype) + min_value


def _parse_canonical_integers(text: pl.Series, dtype: type[pl.DataType]) -> pl.Series | None:
    """Return None unless the cast is lossless, since "007" and "7" are different labels."""
    if text.head(100).cast(dtype, strict=False).null_count():
        return None
    integers = evaluate_expression(text, pl.first().cast(dtype, strict=False))
    has_prefix = (pl.first() < "1") & (pl.first() != "0")  # A leading zero, sign or space.
    if integers.null_count() or evaluate_expression(text, has_prefix.any()).item():
        return None
    return integers


def find_similar_labels(labels: np.ndarray) -> list[str]:
    """Return one group of labels that differ only in case, Unicode form or a trailing period."""
    if labels.dtype != object:
        return []
    text = pl.Series(labels, dtype=pl.String)
    keys = text.str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    duplicate_indices = keys.is_duplicated().arg_true()
    if not len(duplicate_indices):
        return []
    return text.filter(keys == keys[duplicate_indices[0]]).to_list()


def encode_labels(column: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's code, and the sorted distinct labels. `column` must have no nulls."""
    if column.dtype.is_float() and (column == column.round()).all() and column.is_finite().all():
        column = column.cast(pl.Int64)
    if column.dtype.is_integer():
        return _encode_integers(
            column.to_numpy() if column.dtype == pl.UInt64 else column.cast(pl.Int64).to_numpy()
        )
    text = column.cast(pl.String)
    if (integers := _parse_canonical_integers(text, pl.Int32)) is not None:
        return _encode_integers(integers.to_numpy())
    categorical = evaluate_expression(text, pl.first().cast(pl.Categorical(pl.Categories.random())))
    categories = categorical.unique()
    labels = categories.cast(pl.String).str.strip_chars()
    integers = _parse_canonical_integers(labels, pl.Int64)
    labels = labels if integers is None else integers
    ranks = np.zeros(len(categories), np.int32)
    ranks[categories.to_physical().to_numpy()] = labels.rank("dense").to_numpy() - 1
    return ranks[categorical.to_physical().to_numpy()], labels.unique().sort().to_numpy()

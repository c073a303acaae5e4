"""Multithreaded evaluation of a Polars expression on one column."""

import polars as pl


def evaluate_expression(column: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate on all cores, since the methods of a Series use only one."""
    return column.to_frame().lazy().select(expression).collect(engine="streaming").to_series()

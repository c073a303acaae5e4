"""Random flows and heads, compared with float64 references."""

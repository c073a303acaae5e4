"""Observation windows that the data does not contain: specified by the user, or inferred."""

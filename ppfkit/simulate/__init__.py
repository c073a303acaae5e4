"""Exact point process simulators with exact likelihoods, independent of the flow.

Users pickle the simulators, so the class paths, instance attribute names and NamedTuple field
order of everything that a simulator holds must not change.
"""

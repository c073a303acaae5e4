"""Triton kernels for the default head's log density on a GPU."""

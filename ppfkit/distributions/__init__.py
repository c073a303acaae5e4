"""Distributions of the next gap: a base mixture under a composition of increasing transforms."""

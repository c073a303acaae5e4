"""Distributions of the inter-event time, and their statistics."""

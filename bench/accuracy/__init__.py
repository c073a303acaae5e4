"""Benchmarks of likelihood and forecast quality."""

"""Utilities that know nothing of flows or events."""

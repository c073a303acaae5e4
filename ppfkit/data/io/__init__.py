"""Readers and writers of event data."""

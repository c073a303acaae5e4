"""Conversion of a parsed table to events."""

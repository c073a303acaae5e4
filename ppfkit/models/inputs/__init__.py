"""Conversion of events to a model's inputs."""

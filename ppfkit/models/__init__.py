"""The point process models, with their inputs, likelihood and serialization."""

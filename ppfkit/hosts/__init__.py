"""Integrations with other libraries. Each module requires its library to be installed."""

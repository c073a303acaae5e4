"""Data-dependent initialization of the link, the clock and the cure fraction."""

from ppfkit import legacy_formats

legacy_formats.install_moved_classes(__name__)

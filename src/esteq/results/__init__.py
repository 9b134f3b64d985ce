"""Estimates, fits, tests, tables and plots."""

# Importing it makes it the class that a pickled fit opens as.
from esteq.results import loaded  # noqa: F401

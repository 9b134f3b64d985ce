"""Estimates, fits, tests, tables and plots."""

# These are built on `Estimate` and `Fit`, which reach them only by what importing them registers.
from esteq.results.kinds import distance, from_influence, loaded  # noqa: F401

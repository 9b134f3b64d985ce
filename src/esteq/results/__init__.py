"""Estimates, fits, tests, tables and plots."""

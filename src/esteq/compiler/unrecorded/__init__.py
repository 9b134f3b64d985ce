"""Derivatives of code that cannot be recorded."""

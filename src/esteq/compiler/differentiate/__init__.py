"""Derivatives of a record, from nodes to nodes."""

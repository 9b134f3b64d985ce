"""A compiled record, and what can be read from it."""

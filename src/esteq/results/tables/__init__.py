"""Several results side by side, for a paper."""

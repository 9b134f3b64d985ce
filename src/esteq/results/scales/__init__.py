"""Working scales, and how a function's is found."""

"""Functions that make one ψ from another function, by rewriting its record."""

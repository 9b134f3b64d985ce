"""ψ becomes a system: Σψ, its Jacobian, and its rows by block."""

"""What an estimate looks like to a covariance: β̂ − β ≈ Σφᵢ, with φᵢ = A⁻¹ψᵢ."""

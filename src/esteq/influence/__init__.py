"""What an estimate looks like to a covariance: β̂ − β ≈ Σφᵢ, with φᵢ = A⁻¹ψᵢ.

base.py and scores.py are the interface, and all that `cov` imports. There are three kinds of `Influence` here:
that of a system's root (root.py), of bare influence values (values.py), and of several together (joint.py).
"""

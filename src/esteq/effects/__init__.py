"""Absorbed effects: a parameter α for each level of some factors, beside the other parameters β.

The bread is then bordered, and its block D for the effects is sparse. With S = A_ββ − A_βα D⁻¹A_αβ, the
influence of β is S⁻¹(ψ_β − A_βα D⁻¹ψ_α). So the effects are profiled out, and what is left is an ordinary
system in β, with partialled scores and the bread S, which the ordinary solver verifies.

    equations    ψ and its derivatives on a chunk of rows, at any β and α
    columns      the pieces in which a record gives them
    state        the sums by level at one point, and the bordered linear algebra on them
    levels       each level's own equation: a start, and the levels whose effect is infinite
    newton       Newton's method in β and α together
    profile      the system in β alone
    checks       what is refused
    result       what a fit shows of its effects
    influence    what covariances need beyond the partialled scores
    projection   least squares on the effects alone
"""

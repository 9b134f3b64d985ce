"""Absorbed effects: a parameter α for each level of some factors, beside the other parameters β.

The bread is then bordered, and its block D for the effects is sparse. With S = A_ββ − A_βα D⁻¹A_αβ, the
influence of β is S⁻¹(ψ_β − A_βα D⁻¹ψ_α). So the effects are profiled out, and what is left is an ordinary
system in β, with partialled scores and the bread S, which the ordinary solver verifies.

    equations    ψ with effects, as ordinary equations in β and one shift for each factor
    columns      the pieces in which a record gives ψ and its derivatives
    trends       a well-conditioned basis for a level's intercept and slopes; `orthogonal` finds it
    chunks       ψ and its derivatives on a chunk of rows, and their sums by level
    bread        the bordered bread
    state        one value of β and α: passes over the rows, and the sums that they give
    levels       each level's own equation, for a start; `separation` leaves out rows whose effects are infinite
    newton       Newton's method in β and α together
    partialled   rows with the effects partialled out; `solution` has their sums
    profile      the system in β alone
    checks       what is refused
    result       what a fit shows of its effects
    averages     the influence of averages over the rows, effects included
    influence    what covariances need beyond the partialled scores, with `leverage`, `self_fitted` and `wild`
"""

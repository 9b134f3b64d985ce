"""Whether each row of ψ is the whole influence of its unit, as the sandwich needs."""

"""Arrays, frames, formulas, weights and named parameters become checked, aligned arrays."""

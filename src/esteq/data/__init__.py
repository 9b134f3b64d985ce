"""Arrays, frames, labels, times, weights and named parameters become checked, aligned arrays."""

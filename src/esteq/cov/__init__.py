"""Covariances that take arguments. The others are chosen by name, as in `cov="HC3"`."""

"""Covariances that take arguments. The others are chosen by name, as in `cov="HC3"`."""

from esteq.cov.cluster import Cluster

__all__ = ["Cluster"]

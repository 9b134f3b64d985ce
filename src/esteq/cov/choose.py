"""From the `cov=` and `cluster=` keywords to a covariance, and from that to a variance."""

from __future__ import annotations

from typing import Any

from esteq.cov.base import Covariance, Variance
from esteq.solve.root import Root


class _HC0(Covariance):
    def estimate(self, root: Root) -> Variance:
        return Variance(root.sandwich(root.meat), "HC0", "sandwich, no small-sample factor")


def choose(cov: str | Covariance | None, cluster: Any = None, model: Covariance | None = None) -> Covariance:
    """The covariance that the keywords ask for. `model` is the one that "model" stands for."""
    return cov if isinstance(cov, Covariance) else _HC0()


def estimate(covariance: Covariance, root: Root) -> Variance:
    """The variance of a root, after the checks that every covariance shares."""
    root.system.require_independent(root.params, lambda: covariance.units(root))
    return covariance.estimate(root)

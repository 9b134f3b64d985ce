"""The result of `total`, whose error only a survey's design can give."""

from __future__ import annotations

from typing import Any

from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.cluster import Cluster
from esteq.cov.replicates import Replicates
from esteq.cov.survey import Survey
from esteq.errors import CovarianceError
from esteq.results.kinds.from_influence import InfluenceEstimate


def as_design(covariance: Covariance) -> Covariance:
    """A total's scores are the weighted values themselves. Only a design says about what they should be centred."""
    if isinstance(covariance, Cluster) and covariance.kind == "CR1" and len(covariance.columns) == 1:
        return Survey(psu=covariance.columns["cluster"])
    if not isinstance(covariance, Survey | Replicates):
        raise CovarianceError(
            f"The error of a total depends on the design, which {covariance!r} does not give. Use "
            "esteq.cov.Survey, esteq.cov.Replicates, or cluster= with one column of PSUs."
        )
    return covariance


class Total(InfluenceEstimate, kind="Total"):
    """Population totals."""

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        return self._sampled.resolve(as_design(choose(cov, cluster, None, self._declared)))

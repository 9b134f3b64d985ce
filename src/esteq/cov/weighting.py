"""The covariance that weighs GMM's moments."""

from __future__ import annotations

from esteq.cov.base import Covariance
from esteq.cov.bootstrap import Bootstrap
from esteq.cov.cluster import Cluster
from esteq.cov.hac import HAC
from esteq.cov.independent import HC0, HC1
from esteq.cov.survey import Survey


def plain_meat(covariance: Covariance) -> Covariance:
    """The covariance with the same dependence and no small-sample correction, which has a meat."""
    has_meat = type(covariance).variance_of_sum is not Covariance.variance_of_sum
    if isinstance(covariance, Bootstrap) and covariance.block:
        return HAC(covariance.block - 1, time=covariance.columns.get("time"))
    if "strata" in covariance.columns and not has_meat:  # a stratified resampling
        return Survey(covariance.columns["strata"], covariance.columns.get("cluster"))
    if isinstance(covariance, Cluster) or (covariance.columns and not has_meat):
        return Cluster(*covariance.columns.values(), kind="CR0")
    return covariance if has_meat and not isinstance(covariance, HC1) else HC0()

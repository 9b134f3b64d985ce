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
    held = covariance._columns  # and not their values, since they know which rows a formula dropped
    if isinstance(covariance, Bootstrap) and covariance.block:
        return HAC(covariance.block - 1)._holding({"time": held["time"]} if "time" in held else {})
    if (strata := covariance._named("strata")) and not has_meat:  # a stratified resampling
        units = {"psu": held["cluster"]} if "cluster" in held else {}
        return Survey()._holding(strata | units)
    if isinstance(covariance, Cluster) or (held and not has_meat):
        return Cluster((), kind="CR0")._holding(held)
    return covariance if has_meat and not isinstance(covariance, HC1) else HC0()

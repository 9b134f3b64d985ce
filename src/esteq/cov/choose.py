"""From the `cov=` and `cluster=` keywords to a covariance, and from that to a variance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from esteq.cov.base import Covariance, Variance
from esteq.cov.cluster import KINDS, Cluster
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.independent import HC0, HC1, POWERS, Leveraged
from esteq.cov.lone_rows import lone_rows
from esteq.cov.model import Information
from esteq.cov.variance import Blind
from esteq.errors import CovarianceError, InputError, listing, unknown
from esteq.solve.root import Root

NAMED: dict[str, Covariance] = {
    "HC0": HC0(),
    "HC1": HC1(),
    **{label: Leveraged(label) for label in POWERS},
    "homoskedastic": Homoskedastic(),
    "information": Information(),
}


def choose(cov: str | Covariance | None, cluster: Any = None, model: Covariance | None = None) -> Covariance:
    """The covariance that the keywords ask for. `model` is the one that "model" stands for."""
    if cov is None and cluster is None:
        return NAMED["HC0"]
    if not isinstance(cov, str | Covariance | None):
        if isinstance(cov, type) and issubclass(cov, Covariance):
            raise InputError(f"cov= is the class {cov.__name__}. Call it, as in {cov.__name__}(...).")
        raise InputError(
            f"cov= takes a name, such as 'HC3', or an object from esteq.cov; got a {type(cov).__name__}."
        )
    if isinstance(cov, str) and cov not in (known := (*NAMED, "model", *KINDS)):
        raise unknown("covariance", cov, known)
    if isinstance(cluster, Covariance):
        raise InputError(f"cluster= takes labels. Pass {cluster!r} as cov= instead.")
    if cluster is not None:
        if cov is None or cov in KINDS:
            return Cluster(cluster, kind=str(cov or "CR1"))
        raise InputError(
            f"cluster= cannot be combined with cov={cov!r}. With cluster=, cov= is one of {listing(KINDS)}; "
            "a bootstrap, a jackknife and a survey take their clusters as their own argument."
        )
    if isinstance(cov, Covariance):
        return cov
    if cov in KINDS:
        raise InputError(f"cov={cov!r} needs clusters. Pass their labels as cluster=.")
    if cov != "model":
        return NAMED[str(cov)]
    if model is None:
        raise CovarianceError(
            "This fit implies no 'model' covariance. If psi is a likelihood score, use 'information'; if it "
            "is that of least squares or instrumental variables, use 'homoskedastic'."
        )
    return model


def estimate(covariance: Covariance, root: Root) -> Variance:
    """The variance of a root, after the checks that every covariance shares."""
    if root.withheld is not None:
        raise CovarianceError(root.withheld)
    covariance.require_possible(partitioned=root.system.partitioned)
    covariance.require_independent(root)
    variance = covariance.estimate(root)
    if not np.isfinite(variance.matrix).all():
        raise CovarianceError(
            f"The {variance.label} covariance overflows. Rescale the data or the parameters."
        )
    if root.thin is not None:
        variance = replace(variance, blind=(*variance.blind, Blind(*root.thin)))
    if variance.blind and variance.withheld(free := root.basis[root.basis.any(axis=1)]).all():
        raise CovarianceError(f"No parameter has a {variance.label} error. {variance.why(free)}")
    lone = () if covariance.model_based else lone_rows(root)
    return replace(variance, blind=(*variance.blind, *lone)) if lone else variance

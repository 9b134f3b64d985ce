"""From the `cov=` and `cluster=` keywords to a covariance, and from that to a variance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from esteq.cov.base import Covariance, Variance
from esteq.cov.cluster import KINDS, Cluster
from esteq.cov.columns import several
from esteq.cov.estimability import Units, judged
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.independent import HC0, HC1, POWERS, Leveraged
from esteq.cov.model import Information
from esteq.cov.options import folded
from esteq.cov.resampling import Resampling
from esteq.cov.small_sample import NAME as SMALL_SAMPLE
from esteq.cov.small_sample import SmallSample
from esteq.cov.variance import NotEstimable
from esteq.errors import CovarianceError, InputError, listing, unknown
from esteq.influence.base import Influence

NAMED: dict[str, Covariance] = {
    "HC0": HC0(),
    "HC1": HC1(),
    **{label: Leveraged(label) for label in POWERS},
    SMALL_SAMPLE: SmallSample(),
    "homoskedastic": Homoskedastic(),
    "information": Information(),
}

FOR_CLUSTERS = (*KINDS, SMALL_SAMPLE)  # the names that can go with cluster=
DEFAULT = HC0()  # where none was asked for; a fit with absorbed effects takes HC1 in its place

# What to write instead of the names that other tools use.
_SPELLINGS = {
    "cov=esteq.cov.HAC(lags=...), or HAC() to choose the lags from the data": "hac neweywest nw andrews kernel",
    "cov=esteq.cov.DriscollKraay(time)": "driscollkraay dk hacgroupsum",
    "cov=esteq.cov.Conley(lat, lon, cutoff)": "conley spatial",
    "cov=esteq.cov.Survey(strata, psu)": "survey svy",
    "cov=esteq.cov.Bootstrap()": "bootstrap boot bs pairs",
    "cov=esteq.cov.Bootstrap(kind='wild')": "wild wildbootstrap",
    "cov=esteq.cov.Jackknife()": "jackknife jack jk",
    "cov='small-sample'": "smallsample small smallsamples finitesample",
    "cluster=labels, cov='CR2', which is Kauermann and Carroll's correction": "kc kauermanncarroll bellmccaffrey",
    "cluster=labels, cov='CR3', which is Mancl and DeRouen's correction": "md manclderouen biasreduced",
    "cov=esteq.cov.Replicates(replicate_weights, scale=...)": "replicates replicate brr svrep",
    "cluster=labels": "cluster clustered cr",
    "cluster=labels, cov='CR1S'": "crv1",
    "cluster=[first, second]": "twoway",
    "cov='HC0', the default, or 'HC1' for Stata's robust errors": "robust sandwich white hc hetero heteroskedastic",
    "cov='model'": "nonrobust iid classical unadjusted naive const",
}


def choose(
    cov: str | Covariance | None,
    cluster: Any = None,
    model: Covariance | None = None,
    current: Covariance | None = None,
) -> Covariance:
    """The covariance that the keywords ask for.

    `model` is the one that "model" stands for. `current` is the last that declared dependence between the
    rows: a kind such as "CR2", a bootstrap or a jackknife keeps its clusters unless it is given others.
    """
    if cluster is False:  # it asks for rows
        cluster = current = None
    if cov is None and cluster is None:
        return DEFAULT
    _require_known(cov, cluster)
    if cov == SMALL_SAMPLE:
        cov = NAMED[SMALL_SAMPLE]
    if isinstance(cov, Resampling):
        if cluster is not None and cov.takes_clusters:
            return cov.with_columns(several("cluster", cluster))
        if cluster is None and current is not None and cov.inherits:
            return cov.after(current)
    if cluster is not None:
        if cov is None or cov in KINDS:
            return Cluster(cluster, kind=str(cov or "CR1"))
        raise InputError(
            f"cluster= cannot be combined with cov={cov!r}. With cluster=, cov= is one of {listing(FOR_CLUSTERS)}, "
            "or a Bootstrap or Jackknife that names no clusters of its own."
        )
    if isinstance(cov, Covariance):
        return cov
    if cov in KINDS:
        if isinstance(current, Cluster):
            return current.of_kind(str(cov))
        if isinstance(current, Resampling) and current.is_clustered and current.draws_independently:
            return Cluster((), kind=str(cov))._holding(current._columns)
        raise InputError(f"cov={cov!r} needs clusters. Pass their labels as cluster=.")
    if cov != "model":
        return NAMED[str(cov)]
    if model is None:
        raise CovarianceError(
            "This fit implies no 'model' covariance. If psi is a likelihood score, use 'information'; if it "
            "is that of least squares or instrumental variables, use 'homoskedastic'."
        )
    return model


def _require_known(cov: Any, cluster: Any) -> None:
    if not isinstance(cov, str | Covariance | None):
        if isinstance(cov, type) and issubclass(cov, Covariance):
            raise InputError(f"cov= is the class {cov.__name__}. Call it, as in {cov.__name__}(...).")
        raise InputError(
            f"cov= takes a name, such as 'HC3', or an object from esteq.cov; got a {type(cov).__name__}."
        )
    if isinstance(cov, str) and cov not in (known := (*NAMED, "model", *KINDS)):
        for spelling, names in _SPELLINGS.items():
            if folded(cov) in names.split():
                raise InputError(f"Unknown covariance {cov!r}. Write {spelling}.")
        raise unknown("covariance", cov, known)
    if isinstance(cluster, Covariance):
        raise InputError(f"cluster= takes labels. Pass {cluster!r} as cov= instead.")


def estimate(
    covariance: Covariance, influence: Influence, withhold: bool = True, declared: Covariance | None = None
) -> Variance:
    """The variance of an estimate, after the checks that every covariance shares.

    Without `withhold`, contrasts that are not estimable get the formula's number, and are marked. `declared` is
    an earlier covariance of the fit. A likelihood may combine rows inside its clusters, as conditional logit does.
    """
    if influence.withheld is not None:
        raise CovarianceError(influence.withheld)
    if (wider := influence.widened(covariance)) is not None:
        return wider.narrowed(estimate(covariance, wider, withhold, declared))  # with the effects' leverage
    covariance.require(influence)
    grouping = declared if declared is not None and isinstance(covariance, Information) else covariance
    grouping.require_independent(influence)
    variance = covariance.estimate(influence)
    if not np.isfinite(variance.matrix).all():
        raise CovarianceError(
            f"The {variance.label} covariance overflows. Rescale the data or the parameters."
        )
    if not withhold:
        variance = replace(variance, withhold=False, description=f"{variance.description}; withhold=False")
    if covariance.model_based:
        return variance.without(*(NotEstimable(*part) for part in influence.not_estimable))
    return judged(variance, Units(influence, covariance.gap, inflated=isinstance(covariance, HC1)), withhold)

"""Solve a user's estimating equations."""

from __future__ import annotations

from esteq.api.keywords import entry_point
from esteq.api.problem import pose
from esteq.cov.choose import choose
from esteq.results.fit import Fit


@entry_point
def fit(psi, *data, init, names=None, weights=None, freq=None, cluster=None, cov=None, influence_rows=False):
    covariance = choose(cov, cluster)
    problem = pose(psi, data, init, names=names, weights=weights, freq=freq, influence_rows=influence_rows)
    return Fit(problem.solve(), problem.layout, covariance)

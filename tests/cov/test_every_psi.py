"""Every covariance, for every kind of psi, on every route, against the formulas written out densely."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power

import esteq
from esteq.cov import HAC, Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey
from esteq.cov.draws import simple

N = 48
rng = np.random.default_rng(11)
x, z, noise = rng.normal(size=(3, N))
site, year = rng.permutation(np.arange(N) % 12), rng.permutation(np.arange(N) % 8)
place = rng.uniform(0, 10, size=(N, 2))
X, Z = np.column_stack([np.ones(N), x]), np.column_stack([np.ones(N), x + z / 2])
y = 1 + x + noise + rng.normal(size=12)[site] + rng.normal(size=8)[year]
DATA = y, X, Z


def mean(y, X, Z, b):
    return y - b[0]


def ols(y, X, Z, b):
    return X * (y - X @ b)[:, None]


def iv(y, X, Z, b):
    return Z * (y - X @ b)[:, None]


def logistic(y, X, Z, b):
    return X * ((y > 1) - 1 / (1 + np.exp(-X @ b)))[:, None]


def stack(y, X, Z, b):
    r = y - X @ b[:2]
    return X * r[:, None], r**2 - b[2]


def without_data(y, X, Z, b):
    return y - b[0], y**2 - b[1], b[1] - b[0] ** 2 - b[2]


KINDS = {  # psi, parameters, keywords
    "one parameter": (mean, 1, {}),
    "asymmetric bread": (iv, 2, {}),
    "likelihood": (logistic, 2, {}),
    "stack": (stack, 3, {}),
    "equation without data": (without_data, 3, {}),
    "weights": (ols, 2, {"weights": rng.uniform(0.5, 3, N)}),
    "freq": (ols, 2, {"freq": rng.integers(1, 4, N)}),
    "stack with freq": (stack, 3, {"freq": rng.integers(1, 3, N), "weights": rng.uniform(1, 2, N)}),
}
ROUTES = {
    "factored": lambda psi: psi,
    "general": lambda psi: lambda y, X, Z, b: psi(y + 0 * np.cumsum(y * b[0]), X, Z, b),
    "numeric": lambda psi: lambda y, X, Z, b: psi(y, X, Z, np.array([float(value) for value in b])),
}


class Dense:
    """A fit's rows, with `freq` written out, and their Jacobians by complex steps."""

    def __init__(self, kind, params):
        self.psi, self.k, options = KINDS[kind]
        self.rows = np.repeat(np.arange(N), options.get("freq", 1))
        self.w = options.get("weights", np.ones(N))[self.rows]
        self.n, self.params = len(self.rows), params
        self.S, self.J = self.scores(params), self.jacobians(params)
        self.inverse = np.linalg.inv(self.J.sum(axis=0))
        self.site, self.year, self.each = site[self.rows], year[self.rows], np.arange(self.n)
        self.h = np.einsum("ijk,kj->i", self.J, self.inverse)

    def scores(self, b):
        out = self.psi(*DATA, b)
        blocks = [np.broadcast_to(part, N) if np.ndim(part) == 0 else part for part in out]
        matrix = np.column_stack(blocks) if isinstance(out, tuple) else out.reshape(N, -1)
        return matrix[self.rows] * self.w[:, None]

    def jacobians(self, b):
        return -np.stack([self.scores(b + 1e-30j * e).imag for e in np.eye(self.k)], axis=2) / 1e-30

    def sandwich(self, meat):
        return self.inverse @ meat @ self.inverse.T

    def kernel(self, weights):
        return self.sandwich(self.S.T @ weights @ self.S)

    def clustered(self, ids, adjust=True):
        count = len(set(ids))
        return self.kernel(ids[:, None] == ids) * (count / (count - 1) if adjust else 1)

    def corrected(self, ids, correction):
        rows = [
            correction(self.J[ids == g].sum(axis=0) @ self.inverse, g) @ self.S[ids == g].sum(axis=0)
            for g in np.unique(ids)
        ]
        return self.sandwich(np.transpose(rows) @ rows)

    def leveraged(self, ids, power):
        powers = np.broadcast_to(power, ids.max() + 1)
        return self.corrected(ids, lambda H, g: fractional_matrix_power(np.eye(self.k) - H, -powers[g]).real)

    def relative(self, most):
        return np.clip(self.h * self.n / self.k, 0, most)

    def bartlett(self, times, bandwidth):
        return self.kernel(np.maximum(1 - abs(times[:, None] - times) / bandwidth, 0))

    def conley(self):
        distances = np.linalg.norm(place[self.rows, None] - place[self.rows], axis=2)
        return self.kernel(np.maximum(1 - distances / 2, 0))

    def survey(self, ids):
        meat = 0
        for h in range(3):
            totals = np.array([self.S[ids == g].sum(axis=0) for g in np.unique(ids[self.site % 3 == h])])
            meat += (1 - len(totals) / 200) * len(totals) * np.atleast_2d(np.cov(totals.T))
        return self.sandwich(meat)

    def jackknife(self, ids):
        replicates = []
        for g in np.unique(ids):
            b = self.params
            for _ in range(6):
                b = b + np.linalg.solve(self.jacobians(b)[ids != g].sum(0), self.scores(b)[ids != g].sum(0))
            replicates.append(b)
        return (len(replicates) - 1) * np.atleast_2d(np.cov(np.transpose(replicates), bias=True))

    def homoskedastic(self):
        design, instruments = {mean: (X[:, :1], X[:, :1]), ols: (X, X), iv: (X, Z)}[self.psi]
        r, instruments = (y - design @ self.params)[self.rows], instruments[self.rows]
        return self.sandwich(self.w @ r**2 / (self.n - self.k) * (instruments.T * self.w) @ instruments)


COVARIANCES = {
    "HC0": ("HC0", lambda d: d.clustered(d.each, False)),
    "HC1": ("HC1", lambda d: d.clustered(d.each, False) * d.n / (d.n - d.k)),
    "HC2": ("HC2", lambda d: d.leveraged(d.each, 0.5)),
    "HC3": ("HC3", lambda d: d.leveraged(d.each, 1)),
    "HC4": ("HC4", lambda d: d.leveraged(d.each, d.relative(4) / 2)),
    "HC4m": ("HC4m", lambda d: d.leveraged(d.each, (d.relative(1) + d.relative(1.5)) / 2)),
    "HC5": ("HC5", lambda d: d.leveraged(d.each, d.relative(max(4, 0.7 * d.relative(None).max())) / 4)),
    "homoskedastic": ("homoskedastic", Dense.homoskedastic),
    "information": ("information", lambda d: d.inverse),
    "model": ("model", None),
    "CR0": (Cluster(site, kind="CR0"), lambda d: d.clustered(d.site, False)),
    "CR1": (Cluster(site), lambda d: d.clustered(d.site)),
    "CR1S": (Cluster(site, kind="CR1S"), lambda d: d.clustered(d.site) * (d.n - 1) / (d.n - d.k)),
    "CR2": (Cluster(site, kind="CR2"), lambda d: d.leveraged(d.site, 0.5)),
    "CR3": (Cluster(site, kind="CR3"), lambda d: d.leveraged(d.site, 1)),
    "FG": (
        Cluster(site, kind="FG"),
        lambda d: d.corrected(d.site, lambda H, g: np.diag((1 - np.minimum(0.75, np.diag(H))) ** -0.5)),
    ),
    "two-way": (
        Cluster(site, year, clip=False),
        lambda d: d.clustered(d.site) + d.clustered(d.year) - d.clustered(d.site * 8 + d.year),
    ),
    "HAC": (HAC(lags=3), lambda d: d.bartlett(d.rows, 4)),
    "Driscoll-Kraay": (DriscollKraay(year, lags=2), lambda d: d.bartlett(d.year, 3)),
    "Conley": (Conley(*place.T, cutoff=2, distance="euclidean"), Dense.conley),
    "survey": (Survey(strata=site % 3, psu=site, fpc=200), lambda d: d.survey(d.site)),
    "survey of rows": (Survey(strata=site % 3, fpc=200), lambda d: d.survey(d.each)),
    "jackknife": (Jackknife(workers=1), lambda d: d.jackknife(d.each)),
    "cluster jackknife": (Jackknife(site, workers=1), lambda d: d.jackknife(d.site)),
}
STACKS = ("stack", "equation without data", "stack with freq")
REFUSED = {
    **{("model", kind): "implies no 'model'" for kind in KINDS},
    **{("homoskedastic", kind): "not linear" for kind in ("likelihood", *STACKS)},
    **{("information", kind): "not symmetric" for kind in ("asymmetric bread", "equation without data")},
    **{("information", kind): "sampling weights" for kind in ("weights", "stack with freq")},
}


@cache
def fitted(kind, route):
    psi, k, options = KINDS[kind]
    fit = esteq.fit(ROUTES[route](psi), *DATA, init=np.zeros(k), influence_rows=route == "general", **options)
    assert fit.route == route
    return fit


@cache
def expected(kind, name):
    return COVARIANCES[name][1](Dense(kind, fitted(kind, "factored").params))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", COVARIANCES)
def test_right_or_refused(name, kind, route):
    fit, covariance = fitted(kind, route), COVARIANCES[name][0]
    if (name, kind) in REFUSED:
        with pytest.raises(esteq.CovarianceError, match=REFUSED[name, kind]):
            fit.with_cov(covariance)
        return
    result, truth = fit.with_cov(covariance), expected(kind, name)
    assert result.cov.shape == truth.shape
    told = np.diag(truth) > 0  # an unclipped two-way variance can be negative, and is then withheld
    truth = np.where(np.outer(told, told), truth, np.nan)
    assert_allclose(result.cov, truth, rtol=1e-6, atol=1e-8 * np.nanmax(truth))
    assert (result.df >= 1).all() and np.isfinite(result.conf_int()[told]).all()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheme", ["pairs", "bayesian"])
@pytest.mark.parametrize("cluster", [None, site], ids=["rows", "clusters"])
def test_bootstrap_replicates_solve_their_own_equations(cluster, scheme, kind, route):
    fit = fitted(kind, route)
    dense, freq = Dense(kind, fit.params), KINDS[kind][2].get("freq", np.ones(N))
    order = (
        np.arange(N)
        if cluster is None
        else np.argsort(np.argsort(np.unique(site, return_index=True)[1]))[site]
    )
    replicates, copies = [], 1.0 * freq if cluster is None else np.ones(12)
    for number in range(4):
        m = simple(scheme, 5, copies, round(copies.sum()), number)[order][dense.rows]
        b = fit.params + dense.inverse @ (m @ dense.S)
        for _ in range(12):
            b = b + np.linalg.solve(np.tensordot(m, dense.jacobians(b), 1), m @ dense.scores(b))
        replicates.append(b)
    truth = np.atleast_2d(np.cov(np.transpose(replicates)))
    result = fit.with_cov(Bootstrap(4, scheme, cluster=cluster, seed=5, workers=1))
    assert_allclose(result.cov, truth, rtol=1e-6, atol=1e-7 * truth.max())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cluster", [None, site], ids=["rows", "clusters"])
def test_small_sample_and_wild(cluster, kind, route):
    fit = fitted(kind, route)
    dense = Dense(kind, fit.params)
    labels, J = np.arange(len(dense.S)) if cluster is None else site[dense.rows], dense.jacobians(fit.params)
    u, w, G = [], [], len(set(labels))
    for g in set(labels):
        to_effect = np.linalg.inv(J[labels != g].sum(axis=0)) * np.sqrt((G - 1) / G)
        if cluster is not None:
            to_effect = (
                (np.linalg.inv(J[labels != g].sum(axis=0)) + dense.inverse) * np.sqrt(G * G - G) / (2 * G - 1)
            )
        rows = dense.S[labels == g] @ to_effect.T
        u.append(rows.sum(axis=0))
        w.append((rows**2).sum(axis=0))
    truth, small = np.transpose(u) @ u, fit.with_cov("small-sample", cluster=cluster)
    assert_allclose(small.cov, truth, rtol=1e-6, atol=1e-7 * truth.max())
    u, w = u / np.linalg.norm(u, axis=0), w / np.sum(w, axis=0)
    inverse = ((u**4).sum(axis=0) - 1 / G) / 6 + 2 / 3 / (G - 1) + G / (G + 10) * (u**3).sum(axis=0) ** 2
    if cluster is not None:
        inverse = (inverse + (w**2).sum(axis=0)) / 2
    assert_allclose(small.df, np.clip(1 / inverse, 2, G - 1), rtol=1e-5)
    wild = fit.with_cov(Bootstrap(1500, "wild", cluster=cluster, seed=5))
    assert_allclose(wild.df, small.df)
    assert_allclose(wild.se, small.se, rtol=0.06)


@pytest.mark.parametrize("kind", KINDS)
def test_degrees_of_freedom_and_bandwidths_do_not_depend_on_the_route(kind):
    for covariance in (Cluster(site, kind="CR2"), HAC(prewhite=True)):
        first, *others = (fitted(kind, route).with_cov(covariance) for route in ROUTES)
        for other in others:
            assert_allclose([other.df, other.se], [first.df, first.se], rtol=1e-6)

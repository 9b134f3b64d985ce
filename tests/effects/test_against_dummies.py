"""Absorbed effects give the estimates and errors of explicit dummies."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import qr
from scipy.special import expit

import esteq
from esteq import Effects, cov

MEANS = {"linear": lambda eta: eta, "poisson": np.exp, "logit": expit}


def panel(seed, family="linear", units=12, periods=7, others=5):
    rng = np.random.default_rng(seed)
    unit, time = (a.ravel() for a in np.indices((units, periods)))
    keep = rng.permutation(len(unit))[: int(0.92 * len(unit))]
    copies = 5 if family == "logit" else 1
    unit, time = np.repeat(unit[keep], copies), np.repeat(time[keep], copies)
    third = rng.integers(others, size=len(unit))
    X = rng.normal(size=(len(unit), 2)) + 0.3 * rng.normal(size=units)[unit, None] + [0, 2]
    eta = X @ [0.4, -0.2] + 0.3 * rng.normal(size=units)[unit] + 0.05 * time
    y = {
        "linear": lambda: eta + rng.normal(size=len(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta + 2)),
        "logit": lambda: rng.random(len(eta)) < expit(eta),
    }[family]()
    return 1.0 * y, X, {"unit": unit, "time": time, "third": third}


def dummies(labels, slopes=None):
    """A design of full rank for the levels."""
    parts = [
        (x[:, None] == np.unique(x)) * np.reshape((slopes or {}).get(key, 1.0), (-1, 1))
        for key, x in labels.items()
    ]
    D = np.hstack(parts)
    R, order = qr(D.T @ D, pivoting=True, mode="r")
    return D[:, np.sort(order[abs(R.diagonal()) > 1e-10 * abs(R[0, 0])])]


def both(y, X, labels, family="linear", Z=None, slopes=None, numeric=False, **options):
    mean, Z, slopes = MEANS[family], X if Z is None else Z, slopes or {}

    def absorbing(y, X, Z, slopes, t):
        eta = X @ t["beta"]
        for key in labels:
            eta = eta + (t[key] * slopes[key] if key in slopes else t[key])
        r = y - mean(np.frombuffer(eta.tobytes()) if numeric else eta)
        return {"beta": Z * r[:, None], **{key: r * slopes[key] if key in slopes else r for key in labels}}

    init = {"beta": np.zeros(X.shape[1]), **{key: Effects(x) for key, x in labels.items()}}
    D = dummies(labels, slopes)
    wide = np.hstack([X, D]), np.hstack([Z, D])
    explicit = esteq.fit(
        lambda y, X, Z, beta: Z * (y - mean(X @ beta))[:, None],
        y,
        *wide,
        init=np.zeros(wide[0].shape[1]),
        **options,
    )
    return esteq.fit(absorbing, y, X, Z, slopes, init=init, **options), explicit


def assert_same(ours, theirs, rtol=1e-8):
    k = len(ours.params)
    assert_allclose(ours.params, theirs.params[:k], rtol=rtol)
    assert np.isfinite(ours.se).all()
    assert_allclose(ours.se, theirs.se[:k], rtol=rtol)


@pytest.mark.parametrize("seed", range(24))
def test_random_designs(seed):
    rng = np.random.default_rng(seed)
    family = [*MEANS][seed % 3]
    y, X, labels = panel(seed, family)
    labels = dict([*labels.items()][: rng.integers(1, 4)])
    options = {"weights": rng.uniform(0.5, 2, len(y))} if seed % 2 else {}
    if seed % 5 == 0:
        options["freq"] = rng.integers(1, 4, len(y))
    Z = X + 0.5 * rng.normal(size=X.shape) if seed % 4 == 3 else None
    slopes = {}
    if seed % 7 < 2 and "time" in labels:
        labels["trend"], slopes["trend"] = labels["unit"], 1.0 * labels["time"]
    ours, explicit = both(y, X, labels, family, Z, slopes, **options)
    assert ours.route == "factored"
    assert_same(ours, explicit.with_cov("HC1"))
    assert_same(ours.with_cov("HC0"), explicit)
    assert_same(ours.with_cov(cluster=labels["unit"]), explicit.with_cov(cluster=labels["unit"]))
    assert_allclose(ours.influence, explicit.influence[:, :2], atol=1e-7)


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_every_covariance(family):
    y, X, labels = panel(1, family)
    unit, time, third = labels.values()
    ours, explicit = both(
        y, X, {"unit": unit, "time": time}, family, weights=1 + np.cos(np.arange(len(y))) / 2
    )
    for covariance in [
        "HC2",
        "HC3",
        "HC4",
        "small-sample",
        cov.Cluster(unit, kind="CR2"),
        cov.Cluster(unit, kind="CR3"),
        cov.Cluster(third, kind="CR2"),
        cov.Cluster(third, kind="CR1S"),
        cov.Cluster(unit, third, clip=False),
        cov.HAC(lags=2),
        cov.DriscollKraay(time, lags=1),
        cov.Conley(unit / 10, third / 10, 30),
        cov.Survey(strata=unit % 2, psu=unit),
        cov.Jackknife(unit, workers=1),
        cov.Bootstrap(9, kind="bayesian", seed=1, workers=1),
        cov.Bootstrap(99, kind="wild", cluster=unit, seed=1),
    ]:
        first, second = ours.with_cov(covariance), explicit.with_cov(covariance)
        assert_allclose(first.se, second.se[:2], rtol=1e-6, err_msg=repr(covariance))
        assert_allclose(first.pvalues, second.pvalues[:2], rtol=1e-4, err_msg=repr(covariance))
    pairs = cov.Bootstrap(9, cluster=unit, seed=1, workers=1)
    assert_allclose(ours.with_cov(pairs).replicates, explicit.with_cov(pairs).replicates[:, :2], rtol=1e-6)


def test_model_based_covariances():
    y, X, labels = panel(2)
    ours, explicit = both(y, X, labels)
    assert_same(ours.with_cov("homoskedastic"), explicit.with_cov("homoskedastic"))
    X[labels["unit"] < 3] = 1  # which leaves nothing of these rows' regressor
    ours, explicit = both(y, X[:, :1], {"unit": labels["unit"]}, weights=1 + labels["time"])
    assert_same(ours.with_cov("homoskedastic"), explicit.with_cov("homoskedastic"))
    y, X, labels = panel(2, "poisson")
    ours, explicit = both(y, X, labels, "poisson")
    assert_same(ours.with_cov("information"), explicit.with_cov("information"))


def test_cr1s_does_not_count_nested_levels():
    y, X, labels = panel(3)
    ours, _ = both(y, X, {key: labels[key] for key in ("unit", "time")}, cluster=labels["unit"])
    n = len(y)
    assert_allclose(ours.with_cov("CR1S").se, ours.se * np.sqrt((n - 1) / (n - 2 - 7)))


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_a_psi_that_cannot_be_recorded(family):
    ours, explicit = both(*panel(4, family), family, numeric=True)
    assert ours.route == "numeric"
    assert_same(ours, explicit.with_cov("HC1"), rtol=1e-6)


@pytest.mark.parametrize("graph", ["random", "chain", "islands", "gravity", "cohorts"])
def test_many_levels_on_each_kind_of_graph(graph):
    rng = np.random.default_rng(5)
    rows = np.arange(2400)
    if graph == "gravity":
        i, j, t = (a.ravel() for a in np.indices((18, 18, 7)))
        labels = {"pair": 100 * i + j, "it": 100 * i + t, "jt": 100 * j + t}
    elif graph == "cohorts":
        age, period = rng.integers(110, size=(2, 2400))
        cohort = period - age
        labels = {
            key: x[abs(cohort) < 80] for key, x in {"age": age, "period": period, "cohort": cohort}.items()
        }
    else:
        firm = {
            "random": rng.permutation(rows) % 230,
            "chain": rows % 233,
            "islands": rows // 80 * 8 + rows % 5 + rows // 8 % 4,
        }
        labels = {"worker": rows // 8, "firm": firm[graph], "year": rows % 8}
    X = rng.normal(size=(len(next(iter(labels.values()))), 2))
    y = X @ [1, 2] + rng.normal(size=len(X))

    def psi(y, X, t):
        r = y - X @ t["beta"] - sum(t[key] for key in labels)
        return {"beta": X * r[:, None], **dict.fromkeys(labels, r)}

    fit = esteq.fit(psi, y, X, init={"beta": np.zeros(2), **{key: Effects(x) for key, x in labels.items()}})
    Q = np.linalg.qr(dummies(labels)).Q
    X, y = X - Q @ (Q.T @ X), y - Q @ (Q.T @ y)
    beta = np.linalg.lstsq(X, y)[0]
    influence = np.linalg.pinv(X) * (y - X @ beta)
    assert_allclose(fit.params, beta, rtol=1e-9)
    spare = len(y) - 2 - Q.shape[1]
    assert_allclose(fit.se, np.sqrt((influence**2).sum(axis=1) * fit.nobs / spare), rtol=1e-9)


def test_two_stage_difference_in_differences():
    y, _, labels = panel(6, units=16)
    unit, time = labels["unit"], labels["time"]
    treated = 1.0 * ((unit % 4 > 0) & (time >= 3 + unit % 4))

    def psi(y, d, t):
        r = y - t["unit"] - t["time"]
        return {"unit": r * (1 - d), "effect": d * (r - t["effect"]), "time": r * (1 - d)}

    def explicit(y, d, D, t):
        r = y - D @ t["levels"]
        return {"effect": d * (r - t["effect"]), "levels": D * (r * (1 - d))[:, None]}

    D = dummies({"unit": unit, "time": time})
    ours = esteq.fit(
        psi, y, treated, init={"unit": Effects(unit), "effect": 0, "time": Effects(time)}, cluster=unit
    )
    theirs = esteq.fit(
        explicit, y, treated, D, init={"effect": 0, "levels": np.zeros(D.shape[1])}, cluster=unit
    )
    assert_same(ours, theirs)
    assert_same(ours.with_cov("CR3"), theirs.with_cov("CR3"), rtol=1e-6)
    treated[unit == 5] = 1
    with pytest.raises(esteq.IdentificationError, match="unit = 5"):
        esteq.fit(psi, y, treated, init={"unit": Effects(unit), "effect": 0, "time": Effects(time)})


def test_effects_in_two_stages_of_a_stack():
    y, X, labels = panel(7, "poisson")
    unit, time, x = labels["unit"], labels["time"], X[:, 0]

    def equations(y, x, first, second, t):
        v = x - first
        r = y - np.exp(t["b"] * v + second)
        return v, r

    def psi(y, x, t):
        v, r = equations(y, x, t["time"] + t["first"], t["second"], t)
        return {"b": v * r, "time": v, "first": v, "second": r}

    def explicit(y, x, D, E, t):
        v, r = equations(y, x, D @ t["first"], E @ t["second"], t)
        return {"b": v * r, "first": D * v[:, None], "second": E * r[:, None]}

    D, E = dummies({"unit": unit, "time": time}), dummies({"unit": unit})
    ours = esteq.fit(
        psi, y, x, init={"b": 0, "time": Effects(time), "first": Effects(unit), "second": Effects(unit)}
    )
    start = {"b": 0, "first": np.zeros(D.shape[1]), "second": np.zeros(E.shape[1])}
    assert_same(ours, esteq.fit(explicit, y, x, D, E, init=start, cov="HC1"))


def test_mle_minimize_sandwich_fixed_and_tests():
    y, X, labels = panel(8, "poisson")
    unit, D = labels["unit"], dummies({"unit": labels["unit"]})

    def loglik(y, X, t):
        eta = X @ t["beta"] + (t["unit"] if "unit" in t else D @ t["levels"])
        return y * eta - np.exp(eta)

    init, wide = {"beta": np.zeros(2), "unit": Effects(unit)}, {"beta": np.zeros(2), "levels": np.zeros(12)}
    ours, theirs = esteq.mle(loglik, y, X, init=init), esteq.mle(loglik, y, X, init=wide, cov="HC1")
    assert_same(ours, theirs)
    assert_allclose(ours.loglik, theirs.loglik)
    assert_allclose(ours.effects["unit"], theirs.params[2:], rtol=1e-8)
    assert_same(ours.with_cov("model"), theirs.with_cov("model"))
    assert_allclose(ours.score_test("beta[0]").statistic, theirs.score_test("beta[0]").statistic, rtol=1e-7)
    assert_same(esteq.minimize(lambda y, X, t: -loglik(y, X, t), y, X, init=init), theirs)
    assert_same(esteq.sandwich(esteq.score(loglik), y, X, at=init | {"beta": ours.params}), theirs)
    held = [esteq.mle(loglik, y, X, init=start, fixed={"beta[1]": 0.1}, cov="HC1") for start in (init, wide)]
    assert_allclose(held[0].se, held[1].se[:2], rtol=1e-8)
    with pytest.raises(esteq.EsteqError):
        esteq.minimize(loglik, y, X, init=init)


def test_pickles_and_stacks():
    y, X, labels = panel(9, "poisson")
    ours, explicit = both(y, X, labels, "poisson")
    loaded = pickle.loads(pickle.dumps(ours))
    assert str(loaded) == str(ours)
    assert_same(loaded.with_cov(cluster=labels["unit"]), explicit.with_cov(cluster=labels["unit"]))
    assert_allclose(loaded.effects["time"], ours.effects["time"], atol=1e-8)


@pytest.mark.parametrize("kind", ["least squares", "other signs", "demeaned", "instruments", "two stages"])
def test_the_degrees_of_freedom_of_cr2_are_those_with_dummies(kind):
    rng, g = np.random.default_rng(2), np.repeat(np.arange(12), 15)
    z, v, e = rng.normal(size=(3, 180))
    x, ones, d = z + v, np.ones(180), 1.0 * (z > 0.5)
    y = x + v + e
    columns = {"least squares": (x, x, ones), "other signs": (x, -x, ones), "instruments": (x, z, ones)}
    columns["demeaned"] = x, x - (np.bincount(g, x) / 15)[g], ones
    x, own, of_level = columns.get(kind, (d, d, 1 - d))

    def absorbed(t):
        r = y - t["b"] * x - t["f"]
        return {"b": own * r, "f": of_level * r}

    def dummies(b):
        r = y - b[0] * x - np.eye(12)[g] @ b[1:]
        return own * r, np.eye(12)[g] * (of_level * r)[:, None]

    fit = esteq.fit(absorbed, init={"b": 0, "f": esteq.Effects(g)}, cov="CR2", cluster=g)
    assert_allclose(fit.df, esteq.fit(dummies, init=np.zeros(13), cov="CR2", cluster=g).df[0], 1e-6)
